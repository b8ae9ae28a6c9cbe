"""Groups the memory-bound compute between matmuls and communication into segments for Inductor.

zfx keeps the schedule: collectives, buffers and matmuls stay outside, so Inductor can neither reorder a
collective nor keep a discarded weight. Small segments also repeat from block to block, and so compile once.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure, is_view, remove_dead_code
from zfx.ir.graph import Cursor, add_item, add_node, find, info, operands, phase_of
from zfx.ir.pass_spec import declare
from zfx.ir.segment import Segment
from zfx.ir.setting import Setting
from zfx.ir.values import Info, Phase

FUSABLE = {
    *("_to_copy", "clone", "cat", "constant_pad_nd", "slice_backward", "select_backward", "where", "masked_fill"),
    *("sum", "mean", "amax", "var_mean", "native_layer_norm", "native_layer_norm_backward", "gelu", "gelu_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss_backward", "full_like", "triu", "gather"),
    *("mish_backward", "elu_backward", "leaky_relu_backward", "softplus_backward", "hardtanh_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward"),
}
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
    return node.target is ops.size and any(map(torch_private.is_float_symbol, node.kwargs))


@declare(optional=True)
def fuse(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    _join_producers(graph, aliases)
    pending: dict[Node, None] = {}
    packs: list[Node] = []
    for node in list(graph.nodes):
        reads_pending = any(source in pending for source in node.all_input_nodes)
        movable = node.op == "call_function" and is_pure(node) and aliases.is_stable(node)
        if pending and phase_of(node) is not phase_of(next(iter(pending))):
            _flush(pending, packs, node)
        if movable and (is_fusable(node) or (reads_pending and (is_view(node) or node.target is operator.getitem))):
            pending[node] = None
        elif reads_pending and node.target is ops.pack:
            packs.append(node)
        elif reads_pending or not (movable or node.target in HARMLESS):
            _flush(pending, packs, node)
    _share_equal_segments(graph)
    return remove_dead_code(graph)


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


def _share_equal_segments(graph: Graph) -> None:
    """A copy for each block would hold as many nodes as the rest of the graph."""
    first: dict[tuple[str, Phase], Any] = {}
    for node in find(graph, ops.fused):
        segment = operands(node)[0]
        node.update_arg(0, first.setdefault((segment.key, phase_of(node)), segment))


def _flush(pending: dict[Node, None], packs: list[Node], successor: Node) -> None:
    """Sinks the pending nodes to before `successor`, as one segment if there is anything to fuse."""
    for node in (*pending, *packs):
        successor.prepend(node)
    if sum(map(is_fusable, pending)) > 1:
        _replace_by_segment(pending)
    pending.clear()
    packs.clear()


def _replace_by_segment(members: dict[Node, None]) -> None:
    # A view that is used outside is also made outside, so that a segment gives only new tensors.
    outside: set[Node] = set()
    outputs: list[Node] = []
    for node in reversed(members):
        if any(user not in members or user in outside for user in node.users):
            outside.add(node) if is_view(node) else outputs.insert(0, node)
    if not outputs:
        return

    inner = Graph()
    sources = list(dict.fromkeys(s for node in members for s in node.all_input_nodes if s not in members))
    copies = {}
    for position, source in enumerate(sources):
        copies[source] = inner.placeholder(f"input_{position}")
        copies[source].meta["zfx"] = info(source)
    for node in members:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        target: Any = node.target
        copies[node] = add_node(inner, target, args, kwargs, info(node))
    inner.output(tuple(copies[node] for node in outputs)).meta["zfx"] = Info(phase_of(outputs[0]))

    cursor = Cursor.before(next(iter(members)), info(outputs[-1]).module)
    results = tuple(info(node).result for node in outputs)
    segment = cursor.add(ops.fused, Segment(remove_dead_code(inner)), *sources, result=results)
    for position, node in enumerate(outputs):
        cursor.module = info(node).module
        node.replace_all_uses_with(add_item(cursor, segment, position))
    for node in reversed(members):
        if node not in outside:
            node.graph.erase_node(node)
