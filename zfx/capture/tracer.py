"""Runs one call of a module on fake tensors, forward and backward, while its ops are recorded and its reads watched."""

import contextlib
import contextvars
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.gradients import Flow, trace_gradients
from zfx.capture.guards import Guard
from zfx.capture.interception import Entry
from zfx.capture.leaks import holds_fakes
from zfx.capture.recorder import Recorder
from zfx.capture.trees import Arguments, Outputs, addresses_of, containers_in, is_object
from zfx.capture.untraceable import Untraceable, first_line, line_of
from zfx.capture.watch import Watch
from zfx.capture.write_back import Before, refuse_separate_graphs, writing_back
from zfx.ir.effects import remove_dead_code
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
    is_dry: bool = False
    """Whether the model is only planned, so that the meta device stands for `device`."""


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


def blame(change: Guard, may_pass: bool) -> Untraceable:
    return Untraceable(f"changes Python state ({change.label})", change.source, may_pass=may_pass)


class Tracer:
    def __init__(self, entry: Entry, weights: Weights, arguments: Arguments, recorder: Recorder) -> None:
        self.entry, self.arguments, self.weights, self.recorder = entry, arguments, weights, recorder
        self.after_forward: Callable[[], None] = lambda: None
        self.stand_ins: dict[str, torch.Tensor] = {}
        self.stack = [entry.name]
        self._copies: set[int] = set()
        self.watch = Watch(entry.interception, weights.names, recorder)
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
            return self._forward(entry, args, kwargs)
        except BaseException as error:
            if getattr(error, "module", None) is None:
                vars(error)["module"] = entry.name
            raise
        finally:
            self.stack.pop()
            self.recorder.now_in(self.stack[-1])

    def _forward(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self.watch.run_forward(entry, args, kwargs)

    # Tracing.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Whatever fails in the block ends as Untraceable."""
        try:
            with self._isolated():
                yield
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
            handled = sys.exception()
            try:
                yield
            finally:
                # In torch 2.11 a checkpoint that an error has left keeps its hooks on until its frame is dropped.
                raised = None if sys.exception() is handled else sys.exception()
                for error in filter(None, (raised, self.recorder.failure, self.watch.failure)):
                    traceback.clear_frames(error.__traceback__)
                torch.clear_autocast_cache()

    def record(self, inputs: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> tuple[Outputs, Flow]:
        """`inputs` are the fakes among the arguments."""
        recorder = self.recorder
        passed = Arguments(args, kwargs, bool(self.arguments.mutable))
        before = Before(passed.mutable)
        self.watch.reads.passed.update(map(id, passed.mutable))
        self.watch.reads.objects = {id(part) for part in passed.mutable if is_object(part)}
        self.watch.reads.changeable = set(addresses_of(*passed.mutable))
        self._copies = {*containers_in((*args, *kwargs.values())), *self.watch.reads.changeable}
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
        if not passed.mutable and not passed.is_unchanged():
            raise Untraceable("changes a list or dict that it is passed")
        if modes != torch_modes(self.weights.device.type):
            raise Untraceable("leaves one of torch's switches changed")
        self._refuse_leaks()
        if passed.mutable:
            outputs = Outputs((result, before.changes()), inputs + passed.mutable, self.watch.reads.old)
            outputs.build = writing_back(outputs.build)
            refuse_separate_graphs(outputs.values, set(map(id, self.stand_ins.values())))
        else:
            outputs = Outputs(result, inputs, self.watch.reads.old)
        after = Before(passed.mutable)
        flow = trace_gradients(recorder, inputs, self.stand_ins, outputs.values, self._in_backward)
        if after.changes() or not (passed.mutable or passed.is_unchanged()):
            raise Untraceable("changes in backward what it is passed")
        flow = replace(flow, returned=sorted(outputs.returned.intersection(range(len(inputs)))))
        recorder.check_storages()
        recorder.check_held(self.watch.reads.old)
        add_updates(recorder.graph, recorder.end)
        remove_dead_code(recorder.graph)
        return outputs, flow

    @contextlib.contextmanager
    def _in_backward(self) -> Iterator[None]:
        self.after_forward()
        self.watch.place_assumptions(self.guards.site)
        self.guards.site = None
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
            if is_local_to_tracing or holds_fakes(change.now(), self.watch.reads.old, self._copies):
                raise blame(change, may_pass=True)
