"""Adam's moments in 8 bits, in torch's ops. csrc/codes.h describes the format.

Blocks lie on a grid over the buffer of codes, so a range may start `skipped` elements into its first one.
"""

import torch
from torch import Tensor

from zfx.ir.state import FLOOR_DTYPE, MOMENT_BLOCK

DROPPED_BITS = 20
INFINITE_LEVEL = 0xFF << 3
NEAREST = 1 << (DROPPED_BITS - 1)
DITHER_PER_ELEMENT, DITHER_PER_STEP = 0xC13FA9A9, 0x9E3779B9


def floors_of(floors: Tensor, slot: int, start: int, stop: int) -> Tensor:
    """Those of one parameter's codes. Two parameters never share a floor, though they share a block of the grid."""
    return floors[slot + start // MOMENT_BLOCK : slot + -(-stop // MOMENT_BLOCK)]


def dither(position: int, length: int, step: Tensor) -> Tensor:
    positions = torch.arange(position, position + length, device=step.device)
    return ((positions * DITHER_PER_ELEMENT + step.long() * DITHER_PER_STEP) & 0xFFFFFFFF) >> (32 - DROPPED_BITS)


def decode(codes: Tensor, floors: Tensor, skipped: int, signed: bool) -> Tensor:
    """In fp32. bf16 holds every value too."""
    last, codes = 127 if signed else 255, codes.int()
    above = codes & last
    values = ((above + _spread(floors, skipped, len(codes))) << DROPPED_BITS).view(torch.float32)
    values = values.where(above != 0, 0.0).where(above != last, torch.nan if signed else torch.inf)
    return values.where(codes < 128, -values) if signed else values


def encode(values: Tensor, skipped: int, signed: bool, threshold: Tensor | int = NEAREST) -> tuple[Tensor, Tensor]:
    """Gives the codes and the floors."""
    last, bits = 127 if signed else 255, values.float().view(torch.int32)
    levels = ((bits & 0x7FFFFFFF).long() + threshold) >> DROPPED_BITS
    is_finite = levels < INFINITE_LEVEL
    blocks = torch.nn.functional.pad(levels * is_finite, (skipped, -(skipped + len(levels)) % MOMENT_BLOCK)).view(
        -1, MOMENT_BLOCK
    )
    floors = (blocks.amax(1) - (last - 1)).clamp(min=0)
    codes = (levels - _spread(floors, skipped, len(levels))).clamp(min=0 if signed else 1).where(is_finite, last)
    codes = codes + 128 * (bits < 0) if signed else codes * (levels != 0)
    return codes.to(torch.uint8), floors.to(FLOOR_DTYPE)


def _spread(floors: Tensor, skipped: int, length: int) -> Tensor:
    return floors.int()[:, None].expand(-1, MOMENT_BLOCK).flatten()[skipped : skipped + length]
