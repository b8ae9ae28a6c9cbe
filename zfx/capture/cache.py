"""Decides, for each call of a module, between a cached trace, a new one, and running it eagerly."""

import collections
import contextlib
import functools
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import varying
from zfx.capture.identity import Kept, KnowsByIdentity, kept_among
from zfx.capture.interception import Entry
from zfx.capture.snapshot import Snapshot
from zfx.capture.symbols import Change, Sizes
from zfx.capture.trace import Trace, capture
from zfx.capture.tracer import Weights, torch_modes
from zfx.capture.trees import Arguments, memory_order
from zfx.capture.untraceable import Opaque, Postponed, Untraceable, user_line

TRACES_KEPT = 8
EXACT_SHAPES_KEPT = 3
VERDICTS_KEPT = 32
# Whatever causes this many traces within so many calls changes too often to be compiled.
RETRACE_LIMIT, RETRACE_WINDOW = 6, 200
SECOND_CHANCES = 2


@dataclass(eq=False)
class Cached:
    trace: Trace
    key: tuple[Any, ...]


@dataclass(frozen=True)
class _Verdict:
    """Why a kind of call is opaque."""

    opaque: Opaque
    failures: int
    next_attempt: int
    """At which call of the module. The cause may end, as a warm-up does, so it is tried at ever longer intervals."""


class TraceCache:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.cached: list[Cached] = []
        """The most recently used comes first."""
        self.traces_made = 0
        self.launches_kernels = False
        """Whether its own code was seen to hand tensors to a function from outside torch."""
        self.calls = 0
        self._hooks = [hooks for module in entry.module.modules() for hooks in torch_private.hook_dicts(module)]
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._last_verdict: Hashable = None
        self._retraces: dict[Hashable, collections.deque[int]] = {}
        self._shapes_may_vary = self._numbers_may_vary = self._may_guess = True
        self._awaited: list[Opaque] = []
        """Refusals inside checkpoints, whose recomputation is still to come. It must run as its forward did."""
        self._step = self._first_of_step = 0
        """They belong to one step. Other hooks on saved tensors look like checkpoints, and recompute nothing."""

    def find(self, arguments: Arguments, weights: Weights) -> tuple[Trace, Sizes] | Opaque:
        self.calls += 1
        if (step := self.entry.interception.ledger.steps) != self._step:
            self._awaited, self._step, self._first_of_step = [], step, self.calls
        if arguments.obstacle:
            return Opaque(self.entry.name, arguments.obstacle)
        situation = (self.entry.module.training, torch_modes(weights.device.type), weights.trainable)
        key = (situation, arguments.structure, tuple(map(memory_order, arguments.tensors)))
        similar = [cached for cached in self.cached if cached.key == key]
        changes = []
        for cached in similar:
            if cached.trace.unsteady is not None:
                return cached.trace.unsteady
            found = cached.trace.match(arguments)
            if not isinstance(found, Change):
                self.cached.insert(0, self.cached.pop(self.cached.index(cached)))
                return cached.trace, found
            changes.append(found)

        hooks = sum(map(len, (*self._hooks, *torch_private.global_hook_dicts())))
        self._last_verdict = (situation[:2], arguments.structure, hooks)
        verdict = self._verdicts.get(self._last_verdict)
        if verdict is not None and not self._is_due(verdict):
            return verdict.opaque
        cause = max(changes, key=lambda change: change.depth) if changes else self._new_kind_of_call(key)
        cause = replace(cause, source=cause.locate() or cause.source)
        arguments.set_extras(())
        if changes and not cause.depth and not self._shapes_may_vary and len(similar) >= EXACT_SHAPES_KEPT:
            return Opaque(self.entry.name, "needs the exact shapes of its inputs, and they keep changing")
        if (refusal := self._refusal(cause)) is not None:
            return verdict.opaque if verdict and verdict.failures > SECOND_CHANCES else refusal

        source = cause.source or (user_line(traceback.walk_stack(None)) if self.traces_made else "")
        try:
            with self.entry.interception.ledger.tracing(self.entry.name, cause.label, source):
                trace = self._capture(arguments, weights, [cached.trace for cached in similar])
        except Untraceable as failure:
            if isinstance(failure, KnowsByIdentity):
                self.kept = failure.kept
            self.launches_kernels |= failure.is_kernel and failure.module in (None, self.entry.name)
            opaque = Opaque(
                self.entry.name if failure.module is None else failure.module, failure.reason, failure.source
            )
            failures = max(verdict.failures + 1 if verdict else 1, 0 if failure.may_pass else SECOND_CHANCES + 1)
            pause = 0 if failures <= SECOND_CHANCES else RETRACE_WINDOW * 4 ** (failures - SECOND_CHANCES - 1)
            self._verdicts[self._last_verdict] = _Verdict(opaque, failures, self.calls + pause)
            if len(self._verdicts) > VERDICTS_KEPT:
                del self._verdicts[next(iter(self._verdicts))]
            return opaque
        # Callers go on to differentiate the same outputs, so the new trace needs no rewrite for a wrong guess.
        alike = (cached.trace for cached in self.cached if cached.trace.differentiable == trace.differentiable)
        trace.likely_tangents = next(alike, trace).likely_tangents
        self.cached = [Cached(trace, key), *self.cached[: TRACES_KEPT - 1]]
        return trace, dict(trace.examples)

    def _is_due(self, verdict: _Verdict) -> bool:
        """A checkpoint's recomputation must run as its forward did, so there a pause ends only when a step begins."""
        in_checkpoint = torch_private.may_be_in_checkpoint()
        may_change = verdict.failures <= SECOND_CHANCES or not in_checkpoint or self.calls == self._first_of_step
        return may_change and self.calls >= verdict.next_attempt

    def _new_kind_of_call(self, key: tuple[Any, ...]) -> Change:
        if not self.cached:
            return Change("a new attempt" if self.traces_made else "the first call")
        earlier = next((cached.key for cached in self.cached if cached.key[0] == key[0]), self.cached[0].key)
        labels = ("train() or eval()", "grad mode, autocast or another of torch's switches", "requires_grad")
        for label, old, new in zip(labels, earlier[0], key[0], strict=True):
            if old != new:
                return Change(label)
        old, new = ({f"argument {i}": arg for i, arg in enumerate(k[1][0])} | dict(k[1][1]) for k in (earlier, key))
        return Change(next((name for name in new | old if new.get(name) != old.get(name)), "the arguments' layout"))

    def _refusal(self, cause: Change) -> Opaque | None:
        """Why the call runs eagerly for now."""
        name, in_backward = self.entry.name, torch_private.in_backward()
        if self._awaited:
            refusal = self._awaited.pop() if in_backward else self._awaited[-1]
        else:
            retraces = self._retraces.setdefault((cause.label, cause.source), collections.deque(maxlen=RETRACE_LIMIT))
            is_frequent = len(retraces) == RETRACE_LIMIT and retraces[-1] - retraces[0] <= RETRACE_WINDOW
            if is_frequent and self.calls - retraces[-1] <= RETRACE_WINDOW:
                refusal = Opaque(name, f"would be traced again and again, for changes in {cause.label}", cause.source)
            elif not self.entry.interception.ledger.affords(name, cause.label, cause.source):
                reason = f"waits to be traced for {cause.label}, since compiling has cost more than it saved"
                refusal = Postponed(name, reason, cause.source)
            else:
                retraces.append(self.calls)
                return None
        if not in_backward and torch.is_grad_enabled() and torch_private.has_saved_tensor_hooks():
            self._awaited.append(refusal)
        return refusal

    def _capture(self, arguments: Arguments, weights: Weights, similar: list[Trace]) -> Trace:
        """What has been seen to change is traced as a symbol. If the code can't take that, as it is."""
        self.traces_made += 1
        alike = (cached.trace for cached in self.cached if cached.key[1] == arguments.structure)
        dimensions, numbers = varying.seen(arguments, similar, (trace for trace in alike if trace not in similar))
        dimensions, numbers = (
            dimensions if self._shapes_may_vary else set(),
            numbers if self._numbers_may_vary else None,
        )
        known, is_ragged = varying.Varying(dimensions, numbers), self.entry.interception.is_ragged
        if self._may_guess and self._shapes_may_vary and (guess := varying.likely(arguments, known, is_ragged)):
            with contextlib.suppress(Untraceable):
                trace = capture(self.entry, arguments, weights, *guess)
                self._may_guess = not trace.is_pinned
                return trace
            self._may_guess = False
        attempts = [(dimensions, numbers)] + [(dimensions, None)] * bool(dimensions and numbers)
        for open_dimensions, open_numbers in attempts if dimensions or numbers else ():
            with contextlib.suppress(Untraceable):
                trace = capture(self.entry, arguments, weights, open_dimensions, open_numbers)
                self._shapes_may_vary &= not trace.is_pinned
                self._numbers_may_vary &= open_numbers is numbers
                return trace
        trace = capture(self.entry, arguments, weights)
        self._shapes_may_vary &= not dimensions
        self._numbers_may_vary &= bool(dimensions) or not numbers
        return trace

    @functools.cached_property
    def kept(self) -> Kept | None:
        """For eager runs. A trace may end before it shows this, so the module's dicts and sets are asked as well."""
        modules = self.entry.module.modules()
        own = (p for module in modules for p in dict.values(torch_private.parameter_dict(module)) if p is not None)
        keyed = [parameter for parameter in own if kept_among(self._keys_in_model(), [parameter])]
        return kept_among(Snapshot(self.entry.module).keys(), keyed) if keyed else None

    def _keys_in_model(self) -> set[int]:
        """One search for all modules, since each may reach the whole model."""
        interception = self.entry.interception
        if interception.keys is None:
            interception.keys = Snapshot(interception.entries[0].module).keys()
        return interception.keys

    def forget_last_verdict(self) -> None:
        """The call failed when run eagerly as well, so the fault lay with its input."""
        self._verdicts.pop(self._last_verdict, None)
