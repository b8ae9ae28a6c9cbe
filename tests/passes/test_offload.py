"""Graphs before and after `offload` and `late_waits`. Every one has also passed the verifier."""

import pytest
import torch
from torch import nn

from tests.zfx.planning.budget.models import Stack, traced
from zfx.ir import ops
from zfx.ir.graph import copy_graph, find, find_on_buckets, op_name, phase_of, value_of
from zfx.ir.values import Phase, Role, Tier
from zfx.pipeline import rewrite, rewrite_steps
from zfx.planning.simulate import simulate

SHOWN = (*ops.ASYNCHRONOUS, ops.wait, ops.accumulate, ops.update, ops.cast)


def around(name, model=None, **options):
    """One weight, whose shard is two pieces long."""
    model = model or nn.Linear(128, 128, bias=False)
    trace, setting = traced(model, (torch.zeros(2, 128),), precision="bf16", staging_size=4096, **options)
    graphs = {name: copy_graph(graph) for name, graph in rewrite_steps(trace, setting.but(moments=0))}
    return list(graphs.values())[list(graphs).index(name) - 1], graphs[name]


def story(graph, phase, waits=False):
    def word(node):
        is_transfer = node.target in ops.TRANSFERS
        return f"{value_of(node.args[0]).tier}>{value_of(node).tier}" if is_transfer else op_name(node)

    return " ".join(
        word(node) for node in find_on_buckets(graph, *SHOWN, phase=phase) if waits or node.target is not ops.wait
    )


def test_gradients_go_to_the_host_and_weights_come_back_in_pieces():
    before, after = around("offload", stage=2, offload_optimizer="cpu")
    assert story(before, Phase.BACKWARD) == "reduce_scatter"
    assert story(after, Phase.BACKWARD) == "reduce_scatter" + " device>cpu accumulate" * 2
    assert story(before, Phase.UPDATE) == "update cast all_gather"
    assert story(after, Phase.UPDATE) == "update cast cpu>device " * 2 + "all_gather"
    assert [(value_of(node).tier, value_of(node).span) for node in find(after, ops.update)] == [
        (Tier.CPU, (0, 4096)),
        (Tier.CPU, (4096, 8192)),
    ]


@pytest.mark.parametrize(("tier", "path"), [("cpu", "cpu>device "), ("nvme", "nvme>cpu cpu>device ")])
def test_weights_are_fetched_ahead_of_their_gather(tier, path):
    before, after = around("offload", stage=3, offload_params=tier)
    assert story(before, Phase.FORWARD) == "all_gather"
    assert story(after, Phase.FORWARD) == path * 2 + "all_gather"


def test_an_update_on_disk_reads_one_piece_ahead_and_writes_no_gradient_back():
    _, after = around("offload", stage=3, offload_optimizer="nvme", offload_params="nvme")
    assert story(after, Phase.BACKWARD) == "reduce_scatter" + " device>cpu nvme>cpu accumulate cpu>nvme" * 2
    assert story(after, Phase.UPDATE) == " ".join(["nvme>cpu"] * 4 + ["update cast cpu>nvme cpu>nvme"] * 2)
    assert {value_of(node).role for node in find(after, ops.offload, phase=Phase.UPDATE)} == {Role.WEIGHT, Role.MASTER}


def test_staging_memory_does_not_grow_with_the_tensor():
    def staging(rows):
        options = {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme", "staging_size": 4096}
        trace, setting = traced(nn.Linear(128, rows, bias=False), (torch.zeros(2, 128),), **options)
        return simulate(rewrite(trace, setting), setting).peak_bytes_in(Tier.CPU)

    assert staging(512) == staging(1024) > 0


def test_late_waits_lets_a_copy_run_behind_the_next_update():
    before, after = around("late_waits", stage=2, offload_optimizer="cpu")
    assert story(before, Phase.UPDATE, waits=True) == "update cast cpu>device wait " * 2 + "all_gather"
    assert story(after, Phase.UPDATE, waits=True) == "update cast cpu>device " * 2 + "wait wait all_gather"


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_late_waits_leaves_as_many_reductions_behind_as_the_prefetch_depth(depth):
    def most_in_flight(graph):
        under_way, most = set(), 0
        for node in (node for node in graph.nodes if phase_of(node) is Phase.BACKWARD):
            if node.target is ops.reduce_scatter:
                under_way.add(node)
            elif node.target is ops.wait:
                under_way.discard(node.args[0])
            elif node.target is ops.pack:
                most = max(most, len(under_way))
        return most

    before, after = around("late_waits", Stack(128), stage=2, bucket_size=140000, prefetch_depth=depth)
    assert (most_in_flight(before), most_in_flight(after)) == (0, depth)
