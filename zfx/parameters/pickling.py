"""Sharded tensors on their way into a file, and back."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters import mirrors
from zfx.parameters.full_tensor import gather_whole, world_of


class Unpickled:
    """Marks what a file gives in the place of a plain DTensor."""

    __slots__ = ()


def is_unpickled(value: Any) -> bool:
    return type(value) is DTensor or isinstance(value, Unpickled)


def shared_whole(tensor: Any, device: torch.device) -> torch.Tensor:
    """A plain copy. Aliases of one weight share it for as long as anyone holds it, so that ties show in a file."""
    source = mirrors.source_of(tensor)
    key = mirrors.stamp_of(source), device
    earlier_key, earlier = mirrors.notes(source).get("copy", (None, None))
    if earlier_key == key and (storage := earlier()) is not None:
        return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage).view(tensor.shape)
    if mirrors.is_known(tensor):
        whole = mirrors.known_whole(tensor)
    else:
        world_of(tensor).sync.together(f"reading a weight of shape {tuple(tensor.shape)}")
        whole = gather_whole(tensor, world_of(tensor))
    whole = whole.to(device, copy=True, memory_format=torch.contiguous_format)
    if mirrors.home_of(source) is not None:
        mirrors.note(source, copy=(key, weakref.ref(whole.untyped_storage())))
    return whole


def for_pickle(tensor: Any) -> torch.Tensor:
    """A plain tensor on the host if this rank knows the whole. Otherwise a DTensor, whose mesh tells its rows."""
    with torch_private.without_torch_function():
        if mirrors.is_known(tensor):
            return shared_whole(tensor, torch.device("cpu"))
        warnings.warn(
            "This pickle holds only a part of each sharded tensor: one rank's rows, which no other rank can load. "
            "Save a file on every rank, or use zfx.save, or zfx.full_state_dict for whole weights.",
            stacklevel=3,
        )
        with torch.no_grad():
            return tensor.clone()  # A view would bring its whole bucket.


def refuse_other_rows(pairs: Iterable[tuple[str, Any, Any]]) -> None:
    """Takes what is called what, its value, and the tensor that it is for. If a value is unpickled, all ranks call it.

    torch takes a shard for the rows of whichever rank holds it.
    """
    loaded = [pair for pair in pairs if is_unpickled(pair[1]) and isinstance(pair[2], DTensor)]
    if not loaded:
        return
    with torch_private.without_torch_function(), world_of(loaded[0][2]).all_or_none("loading sharded tensors"):
        for name, value, target in loaded:
            theirs, ours = (_part(tensor) for tensor in (value, target))
            if theirs != ours and not all(placement.is_replicate() for placement in value.placements):
                raise ZfxError(
                    f"{name} holds only the rows of {theirs}, so {ours} can't load it. Have each rank load the file "
                    "that it wrote, or save with zfx.save or zfx.full_state_dict, which any ranks can load."
                )


def _part(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"rank {(mesh.get_coordinate() or [None])[-1]} of {mesh.size(-1)}"
