"""The blocks of csrc/blocks.h in torch's ops, to the same bits."""

import torch
from torch import Tensor

from zfx.ir.blocks import BLOCK

INFINITE_CODE, NAN_CODE = 127, -128
PER_CODE = float.fromhex("0x1.04104p-7")
SMALLEST_SCALE = 2.0**-126


def blocks_at(blocks: Tensor, codes: slice) -> Tensor:
    return blocks[..., codes.start // BLOCK : -(-codes.stop // BLOCK), :]


def _fields(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return blocks[:, :-BLOCK].view(torch.float32), blocks[:, -BLOCK:].view(torch.int8)


def encode(values: Tensor, blocks: Tensor) -> None:
    values = torch.nn.functional.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    scales, codes = _fields(blocks)
    scales.copy_(values.nan_to_num(0, 0, 0).abs_().amax(1, keepdim=True).mul_(PER_CODE).clamp_(min=SMALLEST_SCALE))
    codes.copy_((values * scales.reciprocal()).round_().nan_to_num_(NAN_CODE, INFINITE_CODE, -INFINITE_CODE))


def decode(parts: Tensor, codes: slice) -> Tensor:
    """The sum of the parts' values, in fp32."""
    first, *others = map(_values, blocks_at(parts, codes))
    return sum(others, first).flatten()[: codes.stop - codes.start]


def _values(blocks: Tensor) -> Tensor:
    scales, codes = _fields(blocks)
    wide = codes.float()
    return torch.where(wide.abs() < INFINITE_CODE, wide * scales, wide.where(codes != NAN_CODE, 0) * torch.inf)
