"""Makes an op on a sharded weight mean what it does on one process.

A DTensor alone would draw the same random numbers for each rank's rows, edit a temporary when it is indexed, and refuse
a whole tensor as an operand. Such an op runs here on whole tensors instead. A read takes them from their mirrors if it
can, so that one rank may do it alone. An edit gathers them, and rank 0's result is kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters import mirrors, op_names
from zfx.parameters.full_tensor import gather_whole, mark_edited, scatter_whole, world_of
from zfx.parameters.mirrors import is_sharded
from zfx.parameters.op_names import call_with, name_of, tensors_in
from zfx.parameters.pickling import for_pickle, refuse_other_rows, shared_whole
from zfx.parameters.recipes import Recipe, attach_recipe, combine, recipe_in


class Leading:
    """Its torch function goes first, since it may stand for another tensor just now."""

    __slots__ = ()
    __torch_function__: Any


class Routed:
    """A tensor whose ops come here."""

    __slots__ = ()

    @classmethod
    @torch_private.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if any(issubclass(kind, Leading) for kind in types):
            return NotImplemented
        if isinstance(args[-1] if args else None, Leading):  # `==` asks only its left operand.
            return args[-1].__torch_function__(func, types, args, kwargs)
        with torch_private.without_torch_function():
            return run_as_if_whole(func, args, kwargs or {})

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class Shard(Routed, DTensor):
    __slots__ = ()
    # torch.compile would take it for a plain DTensor, and go around its torch function.
    __tensor_flatten__ = torch_private.Absent()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return for_pickle(self).__reduce_ex__(protocol)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        with torch_private.without_torch_function():
            if not is_sharded(self) or not _is_by_rows(self):
                return _differentiable(self, _gathered(self))
            if mirrors.home_of(self) and mirrors.is_known(self) and not mirrors.is_rounded(self):
                return _differentiable(self, mirrors.known_whole(self, copy=True))
            _meet([self], "full_tensor")
            return _differentiable(self, gather_whole(self, world_of(self)))


class GuardedShard(Shard):
    """What `.data` and `.detach()` of a weight or gradient give. All ranks keep rank 0's edits."""

    __slots__ = ()


class Derived(Shard):
    """Computed from a weight or gradient. A DTensor would give Python this rank's share of a sum as the sum."""

    __slots__ = ()


# torch.distributed.checkpoint copies the slots that it finds under this name.
GuardedShard.__slots__ = Derived.__slots__ = DTensor.__slots__  # type: ignore[assignment]


class Unsharded(Routed, torch.Tensor):
    """What looks whole on each rank."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> torch.Tensor:
        with torch_private.without_torch_function():
            return _stand_ins([self], "a copy")[id(self)].detach().clone()

    def full_tensor(self) -> torch.Tensor:
        """As a DTensor's: exact, and all ranks call it."""
        with torch_private.without_torch_function():
            return _stand_ins([self], "full_tensor", exact=True)[id(self)].detach()


class Whole(Unsharded):
    """An ordinary tensor that was computed from mirrors."""

    def to_local(self) -> torch.Tensor:
        return self._plain()


class Piece(Unsharded):
    """A view of a sharded tensor. It holds no memory: each op on it reads the whole."""

    weight: Any
    view_of: Callable[[torch.Tensor], torch.Tensor]
    is_exact: bool

    @staticmethod
    def of(weight: Any, view_of: Callable[[torch.Tensor], torch.Tensor], like: torch.Tensor, is_exact: bool) -> "Piece":
        piece = torch_private.make_wrapper(Piece, like, weight.device)
        piece.weight, piece.view_of, piece.is_exact = weight, view_of, is_exact
        return piece

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        raise ZfxError(f"{func} can't take a view of a sharded weight: clone the view, or use zfx.gathered.")


def run_as_if_whole(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs any torch function. Torch functions of subclasses must be off."""
    tensors, name = tensors_in((*args, *kwargs.values())), name_of(func)
    first = args[0] if args else next(iter(kwargs.values()), None)
    if name in op_names.ALIASES and isinstance(first, Shard | Piece):
        return first if isinstance(first, Piece) else _alias(first)
    if not any(isinstance(t, Routed) for t in tensors) or op_names.ignores_values(func, name):
        return func(*args, **kwargs)
    if op_names.is_collective(func):  # It writes behind autograd's back.
        is_sharded_op = func.__module__ != dist.broadcast.__module__ or not _shards_in(tensors)
        return func(*args, **kwargs) if is_sharded_op else _communicate(func, args, kwargs, tensors)
    if name == "to" or name.endswith("_as"):  # These take nothing but the shape or type of their second tensor.
        if not isinstance(first, Routed):
            return func(*args, **kwargs)
        tensors = [first]
    written = op_names.written_by(name, args, kwargs)
    if targets := [tensor for tensor in written if isinstance(tensor, Shard | Piece)]:
        return _edit(func, args, kwargs, tensors, targets)
    if isinstance(first, Shard | Piece) and args:
        if name in op_names.FACTORIES:
            if name == "new_empty" and "device" in kwargs and args[1:] == (first.shape,) and isinstance(first, Shard):
                return func(*args, **kwargs)  # torch.distributed.checkpoint stages a shard so.
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        if name in op_names.POINTERS:
            # That a shard has no address is how torch knows it. It gets one when a writer asks for its storage.
            has_memory = name != "data_ptr" or "pinned" in mirrors.notes(_parts_of(first)[0])
            return func(_pinned(first), *args[1:], **kwargs) if has_memory else 0
        if name in op_names.RANDOM_FACTORIES and isinstance(first, GuardedShard):
            return _random_like(func, args, kwargs)
        if op_names.may_be_view(name) and not _needs_gradient(first) and _is_by_rows(_parts_of(first)[0]):
            return _view(func, args, kwargs)
    if written or name in op_names.TO_PYTHON or not _suits_dtensor(name, tensors):
        return _read(func, args, kwargs)
    is_mirrored = any(map(mirrors.has_room, tensors)) and all(map(mirrors.is_known, tensors))
    # Of other ops, DTensor gets few right if rows are split unevenly.
    gathers = name not in op_names.SUMS and any(map(is_sharded, tensors))
    if (is_mirrored or gathers) and not op_names.is_elementwise(name):
        return _read(func, args, kwargs)
    return _on_rows(func, args, kwargs, tensors, is_mirrored)


def _suits_dtensor(name: str, tensors: list[Any]) -> bool:
    """Whether the operands are DTensors, or plain scalars that mean the same on all ranks."""
    if not any(isinstance(tensor, DTensor) for tensor in tensors):
        return False
    if name not in op_names.COPIES | op_names.FILLS and any(map(_needs_gradient, tensors)):
        return False  # A rank's gradient is its own, where a DTensor's is that of all ranks.
    scalars = [tensor for tensor in tensors if not isinstance(tensor, DTensor)]
    return not scalars or (op_names.is_elementwise(name) and all(map(_is_exact_scalar, scalars)))


def _is_exact_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and not isinstance(tensor, Piece) and recipe_in(tensor) is None


def _needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_by_rows(tensor: Any) -> bool:
    return tensor.placements[0].is_replicate() or tensor.placements[0].is_shard(0)


def _alias(tensor: Shard) -> Shard:
    with torch.inference_mode(tensor.is_inference()):  # Autograd is about to give it the same version counter.
        alias: Any = tensor.detach()
    alias.__class__ = Derived if isinstance(tensor, Derived) else GuardedShard
    mirrors.note(alias, source=mirrors.source_of(tensor))
    mirrors.give_memory(alias)
    return alias


def _parts_of(tensor: Any) -> tuple[Any, Callable[[torch.Tensor], torch.Tensor]]:
    return (tensor.weight, tensor.view_of) if isinstance(tensor, Piece) else (tensor, lambda whole: whole)


def _view(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    (weight, view_of), rest = _parts_of(args[0]), args[1:]
    base = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    if func is torch.Tensor.__iter__:
        return iter(_view(torch.Tensor.unbind, args, {}))
    try:
        views = func(view_of(base), *rest, **kwargs)
    except RuntimeError:  # The result depends on values, as with a mask, so it is a copy.
        return _read(func, args, kwargs)
    several = isinstance(views, list | tuple)
    if any(torch_private.storage_id(view) != torch_private.storage_id(base) for view in tensors_in([views])):
        return _read(func, args, kwargs)

    def replay(index: int, whole: torch.Tensor) -> torch.Tensor:
        result = func(view_of(whole), *rest, **kwargs)
        return result[index] if several else result

    is_exact = isinstance(args[0], Piece) and args[0].is_exact
    pieces = [Piece.of(weight, functools.partial(replay, i), v, is_exact) for i, v in enumerate(tensors_in([views]))]
    return tuple(pieces) if several else pieces[0]


def _pinned(tensor: Any) -> torch.Tensor:
    """A copy whose memory lasts as long as the tensor, for writers such as safetensors."""
    weight, view_of = _parts_of(tensor)
    if mirrors.source_of(weight) is weight and mirrors.home_of(weight) is not None:
        return tensor  # A parameter would keep the copy for good.
    stamp, whole = mirrors.notes(weight).get("pinned", (None, None))
    if stamp != mirrors.stamp_of(weight):
        whole = shared_whole(weight, weight.device)
        mirrors.note(weight, pinned=(mirrors.stamp_of(weight), whole))
    return view_of(whole)


# Whole tensors in the place of sharded ones.


class _Unshard(torch.autograd.Function):
    """The gradient goes on as this rank's own, until it reaches a parameter and is averaged."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, whole: list[torch.Tensor]) -> torch.Tensor:
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _differentiable(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return _Unshard.apply(tensor, [whole]) if _needs_gradient(tensor) else whole


def _meet(shards: list[Any], name: str) -> None:
    what = "a weight" if _is_by_rows(shards[0]) else "a value that is computed from sharded weights or gradients"
    doing = f"reading {what}" if name in op_names.TO_PYTHON else f"{name} on {what}"
    world_of(shards[0]).sync.together(f"{doing} of shape {tuple(shards[0].shape)}")


def _gathered(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, Shard) and _is_by_rows(tensor):
        return gather_whole(tensor, world_of(tensor)).to(tensor.device)
    with torch.no_grad():
        return DTensor.full_tensor(tensor).detach()


def _stand_ins(tensors: list[Any], name: str, exact: bool = False) -> dict[int, torch.Tensor]:
    """Plain tensors for those that aren't, by their ids. Unless they must be `exact`, mirrors will do."""
    parts = {}
    for tensor in tensors:
        if exact and (recipe := recipe_in(tensor)) is not None and not isinstance(tensor, DTensor):
            parts[id(tensor)] = recipe.weight, recipe.compute
        elif isinstance(tensor, DTensor | Piece):
            parts[id(tensor)] = _parts_of(tensor)
    exact |= any(isinstance(tensor, Piece) and tensor.is_exact for tensor in tensors)
    shards = {id(mirrors.source_of(shard)): shard for shard, _ in parts.values()}
    # Unless all ranks are known to be here, they must agree on what to gather.
    missing = {k: t for k, t in shards.items() if not mirrors.is_known(t) or (exact and is_sharded(t))}
    if ours := [tensor for tensor in missing.values() if isinstance(tensor, Shard)]:
        _meet(ours, name)
    wholes = {key: _gathered(t) if key in missing else mirrors.known_whole(t) for key, t in shards.items()}
    return {key: compute(wholes[id(mirrors.source_of(shard))]) for key, (shard, compute) in parts.items()}


def _recipe(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any]) -> Recipe | None:
    recipes, others = {}, {}
    for tensor in tensors:
        weight, view_of = _parts_of(tensor)
        if mirrors.is_rounded(weight) and mirrors.is_known(weight):
            recipes[id(tensor)] = Recipe.reading(weight, view_of)
        elif (recipe := recipe_in(tensor)) is not None:
            recipes[id(tensor)] = recipe
        elif type(tensor) in (torch.Tensor, torch.nn.Parameter, Whole) and not _needs_gradient(tensor):
            others[id(tensor)] = tensor
        else:
            return None
    is_exact = any(isinstance(tensor, Piece) and tensor.is_exact for tensor in tensors)
    return None if is_exact or op_names.is_random(name_of(func)) else combine(func, args, kwargs, recipes, others)


# Reads.


def _read(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    name, tensors = name_of(func), tensors_in((*args, *kwargs.values()))
    recipe, stand_ins = _recipe(func, args, kwargs, tensors), _stand_ins(tensors, name)
    plain = [tensor for tensor in tensors if not isinstance(tensor, DTensor | Unsharded)]
    for tensor in tensors:
        if id(tensor) in stand_ins:
            # An offloaded weight is on the host, though the model is on the device.
            place = next((other for other in plain if other.dim() and mirrors.home_of(_parts_of(tensor)[0])), tensor)
            whole = stand_ins[id(tensor)].to(place.device, copy=name in ("numpy", "__array__") or tensor.requires_grad)
            stand_ins[id(tensor)] = _differentiable(tensor, whole)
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


def _on_rows(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], is_mirrored: bool) -> Any:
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


def _random_like(func: Any, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    like, world = args[0], world_of(args[0])
    world.sync.together(f"{func.__name__} of a weight")
    whole = func(torch.empty(like.shape, dtype=like.dtype, device=world.device.torch_device), *args[1:], **kwargs)
    result = run_as_if_whole(torch.zeros_like, (like,), {"dtype": whole.dtype})
    scatter_whole(whole, result, world)
    return result


# Edits.


def _edit(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    name, shards = name_of(func), [_parts_of(target)[0] for target in targets]
    if name in ("copy_", "_foreach_copy_") and len(args) > 1:
        sources = zip(tensors_in(args[1:2]), shards, strict=False)
        refuse_other_rows((f"A tensor of shape {tuple(source.shape)}", source, shard) for source, shard in sources)
    by_rows = all(isinstance(t, DTensor) or (_is_exact_scalar(t) and name != "copy_") for t in tensors)
    by_rows = by_rows and op_names.is_elementwise(name)
    is_mirrored = any(map(mirrors.needs_updates, shards))
    is_mirrored = is_mirrored and all(mirrors.is_known(_parts_of(tensor)[0]) for tensor in tensors)
    if name.startswith("_amp_foreach_") or (by_rows and not is_mirrored) or not all(map(_is_by_rows, shards)):
        for target in targets:
            mirrors.drop_mirror(target)
            if "_foreach_" in name:
                torch.autograd.graph.increment_version(target)  # These bump no DTensor's version.
        return _reported(func(*args, **kwargs), shards, is_mirrored=False)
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
        self.shards = {id(mirrors.source_of(shard)): shard for shard, _ in map(_parts_of, targets)}
        self.wholes = {key: copy(shard) for key, shard in self.shards.items()}
        self.stand_ins: dict[int, torch.Tensor] = {}
        for tensor in tensors:
            shard, view_of = _parts_of(tensor)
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
            if shard.placements[0].is_partial() and shard.placements[0].reduce_op == "sum":
                whole = whole if world_of(shard).rank == 0 else torch.zeros_like(whole)
            local.data.copy_(mirrors.own_rows(whole, shard))
            torch.autograd.graph.increment_version(shard)
            mirrors.update_mirror(shard, whole)


def _edit_alone(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    edit = _Edit(func, tensors, targets, functools.partial(mirrors.known_whole, copy=True))
    result = edit.run(args, kwargs, _stand_ins(edit.others, name_of(func)))
    edit.keep_own_rows()
    return result


def _shards_in(tensors: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors if isinstance(tensor, Shard | Piece)]


def _communicate(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    """A collective of the script's own, such as `dist.broadcast(p.data, 0)`. It is complete when this returns."""
    name = name_of(func)
    if name in ("send", "isend"):
        return call_with(_stand_ins(tensors, name), func, args, kwargs)
    edit = _Edit(func, tensors, _shards_in(tensors), lambda t: _stand_ins([t], name, exact=True)[id(t)].clone())
    if isinstance(work := edit.run(args, kwargs, {}), dist.Work):
        work.wait()
    edit.keep_own_rows()
    return work


def _edit_together(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list[Any], targets: list[Any]) -> Any:
    name, first = name_of(func), _parts_of(targets[0])[0]
    world, doing = world_of(first), f"{name} on a weight of shape {tuple(first.shape)}"
    world.sync.together(doing)
    overwrites = name == "copy_" and targets[0] is first and not isinstance(tensors[-1], Shard | Piece)

    def copy(shard: Any) -> torch.Tensor:
        if overwrites:
            return torch.empty(shard.shape, dtype=shard.dtype, device=world.device.torch_device)
        return gather_whole(shard, world)

    edit = _Edit(func, tensors, targets, copy)
    operands = _stand_ins(edit.others, name, exact=True)
    with world.all_or_none(doing):
        result = edit.run(args, kwargs, operands)
    for key, shard in edit.shards.items():
        scatter_whole(edit.wholes[key], shard, world)
        mark_edited(shard)
    if op_names.is_random(name) and args and result is first:
        # Rejection sampling goes on from this result, and all ranks must see it whole and alike.
        return Piece.of(*_parts_of(first), edit.stand_ins[id(first)], is_exact=True)
    return result
