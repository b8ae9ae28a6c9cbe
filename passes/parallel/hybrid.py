"""Hybrid sharding: each replica shards for itself, and only a rank's shard of the gradients travels between them."""

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, annotate, erase, find_on_buckets, operands, retype, value_of
from zfx.ir.mesh import REPLICATE, SHARD
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Form


@declare(needs=Property.AVERAGED, gives=Property.HYBRID, places_collectives=True)
def hybrid(graph: Graph, setting: Setting) -> Graph:
    replicas = setting.layout.replicas
    for node in find_on_buckets(graph, ops.allocate, ops.rescale):
        if value_of(node).form is Form.PARTIAL:
            retype(node, placements=value_of(node).placements.but(Form.PARTIAL, REPLICATE))
    for node in find_on_buckets(graph, *ops.REDUCTIONS):
        if node.target is ops.all_reduce:
            annotate(node, axes=(REPLICATE, SHARD))
            node.update_arg(2, operands(node)[2] / replicas)
        else:
            _reduce_twice(node, replicas)
    return graph


def _reduce_twice(scatter: Node, replicas: int) -> None:
    (partial, total, scale), cursor = operands(scatter), Cursor.before(scatter)
    placements = value_of(partial).placements.but(Form.SHARD, SHARD)
    staging = cursor.allocate(value_of(total).but(dtype=value_of(partial).dtype, placements=placements))
    summed = cursor.wait(cursor.start(ops.reduce_scatter, partial, staging, scale))
    cursor.wait(cursor.start(ops.all_reduce, summed, total, 1 / replicas, axes=(REPLICATE,)))
    cursor.add(ops.discard, staging)
    erase([scatter, *scatter.users])
