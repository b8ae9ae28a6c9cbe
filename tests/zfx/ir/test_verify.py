"""Each way to break a rule, on a graph that was right until then."""

import functools
import pickle
import random
import re

import pytest
import torch

from tests.passes.graphs import Chain, Lambda, graph_after
from zfx.ir import ops
from zfx.ir.edits import note_edit, take_edits
from zfx.ir.graph import Cursor, annotate, copy_graph, erase, find, info, retype, substitute, value_of
from zfx.ir.skeleton import skeleton
from zfx.ir.values import Form, Phase, Role, Tier
from zfx.ir.verify import Rule, VerificationError, infer_types, verify
from zfx.pipeline import rewrite

aten = torch.ops.aten
BREAKS = []
DISK = {"offload_optimizer": "nvme", "offload_params": "nvme"}


@functools.cache
def right_graph(last, **options):
    return graph_after(last, **options)


def breaks(rule, words, last="prefetch", **options):
    """The function spoils the graph that the pass `last` gave, and returns the node to be blamed."""

    def register(spoil):
        BREAKS.append(pytest.param(spoil, rule, words, last, {"stage": 3} | options, id=spoil.__name__))

    return register


def first(graph, target, phase=None, **value):
    nodes = find(graph, target, phase=phase)
    return next(node for node in nodes if all(getattr(value_of(node), key) == value[key] for key in value))


def wait_of(node):
    return next(user for user in node.users if user.target is ops.wait)


def repeat(node):
    return Cursor.after(node).copy(node)


def drop(node):
    erase([node, *node.users])


def changed(node, position, value):
    node.update_arg(position, value)
    return node


@breaks(Rule.WELL_FORMED, "isn't defined before it")
def use_before_definition(graph):
    node = first(graph, aten.mm.default)
    node.args[1].prepend(node)
    return node


@breaks(Rule.WELL_FORMED, "has no type")
def untyped_node(graph):
    node = first(graph, aten.mm.default)
    del node.meta["zfx"]
    note_edit(node)
    return node


@breaks(Rule.WELL_FORMED, "effects are unknown")
def python_function(graph):
    node = first(graph, aten.mm.default)
    node.target = torch.mm
    return node


@breaks(Rule.WELL_FORMED, "belongs to forward, but stands in backward")
def phases_out_of_order(graph):
    node = first(graph, aten.mm.default, Phase.BACKWARD)
    annotate(node, phase=Phase.FORWARD)
    return node


@breaks(Rule.WELL_FORMED, "doesn't reach update")
def update_reads_an_activation(graph):
    return Cursor.before(first(graph, ops.grad_norm)).copy(first(graph, aten.sum.default))


@breaks(Rule.WELL_FORMED, "only in backward")
def tangent_in_forward(graph):
    return Cursor.before(first(graph, ops.results)).copy(first(graph, ops.tangent))


@breaks(Rule.WELL_FORMED, "takes 2 arguments")
def missing_argument(graph):
    node = first(graph, ops.all_gather)
    node.args = node.args[:1]
    return node


@breaks(Rule.WAIT, "reads allocate.* while all_gather.* is in flight")
def weight_read_before_its_wait(graph):
    return changed(first(graph, ops.unpack), 0, move_wait_down(first(graph, ops.all_gather)))


def move_wait_down(flight):
    wait = wait_of(flight)
    wait.replace_all_uses_with(flight.args[1])
    find(flight.graph, ops.results)[0].prepend(wait)
    return flight.args[1]


@breaks(Rule.WAIT, "itself, and not what its wait gives")
def value_in_flight_used(graph):
    return changed(first(graph, ops.unpack), 0, first(graph, ops.all_gather))


@breaks(Rule.WAIT, "complete already")
def waited_twice(graph):
    return repeat(first(graph, ops.wait))


@breaks(Rule.WAIT, "discards allocate.* while reduce_scatter")
def discard_in_flight(graph):
    reduction = first(graph, ops.reduce_scatter)
    discard = next(user for user in reduction.args[0].users if user.target is ops.discard)
    reduction.append(discard)
    return discard


@breaks(Rule.WAIT, "changes .* while offload", "offload", precision="bf16", **DISK)
def source_of_a_transfer_overwritten(graph):
    return Cursor.after(first(graph, ops.offload, role=Role.WEIGHT)).copy(first(graph, ops.cast))


@breaks(Rule.WAIT, "still in flight at the end of backward", "offload", stage=2, offload_optimizer="nvme")
def transfer_outlives_its_phase(graph):
    read = first(graph, ops.prefetch, Phase.BACKWARD)
    cursor = Cursor(first(graph, ops.state, Phase.UPDATE), Phase.BACKWARD)
    return cursor.start(ops.prefetch, read.args[0], cursor.copy(read.args[1]))


@breaks(Rule.WAIT, "the last step's all_gather", "shard_optimizer", stage=1)
def forward_ignores_the_last_steps_gather(graph):
    state = first(graph, ops.state)
    substitute(wait_of(state), state)
    retype(state, in_flight=False)
    return state


@breaks(Rule.DISCARDED, "after discard.* discarded")
def use_after_discard(graph):
    view = first(graph, ops.unpack)
    view.prepend(first(graph, ops.discard))
    return view


@breaks(Rule.DISCARDED, "uses t.* after")
def use_of_a_view_after_discard(graph):
    matmul = first(graph, aten.mm.default)
    matmul.prepend(first(graph, ops.discard))
    return matmul


@breaks(Rule.DISCARDED, "out of the phase")
def gathered_weight_saved_for_backward(graph):
    end = first(graph, ops.results)
    end.append(first(graph, ops.discard))
    return changed(end, 1, [first(graph, aten.t.default)])


@breaks(Rule.DISCARD_ONCE, "isn't discarded by the end of forward")
def never_discarded(graph):
    drop(first(graph, ops.discard))
    return first(graph, ops.allocate)


@breaks(Rule.DISCARD_ONCE, "has discarded")
def discarded_twice(graph):
    return repeat(first(graph, ops.discard))


@breaks(Rule.DISCARD_ONCE, "no temporary")
def state_discarded(graph):
    return changed(first(graph, ops.discard), 0, first(graph, ops.state))


@breaks(Rule.WRITTEN, "before all of it is written")
def gather_missing(graph):
    gather = first(graph, ops.all_gather)
    substitute(wait_of(gather), gather.args[1])
    drop(gather)
    return first(graph, ops.unpack)


@breaks(Rule.WRITTEN, "before all of it is written", "offload", offload_params="cpu")
def shard_not_fetched_before_its_gather(graph):
    drop(first(graph, ops.prefetch))
    return first(graph, ops.all_gather)


@breaks(Rule.REDUCE_ONCE, "has reduced")
def reduced_twice(graph):
    reduction = first(graph, ops.reduce_scatter)
    return Cursor.after(wait_of(reduction)).copy(reduction)


@breaks(Rule.REDUCE_ONCE, "leaves the gradient of layers.1 unwritten")
def never_reduced(graph):
    reduction = first(graph, ops.reduce_scatter)
    partial = reduction.args[0]
    drop(reduction)
    return partial


@breaks(Rule.REDUCE_ONCE, "without the gradient of layers.1.weight")
def gradient_lost(graph):
    changed(first(graph, ops.pack), 0, None)
    return graph.output_node()


@breaks(Rule.REDUCE_ONCE, "packs the gradient of layers.1.weight again")
def packed_twice(graph):
    return repeat(first(graph, ops.pack))


@breaks(Rule.REDUCE_ONCE, "hands over the gradient of .* again", "prune")
def handed_over_twice(graph):
    return repeat(first(graph, ops.gradient))


@breaks(Rule.REDUCE_ONCE, "and so does", "offload", offload_optimizer="cpu")
def offloaded_gradient_added_twice(graph):
    return repeat(first(graph, ops.accumulate))


@breaks(Rule.REDUCE_ONCE, "earlier micro-batches", "offload", **DISK)
def earlier_sum_on_disk_overwritten(graph):
    return changed(first(graph, ops.offload, tier=Tier.NVME), 0, first(graph, ops.accumulate).args[0])


@breaks(Rule.AVERAGE, "over 2 ranks by 1 in all")
def sum_in_place_of_the_mean(graph):
    return changed(first(graph, ops.reduce_scatter), 2, 1.0)


@breaks(Rule.AVERAGE, "by 0.25 in all", "offload", offload_optimizer="cpu")
def averaged_on_both_sides_of_a_transfer(graph):
    changed(first(graph, ops.reduce_scatter), 2, 0.5)
    return first(graph, ops.accumulate)


@breaks(Rule.TYPES, "the form whole, not shard")
def weight_unpacked_from_a_shard(graph):
    return changed(first(graph, ops.unpack), 0, first(graph, ops.state))


@breaks(Rule.TYPES, "the form partial on shard, not shard")
def sum_reduced_again(graph):
    reduction = first(graph, ops.reduce_scatter)
    return changed(reduction, 0, reduction.args[1])


@breaks(Rule.TYPES, "the dtype torch.float16, not torch.float32")
def gather_into_another_dtype(graph):
    retype(first(graph, ops.allocate), dtype=torch.float16)
    return first(graph, ops.all_gather)


@breaks(Rule.TYPES, "the dtype torch.float32, not torch.bfloat16", precision="bf16")
def master_of_16_bits(graph):
    master = first(graph, ops.state, role=Role.MASTER)
    retype(master, dtype=torch.bfloat16)
    return master


@breaks(Rule.TYPES, "the tier device, not cpu", "offload", offload_params="cpu")
def gather_from_the_host(graph):
    return changed(first(graph, ops.all_gather), 0, first(graph, ops.state))


@breaks(Rule.TYPES, "from cpu to device, which isn't one tier away", "offload", offload_params="cpu")
def transfer_the_wrong_way(graph):
    node = first(graph, ops.prefetch)
    node.target = ops.offload
    return node


@breaks(Rule.TYPES, "from nvme to device", "offload", **DISK)
def transfer_skips_a_tier(graph):
    return changed(first(graph, ops.prefetch, tier=Tier.DEVICE), 0, first(graph, ops.state))


@breaks(Rule.TYPES, "the bucket 0, not 1")
def gradient_of_another_bucket(graph):
    return changed(first(graph, ops.update), 1, first(graph, ops.grad_norm).args[0][1])


@breaks(Rule.TYPES, "which holds 0 to 8", "shard_optimizer", stage=1)
def piece_beyond_the_shard(graph):
    return changed(first(graph, ops.piece), 2, 16)


@breaks(Rule.TYPES, "computes on the flat buffer")
def compute_on_a_flat_buffer(graph):
    reduction = first(graph, ops.reduce_scatter)
    return Cursor.before(reduction).add(aten.neg.default, reduction.args[0], result=value_of(reduction.args[0]))


@breaks(Rule.TYPES, r"has float32\[2, 4\] for layers.1.weight")
def gradient_of_the_wrong_shape(graph):
    return changed(first(graph, ops.pack), 0, first(graph, aten.mm.default))


def made_whole(graph, role):
    state = first(graph, ops.state, role=role)
    retype(state, form=Form.WHOLE, span=None, shape=(16,))
    return state


@breaks(Rule.SHARDED, "keeps the weight of layers.0 whole at stage 3")
def weights_kept_whole(graph):
    return made_whole(graph, Role.WEIGHT)


@breaks(Rule.SHARDED, "keeps the gradient of layers.1 whole at stage 2", "shard_gradients", stage=2)
def gradients_kept_whole(graph):
    return made_whole(graph, Role.GRADIENT)


@breaks(Rule.SHARDED, "keeps the exp_avg of layers.0 whole at stage 1", "shard_optimizer", stage=1)
def moments_kept_whole(graph):
    return made_whole(graph, Role.MOMENT)


@breaks(Rule.UPDATE_ONCE, "updates .* again")
def updated_twice(graph):
    return repeat(first(graph, ops.update))


@breaks(Rule.UPDATE_ONCE, "leaves the new weight of layers.0 unwritten", "shard_gradients", stage=2, precision="bf16")
def master_never_cast(graph):
    cast = first(graph, ops.cast)
    piece = cast.args[1]
    drop(cast)
    return piece.args[0]


@breaks(Rule.UPDATE_ONCE, "no all_gather follows", "shard_optimizer", stage=1)
def new_shards_never_gathered(graph):
    drop(first(graph, ops.all_gather))
    return first(graph, ops.update)


@breaks(Rule.UPDATE_ONCE, "the norm of layers.1")
def norm_misses_a_bucket(graph):
    norm = first(graph, ops.grad_norm)
    changed(first(graph, ops.squared_norm), 0, norm.args[0][:1])
    return changed(norm, 0, norm.args[0][:1])


@breaks(Rule.UPDATE_ONCE, "changes the weight t.* in place")
def forward_changes_a_weight(graph):
    view = first(graph, aten.t.default)
    return Cursor.after(view).add(aten.zero_.default, view, result=value_of(view))


@breaks(Rule.SAME_ORDER, "where the collective was that of layers.0 in forward")
def gathers_swapped(graph):
    one, other = find(graph, ops.all_gather, phase=Phase.FORWARD)
    wait_of(one).prepend(one)
    return other


@breaks(Rule.SAME_ORDER, "sends mm.*, which is no bucket's buffer")
def activation_sent(graph):
    return changed(first(graph, ops.reduce_scatter), 0, first(graph, aten.mm.default))


@breaks(Rule.SAME_ORDER, "depends on size.*, which may differ between ranks")
def collective_depends_on_a_shape(graph):
    reduction = first(graph, ops.reduce_scatter)
    return changed(reduction, 2, Cursor.before(reduction).add(ops.size, "1 / 2"))


@breaks(Rule.SAME_ORDER, "outside the order")
def collective_of_torchs_own(graph):
    node = first(graph, aten.mm.default)
    return Cursor.after(node).add(torch.ops.c10d.barrier.default, node)


@pytest.mark.parametrize(("spoil", "rule", "words", "last", "options"), BREAKS)
def test_a_broken_rule_is_named_with_its_pass_and_node(spoil, rule, words, last, options):
    graph, setting, applied = right_graph(last, **options)
    graph = copy_graph(graph)
    summary = verify(graph, setting, applied)
    idle = verify(graph, setting, [*applied, "idle"], summary, take_edits(graph))
    assert idle is summary or find(graph, ops.loop, ops.deferred)
    culprit = spoil(graph)
    for edited in (None, take_edits(graph)):
        with pytest.raises(VerificationError) as caught:
            verify(graph, setting, [*applied, "mine"], summary, edited)
        message = str(pickle.loads(pickle.dumps(caught.value)))
        assert message.startswith(f'The pass mine broke the rule "{rule}": the node {culprit.name} (')
        assert re.search(words, message)


def random_edit(graph, choose):
    node, other = (choose([node for node in graph.nodes if node.op == "call_function"]) for _ in range(2))
    source = choose(node.all_input_nodes or [other])
    edits = [
        lambda: other.prepend(node),
        lambda: node.next.append(node),
        lambda: node.replace_input_with(source, other),
        lambda: node.replace_all_uses_with(other),
        lambda: node.update_arg(0, other),
        lambda: node.insert_arg(0, other),
        lambda: node.update_kwarg("out", other),
        lambda: setattr(node, "target", choose([aten.neg_.default, aten.alias.default, abs])),
        lambda: annotate(node, phase=choose(list(Phase))),
        lambda: annotate(node, result=info(other).result),
        lambda: Cursor.before(other).copy(node),
        lambda: added_after(other, aten.neg.default, node),
        lambda: erase([] if node.users else [node]),
    ]
    choose(edits)()


@pytest.mark.parametrize("last", ["prune", "prefetch"])
def test_checking_what_was_edited_gives_the_verdict_of_checking_all(last):
    right, setting, applied = right_graph(last, stage=3)

    def verdict(edited):
        try:
            return verify(graph, setting, [*applied, "mine"], summary, edited)
        except Exception as error:
            return type(error)

    for seed in range(200):
        graph = copy_graph(right)
        summary = verify(graph, setting, applied)
        random_edit(graph, random.Random(seed).choice)
        assert verdict(take_edits(graph)) == verdict(None), seed


def test_every_rule_has_a_graph_that_breaks_it():
    assert {case.values[1] for case in BREAKS} == set(Rule)


@pytest.mark.parametrize("options", [{"stage": 0}, {"stage": 1, "offload_optimizer": "cpu"}, {"stage": 3, **DISK}])
def test_skeletons_regions_and_forward_only_graphs_pass(options):
    trace, setting, _ = graph_after("trace", Chain(3), **options)
    assert find(rewrite(skeleton(setting.layout), setting.but(tangents=None)), ops.opaque)
    assert len(find(rewrite(trace, setting.but(owned=frozenset({1}))), ops.gradient)) == 2
    assert not find(rewrite(trace, setting.but(tangents=frozenset())), *ops.REDUCTIONS, phase=Phase.BACKWARD)


def added_after(node, target, *args):
    with node.graph.inserting_after(node):
        return node.graph.call_function(target, args)


def test_types_of_plain_fx_nodes_are_inferred():
    graph, *_ = graph_after("trace", batches="symbolic")
    matmul = first(graph, aten.mm.default)
    half = added_after(matmul, aten._to_copy.default, matmul)
    half.kwargs = {"dtype": torch.float16}
    rows = added_after(half, aten.sum.dim_IntList, half, [1], True)
    late = added_after(first(graph, ops.results), aten.neg.default, rows)
    infer_types(graph, "mine")
    symbol = value_of(matmul).symbolic_shape[0]
    assert [str(value_of(node)) for node in (half, rows)] == [f"float16[{symbol}, 4]", f"float16[{symbol}, 1]"]
    assert (rows.meta["zfx"].module, late.meta["zfx"].phase) == ("layers.0", Phase.BACKWARD)


def test_a_node_that_cannot_be_typed_says_why():
    graph, *_ = graph_after("trace", Lambda(lambda self, x: (x @ self.a).sum()))
    matmul = first(graph, aten.mm.default)
    added_after(matmul, aten.mm.default, matmul, matmul)
    with pytest.raises(VerificationError, match=r"The pass mine .* can't be typed \(.*\): add it with"):
        infer_types(graph, "mine")
