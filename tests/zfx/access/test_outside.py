"""Gradients that reach a parameter outside its model's forward are averaged over ranks like any other."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import rank_and_size, seeded
from tests.zfx.access.common import run
from zfx.engine.compiled_model import Engine
from zfx.options import LossScale


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(4, 4), nn.Linear(4, 5, bias=False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.layer(x).tanh()


class FusedLoss(torch.autograd.Function):
    """Makes its gradients in forward, chunk by chunk, in buffers like its inputs."""

    @staticmethod
    def forward(ctx, hidden, weight):
        assert weight.dtype == hidden.dtype and weight.data_ptr()
        loss, ctx.to_weight = 0, torch.zeros_like(weight)
        for chunk in hidden.split(1):
            logits = chunk @ weight.t()
            loss = loss + logits.float().square().sum() / 2
            ctx.to_weight += logits.t() @ chunk
        ctx.save_for_backward(hidden, weight)
        return loss

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient * torch.mm(hidden, weight.t()).mm(weight), gradient * ctx.to_weight


def head(hidden, weight):
    return nn.functional.linear(hidden, weight).float().square().sum()


class FunctionalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.gradients, loss = torch.func.grad_and_value(lambda h, w: head(h, w.to(h.dtype)), (0, 1))(hidden, weight)
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * each for each in ctx.gradients)


def in_chunks(model, hidden, reentrant):
    def loss(chunk):
        return model.head(chunk).float().sum() + head(chunk, model.head.weight)

    # The second call's backward begins before the first's chunk is recomputed.
    first = checkpoint(loss, hidden, use_reentrant=reentrant)
    return first + checkpoint(loss, model(torch.ones(1, 4)), use_reentrant=reentrant)


def sharded(method):
    return lambda p: method(p) if isinstance(p, DTensor) else p


whole = sharded(lambda p: p.full_tensor())
replicated = sharded(lambda p: p.redistribute(placements=[Replicate()]).to_local())
ROADS = {
    "function": lambda m, h, old, rank: FusedLoss.apply(h, m.head.weight),
    "function on one rank": lambda m, h, old, rank: FusedLoss.apply(h, m.head.weight) if rank else h.sum(),
    "function on an old reference": lambda m, h, old, rank: FusedLoss.apply(h, old["head.weight"]),
    "torch.func in a function": lambda m, h, old, rank: FunctionalLoss.apply(h, m.head.weight),
    "reentrant chunks": lambda m, h, old, rank: in_chunks(m, h, True),
    "chunks": lambda m, h, old, rank: in_chunks(m, h, False),
    "old reference": lambda m, h, old, rank: head(h, old["head.weight"]) * old["scale"],
    "full_tensor": lambda m, h, old, rank: head(h.float(), whole(m.head.weight)) * whole(m.scale),
    "redistribute": lambda m, h, old, rank: head(h.float(), replicated(m.head.weight)),
    "to_local": lambda m, h, old, rank: h.sum() + sharded(DTensor.to_local)(m.head.weight).square().sum(),
    "any op": lambda m, h, old, rank: h.sum() + m.head.weight.cos().cumsum(0)[rank + 1].sum() * m.scale.tanh(),
    "penalty on one rank": lambda m, h, old, rank: h.sum() + sum(p.abs().sum() for p in m.parameters() if rank),
    "distance": lambda m, h, old, rank: sum((p - 2 * p.detach().clone()).square().sum() for p in m.parameters()),
    "converted": lambda m, h, old, rank: head(h, m.head.weight.to(h.dtype)),
    "copied": lambda m, h, old, rank: head(h.double(), m.head.weight.clone().double()),
    "lookup": lambda m, h, old, rank: (nn.functional.embedding(torch.tensor([rank, 4]), m.head.weight) * h[0]).sum(),
    "checkpoint": lambda m, h, old, rank: checkpoint(head, h, m.head.weight, use_reentrant=False),
    "reentrant checkpoint": lambda m, h, old, rank: checkpoint(head, h, m.head.weight, use_reentrant=True),
}


def gradients_by(road, model, old, ranks):
    model.zero_grad()
    for micro in range(2):
        with model.no_sync() if hasattr(model, "no_sync") and micro == 0 else contextlib.nullcontext():
            for rank in ranks:
                x = torch.randn(2 + rank, 4, generator=torch.Generator().manual_seed(rank + 5 * micro))
                (ROADS[road](model, model(x), old, rank) / len(ranks)).backward()
    return {name: None if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}


def take_all_roads(options):
    (rank, size), model, reference = rank_and_size(), seeded(Body), seeded(Body)
    old = dict(model.named_parameters())
    zfx.compile(model, bucket_size=8, loss_scale=LossScale(initial=64), **options)
    optimizers = zfx.optim.SGD(model.parameters(), lr=0.01), torch.optim.SGD(reference.parameters(), lr=0.01)
    tolerance = {"bf16": 6e-2, "fp16": 1e-2}.get(options.get("precision"), 1e-5)
    for road in ROADS:
        got = gradients_by(road, model, old, [rank])
        expected = gradients_by(road, reference, dict(reference.named_parameters()), range(size))
        torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, msg=f"{road}: {{}}".format)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(zfx.full_state_dict(model), dict(reference.state_dict()), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (0, {"precision": "bf16"}),
        (2, {"stage": 0}),
        (2, {"stage": 1, "precision": "fp16"}),
        (2, {"stage": 2, "precision": "bf16", "offload_optimizer": "cpu"}),
        (2, {"stage": 3}),
    ],
    ids=str,
)
def test_every_road_gives_the_mean_gradient(ranks, size, options):
    run(ranks, size, take_all_roads, options)


class Holder(Body):
    def forward(self, x):
        head, scale = self.held()
        return FusedLoss.apply(super().forward(x), head) + (self.layer.bias * scale).sum()


def hold_within_forward(options):
    gradients = []
    for ranks in ([dist.get_rank()], [0, 1]):
        model = seeded(Holder)
        model.held = lambda pair=(model.head.weight, model.scale): pair
        if len(ranks) == 1:
            zfx.compile(model, loss_scale=LossScale(initial=64), **options)
        for rank in ranks:
            (model(torch.full((2, 4), rank + 0.5)) / len(ranks)).backward()
        gradients.append([whole(parameter.grad) for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("options", [{"stage": 2, "precision": "fp16"}, {"stage": 3}], ids=str)
def test_references_that_forward_holds_train(ranks, options):
    ranks(2).run(hold_within_forward, options)


def count_rounds(stage):
    counts = []
    for layers in (2, 20):
        model = zfx.compile(nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)]), stage=stage)
        agreement = Engine.of(model).world.sync
        before = agreement.rounds
        sum(p.pow(2).sum() for p in model.parameters()).backward()
        counts.append(agreement.rounds - before)
        torch.testing.assert_close(model[1].bias.grad.full_tensor(), 2 * model[1].bias.detach().full_tensor())
    assert counts[0] == counts[1]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_penalty_communicates_once_for_each_bucket(ranks, stage):
    ranks(2).run(count_rounds, stage)


def fail_in_backward():
    model = zfx.compile(seeded(Body))
    failing = torch.ones(1, 4, requires_grad=True) * 1
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        head(failing, model.head.weight).backward()
    model.zero_grad()
    (model.head.weight * dist.get_rank()).sum().backward()
    assert torch.equal(model.head.weight.grad.full_tensor(), torch.full((5, 4), 0.5))


def test_a_failed_backward_leaves_no_gradient_behind(ranks):
    ranks(2).run(fail_in_backward)
