"""Attention on the CPU that leaves out what its mask hides.

torch's kernel computes every score and then masks it, so packed documents would cost the square of their total length,
and padding as much as text. These run it, and its backward, on each document, or on each row without its padding.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zfx import torch_private
from zfx.ir.attention import by_position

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
    if mask is None or dropout or is_causal or mask.shape[1:] != (1, length, length):
        return []
    if mask.numel() * width < 2 * CALL_COST or (incoming is not None and torch_private.is_batched(incoming)):
        return []
    return _documents(mask, width) or (_unpadded(mask, width, incoming) if len(mask) == len(query) else [])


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
    length = mask.shape[2]
    if mask.diagonal(0, 2, 3).any():
        return []
    places = [
        (slice(None) if len(mask) == 1 else slice(row, row + 1), slice(None), slice(*span))
        for row, starts in enumerate(mask[:, 0].diagonal(-1, 1, 2))
        for span in itertools.pairwise((0, *(starts.nonzero()[:, 0] + 1).tolist(), length))
    ]
    lengths = [span.stop - span.start for *_, span in places]
    if (mask.numel() - sum(n * n for n in lengths)) * width < len(places) * CALL_COST:
        return []
    is_causal = bool(mask.diagonal(1, 2, 3).all())
    shape = (max(lengths), max(lengths))
    expected = mask.new_full(shape, -torch.inf).triu_(1) if is_causal else mask.new_zeros(shape)
    for at, n in zip(places, lengths, strict=True):
        before, block, after = mask[at][0, 0].tensor_split((at[2].start, at[2].stop), 1)
        are_hidden = all(not side.numel() or side.amax() == -torch.inf for side in (before, after))
        if not are_hidden or not torch.equal(block, expected[:n, :n]):
            return []
    return [Piece(rows, span, span, is_causal) for rows, _, span in places]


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
    for gradient in gradients if found[0].mask is not None else ():
        gradient.zero_()
    for piece in found:
        queries, keys = piece.queries, piece.keys
        operands = map(piece.of, tensors, (queries, queries, keys, keys, queries, queries))
        parts = kernel(*operands, 0.0, piece.is_causal, attn_mask=piece.mask, scale=more.get("scale"))
        for gradient, positions, part in zip(gradients, (queries, keys, keys), parts, strict=True):
            piece.of(gradient, positions).copy_(part)
    return gradients


IN_PIECES = {FORWARD: forward, BACKWARD: backward}
