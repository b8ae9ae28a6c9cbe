"""A graph's backward can't be differentiated. So under `create_graph=True` the region's module is run again, eagerly,
on what its forward saw, and autograd takes the gradients from there."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from zfx import torch_private
from zfx.capture.interception import Entry
from zfx.capture.symbols import Sizes
from zfx.capture.trace import Trace
from zfx.capture.trees import Arguments, map_tensors
from zfx.engine.lending import LentParameter
from zfx.errors import ZfxError
from zfx.ir.dtypes import MATMUL_FUNCTIONS, lower_operands
from zfx.runtime.randomness import random_state, replay

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


def no_double_backward(where: str, cause: str, remedy: str) -> ZfxError:
    return ZfxError(f"The double backward (create_graph=True) {where} runs its forward again, but {cause}. {remedy}")


class LowerMatmuls(torch.overrides.TorchFunctionMode):
    """Eager code that stands in for a graph runs a matmul of mixed operands in 16 bits, as the graph does."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in MATMUL_FUNCTIONS:
            args = lower_operands(args, torch.Tensor.to)
        return func(*args, **(kwargs or {}))


class Rerun:
    """Made just before the graph's forward."""

    def __init__(
        self, engine: "Engine", entry: Entry, trace: Trace, arguments: Arguments, sizes: Sizes, draws: bool
    ) -> None:
        self.engine, self.entry, self.trace, self.inputs = engine, entry, trace, arguments.tensors
        self._sizes = sizes
        self._call = arguments.copy()
        written = set(trace.flow.written)
        self._buffers = [(trace.held[position], trace.held[position].clone()) for position in written]
        read = (*self.inputs, *(tensor for position, tensor in enumerate(trace.held) if position not in written))
        self._versions = [(tensor, torch_private.version(tensor)) for tensor in read if not tensor.is_inference()]
        self._random = random_state(engine.device) if draws else {}
        kind = engine.device.type
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._default_device = torch_private.default_device_again()
        self._outputs: dict[int, torch.Tensor] = {}
        self._sources: dict[int | str, torch.Tensor] = {}

    def run(self, weights: Mapping[str, LentParameter], where: str) -> None:
        if self._outputs:
            return
        with torch.autocast(*self._autocast), torch_private.with_torch_function(), self._default_device():
            arguments = self._call.copy()
            found = self.engine.trace_cache(self.entry).find(arguments, self.engine.weights)
            is_same = found == (self.trace, self._sizes) and all(map(operator.is_, arguments.tensors, self.inputs))
            if not is_same or any(torch_private.version(tensor) != version for tensor, version in self._versions):
                cause = "its inputs, buffers, mode or settings have changed since"
                raise no_double_backward(where, cause, "Call torch.autograd.grad before you change them.")
            # Gradients are taken at aliases, so that paths which lead around the region aren't counted here too.
            inputs = [tensor.view_as(tensor) for tensor in self.inputs]
            aliases = dict(zip(map(id, self.inputs), inputs, strict=True))
            lent = {name: weight.alias() for name, weight in weights.items()}
            call = self._call.copy(lambda tensor: aliases[id(tensor)])
            results = results_of(self._forward((call.args, call.kwargs), lent), call)
        self._sources = dict(enumerate(inputs)) | lent
        self._outputs = self._by_position(results, where)

    def _forward(self, call: Any, weights: dict[str, LentParameter]) -> Any:
        buffers = tuple(buffer for buffer, _ in self._buffers)
        latest = [buffer.clone() for buffer in buffers]
        with torch_private.keeping_versions(buffers), self.engine.backward.call_scope.rerunning(weights) as call_scope:  # type: ignore[union-attr]
            try:
                for buffer, earlier in self._buffers:
                    buffer.data.copy_(earlier)
                with LowerMatmuls():
                    return replay(self._random, call_scope.run, self.entry, *call)
            finally:
                for buffer, value in zip(buffers, latest, strict=True):
                    buffer.data.copy_(value)

    def _by_position(self, results: list[torch.Tensor], where: str) -> dict[int, torch.Tensor]:
        """Pairs the result's tensors with those of one that is built from markers."""
        markers = [torch.empty(0, device="meta") for _ in range(self.trace.flow.outputs)]
        positions = {id(marker): position for position, marker in enumerate(markers)}
        pairs = zip(built_results(self.trace, markers, self._call, self.inputs), results, strict=False)
        outputs = {positions[id(marker)]: tensor for marker, tensor in pairs if id(marker) in positions}
        if not outputs.keys() >= set(self.trace.differentiable):
            cause = "its result is of a class that zfx can't take apart"
            raise no_double_backward(where, cause, "Return a tuple, a dict or a dataclass.")
        return outputs

    def gradients(
        self, tangents: dict[int, torch.Tensor], settled: frozenset[int], probe: int | None = None
    ) -> dict[Any, torch.Tensor | None]:
        """By input position and weight name, or that of the output `probe` alone."""
        sources = self._sources if probe is None else {probe: self._outputs[probe]}
        sources = {key: source for key, source in sources.items() if source.requires_grad}
        if not sources or not tangents:
            return {}
        cuts = [self._outputs[i].register_hook(lambda _, i=i: tangents[i]) for i in settled & tangents.keys()]
        try:
            with torch_private.without_torch_function():
                found = torch.autograd.grad(
                    [self._outputs[position] for position in tangents],
                    list(sources.values()),
                    list(tangents.values()),
                    create_graph=True,
                    allow_unused=True,
                )
        finally:
            for cut in cuts:
                cut.remove()
        return dict(zip(sources, found, strict=True))


def tensors_of(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return found


def results_of(result: Any, call: Arguments) -> list[torch.Tensor]:
    """The tensors that a call has returned, and those that it has left in the objects that it was passed."""
    return tensors_of(result) + (Arguments(call.args, call.kwargs, objects=True).tensors if call.mutable else [])


def built_results(trace: Trace, values: list[Any], call: Arguments, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that the graph's outputs make. The caller's objects stay as they are."""
    scratch = call.copy()
    return results_of(trace.build_result(values, inputs + scratch.mutable), scratch)
