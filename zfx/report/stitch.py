"""Makes one trace out of a call that ran as compiled regions and eager code, so that the passes can price it."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from zfx.capture.untraceable import Opaque
from zfx.ir import ops
from zfx.ir.graph import Cursor, find, info, operands, phase_of, value_of, with_sizes
from zfx.ir.setting import Setting
from zfx.ir.skeleton import add_opaque_backward, add_opaque_forward, add_updates, empty_graph
from zfx.ir.values import Info, Phase, Value
from zfx.passes.compute.prune import prune

EAGER = "runs eagerly"


@dataclass(frozen=True)
class Region:
    module: str
    trace: Graph
    tangents: frozenset[int] | None
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Read:
    """Eager code reads a weight."""

    module: str
    name: str


@dataclass(frozen=True)
class Saved:
    """Eager code keeps a tensor for backward."""

    module: str
    value: Value


Part = Region | Read | Saved


def causes(verdicts: Mapping[str, Opaque]) -> list[Opaque]:
    """Each opaque region once, from the verdict on each module that ran eagerly. Its callers are only glue."""
    by_module = {verdict.module: verdicts.get(verdict.module, verdict) for verdict in verdicts.values()}
    regions = list(dict.fromkeys(by_module.values()))
    # A side effect is seen by every module around the one that has it.
    repeated = {
        (ancestor, region.reason, region.source) for region in regions for ancestor in _ancestors(region.module)
    }
    return [region for region in regions if (region.module, region.reason, region.source) not in repeated]


def _ancestors(module: str) -> list[str]:
    names = module.split(".") if module else []
    return [".".join(names[:length]) for length in range(len(names))]


def stitch(parts: Sequence[Part], setting: Setting, trainable: Collection[str]) -> Graph:
    """Backward is taken to visit the parts in reverse."""
    stitcher = _Stitcher(setting, trainable)
    backward = [stitcher.forward(part) for part in parts]
    Cursor(stitcher.end, Phase.FORWARD).add(ops.results, stitcher.outputs, [])
    for part, nodes in zip(reversed(parts), reversed(backward), strict=True):
        stitcher.backward(part, nodes)
    _sum_gradients(stitcher.graph)
    add_updates(stitcher.graph, stitcher.end)
    return stitcher.graph


class _Stitcher:
    def __init__(self, setting: Setting, trainable: Collection[str]) -> None:
        self.setting, self.trainable = setting, trainable
        self.graph, self.end = empty_graph()
        self.outputs: list[Node] = []
        """Those of the latest region."""
        self._copies: dict[Node, Node] = {}
        self._numbers = itertools.count()

    def forward(self, part: Part) -> list[Node]:
        """Gives the nodes that the part's backward needs."""
        cursor = Cursor(self.end, Phase.FORWARD, part.module)
        if isinstance(part, Read):
            add_opaque_forward(cursor, self.setting.layout, [part.name], EAGER)
            return []
        if isinstance(part, Saved):
            return [cursor.add(ops.opaque, "saved by eager code", result=part.value)]
        trace = prune(with_sizes(part.trace, part.sizes), self.setting.but(tangents=part.tangents, gradients=None))
        for node in trace.nodes:
            if node.op == "placeholder":
                self._copies[node] = self._input(node, cursor)
            elif node.target is ops.results:
                self.outputs = [self._copies[output] for output in node.all_input_nodes]
                cursor.add(ops.opaque, EAGER, *self.outputs)
            elif phase_of(node) is Phase.FORWARD:
                self._copies[node] = cursor.copy(node, self._copies.__getitem__)
        return [node for node in trace.nodes if phase_of(node) is Phase.BACKWARD]

    def _input(self, placeholder: Node, cursor: Cursor) -> Node:
        """A region's arguments come from the code around it. Buffers and sizes are inputs of the whole step."""
        result = info(placeholder).result
        if placeholder.name.startswith("input_"):
            return cursor.add(ops.opaque, EAGER, result=result)
        with self.graph.inserting_before(next(node for node in self.graph.nodes if node.op != "placeholder")):
            node = self.graph.placeholder(f"{'size' if result is None else 'held'}_{next(self._numbers)}")
        node.meta["zfx"] = Info(Phase.FORWARD, result)
        return node

    def backward(self, part: Part, nodes: list[Node]) -> None:
        cursor = Cursor(self.end, Phase.BACKWARD, part.module)
        if isinstance(part, Saved):
            cursor.add(ops.opaque, EAGER, *nodes)
        elif isinstance(part, Read):
            if self.trainable:
                trained = [part.name] if part.name in self.trainable else []
                add_opaque_backward(cursor, self.setting.layout, [part.name], trained, EAGER)
        else:
            for node in nodes:
                if node.target is ops.tangent:
                    self._copies[node] = cursor.add(ops.opaque, EAGER, result=info(node).result)
                elif node.target is ops.input_gradient:
                    cursor.add(ops.opaque, EAGER, self._copies[operands(node)[0]])
                else:
                    self._copies[node] = cursor.copy(node, self._copies.__getitem__)


def _sum_gradients(graph: Graph) -> None:
    """A parameter that several parts use gets one gradient, at its last."""
    latest: dict[str, Node] = {}
    for node in find(graph, ops.gradient):
        term, name = operands(node)
        if name in latest:
            cursor, earlier = Cursor.before(node), latest[name]
            total = cursor.add(torch.ops.aten.add.Tensor, earlier.args[0], term, result=value_of(term))
            node.update_arg(0, total)
            graph.erase_node(earlier)
        latest[name] = node
