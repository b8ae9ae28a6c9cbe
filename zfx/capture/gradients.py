"""Ends a traced forward, and traces the backward that autograd would run for it."""

import contextlib
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Node

from zfx import torch_private
from zfx.capture.reach import Marks, Reach, edge_of
from zfx.capture.recorder import Recorder
from zfx.capture.trees import memory_order
from zfx.capture.untraceable import Untraceable
from zfx.ir import ops
from zfx.ir.effects import Aliases, writers, written_by
from zfx.ir.graph import Cursor, find, info, operands
from zfx.ir.skeleton import add_gradient
from zfx.ir.values import Phase

aten = torch.ops.aten


@dataclass(frozen=True)
class Flow:
    """How gradients enter a trace."""

    differentiable: list[int]
    """The outputs that can get a gradient."""
    likely_tangents: frozenset[int]
    """A model that gives a scalar most likely gives its loss."""
    outputs: int
    feeds: dict[int, frozenset[int]]
    """For each of several differentiable outputs, the next ones that are made from it. Those come later."""
    views: dict[int, int]
    """The outputs that are views of another, and of which."""
    written: list[int]
    """The held tensors that the graph changes in place."""
    shown: list[int]
    """The inputs whose memory an output shares."""
    unreached: frozenset[int] = frozenset()
    """The inputs that never get their gradient, as other layers' keys in a cache. Backward must stop before them."""
    returned: Sequence[int] = ()
    """The inputs that the result holds as they are."""

    def obstacle(self, inputs: list[torch.Tensor], held: list[torch.Tensor]) -> str | None:
        """Why the graph doesn't hold for this call. It takes tensors that it is given to share no memory."""
        if any(not inputs[position].is_contiguous() for position in self.shown):
            return "returns a view of an argument that isn't contiguous"
        if any(not inputs[i].is_contiguous() and memory_order(inputs[i]) is None for i in self.returned):
            return "returns an argument that isn't dense, or a contiguous copy of it"
        if self.written:
            users = Counter(map(torch_private.storage_id, (*inputs, *held)))
            if any(users[torch_private.storage_id(held[position])] > 1 for position in self.written):
                return "changes a buffer whose memory another buffer or an argument shares"
        return None


def trace_gradients(
    recorder: Recorder,
    inputs: list[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    outputs: list[Any],
    watched: Callable[[], AbstractContextManager[None]],
) -> Flow:
    """All tensors are fakes. The model's own Python runs under `watched()`."""
    _refuse_what_outlasts_the_call(inputs, weights, outputs)
    values = _end_forward(recorder, outputs)
    differentiable = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]
    tracked = {i: values[i] for i in differentiable}
    memory = {torch_private.storage_id(v): i for i, v in enumerate(values) if isinstance(v, torch.Tensor)}
    shown = [position for position, tensor in enumerate(inputs) if torch_private.storage_id(tensor) in memory]
    reach = Reach(tracked) if len(tracked) > 1 else None
    feeds = reach.feeds if reach else {}
    views = _views(tracked, feeds, inputs)
    with Marks(recorder, reach, weights.values()).hooks if reach else contextlib.nullcontext():
        if tracked:
            _backward(recorder, tracked, inputs, weights, watched)
    changed = [root.name for root in Aliases(recorder.graph).changed]
    return Flow(
        differentiable,
        frozenset([i for i in differentiable if values[i].dim() == 0][:1] or differentiable[:1]),
        len(values),
        feeds,
        views,
        sorted(int(name.removeprefix("held_")) for name in changed if name.startswith("held_")),
        shown,
        frozenset(position for position, x in enumerate(inputs) if x.requires_grad and x.grad is None),
    )


def _refuse_what_outlasts_the_call(
    inputs: list[torch.Tensor], weights: Mapping[str, torch.Tensor], outputs: list[Any]
) -> None:
    """Others see these tensors too, and the graph would do to their stand-ins what is meant for them."""
    own = set(map(id, weights.values()))
    results = [value for value in outputs if isinstance(value, torch.Tensor) and id(value) not in own]
    named = [*weights.items(), *(("an argument", x) for x in inputs), *(("an output", x) for x in results)]
    for name, tensor in named:
        if torch_private.gradient_hooks(tensor) or torch_private.post_accumulate_hooks(tensor) or tensor.retains_grad:
            raise Untraceable(f"registers a hook on {name}")
        if tensor.is_leaf and tensor.grad is not None:
            raise Untraceable("calls backward() itself")
    if any(result.is_leaf and result.requires_grad for result in results):
        raise Untraceable("returns a new leaf that requires a gradient")


def _views(
    outputs: dict[int, torch.Tensor], feeds: dict[int, frozenset[int]], inputs: list[torch.Tensor]
) -> dict[int, int]:
    """A change in place to one tensor changes the history of all that share its elements, so autograd must know."""
    groups: dict[int, list[int]] = defaultdict(list)
    for position, output in outputs.items():
        groups[torch_private.storage_id(output)].append(position)
    if any(torch_private.storage_id(tensor) in groups for tensor in inputs):
        raise Untraceable("returns a view of an argument")
    views = {}
    for group in (group for group in groups.values() if len(group) > 1):
        edges = {edge_of(outputs[position]): position for position in group}
        for position in group:
            if not feeds[position] and (base := _viewed(outputs[position], edges)) is not None:
                views[position] = base
        pairs = itertools.combinations((outputs[position] for position in group if position not in views), 2)
        if any(itertools.starmap(_overlap, pairs)):
            raise Untraceable("returns overlapping views of one tensor")
    return views


def _viewed(view: torch.Tensor, edges: Mapping[Any, int]) -> int | None:
    node: Any = view.grad_fn
    while torch_private.is_view(view) and len(getattr(node, "next_functions", ())) == 1:
        if isinstance(node, BackwardCFunction):
            break
        if node.next_functions[0] in edges:
            return edges[node.next_functions[0]]
        node = node.next_functions[0][0]
    return None


def _overlap(*views: torch.Tensor) -> bool:
    """Whether two views of the same memory have an element in common, at the sizes of this call."""
    example = torch_private.example_of
    first, second = (
        ([*map(example, view.shape)], [*map(example, view.stride())], example(view.storage_offset())) for view in views
    )
    ends = (offset + sum(map(operator.mul, shape, strides)) for shape, strides, offset in (first, second))
    covered = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    covered.as_strided(*first).fill_(True)
    return views[0].itemsize != views[1].itemsize or bool(covered.as_strided(*second).any())


def _end_forward(recorder: Recorder, values: list[Any]) -> list[Any]:
    nodes = list(map(recorder.node_of, values))
    aliases = Aliases(recorder.graph)
    for root in aliases.changed:
        if root.target is ops.parameter or root.name.startswith("input_"):
            raise Untraceable(f"changes {'an argument' if root.op == 'placeholder' else root.args[0]} in place")
    for position, node in enumerate(nodes):
        # A gathered weight doesn't outlive the call.
        if isinstance(node, Node) and aliases.root(node).target is ops.parameter:
            with recorder:
                values[position] = values[position].clone()
    recorder.add(ops.results, (list(map(recorder.node_of, values)), []), {}, None)
    return values


def behind_copy(gradient: Node) -> Node:
    """Without the defensive copy that autograd may make for a `.grad`."""
    is_copy = gradient.target is aten.copy_.default and operands(gradient)[0].target is aten.new_empty_strided.default
    return operands(gradient)[1] if is_copy else gradient


def _backward(
    recorder: Recorder,
    outputs: dict[int, torch.Tensor],
    inputs: list[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    watched: Callable[[], AbstractContextManager[None]],
) -> None:
    recorder.phase = Phase.BACKWARD
    tangents = [recorder.empty(output.shape, output.dtype, output.device) for output in outputs.values()]
    for position, tangent in zip(outputs, tangents, strict=True):
        recorder.bind(tangent, recorder.add(ops.tangent, (position,), {}, recorder.describe(tangent)))
    with torch_private.without_autocast(), recorder, watched():
        torch.autograd.backward(list(outputs.values()), tangents)

    gradients = {name: recorder.node_of(w.grad) for name, w in weights.items() if w.grad is not None}
    for position, tensor in enumerate(inputs):
        if tensor.grad is not None:
            recorder.add(ops.input_gradient, (recorder.node_of(tensor.grad), position), {}, None)
    aliases = Aliases(recorder.graph)
    order = {node: position for position, node in enumerate(recorder.graph.nodes)}
    last_write = {aliases.root(target): node for node in writers(recorder.graph) for target in written_by(node)}
    start = find(recorder.graph, ops.tangent)[0]
    for name, node in gradients.items():
        node = behind_copy(node)
        if node.target is aten.detach.default and operands(node)[0] in recorder.copied:
            node = operands(node)[0]  # Autograd saw it only once its whole block was done.
        complete = max((start, node, last_write.get(aliases.root(node), node)), key=order.__getitem__)
        add_gradient(Cursor(complete.next, info(complete).phase, name.rpartition(".")[0]), node, name)
