"""Attention over packed documents gives the masked kernel's result, for the sum of their squares."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import zfx
from tests.training import check_parity
from zfx.runtime.device import cpu_matmul

LENGTH = 256


class Attends(nn.Linear):
    def __init__(self):
        super().__init__(8, 128)

    def forward(self, x, mask, kept=None):
        query, key, value = super().forward(x).unflatten(2, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        result = scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
        return (result if kept is None else result * kept[:, None, :, None]).square().mean()


def packed(*rows):
    numbers = torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in rows])
    return (numbers[:, :, None] == numbers[:, None])[:, None]


TWO_ROWS = packed([100, 1, 155], [56, 200])
SPLIT = 100**2 + 1 + 155**2 + 56**2 + 200**2
MASKS = {
    "causal": (TWO_ROWS.tril(), SPLIT),
    "bidirectional": (TWO_ROWS, SPLIT),
    "one for all rows": (packed([100, 156]).tril(), 2 * (100**2 + 156**2)),
    "sliding window": (TWO_ROWS.tril().triu(-50), SPLIT),
    "two dimensions": (packed([100, 156]).tril()[0, 0], 2 * (100**2 + 156**2)),
    "for each head": (TWO_ROWS.tril() & (torch.arange(LENGTH) % torch.arange(5, 9)[:, None, None] != 4), SPLIT),
    "the lowest number": (torch.where(TWO_ROWS.tril(), 0, torch.finfo().min), SPLIT),
    "padded at the end": (TWO_ROWS.tril() & (torch.arange(LENGTH) < 230), SPLIT),
    "padding that sees nothing": (TWO_ROWS.tril() & (torch.arange(LENGTH) < 230)[:, None], SPLIT),
    "padding that sees all": (torch.where(TWO_ROWS.tril(-1), 0, torch.finfo().min), 2 * LENGTH**2),
    "a look ahead": (TWO_ROWS.tril() | torch.eye(LENGTH, dtype=torch.bool).roll(1, 1), 2 * LENGTH**2),
    "shared prefix": ((TWO_ROWS | (torch.arange(LENGTH) < 3)).tril(), 2 * LENGTH**2),
    "biased": (torch.where(TWO_ROWS.tril(), torch.eye(LENGTH).roll(2, 0), -torch.inf), SPLIT),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_whole_documents_are_split(name):
    mask, scores = MASKS[name]
    model = check_parity(
        Attends, lambda g, *_: torch.randn(2, LENGTH, 8, generator=g), lambda m, x: m(x, mask), steps=1
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.ones(2, LENGTH, 8), mask).backward()
    shapes = [event.input_shapes[0] for event in profile.events() if "flash_attention" in event.name]
    assert sum(rows * length**2 for rows, _, length, _ in shapes) == 2 * scores


@pytest.mark.parametrize("is_left", [False, True])
def test_padding_costs_neither_keys_nor_gradients(is_left):
    kept = torch.arange(LENGTH) < torch.tensor([[100], [LENGTH], [0]])
    kept = kept.flip(1) if is_left else kept
    mask = kept[:, None, None].expand(-1, 1, LENGTH, -1).tril()
    model = check_parity(
        Attends, lambda g, *_: torch.randn(3, LENGTH, 8, generator=g), lambda m, x: m(x, mask, kept), steps=1
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.randn(3, LENGTH, 8), mask, kept).backward()
    shapes = [event.input_shapes for event in profile.events() if "flash_attention" in event.name]
    lengths = [(query[2], key[2]) for query, _, key, *_ in shapes]
    assert (lengths[0], lengths[3]) == ((LENGTH, 100), (100, 100))


def test_backward_is_widened_where_the_processor_needs_it():
    with mock.patch.object(cpu_matmul, "widened_dtypes", return_value={torch.bfloat16}):
        loss = zfx.compile(Attends(), precision="bf16")(torch.ones(2, LENGTH, 8), TWO_ROWS.tril())
        with torch.profiler.profile(record_shapes=True) as profile:
            loss.backward()
    assert {event.input_dtypes[0] for event in profile.events() if "flash_attention" in event.name} == {"float"}
