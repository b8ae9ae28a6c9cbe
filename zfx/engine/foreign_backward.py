"""A custom Function's backward may hand its saved weights to a foreign kernel, so they are gathered before it runs."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from zfx import torch_private
from zfx.capture.trees import map_tensors
from zfx.engine.lazy_weights import LazyWeight, Place, Scope


def hold_weights_in_backward(result: Any, scope: Scope) -> None:
    """For the Functions that a module's own code has applied on the way to its result."""
    pending: list[Any] = []
    map_tensors(result, lambda tensor: pending.append(tensor.grad_fn))
    seen: set[Any] = {None}
    while pending:
        node = pending.pop()
        if node in seen or (number := torch_private.sequence_number(node)) < scope.start:
            continue
        seen.add(node)
        pending += [child for child, _ in node.next_functions]
        is_custom = isinstance(node, BackwardCFunction) or "CppNode" in node.name()
        if is_custom and not any(number in inner for inner in scope.inner) and (places := _weights_of(node, scope)):
            node.register_prehook(functools.partial(_hold, places))


def _weights_of(node: Any, scope: Scope) -> list[Place]:
    """Where what the node saved can't be seen, as under checkpointing, it may be any weight that the module read."""
    if not isinstance(node, BackwardCFunction):
        return list(scope.read.values())
    if torch_private.function_of(node).__module__.startswith("zfx.engine"):
        return []
    saved = torch_private.saved_by(node)
    if any(is_packed for _, is_packed in saved):
        return list(scope.read.values())
    kept: list[torch.Tensor] = []
    map_tensors(([tensor for tensor, _ in saved], vars(node)), kept.append)
    return [tensor.zfx_place for tensor in kept if isinstance(tensor, LazyWeight)]


@torch_private.without_dynamo
def _hold(places: list[Place], _: Any) -> None:
    for place in places:
        place.gatherer.hold(place)
