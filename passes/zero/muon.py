"""Muon: sends each matrix's direction to one rank, which orthogonalises it and sends the parts back."""

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, find, value_of
from zfx.ir.mesh import REPLICATE, SHARD
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.skeleton import declared_state
from zfx.ir.values import Value
from zfx.ir.waves import DIRECTION_DTYPE, Wave, plan_waves


@declare(needs=Property.AVERAGED)
def muon(graph: Graph, setting: Setting) -> Graph:
    """While a wave is orthogonalised, the next is on its way there and the last on its way back."""
    (norm,), (momentum,), layout = find(graph, ops.grad_norm), setting.optimizer_state, setting.layout
    cursor, types = Cursor.after(norm), declared_state(graph)

    def states(wave: Wave, *kinds: str) -> list[Node]:
        buckets = sorted({matrix.bucket for matrix in wave.matrices})
        keys = (next((kind, bucket) for kind in kinds if (kind, bucket) in types) for bucket in buckets)
        return [cursor.state(key[0], types[key]) for key in keys]

    def exchange(parts: Node) -> Node:
        return parts if layout.ways == 1 else cursor.collective(ops.all_to_all, parts, result=value_of(parts))

    def arrived(parts: Node) -> Node:
        return cursor.wait(parts) if value_of(parts).in_flight else parts

    def send(wave: Wave) -> Node:
        state = states(wave, "gradient"), states(wave, momentum.name)
        rows = Value((layout.ways, wave.width), DIRECTION_DTYPE)
        return exchange(cursor.add(ops.directions, wave, *state, norm, result=rows))

    def send_back(wave: Wave, sent: Node) -> Node:
        parts = arrived(sent)
        parts = exchange(cursor.add(ops.orthogonalize, wave, parts, result=value_of(parts)))
        if layout.ways == layout.world_size:
            return parts
        # Ranks that hold the same shard have split the work too.
        rows = Value((layout.world_size, wave.width), DIRECTION_DTYPE)
        axes = (REPLICATE, SHARD) if layout.ways == 1 else (REPLICATE,)
        return cursor.collective(ops.all_gather, arrived(parts), None, result=rows, axes=axes)

    waves = plan_waves(layout, momentum.orthogonalized)
    sent, returned = [], []
    for turn in range(len(waves) + 2):
        if turn < len(waves):
            sent.append(send(waves[turn]))
        if 0 < turn <= len(waves):
            returned.append(send_back(waves[turn - 1], sent[turn - 1]))
        if turn > 1:
            wave = waves[turn - 2]
            cursor.add(ops.descend, wave, arrived(returned[turn - 2]), states(wave, "master", "weight"), norm)
    return graph
