"""Groups the memory-bound compute between matmuls and communication into segments for Inductor.

zfx keeps the schedule: collectives, buffers and matmuls stay outside, so Inductor can neither reorder a
collective nor keep a discarded weight. Small segments also repeat from block to block, and so compile once.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure, is_view, remove_dead_code
from zfx.ir.graph import (
    SIZE_NAMESPACE,
    Cursor,
    add_item,
    add_node,
    erase,
    info,
    operands,
    phase_of,
    sources_of,
    tensors_in,
)
from zfx.ir.pass_spec import declare
from zfx.ir.segment import Segment
from zfx.ir.setting import Setting
from zfx.ir.values import Info

FUSABLE = {
    *("_to_copy", "clone", "cat", "constant_pad_nd", "slice_backward", "select_backward", "where", "masked_fill"),
    *("sum", "mean", "amax", "var_mean", "native_layer_norm", "native_layer_norm_backward", "gelu", "gelu_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss_backward", "full_like", "triu", "gather"),
    *("mish_backward", "elu_backward", "leaky_relu_backward", "softplus_backward", "hardtanh_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward"),
}
NEGLIGIBLE = 0.02
"""The least segments stay unfused while together they write less than this share of what all of them write."""
# These neither read pending compute nor free what it reads, so it may sink past them.
HARMLESS = (
    ops.state,
    ops.allocate,
    ops.unpack,
    ops.wait,
    ops.all_gather,
    ops.size,
    ops.parameter,
    ops.tangent,
    ops.pack,
)


def is_fusable(node: Node) -> bool:
    op: Any = node.target
    # Inductor would compile a kernel for each value of a float.
    if any(map(_is_float, node.all_input_nodes)):
        return False
    return is_pointwise(node) or (hasattr(op, "tags") and op.overloadpacket.__name__ in FUSABLE)


def _is_float(node: Node) -> bool:
    if node.target is not ops.size:
        return False
    examples = {name: 2.0 if torch_private.is_float_symbol(name) else 2 for name in node.kwargs}
    try:
        return type(eval(operands(node)[0], SIZE_NAMESPACE | examples)) is not int
    except (ArithmeticError, ValueError):
        return True


@declare(optional=True)
def fuse(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    _join_producers(graph, aliases)
    equal: dict[Hashable, list[_Group]] = defaultdict(list)
    for members in _runs(graph, aliases):
        if sum(map(is_fusable, members)) > 1 and (group := _Group(members)).outputs:
            equal[group.structure()].append(group)
    for groups in _worth_building(list(equal.values())):
        segment = groups[0].segment()
        for group in groups:
            group.replace_by(segment)
    return remove_dead_code(graph)


def _runs(graph: Graph, aliases: Aliases) -> list[dict[Node, None]]:
    """Sinks fusable nodes towards their readers, until they stand together."""
    runs: list[dict[Node, None]] = [{}]
    packs: list[Node] = []

    def flush(successor: Node) -> None:
        for node in (*runs[-1], *packs):
            successor.prepend(node)
        runs.extend([{}] if runs[-1] else [])
        packs.clear()

    for node in list(graph.nodes):
        reads_pending = not runs[-1].keys().isdisjoint(sources_of(node))
        movable = node.op == "call_function" and is_pure(node) and aliases.is_stable(node)
        if runs[-1] and phase_of(node) is not phase_of(next(iter(runs[-1]))):
            flush(node)
        is_item = reads_pending and node.target is operator.getitem  # It always joins: a segment can't give a tuple.
        if is_item or (movable and (is_fusable(node) or (reads_pending and is_view(node)))):
            runs[-1][node] = None
        elif reads_pending and node.target is ops.pack:
            packs.append(node)
        elif reads_pending or not (movable or node.target in HARMLESS):
            flush(node)
    return runs


def _worth_building(kinds: list[list["_Group"]]) -> list[list["_Group"]]:
    """Each kind costs seconds to build, however little it does in a step."""
    traffic = [len(groups) * groups[0].traffic() for groups in kinds]
    allowed = NEGLIGIBLE * sum(traffic)
    least_first = sorted(range(len(kinds)), key=traffic.__getitem__)
    totals = itertools.accumulate(traffic[index] for index in least_first)
    left_out = {index for index, total in zip(least_first, totals, strict=True) if total < allowed}
    return [groups for index, groups in enumerate(kinds) if index not in left_out]


def _join_producers(graph: Graph, aliases: Aliases) -> None:
    """Moves an elementwise op up to the one that only it reads, past any matmuls that autograd put between them."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        producer = next((source for source in node.all_input_nodes if _can_replace(node, source)), None)
        if producer is None:
            continue
        later = [s for s in node.all_input_nodes if s is not producer and position[s] >= position[producer]]
        are_views = all(is_view(view) and position[view] > position[producer] for view in later)
        are_ready = all(position[base] < position[producer] for view in later for base in view.all_input_nodes)
        if are_views and are_ready and all(map(aliases.is_stable, (node, *later))):
            for moved in (node, *later):
                producer.append(moved)
                position[moved] = position[producer]


def _can_replace(node: Node, source: Node) -> bool:
    """Whether making `node` early holds no more memory, since `source` then ends."""
    are_pointwise = is_pointwise(node) and is_pointwise(source) and is_pure(node)
    are_alike = info(source).result == info(node).result and phase_of(source) is phase_of(node)
    return are_pointwise and are_alike and len(source.users) == 1


class _Group:
    """Nodes that stand together, and can be one segment."""

    def __init__(self, members: dict[Node, None]) -> None:
        self.members = members
        self.outputs: list[Node] = []
        self.outside: set[Node] = set()
        """A view that is used outside is also made outside, so that a segment gives only new tensors."""
        for node in reversed(members):
            if any(user not in members or user in self.outside for user in node.users):
                self.outside.add(node) if is_view(node) else self.outputs.insert(0, node)

    def _sources(self) -> list[Node]:
        return list(dict.fromkeys(s for node in self.members for s in sources_of(node) if s not in self.members))

    def structure(self) -> Hashable:
        """Equal for groups that do the same, as those of equal blocks do."""
        names = {node: f"%{place}" for place, node in enumerate((*self._sources(), *self.members))}
        types = [[(v.symbolic_shape or v.shape, v.dtype) for v in tensors_in(info(node).result)] for node in names]
        code = [(id(n.target), torch.fx.map_arg((n.args, n.kwargs), names.__getitem__)) for n in self.members]
        return repr((phase_of(self.outputs[0]), types, code, [names[node] for node in self.outputs]))

    def traffic(self) -> int:
        """The bytes that its nodes write when they run one by one."""
        return sum(value.nbytes for node in filter(is_fusable, self.members) for value in tensors_in(info(node).result))

    def segment(self) -> Segment:
        inner, copies = Graph(), {}
        for position, source in enumerate(self._sources()):
            copies[source] = inner.placeholder(f"input_{position}")
            copies[source].meta["zfx"] = info(source)
        for node in self.members:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            target: Any = node.target
            copies[node] = add_node(inner, target, args, kwargs, info(node))
        inner.output(tuple(copies[node] for node in self.outputs)).meta["zfx"] = Info(phase_of(self.outputs[0]))
        return Segment(remove_dead_code(inner))

    def replace_by(self, segment: Segment) -> None:
        cursor = Cursor.before(next(iter(self.members)), info(self.outputs[-1]).module)
        results = tuple(info(node).result for node in self.outputs)
        fused = cursor.add(ops.fused, segment, *self._sources(), result=results)
        for position, node in enumerate(self.outputs):
            cursor.module = info(node).module
            node.replace_all_uses_with(add_item(cursor, fused, position))
        erase(node for node in self.members if node not in self.outside)
