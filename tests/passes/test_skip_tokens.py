"""Leaving out masked tokens changes no result, on simulated ranks and in the runtime."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import check_parity, seeded
from zfx.engine.compiled_model import Engine
from zfx.ir import ops
from zfx.ir.graph import KEPT, find, info, phase_of, value_of
from zfx.passes.compute import skip_tokens
from zfx.testing import Case, check

aten = torch.ops.aten
CLASSES, WIDTH = 11, 6


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(skip_tokens, "WORK_PER_COPY", 0)
    monkeypatch.setattr(skip_tokens, "LAUNCHES_TO_READ_A_COUNT", 0)


class InChunks(torch.autograd.Function):
    """Log-probabilities and the mean logit, from some classes at a time. Backward computes the logits again."""

    @staticmethod
    def forward(ctx, hidden, weight, labels, chunk):
        room, total = hidden.new_empty(hidden.shape[0], chunk), hidden.new_zeros(hidden.shape[0])
        for part in weight.split(chunk):
            logits = torch.mm(hidden, part.t(), out=room[:, : len(part)])
            total.add_(logits.exp().sum(1))
        ctx.save_for_backward(hidden, weight, labels, total)
        ctx.chunk = chunk
        return (hidden * weight[labels]).sum(1) - total.log(), hidden @ weight.mean(0)

    @staticmethod
    def backward(ctx, of_scores, of_means):
        hidden, weight, labels, total = ctx.saved_tensors
        of_hidden, of_weight = hidden.new_zeros(hidden.shape), weight.new_zeros(weight.shape)
        for start in range(0, len(weight), ctx.chunk):
            part = weight[start : start + ctx.chunk]
            is_label = torch.arange(start, start + len(part)) == labels[:, None]
            logits = of_scores[:, None] * (is_label.to(hidden.dtype) - (hidden @ part.t()).exp() / total[:, None])
            logits = logits + of_means[:, None] / len(weight)
            of_hidden.addmm_(logits, part)
            of_weight[start : start + len(part)].addmm_(logits.t(), hidden)
        return of_hidden, of_weight, None, None


class Leak(torch.autograd.Function):
    """Its backward is no derivative: masked tokens get a gradient too."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.1


def scores(model, hidden, labels, after=lambda logits: logits):
    logits = after(model.head(hidden)).float()
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def chunked(model, hidden, labels, chunk):
    results = InChunks.apply(hidden.flatten(0, 1), model.head.weight, labels.clamp(min=0).flatten(), chunk)
    first, second = (each.view(labels.shape).masked_fill(labels < 0, 0) for each in results)
    return first.sum(), second


def with_mean(model, hidden, labels):
    loss, means = chunked(model, hidden, labels, CLASSES)
    return loss + means.square().sum()


def two_masks(model, hidden, labels):
    each = scores(model, hidden, labels)
    return (each * (labels >= 0)).sum() + 0.5 * (each * (labels < 0)).sum()


def by_sequence(model, hidden, labels):
    return (model.head(hidden).square().mean((1, 2)) * (labels[:, -1] % 2)).sum()


def of_its_own(model, hidden, labels):
    logits = model.head(hidden)
    return (logits.square().mean(-1) * (logits.argmax(-1) > 3)).sum()


def edited_mask(model, hidden, labels):
    is_left_out = labels < 0
    kept = ~is_left_out
    kept[:, -1] = True
    return (scores(model, hidden, labels) * kept.float()).sum()


def mask_is_an_argument(model, hidden, labels):
    each = model.head(hidden).logsumexp(-1)
    return (each * labels).sum(), each.detach()


def masked(values, labels):
    return (values * (labels >= 0)).sum()


# With the number of the head's matmuls that run on the kept rows, in forward and in backward.
LOSSES = {
    "times a mask": (lambda m, h, y: masked(scores(m, h, y), y), 1, 2),
    "times a cast mask": (lambda m, h, y: ((y >= 0).float() * scores(m, h, y)).sum(), 1, 2),
    "where": (lambda m, h, y: torch.where(y < 0, 1.0, scores(m, h, y)).sum(), 1, 2),
    "filled": (lambda m, h, y: scores(m, h, y).masked_fill(~(y >= 0), -2).exp().sum(), 1, 2),
    "shifted": (lambda m, h, y: masked(scores(m, h[:, :-1], y[:, 1:]), y[:, 1:]), 1, 2),
    "transposed": (lambda m, h, y: masked(scores(m, h.transpose(0, 1), y.t()).t(), y), 0, 0),
    "whole sequences": (by_sequence, 1, 2),
    "checkpointed": (lambda m, h, y: masked(checkpoint(scores, m, h, y, use_reentrant=False), y), 1, 3),
    "one chunk": (lambda m, h, y: chunked(m, h, y, CLASSES), 1, 3),
    "three chunks": (lambda m, h, y: chunked(m, h, y, 4), 3, 9),
    "both outputs": (with_mean, 1, 3),
    "read unmasked too": (lambda m, h, y: (masked(each := scores(m, h, y), y), each.detach()), 0, 2),
    "dropout": (lambda m, h, y: masked(scores(m, h, y, lambda x: F.dropout(x, 0.3)), y), 0, mock.ANY),
    "a backward that leaks": (lambda m, h, y: masked(scores(m, h, y, Leak.apply), y), 1, 0),
    "mixed along the tokens": (lambda m, h, y: masked(scores(m, h, y).cumsum(1), y), 0, 0),
    "edited mask": (edited_mask, 0, 0),
    "two masks": (two_masks, 0, 0),
    "a mask of its own": (of_its_own, 0, 2),
    "an argument": (mask_is_an_argument, 0, 2),
}
JOBS = [
    {"batches": "symbolic", "ranks": 2, "options": {"stage": 3}},
    {"batches": "symbolic", "options": {"fuse": True}, "micro_batches": 2},
    {"strategy": {"recompute": 1.0}},
]


class Scorer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH)
        self.head, self.loss = nn.Linear(WIDTH, CLASSES, bias=False), LOSSES[loss][0]

    def forward(self, tokens, labels):
        return self.loss(self, self.norm(self.embedding(tokens).cumsum(1)), labels)

    @staticmethod
    def inputs(generator, rows, length=5, kept=0.5):
        tokens, labels = torch.randint(CLASSES, (2, rows, length), generator=generator)
        return tokens, labels.masked_fill(torch.rand(rows, length, generator=generator) >= kept, -100)


def on_kept_rows(graph):
    matmuls = find(graph, aten.mm.default, aten.addmm.default, aten.addmm_.default)
    phases = [phase_of(node) for node in matmuls if any(KEPT in str(value_of(each)) for each in node.args[-2:])]
    return phases.count("forward"), phases.count("backward")


@pytest.mark.parametrize(("loss", "job"), list(zip(LOSSES, itertools.cycle(JOBS))), ids=list(LOSSES))
def test_losses(loss, job):
    graphs = check(Case(Scorer(loss), **job), each_pass=False).graphs
    assert on_kept_rows(graphs["skip_tokens"]) == LOSSES[loss][1:]


def test_no_fused_segment_gives_a_tuple():
    graphs = check(Case(Scorer("times a mask"), options={"fuse": True}), each_pass=False).graphs
    results = [result for node in find(graphs["fuse"], ops.fused) for result in info(node).result]
    assert results and not any(isinstance(result, tuple) for result in results)


def test_kept_rows_may_run_in_tiles():
    graphs = check(Case(Scorer("one chunk"), strategy={"tile": 2}, without=("tile_head",)), each_pass=False).graphs
    assert any(KEPT in str(value_of(loop.args[2])) for loop in find(graphs["tile"], ops.loop))


def test_any_number_of_kept_tokens_takes_two_traces():
    def batch(generator, step, *_):
        return Scorer.inputs(generator, 3, 4 + step, kept=(0.5, 0.5, 0, 1, 0.1)[step])

    model = check_parity(lambda: Scorer("three chunks"), batch, lambda m, batch: m(*batch)[0], steps=5, stage=3)
    assert on_kept_rows(Engine.of(model).last_call.whole.compiled.latest.graph) == (3, 9)
    assert "2 traces" in str(zfx.explain(model))


def test_each_choice_of_outputs_follows_the_same_forward():
    def gradients(model):
        generator, found = torch.Generator().manual_seed(0), []
        for length, chosen in ((4, [0]), (5, [0]), (6, [1]), (7, [0, 1])):
            outputs = model(*Scorer.inputs(generator, 3, length))
            sum(outputs[position].square().sum() for position in chosen).backward()
            found.append([parameter.grad.clone() for parameter in model.parameters()])
            model.zero_grad()
        return found

    ours, plain = (gradients(wrap(seeded(lambda: Scorer("one chunk")))) for wrap in (zfx.compile, lambda model: model))
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)


def test_a_small_head_is_left_alone(monkeypatch):
    monkeypatch.undo()
    assert on_kept_rows(check(Case(Scorer("times a mask")), each_pass=False).graphs["skip_tokens"]) == (0, 0)
