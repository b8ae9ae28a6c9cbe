"""Ops that change sharded tensors. Unless each rank can edit its own rows, they gather, and keep rank 0's result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters import mirrors, op_names
from zfx.parameters.flat import suits_dispatcher
from zfx.parameters.full_tensor import gather_whole, mark_edited, scatter_whole, world_of
from zfx.parameters.op_names import call_with, name_of, tensors_in
from zfx.parameters.parts import is_contiguous_part, is_flat, own_rows, placements_on
from zfx.parameters.pickling import refuse_other_rows
from zfx.parameters.tensors import (
    Derived,
    Piece,
    Shard,
    is_exact_scalar,
    parts_of,
    wholes_of,
)


def run_edit(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    name, shards = name_of(func), [parts_of(target)[0] for target in targets]
    if name in ("copy_", "_foreach_copy_") and len(args) > 1:
        sources = zip(tensors_in(args[1:2]), shards, strict=False)
        refuse_other_rows((f"A tensor of shape {tuple(source.shape)}", source, shard) for source, shard in sources)
    by_rows = all(isinstance(t, DTensor) or (is_exact_scalar(t) and name != "copy_") for t in tensors)
    by_rows = by_rows and op_names.is_elementwise(name) and suits_dispatcher(name, args, kwargs)
    is_mirrored = any(map(mirrors.needs_updates, shards))
    is_mirrored = is_mirrored and all(mirrors.is_known(parts_of(tensor)[0]) for tensor in tensors)
    meshes = {t.device_mesh.shape for t in tensors if isinstance(t, DTensor)}
    if by_rows and not is_mirrored and len(meshes) > 1 and "_foreach_" not in name:  # A rank has other rows of each.
        return _edit_together(func, args, kwargs, tensors, targets)
    if name.startswith("_amp_foreach_") or (by_rows and not is_mirrored) or not all(map(is_contiguous_part, shards)):
        for target in targets:
            mirrors.drop_mirror(target)
            if "_foreach_" in name:
                torch.autograd.graph.increment_version(target)  # These bump no DTensor's version.
        flat = [] if suits_dispatcher(name, args, kwargs) else filter(is_flat, tensors)
        wholes = {id(t): t.redistribute(placements=placements_on(t.device_mesh, sharded=False)) for t in flat}
        return _reported(call_with(wholes, func, args, kwargs), shards, is_mirrored=False)
    # What a rank computed for itself is its own, as under DDP.
    if by_rows or all(isinstance(shard, Derived) and mirrors.is_known(shard) for shard in shards):
        return _reported(_edit_alone(func, args, kwargs, tensors, targets), shards, is_mirrored=True)
    return _edit_together(func, args, kwargs, tensors, targets)


def _reported(result: Any, shards: list[Any], is_mirrored: bool) -> Any:
    """Tells the models whose weights were edited."""
    masters = [source for source in map(mirrors.source_of, shards) if "zfx_engine" in vars(source)]
    for engine in dict.fromkeys(master.zfx_engine for master in masters):
        engine.follow_edit([master for master in masters if master.zfx_engine is engine], is_mirrored)
    return result


class _Edit:
    """An in-place op, on whole copies of the tensors that it changes."""

    def __init__(self, func: Any, tensors: list[Any], targets: list[Any], copy: Callable[[Any], torch.Tensor]) -> None:
        self.func, self.targets = func, targets
        self.shards = {id(mirrors.source_of(shard)): shard for shard, _ in map(parts_of, targets)}
        self.wholes = {key: copy(shard) for key, shard in self.shards.items()}
        self.stand_ins: dict[int, torch.Tensor] = {}
        for tensor in tensors:
            shard, view_of = parts_of(tensor)
            if (whole := self.wholes.get(id(mirrors.source_of(shard)))) is not None:
                # Autograd then refuses the edits that it would refuse on a plain parameter.
                self.stand_ins[id(tensor)] = (
                    view_of(whole).detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)
                )
        self.others = [tensor for tensor in tensors if id(tensor) not in self.stand_ins]

    def run(self, args: tuple, kwargs: dict[str, Any], operands: dict[int, torch.Tensor]) -> Any:
        def places() -> list[tuple[Any, ...]]:
            wholes = (self.stand_ins[id(target)] for target in self.targets)
            return [(whole.shape, whole.stride(), torch_private.storage_id(whole)) for whole in wholes]

        device = next(iter(self.wholes.values())).device
        operands = {key: tensor.to(device) for key, tensor in operands.items()}
        before, result = places(), call_with(operands | self.stand_ins, self.func, args, kwargs)
        if before != places():
            name = name_of(self.func)
            raise ZfxError(f"{name} would change a compiled weight's shape or memory: do that before zfx.compile.")
        if type(result) in (list, tuple) and op_names.is_in_place(name_of(self.func)):
            return args[0]
        return next((target for target in self.targets if self.stand_ins[id(target)] is result), result)

    def keep_own_rows(self) -> None:
        for key, shard in self.shards.items():
            whole, local = self.wholes[key].detach(), torch_private.local_tensor(shard)
            for axis, placement in enumerate(shard.placements):
                if placement.is_partial("sum") and shard.device_mesh.get_local_rank(axis):
                    whole = torch.zeros_like(whole)
            local.data.copy_(own_rows(whole, shard))
            torch.autograd.graph.increment_version(shard)
            mirrors.update_mirror(shard, whole)


def _edit_alone(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    edit = _Edit(func, tensors, targets, functools.partial(mirrors.known_whole, copy=True))
    result = edit.run(args, kwargs, wholes_of(edit.others, name_of(func)))
    edit.keep_own_rows()
    return result


def shards_in(tensors: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors if isinstance(tensor, Shard | Piece)]


def communicate(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    """A collective of the script's own, such as `dist.broadcast(p.data, 0)`. It is complete when this returns."""
    name = name_of(func)
    if name in ("send", "isend"):
        return call_with(wholes_of(tensors, name), func, args, kwargs)
    edit = _Edit(func, tensors, shards_in(tensors), lambda t: wholes_of([t], name, exact=True)[id(t)].clone())
    if isinstance(work := edit.run(args, kwargs, {}), dist.Work):
        work.wait()
    edit.keep_own_rows()
    return work


def _edit_together(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    name, first = name_of(func), parts_of(targets[0])[0]
    world, doing = world_of(first), f"{name} on a weight of shape {tuple(first.shape)}"
    world.sync.together(doing)
    overwrites = name == "copy_" and targets[0] is first and not isinstance(tensors[-1], Shard | Piece)

    def copy(shard: Any) -> torch.Tensor:
        if overwrites:
            return torch.empty(shard.shape, dtype=shard.dtype, device=world.device.torch_device)
        return gather_whole(shard, world)

    edit = _Edit(func, tensors, targets, copy)
    operands = wholes_of(edit.others, name, exact=True)
    with world.all_or_none(doing):
        result = edit.run(args, kwargs, operands)
    for key, shard in edit.shards.items():
        scatter_whole(edit.wholes[key], shard, world)
        mark_edited(shard)
    if op_names.is_random(name) and args and result is first:
        # Rejection sampling goes on from this result, and all ranks must see it whole and alike.
        return Piece.of(*parts_of(first), edit.stand_ins[id(first)], is_exact=True)
    return result
