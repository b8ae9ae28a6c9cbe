import random

import numpy as np
import pytest
import torch

import zfx
from tests.training import rank_and_size
from tests.zfx.checkpoint.runs import ADAMW, SGD, Noisy, assert_weights, build, plain_weights, train, train_and_save
from zfx.engine.compiled_model import Engine
from zfx.options import LossScale


def go_on(model, optimizer, schedule):
    losses = []
    for step in range(2, 5):
        losses += train(model, optimizer, [step])
        schedule.step()
    scaler = Engine.of(model).store.scaler
    return losses, random.random(), np.random.rand(), scaler and scaler.state_dict()


def resumes_exactly(path, setup):
    def start(seed):
        model, optimizer = build(Noisy, seed=seed, **setup)
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed * 10 + rank_and_size()[0])
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)

    model, optimizer, schedule = start(0)
    train(model, optimizer, range(2))
    schedule.step()
    zfx.save(path, model, optimizer, schedule.state_dict())
    expected = go_on(model, optimizer, schedule)
    weights = zfx.full_state_dict(model)
    # Into a fresh run, and back into the one that went ahead.
    for subject in (start(1), (model, optimizer, schedule)):
        subject[2].load_state_dict(zfx.load(path, *subject[:2]))
        assert go_on(*subject) == expected
        assert_weights(subject[0], weights)


@pytest.mark.parametrize(
    "setup",
    [
        {"stage": 0, "optimizer": SGD},
        {"stage": 1, "family": "torch", "precision": "bf16"},
        {"stage": 2, "precision": "fp16", "loss_scale": LossScale(initial=2.0**18, window=2, hysteresis=1)},
        {"stage": 3, "precision": "bf16", "offload_optimizer": "nvme", "offload_params": "nvme"},
    ],
    ids=lambda setup: f"stage {setup['stage']}",
)
def test_the_same_layout_goes_on_bit_for_bit(ranks, tmp_path, setup):
    ranks(2).run(resumes_exactly, tmp_path / "saved", setup | {"offload_dir": tmp_path / "offload"})


def resume(path, stop, tolerance=3e-5, **setup):
    model, optimizer = build(seed=1, **setup)
    step = zfx.load(path, model, optimizer)["step"]
    train(model, optimizer, range(step, stop))
    assert_weights(model, plain_weights(stop, setup["optimizer"]), tolerance)
    zfx.save(path, model, optimizer, {"step": stop})


@pytest.mark.parametrize("optimizer", [ADAMW, SGD], ids=["AdamW", "SGD"])
def test_a_run_that_keeps_changing_its_layout_equals_plain_pytorch(ranks, tmp_path, optimizer):
    path = tmp_path / "saved"
    ranks(2).run(train_and_save, path, 1, optimizer=optimizer, stage=2)
    ranks(3).run(resume, path, 2, optimizer=optimizer, stage=3, family="torch")
    resume(path, 3, optimizer=optimizer, stage=1, offload_optimizer="cpu")
    ranks(2).run(resume, path, 4, optimizer=optimizer, stage=0, family="torch")
    ranks(3).run(resume, path, 5, optimizer=optimizer, stage=3, offload_optimizer="nvme", offload_dir=tmp_path)
    resume(path, 6, optimizer=optimizer, family="torch")
    ranks(2).run(resume, path, 7, optimizer=optimizer, stage=1)


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "NAdam", "ASGD", "Adagrad"])
def test_other_optimizers_resume_on_more_ranks(ranks, tmp_path, name):
    setup = {"optimizer": (name, {"lr": 0.01}), "family": "torch"}
    train_and_save(tmp_path, **setup)
    # Muon works in bf16, which magnifies rounding.
    ranks(2).run(resume, tmp_path, 3, 1e-3 if name == "Muon" else 3e-5, stage=3, **setup)
    resume(tmp_path, 4, 1e-3 if name == "Muon" else 3e-5, **setup)
