"""Makes an op on a sharded weight mean what it does on one process.

A DTensor alone would draw the same random numbers for each rank's rows, edit a temporary when it is indexed, and refuse
a whole tensor as an operand. Such an op runs here on whole tensors instead. A read takes them from their mirrors if it
can, so that one rank may do it alone. An edit gathers them, and rank 0's result is kept.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from zfx.parameters import in_place, mirrors, op_names, reads
from zfx.parameters.clipping import over_all_stages
from zfx.parameters.flat import suits_dispatcher
from zfx.parameters.full_tensor import scatter_whole, world_of
from zfx.parameters.op_names import name_of, tensors_in
from zfx.parameters.parts import is_contiguous_part, is_flat, is_partial, is_sharded
from zfx.parameters.tensors import (
    Derived,
    GuardedShard,
    Piece,
    Routed,
    Shard,
    is_exact_scalar,
    needs_gradient,
    parts_of,
)


def run_as_if_whole(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs any torch function. Torch functions of subclasses must be off."""
    tensors, name = tensors_in((*args, *kwargs.values())), name_of(func)
    first = args[0] if args else next(iter(kwargs.values()), None)
    if name in op_names.ALIASES and isinstance(first, Shard | Piece):
        return first if isinstance(first, Piece) else reads.alias_of(first)
    if not any(isinstance(t, Routed) for t in tensors) or op_names.ignores_values(func, name):
        return func(*args, **kwargs)
    if op_names.is_collective(func):  # It writes behind autograd's back.
        is_sharded_op = func.__module__ != dist.broadcast.__module__ or not in_place.shards_in(tensors)
        return func(*args, **kwargs) if is_sharded_op else in_place.communicate(func, args, kwargs, tensors)
    if name == "to" or name.endswith("_as"):  # These take nothing but the shape or type of their second tensor.
        if not isinstance(first, Routed):
            return func(*args, **kwargs)
        tensors = [first]
    written = op_names.written_by(name, args, kwargs)
    if targets := [tensor for tensor in written if isinstance(tensor, Shard | Piece)]:
        return in_place.run_edit(func, args, kwargs, tensors, targets)
    if isinstance(first, Shard | Piece) and args:
        if name in op_names.FACTORIES:
            if name == "new_empty" and "device" in kwargs and args[1:] == (first.shape,) and isinstance(first, Shard):
                return _staged(func, args, kwargs)
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if name in op_names.POINTERS:
            # That a shard has no address is how torch knows it. It gets one when a writer asks for its storage.
            has_memory = name != "data_ptr" or "pinned" in mirrors.notes(parts_of(first)[0])
            return func(reads.pinned(first), *args[1:], **kwargs) if has_memory else 0
        if name in op_names.RANDOM_FACTORIES and isinstance(first, GuardedShard):
            return _random_like(func, args, kwargs)
        if op_names.may_be_view(name) and not needs_gradient(first) and is_contiguous_part(parts_of(first)[0]):
            return reads.as_view(func, args, kwargs)
    if name in op_names.TO_PYTHON or not (_suits_dtensor(name, tensors) and suits_dispatcher(name, args, kwargs)):
        return reads.read(func, args, kwargs)
    if written:  # Code that was written for FSDP2 keeps state in DTensors of its own.
        by_rows = op_names.is_elementwise(name) and all(isinstance(tensor, DTensor) for tensor in written)
        return func(*args, **kwargs) if by_rows else reads.read(func, args, kwargs)
    is_mirrored = any(map(mirrors.has_room, tensors)) and all(map(mirrors.is_known, tensors))
    # Of other ops, DTensor gets few right if rows are split unevenly.
    gathers = name not in op_names.SUMS and any(map(is_sharded, tensors))
    if (is_mirrored or gathers) and not op_names.is_elementwise(name):
        return reads.read(func, args, kwargs)
    return reads.on_rows(func, args, kwargs, tensors, is_mirrored)


def _suits_dtensor(name: str, tensors: list[Any]) -> bool:
    """Whether the operands are DTensors, or plain scalars that mean the same on all ranks."""
    if not any(isinstance(tensor, DTensor) for tensor in tensors):
        return False
    if name not in op_names.COPIES | op_names.FILLS and any(map(needs_gradient, tensors)):
        return False  # A rank's gradient is its own, where a DTensor's is that of all ranks.
    if len({repr(tensor.placements) for tensor in tensors if is_partial(tensor)}) > 1:
        return False  # In torch 2.11 it can't add a sum to a norm.
    scalars = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    return not scalars or (op_names.is_elementwise(name) and all(map(is_exact_scalar, scalars)))


def _staged(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """torch.distributed.checkpoint stages a shard in a new tensor of its shape."""
    if not is_flat(args[0]):
        return func(*args, **kwargs)
    staged = torch.empty_like(args[0], **kwargs)
    staged.__class__ = Derived
    return staged


def _random_like(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    like, world = args[0], world_of(args[0])
    world.sync.together(f"{func.__name__} of a weight")
    whole = func(torch.empty(like.shape, dtype=like.dtype, device=world.device.torch_device), *args[1:], **kwargs)
    result = run_as_if_whole(torch.zeros_like, (like,), {"dtype": whole.dtype})
    scatter_whole(whole, result, world)
    return result


def _route(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    result = run_as_if_whole(func, args, kwargs)
    return over_all_stages(args[0], result) if func is torch.linalg.vector_norm and args else result


Routed.route = staticmethod(_route)
