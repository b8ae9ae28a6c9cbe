"""Traces forward and backward of one call into one graph."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture.gradients import Flow, trace_gradients
from zfx.capture.guards import Guard, Guards, same
from zfx.capture.interception import Entry
from zfx.capture.leaks import holds_fakes
from zfx.capture.recorder import Recorder
from zfx.capture.trees import Arguments, Builder, Outputs, map_tensors
from zfx.capture.untraceable import Opaque, Untraceable, first_line, line_of
from zfx.capture.watch import Watch
from zfx.errors import ZfxError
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
    constants: list[Any]
    """The Python objects in the result."""
    held: list[torch.Tensor]
    symbols: dict[str, list[Dimension]]
    """The dimensions that each symbol stands for."""
    shapes_hold: Callable[[Sequence[int]], bool]
    guards: Guards
    parameters: list[str]
    flow: Flow
    is_pinned: bool
    """Whether the code asked for the exact size of every dimension that was to vary."""
    backward_holds: Callable[[], bool] = bool
    """Traces again, to see whether what has changed since forward makes a difference to backward."""
    unsteady: Opaque | None = None
    """Set once something that backward reads has changed after a forward."""

    @property
    def differentiable(self) -> list[int]:
        return self.flow.differentiable

    @property
    def likely_tangents(self) -> frozenset[int]:
        return self.flow.likely_tangents

    def equals(self, other: "Trace") -> bool:
        ours, theirs = ([f"{n.target}{n.args}{n.kwargs}" for n in trace.graph.nodes] for trace in (self, other))
        # A constant that is made during the trace is a new tensor each time.
        tensors = (a is b or a.is_meta or torch.equal(a, b) for a, b in zip(self.held, other.held, strict=True))
        return ours == theirs and same(tuple(self.constants), tuple(other.constants)) and all(tensors)

    def check_before_backward(self, module: str) -> None:
        """Checkpointing runs the model's code again in backward, where it would see what has changed since."""
        if (change := self.guards.before_backward.first_change()) is None:
            return
        self.unsteady = Opaque(module, f"reads {change.label} in backward, by when it has changed", change.source)
        if not self.backward_holds():
            raise ZfxError(
                f"{change.label} changed between a forward and its backward, which reads it again ({change.source}), "
                "so the gradients would not be those of that forward. Change it after backward()."
            )


def torch_modes(device: str) -> tuple[Any, ...]:
    """Process-wide switches that change which ops run."""
    backend = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (backend.flash_sdp_enabled(), backend.mem_efficient_sdp_enabled(), backend.math_sdp_enabled()),
        (backend.cudnn_sdp_enabled(), torch.backends.cudnn.enabled),
        *(mode if isinstance(mode, torch.device) else type(mode) for mode in torch_private.function_modes()),
    )


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of a permuted, dense tensor's dimensions. Any other tensor is passed to a graph contiguous."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def capture(entry: Entry, arguments: Arguments, weights: Weights, varying: Collection[Dimension] = ()) -> Trace:
    """Leaves no mark on the model, or raises Untraceable."""
    if not all(isinstance(mode, torch.device) for mode in torch_private.function_modes()):
        raise Untraceable("is called under a TorchFunctionMode")
    trace = contextvars.copy_context().run(_capture, functools.partial(_Tracer, entry, arguments, weights, varying))
    trace.guards.seal()
    if trace.guards.before_backward.guards:
        trace.backward_holds = _backward_check(weakref.ref(trace), entry, arguments, weights, varying)
    return trace


def _capture(new_tracer: Callable[[], "_Tracer"]) -> Trace:
    with contextlib.ExitStack() as undo:
        first = new_tracer()
        undo.callback(first.guards.roll_back)
        trace = first.run()
        if effects := first.side_effects():
            # A flag that is set once has no effect the second time. Then it may stay set.
            second = new_tracer()
            undo.callback(second.guards.roll_back)
            earlier, trace = trace, second.run()
            if repeated := second.side_effects():
                raise _blame(repeated[0], may_pass=False)
            if not earlier.equals(trace):
                raise _blame(effects[0], may_pass=True)
            undo.pop_all()
            second.guards.roll_back()
    return trace


def _blame(change: Guard, may_pass: bool) -> Untraceable:
    return Untraceable(f"changes Python state ({change.label})", change.source, may_pass=may_pass)


def _backward_check(
    reference: "weakref.ref[Trace]", entry: Entry, given: Arguments, weights: Weights, varying: Collection[Dimension]
) -> Callable[[], bool]:
    like = {id(t): torch.empty_like(t, device="meta", requires_grad=t.requires_grad) for t in given.tensors}
    arguments = Arguments(*map_tensors((given.args, given.kwargs), lambda tensor: like[id(tensor)], copy_all=True))
    device = weights.device.type
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def holds() -> bool:
        trace = reference()
        assert trace is not None
        with trace.guards.as_traced() as catch_up, torch.enable_grad(), torch.autocast(*autocast):
            tracer = _Tracer(entry, arguments, weights, varying, catch_up)
            try:
                return trace.equals(tracer.run())
            except Untraceable:
                return False
            finally:
                tracer.guards.roll_back()

    return lambda: contextvars.copy_context().run(holds)


class _Tracer:
    def __init__(
        self,
        entry: Entry,
        arguments: Arguments,
        weights: Weights,
        varying: Collection[Dimension],
        after_forward: Callable[[], None] = lambda: None,
    ) -> None:
        self.entry, self.arguments, self.weights, self.varying = entry, arguments, weights, varying
        self.after_forward = after_forward
        self.recorder = Recorder(weights.device, symbolic=bool(varying))
        self.stand_ins: dict[str, torch.Tensor] = {}
        self.stack = [entry.name]
        self.watch = Watch(entry.interception, weights.names, symbolic=bool(varying))
        self.guards = self.watch.guards

    # The interception's handler.

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        name = self.weights.names.get(id(parameter))
        if name is None:
            raise Untraceable("has a parameter that was added after compiling")
        if name not in self.stand_ins:
            bucket, slot = self.weights.layout.places[name]
            fake = self.stand_ins[name] = self.recorder.empty(slot.shape, bucket.dtype, self.weights.device)
            torch_private.mark_as_parameter(fake.requires_grad_(name in self.weights.trainable))
            vars(fake)["zfx_master"] = parameter
            self.recorder.bind(fake, name)
            self.watch.tensors.weights[id(fake)] = parameter
        return self.stand_ins[name]

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.stack.append(entry.name)
        self.recorder.now_in(entry.name)
        try:
            return self.watch.run_forward(entry, args, kwargs)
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
            if caught := self.recorder.failure or self.watch.failure:
                raise caught
        except Untraceable as refusal:
            refusal.source = refusal.source or line_of(refusal)
            raise
        except Exception as error:
            failure = self.recorder.failure or self.watch.failure
            failure = failure or Untraceable(f"fails on fake tensors with {first_line(error)}")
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
        passed = Arguments(args, kwargs)
        self.watch.tensors.inputs.update(zip(map(id, inputs), self.arguments.tensors, strict=True))
        modes = torch_modes(self.weights.device.type)

        recorder.now_in(self.entry.name)
        with recorder, self.watch.active(self.arguments.shared):
            result = self.watch.run_forward(self.entry, args, kwargs)
        recorder.random.check_untouched()
        if [fake.requires_grad for fake in inputs] != [tensor.requires_grad for tensor in self.arguments.tensors]:
            raise Untraceable("changes whether an argument requires a gradient")
        if any(fake.requires_grad != (name in self.weights.trainable) for name, fake in self.stand_ins.items()):
            raise Untraceable("freezes or unfreezes a parameter", may_pass=True)
        if not passed.is_unchanged():
            raise Untraceable("changes a list or dict that it is passed")
        if modes != torch_modes(self.weights.device.type):
            raise Untraceable("leaves one of torch's switches changed")
        self._refuse_leaks()
        outputs = Outputs(result, inputs, self.watch.reads.old)
        flow = trace_gradients(recorder, inputs, self.stand_ins, outputs.values, self._in_backward)
        recorder.check_storages()
        recorder.check_held(self.watch.reads.old)
        add_updates(recorder.graph, recorder.end)
        remove_dead_code(recorder.graph)
        return Trace(
            recorder.graph,
            outputs.build,
            outputs.constants,
            recorder.held,
            dimensions,
            torch_private.shape_guard(recorder.fake_mode, symbols) if symbols else lambda values: True,
            self.guards,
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
        self.after_forward()
        self.watch.reads.begin_backward()
        with self.watch.active():
            yield
        self._refuse_leaks()

    # Side effects.

    def side_effects(self) -> list[Guard]:
        """Where torch only notes which weights it was lent, as its RNNs do, that has no effect that matters."""
        lent = set(map(id, self.stand_ins.values()))

        def only_names_weights(value: Any) -> bool:
            if isinstance(value, list | tuple):
                return bool(value) and all(item is None or only_names_weights(item) for item in value)
            return id(value() if isinstance(value, weakref.ref) else value) in lent

        changes = self.guards.changes()
        return [change for change in changes if change.is_written_by_user or not only_names_weights(change.now())]

    def _refuse_leaks(self) -> None:
        for change in self.side_effects():
            is_local_to_tracing = change.read[0] is contextvars.ContextVar.get
            if is_local_to_tracing or holds_fakes(change.now(), self.watch.reads.old):
                raise _blame(change, may_pass=True)
