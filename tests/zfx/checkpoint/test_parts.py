"""Several optimizers, and frozen weights that are left out."""

from pathlib import Path

import pytest
import torch
from torch import nn

import zfx
from tests.zfx.checkpoint.runs import assert_weights
from zfx.checkpoint import CheckpointError

FIXTURE = Path(__file__).with_name("formats") / "2-parts"


def build(stage=None, width=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False).requires_grad_(False), nn.Linear(4, 3))
    model[0] = model[0] if width == 4 else nn.Linear(width, 4, bias=False).requires_grad_(False)
    model = model if stage is None else zfx.compile(model, stage=stage)
    return model, [torch.optim.Muon([model[1].weight], lr=0.1), torch.optim.AdamW([model[1].bias], lr=0.1)]


def step(model, optimizers):
    model(torch.eye(4)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def write_fixture(path):
    model, optimizers = build(3)
    step(model, optimizers)
    zfx.save(path, model, optimizers, exclude_frozen=True)


def resume(path):
    (plain, plain_optimizers), (model, optimizers) = build(), build(2)
    with pytest.raises(CheckpointError, match="saved with 2, not 1"):
        zfx.load(path, model, optimizers[0])
    with pytest.raises(CheckpointError, match=r"lacks 0\.weight"):
        zfx.load(path, build(2, width=5)[0])
    zfx.load(path, model, optimizers[::-1])
    for subject in [(plain, plain_optimizers), (plain, plain_optimizers), (model, optimizers)]:
        step(*subject)
    assert_weights(model, plain.state_dict(), 1e-5)


def test_muon_with_adamw_resumes_without_the_frozen_weights(ranks, tmp_path):
    ranks(2).run(write_fixture, tmp_path)
    assert not any(b"model/0.weight" in file.read_bytes() for file in tmp_path.rglob("*.safetensors"))
    ranks(2).run(resume, tmp_path)


def test_such_a_checkpoint_of_format_2_still_resumes():
    resume(FIXTURE)
