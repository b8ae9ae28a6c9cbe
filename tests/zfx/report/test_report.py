import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zfx
from tests.zfx.report.models import Stack
from zfx.errors import OptionError, ZfxError
from zfx.report.listing import changes


@pytest.fixture(scope="module")
def report():
    options = {
        "stage": 3,
        "precision": "bf16",
        "bucket_size": 9000,
        "offload_optimizer": "nvme",
        "offload_params": "cpu",
    }
    return zfx.plan(Stack(depth=12), (torch.randn(8, 32),), world_size=4, **options)


def op_names(module):
    return [getattr(node.target, "__name__", "") for node in module.graph.nodes]


def test_graphs_are_the_trace_and_then_each_pass(report):
    names = list(report.graphs)
    assert names[0] == "trace" and names.index("shard_optimizer") < names.index("shard_weights") < names.index(
        "offload"
    )
    assert all(isinstance(module, torch.fx.GraphModule) for module in report.graphs.values())
    added = {"all_gather", "wait", "discard", "reduce_scatter", "cast", "prefetch", "offload"}
    assert not added & set(op_names(report.graphs["trace"]))
    assert added <= set(op_names(report.graphs[names[-1]]))
    assert op_names(report.graphs["replicate"]).count("all_reduce") == 12


def test_the_text_fits_one_screen_and_counts_what_the_graph_holds(report):
    lines = str(report).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    for collective, count in (("all_gather", 24), ("reduce_scatter", 12)):
        assert [line.split()[1] for line in lines if line.startswith(collective)] == [str(count)]
    assert "exposed communication" in str(report)


def test_a_listing_narrows_to_a_module_and_the_buckets_that_serve_it(report):
    listing = report.listing(module="layers.1")
    modules = {line.rpartition("# ")[2] for line in listing.splitlines() if "# " in line}
    assert modules == {"layers.1", "layers.1.norm", "layers.1.up", "layers.1.down"}
    inner = report.listing(module="layers.1.up")
    assert inner.count("all_gather(") == 2 and "addmm(" in inner and "gelu(" not in inner


def test_a_diff_shows_what_its_pass_changed(report):
    lines = report.diff("shard_optimizer", module="layers.3").splitlines()
    assert sum(line.startswith("- all_reduce") for line in lines) == 1
    assert sum(line.startswith("+ reduce_scatter") for line in lines) == 1
    assert len(lines) < len(report.listing("shard_optimizer", module="layers.3").splitlines())


@given(st.lists(st.integers(0, 12), unique=True), st.lists(st.integers(0, 12), unique=True))
def test_changes_are_complete_and_fewest(before, after):
    marked = list(changes(before, after))
    assert [line for mark, line in marked if mark != "+"] == before
    assert [line for mark, line in marked if mark != "-"] == after
    common = {}
    for (i, old), (j, new) in itertools.product(enumerate(before), enumerate(after)):
        skipping = max(common.get((i - 1, j), 0), common.get((i, j - 1), 0))
        common[i, j] = common.get((i - 1, j - 1), 0) + 1 if old == new else skipping
    assert sum(mark == " " for mark, _ in marked) == max(common.values(), default=0)


def test_the_perfetto_trace_has_a_track_for_each_stream(report, tmp_path):
    report.save(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    offload = {"to_device", "to_host", "host", "update_read", "write"}
    assert set(tracks) == {"phase", "compute", "gather", "reduce"} | offload
    slices = {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for name, tid in tracks.items()}
    for track in slices.values():
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(track))
    buckets = [event for event in slices["gather"] + slices["reduce"] if event["name"] != "all_reduce"]  # the norm's
    assert sum(event["args"]["bytes"] for event in buckets) == report.wire_bytes
    assert max(sum(event["args"].values()) for event in events if event["ph"] == "C") == report.peak_bytes


def test_bad_requests_name_the_remedy(report, tmp_path):
    with pytest.raises(OptionError, match="use one of trace, "):
        report.diff("shard")
    with pytest.raises(OptionError, match=r"such as 'layers\.0"):
        report.listing(module="layer.0")
    with pytest.raises(OptionError, match=r"\.html, \.json"):
        report.save(tmp_path / "step.png")
    with pytest.raises(ZfxError, match="No such file or directory"):
        report.save(tmp_path / "absent" / "step.html")
    assert not list(tmp_path.iterdir())
