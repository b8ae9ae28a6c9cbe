"""Traces forward and backward of one call into one graph."""

import contextlib
import random
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture.gradients import Flow, trace_gradients
from zfx.capture.interception import Entry
from zfx.capture.recorder import Recorder
from zfx.capture.snapshot import Change, Snapshot
from zfx.capture.trees import SYMBOLIC, Arguments, Builder, Outputs, map_tensors
from zfx.capture.untraceable import Untraceable, first_line, line_of
from zfx.capture.watch import Watch
from zfx.ir import ops
from zfx.ir.effects import remove_dead_code
from zfx.ir.graph import find
from zfx.ir.layout import Layout
from zfx.ir.skeleton import add_updates

Dimension = tuple[int, int]
"""A tensor's position among a call's tensors, and one of its dimensions."""


@dataclass(frozen=True)
class Weights:
    """What a trace needs to know about a model's parameters."""

    layout: Layout
    device: torch.device
    names: Mapping[int, str]
    """By the `id` of the parameter."""
    trainable: frozenset[str]


@dataclass(eq=False)
class Trace:
    graph: Graph
    build_result: Builder
    held: list[torch.Tensor]
    symbols: dict[str, list[Dimension]]
    """The dimensions that each symbol stands for."""
    shapes_hold: Callable[[Sequence[int]], bool]
    snapshot: Snapshot
    watch: Watch
    parameters: list[str]
    flow: Flow
    is_pinned: bool
    """Whether the code asked for the exact size of every dimension that was to vary."""

    @property
    def differentiable(self) -> list[int]:
        return self.flow.differentiable

    @property
    def likely_tangents(self) -> frozenset[int]:
        return self.flow.likely_tangents

    def fingerprint(self) -> int:
        code = tuple(f"{node.target}{node.args}{node.kwargs}" for node in self.graph.nodes)
        # A constant made during the trace is a new tensor each time.
        constants = (
            tensor.tolist() if tensor.numel() <= 64 and not tensor.is_meta else id(tensor) for tensor in self.held
        )
        return hash((code, repr(list(constants))))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of a permuted, dense tensor's dimensions. Any other tensor is passed to a graph contiguous."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def capture(
    entry: Entry,
    arguments: Arguments,
    weights: Weights,
    varying: Collection[Dimension] = (),
    ignored: frozenset[str] = frozenset(),
) -> Trace:
    """Leaves no mark on the model, or raises Untraceable. `ignored` names Python state that needs no guard."""
    with contextlib.ExitStack() as undo:
        first = _Tracer(entry, arguments, weights, varying, ignored)
        undo.callback(first.snapshot.roll_back)
        trace = first.run()
        if effects := first.side_effects():
            # A flag that is set once has no effect the second time. Then it may stay set.
            second = _Tracer(entry, arguments, weights, varying, ignored)
            undo.callback(second.snapshot.roll_back)
            earlier, trace = trace, second.run()
            if repeated := second.side_effects():
                raise second.blame(repeated[0], may_pass=False)
            if earlier.fingerprint() != trace.fingerprint():
                raise first.blame(effects[0], may_pass=True)
            undo.pop_all()
            second.snapshot.roll_back()
    trace.snapshot.seal()
    return trace


class _Tracer:
    def __init__(
        self,
        entry: Entry,
        arguments: Arguments,
        weights: Weights,
        varying: Collection[Dimension],
        ignored: frozenset[str],
    ) -> None:
        self.entry, self.arguments, self.weights, self.varying = entry, arguments, weights, varying
        self.recorder = Recorder(weights.device, symbolic=bool(varying))
        self.stand_ins: dict[str, torch.Tensor] = {}
        self.stack = [entry.name]
        self.snapshot = Snapshot(ignored)
        self.snapshot.add_module(entry.module, entry.name)
        for function in arguments.callables:
            self.snapshot.add(function, "an argument")
        self.watch = Watch(self.snapshot, symbolic=bool(varying))

    # The interception's handler.

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        name = self.weights.names.get(id(parameter))
        if name is None:
            raise Untraceable("has a parameter that was added after compiling")
        if name not in self.stand_ins:
            bucket, slot = self.weights.layout.places[name]
            fake = self.stand_ins[name] = self.recorder.empty(slot.shape, bucket.dtype, self.weights.device)
            torch_private.mark_as_parameter(fake.requires_grad_(name in self.weights.trainable))
            self.recorder.bind(fake, name)
        return self.stand_ins[name]

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.stack.append(entry.name)
        self.recorder.now_in(entry.name)
        try:
            return entry.__wrapped__(*args, **kwargs)
        except BaseException as error:
            if getattr(error, "module", None) is None:
                vars(error)["module"] = entry.name
            raise
        finally:
            self.stack.pop()
            self.recorder.now_in(self.stack[-1])

    # Tracing.

    def run(self) -> Trace:
        try:
            with self._isolated():
                trace = self._trace()
            if self.recorder.failure:
                raise self.recorder.failure
        except Untraceable as refusal:
            refusal.source = refusal.source or line_of(refusal)
            raise
        except Exception as error:
            failure = self.recorder.failure or Untraceable(f"fails on fake tensors with {first_line(error)}")
            failure.source, failure.module = line_of(error), getattr(error, "module", None)
            raise failure from error
        finally:
            self.recorder.random.restore()
            tainted = [tensor for tensor in self.recorder.held if tensor.grad_fn is not None]
            for tensor in tainted:
                tensor.detach_()
        if tainted:
            raise Untraceable("writes a value that needs a gradient into a buffer")
        return trace

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        needs_gradients = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(needs_gradients),
            torch.autograd.set_multithreading_enabled(False),
            torch_private.without_dispatch_modes(),
            torch_private.without_saved_tensor_hooks(),
            torch_private.quiet_fake_tensors(),
            self.entry.interception.handled_by(self),
        ):
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def _trace(self) -> Trace:
        recorder = self.recorder
        inputs, symbols, dimensions = self._fake_inputs()
        fakes = dict(zip(map(id, self.arguments.tensors), inputs, strict=True))
        call = (self.arguments.args, self.arguments.kwargs)
        args, kwargs = map_tensors(call, lambda tensor: fakes[id(tensor)], copy_all=True)
        passed = Snapshot()
        passed.add((args, kwargs), "arguments")

        recorder.now_in(self.entry.name)
        with recorder, self.watch.active():
            result = self.entry.__wrapped__(*args, **kwargs)
        recorder.random.check_untouched()
        if passed.changes():
            raise Untraceable("changes a list or dict that it is passed")
        if [fake.requires_grad for fake in inputs] != [tensor.requires_grad for tensor in self.arguments.tensors]:
            raise Untraceable("changes whether an argument requires a gradient")
        self._refuse_leaks()
        outputs = Outputs(result, inputs, self.snapshot.known)
        flow = trace_gradients(recorder, inputs, self.stand_ins, outputs.values, self._in_backward)
        recorder.check_storages()
        add_updates(recorder.graph, recorder.end)
        remove_dead_code(recorder.graph)
        return Trace(
            recorder.graph,
            outputs.build,
            recorder.held,
            dimensions,
            torch_private.shape_guard(recorder.fake_mode, symbols) if symbols else lambda values: True,
            self.snapshot,
            self.watch,
            list(dict.fromkeys(str(node.args[0]) for node in find(recorder.graph, ops.parameter))),
            flow,
            bool(symbols) and not any(torch_private.symbolic_code(symbol)[1] for symbol in symbols),
        )

    def _fake_inputs(self) -> tuple[list[torch.Tensor], list[torch.SymInt], dict[str, list[Dimension]]]:
        """Varying dimensions of equal size share a symbol."""
        symbols: dict[int, torch.SymInt] = {}
        dimensions: dict[str, list[Dimension]] = {}
        inputs = []
        for position, tensor in enumerate(self.arguments.tensors):
            shape: list[Any] = list(tensor.shape)
            for dimension, size in enumerate(tensor.shape):
                if (position, dimension) in self.varying and size > 1:
                    if size not in symbols:
                        symbols[size] = torch_private.new_symbol(self.recorder.fake_mode, f"d{len(symbols)}", size)
                    shape[dimension] = symbols[size]
                    dimensions.setdefault(torch_private.symbol_name(symbols[size]), []).append((position, dimension))
            fake = self.recorder.empty(shape, tensor.dtype, tensor.device, memory_order(tensor))
            self.recorder.placeholder(f"input_{position}", fake.requires_grad_(tensor.requires_grad))
            inputs.append(fake)
        for symbol in symbols.values():
            self.recorder.placeholder(torch_private.symbol_name(symbol), symbol)
        return inputs, list(symbols.values()), dimensions

    @contextlib.contextmanager
    def _in_backward(self) -> Iterator[None]:
        with self.watch.active():
            yield
        self._refuse_leaks()

    # Side effects.

    def side_effects(self) -> list[Change]:
        """Code that only notes which weights it was lent, as torch's RNNs do, has no effect that matters."""
        lent = set(map(id, self.stand_ins.values()))

        def only_names_weights(value: Any) -> bool:
            if isinstance(value, list | tuple):
                return bool(value) and all(item is None or only_names_weights(item) for item in value)
            return id(value() if isinstance(value, weakref.ref) else value) in lent

        return [change for change in self.snapshot.changes() if not only_names_weights(change.values)]

    def _refuse_leaks(self) -> None:
        for change in self.side_effects():
            if _holds_fakes(change.values):
                raise self.blame(change, may_pass=True)
            if any(value is random for value in change.values):
                raise self.blame(change, may_pass=False)

    def blame(self, change: Change, may_pass: bool) -> Untraceable:
        draws = any(value is random for value in change.values)
        reason = "draws random numbers in Python" if draws else f"changes Python state ({change.label})"
        return Untraceable(reason, self.watch.line_using(change.name), may_pass=may_pass)


def _holds_fakes(value: Any, depth: int = 0) -> bool:
    if isinstance(value, (torch_private.FakeTensor, *SYMBOLIC)):
        return True
    if depth > 5 or isinstance(value, type | torch.nn.Module) or value is random:
        return False
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list | set) else ()
    return any(_holds_fakes(item, depth + 1) for item in (*inner, *getattr(value, "__dict__", {}).values()))
