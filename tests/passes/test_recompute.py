"""Recomputation saves less, and changes no gradient."""

import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

import zfx
from tests.training import rank_and_size, seeded
from tests.zfx.planning.budget.models import WIDTH, Stack, traced
from zfx.engine.compiled_model import Engine
from zfx.ir import ops
from zfx.ir.graph import find, value_of
from zfx.ir.values import Phase
from zfx.pipeline import rewrite

aten = torch.ops.aten


def rewritten(model, share):
    trace, setting = traced(model, (torch.zeros(32, WIDTH),), stage=2)
    return rewrite(trace, setting.but(strategy=replace(setting.strategy, recompute=share)))


def saved_bytes(graph):
    return sum(value_of(node).nbytes for node in find(graph, ops.results)[0].args[1])


def test_a_larger_share_saves_less_and_repeats_more():
    graphs = [rewritten(Stack(depth=12), share) for share in (0, 0.5, 1)]
    saved = [saved_bytes(graph) for graph in graphs]
    repeated = [len(find(graph, aten.gelu.default, phase=Phase.BACKWARD)) for graph in graphs]
    assert saved[1] < 0.65 * saved[0]
    assert saved[2] < 0.3 * saved[0]
    assert 0 == repeated[0] < repeated[1] < repeated[2] <= 12
    assert {len(find(graph, aten.gelu.default, phase=Phase.FORWARD)) for graph in graphs} == {12}


class Impure(Stack):
    """Random numbers, running statistics and in-place ops, none of which may happen twice."""

    def __init__(self):
        super().__init__(depth=6, dropout=0.3)
        for block in self.blocks[::2]:
            block.extend([nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)])


def same_gradients(make_model, stage):
    def run(share):
        model = zfx.compile(seeded(make_model), stage, bucket_size=40000)
        engine = Engine.of(model)
        engine.budget.strategy_for = lambda *_: replace(engine.setting.strategy, recompute=share)
        batch = torch.randn(32, WIDTH) + rank_and_size()[0]
        batch.requires_grad_()
        model(batch).backward()
        gradients = [parameter.grad.to_local() for parameter in model.parameters()]
        outcome = [batch.grad, *gradients, *model.buffers(), torch.rand(1)]
        return outcome, saved_bytes(engine.last_call.whole.compiled.latest.graph)

    (expected, all_saved), (outcome, saved) = run(0), run(1)
    torch.testing.assert_close(outcome, expected, atol=0, rtol=0)
    assert saved < all_saved


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("make_model", [functools.partial(Stack, depth=6), Impure], ids=["pure", "impure"])
def test_gradients_buffers_and_random_state_are_bitwise_the_same(ranks, make_model, stage):
    ranks(2).run(same_gradients, make_model, stage)
