"""Which outputs each node of a traced forward's autograd graph is reached from, and marks in backward that say so.

Backward is traced once, for all outputs. Autograd would run only the nodes that it reaches from those with a gradient.
"""

import contextlib
import functools
import graphlib
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx import Node

from zfx import torch_private
from zfx.capture.bytecode import untraced
from zfx.capture.recorder import Recorder
from zfx.capture.untraceable import Untraceable
from zfx.ir import ops
from zfx.ir.effects import Aliases, written_by
from zfx.ir.graph import sources_of

Edge = tuple[Any, int]
"""An autograd node, and which of its gradients is meant."""


def edge_of(tensor: torch.Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class Linked(torch.autograd.Function):
    """A Function of zfx's own, whose backward may be pruned wherever it follows from the incoming gradient."""


class Reach:
    def __init__(self, outputs: Mapping[int, torch.Tensor]) -> None:
        self.outputs = outputs
        self.sources: dict[Any, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        """For each node and each gradient that it takes, the outputs that lead there."""
        self.feeds: dict[int, frozenset[int]] = {}
        """For each output, after those that it is made from, the outputs that are made from it with none between."""
        positions = {edge_of(tensor): position for position, tensor in outputs.items()}
        nearest: dict[Edge, set[int]] = defaultdict(set)
        for (node, slot), position in positions.items():
            self.sources[node][slot].add(position)
        for node in _in_backward_order(node for node, _ in positions):
            near: set[int] = set()
            for slot in self.sources[node]:
                if (node, slot) in positions:
                    self.feeds[positions[node, slot]] = frozenset(nearest[node, slot])
                near |= {positions[node, slot]} if (node, slot) in positions else nearest[node, slot]
            reached_from = self.of(node)
            for child, slot in node.next_functions:
                if child is not None:
                    self.sources[child][slot] |= reached_from
                    nearest[child, slot] |= near
        self.feeds = dict(reversed(self.feeds.items()))

    def of(self, node: Any) -> set[int]:
        return set().union(*self.sources[node].values())


def _in_backward_order(roots: Iterable[Any]) -> list[Any]:
    children: dict[Any, list[Any]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            pending += children[node]
    return list(graphlib.TopologicalSorter(children).static_order())[::-1]


class Marks:
    """Hooks that mark what `prune` can't tell from the flow of data alone."""

    def __init__(self, recorder: Recorder, reach: Reach, weights: Iterable[torch.Tensor]) -> None:
        self.recorder, self.everything = recorder, set(reach.outputs)
        self._aliases = Aliases(recorder.graph)
        self._seen: Node = recorder.end.prev
        self._last = self._seen
        """The end of what the last autograd node recorded."""
        self._from_tangents: set[Node] = set()
        self._in_function: set[int] | None = None
        self.hooks = contextlib.ExitStack()
        """Removes them. The collector can't see through autograd's graph, so they would keep the trace for good."""
        keep = self.hooks.enter_context
        # Fused losses skip the work for a metric's absent gradient, and zeros mean the same to them, as autograd asks.
        gives_loss = any(output.dim() == 0 for output in reach.outputs.values())
        for position, consumers in reach.feeds.items():
            if consumers:
                keep(
                    reach.outputs[position].register_hook(functools.partial(self._mark, ops.output_gradient, position))
                )
        for node, slots in reach.sources.items():
            sources, is_custom = reach.of(node), isinstance(node, BackwardCFunction)
            if is_custom:
                if not gives_loss and _tests_for_absent_gradients(node) and any(s != sources for s in slots.values()):
                    raise Untraceable(f"returns parts of what {node.name()} tells apart by whether they get a gradient")
                keep(node.register_prehook(functools.partial(self._before_function, sources)))
                is_custom = not issubclass(torch_private.function_of(node), Linked)
            keep(node.register_hook(functools.partial(self._after_node, sources, is_custom)))
        for weight in (weight for weight in weights if weight.requires_grad):
            keep(weight.register_hook(self._on_weight))

    def _mark(self, op: Any, outputs: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return None
        # Other edges may carry the same tensor.
        marked = torch.ops.aten.alias.default(gradient)
        node = self.recorder.node_of(marked)
        node.target, node.args = op, (node.args[0], outputs)
        return marked

    def _before_function(self, sources: set[int], gradients: tuple) -> tuple:
        """Once reached, it runs even on zeros, and need not give zeros for them."""
        self._in_function = sources
        return tuple(self._mark(ops.reached, sorted(sources), gradient) for gradient in gradients)

    def _on_weight(self, gradient: torch.Tensor | None) -> Any:
        """A reentrant checkpoint gives weights their gradients from within its own backward."""
        sources = self._in_function
        return None if sources in (None, self.everything) else self._mark(ops.reached, sorted(sources or ()), gradient)

    def _after_node(self, sources: set[int], is_custom: bool, gradients: tuple, _: tuple) -> tuple | None:
        self._in_function = None
        since, self._last = self._last, self.recorder.end.prev
        if sources == self.everything:
            return None
        if untraced(self._catch_up, since):
            raise Untraceable("changes a buffer in a part of backward that only some of its outputs lead to")
        return tuple(
            gradient
            if not is_custom and self.recorder.node_of(gradient) in self._from_tangents
            else self._mark(ops.reached, sorted(sources), gradient)
            for gradient in gradients
        )

    def _catch_up(self, since: Node) -> bool:
        """Takes in the nodes that it hasn't seen. Gives whether one of those after `since` changes a buffer."""
        writes_buffer = False
        while (node := self._seen.next) is not self.recorder.end:
            if node.target is ops.tangent or not self._from_tangents.isdisjoint(sources_of(node)):
                self._from_tangents.add(node)
            for target in written_by(node) if node > since else ():
                writes_buffer |= self._aliases.root(target).op == "placeholder"
            self._seen = node
        return writes_buffer


def _tests_for_absent_gradients(node: Any) -> bool:
    """torch doesn't tell whether a node materializes its gradients, so this asks the code that made it."""
    function = torch_private.function_of(node)
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in (function.forward, function.setup_context))
    return any("set_materialize_grads" in code.co_names for code in codes if code is not None)
