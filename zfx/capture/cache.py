"""Decides, for each call of a module, between a cached trace, a new one, and running it eagerly."""

import collections
import functools
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from zfx import torch_private
from zfx.capture.identity import Kept, KnowsByIdentity, kept_among
from zfx.capture.interception import Entry
from zfx.capture.snapshot import Snapshot
from zfx.capture.trace import Dimension, Trace, Weights, capture, memory_order, torch_modes
from zfx.capture.trees import Arguments
from zfx.capture.untraceable import Opaque, Untraceable

TRACES_KEPT = 8
EXACT_SHAPES_KEPT = 3
VERDICTS_KEPT = 32
# Whatever causes this many traces within so many calls changes too often to be compiled.
RETRACE_LIMIT, RETRACE_WINDOW = 6, 200
SECOND_CHANCES = 2


@dataclass(eq=False)
class Cached:
    trace: Trace
    key: Hashable
    shapes: list[tuple[int, ...]]
    last_call: int

    def __post_init__(self) -> None:
        self._varying = {dimension for dimensions in self.trace.symbols.values() for dimension in dimensions}

    def sizes(self, tensors: list[torch.Tensor]) -> dict[str, int] | None:
        """The value of each symbol, or None if the trace doesn't hold for these shapes."""
        if not self._varying:
            return {} if [tensor.shape for tensor in tensors] == self.shapes else None
        if self.differences(tensors) - self._varying:
            return None
        sizes = {}
        for symbol, dimensions in self.trace.symbols.items():
            first, *others = (tensors[position].shape[dimension] for position, dimension in dimensions)
            if first < 2 or any(size != first for size in others):
                return None
            sizes[symbol] = first
        return sizes if self.trace.shapes_hold(list(sizes.values())) else None

    def differences(self, tensors: list[torch.Tensor]) -> set[Dimension]:
        return {
            (position, dimension)
            for position, (tensor, shape) in enumerate(zip(tensors, self.shapes, strict=True))
            for dimension, size in enumerate(tensor.shape)
            if size != shape[dimension]
        }


class TraceCache:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.cached: list[Cached] = []
        self.traces_made = 0
        self.launches_kernels = False
        """Whether its own code was seen to hand tensors to a function from outside torch."""
        self._calls = 0
        self._hooks = [hooks for module in entry.module.modules() for hooks in torch_private.hook_dicts(module)]
        self._verdicts: dict[Hashable, tuple[Opaque, int]] = {}
        """Why such a call is opaque, and how many more times it is worth tracing."""
        self._last_verdict: Hashable = None
        self._retraces: dict[str, collections.deque[int]] = {}
        self._shapes_may_vary = True

    def find(self, arguments: Arguments, weights: Weights) -> tuple[Trace, dict[str, int]] | Opaque:
        self._calls += 1
        if arguments.obstacle:
            return Opaque(self.entry.name, arguments.obstacle)
        tensors = arguments.tensors
        situation = (self.entry.module.training, torch_modes(weights.device.type), weights.trainable)
        key = (situation, arguments.structure, tuple(map(memory_order, tensors)))
        cause, stale = "its arguments", None
        similar = [cached for cached in self.cached if cached.key == key]
        for cached in sorted(similar, key=lambda cached: -cached.last_call):
            sizes = cached.sizes(tensors)
            if cached.trace.unsteady is not None:
                return cached.trace.unsteady
            if sizes is None:
                cause = cause if stale else "its input shapes"
            elif (change := cached.trace.guards.before_forward.first_change()) is None:
                cached.last_call = self._calls
                return cached.trace, sizes
            elif stale is None:
                cause, stale = change.label, change

        hooks = sum(map(len, (*self._hooks, *torch_private.global_hook_dicts())))
        self._last_verdict = (situation[:2], arguments.structure, hooks)
        opaque, chances = self._verdicts.get(self._last_verdict, (None, SECOND_CHANCES + 1))
        if opaque is not None and not chances:
            return opaque
        if not stale and not self._shapes_may_vary and len(similar) >= EXACT_SHAPES_KEPT:
            return Opaque(self.entry.name, "needs the exact shapes of its inputs, and they keep changing")
        retraces = self._retraces.setdefault(cause, collections.deque(maxlen=RETRACE_LIMIT))
        if len(retraces) == RETRACE_LIMIT and retraces[-1] - retraces[0] <= RETRACE_WINDOW:
            source = stale.source if stale else ""
            return Opaque(self.entry.name, f"would be traced again and again, for changes in {cause}", source)
        retraces.append(self._calls)

        try:
            trace = self._capture(arguments, weights, similar)
        except Untraceable as failure:
            if isinstance(failure, KnowsByIdentity):
                self.kept = failure.kept
            self.launches_kernels |= failure.is_kernel and failure.module in (None, self.entry.name)
            opaque = Opaque(
                self.entry.name if failure.module is None else failure.module, failure.reason, failure.source
            )
            self._verdicts[self._last_verdict] = (opaque, chances - 1 if failure.may_pass else 0)
            if len(self._verdicts) > VERDICTS_KEPT:
                del self._verdicts[next(iter(self._verdicts))]
            return opaque
        if len(self.cached) == TRACES_KEPT:
            self.cached.remove(min(self.cached, key=lambda cached: cached.last_call))
        self.cached.append(Cached(trace, key, [tensor.shape for tensor in tensors], self._calls))
        return trace, {symbol: tensors[places[0][0]].shape[places[0][1]] for symbol, places in trace.symbols.items()}

    def _capture(self, arguments: Arguments, weights: Weights, similar: list[Cached]) -> Trace:
        """A dimension that has been seen to change is traced as a symbol."""
        self.traces_made += 1
        varying = set().union(*(cached.differences(arguments.tensors) for cached in similar))
        varying.update(place for cached in similar for places in cached.trace.symbols.values() for place in places)
        if varying and self._shapes_may_vary:
            try:
                trace = capture(self.entry, arguments, weights, varying)
                self._shapes_may_vary = not trace.is_pinned
                return trace
            except Untraceable:
                trace = capture(self.entry, arguments, weights)
                self._shapes_may_vary = False
                return trace
        return capture(self.entry, arguments, weights)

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
