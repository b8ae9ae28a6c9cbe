"""Random uses of scratch buffers give what they give in plain PyTorch."""

import random

import torch

import zfx
from tests.passes.graphs import Lambda, case_of, graph_after, listing
from zfx.ir.effects import writers
from zfx.testing import check

PARTS = [lambda b: b, lambda b: b[:], lambda b: b[:, :2], lambda b: b[:, 1:3], lambda b: b[:, :2].detach()]
VIEWS = [lambda b: b, lambda b: b.t(), lambda b: b[0], lambda b: b[None].expand(2, -1, -1), lambda b: b.split(1)[1]]
WRITES = [
    lambda part, x: part.copy_(x),
    lambda part, x: part.copy_(x.sin()),
    lambda part, x: part.copy_(x.double()),
    lambda part, x: part.copy_(x[:1]),
    lambda part, x: part.copy_(part * 2),
    lambda part, x: part.add_(x, alpha=2),
    lambda part, x: part.mul_(part),
    lambda part, x: part.masked_fill_(x > 0, 3),
    lambda part, x: part.addmm_(x, x.t() @ x),
    lambda part, x: torch.mm(x, x.t() @ x, out=part),
    lambda part, x: part.t().add_(1),
]


def program(seed):
    draw = random.Random(seed)
    usual = draw.choice(PARTS)
    parts = [usual if draw.random() < 0.85 else draw.choice(PARTS) for _ in range(5)]
    steps = [(draw.randrange(2), part, draw.choice(WRITES), draw.choice(VIEWS)) for part in parts]

    def run(x):
        buffers, total = (torch.zeros(len(x), 4), x.new_full((len(x), 4), 0.5)), 0
        early = [view(part(buffers[which])) for which, part, _, view in steps]
        for (which, part, write, _), view in zip(steps, early, strict=True):
            write(part(buffers[which]), part(buffers[1 - which]) if seed % 3 == 0 else part(x))
            total = total + view.sin().sum()
        return total

    return run


def test_random_programs():
    programs = list(map(program, range(24)))
    model = Lambda(lambda model, x: sum(run(x) for run in programs) * model.a.sum())
    graphs = check(case_of(model, ranks=1), each_pass=False).graphs
    before, after = (len(writers(graphs[name])) for name in ("simplify", "functionalize"))
    assert 0 < after < 0.8 * before


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2, x.sin()

    @staticmethod
    def backward(ctx, first, second):
        total = torch.zeros_like(first)
        total += first * 2
        total += second * ctx.saved_tensors[0].cos()
        return total


def test_an_absent_gradient_costs_a_custom_backward_nothing():
    def outputs(model, x):
        first, second = Doubles.apply(x @ model.a)
        return (first @ model.b).sum(), second

    check(case_of(Lambda(outputs)))
    words = listing(graph_after("fold_zeros", Lambda(outputs), changes={"tangents": frozenset([0])})[0], "backward")
    assert not {"cos", "add", "add_", "zeros", "zeros_like"} & set(words.split())


class Transposes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        buffer = torch.zeros_like(x.t())
        buffer += x.t()
        return buffer.masked_fill_(x.t() > 0, 0).t().view(-1)

    @staticmethod
    def backward(ctx, gradient):
        total = (gradient.new_zeros(4, 2) + gradient.view(2, 4).t() * 2).sin()
        return total.cos_().view(-1).view(2, 4)


def test_results_lie_in_memory_as_they_did():
    graphs = check(case_of(Lambda(lambda model, x: Transposes.apply(x @ model.a).sum())), each_pass=False).graphs
    assert "masked_fill_" in listing(graphs["fold_zeros"], "forward")


def test_a_returned_part_of_a_buffer_keeps_its_strides():
    def returns_a_part(model, x):
        return torch.zeros(x.shape[0], 8)[:, :4].copy_(x)

    assert zfx.compile(Lambda(returns_a_part))(torch.ones(3, 4)).stride() == (8, 1)
