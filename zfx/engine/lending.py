"""What eager code gets in place of a parameter, and the autograd node that takes its gradient back."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from zfx import torch_private
from zfx.engine.autograd import anchor, will_accumulate
from zfx.engine.lazy_weights import LazyWeight, Place
from zfx.errors import ZfxError
from zfx.parameters.sharded import user_attributes
from zfx.quantized.detection import packed_format

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


class LentParameter(LazyWeight):
    """A whole weight. What is done to it as a parameter is done to its master."""

    zfx_master: Any
    zfx_frozen_from: "LentParameter"
    """What it was, history included, before it was frozen."""

    def alias(self) -> "LentParameter":
        """The same parameter under another autograd node."""
        return _Alias.apply(self)

    # Attributes.

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("zfx_") and name in (attributes := user_attributes(self.zfx_master)):
            return attributes[name]
        raise AttributeError(f"'Parameter' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("zfx_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.zfx_master, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.zfx_master, name)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if self._is_cast_beside_quantized(value):
            LazyWeight.interventions += 1
        else:
            LazyWeight.data.__set__(self, value)  # type: ignore[attr-defined]

    def _is_cast_beside_quantized(self, value: torch.Tensor) -> bool:
        """A quantized layer's own forward casts its bias in place. The stored dtype stays, and ops cast anew."""
        weight = self.zfx_master.zfx_engine.masters.get(f"{self.zfx_place.name.rpartition('.')[0]}.weight".lstrip("."))
        if packed_format(weight) is None or value.dtype is self.dtype or value.shape != self.shape:
            return False
        return torch.allclose(value, self.resolve().to(value), rtol=0, atol=0, equal_nan=True)

    # Its gradient.

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return True

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None

    def retain_grad(self) -> None:
        """A leaf does anyway."""

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self.zfx_master.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self.zfx_master.register_post_accumulate_grad_hook(hook)

    @property
    def grad(self) -> torch.Tensor | None:
        return self.zfx_master.zfx_engine.whole_gradients.read(self.zfx_place.name)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.zfx_master.zfx_engine.whole_gradients.write(self.zfx_place.name, value)

    @property
    def requires_grad(self) -> bool:
        with torch_private.without_torch_function():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> "LentParameter":
        """It changes in place, since the caller may have kept it."""
        if requires_grad == self.requires_grad:
            return self
        engine, place = self.zfx_master.zfx_engine, self.zfx_place
        self.zfx_master.requires_grad_(requires_grad)
        if engine.call_scope is not None:
            engine.call_scope.changed_what_trains = True
        with torch.enable_grad(), torch_private.without_torch_function(), torch_private.keeping_versions((self,)):
            if not requires_grad:
                self.zfx_frozen_from = self.alias()
                self.detach_()
                return self
            if "zfx_frozen_from" not in vars(self):
                if engine.store.states[place.bucket].gradient is None:
                    engine.follow_requires_grad()
                self.zfx_frozen_from = lend_bucket(engine, place.bucket)[place.slot]
            return _Attach.apply(self, self.zfx_frozen_from)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is torch.autograd.backward and kwargs and kwargs.get("inputs"):
            kwargs = kwargs | {"inputs": [x.zfx_master if isinstance(x, cls) else x for x in kwargs["inputs"]]}
        return super().__torch_function__(_grad if func is torch.autograd.grad else func, types, args, kwargs)


def _grad(outputs: Any, inputs: Any, **options: Any) -> tuple[torch.Tensor | None, ...]:
    """A region that gathers its own weights has no edge to the lent ones, so it is asked for its term."""
    call_scopes = {id(x): x.zfx_master.zfx_engine.call_scope for x in inputs if isinstance(x, LentParameter)}
    apart = {
        id(x): (s, x.zfx_place.name) for x in inputs if (s := call_scopes.get(id(x))) and x.zfx_place.name in s.owned
    }
    if not apart:
        return torch.autograd.grad(outputs, inputs, **options)
    for call_scope, name in apart.values():
        call_scope.asked[name] = None
    try:
        lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
        *found, _ = torch.autograd.grad(outputs, (*inputs, anchor()), **lenient)
    finally:
        terms = {key: call_scope.asked.pop(name) for key, (call_scope, name) in apart.items()}
    totals = [add(gradient, terms.get(id(x))) for x, gradient in zip(inputs, found, strict=True)]
    if options.get("materialize_grads"):
        return tuple(torch.zeros_like(x) if total is None else total for x, total in zip(inputs, totals, strict=True))
    if not options.get("allow_unused") and any(total is None for total in totals):
        raise ZfxError("One of the differentiated tensors was not used in the graph: pass allow_unused=True.")
    return tuple(totals)


def node_of(tensor: torch.Tensor) -> Any:
    """Its `grad_fn`, which a lent parameter hides."""
    with torch_private.without_torch_function():
        return super(LentParameter, tensor).grad_fn if isinstance(tensor, LentParameter) else tensor.grad_fn


def add(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    """The sum of gradients that may be absent."""
    return second if first is None else first if second is None else first + second


def _lent(place: Place, master: torch.Tensor) -> LentParameter:
    weight = LentParameter.at(place)
    vars(weight)["zfx_master"] = master
    torch_private.mark_as_parameter(weight)
    return weight


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: LentParameter) -> LentParameter:
        ctx.set_materialize_grads(False)
        return _lent(weight.zfx_place, weight.zfx_master)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


class _Attach(torch.autograd.Function):
    """Gives a weight the history of its twin."""

    @staticmethod
    def forward(ctx: Any, weight: LentParameter, twin: LentParameter) -> LentParameter:
        ctx.mark_dirty(weight)
        ctx.set_materialize_grads(False)
        return weight

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, torch.Tensor | None]:
        return None, gradient


def lend_bucket(engine: "Engine", bucket: int) -> tuple[LentParameter, ...]:
    # Even if the first read is under no_grad, later ones may not be.
    with (
        torch_private.outside_transforms(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_private.without_torch_function(),
    ):
        return _Lend.apply(engine, bucket, *engine.store.states[bucket].parameters)


class _Lend(torch.autograd.Function):
    """Gives a bucket's weights. Autograd runs its backward once all their gradients are there, as a reduction needs."""

    @staticmethod
    def forward(ctx: Any, engine: "Engine", bucket: int, *masters: torch.Tensor) -> tuple[LentParameter, ...]:
        state = engine.store.states[bucket]
        ctx.engine, ctx.bucket = engine, bucket
        ctx.set_materialize_grads(False)
        weights = [
            _lent(Place(engine.gatherer, bucket, index, state.generation, like), masters[index])
            for index, like in enumerate(state.weight_shapes)
        ]
        ctx.mark_non_differentiable(
            *(w for w, master in zip(weights, masters, strict=True) if not master.requires_grad)
        )
        return tuple(weights)

    @staticmethod
    @torch_private.without_dynamo
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        wanted = will_accumulate([node for node, _ in ctx.next_functions])
        arrived = {
            index: gradient for index, gradient in enumerate(gradients) if gradient is not None and wanted[index]
        }
        if arrived:
            reduce_whole(ctx.engine, ctx.bucket, arrived)
        return (None,) * (len(gradients) + 2)


def begin_backward(engine: "Engine", reduces: bool) -> None:
    if reduces and engine.call_scope is not None and engine.store.scaler is not None:
        raise ZfxError(
            "In fp16 the loss is scaled as it leaves the model, so forward can't call backward() itself. "
            "Return the loss and call backward() on it outside, or use bf16."
        )
    engine.whole_gradients.write_back()
    engine.backward.begin(reduces)


def reduce_whole(engine: "Engine", bucket: int, gradients: Mapping[int, torch.Tensor]) -> None:
    """Runs the parameters' hooks on this rank's gradients, which come by slot, and starts their reduction."""
    begin_backward(engine, reduces=True)
    parameters = engine.store.states[bucket].parameters
    hooked = {index: run_hooks(parameters[index], gradients[index].to_dense()) for index in sorted(gradients)}
    with engine.store.guarded():
        engine.buckets.reduce(bucket, hooked)


def run_hooks(master: Any, gradient: torch.Tensor) -> torch.Tensor:
    for hook in list(master.gradient_hooks.values()):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient
