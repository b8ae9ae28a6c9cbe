"""What traced code computes from numbers that vary is exactly what Python would, wherever the numbers come from."""

import math
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import check_parity, opaque_regions, traces_made
from zfx.errors import ZfxError

FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / (abs({}) + 0.3))", "(-{} * 0.1 * 3 + {})", "({} + 1e17 - 1e17)"),
    *("math.floor({} * {})", "math.ceil({})", "int({} * 0.7)", "round({}, 2)", "float({})", "math.cos({})"),
    *("math.sqrt(abs({}))", "sum(term for term in ({}, {}, {}))", "sum([{}, {}, 0.1])", "(abs(float({})) ** 0.3)"),
]


def expression(draw, depth):
    if not depth:
        return draw.choice(["n", "len(x)", "a", "b", "(1 - a)", "0.1", "3"])
    return draw.choice(FORMS).format(*(expression(draw, draw.randrange(depth)) for _ in range(3)))


class Computes(nn.Linear):
    def __init__(self, *expressions):
        super().__init__(1, 1)
        self.function = eval(
            f"lambda x, n, a, b: [{', '.join(expressions)}]", {"math": math, "numpy": numpy, "torch": torch}
        )

    def forward(self, x, *numbers):
        return super().forward(x), self.function(x, *numbers)


def calls(count):
    draw = random.Random(1)
    return [
        (torch.ones(20 + 10 * i, 1), 100 - i, draw.randrange(1, 10) / 10, numpy.float64(i / 7 + 1))
        for i in range(count)
    ]


def test_random_arithmetic_is_exact():
    draw = random.Random(0)
    plain = Computes(*(expression(draw, 3) for _ in range(60)))
    model = zfx.compile(Computes())
    model.function = plain.function
    for call in calls(30):
        assert model(*call)[1] == plain(*call)[1]
    assert traces_made(model) <= 3 and not opaque_regions(model)


@pytest.mark.parametrize(
    "code",
    [
        *("1 // a", "n // 0.1", "n % a", "divmod(n, a)", "(a - 0.5) ** 2", "type(b).__name__"),
        *("round(n, -1), round(n, ndigits=-1)", "float(numpy.float32(0.1) * n)"),
        "torch.tensor(numpy.float64(0.1) * n).dtype, torch.tensor(b).dtype, x.new_tensor(n, dtype=None).dtype",
    ],
)
def test_what_torch_computes_otherwise_than_python_is_exact_too(code):
    model, plain = zfx.compile(Computes(code)), Computes(code)
    for call in calls(5):
        assert model(*call)[1] == plain(*call)[1]


class Reads(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.value = function, None
        self.register_buffer("buffer", torch.zeros(4))

    def forward(self, x):
        return self.function(self, super().forward(x)).square().mean()


def set_value(make):
    return lambda model, step: setattr(model, "value", make(step, 1 + step / 7))


def edit_list(model, step):
    model.value = model.value or [0.0, 2.0]
    model.value[0] = 1 + step / 7


def counts(self, y):
    self.buffer += 1
    return y * self.buffer


def appends(self, y):
    self.value.append(2.0)
    return y * sum(self.value)


def share(model, step):
    """The same tensor lies in both places at first."""
    model.buffer = torch.full((4,), 1 + step / 7)
    model.value = model.buffer if step < 3 else torch.ones(4)


def twice(model, step):
    model.value = model.other = [1 + step / 7]


def writes_for_a_moment(self, y):
    self.value.append(3.0)
    y = y * sum(self.other)
    self.value.pop()
    return y


USUAL = (1.0, 2.0)
PLACES = {
    "tensor": (lambda self, y: y * self.value, set_value(lambda step, v: torch.tensor(v)), 2),
    "buffer": (lambda self, y: y + self.buffer, lambda model, step: setattr(model, "buffer", torch.ones(4) * step), 2),
    "ragged mask": (lambda self, y: y * self.value, set_value(lambda step, v: torch.full((3 + step, 1), v)), 2),
    "tuple": (lambda self, y: y * self.value[0] + self.value[1], set_value(lambda step, v: (v, torch.ones(4))), 2),
    "dict": (lambda self, y: y * self.value["a"]["b"], set_value(lambda step, v: {"a": {"b": v}, "c": "text"}), 2),
    "item of a list": (lambda self, y: y * self.value[0], edit_list, 2),
    "whole list": (lambda self, y: sum(y * weight for weight in self.value), edit_list, 2),
    "checkpoint": (
        lambda self, y: checkpoint(lambda y: (y * self.value).sin(), y, use_reentrant=False),
        set_value(lambda step, v: torch.tensor(v)),
        2,
    ),
    "sometimes none": (
        lambda self, y: y if self.value is None else y * self.value,
        set_value(lambda step, v: None if step == 3 else torch.tensor(v)),
        3,
    ),
    "written": (counts, lambda model, step: setattr(model, "buffer", torch.ones(4) / (step + 1)), None),
    "appended to": (appends, set_value(lambda step, v: [v]), None),
    "as wide as it is long": (lambda self, y: y * self.value, set_value(lambda step, v: torch.full((4,), v)), 2),
    "a known tuple": (
        lambda self, y: y * (2 if self.value is USUAL else self.value[0]),
        set_value(lambda step, v: USUAL if step % 2 else (v, 3.0)),
        None,
    ),
    "one list twice": (lambda self, y: y * self.value[0] * (1 + (self.value is self.other)), twice, None),
    "written for a moment": (writes_for_a_moment, twice, None),
    "identity": (lambda self, y: y * self.value * (1 + (self.value is self.buffer)), share, None),
}


@pytest.mark.parametrize("name", PLACES)
def test_what_keeps_being_replaced_becomes_an_input(name):
    function, between, traces = PLACES[name]
    model = check_parity(
        lambda: Reads(function),
        lambda generator, step, rank: torch.randn(3 + step, 4, generator=generator),
        lambda model, x: model(x),
        between=between,
        steps=6,
    )
    if traces:
        assert (traces_made(model), opaque_regions(model)) == (traces, {})


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tensor_that_is_replaced_before_it_is_read_again_is_an_error(create_graph):
    model, x = zfx.compile(Reads(PLACES["tensor" if create_graph else "checkpoint"][0])), torch.ones(3, 4)
    for model.value in torch.arange(3.0):
        loss = model(x.requires_grad_())
    model.value = torch.tensor(7.0)
    with pytest.raises(ZfxError, match="changed"):
        torch.autograd.grad(loss, x, create_graph=create_graph)


def test_containers_keep_their_identity():
    model = zfx.compile(Computes("a is b, n"))
    for size in (1, 2, 3):
        items = [size]
        assert model(torch.ones(2, 1), size, items, items)[1] == [True, size]

    class Holder(nn.Linear):
        def forward(self, x):
            return x * self.items[0], self.items

    holder = zfx.compile(Holder(1, 1))
    for holder.items in ([1.0], [2.0], [3.0]):
        assert holder(torch.ones(1))[1] is holder.items
