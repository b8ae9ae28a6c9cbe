"""Traces forward and backward of one call into one graph."""

import contextlib
import contextvars
import functools
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture import prelude
from zfx.capture.gradients import Flow, trace_gradients
from zfx.capture.guards import Guard, Guards, same
from zfx.capture.interception import Entry
from zfx.capture.leaks import holds_fakes
from zfx.capture.recorder import Recorder
from zfx.capture.symbols import Assumptions, Change, Dimension, Numbers, Signature, Sizes, stands_for
from zfx.capture.trees import Arguments, Builder, Outputs, map_tensors, memory_order
from zfx.capture.untraceable import Opaque, Untraceable, first_line, line_of
from zfx.capture.watch import Watch
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import remove_dead_code
from zfx.ir.graph import find, info, tensors_in
from zfx.ir.layout import Layout
from zfx.ir.skeleton import add_updates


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
    signature: Signature
    readings: dict[str, prelude.Reading]
    assumptions: Assumptions
    examples: Sizes
    """The symbols in the call that was traced."""
    guards: Guards
    parameters: list[str]
    flow: Flow
    is_pinned: bool
    """Whether the code asked for the exact size of every dimension that was to vary."""
    backward_holds: Callable[[], bool] = bool
    """Traces again, to see whether what has changed since forward makes a difference to backward."""
    is_new: bool = True
    """Until it first runs."""
    unsteady: Opaque | None = None
    """Set once something that backward reads has changed after a forward."""

    @property
    def differentiable(self) -> list[int]:
        return self.flow.differentiable

    @property
    def likely_tangents(self) -> frozenset[int]:
        return self.flow.likely_tangents

    @property
    def symbols(self) -> dict[str, list[Dimension]]:
        """The dimensions that symbols stand for."""
        return self.signature.dimensions

    def shaping(self, sizes: Sizes) -> Sizes:
        """The symbols on which the size of some tensor depends."""
        return {name: size for name, size in sizes.items() if name in self._in_shapes}

    @functools.cached_property
    def _in_shapes(self) -> set[str]:
        values = {value for node in self.graph.nodes for value in tensors_in(info(node).result)}
        text = " ".join(size for value in values for size in value.symbolic_shape or ())
        return self.examples.keys() & re.findall(r"\w+", text)

    def match(self, arguments: Arguments) -> Sizes | Change:
        """The symbols' values, if the trace holds for this call. It has the structure of the traced one."""
        sizes = self.signature.match(arguments)
        if isinstance(sizes, Change):
            return sizes
        if (guard := self.guards.before_forward.first_change()) is not None:
            return Change(guard.label, guard.source, 2)
        for name, place in self.signature.places.items():
            sizes[name] = place.now()
            if not stands_for(place.value, sizes[name]):
                return Change(place.label, place.source, 2)
        failed = prelude.check(list(self.readings.values()), arguments.tensors, self.held, sizes)
        if isinstance(failed, Change):
            return failed
        if failed is None and self.assumptions(list(sizes.values())):
            return sizes
        return self._blame_symbol(sizes, failed or self.assumptions, arguments)

    def sizes_for(self, arguments: Arguments) -> Sizes:
        """For callers that have this one trace, and have put the model in another state."""
        sizes = {name: arguments.tensors[position].shape[axis] for name, ((position, axis), *_) in self.symbols.items()}
        if isinstance(failed := prelude.check([*self.readings.values()], arguments.tensors, self.held, sizes), Change):
            raise ZfxError(f"These batches differ in {failed.label} ({failed.source}), so they need several graphs.")
        return sizes

    def _blame_symbol(self, sizes: Sizes, assumptions: Assumptions, arguments: Arguments) -> Change:
        """The first whose new value breaks the assumptions."""
        values = dict(self.examples)
        for name in sizes:
            values[name] = sizes[name]
            if not assumptions(list(values.values())):
                break
        read = (reading.change for reading in self.readings.values() if reading.symbol == name)
        return self.signature.describe(name, arguments) or next(read)

    def equals(self, other: "Trace") -> bool:
        ours, theirs = ([f"{n.target}{n.args}{n.kwargs}" for n in trace.graph.nodes] for trace in (self, other))
        # A constant that is made during the trace is a new tensor each time.
        tensors = (a is b or a.is_meta or torch.equal(a, b) for a, b in zip(self.held, other.held, strict=True))
        are_alike = ours == theirs and list(self.readings) == list(other.readings)
        return are_alike and same(tuple(self.constants), tuple(other.constants)) and all(tensors)

    def check_before_backward(self, module: str, sizes: Sizes) -> None:
        """Checkpointing runs the model's code again in backward, where it would see what has changed since."""
        places = self.signature.places
        number = next((places[n] for n in self.signature.read_in_backward if not same(sizes[n], places[n].now())), None)
        if (change := number or self.guards.before_backward.first_change()) is None:
            return
        self.unsteady = Opaque(module, f"reads {change.label} in backward, by when it has changed", change.source)
        if number or not self.backward_holds():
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


def capture(
    entry: Entry,
    arguments: Arguments,
    weights: Weights,
    varying: Collection[Dimension] = (),
    numbers: Numbers | None = None,
    data: Sequence[torch.Tensor] | None = None,
) -> Trace:
    """Leaves no mark on the model, or raises Untraceable. `data` has the values of tensors that are passed without."""
    if not all(isinstance(mode, torch.device) for mode in torch_private.function_modes()):
        raise Untraceable("is called under a TorchFunctionMode")
    new_tracer = functools.partial(_Tracer, entry, weights, varying, numbers)
    trace = contextvars.copy_context().run(_capture, functools.partial(new_tracer, arguments, data))
    trace.guards.seal()
    if trace.guards.before_backward.guards:
        trace.backward_holds = _backward_check(weakref.ref(trace), new_tracer, arguments, weights.device.type)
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
    reference: "weakref.ref[Trace]", new_tracer: Callable[..., "_Tracer"], given: Arguments, device: str
) -> Callable[[], bool]:
    like = {id(t): torch.empty_like(t, device="meta", requires_grad=t.requires_grad) for t in given.tensors}
    arguments = Arguments(*map_tensors((given.args, given.kwargs), lambda tensor: like[id(tensor)], copy_all=True))
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def holds() -> bool:
        trace = reference()
        assert trace is not None
        with trace.guards.as_traced() as catch_up, torch.enable_grad(), torch.autocast(*autocast):
            tracer = new_tracer(arguments, None, catch_up)
            tracer.recorder.prelude.earlier = trace.readings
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
        weights: Weights,
        varying: Collection[Dimension],
        numbers: Numbers | None,
        arguments: Arguments,
        data: Sequence[torch.Tensor] | None,
        after_forward: Callable[[], None] = lambda: None,
    ) -> None:
        self.entry, self.arguments, self.weights, self.varying = entry, arguments, weights, varying
        self.after_forward = after_forward
        self.numbers, symbolic = numbers or Numbers(), bool(varying or numbers)
        self.recorder = Recorder(weights.device, data or arguments.tensors, symbolic)
        self.recorder.prelude.makes_symbols = numbers is not None
        self.signature = Signature([tensor.shape for tensor in arguments.tensors], arguments.numbers)
        self.stand_ins: dict[str, torch.Tensor] = {}
        self.stack = [entry.name]
        self.watch = Watch(entry.interception, weights.names, symbolic)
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
                call = self._fake_call()
                with self.signature.opening_places(self.numbers.places, self.recorder.symbols, self.guards):
                    trace = self._trace(*call)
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
            torch_private.symbolic_composites(self.recorder.fakes.mode),
            self.entry.interception.handled_by(self),
        ):
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    def _trace(self, inputs: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> Trace:
        recorder = self.recorder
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
        sizes = [recorder.symbols.made[name] for name in self.signature.dimensions]
        return Trace(
            recorder.graph,
            outputs.build,
            outputs.constants,
            recorder.held,
            self.signature,
            recorder.prelude.readings,
            recorder.symbols.assumptions(),
            recorder.symbols.examples,
            self.guards,
            list(dict.fromkeys(str(node.args[0]) for node in find(recorder.graph, ops.parameter))),
            flow,
            bool(sizes) and not any(torch_private.symbolic_code(size)[1] for size in sizes),
        )

    def _fake_call(self) -> tuple[list[torch.Tensor], tuple, dict[str, Any]]:
        """The fake of each of the call's tensors, and the arguments made with them."""
        recorder, tensors = self.recorder, self.arguments.tensors
        fakes = {}
        for tensor, shape in zip(tensors, self.signature.open_shapes(self.varying, recorder.symbols), strict=True):
            fake = fakes[id(tensor)] = recorder.empty(shape, tensor.dtype, tensor.device, memory_order(tensor))
            recorder.placeholder(f"input_{len(fakes) - 1}", fake.requires_grad_(tensor.requires_grad))
        numbers = iter(self.signature.open_numbers(self.numbers.arguments, recorder.symbols))
        call = (self.arguments.args, self.arguments.kwargs)
        args, kwargs = map_tensors(call, lambda tensor: fakes[id(tensor)], copy_all=True, numbers=numbers)
        return list(fakes.values()), args, kwargs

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
