"""The tensors that users hold: `model.parameters()` and their `.grad`.

They are views of the runtime's buffers: DTensors where there is a process group, and ordinary tensors where there is
none. Every edit shows in a version counter, even one through `.data`, so that derived copies can't go stale.
"""

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.utils.hooks import RemovableHandle

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir.layout import Slot
from zfx.parameters import mirrors
from zfx.parameters.op_names import POINTERS, TO_PYTHON, call_with, is_elementwise, name_of, tensors_in
from zfx.parameters.owner import Owner
from zfx.parameters.parts import is_flat, is_sharded, part_of, placements_on
from zfx.parameters.routing import run_as_if_whole
from zfx.parameters.tensors import Derived, GuardedShard, Leading, await_values, gathered

OWN_PROPERTIES = ("grad", "requires_grad", "is_leaf", "grad_fn", "_version", "grad_dtype", "shape", "ndim")
NOT_THE_USERS = {"gradient_hooks", "accumulation_hooks", "_is_param"}
NEVER_LENT = {
    *(getattr(getattr(torch.Tensor, name), way) for name in OWN_PROPERTIES for way in ("__get__", "__set__")),
    torch.Tensor.requires_grad_,
    torch.Tensor.numel,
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
        if isinstance(self, Master) and isinstance(other := mirrors.source_of(value), Master) and other is not self:
            warnings.warn(
                "Setting a compiled parameter's .data to another's copies the values, and doesn't tie the two. "
                "Tie them before zfx.compile, or use .data.copy_() for a copy.",
                stacklevel=2,
            )
        # In PyTorch an earlier `.data` keeps the old values, and swapping in averaged weights counts on that.
        with torch_private.without_torch_function():
            for alias in list(vars(self).pop("zfx_aliases", {}).values()):
                if alias is not value:
                    _set_free(alias)
        self.detach().copy_(value.detach() if isinstance(self, Master) else distribute_like(value, self))


def _set_free(alias: torch.Tensor) -> None:
    is_mirrored = is_sharded(alias) and mirrors.is_known(alias)
    mirror = mirrors.known_whole(alias, copy=True) if is_mirrored else None
    local = torch_private.local_tensor(alias)
    local.data = local.clone()
    if isinstance(alias, DTensor):
        vars(alias).clear()
    if mirror is not None:
        mirrors.attach_mirror(alias, mirror)


class Master(Tracked, Leading):
    """While the model runs, a reference that was kept outside its module stands for the whole weight too."""

    __slots__ = ()
    zfx_engine: Owner
    zfx_home: tuple[Any, int]
    """The state of its bucket, and its slot there."""
    gradient_hooks: dict[int, Callable[..., Any]]
    accumulation_hooks: dict[int, Callable[..., Any]]

    def __hash__(self) -> int:
        """So that it finds the entries of the parameter that it replaced, in sets and dicts from before."""
        return id(vars(self).get("zfx_original", self))

    if not TYPE_CHECKING:  # It would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            advice = ". zfx has packed this quantized weight: it is its library's object inside zfx.gathered(model)."
            raise AttributeError(f"'Parameter' object has no attribute {name!r}{advice * ('zfx_format' in vars(self))}")

    # Autograd never accumulates a master's gradient, so the engine runs these hooks.

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self.gradient_hooks, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self.accumulation_hooks, hook)

    @classmethod
    @torch_private.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Leading) and not issubclass(kind, Master) for kind in types):
            return NotImplemented
        if args and isinstance(args[-1], Leading) and not isinstance(args[-1], Master):  # `==` asks only its left.
            return args[-1].__torch_function__(func, types, args, kwargs)
        with torch_private.without_torch_function():
            if func in NEVER_LENT:
                return func(*args, **kwargs)
            await_values(func)
            tensors = tensors_in((*args, *kwargs.values()))
            masters = [tensor for tensor in tensors if isinstance(tensor, Master) and hasattr(tensor, "zfx_engine")]
            stand_ins: dict[int, torch.Tensor] = {}
            for engine in dict.fromkeys(master.zfx_engine for master in masters):
                own = [master for master in masters if master.zfx_engine is engine]
                stand_ins |= engine.outside.stand_ins(own, func, args, kwargs)
            if (name := name_of(func)) in POINTERS | TO_PYTHON and args and id(args[0]) in stand_ins:
                stand_in = stand_ins[id(args[0])]  # A lazy weight has methods of its own for these.
                func = func if stand_in is args[0] else getattr(type(stand_in), name, func)
            return call_with(stand_ins, lambda *args, **kwargs: run_as_if_whole(func, args, kwargs), args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._like(self.detach().clone())  # type: ignore[attr-defined]

    def _like(self: Any, values: torch.Tensor) -> torch.Tensor:
        """A parameter of no model, with this one's attributes."""
        if isinstance(values, DTensor):
            torch_private.mark_as_parameter(values.requires_grad_(self.requires_grad))
        else:
            values = torch.nn.Parameter(values, self.requires_grad)
        vars(values).update(user_attributes(self))
        return values


def user_attributes(master: torch.Tensor) -> dict[str, Any]:
    """The Python attributes of a parameter, without those that zfx and torch keep there."""
    return {name: value for name, value in vars(master).items() if name not in NOT_THE_USERS and name[:4] != "zfx_"}


def catch_gradients(leaf: torch.Tensor) -> None:
    """Has the engine average what autograd would add to the `.grad` of a master, or of a reference to one."""
    torch_private.hook_leaf(leaf, _catch)


def _catch(gradient: torch.Tensor | None) -> None:
    if gradient is None or (node := torch_private.accumulating_node()) is None:
        return
    leaf = node.variable

    def divert(gradients: tuple[Any, ...]) -> tuple[None]:
        handle.remove()
        with torch_private.without_torch_function():
            master = vars(leaf).get("zfx_master", leaf)
            master.zfx_engine.outside.catch(master, gradients[0])
        return (None,)

    # Only a node's hook can drop a gradient, and a node that is kept for good would keep the model alive.
    handle = node.register_prehook(divert)


def _register(hooks: dict[int, Callable[..., Any]], hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _ignores_places(op: Any) -> bool:
    return (name := name_of(op)) in ("detach", "alias", "_to_copy") or is_elementwise(name)


class MasterShard(Master, GuardedShard):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like(self.for_pickle()).__reduce_ex__(protocol)

    @classmethod
    @torch_private.without_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        """torch.func's wrappers hide a weight from its torch function, and chunked losses put them around it."""
        kwargs = kwargs or {}
        await_values(func)
        if torch_private.has_torch_function_on() and torch_private.in_custom_function():
            return func(*args, **kwargs)
        masters = [tensor for tensor in tensors_in((*args, *kwargs.values())) if isinstance(tensor, MasterShard)]
        if torch_private.has_torch_function_on() and any(map(is_flat, masters)) and not _ignores_places(func):
            raise ZfxError(f"{func} can't take a sharded weight inside torch.func: pass it the weight's full_tensor().")
        plain = {id(master): torch_private.plain_dtensor(master) for master in masters}
        with torch_private.without_torch_function():
            result = call_with(plain, func, args, kwargs)
        return next((master for master in masters if plain[id(master)] is result), result)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        whole = super().full_tensor(grad_placements=grad_placements)
        return whole.as_subclass(vars(self)["zfx_whole_class"]) if "zfx_whole_class" in vars(self) else whole

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        if self.requires_grad and torch.is_grad_enabled() and placements and all(p.is_replicate() for p in placements):
            # DTensor's backward would take all ranks' gradients to be equal.
            return DTensor.from_local(self.full_tensor(), self.device_mesh, placements)
        with torch_private.without_torch_function():
            return super().redistribute(device_mesh, placements, **options)


class MasterTensor(Master, torch.Tensor):
    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.detach()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class TrackedShard(Tracked, GuardedShard):
    pass


class TrackedTensor(Tracked, torch.Tensor):
    @classmethod
    @torch_private.without_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if any(issubclass(kind, Leading) for kind in types):
            return NotImplemented
        await_values(func)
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
    """Gives a whole tensor, which all ranks have, the placement of `like`. Only a DTensor may be sent."""
    if not isinstance(like, DTensor):
        return value
    mesh, placements = like.device_mesh, torch_private.placements(like)
    if isinstance(value, DTensor):
        if not is_flat(value) and not is_flat(like):
            return value.redistribute(mesh, placements)
        if part_of(value) == part_of(like):
            return value
        with torch_private.without_torch_function():
            value = gathered(value)
    local = part_of(like).of(value).to(torch_private.local_tensor(like).device)
    spec = torch_private.dtensor_spec(mesh, placements, value.shape, value.dtype)
    return Derived.__new__(Derived, local, spec, requires_grad=False)


class Wrapper:
    """Presents a rank's rows of one parameter as the whole."""

    def __init__(self, slot: Slot, mesh: DeviceMesh | None, sharded: bool) -> None:
        self._slot, self._mesh = slot, mesh
        self._sharded = sharded and bool(slot.shape)
        self._specs: dict[torch.dtype, Any] = {}

    def _spec(self, dtype: torch.dtype) -> Any:
        if dtype not in self._specs:
            assert self._mesh is not None
            placements = placements_on(self._mesh, self._sharded)
            self._specs[dtype] = torch_private.dtensor_spec(self._mesh, placements, self._slot.shape, dtype)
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
        catch_gradients(master)
        return master

    def gradient(self, local: torch.Tensor) -> torch.Tensor:
        return self._wrap(local, TrackedShard, TrackedTensor)

    def moment(self, local: torch.Tensor, may_lag: bool) -> torch.Tensor:
        """One whose update may run on must know to wait for it."""
        return self._wrap(local, Derived, TrackedTensor) if may_lag else self.plain(local)

    def plain(self, local: torch.Tensor) -> torch.Tensor:
        return local if self._mesh is None else self._wrap(local, Derived, None)
