"""Before and after, for the passes that spread a step over ranks."""

import pytest

from tests.passes.graphs import Chain, graph_after, listing
from zfx.ir import ops
from zfx.ir.graph import find, value_of

REDUCING = (ops.accumulate, *ops.REDUCTIONS, ops.wait)


def sharded_state(graph):
    return {node.args[0] for node in find(graph, ops.state) if value_of(node).form == "shard"}


def test_replicate_averages_each_bucket():
    assert listing(graph_after("precision", stage=0, ranks=4)[0], "backward", REDUCING) == "accumulate:1 accumulate:0"
    graph, *_ = graph_after("replicate", stage=0, ranks=4)
    assert listing(graph, "backward", REDUCING) == "all_reduce:1 wait:1 all_reduce:0 wait:0"
    assert [node.args[2] for node in find(graph, ops.all_reduce)] == [0.25, 0.25]
    assert sharded_state(graph) == set()


def test_shard_optimizer_gathers_new_weights_behind_the_next_forward():
    graph, *_ = graph_after("shard_optimizer", stage=1, precision="bf16")
    assert listing(graph, "forward") == "wait:0 t mm wait:1 t mm sum results"
    assert listing(graph, "backward", REDUCING) == "reduce_scatter:1 wait:1 reduce_scatter:0 wait:0"
    assert (
        listing(graph, "update")
        == "squared_norm all_reduce wait grad_norm update:0 cast:0 all_gather:0 update:1 cast:1 all_gather:1"
    )
    assert sharded_state(graph) == {"master", "exp_avg"}


def test_shard_gradients_changes_what_is_kept_and_not_what_is_sent():
    before, after = (graph_after(name, stage=2)[0] for name in ("shard_optimizer", "shard_gradients"))
    assert sharded_state(after) - sharded_state(before) == {"gradient"}
    assert listing(after, "backward") == listing(before, "backward")


def test_shard_weights_gathers_a_bucket_for_as_long_as_it_is_read():
    graph, *_ = graph_after("shard_weights", stage=3)
    layers = [f"allocate:{i} all_gather:{i} wait:{i} t mm discard:{i}" for i in (0, 1)]
    assert listing(graph, "forward") == f"{layers[0]} {layers[1]} sum results"
    assert listing(graph, "backward", [ops.all_gather]) == "all_gather:1"  # The input needs no gradient.
    assert listing(graph, "update") == "squared_norm all_reduce wait grad_norm update:0 update:1"
    assert sharded_state(graph) == {"weight", "gradient", "exp_avg"}


def test_shard_weights_leaves_resident_buckets_whole():
    graph, *_ = graph_after("shard_weights", stage=3, strategy={"resident": frozenset({1})})
    gathers = [listing(graph, phase, [ops.all_gather]) for phase in ("forward", "backward", "update")]
    assert gathers == ["all_gather:0", "", "all_gather:1"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prefetch_depth": 0}, "all_gather:0 wait:0 all_gather:1 wait:1 all_gather:2 wait:2"),
        ({"prefetch_depth": 1}, "all_gather:0 all_gather:1 wait:0 all_gather:2 wait:1 wait:2"),
        ({"prefetch_depth": 9}, "all_gather:0 all_gather:1 all_gather:2 wait:0 wait:1 wait:2"),
        ({"prefetch_size": 16}, "all_gather:0 all_gather:1 wait:0 all_gather:2 wait:1 wait:2"),
    ],
)
def test_prefetch_starts_gathers_ahead(options, expected):
    graph, *_ = graph_after("prefetch", Chain(3), stage=3, **options)
    assert listing(graph, "forward", [ops.all_gather, ops.wait]) == expected
