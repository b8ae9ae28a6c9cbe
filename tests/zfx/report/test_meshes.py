import json
import re
import statistics
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zfx
from tests.training import seeded
from tests.zfx.parallel.models import decoder, mixture
from tests.zfx.report.models import Stack
from tests.zfx.report.real_memory import growth_during, live_bytes
from zfx.engine.compiled_model import Engine
from zfx.runtime.device import huge_pages

COUNTERS = Path("/proc/self/io")
MLP_PLAN = {"up": "colwise", "down": "rowwise"}
SIZES = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 512}


def written():
    """By this process, to gloo's sockets among others."""
    dist.barrier()
    return int(re.search(r"wchar: (\d+)", COUNTERS.read_text())[1])


def measured_and_planned(make, length, mates, **options):
    before, tokens = live_bytes(), torch.arange(length)[None] % 50
    batch = {"input_ids": tokens, "labels": tokens}
    with mock.patch.object(huge_pages, "HUGE_PAGE", 1 << 62):
        model = seeded(make)
        planned = zfx.plan(model, batch, world_size=dist.get_world_size(), **options)
        optimizer = zfx.optim.AdamW(zfx.compile(model, **options).parameters())

        def step():
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        Engine.of(model).settle()
        peak, start = live_bytes() - before + growth_during(step), written()
        step()
        sent = written() - start
    explained = zfx.explain(model)
    assert (explained.peak_bytes, explained.wire_bytes) == (planned.peak_bytes, planned.wire_bytes)
    assert zfx.metrics(model)["tokens"] * mates == length
    return peak, sent, planned.peak_bytes, planned.wire_bytes


@pytest.mark.skipif(not COUNTERS.exists(), reason="the kernel doesn't count a process's writes")
@pytest.mark.parametrize(
    ("size", "make", "length", "options"),
    [
        (2, decoder(**SIZES), 512, {"mesh": {"context": 2}}),
        (
            4,
            mixture(**SIZES, moe_intermediate_size=128),
            128,
            {"mesh": {"shard": 2, "tensor": 2}, "expert_parallel": 2},
        ),
    ],
    ids=["context", "tensor and experts"],
)
def test_planned_bytes_and_peaks_are_those_of_real_ranks(ranks, size, make, length, options):
    found = ranks(size).run(measured_and_planned, make, length, mates=2, stage=3, **options)
    peaks, sent, (peak, *_), (wire, *_) = zip(*found, strict=True)
    assert peak == pytest.approx(max(peaks), rel=0.1)
    assert wire == pytest.approx(statistics.mean(sent), rel=0.05)


def planned(tmp_path, ranks, profile=None, model=None, **options):
    (path := tmp_path / "profile.json").write_text(json.dumps({"base": "h100"} | (profile or {})))
    inputs = (torch.empty(2, 64, 32),)
    return zfx.plan(model or Stack(depth=2), inputs, world_size=ranks, device=path, **{"stage": 3} | options)


@pytest.mark.parametrize(("ranks_per_node", "bandwidth"), [(2, 1e6), (1, 1e3)])
def test_compute_waits_for_an_exchange_on_the_link_that_its_axis_crosses(tmp_path, ranks_per_node, bandwidth):
    links = {"link_bandwidth": 1e6, "network_bandwidth": 1e3, "bandwidth_efficiency": 1}
    options = {"mesh": {"shard": 2, "tensor": 2}, "tp_plan": MLP_PLAN, "stage": 0}
    report = planned(tmp_path, 4, links | {"ranks_per_node": ranks_per_node}, Stack(depth=1), **options)
    forward = report._step.simulation.timeline.phases["forward"]
    assert forward[1] == pytest.approx(2 * 64 * 32 * 4 / bandwidth, rel=0.02)  # one all-reduce between two ranks
    assert "all_reduce along tensor" in str(report) and "of it for activations" in str(report)


def test_experts_on_all_ranks_send_tokens_and_no_weights():
    inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 8, dtype=torch.int64))
    small, large = (
        zfx.plan(mixture(num_hidden_layers=1, moe_intermediate_size=width)(), inputs, world_size=4, expert_parallel=4)
        for width in (16, 64)
    )
    assert small.wire_bytes == large.wire_bytes and "all_to_all along expert" in str(large)


def test_a_budget_counts_blocks_in_the_place_of_whole_weights(tmp_path):
    options = {"mesh": {"tensor": 4}, "tp_plan": MLP_PLAN, "accumulating": True, "model": Stack(depth=1)}
    peak = planned(tmp_path, 4, **options).peak_bytes
    report = planned(tmp_path, 4, memory_budget=peak, **options)
    assert report.peak_bytes <= peak and "recomputed" not in str(report)


@pytest.mark.parametrize("options", [{"mesh": {"context": 2}}, {"mesh": {"tensor": 2}, "tp_plan": MLP_PLAN}])
def test_an_opaque_model_is_planned_on_any_mesh(tmp_path, options):
    report = planned(tmp_path, 2, model=Stack(depth=2, gates=[1]), **options)
    assert [region.module for region in report.opaque] == ["layers.1"] and report.wire_bytes


def test_experts_that_run_eagerly_are_gathered_whole():
    model = mixture(num_hidden_layers=1, moe_intermediate_size=512)()
    model.set_experts_implementation("eager")
    inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 8, dtype=torch.int64))
    report = zfx.plan(model, inputs, world_size=2, stage=3, expert_parallel=2)
    experts = sum(parameter.nbytes for parameter in model.parameters() if parameter.dim() == 3)
    assert report.wire_bytes > 3 * experts / 2 and "Nothing is split along the expert axis" in str(report)
