"""Traces forward and backward of one call into one graph."""

import contextlib
import contextvars
import functools
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from zfx import torch_private
from zfx.capture import places, prelude
from zfx.capture.blocks import Blocks, series_of
from zfx.capture.derived import Assumptions
from zfx.capture.fakes import Fakes
from zfx.capture.gradients import Flow
from zfx.capture.guards import Guards, same
from zfx.capture.interception import Entry
from zfx.capture.kinds import COPIED, kind_of
from zfx.capture.recorder import Recorder
from zfx.capture.symbols import Change, Dimension, Numbers, Signature, Sizes
from zfx.capture.template import Unshareable
from zfx.capture.tracer import Tracer, Weights, blame
from zfx.capture.trees import Arguments, Builder, Outputs, containers_in, map_tensors, memory_order
from zfx.capture.untraceable import Opaque, Untraceable
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.graph import find, info, tensors_in
from zfx.ir.values import Phase


@dataclass(eq=False)
class Trace:
    module: str
    graph: Graph
    build_result: Builder
    constants: list[Any]
    """The Python objects in the result."""
    held: list[torch.Tensor]
    signature: Signature
    readings: dict[str, prelude.Reading]
    assumptions: Assumptions
    line_against: Callable[[Sizes], str]
    """The line whose assumption these values break."""
    examples: Sizes
    """The symbols in the call that was traced."""
    guards: Guards
    parameters: list[str]
    flow: Flow
    likely_tangents: frozenset[int]
    """The outputs that its next backward is expected to bring gradients for."""
    is_pinned: bool
    """Whether the code asked for the exact size of every dimension that was to vary."""
    copies: int = 0
    """How many calls of blocks were copied from a template."""
    backward_holds: Callable[[], bool] = bool
    """Traces again, to see whether what has changed since forward makes a difference to backward."""
    unsteady: Opaque | None = None
    """Set once something that backward reads has changed after a forward."""

    @property
    def differentiable(self) -> list[int]:
        return self.flow.differentiable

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
        # Guards take longest, and a loop over chunks has a trace for each number of them.
        has_all_symbols = len(sizes) == len(self.examples)
        if has_all_symbols and not self.assumptions(list(sizes.values())):
            return self._blame_symbol(sizes, self.assumptions, arguments)
        if (guard := self.guards.before_forward.first_change()) is not None:
            return Change(guard.label, guard.source, 2)
        failed = prelude.check(list(self.readings.values()), arguments.tensors, self.held, sizes)
        if isinstance(failed, Change):
            return failed
        if failed is None and (has_all_symbols or self.assumptions(list(sizes.values()))):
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
        change = self.signature.describe(name, arguments) or next(read)
        return replace(change, locate=functools.partial(self.line_against, values))

    def equals(self, other: "Trace") -> bool:
        ours, theirs = ([f"{n.target}{n.args}{n.kwargs}" for n in trace.graph.nodes] for trace in (self, other))
        # A constant that is made during the trace is a new tensor each time.
        tensors = (a is b or a.is_meta or torch.equal(a, b) for a, b in zip(self.held, other.held, strict=True))
        are_alike = ours == theirs and list(self.readings) == list(other.readings)
        return are_alike and same(tuple(self.constants), tuple(other.constants)) and all(tensors)

    def check_before_backward(self, module: str, passed: places.Values) -> None:
        """Checkpointing runs the model's code again in backward, where it would see what has changed since."""
        extra = passed.first_change()
        if (change := extra or self.guards.before_backward.first_change()) is None:
            return
        self.unsteady = Opaque(module, f"reads {change.label} in backward, by when it has changed", change.source)
        if extra or not self.backward_holds():
            raise ZfxError(
                f"{change.label} changed between a forward and its backward, which reads it again ({change.source}), "
                "so the gradients would not be those of that forward. Change it after backward()."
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
    arguments.set_extras([place.now() for place in numbers.places] if numbers else [])
    new_tracer = functools.partial(_Tracer, entry, weights, varying, numbers)
    try:
        trace = contextvars.copy_context().run(_capture, functools.partial(new_tracer, arguments, data, shares=True))
    except Unshareable:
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
                raise blame(repeated[0], may_pass=False)
            if not earlier.equals(trace):
                raise blame(effects[0], may_pass=True)
            undo.pop_all()
            second.guards.roll_back()
    return trace


def _backward_check(
    reference: "weakref.ref[Trace]", new_tracer: Callable[..., "_Tracer"], given: Arguments, device: str
) -> Callable[[], bool]:
    like = {id(t): torch.empty_like(t, device="meta", requires_grad=t.requires_grad) for t in given.tensors}
    arguments = given.copy(lambda x: like[id(x)])
    arguments.set_extras(map_tensors(given.extras, lambda x: like[id(x)], copy_all=True))
    autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
    default_device = torch_private.default_device_again()

    def again(trace: Trace, after_forward: Callable[[], None] = lambda: None) -> Trace:
        tracer = new_tracer(arguments, None, after_forward)
        tracer.recorder.prelude.earlier = trace.readings
        try:
            return tracer.run()
        finally:
            tracer.guards.roll_back()

    def holds() -> bool:
        trace = reference()
        assert trace is not None
        with trace.guards.as_traced() as catch_up, torch.enable_grad(), torch.autocast(*autocast), default_device():
            try:
                return (again(trace) if trace.copies else trace).equals(again(trace, catch_up))
            except Untraceable:
                return False

    return lambda: contextvars.copy_context().run(holds)


class _Tracer(Tracer):
    """For a call from outside any trace."""

    def __init__(
        self,
        entry: Entry,
        weights: Weights,
        varying: Collection[Dimension],
        numbers: Numbers | None,
        arguments: Arguments,
        data: Sequence[torch.Tensor] | None,
        after_forward: Callable[[], None] = lambda: None,
        shares: bool = False,
    ) -> None:
        recorder = Recorder(weights.device, data or arguments.tensors, Fakes(bool(varying or numbers)), weights.is_dry)
        super().__init__(entry, weights, arguments, recorder)
        self.varying, self.numbers, self.after_forward = varying, numbers or Numbers(), after_forward
        recorder.prelude.makes_symbols = numbers is not None
        extras, shapes = arguments.set_extras(arguments.extras), [tensor.shape for tensor in arguments.tensors]
        passed = [replace(place, value=places.outline(place.now())) for place in self.numbers.places]
        self.signature = Signature(shapes, list(arguments.numbers), passed, extras)
        inside = (e for e in entry.interception.entries if shares and e.name.startswith(entry.name) and e is not entry)
        self.blocks = Blocks(self, series_of(inside))

    def _forward(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        copied = self.blocks.call(entry, args, kwargs)
        return copied[0] if copied else super()._forward(entry, args, kwargs)

    def run(self) -> Trace:
        try:
            with self.tracing():
                inputs, args, kwargs, extras = self._fake_call()
                call = args, kwargs, extras  # It stays alive, so that no other object gets its `id`.
                self.watch.reads.passed = set(containers_in(call, places.CONTAINERS)) - {id(())}
                with places.holding(self.signature.places, extras, self.guards, self.signature.read_in_backward):
                    outputs, flow = self.record(inputs, args, kwargs)
                self._refuse_shared_containers(outputs, extras)
                return self._finish(outputs, flow)
        except Untraceable as failure:
            # Autograd may have refused what it would accept of the blocks' own ops.
            if self.blocks.copies and self.recorder.phase is Phase.BACKWARD:
                raise Unshareable(failure.reason) from failure
            raise
        finally:
            self.blocks.release()

    def _refuse_shared_containers(self, outputs: Outputs, extras: list[Any]) -> None:
        signature, arguments, old = self.signature, self.arguments, self.watch.reads.old
        if extras or arguments.mutable:
            signature.known = {key for key, value in old.items() if kind_of(type(value)) in COPIED}
        if signature.shares_containers(arguments) or any(map(outputs.holds, containers_in(extras))):
            raise Untraceable("shares or returns a container that keeps being replaced")
        if signature.shares_objects(arguments):
            raise Untraceable("is passed an object that it also reaches in another way")

    def _finish(self, outputs: Outputs, flow: Flow) -> Trace:
        recorder = self.recorder
        self.watch.place_assumptions(self.guards.site)
        sizes = [recorder.symbols.made[name] for name in self.signature.dimensions]
        return Trace(
            self.entry.name,
            recorder.graph,
            outputs.build,
            outputs.constants,
            recorder.held,
            self.signature,
            recorder.prelude.readings,
            recorder.symbols.assumptions(),
            recorder.fakes.derived.blame(),
            recorder.symbols.examples,
            self.guards,
            list(dict.fromkeys(str(node.args[0]) for node in find(recorder.graph, ops.parameter))),
            flow,
            flow.likely_tangents,
            bool(sizes) and not any(torch_private.symbolic_code(size)[1] for size in sizes),
            self.blocks.copies,
        )

    def _fake_call(self) -> tuple[list[torch.Tensor], tuple, dict[str, Any], list[Any]]:
        """The fake of each of the call's tensors, and the arguments and extras made with them."""
        recorder, tensors = self.recorder, self.arguments.tensors
        fakes, varying = {}, places.with_their_dimensions(self.varying, self.numbers.places, self.arguments)
        for tensor, shape in zip(tensors, self.signature.open_shapes(varying, recorder.symbols), strict=True):
            fake = fakes[id(tensor)] = recorder.empty(shape, tensor.dtype, tensor.device, memory_order(tensor))
            recorder.placeholder(f"input_{len(fakes) - 1}", fake.requires_grad_(tensor.requires_grad))
        open_numbers = (*self.numbers.arguments, *range(self.arguments.own[1], len(self.arguments.numbers)))
        numbers = iter(self.signature.open_numbers(open_numbers, recorder.symbols))
        call = (self.arguments.args, self.arguments.kwargs, self.arguments.extras)
        args, kwargs, extras = map_tensors(
            call, lambda tensor: fakes[id(tensor)], copy_all=True, numbers=numbers, objects=bool(self.arguments.mutable)
        )
        return list(fakes.values()), args, kwargs, extras
