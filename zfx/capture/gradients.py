"""Ends a traced forward, and traces the backward that autograd would run for it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.capture.recorder import Recorder, describe
from zfx.capture.untraceable import Untraceable
from zfx.ir import ops
from zfx.ir.effects import Aliases, written_by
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


def trace_gradients(
    recorder: Recorder,
    inputs: list[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    outputs: list[Any],
    watched: Callable[[], AbstractContextManager[None]],
) -> Flow:
    """All tensors are fakes. The model's own Python runs under `watched()`."""
    values = _end_forward(recorder, outputs)
    differentiable = [i for i, value in enumerate(values) if getattr(value, "requires_grad", False)]
    if differentiable:
        _backward(recorder, {i: values[i] for i in differentiable}, inputs, weights, watched)
    return Flow(
        differentiable, frozenset([i for i in differentiable if values[i].dim() == 0][:1] or differentiable[:1])
    )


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
        recorder.bind(tangent, recorder.add(ops.tangent, (position,), {}, describe(tangent)))
    with torch_private.without_autocast(), recorder, watched():
        torch.autograd.backward(list(outputs.values()), tangents)

    gradients = {name: recorder.node_of(w.grad) for name, w in weights.items() if w.grad is not None}
    for position, tensor in enumerate(inputs):
        if tensor.grad is not None:
            recorder.add(ops.input_gradient, (recorder.node_of(tensor.grad), position), {}, None)
    aliases = Aliases(recorder.graph)
    order = {node: position for position, node in enumerate(recorder.graph.nodes)}
    last_write = {aliases.root(target): node for node in order for target in written_by(node)}
    start = find(recorder.graph, ops.tangent)[0]
    for name, node in gradients.items():
        if node.target is aten.copy_.default and operands(node)[0].target is aten.new_empty_strided.default:
            node = operands(node)[1]  # autograd's defensive copy
        complete = max((start, node, last_write.get(aliases.root(node), node)), key=order.__getitem__)
        add_gradient(Cursor(complete.next, info(complete).phase, name.rpartition(".")[0]), node, name)
