"""Attention on the CPU that leaves out what its mask hides.

torch's kernel computes every score and then masks it, so packed documents would cost the square of their total length,
and padding as much as text. These run it, and its backward, on each document, or on each row without its padding.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from zfx import torch_private
from zfx.ir.attention import by_position, highest_hidden

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
CALL_COST = 200_000  # multiply-adds that take as long as one more call


class Piece(NamedTuple):
    rows: slice
    queries: slice
    keys: slice
    is_causal: bool = False
    mask: Tensor | None = None

    def of(self, tensor: Tensor, positions: slice) -> Tensor:
        return tensor[self.rows, :, positions]


def pieces(query: Tensor, dropout: float, is_causal: bool, mask: Tensor | None, incoming: Any = None) -> list[Piece]:
    """No two share a key or a query. There are none unless a call for each pays."""
    length, width = query.shape[2], query.shape[1] * query.shape[3]
    if mask is None or dropout or is_causal or mask.shape[-2:] != (length, length):
        return []
    mask = mask[(None,) * (4 - mask.dim())]
    if len(mask) * length**2 * width < 2 * CALL_COST or (incoming is not None and torch_private.is_batched(incoming)):
        return []
    return _documents(mask, width) or (_unpadded(mask, width, incoming) if mask.shape[:2] == (len(query), 1) else [])


def _unpadded(mask: Tensor, width: int, incoming: Tensor | None) -> list[Piece]:
    """Each row without the keys that no query sees, and in backward without the queries that have no gradient."""
    keys = _spans(mask[:, 0].amax(1) != -torch.inf)
    queries = [slice(0, mask.shape[2])] * len(mask) if incoming is None else _spans(incoming.abs().amax((1, 3)) != 0)
    scores = sum((q.stop - q.start) * (k.stop - k.start) for q, k in zip(queries, keys, strict=True))
    if (mask.numel() - scores) * width < 2 * len(mask) * CALL_COST:
        return []
    rows = map(slice, range(len(mask)), range(1, len(mask) + 1))
    return [Piece(row, q, k, False, mask[row, :, q, k]) for row, q, k in zip(rows, queries, keys, strict=True)]


def _spans(flags: Tensor) -> list[slice]:
    """From each row's first that is set to its last, or all of it if there is none."""
    starts, ends = (side.byte().argmax(1).tolist() for side in (flags, flags.flip(1)))
    return [slice(start, flags.shape[1] - end) for start, end in zip(starts, ends, strict=True)]


def _documents(mask: Tensor, width: int) -> list[Piece]:
    """The blocks of an additive mask that is block-diagonal."""
    least, length = highest_hidden(mask.dtype), mask.shape[2]
    if not (mask.diagonal(-1, 2, 3) <= least).any():
        return []
    hidden = (mask[:, 0] if mask.shape[1] == 1 else mask.amax(1)).le(least).numpy()
    spans = [(row, span) for row in range(len(mask)) for span in _blocks(mask[row], hidden[row], least)]
    saved = len(mask) * length**2 - sum((span.stop - span.start) ** 2 for _, span in spans)
    if saved * width < len(spans) * CALL_COST:
        return []
    found = []
    for row, span in spans:
        block = mask[row : row + 1, :, span, span]
        is_causal = numpy.array_equal(~hidden[row, span, span], numpy.tri(block.shape[2], dtype=bool))
        is_plain = not any(torch.aminmax(block.tril() if is_causal else block))
        rows = slice(None) if len(mask) == 1 else slice(row, row + 1)
        found.append(Piece(rows, span, span, is_plain and is_causal, None if is_plain else block))
    return found


def _blocks(mask: Tensor, hidden: numpy.ndarray, least: float) -> list[slice]:
    """Of one sequence. No query sees a key of another block."""
    length, positions = len(hidden), numpy.arange(len(hidden))
    first = hidden.argmin(1)
    is_blind = hidden[positions, first]
    earliest = numpy.minimum.accumulate(numpy.where(is_blind, length, first)[::-1])[::-1]
    starts = numpy.flatnonzero((earliest >= positions) & ~is_blind & (positions > is_blind.argmin())).tolist()
    # A query from which a finite number hides all keys attends to all of them.
    if not starts or ((top := mask.amax(2)).le(least) & top.isfinite()).any():
        return [slice(0, length)]
    borders = [0]
    for start in starts:
        if hidden[borders[-1] : start, start:].all():
            borders.append(start)
    return list(itertools.starmap(slice, itertools.pairwise((*borders, length))))


def forward(
    kernel: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> tuple[Tensor, Tensor]:
    if not (found := pieces(query, dropout_p, is_causal, more.get("attn_mask"))):
        return kernel(query, key, value, dropout_p, is_causal, **more)
    output = torch.empty_like(query)
    logsumexp = by_position(query, query.shape[:3], torch.promote_types(query.dtype, torch.float32))
    for piece in found:
        operands = (piece.of(query, piece.queries), piece.of(key, piece.keys), piece.of(value, piece.keys))
        parts = kernel(*operands, 0.0, piece.is_causal, attn_mask=piece.mask, scale=more.get("scale"))
        for result, part in zip((output, logsumexp), parts, strict=True):
            piece.of(result, piece.queries).copy_(part)
    return output, logsumexp


def backward(kernel: Callable[..., Any], *args: Any, **more: Any) -> tuple[Tensor, ...]:
    *tensors, dropout_p, is_causal = args
    if not (found := pieces(tensors[1], dropout_p, is_causal, more.get("attn_mask"), tensors[0])):
        return kernel(*args, **more)
    gradients = tuple(by_position(operand, operand.shape, operand.dtype) for operand in tensors[1:4])
    for gradient in gradients if any(piece.mask is not None for piece in found) else ():
        gradient.zero_()
    for piece in found:
        queries, keys = piece.queries, piece.keys
        operands = map(piece.of, tensors, (queries, queries, keys, keys, queries, queries))
        parts = kernel(*operands, 0.0, piece.is_causal, attn_mask=piece.mask, scale=more.get("scale"))
        for gradient, positions, part in zip(gradients, (queries, keys, keys), parts, strict=True):
            piece.of(gradient, positions).copy_(part)
    return gradients


IN_PIECES = {FORWARD: forward, BACKWARD: backward}
