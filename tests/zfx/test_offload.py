"""Offloading changes where state lives, and no result."""

import contextlib

import pytest
import torch
from torch import nn

import zfx
from tests.training import at_alternating_stages, batch_for, parity, rank_and_size, seeded
from zfx.engine.compiled_model import Engine
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.ir.values import Tier
from zfx.options import LossScale

MODES = {
    "1, cpu": {"stage": 1, "offload_optimizer": "cpu"},
    "2, cpu": {"stage": 2, "offload_optimizer": "cpu"},
    "2, nvme": {"stage": 2, "offload_optimizer": "nvme"},
    "3, weights on cpu": {"stage": 3, "offload_params": "cpu"},
    "3, weights on nvme": {"stage": 3, "offload_params": "nvme"},
    "3, cpu": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
    "3, nvme": {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme"},
    "3, nvme and cpu": {"stage": 3, "offload_optimizer": "nvme", "offload_params": "cpu"},
    "3, cpu and nvme": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "nvme"},
}
MAIN_MODES = ["2, cpu", "3, nvme"]
IN_PIECES = {"staging_size": 4096, "bucket_size": 20000}


class Wide(nn.Module):
    """Buckets of several pieces, cut inside parameters. Some are tied, frozen, unused, scalar or of odd size."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(211, 45)
        self.up, self.norm, self.down = nn.Linear(45, 201), nn.LayerNorm(201), nn.Linear(201, 45)
        self.unused = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.tensor(0.3))
        self.norm.bias.requires_grad_(False)

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens))
        logits = hidden @ self.embed.weight.t() * self.gain
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())

    def mix(self, hidden):
        return hidden + self.down(self.norm(self.up(hidden)).tanh())


class Branching(Wide):
    def mix(self, hidden):
        return super().mix(hidden) if hidden.abs().sum() > 0 else hidden


def tokens(generator, *_):
    return torch.randint(0, 211, (2, 6), generator=generator)


def train(make_model=Wide, family="zfx", optimizer="AdamW", overflow_at=None, no_sync=False, **options):
    """Three clipped steps of two micro-batches. Gives the model, and its weights after each step."""
    rank, size = rank_and_size()
    model = zfx.compile(seeded(make_model), **IN_PIECES, **options)
    arguments = {"lr": 0.01} | ({"momentum": 0.9} if optimizer == "SGD" else {})
    if family == "zfx":
        optimizer = getattr(zfx.optim, optimizer)(model.parameters(), **arguments, max_grad_norm=0.5)
    else:
        optimizer = getattr(torch.optim, optimizer)(model.parameters(), **arguments)
    history = []
    for step in range(3):
        for micro in range(2):
            overflows = (step, micro, rank) == (overflow_at, 0, size - 1)
            with model.no_sync() if no_sync and not micro else contextlib.nullcontext():
                (model(batch_for(tokens, step, rank, micro)) * (1e9 if overflows else 0.5)).backward()
        if family == "torch":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        history.append(zfx.full_state_dict(model))
    return model, history


def same_as_without_offload(mode, folder, **options):
    _, expected = train(stage=max(mode["stage"], 2), **options)
    model, history = train(offload_dir=folder, **mode, **options)
    # The norm is summed piece by piece, so the clip factor may differ in its last bit.
    torch.testing.assert_close(history, expected, atol=2e-6, rtol=0)
    assert not torch.equal(history[0]["up.weight"], history[2]["up.weight"])
    if options.get("overflow_at"):
        torch.testing.assert_close(history[1], history[0], atol=0, rtol=0)

    engine = Engine.of(model)
    for state in engine.store.states:
        for kind, value in state.types.items():
            asked = mode.get("offload_params" if kind == "weight" else "offload_optimizer")
            assert value.tier is Tier(asked or "device")
    if whole := engine.last_call.whole:
        pieces = find(whole.compiled.latest.graph, ops.prefetch)
        assert len(pieces) > len(engine.layout.buckets)
    else:
        assert options["make_model"] is Branching


@pytest.mark.parametrize(("size", "mode"), [*((2, mode) for mode in MODES), *((1, mode) for mode in MAIN_MODES)])
def test_fp16_with_accumulation_clipping_and_an_overflow(ranks, tmp_path, size, mode):
    scale = LossScale(initial=256, hysteresis=1)
    ranks(size).run(same_as_without_offload, MODES[mode], tmp_path, precision="fp16", overflow_at=1, loss_scale=scale)


@pytest.mark.parametrize("mode", MODES)
def test_fp32_equals_plain_pytorch(ranks, tmp_path, mode):
    options = MODES[mode] | IN_PIECES | {"offload_dir": tmp_path, "clip": 0.5, "micro_batches": 2, "no_sync": True}
    ranks(2).run(parity, Wide, tokens, torch.nn.Module.__call__, **options)


VARIANTS = {
    "opaque": {"make_model": Branching, "precision": "bf16"},
    "opaque, overflow": {"make_model": Branching, "precision": "fp16", "overflow_at": 1, "loss_scale": LossScale(256)},
    "torch's AdamW": {"family": "torch", "precision": "bf16"},
    "torch's SGD, opaque": {"family": "torch", "optimizer": "SGD", "make_model": Branching},
    "bf16 gradients, no prefetch": {"optimizer": "SGD", "precision": "bf16", "grad_dtype": "bf16", "prefetch_depth": 0},
}


@pytest.mark.parametrize(("variant", "mode"), at_alternating_stages(VARIANTS, stages=MAIN_MODES))
def test_other_models_and_optimizers(ranks, tmp_path, mode, variant):
    ranks(2).run(same_as_without_offload, MODES[mode], tmp_path, **VARIANTS[variant])


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_without_a_process_group(tmp_path, mode):
    same_as_without_offload(MODES[mode], tmp_path, precision="bf16")


def edit_and_unfreeze(model, step):
    with torch.no_grad():
        model.up.weight.mul_(0.9)
    model.norm.bias.requires_grad_(step > 0)


@pytest.mark.parametrize("mode", MAIN_MODES)
def test_edits_between_steps_reach_the_offloaded_state(ranks, tmp_path, mode):
    options = MODES[mode] | IN_PIECES | {"offload_dir": tmp_path, "between": edit_and_unfreeze}
    ranks(2).run(parity, Wide, tokens, torch.nn.Module.__call__, **options)
