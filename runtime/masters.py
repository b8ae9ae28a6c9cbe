"""The tensors that users hold: `model.parameters()` and their `.grad`.

They are views of the runtime's buffers: DTensors where there is a process group, and ordinary tensors where there is
none. Every edit shows in a version counter, even one through `.data`, so that derived copies can't go stale.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.utils.hooks import RemovableHandle

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir.layout import Slot
from zfx.runtime.edits import Guarded, GuardedShard, is_in_place, run_as_if_whole

OWN_PROPERTIES = ("grad", "requires_grad", "is_leaf", "grad_fn", "_version", "grad_dtype", "shape", "ndim")
IN_LOSSES = {
    "pow",
    "square",
    "abs",
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
    "sum",
    "mean",
    "exp",
    "sigmoid",
    "mul",
}
NOT_THE_USERS = {"gradient_hooks", "accumulation_hooks", "_is_param"}
NEVER_LENT = {
    *(getattr(getattr(torch.Tensor, name), way) for name in OWN_PROPERTIES for way in ("__get__", "__set__")),
    torch.Tensor.requires_grad_,
    torch.Tensor.__hash__,
}


class Tracked:
    __slots__ = ()

    @property
    def data(self: Any) -> torch.Tensor:
        alias = self.detach()
        vars(self).setdefault("zfx_aliases", weakref.WeakValueDictionary())[id(alias)] = alias
        return alias

    @data.setter
    def data(self: Any, value: torch.Tensor) -> None:
        if value.shape != self.shape or value.dtype != self.dtype:
            raise ZfxError(
                f"Can't turn a compiled {self.dtype} parameter of shape {tuple(self.shape)} into {value.dtype} of "
                f"shape {tuple(value.shape)}: resize and convert the model before zfx.compile."
            )
        # In PyTorch an earlier `.data` keeps the old values, and swapping in averaged weights counts on that.
        with torch_private.without_torch_function():
            for alias in list(vars(self).pop("zfx_aliases", {}).values()):
                if alias is not value:
                    local = torch_private.local_tensor(alias)
                    local.data = local.clone()
        self.detach().copy_(value.detach() if isinstance(self, Master) else distribute_like(value, self))


class Master(Tracked):
    """While the model runs, a reference that was kept outside its module stands for the whole weight too."""

    __slots__ = ()
    zfx_engine: Any
    gradient_hooks: dict[int, Callable[..., Any]]
    accumulation_hooks: dict[int, Callable[..., Any]]

    # Autograd never sees a master's gradient, so the engine runs these hooks.

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self.gradient_hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self.accumulation_hooks, hook)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        with torch_private.without_torch_function():
            if func in NEVER_LENT:
                return func(*args, **(kwargs or {}))
            if (owner := _computes_outside(func, args)) is not None:
                return _as_a_call(owner, func, args, kwargs or {})
            return run_as_if_whole(func, _lend(args), {name: _lend(value) for name, value in (kwargs or {}).items()})


def user_attributes(master: torch.Tensor) -> dict[str, Any]:
    """The Python attributes of a parameter, without those that zfx and torch keep there."""
    return {name: value for name, value in vars(master).items() if name not in NOT_THE_USERS and name[:4] != "zfx_"}


def _computes_outside(func: Any, args: tuple) -> Any:
    """The engine, if this op puts one of its sharded weights into a loss while the model isn't running."""
    master = next((arg for arg in args if isinstance(arg, MasterShard) and hasattr(arg, "zfx_engine")), None)
    name = getattr(func, "__name__", "")
    if master is None or not torch.is_grad_enabled() or is_in_place(name) or _lend(master) is not master:
        return None
    meets_plain = any(type(arg) is torch.Tensor for arg in args) and not name.endswith(("_as", "to"))
    return master.zfx_engine if meets_plain or (master.requires_grad and name.strip("_") in IN_LOSSES) else None


def _as_a_call(owner: Any, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    masters = {position: arg for position, arg in enumerate(args) if isinstance(arg, Master)}

    def run(session: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*(_lend(masters.get(position, arg)) for position, arg in enumerate(args)), **kwargs)

    return owner.enter(run, tuple(None if isinstance(arg, Master) else arg for arg in args), kwargs, traces=False)


def _lend(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_lend, value))
    is_lent = isinstance(value, Master) and hasattr(value, "zfx_engine")
    return value.zfx_engine.interception.handler.lend(value) if is_lent else value


def _register(hooks: dict[int, Callable[..., Any]], hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


class MasterShard(Master, Guarded, DTensor):
    @property
    def world(self) -> Any:
        return self.zfx_engine.world if hasattr(self, "zfx_engine") else None


class MasterTensor(Master, torch.Tensor):
    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.detach()!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class TrackedShard(Tracked, GuardedShard):
    world: Any = None


class TrackedTensor(Tracked, torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if any(issubclass(kind, Master) for kind in types):
            return NotImplemented
        with torch_private.without_torch_function():
            if getattr(func, "__name__", "").startswith("_amp_foreach_non_finite"):
                torch.autograd.graph.increment_version(args[0])
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def distribute_like(value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Gives a whole tensor, which all ranks have, the placement of `like`. Nothing is sent."""
    if isinstance(value, DTensor) and isinstance(like, DTensor):
        return value.redistribute(like.device_mesh, like.placements)
    if not isinstance(like, DTensor):
        return value
    mesh, (placement,) = like.device_mesh, like.placements
    ways = mesh.size() if placement.is_shard() else 1
    rows = Slot("", tuple(value.shape), 0, ways).shard_of(value, mesh.get_local_rank() % ways)
    local = rows.to(torch_private.local_tensor(like).device)
    spec = torch_private.dtensor_spec(mesh, placement, value.shape, value.dtype)
    return DTensor(local, spec, requires_grad=False)


class Wrapper:
    """Presents a rank's rows of one parameter as the whole."""

    def __init__(self, slot: Slot, mesh: DeviceMesh | None, sharded: bool) -> None:
        self._slot, self._mesh = slot, mesh
        self._placement = Shard(0) if sharded and slot.shape else Replicate()
        self._specs: dict[torch.dtype, Any] = {}

    def _spec(self, dtype: torch.dtype) -> Any:
        if dtype not in self._specs:
            assert self._mesh is not None
            self._specs[dtype] = torch_private.dtensor_spec(self._mesh, self._placement, self._slot.shape, dtype)
        return self._specs[dtype]

    def _wrap(self, local: torch.Tensor, shard_class: Any, tensor_class: Any) -> Any:
        if self._mesh is None:
            return torch_private.make_subclass(tensor_class, local)
        return shard_class.__new__(shard_class, local, self._spec(local.dtype), requires_grad=False)

    def master(self, local: torch.Tensor) -> torch.Tensor:
        master = self._wrap(local, MasterShard, MasterTensor)
        torch_private.mark_as_parameter(master)
        master.gradient_hooks, master.accumulation_hooks = OrderedDict(), OrderedDict()
        with torch_private.without_torch_function():
            master.grad_dtype = None
        return master

    def gradient(self, local: torch.Tensor) -> torch.Tensor:
        return self._wrap(local, TrackedShard, TrackedTensor)

    def plain(self, local: torch.Tensor) -> torch.Tensor:
        return local if self._mesh is None else self._wrap(local, DTensor, None)
