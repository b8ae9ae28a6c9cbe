"""Does within loops what `cross_entropy` and `fuse` do around them."""

from dataclasses import replace

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.effects import remove_dead_code
from zfx.ir.graph import copy_graph, find, operands
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.passes.compute.cross_entropy import cross_entropy
from zfx.passes.compute.fuse import fuse


@declare(optional=True)
def fuse_loops(graph: Graph, setting: Setting) -> Graph:
    bodies: dict[str, Graph] = {}
    for node in find(graph, ops.loop):
        loop = operands(node)[0]
        if loop.key not in bodies:
            bodies[loop.key] = fuse(remove_dead_code(cross_entropy(copy_graph(loop.graph), setting)), setting)
        node.update_arg(0, replace(loop, graph=bodies[loop.key]))
    return graph
