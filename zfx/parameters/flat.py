"""Tensors whose rows don't split evenly, so that each rank holds a range of their elements.

DTensor has no such placement. Its dispatcher is told `Shard(0)`, which is right for the ops that ignore where an
element lies, and `suits_dispatcher` keeps the others from it. Everybody else is told `Flat()`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Shard

from zfx import torch_private
from zfx.parameters import op_names
from zfx.parameters.parts import Part, is_flat, is_partial, part_of
from zfx.runtime.device.background import finish_updates


class Flat(torch_private.CustomShard):
    """`Shard(0)` of the flattened tensor. It compares equal to that, or `DTensor.from_local` would refuse it."""

    def __init__(self) -> None:
        super().__init__(0)

    def __hash__(self) -> int:
        return hash(Flat)  # DTensor's caches must still tell the two apart.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Flat, ()

    def __repr__(self) -> str:
        return "Flat()"

    __str__ = __repr__


def suits_dispatcher(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether DTensor gets the op right, as far as flat operands go."""
    values = (*args, *kwargs.values())
    if not any(map(is_flat, op_names.tensors_in(values))):
        return True
    if name in op_names.SUMS:
        return op_names.sums_everything(name, args, kwargs)
    if kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return False
    if name in op_names.CONVERSIONS:
        return True
    lists = [value for value in values if type(value) in (list, tuple) and value] if name[:2] == "_f" else []
    single = [value for value in values if isinstance(value, torch.Tensor)]
    calls = [[*items, *single] for items in zip(*lists, strict=False)] or [single]
    return name.startswith("_amp_foreach_") or all(_lie_alike(op_names.tensors_in(call)) for call in calls)


def _lie_alike(tensors: list[Any]) -> bool:
    if not any(map(is_flat, tensors)):
        return True
    return len({part_of(tensor) for tensor in tensors if tensor.dim() or is_partial(tensor)}) == 1


class Elements(torch.Tensor):
    """`to_local()` of a flat tensor. torch's loaders copy the whole tensor into it, as they can't slice that."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    part: Part

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        is_whole = not isinstance(other, DTensor) and getattr(other, "shape", None) == self.part.slot.shape
        return super().copy_(self.part.of(other) if is_whole else other, non_blocking)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> torch.Tensor:
        ctx.place = tensor.device_mesh, torch_private.placements(tensor), tensor.shape
        return torch_private.local_tensor(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        mesh, placements, shape = ctx.place
        spec = torch_private.dtensor_spec(mesh, placements, shape, gradient.dtype)
        return DTensor(gradient, spec, requires_grad=False)


class MayBeFlat(DTensor):
    """Overrides the methods of DTensor that take a shard for rows."""

    __slots__ = ()

    @property
    def placements(self) -> tuple[Placement, ...]:
        first = Flat() if is_flat(self) else Shard(0)
        return tuple(first if placement.is_shard(0) else placement for placement in torch_private.placements(self))

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        finish_updates()
        if not is_flat(self):
            rows = super().to_local(grad_placements=grad_placements)
            # A later step can see that an alias is still held, but not that the tensor itself is.
            return rows.detach() if rows is torch_private.local_tensor(self) else rows
        with torch_private.without_torch_function():
            if self.requires_grad and torch.is_grad_enabled():
                return _ToLocal.apply(self)
        local = torch_private.local_tensor(self).as_subclass(Elements)
        local.part = part_of(self)
        return local

    # torch.distributed.checkpoint knows only rectangles.

    def _boxes(self) -> dict[torch.Size, torch.Tensor]:
        finish_updates()
        return part_of(self).boxes(torch_private.local_tensor(self))

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        if not is_flat(self):
            return super().__create_chunk_list__()
        return [ChunkStorageMetadata(corner, box.shape) for corner, box in self._boxes().items()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        if not is_flat(self):
            return super().__create_write_items__(fqn, object)
        properties = TensorProperties.create_from_tensor(torch_private.local_tensor(self))
        written = (TensorWriteData(chunk, properties, self.shape) for chunk in self.__create_chunk_list__())
        return [WriteItem(MetadataIndex(fqn, d.chunk.offsets), WriteItemType.SHARD, tensor_data=d) for d in written]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._boxes()[index.offset] if is_flat(self) else super().__get_tensor_shard__(index)
