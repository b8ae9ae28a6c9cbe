"""Backward's matmuls leave out rows of zeros, and nothing else."""

import pytest
import torch
from torch import nn

from tests.training import check_parity
from zfx.runtime.device import cpu_padding


@pytest.mark.parametrize("gaps", [[], [(0, 20)], [(30, 50), (80, 100)], [(0, 100)], [(3, 5)]])
@pytest.mark.parametrize("stray", [0.0, -1.0, torch.nan])
def test_products_are_torchs(gaps, stray):
    gradient, weight, inputs = torch.randn(100, 12), torch.randn(12, 5), torch.randn(100, 5)
    for start, stop in gaps:
        gradient[start:stop] = 0
        gradient[start + 1, -1] = stray
    for left, right in ((gradient, weight), (gradient.t(), inputs)):
        expected = left @ right
        product = cpu_padding.mm(torch.mm, left, right, out=torch.ones_like(expected))
        total = cpu_padding.addmm_(torch.Tensor.addmm_, torch.ones_like(expected), left, right, alpha=2)
        torch.testing.assert_close((product, total), (expected, 1 + 2 * expected), equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_step_multiplies_only_the_tokens_that_have_a_gradient():
    def loss(model, x):
        return model(x)[:, :40].square().mean()

    model = check_parity(
        lambda: nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)),
        lambda generator, *_: torch.randn(2, 128, 256, generator=generator),
        loss,
    )
    result = loss(model, torch.randn(2, 128, 256))
    with torch.profiler.profile(with_flops=True) as profile:
        result.backward()
    assert sum(event.flops for event in profile.events() if event.name == "aten::mm") == 3 * 2 * 80 * 256**2
