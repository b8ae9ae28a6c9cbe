"""Which rank orthogonalises which of Muon's matrices, and when.

In a *wave* each rank owns a few matrices. A message has a row for each owner, with one rank's parts of its matrices.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from zfx.ir.layout import Layout, Slot

DIRECTION_DTYPE = torch.bfloat16  # in which torch orthogonalises
SMALLEST_WAVE = 1 << 22  # elements for each rank, so that small matrices share their collectives
USUAL_ITERATIONS = 5


@dataclass(frozen=True)
class Matrix:
    bucket: int
    index: int
    slot: Slot
    owner: int
    start: int
    """In its owner's row."""


@dataclass(frozen=True, eq=False)
class Wave:
    matrices: tuple[Matrix, ...]
    width: int
    flops: int
    """Of the rank that has the most to do."""

    @property
    def scratch_bytes(self) -> int:
        """Three iterates of the largest matrix, and two of its Gram matrices."""
        return max(3 * m.slot.numel + 2 * min(m.slot.shape) ** 2 for m in self.matrices) * DIRECTION_DTYPE.itemsize

    def __repr__(self) -> str:
        return f"<wave of {len(self.matrices)}, from {self.matrices[0].slot.name}>"


def flops_of(slot: Slot) -> int:
    short, long = sorted(slot.shape)
    return USUAL_ITERATIONS * 2 * short * short * (2 * long + short)


def plan_waves(layout: Layout, names: Collection[str]) -> list[Wave]:
    """The costliest go first, so a wave's matrices are alike, whichever buckets they are in."""
    places = [
        (bucket.index, index, slot)
        for bucket in layout.buckets
        for index, slot in enumerate(bucket.slots)
        if bucket.trainable and slot.name in names
    ]
    places.sort(key=lambda place: flops_of(place[2]))
    waves: list[Wave] = []
    while places:
        matrices: list[Matrix] = []
        flops, widths = [0] * layout.world_size, [0] * layout.world_size
        room = max(SMALLEST_WAVE // layout.ways, places[-1][2].chunk)
        while places:
            owner, slot = flops.index(min(flops)), places[-1][2]
            if widths[owner] and widths[owner] + slot.chunk > room:
                break
            matrices.append(Matrix(*places.pop(), owner, widths[owner]))
            flops[owner] += flops_of(slot)
            widths[owner] += slot.chunk
        waves.append(Wave(tuple(matrices), max(widths), max(flops)))
    return waves
