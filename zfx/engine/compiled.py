"""A trace with its rewritten graphs and programs, and the autograd node that runs them."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture.trace import Trace, memory_order
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import find, info
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.pipeline import rewrite
from zfx.runtime.codegen import saved_values
from zfx.runtime.machine import Machine
from zfx.runtime.on_demand import weights_changed
from zfx.runtime.program import Program
from zfx.runtime.races import check_races
from zfx.runtime.schedule import schedule

if TYPE_CHECKING:
    from zfx.engine.session import Session


class Variant:
    """One rewrite of a trace. Each phase is lowered when it first runs."""

    def __init__(self, trace: Graph, setting: Setting, machine: Machine) -> None:
        self.trace, self.setting = trace, setting
        self.graph = rewrite(trace, setting)
        self.saved_types = [info(node).result for node in saved_values(self.graph)]
        graph, aliases = self.graph, Aliases(self.graph)
        schedules = {phase: schedule(graph, phase, aliases) for phase in Phase}
        if not find(graph, ops.opaque):  # Of a skeleton, only the update runs.
            check_races(graph, schedules)
        self.program = functools.cache(lambda phase: Program(graph, phase, machine, schedules[phase]))
        self.borrowed = {
            phase: list(dict.fromkeys(str(node.args[0]) for node in find(self.graph, ops.parameter, phase=phase)))
            for phase in (Phase.FORWARD, Phase.BACKWARD)
        }


def _choices(setting: Setting) -> tuple[Any, ...]:
    return setting.tangents, setting.gradients, setting.moments


class Compiled:
    """Variants of one trace differ in backward and update alone, so any of them can follow any forward."""

    def __init__(self, trace: Trace, setting: Setting, machine: Machine) -> None:
        self.trace, self.machine = trace, machine
        self.latest = Variant(trace.graph, setting.but(tangents=trace.likely_tangents), machine)
        self.forward = self.latest
        self._variants = {_choices(self.latest.setting): self.latest}
        places = setting.layout.places
        self.owned = [name for name in trace.parameters if setting.owns(places[name][0])]
        self.borrowed = [name for name in trace.parameters if not setting.owns(places[name][0])]

    def variant(self, **changes: Any) -> Variant:
        setting = self.latest.setting
        if any(getattr(setting, name) != value for name, value in changes.items()):
            setting = setting.but(**changes)
            if _choices(setting) not in self._variants:
                variant = Variant(self.trace.graph, setting, self.machine)
                if variant.saved_types != self.forward.saved_types:
                    raise ZfxError("A pass made forward depend on which gradients are asked for: run it before prune.")
                self._variants[_choices(setting)] = variant
            self.latest = self._variants[_choices(setting)]
        return self.latest


class Call:
    """One run of a compiled region."""

    def __init__(self, compiled: Compiled, session: "Session", sizes: dict[str, int], module: str) -> None:
        self.compiled, self.session, self.sizes = compiled, session, sizes
        self.where = f"of {module}" if module else "of the model"
        self.borrowed = {name: session.borrow(name) for name in compiled.borrowed}
        self.outputs: list[Any] = []
        self.inputs = 0
        self.trained: list[str] = []

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        compiled = self.compiled
        inputs = [tensor if memory_order(tensor) else tensor.contiguous() for tensor in tensors]
        if not compiled.trace.differentiable:
            return [_own(output) for output in self.forward(inputs)[0]]
        engine = self.session.engine
        self.inputs = len(inputs)
        self.trained = [name for name in compiled.owned if name in engine.weights.trainable]
        masters = [engine.masters[name] for name in self.trained]
        with torch_private.without_torch_function():
            tracked = iter(_Step.apply(self, *inputs, *self.borrowed.values(), *masters))
        outputs, self.outputs = self.outputs, []
        return [next(tracked) if isinstance(output, torch.Tensor) else output for output in outputs]

    def _run(self, variant: Variant, phase: Phase, values: list[Any], tangents: dict[int, Any]) -> Any:
        with torch.no_grad():
            lent = {name: self.borrowed[name].resolve() for name in variant.borrowed[phase]}
        last = phase is Phase.FORWARD and not self.session.ran_eagerly
        return variant.program(phase).run(values, lent, tangents, f"the {phase} {self.where}", last)

    def forward(self, inputs: Any) -> tuple[list[Any], list[Any]]:
        values = [*inputs, *self.sizes.values(), *self.compiled.trace.held]
        results = self._run(self.compiled.forward, Phase.FORWARD, values, {})
        self.generations = [state.generation for state in self.compiled.machine.states]
        return results

    def backward(self, saved: list[Any], tangents: dict[int, torch.Tensor], wanted: list[bool]) -> dict[Any, Any]:
        engine = self.session.engine
        names = None if all(wanted) else frozenset(n for n, w in zip(self.trained, wanted, strict=True) if w)
        engine.backward.begin(reduces=any(wanted))
        gradients = None if names is None else names.union(self.borrowed)
        variant = self.compiled.variant(tangents=frozenset(tangents), gradients=gradients)
        for bucket, slots in variant.program(Phase.BACKWARD).slots_read.items():
            state = engine.machine.states[bucket]
            if any(state.stepped.get(slot, 0) > self.generations[bucket] for slot in slots) or state.was_edited():
                raise weights_changed(state.bucket.label)
        return self._run(variant, Phase.BACKWARD, saved, tangents)


def _own(output: Any) -> Any:
    """Autograd forbids in-place changes to a view that a custom node gives, and users make them."""
    return output.detach() if isinstance(output, torch.Tensor) else output


def will_accumulate(nodes: list[Any]) -> list[bool]:
    """Which of these parameters the running backward is to give a `.grad`."""
    if torch.is_grad_enabled():
        raise ZfxError(
            "A compiled model has no double backward (create_graph=True). "
            "Take the inner gradient inside the model's forward, or leave that module uncompiled."
        )
    try:
        return [node is not None and torch_private.will_run(node) for node in nodes]
    except RuntimeError as error:
        raise ZfxError(
            "torch.autograd.grad can't give the gradients of compiled parameters: call backward() and read .grad."
        ) from error


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, saved = call.forward(tensors[: call.inputs])
        ctx.call = call
        ctx.untracked = [None if isinstance(value, torch.Tensor) else (value,) for value in saved]
        ctx.save_for_backward(*(value for value in saved if isinstance(value, torch.Tensor)))
        ctx.set_materialize_grads(False)
        call.outputs = outputs
        tracked = {i: output.detach() for i, output in enumerate(outputs) if isinstance(output, torch.Tensor)}
        ctx.positions = list(tracked)
        differentiable = set(call.compiled.trace.differentiable)
        ctx.mark_non_differentiable(*(output for i, output in tracked.items() if i not in differentiable))
        return tuple(tracked.values())

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: Call = ctx.call
        first_master = call.inputs + len(call.borrowed)
        wanted = will_accumulate([node for node, _ in ctx.next_functions[first_master:]])
        tensors = iter(ctx.saved_tensors)
        saved = [next(tensors) if box is None else box[0] for box in ctx.untracked]
        del tensors
        # The program frees each activation after its last use, unless the graph is retained.
        ctx.maybe_clear_saved_tensors()
        tangents = {i: t.contiguous() for i, t in zip(ctx.positions, arrived, strict=True) if t is not None}
        gradients = call.backward(saved, tangents, wanted)
        return None, *map(gradients.get, (*range(call.inputs), *call.borrowed)), *[None] * len(call.trained)
