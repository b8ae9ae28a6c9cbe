"""The ops on a rank's part, against the whole computation."""

import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from zfx.ir import attention, parts

ON_GPU = [pytest.param(f"{name}_attention", marks=pytest.mark.gpu) for name in ("flash", "efficient", "cudnn")]


@pytest.mark.parametrize("folded", [False, True])
def test_parts_cover_any_length_once(folded):
    for length, ranks in itertools.product(range(12), range(1, 6)):
        whole = torch.arange(2 * length).view(2, length)
        each = [parts.part(whole, 1, ranks, rank, folded) for rank in range(ranks)]
        assert [own.shape[1] for own in each] == [len(piece) for piece in torch.arange(length).tensor_split(ranks)]
        assert torch.equal(torch.cat(each, 1).sort(1).values, whole)
        stacked = parts.stack_parts(whole, 1, ranks, folded)
        assert all(torch.equal(row[:, : own.shape[1]], own) for row, own in zip(stacked, each, strict=True))
        assert torch.equal(parts.join_parts(stacked, 1, length, folded), whole)


def test_folded_parts_have_equal_causal_work():
    scores = [int(parts.part(torch.arange(1, 1001), 0, 4, rank, True).sum()) for rank in range(4)]
    assert max(scores) == min(scores)


@pytest.mark.parametrize("kernel", [attention.CPU, *ON_GPU])
@pytest.mark.parametrize(("length", "window"), [(2, None), (37, None), (37, 5), (900, 100)])
def test_attention_in_parts_equals_the_whole(kernel, length, window):
    if window and kernel == "flash_attention":
        pytest.skip("that kernel takes no mask")
    on_cpu, ranks = kernel == attention.CPU, 3
    like = {"device": "cpu", "dtype": torch.float32} if on_cpu else {"device": "cuda", "dtype": torch.float16}
    torch.manual_seed(0)
    *inputs, incoming = (torch.randn(1, length, 2, 16, **like).transpose(1, 2).requires_grad_() for _ in range(4))
    mask = None
    if window:
        mask = torch.full((1, 2, length, length), -torch.inf, **like)
        mask = mask.triu(1) + mask.tril(-window)
    expected = scaled_dot_product_attention(*inputs, mask, is_causal=not window)
    wanted = expected, *torch.autograd.grad(expected, inputs, incoming)

    sums, close = [0, 0], {"atol": 1e-5 if on_cpu else 2e-2, "rtol": 0}
    with torch.no_grad():
        for rank in range(ranks):
            query, rows, gradient, *own = (
                None if each is None else parts.part(each, 2, ranks, rank, True)
                for each in (inputs[0], mask, incoming, *wanted[:2])
            )
            how, where = (rows, not window, None), (kernel, ranks, rank)
            results = attention.attend(query, *inputs[1:], *how, *where)
            found = attention.attend_backward(gradient, query, *inputs[1:], *results, *how, False, *where)
            torch.testing.assert_close([results[0], found[0]], own, **close)
            sums = [total + term for total, term in zip(sums, found[1:3], strict=True)]
    torch.testing.assert_close(sums, list(wanted[2:]), **close)


def test_routing_leaves_out_rows_beyond_the_last_expert():
    ends = torch.tensor([[1, 1, 3, 4], [0, 2, 2, 2]], dtype=torch.int32)
    sent, received, order, inverse, own = (each.tolist() for each in parts.route(ends, 0, 5))
    assert (sent, received, own) == ([1, 3, 1], [1, 2, 0], [1, 3])
    assert [order[place] for place in inverse] == [0, 1, 2]
