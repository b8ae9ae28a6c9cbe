"""Parameters in a loss while their model isn't running: a penalty, a head, a fused loss.

Each op gets a lazy weight of its own, at a cost that doesn't depend on the model. Gradients come back from there, or
arrive at the parameter by another road. They wait for the rest of their bucket, and are averaged like any other.
"""

import collections
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.capture.fakes import Fake
from zfx.engine.autograd import will_accumulate
from zfx.engine.bucket_programs import BucketPrograms
from zfx.engine.lazy_weights import BUCKETS_KEPT, Gatherer, LazyWeight, Place
from zfx.engine.lending import run_hooks
from zfx.errors import ZfxError
from zfx.ir.dtypes import MATMUL_FUNCTIONS
from zfx.parameters import op_names, parts
from zfx.parameters.sharded import Master

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine

BUCKETS_WAITING = 3
KEEP_THE_SHARD = op_names.COPIES | op_names.FILLS | op_names.ALIASES | op_names.FACTORIES | op_names.RANDOM_FACTORIES


class Outside:
    def __init__(self, engine: "Engine") -> None:
        self.engine, self.store = engine, engine.store
        self._gatherer = _Gatherer(engine.buckets, lambda: engine.backward.begin(False))
        self._waiting: dict[int, dict[int, torch.Tensor]] = {}
        self._scaled: set[int] = set()
        """The masters that a Function took within the model, where gradients carry the loss scale."""
        self._backward: int | None = None

    # Reading.

    def stand_ins(self, masters: list[Any], func: Any, args: tuple, kwargs: dict[str, Any]) -> dict[int, torch.Tensor]:
        """What an op gets in the place of this model's masters and of other operands, by their ids."""
        engine = self.engine
        lent = {id(master): engine.interception.handler.lend(master) for master in masters}
        in_function = engine.call_scope is None and torch_private.in_custom_function()
        if engine.call_scope is not None and self.store.scaler is not None and torch_private.in_custom_function():
            self._scaled.update(lent)
        if not (in_function and torch_private.in_backward()):
            masters = [master for master in masters if lent[id(master)] is master]
        name, tensors = op_names.name_of(func), op_names.tensors_in((*args, *kwargs.values()))
        if not masters or any(isinstance(t, Master) for t in op_names.written_by(name, args, kwargs)):
            return lent
        plain = [tensor for tensor in tensors if not isinstance(tensor, Master | DTensor)]
        is_matmul = name.strip("_") in MATMUL_FUNCTIONS and bool(plain)
        if not in_function and not _is_computation(func, name, tensors, is_matmul) and not _lowers(func, args, kwargs):
            return lent
        for master in masters:
            working = self._state(master).bucket.dtype
            # With fp16 the model's results, and so the loss, are in fp32.
            lowers = (in_function or is_matmul) and working is not torch.float16
            lowers |= any(tensor.dtype is working for tensor in plain) and name not in op_names.TO_PYTHON
            dtype = working if lowers else master.dtype
            if isinstance(master, DTensor) or dtype is not master.dtype:
                lent[id(master)] = self._lend(master, dtype)
            else:
                lent[id(master)] = master
            for tensor in plain if is_matmul else ():
                if tensor.is_floating_point() and engine.options.working_dtype(tensor.dtype) is working:
                    lent[id(tensor)] = tensor.to(engine.device, dtype)
        return lent

    def _state(self, master: Any) -> Any:
        if master.requires_grad and master.zfx_home[0].gradient is None:
            self.engine.settle()  # It was frozen until now.
        return master.zfx_home[0]

    def _lend(self, master: Any, dtype: torch.dtype) -> torch.Tensor:
        state, index = master.zfx_home
        if not state.is_current(index):
            self.engine.refresher.refresh([state.bucket.index])
        place = Place(self._gatherer, state.bucket.index, index, state.generation, state.weight_shapes[index])
        if dtype is state.bucket.dtype:
            weight = LazyWeight.at(place)
        else:
            weight = _Widened.at(place._replace(like=torch.empty(master.shape, dtype=dtype, device="meta")))
        return _Read.apply(master, [weight]) if master.requires_grad and torch.is_grad_enabled() else weight

    # Gradients.

    def catch(self, master: Any, gradient: torch.Tensor) -> None:
        """Takes what has reached the parameter itself."""
        scaler = self.store.scaler
        self.receive(master, gradient * scaler.inverse[0] if scaler and id(master) in self._scaled else gradient)

    @torch_private.without_dynamo
    def receive(self, master: Any, gradient: torch.Tensor) -> None:
        """Takes this rank's own gradient for the whole parameter."""
        state, index = master.zfx_home
        if state.gradient is None or isinstance(gradient, Fake):
            raise ZfxError(
                f"{state.bucket.slots[index].name} got a gradient that zfx can't average. Read it from its module, "
                "and call the model once after unfreezing it."
            )
        if self._backward != torch_private.graph_task_id():
            self._backward = torch_private.graph_task_id()
            self._finish_with_backward()
        gradient = run_hooks(master, _whole_gradient(gradient.detach()).to(self.engine.device))
        sums = self._waiting[state.bucket.index] = self._waiting.pop(state.bucket.index, {})
        sums[index] = sums[index].to(master.dtype) + gradient if index in sums else gradient
        if len(self._waiting) > BUCKETS_WAITING:
            self._reduce(next(iter(self._waiting)))

    def _finish_with_backward(self) -> None:
        def finish() -> None:
            dropped.detach()
            if self._waiting:
                self.engine.backward.begin(reduces=True)

        # If backward fails, autograd drops the callback without calling it.
        dropped = weakref.finalize(finish, self._waiting.clear)
        dropped.atexit = False
        torch_private.after_backward(finish)

    def finish(self) -> None:
        """Comes at the end of the model's backward, while the other ranks still serve."""
        while self._waiting:
            self._reduce(next(iter(self._waiting)))
        self._gatherer.release()
        self._scaled.clear()

    def _reduce(self, bucket: int) -> None:
        store, sums = self.store, self._waiting.pop(bucket)
        self.engine.backward.begin(reduces=True)
        if store.scaler is not None:
            sums = {index: gradient.float() * store.scaler.scale for index, gradient in sums.items()}
        with store.guarded():
            self.engine.buckets.reduce(bucket, sums)


def _is_computation(func: Any, name: str, tensors: list[Any], is_matmul: bool) -> bool:
    """Whether the op may be part of a loss. Any other read is for `zfx.parameters`."""
    if op_names.ignores_values(func, name) or op_names.is_collective(func):
        return False
    if name in KEEP_THE_SHARD or name in op_names.TO_PYTHON or name in op_names.POINTERS:
        return False
    if name.endswith("_as") and not isinstance(tensors[0], Master):
        return False
    return is_matmul or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _lowers(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether it is `weight.to(hidden.dtype)` or the like, which asks for the working weight."""
    master = args[0] if args and op_names.name_of(func) in op_names.CONVERSIONS else None
    if not isinstance(master, DTensor) or not isinstance(master, Master) or not torch.is_grad_enabled():
        return False
    converted = func(torch.empty(0, dtype=master.dtype, device=master.device), *args[1:], **kwargs)
    return getattr(converted, "dtype", None) is master.zfx_home[0].bucket.dtype is not master.dtype


def _whole_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """A sharded gradient, as from `to_local()`, is that of all ranks together. So it must survive the average."""
    if not isinstance(gradient, DTensor):
        return gradient.to_dense()
    local, mesh = torch_private.local_tensor(gradient), gradient.device_mesh
    size = math.prod(mesh.size(axis) for axis, p in enumerate(gradient.placements) if not p.is_replicate())
    if not parts.is_sharded(gradient):
        return local * size
    whole = local.new_zeros(gradient.shape)
    parts.own_rows(whole, gradient).copy_(local * size)
    return whole


class _Gatherer(Gatherer):
    """No call's end releases what it holds, so it notices by itself when that is out of date."""

    exact = True

    def __init__(self, buckets: BucketPrograms, begin_backward: Callable[[], None]) -> None:
        super().__init__(buckets, False, begin_backward)
        self._generations: dict[int, tuple[Any, int]] = {}
        self.widened: collections.deque[torch.Tensor] = collections.deque(maxlen=BUCKETS_KEPT)
        """A kernel may have only their addresses."""

    def whole(self, bucket: int) -> torch.Tensor:
        state = self.store.states[bucket]
        now = state, state.generation
        if self._generations.get(bucket, now) != now:
            self.release()
        self._generations[bucket] = now
        return super().whole(bucket)

    def release(self) -> None:
        super().release()
        self._generations.clear()
        self.widened.clear()


class _Widened(LazyWeight):
    """In the master's dtype, with this rank's own rows exact. Each read converts it anew."""

    def resolve(self) -> torch.Tensor:
        self._check_unchanged()
        place, like = self.zfx_place, self.zfx_place.like
        state = place.gatherer.store.states[place.bucket]
        master = state.parameters[place.slot]
        with torch_private.without_torch_function():
            values = state.bucket.slots[place.slot].view(place.gatherer.read(place)).to(like.dtype)
            parts.own_rows(values, master).copy_(torch_private.local_tensor(master).detach())
        cast(_Gatherer, place.gatherer).widened.append(values)
        return values.as_strided(like.shape, like.stride(), like.storage_offset())

    def _view(self, like: torch.Tensor) -> LazyWeight:
        with torch.inference_mode(False):
            return _Widened.at(self.zfx_place._replace(like=like))

    def zfx_hold(self, has_address: bool = False) -> None:
        """The bucket's memory has another dtype."""

    def back_with(self, whole: torch.Tensor | None) -> None:
        """The bucket's memory has another dtype."""


class _Read(torch.autograd.Function):
    """Hands the gradient over at once. At the parameter it would wait, whole, for all of the model's backward."""

    @staticmethod
    def forward(ctx: Any, master: torch.Tensor, weight: list[torch.Tensor]) -> torch.Tensor:
        ctx.master = master
        ctx.set_materialize_grads(False)
        return weight.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, None]:
        if gradient is not None and will_accumulate([ctx.next_functions[0][0]])[0]:
            with torch_private.without_torch_function():
                ctx.master.zfx_engine.outside.receive(ctx.master, gradient)
        return None, None
