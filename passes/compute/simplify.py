"""Removes nodes that do nothing, repeat another, or feed nothing."""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure, remove_dead_code
from zfx.ir.graph import find, operands, phase_of, substitute, value_of
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase

aten = torch.ops.aten
IDENTITIES = (aten.detach.default, aten.alias.default)
RESHAPES = (aten.view.default, aten.reshape.default)
SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar)
KEEP_VALUES_IF_SHAPE_STAYS = (*RESHAPES, aten.expand.default, aten.slice.Tensor)


@declare(optional=True)
def simplify(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    outputs = {aliases.root(output) for end in find(graph, ops.results) for output in end.all_input_nodes}
    seen: dict[tuple[int, str], Node] = {}
    for node in list(graph.nodes):
        if not is_pure(node) or not aliases.is_stable(node):
            continue
        if node.target in RESHAPES:
            _skip_inner_reshape(node)
        same = _equivalent_input(node)
        if same is None and _scales_by_one(node) and outputs.isdisjoint((node, node.args[0])):
            same = operands(node)[0]
        # Backward repeats forward on purpose under checkpointing, and callers may change outputs in place.
        if same is None and phase_of(node) is Phase.FORWARD and aliases.root(node) not in outputs:
            same = seen.setdefault((id(node.target), f"{node.args}{node.kwargs}"), node)
        if same is not None and same is not node:
            substitute(node, same)
    return remove_dead_code(graph)


def _skip_inner_reshape(node: Node) -> None:
    source, shape = operands(node)
    if source.target in RESHAPES:
        node.args = (source.args[0], shape)
    # Unlike view, reshape also holds where a real kernel picks other strides than its fake twin.
    node.target = aten.reshape.default


def _equivalent_input(node: Node) -> Node | None:
    source: Any = node.args[0] if node.args else None
    if node.target in IDENTITIES:
        return source
    if node.target in KEEP_VALUES_IF_SHAPE_STAYS and _shape(node) == _shape(source):
        return source
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.args[0]
    return None


def _scales_by_one(node: Node) -> bool:
    """Of an operand that is laid out as the result would be, and that no caller sees."""
    if node.target not in SCALINGS or type(node.args[1]) not in (int, float) or node.args[1] != 1:
        return False
    source = node.args[0]
    is_dense = isinstance(source, Node) and (is_pointwise(source) or source.target is aten.mm.default)
    return is_dense and value_of(source) == value_of(node)


def _shape(node: Node) -> tuple[Any, ...]:
    return value_of(node).symbolic_shape or value_of(node).shape
