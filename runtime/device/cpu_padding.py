"""Matmuls of backward that leave out the tokens without a gradient: padding, and under a head also the prompt.

Such a token's row is exactly zero, which the CPU can see for next to nothing. A GPU would have to make the host wait.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zfx import torch_private

FEWEST_MULTIPLICATIONS = 1 << 24
SHORTEST_GAP = 16  # rows that pay for one more call
GAP = re.compile(b"\0{%d,}" % SHORTEST_GAP)
SAMPLED = 8  # columns


def live_rows(matrix: Tensor) -> list[slice] | None:
    """The runs of rows between the gaps that are zero throughout, or None if there is no gap."""
    if matrix.stride(1) != 1 or type(matrix) is not Tensor or torch_private.is_batched(matrix):
        return None
    is_live, borders = matrix[:, :SAMPLED].any(1).numpy().tobytes(), [0]
    for start, stop in (gap.span() for gap in GAP.finditer(is_live)):
        if not any(torch.aminmax(matrix[start:stop])):
            borders += (start, stop)
    runs = map(slice, borders[::2], [*borders[1::2], len(matrix)])
    return [run for run in runs if run.start < run.stop] if borders[1:] else None


def _without_gaps(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """For a sum over tokens, as a weight's gradient is."""
    runs = live_rows(left.t())
    if not runs or torch_private.is_batched(right):
        return left, right
    return torch.cat([left.t()[run] for run in runs]).t(), torch.cat([right[run] for run in runs])


def mm(multiply: Callable[..., Any], left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    if (runs := live_rows(left)) is None or torch_private.is_batched(right):
        return multiply(*_without_gaps(left, right), out=out)
    out, done = left.new_empty(len(left), right.shape[1]) if out is None else out, 0
    for run in runs:
        out[done : run.start].zero_()
        multiply(left[run], right, out=out[run])
        done = run.stop
    out[done:].zero_()
    return out


def addmm_(add: Callable[..., Any], total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if "beta" in factors:
        return add(total, left, right, **factors)
    if (runs := live_rows(left)) is None:
        return add(total, *_without_gaps(left, right), **factors)
    for run in runs:
        add(total[run], left[run], right, **factors)
    return total
