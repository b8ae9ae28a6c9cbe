"""16-bit training: fp32 masters and sums, casts at the border, and fp16's loss scale."""

import collections
import functools
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.training import Awkward, batch_for, seeded, tokens
from zfx.engine.compiled_model import Engine
from zfx.options import LossScale


def loss_curve(family, **options):
    model = zfx.compile(seeded(Awkward), bucket_size=200, loss_scale=LossScale(initial=1024), **options)
    optimizer = (zfx.optim if family == "zfx" else torch.optim).AdamW(model.parameters(), lr=0.02)
    losses = []
    for step in range(20):
        losses.append(model(batch_for(tokens, step % 2, dist.get_rank()))["loss"])
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


@functools.cache
def exact_curve():
    return loss_curve("zfx", stage=0)


@pytest.mark.parametrize(
    ("precision", "grad_dtype", "family", "stage"),
    [
        *(("bf16", None, "zfx", stage) for stage in (1, 2, 3)),
        *(("bf16", "bf16", family, stage) for family, stage in [("zfx", 0), ("torch", 2), ("zfx", 3)]),
        *(("fp16", None, family, stage) for family, stage in [("torch", 0), ("zfx", 2), ("torch", 3)]),
    ],
)
def test_16_bits_follow_the_fp32_curve(ranks, stage, precision, grad_dtype, family):
    expected = ranks(2).run(exact_curve)[0]
    assert expected[-2] < expected[0] - 1
    curve = ranks(2).run(loss_curve, family, stage=stage, precision=precision, grad_dtype=grad_dtype)[0]
    assert curve == pytest.approx(expected, abs=0.05 if precision == "bf16" else 0.01, rel=0.02)


def small_terms(stage, no_sync, grad_dtype):
    model = zfx.compile(nn.Linear(1, 2, bias=False), stage=stage, precision="bf16", grad_dtype=grad_dtype)
    for term in [1.0] + [2.0**-9] * 255:
        with model.no_sync() if no_sync else torch.enable_grad():
            model(torch.tensor([[term]])).sum().backward()
    model(torch.tensor([[2.0**-9]])).sum().backward()
    return model.weight.grad.full_tensor().flatten().tolist()


@pytest.mark.parametrize(("stage", "no_sync"), [(0, True), (1, True), (1, False), (2, False), (3, False)])
def test_gradients_accumulate_in_fp32(ranks, stage, no_sync):
    assert ranks(2).run(small_terms, stage, no_sync, None) == [[1.5, 1.5]] * 2


def test_bf16_gradients_are_held_in_bf16(ranks):
    assert ranks(2).run(small_terms, 2, False, "bf16") == [[1.0, 1.0]] * 2


def test_a_model_loaded_in_bf16_gets_fp32_masters():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    zfx.compile(model)
    optimizer = zfx.optim.SGD(model.parameters(), lr=2.0**-12)
    for _ in range(64):
        output = model(torch.ones(1, 1, dtype=torch.bfloat16))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert output.dtype is torch.bfloat16
    assert zfx.full_state_dict(model)["weight"].item() == 1 - 2.0**-6


class Positional(nn.Module):
    def __init__(self, opaque):
        super().__init__()
        self.register_buffer("table", torch.linspace(0, 1, 4))
        self.first, self.norm, self.last, self.opaque = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1), opaque

    def forward(self, x):
        hidden = self.first(x) + self.table
        return nn.functional.linear(self.norm(hidden), self.last.weight) * (
            x.float().numpy().max() if self.opaque else 1
        )


@pytest.mark.parametrize("opaque", [False, True])
def test_inputs_are_cast_and_buffers_keep_their_dtype(opaque):
    reference, model = (
        seeded(lambda: Positional(opaque)),
        zfx.compile(seeded(lambda: Positional(opaque)), precision="bf16"),
    )
    for subject in (reference, model):
        output = subject(torch.eye(4))
        output.sum().backward()
    assert (output.dtype, model.table.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(model.first.weight.grad.detach(), reference.first.weight.grad, atol=0.05, rtol=0.05)


class Stashing(nn.Linear):
    def forward(self, x):
        self.stashed = super().forward(x)
        return self.stashed * 1


@pytest.mark.parametrize("kind", [nn.Linear, Stashing])
def test_fp16_keeps_gradients_that_would_underflow(kind):
    model = zfx.compile(kind(1, 1), precision="fp16")
    x = torch.ones(1, 1, requires_grad=True)
    output = model(x)
    loss = output.sum() * 2.0**-28
    (loss + (model.stashed.float().sum() * 2.0**-20 if kind is Stashing else 0)).backward()
    expected = 2.0**-28 + (2.0**-20 if kind is Stashing else 0)
    assert model.weight.grad.item() == pytest.approx(expected, rel=1e-3)
    assert x.grad.item() == pytest.approx(expected * model.weight.item(), rel=1e-2)


def in_a_cell():
    kept = None

    def put(value):
        nonlocal kept
        kept = value

    return put, lambda: kept


def in_a_new_global():
    def put(value):
        global KEPT
        KEPT = value

    return put, lambda: globals().pop("KEPT")


def in_an_attribute(owner, reach=lambda owner: lambda: owner):
    find = reach(owner)
    return lambda value: setattr(find(), "kept", value), lambda: owner.kept


def in_a_container(container):
    return lambda value: container.append(value), container.pop


HIDING_PLACES = {
    "cell": in_a_cell,
    "global": in_a_new_global,
    "weak reference": lambda: in_an_attribute(type("Trainer", (), {})(), weakref.ref),
    "slot": lambda: in_an_attribute(type("Record", (), {"__slots__": ("kept",)})()),
    "class": lambda: in_an_attribute(type("Registry", (), {})),
    "function": lambda: in_an_attribute(lambda: None),
    "deque": lambda: in_a_container(collections.deque()),
    "bound method": lambda: ((kept := []).append, kept.pop),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_fp16_scales_a_loss_that_eager_code_puts_aside(place):
    put, take = HIDING_PLACES[place]()
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].register_forward_hook(lambda module, args, output: put(output))
    zfx.compile(model, precision="fp16", loss_scale=LossScale(initial=256))(torch.ones(1, 1))
    take().sum().backward()
    assert model[0].weight.grad.item() == 1


def overflow_on_one_rank(stage, family):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("zfx").addHandler(handler)
    scale = LossScale(initial=64, window=2, hysteresis=1)
    model = zfx.compile(seeded(lambda: nn.Linear(3, 4)), stage=stage, precision="fp16", loss_scale=scale)
    reference = seeded(lambda: nn.Linear(3, 4))
    optimizer = (zfx.optim if family == "zfx" else torch.optim).Adam(model.parameters(), lr=0.1)
    plain = torch.optim.Adam(reference.parameters(), lr=0.1)
    scales = []
    for step in range(4):
        # Only the first row overflows, and only rank 0 holds it.
        weights = torch.tensor([1e9 if (step, dist.get_rank()) == (1, 1) else 1.0 + step, 1, 1, 1])
        (model(torch.ones(1, 3)) * weights).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 100)
        optimizer.step()
        optimizer.zero_grad()
        scales.append(Engine.of(model).store.scaler.scale.item())
        if step != 1:
            (reference(torch.ones(1, 3)) * weights).sum().backward()
            plain.step()
            plain.zero_grad()
    logging.getLogger("zfx").removeHandler(handler)
    assert scales == [64, 32, 32, 64]
    torch.testing.assert_close(zfx.full_state_dict(model), dict(reference.state_dict()))
    return sum("overflow" in message for message in messages)


@pytest.mark.parametrize("family", ["zfx", "torch"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(ranks, stage, family):
    assert ranks(2).run(overflow_on_one_rank, stage, family) == [1, 0]
