"""Which part of a tensor this rank holds. One axis of its mesh splits it, by rows or flat, and the others repeat it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard

from zfx import torch_private
from zfx.ir.layout import Slot


class Part(NamedTuple):
    slot: Slot
    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slot.shard_shape(self.number)

    @property
    def start(self) -> int:
        """At which element of the whole."""
        return min(self.number * self.slot.chunk, self.slot.numel) if self.slot.shape else 0

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """A view, if `whole` is contiguous."""
        return self.slot.shard_of(whole, self.number)

    def boxes(self, local: torch.Tensor) -> dict[torch.Size, torch.Tensor]:
        """Views of a flat part that are rectangular in the whole, by the index of their first element there."""
        boxes = dict(_boxes(self.slot.shape, self.start, self.start + local.numel()))
        pieces = local.split([math.prod(size) for size in boxes.values()]) if boxes else ()
        return {torch.Size(corner): piece.view(boxes[corner]) for corner, piece in zip(boxes, pieces, strict=True)}


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and sizes of a range of elements: the end of a row, whole rows, and the start of another."""
    width = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, width)
        if not within and (rows := (stop - start) // width):
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * width
        else:
            end = min(within + stop - start, width)
            yield from (((row, *corner), (1, *size)) for corner, size in _boxes(shape[1:], within, end))
            start += end - within


def shard_axis(tensor: Any) -> int | None:
    placements = torch_private.placements(tensor) if isinstance(tensor, DTensor) else ()
    return next((axis for axis, placement in enumerate(placements) if placement.is_shard()), None)


def is_sharded(tensor: Any) -> bool:
    return (axis := shard_axis(tensor)) is not None and tensor.device_mesh.size(axis) > 1


def is_partial(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and any(p.is_partial() for p in torch_private.placements(tensor))


def is_flat(tensor: Any) -> bool:
    """Whether the local tensor is a range of elements. It shows in its shape, so that no op can lose the fact."""
    local = torch_private.local_tensor(tensor)
    return local is not tensor and local.dim() < len(torch_private.whole_shape(tensor))


def is_contiguous_part(tensor: Any) -> bool:
    """Whether it is placed as a weight may be: whole, or one range of the elements on each rank."""
    *outer, last = torch_private.placements(tensor)
    return all(placement.is_replicate() for placement in outer) and (last.is_replicate() or last.is_shard(0))


def part_of(tensor: torch.Tensor) -> Part:
    shape = tuple(torch_private.whole_shape(tensor))
    if (axis := shard_axis(tensor)) is None:
        return Part(Slot("", shape, 0, 1), 0)
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    return Part(Slot("", shape, 0, mesh.size(axis), is_flat(tensor)), mesh.get_coordinate()[axis])


def new_part(shape: tuple[int, ...], mesh: DeviceMesh | None) -> Part:
    """What this rank would hold of a sharded parameter of this shape."""
    ways, number = (1, 0) if mesh is None else (mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1))
    return Part(Slot.even("", shape, ways), number)


def own_rows(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return part_of(like).of(whole) if is_sharded(like) else whole


def placements_on(mesh: DeviceMesh, sharded: bool) -> tuple[Placement, ...]:
    return *[Replicate()] * (mesh.ndim - 1), Shard(0) if sharded else Replicate()
