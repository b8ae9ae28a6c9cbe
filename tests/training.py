"""Trains a model twice, through zfx on the calling rank and in plain PyTorch on the joined batch, and compares."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch import nn

import zfx
from zfx.engine.call_scope import RegionRun
from zfx.engine.compiled_model import Engine


def at_alternating_stages(*choices, stages=(2, 3)):
    """Each combination of the choices once. Each choice meets both stages if there is a second list of them."""
    combinations = itertools.product(*map(enumerate, choices))
    return [(*(value for _, value in picks), stages[sum(place for place, _ in picks) % 2]) for picks in combinations]


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Awkward(nn.Module):
    """Tied, frozen, unused, scalar and odd-sized parameters, and one with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7)) for _ in range(3)
        )
        self.gate = nn.Linear(7, 1)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[1][1].requires_grad_(False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = self.head(hidden * self.gate(hidden).sigmoid()) * self.temperature
        return {
            "loss": nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten()),
            "logits": logits,
        }


def tokens(generator, *_):
    return torch.randint(0, 11, (2, 5), generator=generator)


def own_loss(model, batch):
    return model(batch)["loss"]


def batch_for(make_batch, step, rank, micro=0):
    return make_batch(torch.Generator().manual_seed(step * 1000 + micro * 50 + rank), step, rank)


def seeded(make_model):
    torch.manual_seed(0)
    return make_model()


def assert_same_weights(model, reference, tolerance=2e-5, buffers=True):
    weights, expected = zfx.full_state_dict(model), reference.state_dict()
    assert list(weights) == list(expected)
    names = expected if buffers else dict(reference.named_parameters())
    torch.testing.assert_close(
        {name: weights[name] for name in names},
        {name: expected[name].cpu().to(weights[name].dtype) for name in names},
        atol=tolerance,
        rtol=tolerance,
    )


def check_parity(
    make_model=Awkward,
    make_batch=tokens,
    loss_of=own_loss,
    *,
    optimizer=("SGD", {"lr": 0.1, "momentum": 0.9}),
    family="zfx",
    clip=None,
    steps=3,
    micro_batches=1,
    no_sync=False,
    between=None,
    tolerance=2e-5,
    buffers=True,
    **options,
):
    """`between(model, step)` runs on both models before each step. Gives the compiled model."""
    mesh = options.get("mesh")
    mates = mesh.get("context", 1) * mesh.get("tensor", 1) if isinstance(mesh, dict) else 1
    rank, size = (number // mates for number in rank_and_size())
    reference, model = seeded(make_model), zfx.compile(seeded(make_model), **options)
    name, arguments = optimizer
    plain = getattr(torch.optim, name.removesuffix("8bit"))(reference.parameters(), **arguments)
    if family == "zfx":
        sharded = getattr(zfx.optim, name)(model.parameters(), **arguments, max_grad_norm=clip)
    else:
        sharded = getattr(torch.optim, name)(model.parameters(), **arguments)

    def loss_on(subject, step, rank, micro):
        torch.manual_seed(step * 1000 + micro * 50 + rank)
        return loss_of(subject, batch_for(make_batch, step, rank, micro)) / micro_batches

    for step in range(steps):
        for subject in (reference, model) if between else ():
            between(subject, step)
        for micro in range(micro_batches):
            losses = []
            for other in range(size):
                losses.append(loss_on(reference, step, other, micro))
                (losses[-1] / size).backward()
            with model.no_sync() if no_sync and micro + 1 < micro_batches else contextlib.nullcontext():
                loss = loss_on(model, step, rank, micro)
                loss.backward()
            torch.testing.assert_close(loss.cpu().float(), losses[rank].float(), atol=tolerance * 5, rtol=tolerance * 5)
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in reference.parameters()]
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or float("inf"))
        if clip and family == "torch":
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        plain.step()
        sharded.step()
        if family == "zfx":
            torch.testing.assert_close(sharded.grad_norm.cpu(), norm.float(), atol=tolerance * 5, rtol=tolerance * 5)
        plain.zero_grad()
        (sharded if step % 2 else model).zero_grad()
    assert_same_weights(model, reference, tolerance, buffers)
    return model


def parity(*args, **kwargs):
    """`check_parity` for `Ranks.run`, which can't send the model back."""
    check_parity(*args, **kwargs)


def opaque_regions(model):
    """The causes for which modules ran eagerly in the last call, by the module in which each lies."""
    return {cause.module: cause for cause in Engine.of(model).last_call.opaque.values()}


def compiled_regions(model):
    return {event.module for event in Engine.of(model).last_call.events if isinstance(event, RegionRun)}


def traces_made(model):
    engine = Engine.of(model)
    return sum(engine.trace_cache(entry).traces_made for entry in engine.interception.entries)
