"""Bad input and failing ranks give a clear error on every rank, never a hang."""

import copy
import gc
import os
import pickle
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.ranks import fresh_ranks
from tests.training import Awkward, batch_for, check_parity, tokens
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError, ZfxError


def error_of(action, *args, **kwargs):
    with pytest.raises(ZfxError) as caught:
        action(*args, **kwargs)
    return str(caught.value)


def compile_with(per_rank, width=(3, 3)):
    model = nn.Linear(width[dist.get_rank()], 3)
    before = copy.deepcopy(model.state_dict())
    message = error_of(zfx.compile, model, **per_rank[dist.get_rank()])
    torch.testing.assert_close(model.state_dict(), before)
    assert type(model.weight) is nn.Parameter
    return message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stage": 4}, "Unknown stage 4"),
        ({"stage": True}, "Unknown stage True"),
        ({"precision": "fp8"}, "Unknown precision 'fp8'"),
        ({"offload_optimizer": "tape"}, "Unknown offload_optimizer 'tape'"),
        ({"offload_params": "cpu"}, "use stage 3"),
        ({"bucket_sise": 5}, "Did you mean bucket_size"),
        ({"timeout": -1}, "timeout must be"),
        ({"memory_budget": "lots"}, "amount of memory"),
        ({"passes": ["simplify"]}, "list of functions"),
    ],
)
def test_a_bad_option_on_one_rank_is_named_on_all(ranks, options, cause):
    assert all(cause in message for message in ranks(2).run(compile_with, [{}, options]))


def test_ranks_that_disagree(ranks):
    for message in ranks(2).run(compile_with, [{"stage": 2}, {"stage": 3}]):
        assert "the option stage: rank 0 has 2, and rank 1 has 3" in message
    for message in ranks(2).run(compile_with, [{}, {}], width=(3, 4)):
        assert "the model's weight" in message
        assert "[3, 4]" in message


def test_a_model_is_compiled_once_and_never_pickled():
    model = zfx.compile(nn.Sequential(nn.Linear(2, 2)))
    for subject in (model, model[0], nn.Sequential(model)):
        with pytest.raises(OptionError, match="compiled already"):
            zfx.compile(subject)
    assert "before zfx.compile" in error_of(pickle.dumps, model)


def test_parameters_from_before_or_after_compiling_never_train_in_silence():
    model = nn.Sequential(nn.Linear(2, 2))
    stale = model[0].weight
    zfx.compile(model)
    stale.sum().backward()
    assert model[0].weight.grad.tolist() == [[1, 1], [1, 1]]
    model(torch.ones(1, 2))
    model.append(nn.Linear(2, 2))
    assert "1.weight, 1.bias was added" in error_of(model, torch.ones(1, 2))


def start_from_rank_zero():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].running_mean.normal_()
    before = copy.deepcopy(dict(model.state_dict()))
    return before, zfx.full_state_dict(zfx.compile(model, stage=3)), zfx.full_state_dict(model, rank0_only=True)


def test_all_ranks_start_from_rank_zero(ranks):
    (first, whole, only), (_, other, nothing) = ranks(2).run(start_from_rank_zero)
    torch.testing.assert_close([whole, only, other], [first] * 3)
    assert nothing == {}


def skip_a_step():
    model = zfx.compile(Awkward(), stage=2)
    optimizer = zfx.optim.SGD(model.parameters(), lr=0.1)

    def train():
        for step in range(2):
            model(batch_for(tokens, step, 0))["loss"].backward()
            if (step, dist.get_rank()) != (0, 1):
                optimizer.step()
            optimizer.zero_grad()

    return error_of(train)


def test_a_step_that_one_rank_skips(ranks):
    for message in ranks(2).run(skip_a_step):
        assert "out of step: rank 0 is in optimizer.step()" in message


def recover_from_bad_batch(stage):
    def between(model, step):
        if step == 1 and dist.get_rank() == 1:
            with pytest.raises(IndexError):
                model(torch.full((2, 5), 99))
        elif step == 1:
            model(torch.full((2, 5), 1))

    check_parity(stage=stage, between=between, bucket_size=200)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_may_catch_an_error_in_forward_and_go_on(ranks, stage):
    ranks(2).run(recover_from_bad_batch, stage, timeout=30)


def test_gradients_of_a_failed_backward_can_be_cleared():
    model = zfx.compile(nn.Linear(2, 1, bias=False))
    x = torch.ones(1, 2, requires_grad=True)
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    model.zero_grad()
    model(torch.ones(1, 2)).sum().backward()
    assert model.weight.grad.tolist() == [[1, 1]]


def lose_a_rank(how, stage):
    model = zfx.compile(Awkward(), stage=stage, bucket_size=200)
    loss = model(batch_for(tokens, 0, 0))["loss"]
    zfx.compile(nn.Linear(1, 1), stage=3, timeout=2)  # It holds for all models, and mustn't cut tracing short.
    if dist.get_rank() == 0:
        message = error_of(loss.backward)
        assert how != "stalls" or "Timed out" in message
        assert "can't go on" in error_of(model, batch_for(tokens, 0, 0))
        return message
    if how == "dies in a reduction":
        Engine.of(model).store.channels["reduce", ("shard",)].exchange = lambda *args, **kwargs: os._exit(1)
        loss.backward()
    time.sleep(5 if how == "stalls" else 0)
    os._exit(1)


@pytest.mark.parametrize(
    ("how", "stage", "where"),
    [
        ("dies", 3, "the backward of the model"),
        ("stalls", 2, "the backward of the model"),
        ("dies in a reduction", 2, "the reduce_scatter of gate"),
    ],
)
def test_a_lost_rank_is_an_error_that_says_where(how, stage, where):
    with fresh_ranks(2) as group:
        message, _ = group.run(lose_a_rank, how, stage, may_die=True, timeout=60)
    assert where in message
    assert "timeout" in message


def live_tensors():
    gc.collect()
    return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())


def build_and_drop():
    counts = []
    for _ in range(5):
        engine = weakref.ref(Engine.of(check_parity(stage=3, offload_optimizer="cpu", steps=1)))
        counts.append((live_tensors(), threading.active_count(), len(os.listdir("/proc/self/task"))))
        assert engine() is None
    return counts


def test_building_and_dropping_models_leaks_nothing(ranks):
    for counts in ranks(2).run(build_and_drop):
        assert len(set(counts[1:])) == 1


def many_steps():
    model = zfx.compile(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), stage=3, precision="fp16", bucket_size=20)
    optimizer = zfx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    counts = []
    for step in range(500):
        (model(torch.ones(2, 4)).sum() / 1e3).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (50, 499):
            counts.append((live_tensors(), len(gc.get_objects())))
    return counts


def test_500_steps_hold_memory_flat(ranks):
    for (tensors, objects), (later_tensors, later_objects) in ranks(2).run(many_steps):
        assert later_tensors <= tensors + 4
        assert later_objects < objects + 200
