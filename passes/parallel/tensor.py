"""Tensor parallelism: each rank computes with a block of the weights that the plan splits."""

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, find, info, operands, substitute, tensors_in, value_of
from zfx.ir.mesh import TENSOR
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import flops_of
from zfx.ir.setting import Setting
from zfx.ir.sizes import Size
from zfx.ir.tokens import Axis
from zfx.passes.memory.tile import path_to_weight
from zfx.passes.parallel.split import split

aten = torch.ops.aten


@declare(needs=Property.PRUNED, gives=Property.SPLIT)
def tensor(graph: Graph, setting: Setting) -> Graph:
    inputs = (source for loop in filter(is_head, find(graph, ops.loop)) for source in loop.all_input_nodes)
    heads = (path_to_weight(source)[-1] for source in inputs)
    read_whole = {weight.args[0] for weight in heads if weight.target is ops.parameter}

    def blocks(node: Node) -> Axis | None:
        """The index is the number of the block, so that whole heads go with it."""
        if node.target not in (ops.parameter, ops.gradient) or node.args[-1] in read_whole:
            return None
        bucket, slot = setting.layout.places[operands(node)[-1]]
        if bucket.axis != TENSOR:
            return None
        return Axis((slot.split_dim,), inner=Size.of(bucket.block_shape(slot)[slot.split_dim]))

    for node in find(graph, aten.addmm.default):
        path = path_to_weight(operands(node)[2])
        index, turns = blocks(path[-1]), sum(step.target is aten.t.default for step in path)
        if index and index.dims == (turns % 2,) and not node.kwargs:  # The bias is added once, to the sum of the terms.
            cursor, value = Cursor.before(node), value_of(node)
            product = cursor.add(aten.mm.default, *node.args[1:], result=value)
            substitute(node, cursor.add(aten.add.Tensor, product, node.args[0], result=value))
    return split(graph, setting, TENSOR, blocks)


@declare(needs=Property.PRUNED, gives=Property.SPLIT)
def tensor_heads(graph: Graph, setting: Setting) -> Graph:
    """A tiled head is split by tokens instead, so that its softmax needs nothing from the other ranks."""

    def rows(node: Node) -> Axis | None:
        values = (value for source in node.all_input_nodes for value in tensors_in(info(source).result))
        return Axis((0,)) if is_head(node) and not any(TENSOR in v.placements.sharded for v in values) else None

    return split(graph, setting, TENSOR, rows, spreads=False) if any(map(is_head, find(graph, ops.loop))) else graph


def is_head(node: Node) -> bool:
    return node.target is ops.loop and any(map(flops_of, operands(node)[0].graph.nodes))
