"""Code that can't be traced runs eagerly, in as small a region as possible, and gives plain PyTorch's result."""

import functools
import inspect
import random
import weakref
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import at_alternating_stages, check_parity, compiled_regions, opaque_regions, rank_and_size, seeded
from zfx.runtime.memory.arena import new_block

WIDTH = 8
CALLS = {"count": 0}


class Block(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.quirk, self.calls, self.seen = quirk, 0, []

    def forward(self, x):
        hidden = self.inner(x).tanh()
        return x + self.outer(self.quirk(self, hidden) if self.quirk else hidden)


class Stack(nn.Module):
    def __init__(self, quirk=None, in_root=False, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(Block(quirk if index == 1 and not in_root else None) for index in range(depth))
        self.quirk, self.calls, self.seen = quirk if in_root else None, 0, []

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return (self.quirk(self, x) if self.quirk else x).square().mean()


def reads_a_value(module, x):
    return x / max(x.abs().max().item(), 1e-3)


def branches_on_data(module, x):
    return x * 2 if x.sum() > 0 else x.sin()


def selects_by_data(module, x):
    return x + x[x > 0].sum() / 100


def hides_its_read(module, x):
    try:
        return x * float(x.detach().mean())
    except Exception:
        return x


def draws_in_python(module, x):
    return x * random.random()


def draws_in_numpy(module, x):
    return x * numpy.random.rand()


def counts(module, x):
    module.calls += 1
    return x / module.calls


def records(module, x):
    module.seen.append(x.detach())
    return x / len(module.seen)


def counts_globally(module, x):
    CALLS["count"] += 1
    return x


def reseeds(module, x):
    torch.manual_seed(5)
    return x + torch.rand_like(x)


QUIRKS = [
    reads_a_value,
    branches_on_data,
    selects_by_data,
    hides_its_read,
    draws_in_python,
    draws_in_numpy,
    counts_globally,
]


def vectors(generator, step=0, rank=0):
    return torch.randn(3, WIDTH, generator=generator)


def call(model, x):
    random.seed(x.sum().item())
    numpy.random.seed(random.getrandbits(30))
    return model(x)


def train_with_quirk(quirk, in_root, stage):
    model = check_parity(functools.partial(Stack, quirk, in_root), vectors, call, stage=stage, bucket_size=150)
    return opaque_regions(model), compiled_regions(model)


@pytest.mark.parametrize(("quirk", "in_root", "stage"), at_alternating_stages(QUIRKS, [False, True]))
def test_only_the_module_with_the_quirk_is_opaque(ranks, quirk, in_root, stage):
    (opaque, compiled), _ = ranks(2).run(train_with_quirk, quirk, in_root, stage)
    lines, first = inspect.getsourcelines(quirk)
    file, _, line = opaque["" if in_root else "blocks.1"].source.rpartition(":")
    assert file == __file__
    assert first < int(line) < first + len(lines)
    inside = {"blocks.1"} if in_root else {"blocks.1.inner", "blocks.1.outer"}
    assert compiled == {"blocks.0", "blocks.2", "blocks.3"} | inside


@pytest.mark.parametrize("quirk", [counts, records, reseeds])
def test_side_effects_happen_once_for_each_call(quirk):
    model = check_parity(functools.partial(Stack, quirk), vectors, call, stage=3, steps=5, bucket_size=150)
    assert model.blocks[1].calls == (5 if quirk is counts else 0)
    assert [type(x) for x in model.blocks[1].seen] == [torch.Tensor] * (5 if quirk is records else 0)


def test_a_hook_records_real_activations_and_compiling_resumes_without_it():
    reference, model = seeded(Stack), zfx.compile(seeded(Stack), stage=3, bucket_size=150)
    x, seen = vectors(torch.Generator()), []
    model(x).backward()
    handles = [m.blocks[2].inner.register_forward_hook(lambda m, i, out: seen.append(out)) for m in (reference, model)]
    for subject in (reference, model):
        subject.zero_grad()
        (subject(x) + seen[-1].sum()).backward()
    assert len(seen) == 2
    torch.testing.assert_close([p.grad.detach() for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert "blocks.2.inner" in compiled_regions(model)
    handles[1].remove()
    model(x)
    assert not opaque_regions(model)


def test_a_cache_that_is_filled_once_does_not_keep_the_model_opaque():
    def caches(module, x):
        if not hasattr(module, "ramp"):
            module.ramp = torch.arange(WIDTH)
        return x * module.ramp / WIDTH

    assert not opaque_regions(check_parity(functools.partial(Stack, caches), vectors, call))


class Experts(nn.Module):
    """Each rank's batch picks its own experts, and nobody picks the last."""

    def __init__(self):
        super().__init__()
        self.first, self.experts, self.last = Block(), nn.ModuleList(Block() for _ in range(5)), Block()

    def forward(self, x, route):
        x = self.first(x)
        for choice in route.tolist():
            x = self.experts[choice](x)
        return self.last(x).square().mean()


class ByShape(Experts):
    """Traceable, but each rank's graph has other parameters."""

    def forward(self, x, route):
        return self.last(self.experts[len(route)](self.first(x))).square().mean()


ROUTES = {
    "different experts": lambda step, rank: [(step + rank) % 4],
    "one rank skips": lambda step, rank: [1, 2][: 2 * (rank == step % 2)],
    "different orders": lambda step, rank: [0, 1, 2, 3][:: 1 - 2 * (rank % 2)],
    "different counts": lambda step, rank: [2] * (1 + 2 * rank),
}


def train_routed(kind, route, **options):
    def make_batch(generator, step, rank):
        return vectors(generator), torch.tensor(ROUTES[route](step, rank), dtype=torch.long)

    optimizer = ("SGD", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1})
    check_parity(kind, make_batch, lambda model, batch: model(*batch), optimizer=optimizer, clip=1.0, **options)


@pytest.mark.parametrize(("route", "stage", "bucket_size"), at_alternating_stages(ROUTES, range(4), stages=(150, 450)))
def test_ranks_take_different_paths(ranks, route, stage, bucket_size):
    ranks(2).run(train_routed, Experts, route, stage=stage, bucket_size=bucket_size, micro_batches=2, no_sync=True)


@pytest.mark.parametrize("options", [{"stage": 1}, {"stage": 3}, {"stage": 3, "offload_optimizer": "cpu"}])
def test_ranks_trace_different_graphs(ranks, options):
    ranks(3).run(train_routed, ByShape, "one rank skips", bucket_size=150, micro_batches=2, no_sync=True, **options)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, (gradient.T @ x).clamp(-0.05, 0.05)


class Borrower(nn.Module):
    def __init__(self, opaque):
        super().__init__()
        self.opaque = opaque
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.kept = [self.blocks[2].outer.weight]
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))

    def forward(self, x):
        x = Rounded.apply(x @ self.blocks[3].inner.weight, self.blocks[0].outer.weight)
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: block(x) * self.scale, x, use_reentrant=block is self.blocks[1])
        x = self.normed(x @ self.kept[0]) + self.blocks[0].inner.weight[0]
        return (branches_on_data(self, x) if self.opaque else x).square().mean()


def train_borrower(opaque, stage):
    model = check_parity(functools.partial(Borrower, opaque), vectors, call, stage=stage, bucket_size=80)
    assert bool(opaque_regions(model)) == opaque


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("opaque", [False, True])
def test_borrowed_weights_custom_functions_and_parametrizations(ranks, opaque, stage):
    ranks(2).run(train_borrower, opaque, stage)


def most_whole_buffers_alive(in_root):
    model = zfx.compile(Stack(reads_a_value, in_root, depth=12), stage=3, bucket_size=150)
    alive, peak = weakref.WeakSet(), [0]

    def counting(*args):
        block = new_block(*args)
        alive.add(block.untyped_storage())
        peak[0] = max(peak[0], len(alive))
        return block

    with mock.patch("zfx.engine.bucket_programs.new_block", counting):
        for _ in range(2):
            loss = model(vectors(torch.Generator().manual_seed(rank_and_size()[0])))
            assert len(alive) <= 1  # a worker thread may not have let go yet
            loss.backward()
    return peak[0]


@pytest.mark.parametrize("in_root", [False, True])
def test_stage_3_holds_a_few_of_twelve_blocks(ranks, in_root):
    # Weights in use and arriving, and gradients on their way out.
    assert 0 < max(ranks(2).run(most_whole_buffers_alive, in_root)) <= 8


def clamps_its_weight(module, x):
    module.outer.weight.data.clamp_(-0.2, 0.2)
    return x


def renormalizes_rows(module, x):
    module.outer.weight.data[0] = x[0].detach()
    return x


def edit_weights_in_forward(stage):
    check_parity(functools.partial(Stack, clamps_its_weight), vectors, call, stage=stage, bucket_size=150)
    with pytest.raises(zfx.errors.ZfxError, match=r"changes blocks\.1\.outer\.weight in place"):
        zfx.compile(Stack(renormalizes_rows), stage=stage)(torch.ones(3, WIDTH))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_weight_that_forward_edits(ranks, stage):
    ranks(2).run(edit_weights_in_forward, stage)


class Sensitive(Stack):
    def forward(self, x):
        return super().forward(x.requires_grad_())


def test_an_argument_that_forward_makes_differentiable_gets_its_gradient():
    ours, plain = torch.ones(2, WIDTH), torch.ones(2, WIDTH)
    model = zfx.compile(seeded(Sensitive))
    model(ours).backward()
    seeded(Sensitive)(plain).backward()
    torch.testing.assert_close(ours.grad, plain.grad)
    assert len(opaque_regions(model)) == 1
