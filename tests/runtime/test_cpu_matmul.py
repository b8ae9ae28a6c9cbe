"""Widened matmuls, whatever the processor at hand can do itself."""

from unittest import mock

import pytest
import torch
from torch import nn

import zfx
from tests.training import seeded
from zfx.errors import OptionError
from zfx.runtime.device import cpu_matmul

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


@pytest.fixture
def small_tiles():
    with mock.patch.multiple(cpu_matmul, TILE=8, FEWEST_ROWS=2, FEWEST_MULTIPLICATIONS=1):
        yield


def whole_numbers(shape, dtype, transposed):
    """Their sums are exact in fp32 in any order, and too long for 16 bits: any rounding on the way would show."""
    tensor = torch.randint(-60, 60, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return tensor.mT.contiguous().mT if transposed and len(shape) > 1 else tensor


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("mm", [(5, 7), (7, 3)]),
        ("mm", [(17, 25), (25, 9)]),
        ("mm", [(1, 25), (25, 9)]),
        ("mm", [(4, 0), (0, 9)]),
        ("addmm", [(9,), (17, 25), (25, 9)]),
        ("addmm", [(17, 1), (17, 25), (25, 9)]),
        ("addmm", [(), (17, 25), (25, 9)]),
        ("bmm", [(7, 3, 5), (7, 5, 4)]),
        ("bmm", [(2, 9, 17), (2, 17, 10)]),
        ("bmm", [(0, 3, 5), (0, 5, 4)]),
        ("matmul", [(2, 3, 4, 5), (2, 3, 5, 6)]),
        ("matmul", [(2, 1, 4, 5), (3, 5, 6)]),
        ("matmul", [(5,), (5, 6)]),
    ],
)
def test_a_matmul_is_the_exact_one_rounded_once(name, shapes, transposed, dtype):
    operands = [whole_numbers(shape, dtype, transposed) for shape in shapes]
    expected = getattr(torch, name)(*(operand.double() for operand in operands)).to(dtype)
    result = getattr(cpu_matmul, name)(*operands)
    assert torch.equal(result, expected) and result.is_contiguous()
    if name != "matmul":
        out = torch.full_like(expected, torch.nan)
        assert getattr(cpu_matmul, name)(*operands, out=out) is out and torch.equal(out, expected)


@pytest.mark.usefixtures("small_tiles")
def test_addmm_keeps_its_factors():
    operands = [whole_numbers(shape, torch.bfloat16, False) for shape in [(3,), (5, 7), (7, 3)]]
    assert torch.equal(cpu_matmul.addmm(*operands, beta=0, alpha=2), torch.addmm(*operands, beta=0, alpha=2))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("widened", [(), SIXTEEN_BITS])
def test_a_step_widens_where_the_processor_needs_it_and_gets_torchs_gradients(widened):
    def build():
        return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 10, bias=False)).bfloat16()

    reference, model = seeded(build), zfx.compile(seeded(build))
    x = torch.randn(12, 20).bfloat16()
    with (
        mock.patch.object(cpu_matmul, "widened_dtypes", return_value=widened),
        mock.patch.object(cpu_matmul, "_tiled", wraps=cpu_matmul._tiled) as tiled,
    ):
        for subject in (model, reference):
            subject(x).square().sum().backward()
    assert tiled.call_count == (5 if widened else 0)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float(), atol=0.02, rtol=0.02)


def test_the_variable_turns_widening_off_and_a_wrong_value_is_refused(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("zfx.torch_private.native_x86_matmuls", lambda: {torch.bfloat16})
    choose = cpu_matmul.widened_dtypes.__wrapped__
    monkeypatch.delenv("ZFX_PRODUCTS", raising=False)
    assert choose() == {torch.float16}
    monkeypatch.setenv("ZFX_PRODUCTS", "torch")
    assert choose() == set()
    monkeypatch.setenv("ZFX_PRODUCTS", "wide")
    with pytest.raises(OptionError, match="ZFX_PRODUCTS is 'wide'"):
        choose()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_attentions_backward_is_as_near_to_float64_as_its_rounding_allows(dtype, masking):
    generator = torch.Generator().manual_seed(0)
    incoming, *inputs = (torch.randn(2, 9, 4, 8, generator=generator).to(dtype).transpose(1, 2) for _ in range(4))
    mask, causal = torch.randn(9, 9, generator=generator).to(dtype) if masking == "mask" else None, masking == "causal"
    results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, attn_mask=mask)
    ours, torchs = (
        backward(incoming, *inputs, *results, 0.0, causal, attn_mask=mask)
        for backward in (cpu_matmul.attention_backward, cpu_matmul.ATTENTION_BACKWARD)
    )
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    output = torch.nn.functional.scaled_dot_product_attention(
        *exact, None if mask is None else mask.double(), is_causal=causal
    )
    for gradient, like, expected in zip(
        ours, torchs, torch.autograd.grad(output, exact, incoming.double()), strict=True
    ):
        assert (gradient.dtype, gradient.stride()) == (like.dtype, like.stride())
        assert (gradient - expected).norm() < torch.finfo(dtype).eps * expected.norm()
