"""Spells out the softmax of a cross-entropy loss, so that its fused backward reads the logits once, not four times.

Forward can then save each row's two statistics, and a row's incoming gradient is one element, which needs no sum.
"""

import torch
from torch.fx import Graph, Node

from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, find, operands, substitute, value_of
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.ir.values import Value

aten = torch.ops.aten


@declare(optional=True)
def cross_entropy(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)

    def is_over_fp32_rows(node: Node, dimension: int) -> bool:
        values = [value_of(node), value_of(node.args[0])]
        is_plain = all(value.dtype is torch.float32 and len(value.shape) == 2 and value.numel for value in values)
        return is_plain and dimension in (1, -1) and aliases.is_stable(node)

    for node in find(graph, aten._log_softmax_backward_data.default):
        incoming, _, dimension, _ = operands(node)
        from_loss = incoming.target is aten.nll_loss_backward.default and aliases.is_stable(incoming)
        if from_loss and is_over_fp32_rows(node, dimension):
            substitute(node, _backward(node))
    for node in find(graph, aten._log_softmax.default):
        feeds_loss = any(user.target is aten.nll_loss_forward.default for user in node.users)
        if feeds_loss and is_over_fp32_rows(node, operands(node)[1]):
            substitute(node, _forward(node))
    return graph


def _column(rows: Value) -> Value:
    return rows.but(shape=(rows.shape[0], 1), symbolic_shape=rows.symbolic_shape and (rows.symbolic_shape[0], "1"))


def _forward(node: Node) -> Node:
    add, logits, matrix = Cursor.before(node).add, node.args[0], value_of(node)
    largest = add(aten.amax.default, logits, [1], True, result=_column(matrix))
    shifted = add(aten.sub.Tensor, logits, largest, result=matrix)
    total = add(aten.sum.dim_IntList, add(aten.exp.default, shifted, result=matrix), [1], True, result=_column(matrix))
    return add(aten.sub.Tensor, shifted, add(aten.log.default, total, result=_column(matrix)), result=matrix)


def _backward(node: Node) -> Node:
    add, matrix = Cursor.before(node).add, value_of(node)
    incoming, log_probabilities = operands(node)[:2]
    labels, ignored = operands(incoming)[2], operands(incoming)[5]
    # An ignored row's gradient is zero throughout, so any of its elements will do.
    is_ignored = add(aten.eq.Scalar, labels, ignored, result=value_of(labels).but(dtype=torch.bool))
    places = add(aten.masked_fill.Scalar, labels, is_ignored, 0, result=value_of(labels))
    places = add(aten._to_copy.default, places, dtype=torch.int64, result=value_of(labels).but(dtype=torch.int64))
    places = add(aten.unsqueeze.default, places, 1, result=_column(value_of(places)))
    total = add(aten.gather.default, incoming, 1, places, result=_column(matrix))
    share = add(aten.mul.Tensor, add(aten.exp.default, log_probabilities, result=matrix), total, result=matrix)
    return add(aten.sub.Tensor, incoming, share, result=matrix)
