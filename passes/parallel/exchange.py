"""Makes collectives of what the splits ask for. Each starts as soon as its operand is there."""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, find, info, operands, phase_of, substitute, value_of
from zfx.ir.mesh import EXPERT
from zfx.ir.parts import JOIN_PARTS, STACK_PARTS
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.sizes import ONE, Size, sizes_of, with_shape
from zfx.ir.values import Form, Value
from zfx.passes.parallel.resharding import Resharder, resized

aten = torch.ops.aten


@declare(needs=Property.SPLIT)
def exchange(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    for node in find(graph, ops.joined, ops.summed, ops.routed):
        axis = EXPERT if node.target is ops.routed else operands(node)[-1]
        latest = max(node.all_input_nodes)
        # Starting early what forward saved would hold all of it whole at once.
        is_early = phase_of(latest) is phase_of(node) and latest.op != "placeholder" and aliases.is_stable(node)
        start = Cursor.after(latest, info(node).module) if is_early else Cursor.before(node)
        first, last = (Resharder(at, axis, setting.layout.mesh.size(axis)) for at in (start, Cursor.before(node)))
        if node.target is ops.routed:
            result = _run(first, last, ops.all_to_all, value_of(node), *node.args)
        elif operands(node)[1] is None:
            result = _run(first, last, ops.all_reduce, value_of(node), node.args[0], None, 1.0)
        else:
            result = (_gather if node.target is ops.joined else _scatter)(first, last, node)
        if aliases.root(node) in aliases.changed:
            aliases.changed.add(aliases.root(result))
        substitute(node, result)
    return graph


def _run(first: Resharder, last: Resharder, op: Any, result: Value, *args: Any) -> Node:
    return last.cursor.wait(first.cursor.collective(op, *args, result=result, axes=(first.axis,)))


def _stacked(value: Value, dim: int, longest: Size, count: int) -> Value:
    return with_shape(value, [Size.of(count), *sizes_of(resized(value, dim, longest))])


def _gather(first: Resharder, last: Resharder, node: Node) -> Node:
    (part, dim, _), whole = operands(node), value_of(node)
    length, own = sizes_of(whole)[dim], sizes_of(value_of(part))[dim]
    if (longest := first.part_length(length, "0")) != own:
        missing = first.number(Size(longest.expression - own.expression, 0))
        amounts = [0] * (2 * (len(whole.shape) - dim) - 1) + [missing]
        part = first.add(aten.constant_pad_nd.default, part, amounts, result=resized(value_of(part), dim, longest))
    part = first.reshape(part, [ONE, *sizes_of(value_of(part))])
    stacked = _run(first, last, ops.all_gather, _stacked(whole, dim, longest, first.ranks), part, None)
    return last.add(JOIN_PARTS, stacked, dim, last.number(length), last.is_folded, result=whole)


def _scatter(first: Resharder, last: Resharder, node: Node) -> Node:
    (partial, dim, _), part = operands(node), value_of(node)
    longest = first.part_length(sizes_of(value_of(partial))[dim], "0")
    stacked = _stacked(value_of(partial), dim, longest, first.ranks)
    terms = first.add(STACK_PARTS, partial, dim, first.ranks, first.is_folded, result=stacked)
    own = first.placed(_stacked(part, dim, longest, 1), Form.SHARD)
    padded = last.reshape(_run(first, last, ops.reduce_scatter, own, terms, None, 1.0), sizes_of(own)[1:])
    if sizes_of(part)[dim] == longest:
        return padded
    return last.contiguous(last.add(aten.slice.Tensor, padded, dim, 0, last.number(sizes_of(part)[dim]), result=part))
