"""What scripts do with their weights around the training step, as they would under DDP."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim import swa_utils

import zfx
from tests.ranks import fresh_ranks
from tests.training import assert_same_weights, batch_for, own_loss, tokens
from tests.zfx.access.common import pair, trainable
from tests.zfx.access.test_reads import each_stage, step, trained_pair
from zfx.errors import CollectiveError
from zfx.runtime.memory.moment_store import MomentStore

BATCH = batch_for(tokens, 0, 0)


def assert_close(got, expected, options):
    tolerance = 5e-2 if "precision" in options else 1e-5
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, check_dtype=False)


def assert_runs_alike(model, reference, options):
    with torch.no_grad():
        assert_close(model(BATCH)["logits"], reference(BATCH)["logits"], options)


def copy_the_model(options, reads):
    model, reference = trained_pair(options)
    if reads:
        average = swa_utils.AveragedModel(model)
        average.update_parameters(model)
        plain = pickle.loads(pickle.dumps(copy.deepcopy(model))).double().float()
        assert plain.head.weight is plain.embed.weight and not hasattr(plain, "no_sync")
        plain.load_state_dict(plain.state_dict())
        assert_runs_alike(average, reference, options), assert_runs_alike(plain, reference, options)
    if reads and options["stage"] < 3:
        plain = trainable()
        for ours, theirs in zip(plain.parameters(), model.parameters(), strict=True):
            ours.data = theirs.data.clone()
        assert_runs_alike(plain, reference, options)


def step_by_hand(options, reads):
    model, reference = pair(options)
    own_loss(model, BATCH).backward(), own_loss(reference, BATCH).backward()
    for parameter in (*model.parameters(), *reference.parameters()):
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad
    if reads:
        assert_close(model.embed.weight.tolist(), reference.embed.weight.tolist(), options)
        assert_runs_alike(model, reference, options)


def swap_weights(options, reads):
    (model, first), (twin, _) = pair(options), pair(options)
    shadow = [parameter.detach().clone() for parameter in model.parameters()]
    optimizers = {subject: zfx.optim.SGD(subject.parameters(), lr=0.1) for subject in (model, twin)}
    for subject in (model, twin):
        step(subject, optimizers[subject])
    if reads:
        backup = [parameter.detach().clone() for parameter in model.parameters()]
        for values in (shadow, backup):
            for parameter, value in zip(model.parameters(), values, strict=True):
                parameter.data.copy_(value)
            if values is shadow:
                assert_runs_alike(model, first, options)
    dist.barrier()
    for subject in (model, twin):
        step(subject, optimizers[subject], 1)
    torch.testing.assert_close(zfx.full_state_dict(model), zfx.full_state_dict(twin))


def edit_a_little_many_times(options, reads):
    model, reference = pair(options)
    for _ in range(150):
        model.embed.weight.data.mul_(1.001), reference.embed.weight.data.mul_(1.001)
    if reads:
        assert_close(model.embed.weight.tolist(), reference.embed.weight.tolist(), options)


def use_own_collectives(options, reads):
    model, reference = trained_pair(options)
    total = model.embed.weight.detach().sum()
    dist.all_reduce(total)
    assert_close(total.item(), 2 * reference.embed.weight.sum().item(), options)
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        dist.broadcast(parameter.data, 1)
        dist.all_reduce(parameter.data, async_op=True).wait()
        expected.data *= 2
    assert_same_weights(model, reference, tolerance=0)


def all_habits(options):
    with mock.patch("zfx.engine.refresh.SECONDS_TO_REFRESH", 0.1):
        for habit in (copy_the_model, step_by_hand, swap_weights, edit_a_little_many_times, use_own_collectives):
            habit(options, reads=options["stage"] == 3 or dist.get_rank() == 0)
            dist.barrier()


@each_stage
def test_habits_work_as_under_ddp(ranks, options):
    ranks(2).run(all_habits, options, timeout=90)


def run_out_of_memory_for_moments():
    model = pair({"stage": 2})[0]
    if dist.get_rank():
        MomentStore.buffer = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError if dist.get_rank() else CollectiveError):
        step(model, zfx.optim.AdamW(model.parameters()))


def test_a_rank_without_room_for_moments_stops_the_others():
    with fresh_ranks(2) as group:
        group.run(run_out_of_memory_for_moments, timeout=40)
