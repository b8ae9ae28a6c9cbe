"""Tiles, the budget's choices and activations on the host, on real ranks and in the planner."""

import copy
from unittest import mock

import pytest
import torch

import zfx
from tests.passes.test_tile import Transformer
from tests.zfx.report import real_memory
from zfx.budget import BudgetError
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.graph import find, is_tensor_flight
from zfx.ir.values import Phase
from zfx.runtime import operations

ROWS = 2000
SHAPE = {"layers": 3, "width": 64, "intermediate_size": 512, "vocab_size": 4096}


def least_budget(model, batch, **options):
    with pytest.raises(BudgetError) as refusal:
        zfx.plan(model, batch, memory_budget=1 << 16, **options)
    return refusal.value.smallest


def trains_alike(options, is_tight):
    plain = Transformer("eager", depth=3)
    batch = plain.inputs(torch.Generator().manual_seed(0), ROWS)
    budget = least_budget(plain, (batch,), world_size=2, **options) if is_tight else 1 << 30
    model = zfx.compile(copy.deepcopy(plain), memory_budget=budget, **options)
    for each, optimizers in ((plain, torch.optim), (model, zfx.optim)):
        optimizer = optimizers.SGD(each.parameters(), lr=0.1)
        for _ in range(2):
            each(batch).backward(), optimizer.step(), optimizer.zero_grad()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.full_tensor(), expected)
    graph = Engine.of(model).last_call.whole.compiled.latest.graph
    repeats = find(graph, torch.ops.aten.silu.default, phase=Phase.BACKWARD)
    return bool(repeats), bool(find(graph, ops.loop)), any(map(is_tensor_flight, find(graph, ops.offload)))


def test_a_budget_undoes_checkpoints_or_tiles_and_offloads(ranks):
    options = {"stage": 2, "offload_activations": "cpu"}
    assert ranks(2).run(trains_alike, options, False)[0] == (False, False, False)
    assert ranks(2).run(trains_alike, options, True)[0] == (False, True, True)


def test_other_tiers_are_refused_for_activations():
    with pytest.raises(OptionError, match="offload_activations 'nvme'"):
        zfx.compile(Transformer(), offload_activations="nvme")


class HiddenHostMemory(operations.Move):
    """On the CPU the profiler would count the host's copy as the device's."""

    def __init__(self, source, device, to_host):
        if to_host:
            self._source = source
            self.result = torch.frombuffer(bytearray(source.nbytes), dtype=source.dtype).view(source.shape)
        else:
            super().__init__(source, device, to_host)


def peaks(shape, tokens, **options):
    with mock.patch.object(operations, "Move", HiddenHostMemory):
        return real_memory.compare(shape, tokens, checkpointing=True, **options)


@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "offload_activations": "cpu"}], ids=str)
def test_planned_peaks_are_the_measured_ones(ranks, options):
    for measured, planned, explained in ranks(2).run(peaks, SHAPE, (32, 128), **options):
        assert planned == explained == pytest.approx(measured, rel=0.1)
        assert measured < 32 * 128 * SHAPE["vocab_size"] * 4
