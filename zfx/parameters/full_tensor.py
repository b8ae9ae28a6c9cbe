"""Puts one sharded tensor together, or takes it apart, outside any step."""

import math
from typing import Any

import torch

from zfx import torch_private
from zfx.parameters import mirrors
from zfx.parameters.parts import is_sharded, own_rows, part_of
from zfx.runtime.comm.collectives import ALL_GATHER
from zfx.runtime.comm.groups import World, join_world
from zfx.runtime.comm.rank_sync import lost_contact


def world_of(tensor: Any) -> World:
    """The ranks that hold a DTensor."""
    return join_world(tensor.device_mesh, torch_private.local_tensor(tensor).device)[0]


def gather_whole(tensor: torch.Tensor, world: World, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A new plain tensor on the device. All ranks call it, once they have met in `RankSync.together`."""
    with torch_private.without_torch_function():
        local, shape = torch_private.local_tensor(tensor).detach(), tuple(tensor.shape)
    world.device.join()
    local = local.to(dtype or local.dtype)
    if not is_sharded(tensor):
        return local.to(world.device.torch_device, copy=True)
    if not math.prod(shape):
        return local.new_empty(shape, device=world.device.torch_device)
    slot = part_of(tensor).slot
    whole = torch.empty(slot.ways, slot.chunk, dtype=local.dtype, device=world.device.torch_device)
    own = torch.zeros_like(whole[0])
    own[: local.numel()] = local.flatten()
    try:
        ALL_GATHER(whole.view(-1).view(torch.uint8), own.view(torch.uint8), group=world.shard_group(slot.ways))
    except RuntimeError as error:
        raise lost_contact("the all_gather of a whole parameter", error) from error
    result = slot.view(whole.view(-1))
    return result if result.numel() == whole.numel() else result.clone()


def scatter_whole(whole: torch.Tensor, target: torch.Tensor, world: World, source: int = 0) -> bool:
    """Writes the `source` rank's `whole` to each rank's part of `target`. Gives whether this rank's part changed.

    The other ranks' `whole` may be overwritten. The caller marks the edit, on all ranks alike, with `mark_edited`.
    """
    world.device.join()
    with torch_private.without_torch_function():
        local = torch_private.local_tensor(target).detach()
        whole = whole.detach().to(world.device.torch_device).contiguous()
        own = own_rows(whole, target).clone() if mirrors.is_rounded(target) else None
        world.broadcast(whole, "the broadcast of an edited weight", source)
        rows = own_rows(whole, target)
        # What the source read from a mirror, or saved from one, holds this rank's rows rounded.
        if own is not None and (home := mirrors.home_of(target)) and torch.equal(rows, own.to(home[0].bucket.dtype)):
            rows = own
        rows = rows.to(local.device, local.dtype)
        if changed := not torch.equal(rows, local):
            local.data.copy_(rows)
        if mirrors.needs_updates(target):
            mirrors.update_mirror(target, whole)
            mirrors.note(target, scattered=mirrors.version_of(target))
    return changed


def mark_edited(tensor: torch.Tensor) -> None:
    """Has the working copies derived again before the model next runs."""
    with torch_private.without_torch_function():
        is_mirrored = mirrors.notes(tensor).pop("scattered", None) == mirrors.version_of(tensor)
        torch.autograd.graph.increment_version(tensor)
        if is_mirrored:
            mirrors.mark_current(tensor)
