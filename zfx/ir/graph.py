"""Reading and editing step graphs."""

import bisect
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.edits import LoggedGraph, LoggedNode, note_edit
from zfx.ir.mesh import COORDINATES, SHARD, Axes
from zfx.ir.values import Info, Phase, Result, Value

SIZE_NAMESPACE = {"math": math, "numpy": numpy, "torch": torch}
SURPLUS = "surplus"
"""In a type, how many more rows a rank's experts get than it sends. Only the tensors tell, so no node may use it."""
KEPT = "kept"
"""How many tokens a mask keeps. It is the one symbol that forward computes, in a node of this name."""
TYPICAL = dict.fromkeys((*COORDINATES.values(), SURPLUS), 0) | {KEPT: sys.maxsize}
"""Shapes in types are those of the first rank, which has the longest parts, with evenly used experts and all tokens."""
PHASES = list(Phase)
sources_of = torch_private.input_nodes
"""A node's `all_input_nodes`, for loops over a whole graph. It is no copy, so don't edit the node while you read it."""
operands: Callable[[Node], tuple[Any, ...]] = torch_private.node_args
"""`node.args`, for code that knows the op's signature."""


def info(node: Node) -> Info:
    return node.meta["zfx"]


def annotate(node: Node, **changes: Any) -> None:
    node.meta["zfx"] = replace(info(node), **changes)
    note_edit(node)


def phase_of(node: Node) -> Phase:
    return node.meta["zfx"].phase


def value_of(node: Any) -> Value:
    result = node.meta["zfx"].result
    if not isinstance(result, Value):
        raise TypeError(f"{node.name} gives no single tensor")
    return result


def retype(node: Node, **changes: Any) -> None:
    annotate(node, result=value_of(node).but(**changes))


def tensors_in(result: Result) -> list[Value]:
    if isinstance(result, tuple):
        return [value for item in result for value in tensors_in(item)]
    return [] if result is None else [result]


def find(graph: Graph, *targets: Callable[..., Any], phase: Phase | None = None) -> list[Node]:
    """In the graph's order. It costs only as much as there is to find."""
    calls = (graph.find_nodes(op="call_function", target=target, sort=False) for target in set(targets))
    return in_order(node for nodes in calls for node in nodes if phase is None or phase_of(node) == phase)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=torch_private.node_position)


def symbols_of(graph: Graph) -> dict[str, Node]:
    """The nodes that give the numbers of which varying sizes are made."""
    counts = (node for node in find(graph, torch.ops.aten.sym_size.int) if node.name == KEPT)
    return {node.name: node for node in (*graph.find_nodes(op="placeholder"), *counts) if info(node).result is None}


def nodes_in(graph: Graph, phase: Phase) -> list[Node]:
    """Of a graph whose phases are in order, as the verifier demands."""
    return _by_phase(graph)[PHASES.index(phase)]


def _by_phase(graph: Graph) -> list[list[Node]]:
    nodes = list(graph.nodes)
    ends = (bisect.bisect(nodes, place, key=lambda node: PHASES.index(phase_of(node))) for place in range(len(PHASES)))
    return [nodes[start:stop] for start, stop in itertools.pairwise((0, *ends))]


def read_by_backward(graph: Graph) -> list[Node]:
    """The nodes of forward that backward reads, in the order in which it first does."""
    forward, backward = _by_phase(graph)[:2]
    sources = itertools.chain.from_iterable(map(sources_of, backward))
    return list(dict.fromkeys(filter(set(forward).__contains__, sources)))


def find_on_buckets(graph: Graph, *targets: Callable[..., Any], phase: Phase | None = None) -> list[Node]:
    return [node for node in find(graph, *targets, phase=phase) if bucket_of(node) is not None]


def bucket_of(node: Node) -> int | None:
    """None unless it gives a flat buffer."""
    return getattr(node.meta["zfx"].result, "bucket", None)


def is_tensor_collective(node: Node) -> bool:
    return node.target in ops.COLLECTIVES and bucket_of(node) is None


def is_inner_exchange(node: Node) -> bool:
    """Whether it is a collective among ranks that share the work of a step."""
    return is_tensor_collective(node) and info(node).axes[0] in COORDINATES


def is_tensor_flight(node: Node) -> bool:
    """A collective or a transfer that takes an ordinary tensor, and gives a new one."""
    return node.target in ops.ASYNCHRONOUS and bucket_of(node) is None


def op_name(node: Node) -> str:
    return getattr(node.target, "__name__", node.op) if node.op == "call_function" else node.op


def add_node(
    graph: Graph,
    target: Callable[..., Any],
    args: tuple,
    kwargs: dict[str, Any],
    about: Info,
    before: Node | None = None,
) -> Node:
    """By default at the graph's insertion point."""
    name = torch_private.reserve_name(graph, target.__name__.partition(".")[0])
    is_logged = isinstance(graph, LoggedGraph)
    node = (LoggedNode if is_logged else Node)(graph, name, "call_function", target, args, kwargs)
    node.meta["zfx"] = about
    torch_private.enter_node(node, before)
    if is_logged:
        note_edit(node)
    return node


def mapped_operands(node: Node, inputs: Callable[[Node], Any]) -> tuple[tuple, dict[str, Any]]:
    """Its `args` and `kwargs`, with another value in the place of each node."""
    args, kwargs = torch_private.node_args(node), torch_private.node_kwargs(node)
    return torch_private.map_nodes(args, inputs), kwargs and torch_private.map_nodes(kwargs, inputs)


class Cursor:
    """Adds nodes, in order, at one place in a graph. They take the phase and module of the node beside them."""

    def __init__(self, successor: Node, phase: Phase, module: str = "") -> None:
        self.successor, self.phase, self.module = successor, phase, module

    @classmethod
    def before(cls, node: Node, module: str | None = None) -> "Cursor":
        return cls(node, phase_of(node), info(node).module if module is None else module)

    @classmethod
    def after(cls, node: Node, module: str | None = None) -> "Cursor":
        return cls(node.next, phase_of(node), info(node).module if module is None else module)

    def add(self, target: Callable[..., Any], *args: Any, result: Result = None, **kwargs: Any) -> Node:
        about = Info(self.phase, result, self.module)
        return add_node(self.successor.graph, target, args, kwargs, about, self.successor)

    def copy(self, node: Node, inputs: Callable[[Node], Any] = lambda source: source) -> Node:
        target: Any = node.target
        about = replace(info(node), phase=self.phase)
        return add_node(self.successor.graph, target, *mapped_operands(node, inputs), about, self.successor)

    def state(self, kind: str, value: Value) -> Node:
        return self.add(ops.state, kind, value.bucket, result=value)

    def allocate(self, value: Value) -> Node:
        return self.add(ops.allocate, value.bucket, result=value)

    def piece(self, buffer: Node, start: int, stop: int) -> Node:
        if value_of(buffer).span == (start, stop):
            return buffer
        return self.add(ops.piece, buffer, start, stop, result=value_of(buffer).sliced(start, stop))

    def start(self, op: Callable[..., Any], source: Node, target: Node, *more: Any, axes: Axes = (SHARD,)) -> Node:
        """Issues a collective or a transfer between buffers."""
        return self.collective(op, source, target, *more, result=value_of(target), axes=axes)

    def collective(self, op: Callable[..., Any], *args: Any, result: Value, axes: Axes = (SHARD,)) -> Node:
        """`result` is what its wait will give."""
        node = self.add(op, *args, result=result.but(in_flight=True))
        annotate(node, axes=axes)
        return node

    def wait(self, in_flight: Node) -> Node:
        return self.add(ops.wait, in_flight, result=value_of(in_flight).but(in_flight=False))


def substitute(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase(nodes: Iterable[Node]) -> None:
    """Erases nodes that were given in graph order."""
    for node in reversed(list(nodes)):
        node.graph.erase_node(node)


def copy_graph(graph: Graph) -> Graph:
    copy = LoggedGraph()
    copies: dict[Node, Node] = {}
    torch_private.reserve_names_of(copy, graph)
    for node in graph.nodes:
        args, kwargs = mapped_operands(node, copies.__getitem__)
        twin = copies[node] = LoggedNode(copy, node.name, node.op, node.target, args, kwargs)
        twin.meta["zfx"] = node.meta["zfx"]
        torch_private.enter_node(twin, None)
    return copy


def with_sizes(graph: Graph, symbols: Mapping[str, int]) -> Graph:
    """A copy whose types have the shapes of one call."""

    names = SIZE_NAMESPACE | TYPICAL | dict(symbols)

    def resize(result: Result) -> Result:
        if isinstance(result, tuple):
            return tuple(map(resize, result))
        if result is None or result.symbolic_shape is None or not symbols:
            return result
        return result.but(shape=tuple(eval(size, names) for size in result.symbolic_shape))

    graph = copy_graph(graph)
    for node in graph.nodes:
        annotate(node, result=resize(info(node).result))
    return graph


def add_item(cursor: Cursor, node: Node, index: int) -> Node:
    items = info(node).result
    assert isinstance(items, tuple)
    return cursor.add(operator.getitem, node, index, result=items[index])
