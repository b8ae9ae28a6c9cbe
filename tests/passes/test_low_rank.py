"""An adapter's wide results are neither scaled nor added on their own."""

import pytest
import torch
from torch import nn

from tests.training import check_parity

WIDTH = 64


class Adapted(nn.Module):
    def __init__(self, also):
        super().__init__()
        self.first, self.base, self.also = nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False), also
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        x = self.first(x)
        base, term = self.base(x), self.up(self.down(x)) * 0.5
        return self.also(base + term, base, term).sin().mean()


USES = {
    "nothing": (lambda total, base, term: total, 0),
    "the base": (lambda total, base, term: total.where(base > 0, 0), 2),
    "the term": (lambda total, base, term: total.where(term > 0, 0), 2),
    "an edit": (lambda total, base, term: total.relu_(), 2),
}


@pytest.mark.parametrize("name", USES)
def test_a_product_is_added_in_place_unless_its_parts_are_read(name):
    also, passes = USES[name]
    model = check_parity(
        lambda: Adapted(also), lambda g, step, _: torch.randn(2, 9 + step, 4, generator=g), lambda m, x: m(x), steps=2
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(2, 8, 4)).backward()
    wide = [event for event in profile.events() if event.input_shapes[:1] == [[2, 8, WIDTH]]]
    sine = 1  # Its derivative is a product.
    assert sum(event.name in ("aten::add", "aten::mul") for event in wide) == sine + passes
    assert sum(event.name == "aten::addmm_" for event in profile.events()) == 2 - bool(passes)
