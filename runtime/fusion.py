"""Compiles segments with Inductor when they first run. One that fails runs unfused, and reports say so.

torch.compile takes longer to enter than a small kernel takes to run. So it only picks the kernel for a layout of the
inputs, and later calls with that layout go straight to the kernel.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from zfx import progress, torch_private
from zfx.ir.segment import Segment

logger = logging.getLogger("zfx")
MOST_LAYOUTS = 64


class _Call(NamedTuple):
    kernel: Callable[[list[Any]], Any]
    arguments: Sequence[Any]
    results: Sequence[Any]


class _Compiled:
    def __init__(self, segment: Segment) -> None:
        self._function = torch.compile(segment.eager, fullgraph=True, dynamic=segment.is_symbolic, backend=self._build)
        self._shortcuts: dict[tuple, Callable[[Sequence[Any]], Any]] = {}
        self._calls: list[_Call] | None = None
        """While torch.compile runs, the layers beneath it that have returned. The innermost is first."""

    def _build(self, module: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        with progress.working("building fused kernels, which later runs find on disk"):
            kernel = torch_private.inductor(module, examples)
        torch_private.wrap_generated_code(kernel, self._watched)
        watched = self._watched(lambda arguments: kernel(*arguments))
        return lambda *arguments: watched(list(arguments))

    def _watched(self, kernel: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        def watched(arguments: list[Any]) -> Any:
            call = _Call(kernel, tuple(arguments), kernel(arguments))
            if self._calls is not None:
                self._calls.append(call)
            return call.results

        return watched

    def __call__(self, inputs: Sequence[Any]) -> Any:
        layout = tuple([(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in inputs])
        if shortcut := self._shortcuts.get(layout):
            return shortcut(inputs)
        inputs = [x.detach() if getattr(x, "requires_grad", False) else x for x in inputs]
        calls = self._calls = []
        try:
            results = self._function(*inputs)
        finally:
            self._calls = None
        if shortcut := next(filter(None, (_shortcut(call, inputs, results) for call in calls)), None):
            if len(self._shortcuts) == MOST_LAYOUTS:
                self._shortcuts.clear()
            self._shortcuts[layout] = shortcut
        return results


def _shortcut(call: _Call, inputs: Sequence[Any], results: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """Repeats a call on other inputs, if all that torch.compile did around the kernel was to add sizes and reorder."""
    tensors = [(id(x), place) for place, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    places, made = dict(tensors), {id(result): place for place, result in enumerate(call.results)}
    is_known = all(id(argument) in places or type(argument) is int for argument in call.arguments)
    if len(places) < len(tensors) or not is_known or not all(id(result) in made for result in results):
        return None
    sources = [(places[id(x)], None) if id(x) in places else (None, x) for x in call.arguments]
    kernel, order = call.kernel, [made[id(result)] for result in results]

    def run(inputs: Sequence[Any]) -> Any:
        outputs = kernel([size if place is None else inputs[place] for place, size in sources])
        return [outputs[place] for place in order]

    return run


_COMPILED: dict[str, _Compiled] = {}
_REFUSALS: dict[str, str] = {}


def refusal(segment: Segment) -> str | None:
    """Why Inductor couldn't compile the segment, if it has tried and failed."""
    return _REFUSALS.get(segment.key)


def run_segment(segment: Segment, *inputs: Any) -> Any:
    if segment.key in _REFUSALS:
        return segment.eager(*inputs)
    if segment.key not in _COMPILED:
        _COMPILED[segment.key] = _Compiled(segment)
    try:
        return _COMPILED[segment.key](inputs)
    except torch_private.compile_errors() as error:
        reason = " ".join(f"{type(error).__name__}: {str(error).strip()}".splitlines()[:2]).strip()
        if not _REFUSALS:
            logger.warning("Inductor failed on a segment, which runs unfused; zfx.explain lists them all. %s", reason)
        _REFUSALS[segment.key] = reason
        return segment.eager(*inputs)
