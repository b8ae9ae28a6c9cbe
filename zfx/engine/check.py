"""`ZFX_CHECK=N`: in every Nth training step, each compiled region is compared with an eager run of its module."""

import copy
import functools
import itertools
import logging
import os
import statistics
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.capture.trees import Arguments
from zfx.engine.autograd import Sweep
from zfx.engine.comparison import LENIENCE, TOLERANCES, Choices, Landmark, Trail, deviation, typical_size
from zfx.engine.program_cache import Call, Compiled, Variant
from zfx.engine.rehearsal import Rehearsal
from zfx.engine.rerun import built_results
from zfx.errors import OptionError, ZfxError
from zfx.ir import ops
from zfx.ir.graph import copy_graph, operands
from zfx.ir.values import Phase
from zfx.runtime.comm.groups import World
from zfx.runtime.executor import Program

if TYPE_CHECKING:
    from zfx.engine.call_scope import CallScope

logger = logging.getLogger("zfx")


def check_interval() -> int:
    """0 means never."""
    text = os.environ.get("ZFX_CHECK", "").strip() or "0"
    if not text.isdecimal():
        raise OptionError(f"ZFX_CHECK is {text!r}: set it to the number of steps between checks, or to 0 for none.")
    return int(text)


class Check:
    """Ranks compare on their own, and tell each other at the optimizer's step, before any weight changes."""

    def __init__(self, interval: int, world: World) -> None:
        self.interval, self.world = interval, world
        self.step = 1
        self.running: CheckedCall | None = None
        self._has_trained = False
        self._finding: str | None = None
        self._watched: weakref.WeakKeyDictionary[Variant, Variant] = weakref.WeakKeyDictionary()

    def is_due(self, call_scope: "CallScope") -> bool:
        trains = call_scope.record.with_gradients or torch_private.in_backward()
        self._has_trained |= trains
        return trains and self.step % self.interval == 0

    def report(self, module: str, finding: str) -> None:
        if self._finding is None:
            self._finding = (
                f"ZFX_CHECK: in step {self.step} on rank {self.world.rank}, {module or 'the model itself'} is the "
                f"first module that differs from an eager run. {finding} If you pass passes= or fuse=True, try "
                "without them. Otherwise the module may read state that zfx doesn't see: pass that as an argument."
            )
            logger.error(self._finding)

    def finish_step(self) -> None:
        """All ranks call it, perhaps several times for one step."""
        reports = self.world.sync.exchange((self._has_trained, self._finding), "optimizer.step()")
        self.step += any(has_trained for has_trained, _ in reports)
        self._has_trained, self._finding = False, None
        for _, finding in reports:
            if finding is not None:
                raise ZfxError(finding)

    def watched(self, variant: Variant, store: Any) -> Variant:
        """The same graph, lowered so that the running call sees each value."""
        if variant not in self._watched:
            twin = self._watched[variant] = copy.copy(variant)
            twin.program = functools.cache(functools.partial(Program, variant.graph, store=store, watcher=self._see))
        return self._watched[variant]

    def _see(self, node: Node, value: Any, *inputs: Any) -> None:
        assert self.running is not None
        self.running.see(node, value, inputs)


class CheckedCall(Call):
    """The eager run comes first in each phase, and gets the real inputs, random state and incoming gradients."""

    def __init__(
        self, compiled: Compiled, call_scope: "CallScope", sizes: dict[str, int], entry: Entry, arguments: Arguments
    ) -> None:
        super().__init__(compiled, call_scope, sizes, entry.name)
        assert call_scope.engine.check is not None
        self.check, self.region = call_scope.engine.check, entry.name
        self._arguments = arguments
        self.eager = Rehearsal(call_scope.engine, entry, arguments, compiled.trace)
        dtypes = self.eager.dtypes | {output.dtype for output in self.eager.outputs}
        self._rounding = max(TOLERANCES.get(dtype, 0.0) for dtype in dtypes) or TOLERANCES[torch.float32]
        self.tolerance = self._rounding
        self._choices = Choices()
        self._chose_alike = self._watches = True
        self._trail: Trail
        self._twins: dict[int, torch.Tensor] = {}
        """The eager value of each of the graph's outputs."""
        self._deviations: dict[str | int, float] = {}
        self._floors: dict[str | int, float] = {}

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        values = super().run(tensors)
        self._chose_alike = self._choices.made <= self.eager.choices.made
        self.tolerance = self._rounding * (1 if self._chose_alike else LENIENCE)
        outputs = built_results(self.compiled.trace, values, self._arguments, tensors)
        if [output.shape for output in outputs] != [output.shape for output in self.eager.outputs]:
            self._report_forward("Its results have other shapes.")
            return values
        twins = {id(output): twin for output, twin in zip(outputs, self.eager.outputs, strict=True)}
        self._twins = {position: twins[id(value)] for position, value in enumerate(values) if id(value) in twins}
        # Rounding may flip a prediction, and so change a metric by any amount.
        compared = [i for i in self.compiled.trace.differentiable or self._twins if i in self._twins]
        last = self.eager.outputs_seen[-1:]
        floor = last[0].size / 8 if last else 0.0  # for a mean that is nearly zero
        for value, twin in ((values[i], self._twins[i]) for i in compared if values[i].is_floating_point()):
            if (off := deviation(value, twin, floor if value.numel() == 1 else 0.0)) > self.tolerance:
                if value.numel() == 1:
                    self._report_forward(f"Forward gives {value.item():.6g} instead of {twin.item():.6g}.")
                else:
                    self._report_forward(f"Forward's result {self._by(off)}")
                break
        return values

    def _report_forward(self, finding: str) -> None:
        self.check.report(self._trail.culprit(self.eager.outputs_seen, self.region), finding)

    def _by(self, off: float) -> str:
        return f"is off by {off:.2%}, where rounding explains {self.tolerance:.2%}."

    def _run_backward(self, variant: Variant, sweep: Sweep, saved: Any, tangents: dict[int, Any]) -> dict[Any, Any]:
        eager, names = self.eager, variant.setting.gradients
        self._watches = (
            self._chose_alike
            and variant.setting.probe is None
            and all(i in self._twins and not torch_private.is_batched(tangent) for i, tangent in tangents.items())
        )
        if not self._watches:
            return super()._run_backward(variant, sweep, saved, tangents)
        self.tolerance = self._rounding * (LENIENCE if variant.setting.options.fuse else 1)
        eager.backward([(self._twins[i], tangent, i in sweep.settled) for i, tangent in tangents.items()])
        self._floors, self._deviations = _floors(eager.gradients), {}
        gradients = super()._run_backward(variant, sweep, saved, tangents)
        for key in (eager.gradients.keys() | gradients.keys()) - self._deviations.keys():
            self._compare(key, gradients.get(key))
        asked = {
            key: off for key, off in self._deviations.items() if names is None or isinstance(key, int) or key in names
        }
        if wrong := {key: off for key, off in asked.items() if off > self.tolerance}:
            self._report_backward(wrong)
        eager.gradients = {}
        return gradients

    def _compare(self, key: str | int, gradient: torch.Tensor | None) -> None:
        self._deviations[key] = deviation(gradient, self.eager.gradients.get(key), self._floors.get(key, 0.0))

    def _report_backward(self, wrong: dict[str | int, float]) -> None:
        in_order = [seen for seen in self.eager.gradients_seen if isinstance(seen, str)]
        key = next(key for key in (*in_order, *wrong) if key in wrong)
        earlier = itertools.takewhile(lambda seen: seen != key, self.eager.gradients_seen)
        owner = key.rpartition(".")[0] if isinstance(key, str) else self.region
        module = self._trail.culprit([seen for seen in earlier if isinstance(seen, Landmark)], owner)
        subject = key if isinstance(key, str) else f"an input {self.where}"
        self.check.report(module, f"In backward, the gradient of {subject} {self._by(wrong[key])}")

    def _run(self, variant: Variant, phase: Phase, values: list[Any], *others: Any, **options: Any) -> Any:
        if not self._watches:
            return super()._run(variant, phase, values, *others, **options)
        self._trail = Trail(phase, self.tolerance / 2)
        for given in values if phase is Phase.FORWARD else ():
            self._trail.add(given)
        self.check.running = self
        try:
            return super()._run(self.check.watched(variant, self.compiled.store), phase, values, *others, **options)
        finally:
            self.check.running = None

    def see(self, node: Node, value: Any, inputs: tuple) -> None:
        if node.target in (ops.pack, ops.pack_rows):  # This rank's own gradient, before it is reduced.
            self._compare(operands(node)[2], value)
        elif node.target is ops.fused:  # A module may end in the middle of a kernel.
            segment = GraphModule(torch.nn.Module(), copy_graph(operands(node)[0].graph))
            steps = Interpreter(segment, garbage_collect_values=False)
            steps.run(*inputs[1:])
            for inner, result in steps.env.items():
                self._trail.add(result, inner if inner.op != "output" else None)
        elif node.target is not ops.parameter:
            self._trail.add(value, node)
            self._choices.note(node.target, value)


def _floors(gradients: dict[str | int, torch.Tensor]) -> dict[str | int, float]:
    """A gradient may be zero but for rounding, as that of a bias before a norm. Its noise follows its neighbours."""
    sizes = {name: typical_size(gradient) for name, gradient in gradients.items() if isinstance(name, str)}
    largest: dict[str, float] = {}
    for name, size in sizes.items():
        largest[name.rpartition(".")[0]] = max(size, largest.get(name.rpartition(".")[0], 0.0))
    usual = statistics.median(sizes.values()) if sizes else 0.0
    return {name: max(usual, largest[name.rpartition(".")[0]]) for name in sizes}
