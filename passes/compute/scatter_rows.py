"""Adds an embedding's gradient straight into its bucket, row by row, instead of through a table of zeros.

If the table is tied to an output layer, that layer's gradient goes into the bucket too, as soon as it is made.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, remove_dead_code
from zfx.ir.graph import Cursor, find, operands, phase_of, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase

aten = torch.ops.aten


@declare(needs=Property.BUCKETED, optional=True)
def scatter_rows(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    for pack in find(graph, ops.pack):
        total, buffer, name = operands(pack)
        terms = list(total.args) if _is_sum(total) else [total]
        lookups = [term for term in terms if _is_lookup(term) and aliases.is_stable(term)]
        if not lookups or not aliases.is_stable(total):
            continue
        dense = next((term for term in terms if term not in lookups), None)
        if dense is not None and phase_of(dense) is not Phase.BACKWARD:
            continue
        if dense is not None and dense < buffer:
            dense.prepend(buffer)
        (Cursor.before(pack) if dense is None else Cursor.after(dense)).add(ops.pack, dense, buffer, name)
        for lookup in lookups:
            _add_rows(Cursor.before(pack), lookup, buffer, name)
        graph.erase_node(pack)
    return remove_dead_code(graph)


def _is_sum(node: Any) -> bool:
    if node is None or node.target is not aten.add.Tensor or node.kwargs or len(node.users) > 1:
        return False
    return all(isinstance(term, Node) and value_of(term) == value_of(node) for term in node.args)


def _is_lookup(node: Any) -> bool:
    if node is None or node.target is not aten.embedding_dense_backward.default:
        return False
    scales_by_frequency = node.args[4]
    return not scales_by_frequency and len(node.users) == 1 and value_of(node.args[1]).shape != ()


def _add_rows(cursor: Cursor, lookup: Node, buffer: Node, name: str) -> None:
    values, rows, _, padding, _ = operands(lookup)
    if padding >= 0:
        is_padding = cursor.add(aten.eq.Scalar, rows, padding, result=value_of(rows).but(dtype=torch.bool))
        flags = value_of(is_padding)
        column = flags.but(
            shape=(*flags.shape, 1), symbolic_shape=flags.symbolic_shape and (*flags.symbolic_shape, "1")
        )
        is_padding = cursor.add(aten.unsqueeze.default, is_padding, -1, result=column)
        values = cursor.add(aten.masked_fill.Scalar, values, is_padding, 0, result=value_of(values))
    cursor.add(ops.pack_rows, values, buffer, name, rows)
