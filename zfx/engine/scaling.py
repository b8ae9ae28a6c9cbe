"""fp16 loss scaling at the model's border: a gradient is scaled as it enters, and unscaled as it leaves."""

import collections
import math
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import guards
from zfx.capture.snapshot import Snapshot, slots_of
from zfx.capture.trees import map_tensors
from zfx.engine.lending import node_of
from zfx.errors import ZfxError
from zfx.runtime.loss_scale import LossScaler

DEEPEST = 6


def _not_in_fp16(what: str) -> ZfxError:
    return ZfxError(f"{what} doesn't go with the fp16 loss scale of a compiled model: use bf16 or fp32.")


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.factor, ctx.results = factor, None
        return tensor.detach().to(dtype)

    @staticmethod
    @torch_private.without_dynamo
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():
            raise _not_in_fp16("A double backward (create_graph=True)")
        if ctx.results is not None:
            ctx.results.refuse_observed_sources(ctx)
        factor = ctx.factor.reshape(()).to(gradient.device)  # An input or an output may be on the host.
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * factor, None, None


class _Results:
    """The tensors that left one call. Each is a copy, which misses what reaches its original from the others."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = {_key(*_source(tensor.grad_fn)): weakref.ref(tensor) for tensor in tensors}
        self._hooks: dict[tuple[int, int], dict[int, Any]] = {}
        for tensor in tensors:
            vars(tensor.grad_fn)["results"] = self

    @staticmethod
    def note_hooks(node: Any, hooks: dict[int, Any]) -> None:
        if node.results is not None:
            node.results._hooks[_key(*_source(node))] = hooks

    def refuse_observed_sources(self, node: Any) -> None:
        tensors = self._tensors.items()
        observed = {key for key, ref in tensors if self._hooks.get(key) or getattr(ref(), "retains_grad", False)}
        oldest = min((number for number, _ in observed), default=math.inf)
        pending, seen = [_source(node)[0]], set()
        while pending:
            if (made := pending.pop()) not in seen and torch_private.sequence_number(made) > oldest:
                seen.add(made)
                edges = [edge for edge in made.next_functions if edge[0] is not None]
                if any(_key(*edge) in observed for edge in edges):
                    raise _not_in_fp16("A hook or retain_grad() on an output from which another is made")
                pending += [child for child, _ in edges]


def _source(node: Any) -> tuple[Any, int]:
    return node.next_functions[0]


def _key(node: Any, slot: int) -> tuple[int, int]:
    return torch_private.sequence_number(node), slot


torch_private.on_hooks(_ScaleGradient, _Results.note_hooks)


class Interior:
    """Tells the autograd nodes within a model's calls, whose gradients carry the scale, from those around them."""

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Any, range] = weakref.WeakKeyDictionary()
        self._was_inside = True

    def add(self, last_node: Any, start: int) -> None:
        self._calls[last_node] = range(start, torch_private.sequence_number(last_node))

    def has_running_node(self, outermost_task: int) -> bool:
        """The nodes of a reentrant backward are where the node that began it is."""
        if (node := torch_private.running_node()) is None:
            return True
        is_inside = any(torch_private.sequence_number(node) in numbers for numbers in self._calls.values())
        if torch_private.graph_task_id() == outermost_task:
            self._was_inside = is_inside
        return is_inside or self._was_inside


class Border:
    def __init__(self, scaler: LossScaler, interior: Interior) -> None:
        self.scaler, self._interior = scaler, interior
        self._entered: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._left: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._snapshot: Snapshot | None = None
        self._start = torch_private.next_sequence_number()

    def _cross(self, crossed: dict[int, Any], tensor: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> Any:
        if not tensor.requires_grad or not torch.is_grad_enabled():
            return tensor
        if torch_private.is_transforming():
            raise _not_in_fp16("torch.func or forward-mode AD")
        if id(tensor) not in crossed:
            result = _ScaleGradient.apply(tensor, factor, dtype)
            crossed[id(tensor)], crossed[id(result)] = (tensor, result), (result, result)
        return crossed[id(tensor)][1]

    def enter(self, call: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Unscales before converting, so that an input's gradient doesn't underflow either."""

        def cross(tensor: torch.Tensor) -> torch.Tensor:
            return self._cross(self._entered, tensor, self.scaler.inverse, tensor.dtype)

        call = map_tensors(call, cross, copy_all=True)
        _replace_hidden(call, cross)
        return map_tensors(call, convert)

    def watch(self, module: torch.nn.Module) -> None:
        """Eager code may leave a tensor in the model's state, and the loss may be taken from there."""
        if self._snapshot is None and torch.is_grad_enabled():
            self._snapshot = Snapshot(module)

    def leave(self, result: Any, call: Any) -> Any:
        """Results leave in fp32, so that a loss computed outside can't underflow before it is scaled."""

        def cross(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            is_new = (node := node_of(tensor)) is not None and torch_private.sequence_number(node) >= self._start
            return self._cross(self._left, tensor, self.scaler.scale, dtype or tensor.dtype) if is_new else tensor

        result = map_tensors(result, lambda tensor: cross(tensor, torch.promote_types(tensor.dtype, torch.float32)))
        _replace_hidden((result, call), cross)
        for place in list(self._snapshot.changes() if self._snapshot else ()):
            guards.put([(place, _replace_hidden(place.now(), cross))])
        copies = [copy for tensor, copy in self._left.values() if copy is not tensor]
        for copy in copies:
            self._interior.add(copy.grad_fn, self._start)
        if len(copies) > 1:
            _Results(copies)
        return result


def _replace_hidden(holder: Any, replace: Callable[[torch.Tensor], torch.Tensor], depth: int = 0) -> Any:
    """Replaces tensors in place, in any object."""
    if isinstance(holder, torch.Tensor):
        return replace(holder)
    if type(holder) is types.FunctionType and depth <= DEEPEST:
        _replace_hidden(holder.__closure__ or (), replace, depth)
    if depth > DEEPEST or callable(holder) or isinstance(holder, str):
        return holder
    if type(holder) is tuple or (isinstance(holder, tuple) and hasattr(holder, "_make")):
        items = tuple(_replace_hidden(item, replace, depth + 1) for item in holder)
        return holder if all(map(operator.is_, items, holder)) else getattr(holder, "_make", tuple)(items)
    for member in slots_of(type(holder)):
        item = guards.slot(member, holder)
        if (new := _replace_hidden(item, replace, depth + 1)) is not item:
            member.__set__(holder, new)
    store = holder if isinstance(holder, dict | list | collections.deque) else getattr(holder, "__dict__", {})
    for key, item in list(dict.items(store) if isinstance(store, dict) else enumerate(store)):
        if (new := _replace_hidden(item, replace, depth + 1)) is not item:
            store[key] = new
    return holder
