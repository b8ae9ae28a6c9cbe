"""Moves the update of state on the device to a stream of its own, where it runs on behind the next forward."""

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import annotate, find, operands, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase, Tier

LAUNCHES_PER_BUCKET = 4
"""What the host pays for it: events, changes of stream, and the search for aliases that wouldn't wait."""
FEWEST_RANKS = 2
"""Without a process group weights are no DTensors, and can't wait for it under torch.func or TorchScript."""


@declare(needs=Property.BUCKETED, optional=True)
def overlap_update(graph: Graph, setting: Setting) -> Graph:
    if setting.layout.world_size < FEWEST_RANKS:
        return graph
    # Device staging is forward's memory too, and Muon's waves are compute.
    if _on_device(find(graph, ops.allocate, phase=Phase.UPDATE)) or find(graph, *ops.ON_WAVES):
        return graph
    updates, cost = _on_device(find(graph, ops.update)), setting.cost
    touched = 0
    for master, gradient, moments, _ in map(operands, updates):
        touched += value_of(gradient).nbytes + 2 * sum(value_of(node).nbytes for node in (master, *moments))
    if touched / cost.memory_bandwidth > len(updates) * LAUNCHES_PER_BUCKET * cost.launch_seconds:
        for node in (*updates, *_on_device(find(graph, ops.cast, phase=Phase.UPDATE))):
            annotate(node, runs_on=True)
    return graph


def _on_device(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if value_of(node).tier is Tier.DEVICE]
