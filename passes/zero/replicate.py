"""Stage 0: averages each bucket of gradients over the ranks of the shard axis."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import Cursor, find, operands, substitute, value_of
from zfx.ir.mesh import SHARD
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting


@declare(needs=Property.BUCKETED, gives=Property.AVERAGED, places_collectives=True)
def replicate(graph: Graph, setting: Setting) -> Graph:
    ranks, divisor = setting.layout.mesh.size(SHARD), setting.options.predivide
    for node in find(graph, ops.accumulate):
        partial, total, scale = operands(node)
        cursor = Cursor.before(node)
        if divisor != 1:
            partial = cursor.add(ops.rescale, partial, 1 / divisor, result=value_of(partial))
        substitute(node, cursor.wait(cursor.start(ops.all_reduce, partial, total, scale * divisor / ranks)))
    return graph
