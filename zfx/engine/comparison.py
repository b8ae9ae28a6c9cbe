"""Compares a compiled region's values with those of an eager run, and finds the module where they part."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.graph import info, phase_of
from zfx.ir.values import Phase

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""The share of a tensor's norm that rounding can explain."""
LENIENCE = 4
"""The factor on that where rounding can tip a choice, such as a ReLU's in a fused kernel."""
_SKETCH_WIDTH = 61
_CHOOSING = (torch.ops.aten.topk, torch.ops.aten.sort, torch.ops.aten.argmax, torch.ops.aten.max)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.to(torch.promote_types(values.dtype, torch.float32))


def typical_size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements."""
    return float(_widened(tensor).nan_to_num(0, 0, 0).norm()) / math.sqrt(max(tensor.numel(), 1))


def deviation(value: torch.Tensor | None, expected: torch.Tensor | None, floor: float = 0.0) -> float:
    """Relative to the expected size, or to `floor` where terms may have cancelled. None stands for zeros."""
    if value is None or expected is None:
        given = expected if value is None else value
        size = 0.0 if given is None else typical_size(given)
        return size and size / max(size, floor)
    if value.shape != expected.shape:
        return math.inf
    wide, wanted = _widened(value), _widened(expected).to(value.device)
    finite = wanted.isfinite()
    if not wide.isfinite().equal(finite):
        # The loss scale makes fp16 overflow on purpose, and fused kernels overflow later.
        return 0.0 if value.dtype is torch.float16 else math.inf
    error = typical_size(wide - wanted)
    return error and error / max(typical_size(wanted), floor, torch.finfo(value.dtype).tiny)


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A few sums of all elements. Two tensors' sketches are about as far apart as they are."""
    flat = _widened(tensor).nan_to_num(0, 0, 0).flatten()
    return torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH).sum(0).float().cpu()


def chooses(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _CHOOSING


class Choices(torch_private.TorchDispatchMode):
    """The indices that a run picked, as a router does. Rounding may tip one, and the gradients then are unrelated."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()

    def note(self, op: Any, result: Any) -> None:
        if chooses(op) and not (indices := result[1] if isinstance(result, tuple) else result).is_floating_point():
            self.made.add(hash(indices.cpu().numpy().tobytes()))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note(func, result)
        return result


class Landmark:
    """A value at a module's border in the eager run, which the compiled run should come by too."""

    def __init__(self, module: str, tensor: torch.Tensor, takers: Iterable[str] = ()) -> None:
        self.module, self.takers = module, set(takers)
        self.numel, self.size, self.sketch = tensor.numel(), typical_size(tensor), sketch(tensor)


class Trail:
    """All values that one phase of the compiled run computed. Passes rewrite graphs, so no node stands for a module."""

    def __init__(self, phase: Phase, tolerance: float) -> None:
        self.phase, self.tolerance = phase, tolerance
        self._values: dict[int, list[tuple[torch.Tensor, set[str]]]] = defaultdict(list)
        self._modules: set[str] = set()

    def add(self, value: object, node: Node | None = None) -> None:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            users = (
                [user for user in node.users if user.op != "output" and phase_of(user) is self.phase] if node else []
            )
            readers = {info(user).module for user in users if user.target is not ops.results}
            self._values[value.numel()].append((sketch(value), readers))
            self._modules |= readers

    def culprit(self, landmarks: Sequence[Landmark], otherwise: str) -> str:
        """The module of the first landmark that was missed, unless it was handed a wrong value."""
        # With no value of its size, a landmark was optimised away.
        missed = (i for i, mark in enumerate(landmarks) if self._values[mark.numel] and not self._matches(mark))
        position = next(missed, len(landmarks))
        suspect = landmarks[position].module if landmarks[position:] else otherwise
        # In a graph, the nodes of a module without parameters bear its caller's name.
        own = {module for module in self._modules if f"{module}.".startswith(f"{suspect}.")}
        for mark in (mark for mark in landmarks[:position] if suspect in mark.takers):
            readers = set().union(*self._matches(mark))
            if readers and (own.isdisjoint(readers) if own else readers == {mark.module}):
                return mark.module
        return suspect

    def _matches(self, mark: Landmark) -> list[set[str]]:
        """For each value that is close to the landmark, the modules that read it."""
        reach = self.tolerance * mark.size * math.sqrt(mark.numel)
        return [readers for summary, readers in self._values[mark.numel] if torch.dist(summary, mark.sketch) <= reach]
