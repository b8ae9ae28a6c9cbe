"""Stage 0: averages each bucket of gradients over the ranks."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import Cursor, find, operands, substitute
from zfx.ir.setting import Setting


def replicate(graph: Graph, setting: Setting) -> Graph:
    for node in find(graph, ops.accumulate):
        partial, total, scale = operands(node)
        cursor = Cursor.before(node)
        substitute(node, cursor.wait(cursor.start(ops.all_reduce, partial, total, scale / setting.layout.world_size)))
    return graph
