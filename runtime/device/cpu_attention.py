"""Attention over packed documents on the CPU, one document at a time.

torch's kernel computes every score and then masks it, so documents would cost the square of their total length. These
stand in for it and its backward, and run it on each block of a block-diagonal mask.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
CALL_COST = 200_000  # multiply-adds that take as long as one more call


class Documents(NamedTuple):
    places: list[tuple[slice, slice, slice]]
    """The rows, heads and positions of each."""
    is_causal: bool


def documents(query: Tensor, dropout: float, is_causal: bool, mask: Tensor | None) -> Documents | None:
    """None unless the additive mask is block-diagonal, and a call for each block pays."""
    length, width = query.shape[2], query.shape[1] * query.shape[3]
    if mask is None or dropout or is_causal or mask.shape[1:] != (1, length, length):
        return None
    if mask.numel() * width < 2 * CALL_COST or mask.diagonal(0, 2, 3).any():
        return None
    places = [
        (slice(None) if len(mask) == 1 else slice(row, row + 1), slice(None), slice(*span))
        for row, starts in enumerate(mask[:, 0].diagonal(-1, 1, 2))
        for span in itertools.pairwise((0, *(starts.nonzero()[:, 0] + 1).tolist(), length))
    ]
    lengths = [span.stop - span.start for *_, span in places]
    if (mask.numel() - sum(n * n for n in lengths)) * width < len(places) * CALL_COST:
        return None
    is_causal = bool(mask.diagonal(1, 2, 3).all())
    shape = (max(lengths), max(lengths))
    expected = mask.new_full(shape, -torch.inf).triu_(1) if is_causal else mask.new_zeros(shape)
    for at, n in zip(places, lengths, strict=True):
        before, block, after = mask[at][0, 0].tensor_split((at[2].start, at[2].stop), 1)
        are_hidden = all(not side.numel() or side.amax() == -torch.inf for side in (before, after))
        if not are_hidden or not torch.equal(block, expected[:n, :n]):
            return None
    return Documents(places, is_causal)


def _by_position(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """Laid out as the kernel's own results are, with heads inside positions."""
    return torch.empty_permuted(shape, (0, 2, 1, 3)[: len(shape)], dtype=dtype, device=like.device)


def forward(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **more: Any
) -> tuple[Tensor, Tensor]:
    found = documents(query, dropout_p, is_causal, more.get("attn_mask"))
    if found is None:
        return FORWARD(query, key, value, dropout_p, is_causal, **more)
    output = torch.empty_like(query)
    logsumexp = _by_position(query, query.shape[:3], torch.promote_types(query.dtype, torch.float32))
    for at in found.places:
        output[at], logsumexp[at] = FORWARD(
            query[at], key[at], value[at], 0.0, found.is_causal, scale=more.get("scale")
        )
    return output, logsumexp


def backward(*args: Any, **more: Any) -> tuple[Tensor, ...]:
    *tensors, dropout_p, is_causal = args
    found = documents(tensors[1], dropout_p, is_causal, more.get("attn_mask"))
    if found is None:
        return BACKWARD(*args, **more)
    gradients = tuple(_by_position(operand, operand.shape, operand.dtype) for operand in tensors[1:4])
    for at in found.places:
        parts = BACKWARD(*(tensor[at] for tensor in tensors), 0.0, found.is_causal, scale=more.get("scale"))
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[at] = part
    return gradients


BY_DOCUMENT = {FORWARD: forward, BACKWARD: backward}
