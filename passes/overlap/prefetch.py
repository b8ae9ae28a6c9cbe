"""Starts each gather while earlier buckets are still computing."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import find_on_buckets, phase_of, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase


@declare(needs=Property.SHARDED_WEIGHTS, optional=True)
def prefetch(graph: Graph, setting: Setting) -> Graph:
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        gathers = find_on_buckets(graph, ops.all_gather, phase=phase)
        waits = [next(iter(gather.users)) for gather in gathers]
        sizes = [value_of(gather).numel for gather in gathers]
        if gathers:
            # The first gather can start with its phase.
            start = next(node for node in graph.nodes if phase_of(node) is phase and node.op != "placeholder")
            waits[0] = waits[0] if start in gathers[0].all_input_nodes else start
        for position, gather in enumerate(gathers):
            successor = waits[position - _distance(sizes, position, setting)]
            for node in (*gather.all_input_nodes, gather):
                successor.prepend(node)
    return graph


def _distance(sizes: list[int], position: int, setting: Setting) -> int:
    """How many buckets ahead of its use the gather at `position` starts."""
    limit = setting.options.prefetch_size
    if limit is None or setting.options.memory_budget is not None:
        return min(position, setting.strategy.prefetch_depth)
    distance, ahead = 0, sizes[position]
    while distance < position and limit and (distance == 0 or ahead <= limit):
        distance += 1
        ahead += sizes[position - distance]
    return distance
