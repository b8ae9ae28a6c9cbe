"""An op writes over an operand only if nothing else can tell."""

import pytest
import torch
from torch import nn

import zfx
from tests.training import check_parity, seeded
from zfx.engine.compiled_model import Engine
from zfx.ir.effects import written_by
from zfx.ir.graph import op_name, phase_of
from zfx.ir.values import Phase
from zfx.passes.compute import in_place


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(in_place, "SMALLEST", 0)


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x), x)


CASES = {
    "a chain": (lambda y, x: -(y * 2 + x), ["mul_", "add_", "neg_"]),
    "an argument": (lambda y, x: x * 2 + y.sin(), ["add_"]),
    "saved": (lambda y, x: y.exp() * 2, ["exp_"]),
    "read later through a view": (lambda y, x: (lambda row: (y * 2).sin() @ row.detach())(y[0]), []),
    "its own transpose": (lambda y, x: y + y.t(), []),
    "expanded": (lambda y, x: y[:1].expand(4, 4) + x, []),
    "broadcast": (lambda y, x: y + x.expand(2, 4, 4), []),
    "promoted": (lambda y, x: (y + x.double()).float(), []),
    "second to a column": (lambda y, x: x[:, :1] * y, ["mul_"]),
    "second to another layout": (lambda y, x: (x.t() + y).as_strided((3, 4), (4, 1)), []),
    "times one": (lambda y, x: (y.sin() * 1.0 / 1).cos(), []),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_spare_operand_is_overwritten(name):
    function, expected = CASES[name]
    model = check_parity(
        lambda: Applies(function), lambda g, *_: torch.randn(4, 4, generator=g), lambda m, x: m(x).mean(), steps=1
    )
    nodes = Engine.of(model).last_call.whole.compiled.forward.graph.nodes
    writers = [node for node in nodes if phase_of(node) is Phase.FORWARD and written_by(node)]
    assert [op_name(node).partition(".")[0] for node in writers] == expected


def test_backward_may_run_twice_and_on_a_batch_of_gradients():
    def gradients(model):
        x = torch.linspace(-1, 1, 16).view(4, 4).requires_grad_()
        y, tangents = model(x), torch.arange(48.0).view(3, 4, 4)
        batched = torch.autograd.grad(y, x, tangents, retain_graph=True, is_grads_batched=True)
        return batched, torch.autograd.grad(y, x, tangents[1]), tangents

    def make_model():
        return Applies(lambda y, x: (y.sin() * x).exp() * 2 + y.sqrt().nan_to_num().detach())

    torch.testing.assert_close(gradients(zfx.compile(seeded(make_model))), gradients(seeded(make_model)))
