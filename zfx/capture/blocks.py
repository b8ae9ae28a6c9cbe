"""Traces the first of several equal blocks, and copies its nodes and guards for the others."""

import collections
import contextvars
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import bytecode
from zfx.capture.fakes import Fake
from zfx.capture.guards import Guard, Key, same
from zfx.capture.interception import Entry
from zfx.capture.likeness import Common, Likeness
from zfx.capture.numbers import SYMBOLIC
from zfx.capture.recorder import Recorder
from zfx.capture.template import Copy, Template
from zfx.capture.tracer import Tracer, torch_modes
from zfx.capture.trees import Arguments, Outputs, map_tensors
from zfx.capture.untraceable import Untraceable
from zfx.capture.watch import Watch

FEWEST_BLOCKS = 4
MOST_WASTED = 4
"""Templates of one series that nothing was copied from. One that failed counts twice."""


@dataclass(eq=False)
class Traced:
    """A block that was traced on its own."""

    entry: Entry
    template: Template
    outputs: Outputs
    watch: Watch
    copies: int = 0

    def __post_init__(self) -> None:
        self.answers = [(guard, guard.now()) for guard in self.watch.guards.answers.values()]
        self.around_name = functools.cache(functools.partial(_around, self.entry.name))
        self.guesses = [Common(self.watch.guards.places)]
        """What the next block may share with this one, most likely first. The last assumes nothing."""


def series_of(entries: Iterable[Entry]) -> dict[Entry, Hashable]:
    """Modules that may be equal: those of one class whose names differ only in their numbers."""
    parents = (entry for entry in entries if torch_private.child_dict(entry.module))
    series = {entry: (type(entry.module), re.sub(r"\d+", "", entry.name)) for entry in parents}
    counts = collections.Counter(series.values())
    return {entry: key for entry, key in series.items() if counts[key] >= FEWEST_BLOCKS}


class Blocks:
    def __init__(self, tracer: Tracer, series: dict[Entry, Hashable]) -> None:
        self._tracer, self._series, self._recorder, self._watch = tracer, series, tracer.recorder, tracer.watch
        self._traced: dict[Hashable, list[Traced]] = collections.defaultdict(list)
        self._wasted: collections.Counter[Hashable] = collections.Counter()
        self._awaiting: dict[int, Copy] = {}
        self.copies = 0

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """The call's result, or nothing if the module has to run."""
        if entry not in self._series or (found := bytecode.untraced(self._key, entry, args, kwargs)) is None:
            return []
        (arguments, key), series = found, self._series[entry]
        for traced in self._traced[key]:
            if result := bytecode.untraced(self._copy, traced, entry, arguments):
                self._wasted[series] -= traced.copies == 2
                return result
        if self._wasted[series] >= MOST_WASTED:
            return []
        try:
            with bytecode.tracing(None), torch_private.without_dispatch_modes():
                traced = contextvars.copy_context().run(self._trace, entry, arguments)
        except Untraceable:
            self._wasted[series] += 2
            return []
        self._wasted[series] += 1
        self._traced[key].append(traced)
        return bytecode.untraced(self._copy, traced, entry, arguments)

    def release(self) -> None:
        """The collector can't see through autograd's graph, which holds each copy and is held by it."""
        for copy in self._awaiting.values():
            vars(copy).clear()

    def _key(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> tuple[Arguments, Hashable] | None:
        arguments = Arguments(args, kwargs)
        is_plain = all(type(tensor) is Fake and not vars(tensor) for tensor in arguments.tensors)
        if arguments.obstacle or arguments.shared or not is_plain or not torch_private.only_records(self._recorder):
            return None
        types = tuple(map(self._recorder.fakes.type_of, arguments.tensors))
        numbers = (torch_private.expression_of(n) if type(n) in SYMBOLIC else repr(n) for n in arguments.numbers)
        modes = torch_modes(self._recorder.device.type)
        return arguments, (self._series[entry], arguments.structure, types, modes, *numbers)

    def _trace(self, entry: Entry, arguments: Arguments) -> Traced:
        outer = self._recorder
        recorder = Recorder(outer.device, arguments.tensors, outer.fakes, outer.is_dry)
        recorder.prelude.most_readings = 0
        tracer, caches = Tracer(entry, self._tracer.weights, arguments, recorder), torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # It would take the inputs, which are leaves here, for weights.
        try:
            with tracer.tracing():
                inputs = {id(x): outer.fakes.another(x).requires_grad_(x.requires_grad) for x in arguments.tensors}
                for position, fake in enumerate(inputs.values()):
                    recorder.placeholder(f"input_{position}", fake)
                for name, symbol in outer.symbols.made.items():
                    recorder.placeholder(name, symbol)
                call = map_tensors((arguments.args, arguments.kwargs), lambda x: inputs[id(x)], copy_all=True)
                outputs, _ = tracer.record(list(inputs.values()), *call)
                if tracer.guards.changes() or tracer.watch.reads.takes_addresses:
                    raise Untraceable("does more than its nodes and guards show")
                return Traced(entry, Template(recorder, outputs.values, tracer.stand_ins), outputs, tracer.watch)
        finally:
            tracer.guards.roll_back()
            torch.set_autocast_cache_enabled(caches)

    def _copy(self, traced: Traced, entry: Entry, arguments: Arguments) -> list[Any]:
        template, recorder, places = traced.template, self._recorder, traced.watch.guards.places

        def rename(text: str) -> str:
            return entry.name.join(traced.around_name(text))

        matches = (self._match(traced, entry, common, rename) for common in traced.guesses)
        if (match := next(filter(None, matches), None)) is None:
            return []
        likeness, guards = match
        if (weights := self._weights_for(template, likeness)) is None:
            return []
        self._watch.guard_forward(entry)
        if not self._watch.take_over(traced.watch, guards.items()):
            return []
        if len(traced.guesses) == 1 and (common := likeness.in_common(places)):
            traced.guesses.insert(0, common)  # This trace has those guards from now on.
        given = {f"input_{position}": tensor for position, tensor in enumerate(arguments.tensors)}
        recorder.constants.update(template.recorder.constants)
        for position, tensor in enumerate(template.recorder.held):
            given[f"held_{position}"] = own = likeness.of(tensor)
            if id(own) not in recorder.constants:
                self._watch.reads.know(own, rename(traced.watch.reads.label(tensor)))

        def guard_backward() -> None:
            keys = map(likeness.key_for, traced.watch.guards.of_backward)
            self._watch.take_over(traced.watch, ((key, guards.get(key) or places[key]) for key in keys))

        traced.copies, self.copies = traced.copies + 1, self.copies + 1
        outputs = Copy(template, recorder, given, weights, rename, guard_backward, self._awaiting).run()
        return [traced.outputs.build(outputs, arguments.tensors)]

    @staticmethod
    def _match(
        traced: Traced, entry: Entry, common: Common, rename: Callable[[str], str]
    ) -> tuple[Likeness, dict[Key, Guard]] | None:
        """The module's own guards, or None unless it would do what the traced one did."""
        likeness = Likeness(common)
        if common.guards.first_change() is not None or not likeness.pair(traced.entry, entry):
            return None
        if (guards := likeness.follow(common.rest, rename)) is None:
            return None
        shared = [*traced.outputs.constants, *((guard.read, answer) for guard, answer in traced.answers)]
        shared += traced.watch.reads.identified
        is_alike = all(same(answer, guard.now()) for guard, answer in traced.answers)
        return (likeness, guards) if is_alike and all(map(likeness.pair, shared, shared)) else None

    def _weights_for(self, template: Template, likeness: Likeness) -> dict[str, torch.Tensor] | None:
        weights, type_of = {}, self._recorder.fakes.type_of
        for name, theirs in template.weights.items():
            if (master := vars(theirs)["zfx_master"]) not in likeness:
                return None
            ours = weights[name] = self._tracer.lend(likeness.of(master))
            if type_of(ours) is not type_of(theirs) or ours.requires_grad != theirs.requires_grad:
                return None
        return weights


def _around(module: str, text: str) -> list[str]:
    """What stands before and after the module's name, or all of the text if it has none."""
    return re.split(rf"(?<![\w.]){re.escape(module)}\b", text, maxsplit=1)
