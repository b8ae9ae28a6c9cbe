"""The search, judged by the simulator on whole, verified graphs."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import zfx
from tests.zfx.planning.budget.models import WIDTH, Stack, traced
from zfx.budget import BudgetError, choose
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.ir.values import Phase
from zfx.pipeline import rewrite
from zfx.planning.budget.candidates import placements, thrifts
from zfx.planning.budget.search import Search
from zfx.planning.simulate import simulate

SIZES = {"precision": "bf16", "bucket_size": 40000}
BATCH = (torch.zeros(128, WIDTH),)
AMPLE = 1 << 40


def within(setting, budget):
    return setting.but(options=replace(setting.options, memory_budget=budget))


def simulated(trace, setting):
    return simulate(rewrite(trace, setting), setting, accumulating=True)


def smallest_budget(trace, setting):
    with pytest.raises(BudgetError) as caught:
        choose(trace, within(setting, 1))
    assert f"{caught.value.smallest} bytes" in str(caught.value)
    return caught.value.smallest


@pytest.mark.parametrize(
    ("world_size", "options"),
    [
        (1, {"stage": 2, "offload_optimizer": "nvme"}),
        (2, {"stage": 0}),
        (8, {"stage": 3}),
        (2, {"stage": "auto", "offload_optimizer": "cpu", "offload_params": "cpu"}),
    ],
)
def test_a_plan_fits_and_more_memory_is_never_slower(world_size, options):
    trace, setting = traced(Stack(), BATCH, world_size, **SIZES, **options)
    least = smallest_budget(trace, setting)
    with pytest.raises(BudgetError):
        choose(trace, within(setting, least - 1))
    times = []
    for budget in (least, *(int(least * factor) for factor in (1.15, 1.5)), AMPLE):
        step = simulated(trace, choose(trace, within(setting, budget))[0])
        assert step.peak_bytes <= budget
        times.append(step.seconds)
    assert all(later <= earlier * (1 + 1e-6) for earlier, later in itertools.pairwise(times))
    assert times[-1] < times[0]


def test_the_search_agrees_with_simulating_every_candidate_in_full():
    trace, setting = traced(Stack(depth=3), BATCH, 4, stage="auto", offload_optimizer="cpu", **SIZES)
    setting = within(setting, AMPLE)
    strategies = [thrift.applied_to(p) for p in placements(setting) for thrift in thrifts(setting, False)]
    steps = {strategy: simulated(trace, setting.but(strategy=strategy)) for strategy in strategies}
    peaks = sorted({step.peak_bytes for step in steps.values()})
    for budget in peaks[:: len(peaks) // 3]:
        search = Search(trace, within(setting, budget))
        fastest = min(step.seconds for step in steps.values() if step.peak_bytes <= budget)
        assert math.isclose(steps[search.decide()[0]].seconds, fastest, rel_tol=1e-6)
        for strategy, price in search.prices.items():
            assert price.peak == steps[strategy].peak_bytes
            assert math.isclose(price.seconds, steps[strategy].seconds, rel_tol=1e-6)


def test_an_ample_budget_keeps_weights_whole_and_offloads_nothing():
    options = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu", "memory_budget": "1GiB"}
    report = zfx.plan(Stack(), (torch.zeros(8, WIDTH),), world_size=4, **SIZES, **options)
    graph = list(report.graphs.values())[-1].graph
    assert not find(graph, *ops.TRANSFERS)
    assert len(find(graph, ops.all_gather)) == len(find(graph, ops.all_gather, phase=Phase.UPDATE)) == 4
    assert "4 of 4 buckets kept whole" in " ".join(str(report).split())


def test_a_short_budget_offloads_only_some_buckets():
    trace, setting = traced(Stack(), (torch.zeros(8, WIDTH),), 1, stage=2, offload_optimizer="nvme", **SIZES)
    plenty = simulated(trace, choose(trace, within(setting, AMPLE))[0]).peak_bytes
    chosen, notes = choose(trace, within(setting, int(plenty * 0.85)))
    assert chosen.strategy.offloaded_optimizer == {3}
    assert "optimizer state of 1 of 4 buckets on nvme" in notes[0]
    assert "A faster plan" in notes[2]


def test_without_a_budget_the_stage_follows_the_devices_memory():
    trace, setting = traced(Stack(depth=8), (torch.zeros(8, WIDTH),), 8, stage="auto", **SIZES)
    stages = [
        choose(trace, setting.but(cost=replace(setting.cost, memory_bytes=n)))[0].strategy.stage for n in (AMPLE, 1)
    ]
    assert stages == [1, 3]


def test_only_strategies_with_a_place_for_the_users_pass_are_tried():
    def unchanged(graph, setting):
        return graph

    unchanged.after = "prefetch"
    trace, setting = traced(Stack(), BATCH, stage="auto", passes=[unchanged], **SIZES)
    assert choose(trace, within(setting, AMPLE))[0].strategy.stage == 3
