"""Seeded bugs. Each stands in for a built-in pass: it runs the real one, and then spoils its graph."""

from typing import NamedTuple

import torch

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, annotate, erase, find, info, substitute, value_of
from zfx.ir.values import Form, Phase, Role, Tier
from zfx.ir.verify import Rule
from zfx.pipeline import built_in_passes


class Bug(NamedTuple):
    pass_name: str
    rule: Rule | None
    """None where only the numbers can show it."""
    rewrite: object


BUGS = {}


def bug(pass_name, rule):
    def register(spoil):
        def rewrite(graph, setting):
            graph = built_in_passes(setting)[pass_name](graph, setting)
            spoil(graph, setting)
            return graph

        BUGS[spoil.__name__] = Bug(pass_name, rule, rewrite)

    return register


def waits_for(graph, *targets):
    return [wait for wait in find(graph, ops.wait) if wait.args[0].target in targets]


@bug("prefetch", Rule.WAIT)
def dropped_wait(graph, setting):
    for wait in waits_for(graph, ops.all_gather)[:1]:
        substitute(wait, wait.args[0].args[1])


@bug("shard_optimizer", Rule.WAIT)
def forward_overtakes_the_gather_of_new_weights(graph, setting):
    for wait in waits_for(graph, ops.state):
        annotate(wait.args[0], result=value_of(wait))
        substitute(wait, wait.args[0])


@bug("shard_weights", Rule.DISCARDED)
def discard_ignores_views(graph, setting):
    for discard in find(graph, ops.discard):
        if value_of(discard.args[0]).role is Role.WEIGHT:
            [node for node in find(graph, ops.unpack) if node.args[0] is discard.args[0]][-1].append(discard)


@bug("shard_weights", Rule.DISCARD_ONCE)
def missing_discard(graph, setting):
    erase(find(graph, ops.discard, phase=Phase.FORWARD)[-1:])


@bug("late_waits", Rule.WAIT)
def discard_overtakes_a_reduction(graph, setting):
    for discard in find(graph, ops.discard):
        for user in [user for user in discard.args[0].users if user.target in ops.REDUCTIONS]:
            user.append(discard)


@bug("replicate", Rule.AVERAGE)
def missing_average(graph, setting):
    for node in find(graph, ops.all_reduce):
        node.update_arg(2, 1.0)


@bug("shard_optimizer", Rule.AVERAGE)
def doubled_average(graph, setting):
    for node in find(graph, ops.reduce_scatter):
        node.update_arg(2, node.args[2] / setting.layout.world_size)


@bug("replicate", Rule.REDUCE_ONCE)
def last_bucket_stays_local(graph, setting):
    node = find(graph, ops.all_reduce)[-1]
    Cursor.before(node).add(ops.accumulate, *node.args[:2], 1.0, result=value_of(node.args[1]))
    erase([node, *node.users])


@bug("hybrid", Rule.AVERAGE)
def replicas_summed_and_not_averaged(graph, setting):
    for node in find(graph, ops.all_reduce, phase=Phase.BACKWARD):
        node.update_arg(2, node.args[2] * setting.layout.replicas)


@bug("no_sync", Rule.REDUCE_ONCE)
def local_sums_never_reduced(graph, setting):
    for node in find(graph, ops.accumulate_locally):
        for reduction in list(node.users):
            erase([reduction, *reduction.users])


@bug("bucket", Rule.WRITTEN)
def unused_slot_left_unwritten(graph, setting):
    erase(node for node in find(graph, ops.pack) if node.args[0] is None)


@bug("offload", Rule.TYPES)
def wrong_shard_offset(graph, setting):
    for node in find(graph, ops.piece):
        _, start, stop = node.args
        if start and value_of(node).tier is Tier.DEVICE:
            node.args = (node.args[0], 0, stop - start)


@bug("late_waits", Rule.SAME_ORDER)
def collectives_swapped_for_larger_batches(graph, setting):
    rows = value_of(graph.find_nodes(op="placeholder")[0]).shape[0]
    reductions = find(graph, *ops.REDUCTIONS, phase=Phase.BACKWARD)
    if rows > 2 and len(reductions) > 1:
        aliases = Aliases(graph)
        *_, first, last = reductions
        (wait,) = first.users
        freeing = [node for node in find(graph, ops.discard) if node.args[0] is first.args[0]]
        if aliases.root(first).target is ops.state:
            for node in reversed([first, wait, *freeing]):
                last.append(node)


@bug("shard_optimizer", Rule.UPDATE_ONCE)
def new_weights_not_gathered(graph, setting):
    erase(find(graph, ops.all_gather)[-1:])


@bug("precision", Rule.UPDATE_ONCE)
def stale_working_weights(graph, setting):
    erase(find(graph, ops.cast))


@bug("shard_gradients", Rule.SHARDED)
def gradients_kept_whole(graph, setting):
    for state in find(graph, ops.state):
        if state.args[0] == "gradient" and value_of(state).form is Form.SHARD:
            users, shard = list(state.users), value_of(state)
            whole = (setting.layout.buckets[shard.bucket].whole_numel,)
            annotate(state, result=shard.but(form=Form.WHOLE, span=None, shape=whole))
            piece = Cursor.after(state).piece(state, *shard.span)
            for user in users:
                user.replace_input_with(state, piece)


@bug("offload", Rule.WAIT)
def transfer_never_awaited(graph, setting):
    erase([wait for wait in waits_for(graph, ops.offload) if not wait.users][-1:])


@bug("offload", Rule.UPDATE_ONCE)
def moments_not_written_back(graph, setting):
    for node in find(graph, ops.offload):
        if value_of(node).role is Role.MOMENT:
            erase([node, *node.users])


@bug("simplify", None)
def gradients_exchanged(graph, setting):
    seen = {}
    for node in find(graph, ops.gradient):
        node.update_arg(0, seen.setdefault(info(node).result, node.args[0]))


@bug("rematerialize", None)
def dropout_drawn_again(graph, setting):
    for node in find(graph, ops.replay):
        node.target, node.args = node.args[1], node.args[2:]


@bug("simplify", None)
def write_to_a_buffer_removed(graph, setting):
    erase(node for node in find(graph, torch.ops.aten.add_.Tensor) if not node.users)
