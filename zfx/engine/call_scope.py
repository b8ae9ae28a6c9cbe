"""One call into the model from outside. Each module in it runs compiled if it can, and otherwise eagerly."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.capture.trace import Trace
from zfx.capture.trees import Arguments, map_tensors
from zfx.capture.untraceable import Opaque, Postponed
from zfx.engine.check import CheckedCall
from zfx.engine.foreign_backward import hold_weights_in_backward
from zfx.engine.lazy_weights import LazyWeight
from zfx.engine.lending import LentParameter, lend_bucket
from zfx.engine.program_cache import Call, Compiled
from zfx.engine.rerun import LowerMatmuls, Rerun
from zfx.engine.scaling import Border

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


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


class CallScope:
    def __init__(self, engine: "Engine", traces: bool = True) -> None:
        self.engine, self.traces = engine, traces
        self.record = Record(with_gradients=torch.is_grad_enabled())
        self.border: Border | None = None
        self.changed_what_trains = False
        self.owned: set[str] = set()
        """The weights that regions have gathered for themselves."""
        self.asked: dict[str, torch.Tensor | None] = {}
        """Those of them for which an autograd.grad is under way, with the regions' terms so far."""
        self._differentiates_inputs = False
        self._is_postponed = False
        self._eager: list[str] = []
        self._borrowed: dict[str, LentParameter] = {}
        self._noted: set[str] = set()
        self._start = torch_private.next_sequence_number()
        self._fresh: set[Any] = set()
        """Autograd nodes that lead to none from before this call."""

    def run(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        engine = self.engine
        if not self.traces:
            return self._run_eagerly(entry, args, kwargs)
        if self._borrowed:  # A weight that is passed to a module is an ordinary input to it.
            args, kwargs = map_tensors((args, kwargs), materialize)
        if self.changed_what_trains:
            self.changed_what_trains = False
            engine.follow_requires_grad()
        nested, ledger = bool(self._eager) or self is engine.backward.call_scope, entry.interception.ledger
        if not nested:
            ledger.begin_call()
        # The modules in a postponed one stay eager, and so does their recomputation in backward.
        elif not engine.trace_cache(entry).calls and (self._is_postponed or not self._eager):
            return self._run_postponed(entry, args, kwargs)
        arguments = plainly = Arguments(args, kwargs)
        # Not in generation, nor where a checkpoint would change the object a second time.
        if arguments.obstacle and nested and torch.is_grad_enabled() and not torch_private.may_be_in_checkpoint():
            arguments = Arguments(args, kwargs, objects=True)
        found = self._find(entry, arguments)
        if arguments.mutable and not isinstance(found, Opaque) and self._is_carried_over(found[0], arguments, plainly):
            found = Opaque(entry.name, "is passed an object with a tensor whose graph is from an earlier call")
        if not nested:
            self._differentiates_inputs = any(tensor.requires_grad for tensor in arguments.tensors)
            engine.budget.review(None if isinstance(found, Opaque) else (found[0], found[0].shaping(found[1])))
        if isinstance(found, Opaque):
            was_postponed, self._is_postponed = self._is_postponed, self._is_postponed or type(found) is Postponed
            try:
                return self._run_opaque(found, entry, args, kwargs)
            except Exception:
                engine.trace_cache(entry).forget_last_verdict()
                raise
            finally:
                self._is_postponed = was_postponed
        trace, sizes = found
        compiled = engine.compiled(trace, trace.shaping(sizes), entry if nested else None, arguments.tensors * nested)
        # A checkpoint needs its recomputation to run as its forward did.
        in_checkpoint = torch_private.has_saved_tensor_hooks()
        if compiled.is_differentiated_twice and not in_checkpoint:
            with LowerMatmuls():
                cause = Opaque(entry.name, "is differentiated twice")
                return self._run_opaque(cause, entry, args, kwargs, traces=False)
        self.record.events.append(RegionRun(entry.name, compiled, sizes))
        is_checked = engine.check is not None and engine.check.is_due(self)
        call = (
            CheckedCall(compiled, self, sizes, entry, arguments)
            if is_checked
            else Call(compiled, self, sizes, entry.name)
        )
        if nested:
            self.owned.update(compiled.owned)
        # Keeping its inputs costs memory, so only where a double backward may come.
        may_rerun = self._differentiates_inputs or (nested and not compiled.has_trained)
        if may_rerun and trace.differentiable and not (nested and in_checkpoint):
            call.rerun = Rerun(engine, entry, trace, arguments, sizes, compiled.draws)
        return trace.build_result(call.run(arguments.tensors), arguments.given)

    def _find(self, entry: Entry, arguments: Arguments) -> tuple[Trace, dict[str, int]] | Opaque:
        if torch_private.is_transforming():
            return Opaque(entry.name, "is called under torch.func or forward-mode AD")
        found = self.engine.trace_cache(entry).find(arguments, self.engine.weights)
        if not isinstance(found, Opaque) and (obstacle := found[0].flow.obstacle(arguments.tensors, found[0].held)):
            return Opaque(entry.name, obstacle)
        return found

    def _is_carried_over(self, trace: Trace, arguments: Arguments, plainly: Arguments) -> bool:
        """That graph may be freed. A region's backward goes on to all of its inputs, whichever outputs it is for."""
        held = (x for i, x in enumerate(arguments.tensors) if i not in trace.flow.unreached)
        pending: list[Any] = [x.grad_fn for x in held if id(x) not in plainly.positions]
        seen: set[Any] = {None}
        while pending:
            if (node := pending.pop()) not in seen and node not in self._fresh:
                if torch_private.sequence_number(node) < self._start:
                    return True
                seen.add(node)
                pending += (source for source, _ in node.next_functions)
        self._fresh |= seen
        return False

    def _run_opaque(self, cause: Opaque, entry: Entry, args: tuple, kwargs: dict[str, Any], traces: bool = True) -> Any:
        self.record.opaque[entry.name] = cause
        if self.border is not None:
            self.border.watch(entry.module)
        self._eager.append(entry.name)
        self.traces = traces
        try:
            return self._run_eagerly(entry, args, kwargs)
        finally:
            self.traces = True
            self._eager.pop()

    def _run_postponed(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        was_postponed, self._is_postponed = self._is_postponed, True
        self._eager.append(entry.name)
        try:
            return self._run_eagerly(entry, args, kwargs)
        finally:
            self._is_postponed = was_postponed
            self._eager.pop()

    def _run_eagerly(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_torchs = str(getattr(entry.__wrapped__, "__module__", "")).startswith("torch.nn.")
        only_ops, interception = is_torchs and not torch_private.child_dict(entry.module), entry.interception
        cache = self.engine.trace_cache(entry)
        with (
            self.engine.gatherer.scope(only_ops, cache.launches_kernels) as scope,
            interception.handled_by(interception.handler, None if only_ops else cache.kept),
        ):
            result = entry.__wrapped__(*args, **kwargs)
        if scope.read and torch.is_grad_enabled():
            hold_weights_in_backward(result, scope)
        return result

    @contextlib.contextmanager
    def rerunning(self, weights: dict[str, LentParameter]) -> Iterator["CallScope"]:
        """Within a backward, gives a scope that runs modules eagerly, on `weights`."""
        engine, call_scope = self.engine, CallScope(self.engine, traces=False)
        call_scope._borrowed = dict(weights)
        previous, engine.call_scope = engine.call_scope, call_scope
        try:
            yield call_scope
        finally:
            engine.call_scope = previous

    @property
    def ran_eagerly(self) -> bool:
        return bool(self.record.opaque or self._borrowed) or not self.traces

    def lend(self, name: str) -> LentParameter:
        if name not in self._noted:
            self._noted.add(name)
            self.record.events.append(EagerRead(self._eager[-1] if self._eager else "", name))
        weight = self.borrow(name)
        if self.engine.store.states[weight.zfx_place.bucket].keeps_weights_whole or self.engine.gatherer.kernels_run:
            weight.zfx_hold()
        return weight

    def borrow(self, name: str) -> LentParameter:
        bucket = self.engine.layout.places[name][0]
        weight = self._borrowed.get(name)
        # A forward may step an optimizer.
        if weight is None or weight.zfx_place.generation != self.engine.store.states[bucket.index].generation:
            names = (slot.name for slot in bucket.slots)
            fresh = dict(zip(names, lend_bucket(self.engine, bucket.index), strict=True))
            self._borrowed.update(
                {key: w for key, w in fresh.items() if weight is not None or key not in self._borrowed}
            )
        return self._borrowed[name]

    def close(self) -> None:
        """Autograd nodes keep the scope, so it must not keep their results."""
        self._borrowed.clear()
        self._fresh.clear()
        self.border = None
        self.engine.whole_gradients.write_back()


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if isinstance(tensor, LazyWeight) else tensor
