"""Learns what a trace doesn't tell: how long calls get, and what callers do with the logits of a tiled head."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture.trace import Trace
from zfx.ir import ops
from zfx.ir.graph import find, operands
from zfx.ir.setting import Logits, Setting
from zfx.passes.memory.tile import outgrows
from zfx.runtime.deferred import Deferred

CALLS_UNTIL_DOUBT = 200  # Logits that are built show no reads, so now and then they are deferred again.


class Habit:
    """Two calls in a row make one."""

    def __init__(self) -> None:
        self.logits, self.calls, self._since = Logits.DEFERRED, 0, 0
        self._uses: dict[int, Logits] = {}

    def note_call(self) -> int:
        self.calls += 1
        self._uses.pop(self.calls - 16, None)
        if self.calls - self._since > CALLS_UNTIL_DOUBT:
            self.logits = Logits.DEFERRED
        return self.calls

    def note_use(self, call: int, use: Logits) -> None:
        if call > self.calls - 16:
            self._uses[call] = max(use, self._uses.get(call, use))
            repeated = min(self._uses[call], max(self._uses.get(call + step, Logits.DEFERRED) for step in (-1, 1)))
            if repeated > self.logits:
                self.logits, self._since = repeated, self.calls


class Habits:
    def __init__(self) -> None:
        self._habits = {False: Habit(), True: Habit()}  # in evaluation and in training
        self._outgrows: WeakKeyDictionary[Trace, Callable[[dict[str, int]], bool]] = WeakKeyDictionary()
        self._grown: WeakKeyDictionary[Trace, tuple[tuple[str, int], ...]] = WeakKeyDictionary()
        self._shown: WeakKeyDictionary[Graph, frozenset[int]] = WeakKeyDictionary()

    def logits_for(self, trace: Trace) -> Logits:
        # A checkpoint around the model needs its recomputation to save what its forward saved.
        if torch_private.has_saved_tensor_hooks():
            return Logits.DEFERRED
        return self._habits[bool(trace.differentiable)].logits

    def sizes_for(self, trace: Trace, sizes: dict[str, int], setting: Setting) -> tuple[tuple[str, int], ...]:
        """Those of the first long call. They stay, so that ranks with ragged batches come to run the same program."""
        if trace not in self._outgrows:
            self._outgrows[trace] = outgrows(trace.graph, setting)
        if self._outgrows[trace](sizes):
            return self._grown.setdefault(trace, tuple(sizes.items()))
        return () if torch_private.has_saved_tensor_hooks() else self._grown.get(trace, ())

    def watch(self, trace: Trace, graph: Graph, outputs: list[Any]) -> Callable[[Iterable[int]], None]:
        """Follows one forward. Gives what is to be told which outputs got a gradient."""
        if graph not in self._shown:
            self._shown[graph] = frozenset(i for node in find(graph, ops.loop) for i in operands(node)[0].shows)
        habit, shown = self._habits[bool(trace.differentiable)], self._shown[graph]
        call = habit.note_call() if shown or habit.logits is Logits.DIFFERENTIATED else 0

        def noting(compute: Any) -> Callable[[], torch.Tensor]:
            def read() -> torch.Tensor:
                habit.note_use(call, Logits.READ)
                return compute()

            return read

        for output in (outputs[position] for position in shown if isinstance(outputs[position], Deferred)):
            output.zfx_promise.compute = output.zfx_promise.compute and noting(output.zfx_promise.compute)
        return lambda reached: None if shown.isdisjoint(reached) else habit.note_use(call, Logits.DIFFERENTIATED)
