"""What every backend must make of int8 blocks."""

import pytest
import torch

from zfx.errors import OptionError
from zfx.ir.blocks import BLOCK, BLOCK_BYTES
from zfx.runtime.kernels import Table
from zfx.runtime.kernels.compiled import TILE
from zfx.runtime.kernels.torch_ops import TorchKernels

# Aligned and not, with guards between the rows in the tensor and among the blocks.
ROWS = [(0, 0, 0), (1, 3, 0), (70, 8, 2 * BLOCK), (256, 83, 5 * BLOCK), (TILE + 300, 344, 10 * BLOCK)]
SIZE, COUNT = TILE + 650, TILE // BLOCK + 16


def through_blocks(kernels, values):
    table, values = Table([(len(values), 0, 0)]), values.to(kernels.device)
    blocks, arrived = (
        values.new_zeros(-(-len(values) // BLOCK), BLOCK_BYTES, dtype=torch.uint8),
        torch.ones_like(values),
    )
    kernels.quantize(table, values, blocks)
    kernels.dequantize(table, blocks[None], arrived)
    return arrived.cpu()


def sum_in_two_hops(kernels, terms, earlier):
    """Gives all that the kernels wrote."""
    table, device = Table(ROWS), kernels.device
    blocks = torch.full((len(terms) + 1, COUNT, BLOCK_BYTES), 7, dtype=torch.uint8, device=device)
    for term, message in zip(terms, blocks, strict=False):
        kernels.quantize(table, term.to(device), message)
    kernels.quantize(Table([(length, code, code) for length, _, code in ROWS]), blocks[:2], blocks[3])
    total, (factor, norm) = earlier.to(device, copy=True), torch.tensor([[0.5], [0.0]], device=device)
    kernels.dequantize(table, blocks[2:], total, scale=0.5, scale_by=factor, add=True, norm=norm)
    return blocks.cpu(), total.cpu(), norm.cpu()


class BlockContract:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_blocks_are_summed_to_within_their_steps(self, kernels, dtype):
        generator = torch.Generator().manual_seed(0)
        *terms, earlier = (torch.randn(SIZE, generator=generator).mul_(size).to(dtype) for size in (1, 3, 0.1, 1))
        blocks, total, norm = sum_in_two_hops(kernels, terms, earlier)
        is_written = torch.zeros(SIZE, dtype=torch.bool)
        for length, start, _ in ROWS:
            is_written[start : start + length] = True
            for first in range(start, start + length, BLOCK):
                block = slice(first, min(first + BLOCK, start + length))
                own = torch.stack([term[block] for term in terms]).double()
                steps = (own.abs().amax(1).sum() + 1.01 * own[:2].sum(0).abs().max()) / 126
                expected = earlier[block] + own.sum(0) / 4
                torch.testing.assert_close(total[block].double(), expected, atol=steps / 8, rtol=torch.finfo(dtype).eps)
        assert torch.equal(total[~is_written], earlier[~is_written]) and (blocks[:, [1, 4, 9, -1]] == 7).all()
        torch.testing.assert_close(norm[0], total[is_written].float().square().sum())
        same_blocks, same_total, _ = sum_in_two_hops(TorchKernels(torch.device("cpu")), terms, earlier)
        assert torch.equal(blocks, same_blocks) and torch.equal(total, same_total)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_bad_values_arrive_as_they_are_and_spoil_no_neighbour(self, kernels, dtype):
        bad, limits = torch.tensor([torch.inf, -torch.inf, torch.nan]), torch.finfo(dtype)
        values = torch.zeros(6, BLOCK)
        values[1], values[3], values[5] = torch.arange(BLOCK) * 2 - 126, torch.inf, torch.arange(BLOCK) * 2
        values[1, 20:23] = values[2, :3] = values[5, 56:59] = bad
        values[4, :2], values[5, 0] = torch.tensor([limits.max, limits.min]), 126
        values = values.flatten()[:-5].to(dtype)
        torch.testing.assert_close(through_blocks(kernels, values), values, atol=0, rtol=2e-7, equal_nan=True)
        tiny = torch.tensor([1, -3, 0, 50], dtype=dtype) * limits.smallest_normal / 4
        torch.testing.assert_close(through_blocks(kernels, tiny), tiny, atol=limits.smallest_normal, rtol=0)

    def test_too_few_blocks_are_refused(self, kernels):
        table, values = Table([(BLOCK + 1, 0, 0)]), torch.ones(BLOCK + 1, device=kernels.device)
        blocks = values.new_zeros(1, 1, BLOCK_BYTES, dtype=torch.uint8)
        with pytest.raises(OptionError, match="blocks must be"):
            kernels.quantize(table, values, blocks[0])
        with pytest.raises(OptionError, match="parts must be"):
            kernels.dequantize(table, blocks, values)
