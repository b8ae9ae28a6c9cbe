"""A trace with its rewritten graphs and programs, and one run of them."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph

from zfx import progress, torch_private
from zfx.capture.ledger import Ledger
from zfx.capture.places import Values
from zfx.capture.trace import Trace
from zfx.capture.trees import dense
from zfx.engine.autograd import Nodes, Sweep
from zfx.engine.lazy_weights import weights_changed
from zfx.engine.lending import LentParameter, add, begin_backward, reduce_whole
from zfx.engine.rerun import Rerun, no_double_backward
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import Aliases, is_random
from zfx.ir.graph import find, info, phase_of
from zfx.ir.roofline import dwarfs_page_faults
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.lowering.codegen import saved_values
from zfx.lowering.races import check_races
from zfx.lowering.schedule import schedule
from zfx.pipeline import rewrite
from zfx.runtime.executor import Program
from zfx.runtime.model_store import ModelStore

if TYPE_CHECKING:
    from zfx.engine.call_scope import CallScope


class Variant:
    """One rewrite of a trace. Each phase is lowered when it first runs."""

    def __init__(
        self, trace: Graph, setting: Setting, store: ModelStore, timed: Callable[[str], Any] = contextlib.nullcontext
    ) -> None:
        """`timed(task)` surrounds the lowering."""
        self.trace, self.setting = trace, setting
        self.graph = rewrite(trace, setting)
        saved = saved_values(self.graph)
        self.saved_types = [info(node).result for node in saved]
        self.reads = {place for place, node in enumerate(saved) if Phase.BACKWARD in map(phase_of, node.users)}
        """The saved values that its backward needs."""
        graph, aliases = self.graph, Aliases(self.graph)
        schedules = {phase: schedule(graph, phase, aliases) for phase in Phase}
        if not find(graph, ops.opaque):  # Of a skeleton, only the update runs.
            check_races(graph, schedules)

        @functools.cache
        def program(phase: Phase) -> Program:
            with timed(f"writing the code of a {phase}"):
                return Program(graph, phase, store, schedules[phase])

        self.program = program
        self.borrowed = {
            phase: list(dict.fromkeys(str(node.args[0]) for node in find(self.graph, ops.parameter, phase=phase)))
            for phase in (Phase.FORWARD, Phase.BACKWARD)
        }


def _choices(setting: Setting) -> tuple[Any, ...]:
    asked = setting.tangents, setting.gradients, setting.settled, setting.probe
    return *asked, setting.owned, setting.optimizer_state, setting.accumulation


class Compiled:
    """Variants of one trace differ in backward and update alone, so any of them can follow any forward."""

    def __init__(self, trace: Trace, setting: Setting, store: ModelStore, ledger: Ledger) -> None:
        self.trace, self.store, self._timed = trace, store, functools.partial(ledger.compiling, trace.module)
        self.ledger = ledger
        self.latest = self._rewrite(setting.but(tangents=trace.likely_tangents))
        self.forward = self.latest
        self._variants = {_choices(self.latest.setting): self.latest}
        places = setting.layout.places
        self.owned = [name for name in trace.parameters if setting.owns(places[name][0])]
        self.borrowed = [name for name in trace.parameters if not setting.owns(places[name][0])]
        self.draws = is_random(trace.graph)
        self.is_long = dwarfs_page_faults(self.forward.graph)
        self.has_trained = False
        """Whether a backward has given its weights a `.grad`, or its inputs a gradient."""
        self.is_differentiated_twice = False

    def _rewrite(self, setting: Setting) -> Variant:
        with self._timed("rewriting a graph"):
            return Variant(self.trace.graph, setting, self.store, self._timed)

    def variant(self, **changes: Any) -> Variant:
        setting = self.latest.setting
        if any(getattr(setting, name) != value for name, value in changes.items()):
            setting = setting.but(**changes)
            if _choices(setting) not in self._variants:
                variant = self._rewrite(setting)
                if variant.saved_types != self.forward.saved_types:
                    raise ZfxError("A pass made forward depend on which gradients are asked for: run it before prune.")
                self._variants[_choices(setting)] = variant
            if setting.probe is not None:
                return self._variants[_choices(setting)]
            self.latest = self._variants[_choices(setting)]
            if setting.tangents and not setting.settled:
                self.trace.likely_tangents = setting.tangents
        return self.latest


class Call:
    """One run of a compiled region."""

    def __init__(self, compiled: Compiled, call_scope: "CallScope", sizes: dict[str, int], module: str) -> None:
        self.compiled, self.call_scope, self.sizes = compiled, call_scope, sizes
        self.module = module
        self._read_late = Values(compiled.trace.signature.read_in_backward)
        self.where = f"of {module}" if module else "of the model"
        self.borrowed = {name: call_scope.borrow(name) for name in compiled.borrowed}
        self.rerun: Rerun | None = None
        team = call_scope.engine.team
        self._split_as = team.regions if team and compiled.forward.setting.strategy.splits else None
        self.inputs = 0
        self.trained: list[str] = []

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        compiled = self.compiled
        if not compiled.trace.differentiable:
            return [_own(output) for output in self.forward(map(dense, tensors))[0]]
        engine = self.call_scope.engine
        self.inputs = len(tensors)
        if unreached := compiled.trace.flow.unreached:
            tensors = [tensor.detach() if position in unreached else tensor for position, tensor in enumerate(tensors)]
        self.trained = [name for name in compiled.owned if name in engine.weights.trainable]
        masters = [engine.masters[name] for name in self.trained]
        # A forward may enable gradients for itself.
        with torch.enable_grad(), torch_private.without_torch_function():
            return Nodes(self).apply([*map(dense, tensors), *self.borrowed.values(), *masters])

    def _weight(self, name: str) -> LentParameter:
        """A backward may need one that forward gathered for itself."""
        if name in self.borrowed:
            return self.borrowed[name]
        call_scope = self.call_scope.engine.call_scope or self.call_scope.engine.backward.call_scope
        assert call_scope is not None
        return call_scope.borrow(name)

    def _run(self, variant: Variant, phase: Phase, values: list[Any], tangents: dict[int, Any]) -> Any:
        with torch.no_grad():
            lent = {name: self._weight(name).resolve() for name in variant.borrowed[phase]}
        last = phase is Phase.FORWARD and not self.call_scope.ran_eagerly
        program, compiling = variant.program(phase), progress.seconds
        results = program.run(values, lent, tangents, f"the {phase} {self.where}", last, self.sizes)
        if building := progress.seconds - compiling:  # Fused kernels are built when they first run.
            self.compiled.ledger.charge(self.compiled.trace.module, building, building)
        return results

    def forward(self, inputs: Any) -> tuple[list[Any], list[Any]]:
        values = [*inputs, *self.sizes.values(), *self.compiled.trace.held]
        for gradient in self.compiled.store.gradients() if self.compiled.is_long else ():
            gradient.give_back()
        results = self._run(self.compiled.forward, Phase.FORWARD, values, {})
        habits = self.call_scope.engine.budget.habits
        self.note_gradients = habits.watch(self.compiled.trace, self.compiled.forward.graph, results[0])
        self.generations = [state.generation for state in self.compiled.store.states]
        return results

    def backward(self, sweep: Sweep, wanted: list[bool]) -> dict[Any, Any]:
        """Gives the gradients of inputs, by position, and of borrowed weights, by name."""
        compiled, engine, asked = self.compiled, self.call_scope.engine, self.call_scope.asked
        begin_backward(engine, reduces=any(wanted))
        trained = [name for name, is_wanted in zip(self.trained, wanted, strict=True) if is_wanted]
        # A hook that came after forward, or autograd.grad, needs a whole gradient.
        hooked = [name for name in trained if engine.masters[name].gradient_hooks]
        answered = [name for name in self.trained if name in asked] if asked else []
        if torch.is_grad_enabled():
            gradients = self._rerun().gradients(sweep.tangents, frozenset(sweep.settled))
        else:
            compiled.has_trained |= not asked
            self.rerun = self.rerun if torch_private.keeps_graph() else None
            names = None if all(wanted) else frozenset((*trained, *answered, *self.borrowed))
            variant = self._variant(sweep.tangents, frozenset(sweep.settled), None, names, {*hooked, *answered})
            gradients = self._run_backward(variant, sweep, sweep.saved, sweep.tangents)
            self._reduce(gradients, trained if hooked else ())
        for name in answered:
            asked[name] = add(asked[name], gradients.get(name))
        return gradients

    def probe(self, sweep: Sweep, tangents: dict[int, Any], settled: frozenset[int], output: int) -> Any:
        """The gradient that reaches one output from others."""
        begin_backward(self.call_scope.engine, reduces=False)
        if torch.is_grad_enabled():
            return self._rerun().gradients(tangents, settled, output).get(output)
        variant = self._variant(tangents, settled, output, None, set())
        return self._run_backward(variant, sweep, list(sweep.saved or ()), tangents).get(output)

    def _variant(
        self, tangents: Iterable[int], settled: frozenset[int], probe: int | None, names: Any, whole: set[str]
    ) -> Variant:
        setting = self.compiled.forward.setting
        owned, layout = setting.owned, setting.layout
        if whole:
            owned = frozenset(b.index for b in layout.buckets if setting.owns(b))
            owned -= {layout.places[name][0].index for name in whole}
        return self.compiled.variant(
            tangents=frozenset(tangents),
            gradients=names,
            settled=settled,
            probe=probe,
            owned=owned,
            accumulation=self.call_scope.engine.buckets.accumulation(),
        )

    def _run_backward(self, variant: Variant, sweep: Sweep, saved: Any, tangents: dict[int, Any]) -> dict[Any, Any]:
        if edited := sweep.edited & variant.reads:
            raise ZfxError(
                f"A tensor that the backward {self.where} needs, {variant.saved_types[min(edited)]}, has been modified "
                "by an inplace operation. Change a clone of the output, input or buffer, or change it after backward."
            )
        self.compiled.trace.check_before_backward(self.module, self._read_late)
        for bucket, slots in variant.program(Phase.BACKWARD).slots_read.items():
            self._check_unchanged(bucket, slots)
        self._check_named(name for name in variant.borrowed[Phase.BACKWARD] if name not in self.borrowed)
        if self._split_as is not None and (team := self.call_scope.engine.team):
            team.begin_backward(self._split_as, self.where, variant.graph, tangents, variant.setting.probe is not None)
        return self._run(variant, Phase.BACKWARD, saved, {i: t.contiguous() for i, t in tangents.items()})

    def _check_unchanged(self, bucket: int, slots: Iterable[int]) -> None:
        state = self.compiled.store.states[bucket]
        if any(state.stepped.get(slot, 0) > self.generations[bucket] for slot in slots) or state.was_edited():
            raise weights_changed(state.bucket.label)

    def _check_named(self, names: Iterable[str]) -> None:
        for bucket, slot in (self.call_scope.engine.layout.places[name] for name in names):
            self._check_unchanged(bucket.index, [bucket.slots.index(slot)])

    def _reduce(self, gradients: dict[Any, Any], names: Iterable[str]) -> None:
        """For those of `names` whose bucket the program has left to its caller."""
        engine = self.call_scope.engine
        buckets: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
        for name in (name for name in names if name in gradients):
            bucket, slot = engine.layout.places[name]
            buckets[bucket.index][bucket.slots.index(slot)] = gradients.pop(name)
        for index in sorted(buckets, reverse=True):
            reduce_whole(engine, index, buckets.pop(index))

    def _rerun(self) -> Rerun:
        if self.rerun is None:
            remedy = "Pass the model an input that requires a gradient, and call it outside any checkpoint."
            raise no_double_backward(self.where, "its inputs were not kept", remedy)
        names = self.compiled.trace.parameters
        self._check_named(names)
        self.rerun.run({name: self._weight(name) for name in names}, self.where)
        self.compiled.is_differentiated_twice = True
        return self.rerun


def _own(output: Any) -> Any:
    """Users change outputs in place, and to autograd a view that was made under no_grad forbids that."""
    return output.detach() if isinstance(output, torch.Tensor) else output
