"""No rank returns to the user's code, where it may enter a collective, while another still needs it."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.ranks import fresh_ranks
from tests.training import opaque_regions, seeded
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.runtime.comm.rank_sync import RankSync

PATHS = ("graph", "eager root", "eager body", "no weights")


class Body(nn.Sequential):
    def forward(self, x, eager):
        if eager:
            x = x * bool(x.detach().numpy().any())
        return super().forward(x).tanh()


class Paths(nn.Module):
    """Its body makes the same collectives whether it is the whole graph or a region before an eager, tied head."""

    def __init__(self):
        super().__init__()
        self.body = Body(*(nn.Linear(4, 4) for _ in range(5)))

    def forward(self, x, path="graph"):
        if path == "no weights":
            return x.square().mean()
        if path == "eager root":
            x = x * bool(x.detach().numpy().any())
        return (self.body(x, path == "eager body") @ self.body[0].weight).square().mean()


def pair_of_models(stage):
    return zfx.compile(seeded(Paths), stage=stage, bucket_size=20, timeout=20), seeded(Paths)


def batch():
    return torch.full((2, 4), 1.0 + dist.get_rank(), requires_grad=True)


def metrics():
    dist.all_reduce(torch.ones(1))


def assert_mean_gradients(model, plain):
    for parameter, expected in zip(model.parameters(), plain.parameters(), strict=True):
        mean = torch.zeros_like(expected) if expected.grad is None else expected.grad / 2
        dist.all_reduce(mean)
        gradient = torch.zeros_like(mean) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient, mean)
    model.zero_grad()
    plain.zero_grad()


def mix_paths(stage):
    model, plain = pair_of_models(stage)
    for paths in itertools.combinations_with_replacement(PATHS, 2):
        path, x = paths[dist.get_rank()], batch()
        with torch.no_grad():
            torch.testing.assert_close(model(x, path), plain(x, path))
        metrics()
        torch.testing.assert_close(torch.autograd.grad(model(x, path), x), torch.autograd.grad(plain(x, path), x))
        metrics()
        loss = model(x, path)
        assert bool(opaque_regions(model)) == path.startswith("eager")
        metrics()
        loss.backward()
        metrics()
        plain(x, path).backward()
        assert_mean_gradients(model, plain)


def use_other_models(stage):
    (first, plain_first), (second, plain_second) = pair_of_models(stage), pair_of_models(stage)
    for one, other in ((first, second), (plain_first, plain_second)):
        losses = one(batch()), other(batch())
        metrics()
        sum(losses[: 1 + dist.get_rank()]).backward()
        metrics()
    assert_mean_gradients(first, plain_first)
    assert_mean_gradients(second, plain_second)


def call_more_often(stage):
    model, plain = pair_of_models(stage)
    for subject in (model, plain):
        sum(subject(batch()) for _ in range(1 + 2 * dist.get_rank())).backward()
        metrics()
    assert_mean_gradients(model, plain)
    for reentrant, subject in itertools.product((False, True), (model, plain)):
        checkpoint(subject, batch(), PATHS[dist.get_rank()], use_reentrant=reentrant).backward()
        metrics()
    assert_mean_gradients(model, plain)


def fail_on_one_rank(stage):
    model, plain = pair_of_models(stage)
    fails = dist.get_rank() == 1
    for path in PATHS[:3]:
        with pytest.raises(RuntimeError) if fails else contextlib.nullcontext():
            model(torch.ones(2, 3) if fails else batch(), path)
        metrics()
        # The first call's backward comes after the error.
        between = model(batch(), path).expand(2, 4).clone()
        between.register_hook(lambda gradient: 1 / 0 if fails else None)
        with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
            model(between, path).backward()
        metrics()
        model.zero_grad()
    for subject in (model, plain):
        subject(batch()).backward()
    assert_mean_gradients(model, plain)


@pytest.mark.parametrize(
    ("script", "stage"),
    [
        *itertools.product([mix_paths, use_other_models, call_more_often, fail_on_one_rank], [2, 3]),
        *itertools.product([use_other_models, fail_on_one_rank], [0]),
    ],
)
def test_a_script_may_run_its_own_collectives_between_calls(ranks, script, stage):
    ranks(2).run(script, stage)


def fail_in_a_reduction(error):
    model = pair_of_models(2)[0]

    def fail(*args, **kwargs):
        raise error

    if dist.get_rank() == 1:
        Engine.of(model).store.channels["reduce", ("shard",)].scratch = fail
    with pytest.raises((ZfxError, type(error))) as caught:
        model(batch()).backward()
    metrics()  # Both are still alive.
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("error", [RuntimeError("bad kernel"), torch.OutOfMemoryError("no memory")])
def test_a_local_error_is_not_blamed_on_the_others_who_stop_at_once(error):
    with fresh_ranks(2) as group:
        (_, others), (kind, own) = group.run(fail_in_a_reduction, error)
    assert "Lost contact" in others
    assert "Timed out" not in others
    assert str(error) in own
    assert "Lost contact" not in own
    assert issubclass(kind, type(error))


def give_up_among_many():
    """Beyond 8 ranks a round has several hops, and a rank may wait for one that is not the cause."""
    sync = RankSync(dist.new_group())
    sync.together("a first round")
    for odd_one in range(dist.get_world_size()):
        assert not sync.vote(1, 1, int(dist.get_rank() == odd_one), "a vote")
    dist.barrier()
    if dist.get_rank() == 3:
        sync.give_up(RuntimeError("its own cause"))
    with pytest.raises(ZfxError, match="its own cause" if dist.get_rank() == 3 else "Lost contact"):
        sync.together("a second round")
    dist.barrier()


def test_all_of_many_ranks_hear_at_once_that_one_gave_up():
    with fresh_ranks(9) as group:
        group.run(give_up_among_many)
