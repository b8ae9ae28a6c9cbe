from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.zfx.report.models import Stack
from zfx.ir.cost import CostModel
from zfx.ir.roofline import flops_of
from zfx.ir.values import Phase, StreamName, Tier
from zfx.options import Options
from zfx.planning.simulate import Kind, simulate
from zfx.report.planner import Planner

INSTANT = 1e30
ONLY_ARITHMETIC = CostModel(memory_bandwidth=INSTANT, launch_seconds=0, link_bandwidth=INSTANT, link_latency=0)


def planned(model, inputs, ranks=4, **options):
    options = Options(bucket_size=9000, **options)
    return Planner(model, (inputs,), options, ranks, "cpu").step(options.stage, accumulating=False)


def under(step, **rates):
    return simulate(step.rewritten, step.setting.but(cost=replace(ONLY_ARITHMETIC, **rates)))


def counted_by_torch(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Stack(), (8, 32)),
        (nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, 4, 1), nn.ConvTranspose2d(4, 5, 2, 2)), (2, 3, 9, 9)),
    ],
)
def test_with_free_links_and_memory_a_step_is_its_arithmetic(model, shape):
    simulation = under(planned(model, torch.randn(shape), stage=3))
    assert simulation.seconds == pytest.approx(counted_by_torch(model, torch.randn(shape)) / CostModel().flops_32bit)
    assert simulation.exposed_seconds == pytest.approx(0)


def test_fused_attention_costs_the_plain_one_and_its_scores_again():
    model, x = nn.TransformerEncoderLayer(32, 4, 32, dropout=0, batch_first=True), torch.randn(2, 16, 32)
    with sdpa_kernel(SDPBackend.MATH):
        plain = counted_by_torch(model, x)
    assert sum(map(flops_of, planned(model, x).rewritten.nodes)) == plain + 2 * 2 * 16 * 16 * 32


@pytest.mark.parametrize("stage", range(4))
def test_with_free_compute_a_step_is_its_time_on_the_wire(stage):
    simulation = under(planned(Stack(), torch.randn(8, 32), stage=stage), flops_32bit=INSTANT, link_bandwidth=1e6)
    assert simulation.seconds == pytest.approx(simulation.wire_bytes / 1e6, abs=2e-5)  # and the norm
    assert simulation.exposed_seconds == pytest.approx(simulation.seconds)


def test_prefetching_hides_gathers_and_costs_memory():
    steps = [planned(Stack(depth=12), torch.randn(512, 32), stage=3, prefetch_depth=depth) for depth in (0, 2)]
    serial, overlapped = (under(step, link_bandwidth=1e9) for step in steps)
    assert serial.exposed_seconds == pytest.approx(serial.wire_bytes / 1e9, rel=0.01)
    assert overlapped.exposed_seconds < serial.exposed_seconds / 8
    assert serial.seconds - serial.exposed_seconds == pytest.approx(overlapped.seconds - overlapped.exposed_seconds)
    assert overlapped.peak_bytes > serial.peak_bytes


def test_updated_weights_are_gathered_behind_the_next_forward():
    timeline = under(planned(Stack(depth=12), torch.randn(512, 32), stage=1), link_bandwidth=1e9).timeline
    gathers = timeline.tasks[StreamName.GATHER]
    assert len(gathers) == 12 and gathers[-1].stop < timeline.phases[Phase.FORWARD][1]
    assert timeline.stalls[StreamName.GATHER] == pytest.approx(gathers[0].stop)


def test_views_are_free_and_activations_die_at_their_last_use():
    class Chain(nn.Linear):
        def forward(self, x):
            for _ in range(10):
                x = x.t().sin().view(1000, 1000).max(x).sort(0).values
            return x

    series = planned(Chain(1, 1), torch.randn(1000, 1000)).simulation.memory.on_device[Kind.ACTIVATIONS]
    # At the peak: the input, sort's argument, its values and its 8-byte indices. The output lives on.
    assert (max(series), series[-1]) == (5 * 4_000_000, 2 * 4_000_000)


def test_a_sum_on_disk_is_read_back_only_when_accumulating():
    step = planned(Stack(), torch.randn(8, 32), offload_optimizer="nvme")
    first, later = (simulate(step.rewritten, step.setting, accumulating=flag) for flag in (False, True))
    extra = later.transfers[Tier.NVME, Tier.CPU].nbytes - first.transfers[Tier.NVME, Tier.CPU].nbytes
    assert extra == first.memory.state[Kind.GRADIENTS, Tier.NVME] > 0
