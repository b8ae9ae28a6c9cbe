"""An eager run of a compiled region that leaves no mark: its buffers, random numbers and gradients are its own."""

import contextlib
import posixpath
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.weak import WeakIdKeyDictionary

from zfx import torch_private
from zfx.capture.interception import Entry, Untouched
from zfx.capture.trace import Trace
from zfx.capture.trees import Arguments
from zfx.engine.comparison import Choices, Landmark, chooses
from zfx.engine.lazy_weights import LazyWeight
from zfx.engine.lending import add, lend_bucket, node_of
from zfx.engine.rerun import results_of, tensors_of

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


class Rehearsal(Untouched):
    """Also the interception's handler while it runs."""

    def __init__(self, engine: "Engine", entry: Entry, arguments: Arguments, trace: Trace) -> None:
        self.engine, self.entry = engine, entry
        self.outputs_seen: list[Landmark] = []
        self.gradients_seen: list[Landmark | str] = []
        """In backward's order. A name stands for that weight's gradient."""
        self.gradients: dict[str | int, Any] = {}
        """By a weight's name or an input's position."""
        self.dtypes = {tensor.dtype for tensor in arguments.tensors}
        self.choices = Choices()
        self._state = [tensor for tensor in (*trace.held, *entry.module.buffers()) if tensor.layout is torch.strided]
        self._weights: dict[str, torch.Tensor] = {}
        self._names = {id(module): name for name, module in entry.module.named_modules(prefix=entry.name)}
        self._made = WeakIdKeyDictionary()
        self._readers: dict[Any, list[str]] = {}
        self._inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments.tensors]
        call = arguments.copy(lambda tensor: self._inputs[arguments.positions[id(tensor)]])
        # Saving through hooks hides these tensors from a checkpoint around the region, and lets buffers move on.
        with (
            self._unnoticed(),
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
            register_module_forward_hook(self._watch, with_kwargs=True),
            self.choices if any(chooses(node.target) for node in trace.graph.nodes) else contextlib.nullcontext(),
        ):
            outputs = results_of(entry.__wrapped__(*call.args, **call.kwargs), call)
            self.outputs = [output.clone() if isinstance(output, LazyWeight) else output for output in outputs]
        self._readers = {}

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        name = self.engine.weights.names.get(id(parameter))
        if name is None:
            return parameter
        if name not in self._weights:
            bucket = self.engine.layout.places[name][0]
            for slot, weight in zip(bucket.slots, lend_bucket(self.engine, bucket.index), strict=True):
                if weight.requires_grad:
                    with torch.enable_grad():
                        weight = weight.alias()
                    node_of(weight).register_prehook(_weakly(self._take, slot.name))
                self._weights[slot.name] = weight
            self.dtypes.add(bucket.dtype)
        return self._weights[name]

    def backward(self, tangents: list[tuple[torch.Tensor, torch.Tensor, bool]]) -> None:
        """Takes each output with its gradient, and whether that includes what reaches it from other outputs."""
        self.gradients_seen, self.gradients = [], {}
        tangents = [(output, tangent.clone(), total) for output, tangent, total in tangents if output.requires_grad]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._unnoticed())
            for output, tangent, is_total in tangents:
                if is_total:
                    stack.enter_context(output.register_hook(lambda _, tangent=tangent: tangent))
            if tangents:
                outputs, gradients, _ = zip(*tangents, strict=True)
                torch.autograd.backward(outputs, gradients, retain_graph=torch_private.keeps_graph())
        for position, tensor in enumerate(self._inputs):
            if tensor.grad is not None:
                self.gradients[position], tensor.grad = tensor.grad, None

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        device = self.engine.device
        before = [tensor.clone() for tensor in self._state]
        try:
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                self.engine.interception.handled_by(self),
            ):
                yield
        finally:
            for tensor, values in zip(self._state, before, strict=True):
                if not torch.equal(tensor, values):
                    tensor.data.copy_(values)

    def _take(self, name: str, arrived: tuple[torch.Tensor | None]) -> tuple[None]:
        """A whole gradient waits on the host, and nothing goes on to be reduced."""
        if arrived[0] is not None:
            self.gradients[name] = add(self.gradients.get(name), arrived[0].to_dense().cpu())
            self.gradients_seen.append(name)
        return (None,)

    def _watch(self, module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        name = self._names.get(id(module))
        if name is None:
            return
        outputs = [tensor for tensor in tensors_of(result) if _is_activation(tensor)]
        self.dtypes.update(tensor.dtype for tensor in outputs)
        for tensor in tensors_of((args, kwargs)):
            if _is_activation(tensor) and not any(tensor is output for output in outputs):
                self._watch_input(name, tensor)
        for tensor in outputs:
            if self._landmark_of(tensor) is None:
                self.outputs_seen.append(Landmark(name, tensor))
                self._made[tensor] = torch_private.version(tensor), self.outputs_seen[-1]

    def _landmark_of(self, tensor: torch.Tensor) -> Landmark | None:
        version, landmark = self._made.get(tensor, (None, None))
        return landmark if landmark and version == torch_private.version(tensor) else None

    def _watch_input(self, reader: str, tensor: torch.Tensor) -> None:
        if landmark := self._landmark_of(tensor):
            landmark.takers.add(reader)
        if tensor.requires_grad:
            edge = torch.autograd.graph.get_gradient_edge(tensor)[:2]
            if edge not in self._readers:
                self._readers[edge] = []
                makers = [landmark.module] if landmark else []
                tensor.register_hook(_weakly(self._note_gradient, self._readers[edge], makers))
            self._readers[edge].append(reader)

    def _note_gradient(self, readers: list[str], makers: list[str], gradient: torch.Tensor | None) -> None:
        """An input's gradient is the work of the module around all that read it."""
        if gradient is not None:
            around = posixpath.commonpath([name.replace(".", "/") for name in readers]).replace("/", ".")
            self.gradients_seen.append(Landmark(around, gradient, makers))


def _is_activation(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.is_floating_point() and not (tensor.is_nested or tensor.is_inference())
    )


def _weakly(method: Callable[..., Any], *bound: Any) -> Callable[[Any], Any]:
    """A hook that doesn't keep its owner alive, since the collector can't see a cycle through autograd."""
    reference = weakref.WeakMethod(method)
    return lambda gradient: alive(*bound, gradient) if (alive := reference()) else None
