"""One call into the model from outside. Each module in it runs compiled if it can, and otherwise eagerly."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.capture.trees import Arguments, map_tensors
from zfx.capture.untraceable import Opaque
from zfx.engine.compiled import Call, Compiled, will_accumulate
from zfx.engine.scaling import Border
from zfx.runtime.on_demand import LazyWeight

if TYPE_CHECKING:
    from zfx.engine.engine import Engine


@dataclass(frozen=True)
class RegionRun:
    module: str
    compiled: Compiled
    sizes: dict[str, int]


@dataclass(frozen=True)
class EagerRead:
    """Eager code was lent these weights."""

    module: str
    name: str


@dataclass
class Record:
    """What a call did, for reports."""

    events: list[RegionRun | EagerRead] = field(default_factory=list)
    opaque: dict[str, Opaque] = field(default_factory=dict)
    """For each module that ran eagerly, the cause. That may lie in a module that it calls."""
    with_gradients: bool = False
    accumulating: bool = False
    """Whether gradients from an earlier backward were held."""

    @property
    def whole(self) -> RegionRun | None:
        """The graph, if the call was one graph."""
        only = self.events[0] if len(self.events) == 1 and not self.opaque else None
        return only if isinstance(only, RegionRun) else None


class Session:
    def __init__(self, engine: "Engine", traces: bool = True) -> None:
        self.engine, self.traces = engine, traces
        self.record = Record(with_gradients=torch.is_grad_enabled())
        self.border: Border | None = None
        self._eager: list[str] = []
        self._borrowed: dict[str, LazyWeight] = {}
        self._noted: set[str] = set()

    def run(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        engine = self.engine
        if not self.traces:
            return entry.__wrapped__(*args, **kwargs)
        if self._borrowed:  # A weight that is passed to a module is an ordinary input to it.
            args, kwargs = map_tensors((args, kwargs), materialize)
        arguments = Arguments(args, kwargs)
        cache = engine.trace_cache(entry)
        found = cache.find(arguments, engine.weights)
        nested = bool(self._eager) or self is engine.backward.session
        if not nested:
            engine.budget.review(None if isinstance(found, Opaque) else found)
        if isinstance(found, Opaque):
            self.record.opaque[entry.name] = found
            if self.border is not None:
                self.border.watch(entry.module)
            self._eager.append(entry.name)
            try:
                return entry.__wrapped__(*args, **kwargs)
            except Exception:
                cache.forget_last_verdict()
                raise
            finally:
                self._eager.pop()
        trace, sizes = found
        compiled = engine.compiled(trace, sizes, entry if nested else None)
        self.record.events.append(RegionRun(entry.name, compiled, sizes))
        values = Call(compiled, self, sizes, entry.name).run(arguments.tensors)
        return trace.build_result(values, arguments.tensors)

    @property
    def ran_eagerly(self) -> bool:
        return bool(self.record.opaque or self._borrowed) or not self.traces

    def lend(self, name: str) -> LazyWeight:
        if name not in self._noted:
            self._noted.add(name)
            self.record.events.append(EagerRead(self._eager[-1] if self._eager else "", name))
        return self.borrow(name)

    def borrow(self, name: str) -> LazyWeight:
        if name not in self._borrowed:
            bucket = self.engine.layout.places[name][0]
            masters = self.engine.machine.states[bucket.index].parameters
            # Even if the first read is under no_grad, later ones may not be.
            with torch.inference_mode(False), torch.enable_grad(), torch_private.without_torch_function():
                weights = _Lend.apply(self.engine, bucket.index, *masters)
            for slot, weight in zip(bucket.slots, weights, strict=True):
                torch_private.mark_as_parameter(weight)
                self._borrowed[slot.name] = weight
        return self._borrowed[name]

    def close(self) -> None:
        """Autograd nodes keep the session, so it must not keep their results."""
        self._borrowed.clear()
        self.border = None


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if isinstance(tensor, LazyWeight) else tensor


class _Lend(torch.autograd.Function):
    """Gives a bucket's weights. Autograd runs its backward once all their gradients are there, as a reduction needs."""

    @staticmethod
    def forward(ctx: Any, engine: "Engine", bucket: int, *masters: torch.Tensor) -> tuple[LazyWeight, ...]:
        state = engine.machine.states[bucket]
        ctx.engine, ctx.bucket = engine, bucket
        ctx.set_materialize_grads(False)
        weights = [
            LazyWeight.of(engine.gatherer, bucket, index, like, state.generation)
            for index, like in enumerate(state.weight_shapes)
        ]
        ctx.mark_non_differentiable(
            *(w for w, master in zip(weights, masters, strict=True) if not master.requires_grad)
        )
        return tuple(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        machine = ctx.engine.machine
        state = machine.states[ctx.bucket]
        wanted = will_accumulate([node for node, _ in ctx.next_functions])
        arrived = {
            index: gradient for index, gradient in enumerate(gradients) if gradient is not None and wanted[index]
        }
        if arrived:
            ctx.engine.backward.begin(reduces=True)
            partial = machine.new_whole(ctx.bucket)
            for index, slot in enumerate(state.bucket.slots):
                place = slot.view(partial.tensor)
                if index not in arrived:
                    place.zero_()
                    continue
                gradient = arrived[index].to_dense()
                for hook in state.parameters[index].gradient_hooks.values():
                    changed = hook(gradient)
                    gradient = gradient if changed is None else changed
                place.copy_(gradient)
            with machine.guarded():
                machine.reduce_now(ctx.bucket, partial, set(arrived))
        return (None,) * (len(gradients) + 2)
