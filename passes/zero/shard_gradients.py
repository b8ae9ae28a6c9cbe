"""Stage 2: a rank keeps only its shard of the gradients. A whole one lives until its bucket is reduced."""

from collections.abc import Callable

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import annotate, find, operands, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting


@declare(needs=Property.SHARDED_OPTIMIZER, gives=Property.SHARDED_GRADIENTS)
def shard_gradients(graph: Graph, setting: Setting) -> Graph:
    for node in states(graph, "gradient", setting.shards_gradients):
        keep_only_shard(node, setting)
    return graph


def states(graph: Graph, kind: str, is_chosen: Callable[[int], bool]) -> list[Node]:
    return [node for node in find(graph, ops.state) if node.args[0] == kind and is_chosen(operands(node)[1])]


def keep_only_shard(state: Node, setting: Setting) -> None:
    shard_numel = setting.layout.buckets[operands(state)[1]].shard_numel
    annotate(state, result=value_of(state).sliced(0, shard_numel).but(in_flight=False))
    for user in list(state.users):
        if user.target is ops.piece:
            substitute(user, state)
