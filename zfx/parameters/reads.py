"""Ops that read sharded tensors: on whole ones, on each rank's rows, or as views that are read later."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters import mirrors, op_names
from zfx.parameters.op_names import call_with, name_of, tensors_in
from zfx.parameters.parts import is_sharded
from zfx.parameters.pickling import shared_whole
from zfx.parameters.recipes import Recipe, attach_recipe, combine, recipe_in
from zfx.parameters.tensors import (
    Derived,
    GuardedShard,
    Piece,
    Shard,
    Unsharded,
    Whole,
    differentiable,
    needs_gradient,
    parts_of,
    wholes_of,
)


def alias_of(tensor: Shard) -> Shard:
    with torch.inference_mode(tensor.is_inference()):  # Autograd is about to give it the same version counter.
        alias: Any = tensor.detach()
        # DTensor's own has a counter of its own, and would hide what `dcp.load` writes through `to_local()`.
        torch_private.set_local_tensor(alias, torch_private.local_tensor(tensor).detach())
    alias.__class__ = Derived if isinstance(tensor, Derived) else GuardedShard
    mirrors.note(alias, source=mirrors.source_of(tensor))
    mirrors.give_memory(alias)
    return alias


def as_view(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    (weight, view_of), rest = parts_of(args[0]), args[1:]
    base = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    if func is torch.Tensor.__iter__:
        return iter(as_view(torch.Tensor.unbind, args, {}))
    try:
        views = func(view_of(base), *rest, **kwargs)
    except RuntimeError:  # The result depends on values, as with a mask, so it is a copy.
        return read(func, args, kwargs)
    several = isinstance(views, list | tuple)
    if any(torch_private.storage_id(view) != torch_private.storage_id(base) for view in tensors_in([views])):
        return read(func, args, kwargs)

    def replay(index: int, whole: torch.Tensor) -> torch.Tensor:
        result = func(view_of(whole), *rest, **kwargs)
        return result[index] if several else result

    is_exact = isinstance(args[0], Piece) and args[0].is_exact
    pieces = [Piece.of(weight, functools.partial(replay, i), v, is_exact) for i, v in enumerate(tensors_in([views]))]
    return tuple(pieces) if several else pieces[0]


def pinned(tensor: Any) -> torch.Tensor:
    """A copy whose memory lasts as long as the tensor, for writers such as safetensors."""
    weight, view_of = parts_of(tensor)
    if mirrors.source_of(weight) is weight and mirrors.home_of(weight) is not None:
        return tensor  # A parameter would keep the copy for good.
    stamp, whole = mirrors.notes(weight).get("pinned", (None, None))
    if stamp != mirrors.stamp_of(weight):
        whole = shared_whole(weight, weight.device)
        mirrors.note(weight, pinned=(mirrors.stamp_of(weight), whole))
    return view_of(whole)


def _recipe(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any]) -> Recipe | None:
    recipes, others = {}, {}
    for tensor in tensors:
        weight, view_of = parts_of(tensor)
        if mirrors.is_rounded(weight) and mirrors.is_known(weight):
            recipes[id(tensor)] = Recipe.reading(weight, view_of)
        elif (recipe := recipe_in(tensor)) is not None:
            recipes[id(tensor)] = recipe
        elif type(tensor) in (torch.Tensor, torch.nn.Parameter, Whole) and not needs_gradient(tensor):
            others[id(tensor)] = tensor
        else:
            return None
    is_exact = any(isinstance(tensor, Piece) and tensor.is_exact for tensor in tensors)
    return None if is_exact or op_names.is_random(name_of(func)) else combine(func, args, kwargs, recipes, others)


def read(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    name, tensors = name_of(func), tensors_in((*args, *kwargs.values()))
    recipe, stand_ins = _recipe(func, args, kwargs, tensors), wholes_of(tensors, name)
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor | Unsharded)]
    for tensor in tensors:
        if id(tensor) in stand_ins:
            # An offloaded weight is on the host, though the model is on the device.
            place = next((other for other in plain if other.dim() and mirrors.home_of(parts_of(tensor)[0])), tensor)
            whole = stand_ins[id(tensor)].to(place.device, copy=name in ("numpy", "__array__") or tensor.requires_grad)
            stand_ins[id(tensor)] = differentiable(tensor, whole)
    before = [mirrors.version_of(whole) for whole in stand_ins.values()]
    result = call_with(stand_ins, func, args, kwargs)
    if before != [mirrors.version_of(whole) for whole in stand_ins.values()]:
        raise ZfxError(f"{name} changes a sharded weight as it reads it: call it inside zfx.gathered.")
    if any(result is tensor for tensor in tensors):
        if isinstance(result, Whole) and op_names.is_in_place(name):
            attach_recipe(result, recipe)
        return result
    borrowed = {torch_private.storage_id(whole) for whole in stand_ins.values()}
    could_be_dtensor = not plain and not any(isinstance(tensor, Piece) for tensor in tensors)

    def own(tensor: Any, recipe: Recipe | None) -> Any:
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout is not torch.strided:
            return tensor
        tensor = tensor.clone() if torch_private.storage_id(tensor) in borrowed else tensor
        if recipe is not None or could_be_dtensor:
            tensor.__class__ = Whole
            attach_recipe(tensor, recipe)
        return tensor

    return type(result)(own(item, None) for item in result) if type(result) in (list, tuple) else own(result, recipe)


def on_rows(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], is_mirrored: bool) -> Any:
    """DTensor runs the op. An elementwise one is repeated on the mirrors, which the result then has too."""
    name, result = name_of(func), func(*args, **kwargs)
    made = [tensor for tensor in tensors_in([result]) if type(tensor) is DTensor]
    for tensor in made:
        tensor.__class__ = GuardedShard if name == "empty_like" else Derived
        if name in op_names.CONVERSIONS and "pinned" in mirrors.notes(tensors[0]):
            mirrors.note(tensor, pinned=(None, None))
    if is_mirrored and any(map(is_sharded, made)):
        wholes = {id(tensor): mirrors.known_whole(tensor) for tensor in tensors if isinstance(tensor, DTensor)}
        borrowed = set(map(torch_private.storage_id, wholes.values()))
        with torch.no_grad():
            results = tensors_in([call_with(wholes, func, args, kwargs)])
        for tensor, whole in zip(tensors_in([result]), results, strict=True):
            mirrors.attach_mirror(tensor, whole.clone() if torch_private.storage_id(whole) in borrowed else whole)
        if isinstance(result, Derived):
            attach_recipe(result, _recipe(func, args, kwargs, tensors))
    for tensor in made:
        mirrors.give_memory(tensor)
    return result
