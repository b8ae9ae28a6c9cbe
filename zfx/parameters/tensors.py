"""The classes of the tensors that stand for sharded values, and the plain tensors behind them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters import mirrors, op_names
from zfx.parameters.flat import MayBeFlat
from zfx.parameters.full_tensor import gather_whole, world_of
from zfx.parameters.parts import is_contiguous_part, is_flat, is_sharded, placements_on
from zfx.parameters.pickling import Unpickled, for_pickle
from zfx.parameters.recipes import recipe_in
from zfx.runtime.device.background import RUNNING, finish_updates


def await_values(func: Any) -> None:
    """Comes before any torch function on model state."""
    if RUNNING and not op_names.ignores_values(func, op_names.name_of(func)):
        finish_updates()


class Leading:
    """Its torch function goes first, since it may stand for another tensor just now."""

    __slots__ = ()
    __torch_function__: Any


class Routed:
    """A tensor whose ops mean what they do on one process."""

    __slots__ = ()
    route: ClassVar[Callable[[Any, tuple, dict[str, Any]], Any]]
    """Runs an op. `routing` supplies it, since that needs these classes."""

    @classmethod
    @torch_private.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if any(issubclass(kind, Leading) for kind in types):
            return NotImplemented
        if isinstance(args[-1] if args else None, Leading):  # `==` asks only its left operand.
            return args[-1].__torch_function__(func, types, args, kwargs)
        await_values(func)
        with torch_private.without_torch_function():
            return cls.route(func, args, kwargs or {})

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class Shard(Routed, MayBeFlat):
    __slots__ = ()
    # torch.compile would take it for a plain DTensor, and go around its torch function.
    __tensor_flatten__ = torch_private.Absent()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.for_pickle().__reduce_ex__(protocol)

    def for_pickle(self) -> torch.Tensor:
        finish_updates()
        copy = for_pickle(self)
        if is_flat(copy):
            copy.__class__ = Loaded
        return copy

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        finish_updates()
        if not is_flat(self) or placements is None:
            return super().redistribute(device_mesh, placements, **options)
        if list(map(type, placements)) == list(map(type, self.placements)):
            return self
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, placements_on(self.device_mesh, False))
        return whole.redistribute(device_mesh, placements, **options)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        finish_updates()
        with torch_private.without_torch_function():
            if not is_sharded(self) or not is_contiguous_part(self):
                return differentiable(self, gathered(self))
            if mirrors.home_of(self) and mirrors.is_known(self) and not mirrors.is_rounded(self):
                return differentiable(self, mirrors.known_whole(self, copy=True))
            _meet([self], "full_tensor")
            return differentiable(self, gather_whole(self, world_of(self)))


class GuardedShard(Shard):
    """What `.data` and `.detach()` of a weight or gradient give. All ranks keep rank 0's edits."""

    __slots__ = ()


class Derived(Shard):
    """Computed from a weight or gradient. A DTensor would give Python this rank's share of a sum as the sum."""

    __slots__ = ()


class Loaded(Unpickled, Derived):
    """A flat tensor from a file. As with a plain DTensor, its mesh tells whose part it is."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch_private.without_torch_function():
            return DTensor.__reduce_ex__(self, protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return torch_private.with_local(self, torch_private.local_tensor(self).clone())


torch.serialization.add_safe_globals([Loaded])


# torch.distributed.checkpoint copies the slots that it finds under this name.
GuardedShard.__slots__ = Derived.__slots__ = Loaded.__slots__ = DTensor.__slots__  # type: ignore[assignment]


class Unsharded(Routed, torch.Tensor):
    """What looks whole on each rank."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> torch.Tensor:
        with torch_private.without_torch_function():
            return wholes_of([self], "a copy").get(id(self), self).detach().clone()

    def full_tensor(self) -> torch.Tensor:
        """As a DTensor's: exact, and all ranks call it."""
        with torch_private.without_torch_function():
            return wholes_of([self], "full_tensor", exact=True).get(id(self), self).detach()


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


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def is_exact_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and not isinstance(tensor, Piece) and recipe_in(tensor) is None


def parts_of(tensor: Any) -> tuple[Any, Callable[[torch.Tensor], torch.Tensor]]:
    return (tensor.weight, tensor.view_of) if isinstance(tensor, Piece) else (tensor, lambda whole: whole)


# Whole tensors in the place of sharded ones.


class _Unshard(torch.autograd.Function):
    """The gradient goes on as this rank's own, until it reaches a parameter and is averaged."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, whole: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return gradient, None


def differentiable(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return _Unshard.apply(tensor, [whole]) if needs_gradient(tensor) else whole


def _meet(shards: list[Any], name: str) -> None:
    what = "a weight" if is_contiguous_part(shards[0]) else "a value that is computed from sharded weights or gradients"
    doing = f"reading {what}" if name in op_names.TO_PYTHON else f"{name} on {what}"
    world_of(shards[0]).sync.together(f"{doing} of shape {tuple(shards[0].shape)}")


def gathered(tensor: Any) -> torch.Tensor:
    if is_flat(tensor) or (isinstance(tensor, Shard) and is_contiguous_part(tensor)):
        return gather_whole(tensor, world_of(tensor)).to(tensor.device)
    with torch.no_grad():
        return DTensor.full_tensor(tensor).detach()


def wholes_of(tensors: list[Any], name: str, exact: bool = False) -> dict[int, torch.Tensor]:
    """Plain tensors for those that aren't, by their ids. Unless they must be `exact`, mirrors will do."""
    parts = {}
    for tensor in tensors:
        if exact and (recipe := recipe_in(tensor)) is not None and not isinstance(tensor, DTensor):
            parts[id(tensor)] = recipe.weight, recipe.compute
        elif isinstance(tensor, DTensor | Piece):
            parts[id(tensor)] = parts_of(tensor)
    exact |= any(isinstance(tensor, Piece) and tensor.is_exact for tensor in tensors)
    shards = {id(mirrors.source_of(shard)): shard for shard, _ in parts.values()}
    # Unless all ranks are known to be here, they must agree on what to gather.
    missing = {k: t for k, t in shards.items() if not mirrors.is_known(t) or (exact and is_sharded(t))}
    if ours := [tensor for tensor in missing.values() if isinstance(tensor, Shard)]:
        _meet(ours, name)
    wholes = {key: gathered(t) if key in missing else mirrors.known_whole(t) for key, t in shards.items()}
    return {key: compute(wholes[id(mirrors.source_of(shard))]) for key, (shard, compute) in parts.items()}
