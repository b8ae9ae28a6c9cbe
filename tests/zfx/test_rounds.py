"""What keeping ranks in step costs, and that a rank may break a habit at any time."""

import contextlib
import itertools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.training import check_parity, seeded
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.runtime.comm.rounds import hops


@pytest.mark.parametrize("ranks", [2, 3, 8, 9, 32, 65, 100, 512, 4096])
def test_a_round_reaches_every_rank_in_logarithmic_hops(ranks):
    heard_from = {0}
    for distances in hops(ranks):
        heard_from |= {(far + earlier) % ranks for far in distances for earlier in heard_from}
    assert len(heard_from) == ranks
    assert len(hops(ranks)) == math.ceil(math.log2(ranks) / 3)
    assert max(map(len, hops(ranks))) <= 7


class Layers(nn.Module):
    """Runs the layers of `path`, in that order."""

    def __init__(self, depth=4, eager=True):
        super().__init__()
        self.layers, self.eager = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth)), eager

    def forward(self, x, path):
        if self.eager:
            x = x + 0 * random.Random().random()
        for index in path:
            x = nn.functional.linear(x, self.layers[index].weight, self.layers[index].bias if index else None).tanh()
        return x.square().mean()


def steady_rounds(stage, eager, family, depth):
    model = zfx.compile(seeded(lambda: Layers(depth, eager)), stage=stage, bucket_size=20)
    engine, optimizer = Engine.of(model), (zfx if family == "zfx" else torch).optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        before = engine.world.sync.blocking_rounds, engine.world.sync.rounds
        model(torch.ones(2, 4), tuple(range(depth))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(engine.layout.buckets) == depth and bool(engine.last_call.opaque) == eager
    return engine.world.sync.blocking_rounds - before[0], engine.world.sync.rounds - before[1]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_steady_step_waits_for_at_most_two_rounds_whatever_its_buckets(ranks, stage, eager):
    few, many = (ranks(2).run(steady_rounds, stage, eager, "zfx", depth) for depth in (2, 8))
    assert few == many and few[0] == few[1]
    assert few[0][0] == (2 if eager and stage == 3 else 1)


@pytest.mark.parametrize(("stage", "eager", "blocking"), [(2, True, 2), (3, False, 2), (3, True, 3)])
def test_torchs_optimizers_have_no_norm_behind_which_to_agree_on_the_step(ranks, stage, eager, blocking):
    assert [waits for waits, _ in ranks(2).run(steady_rounds, stage, eager, "torch", 8)] == [blocking] * 2


HABIT = (0, 1, 2)
BREAKS = [(0, 2), (2, 1, 0), (0, 1, 2, 3), (3,), (0, 1)]


def break_habits(eager, **options):
    """Every fifth step, when the habit has formed, one rank or all take another path."""
    size = dist.get_world_size()
    breaks = list(itertools.product(BREAKS, ([size - 1], range(size))))[
        :: 1 if eager and options["stage"] == 3 and size == 2 else 3
    ]

    def make_batch(generator, step, rank):
        path, who = breaks[step // 5]
        return torch.randn(2, 4, generator=generator), path if step % 5 == 4 and rank in who else HABIT

    def loss_of(model, batch):
        loss = model(*batch)
        if hasattr(model, "no_sync"):
            dist.all_reduce(torch.ones(1))  # It would hang if a rank had left another behind.
        return loss

    decaying = ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1})  # It tells a zero gradient from none.
    arguments = {"optimizer": decaying, "clip": 0.5, "steps": 5 * len(breaks), "bucket_size": 20, "timeout": 30}
    check_parity(lambda: Layers(eager=eager), make_batch, loss_of, **arguments, **options)


@pytest.mark.parametrize(
    ("size", "eager", "options"),
    [
        (2, True, {"stage": 3}),
        (2, False, {"stage": 3, "offload_optimizer": "nvme", "offload_params": "cpu"}),
        (2, True, {"stage": 1, "micro_batches": 2, "no_sync": True}),
        (2, True, {"stage": 2, "family": "torch", "offload_optimizer": "cpu"}),
        (4, True, {"stage": 3, "mesh": {"replicate": 2, "shard": 2}, "micro_batches": 2, "no_sync": True}),
    ],
)
def test_ranks_that_break_a_habit_still_train_as_one_process(ranks, size, eager, options):
    ranks(size).run(break_habits, eager, **options)


def skip_a_step(stage):
    model = zfx.compile(seeded(Layers), stage=stage, timeout=30)
    optimizer = zfx.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.ones(2, 4), HABIT).backward()
        before = zfx.full_state_dict(model) if step == 5 else None
        with pytest.raises(ZfxError, match="out of step") if step == 4 else contextlib.nullcontext():
            zfx.full_state_dict(model) if step == 4 and dist.get_rank() else optimizer.step()
        optimizer.zero_grad()
    assert Engine.of(model).store.updates == 5
    return before


@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_that_went_ahead_alone_changes_nothing(ranks, stage):
    first, second = ranks(2).run(skip_a_step, stage)
    plain = seeded(Layers)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(4):
        plain(torch.ones(2, 4), HABIT).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close([dict(first), dict(second)], [dict(plain.state_dict())] * 2)
