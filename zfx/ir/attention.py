"""Attention of one rank's folded part of the queries to all keys, in the kernel that the model chose.

Kernels align a causal mask with the first key, so each piece of the queries attends in two calls: to the keys before
it, and causally to its own. Their results are merged by their logsumexps, which backward then shares.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zfx.ir.parts import pieces_of

aten = torch.ops.aten
CPU, EFFICIENT = "flash_attention_for_cpu", "efficient_attention"
MASKED_QUERIES = 256  # On the CPU, so many at a time attend to just the keys that their mask shows.
EFFICIENT_ALIGNMENT = 32  # of that kernel's logsumexp
MASK_ALIGNMENT = 8  # of the strides of a mask on CUDA


def highest_hidden(dtype: torch.dtype) -> float:
    """Of an additive mask. Models also mask with the lowest number or with -1e9, and torch 2.11 with fp16's lowest."""
    return torch.finfo(torch.float16).min / 2 if dtype.itemsize == 2 else -1e8


class Block(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool = False


def _blocks(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, ranks: int, rank: int) -> Iterator[Block]:
    """Blocks with the same queries follow each other."""
    count, everything = query.shape[2], slice(0, key.shape[2])
    if causal:
        done = 0
        for start, length in pieces_of(key.shape[2], ranks, folded=True)[rank]:
            queries, done = slice(done, done + length), done + length
            yield from [Block(queries, slice(start, start + length), True)] if length else ()
            yield from [Block(queries, slice(0, start))] if length and start else ()
    elif mask is not None and mask.is_cpu and mask.shape[2:] == (count, key.shape[2]):
        for queries in (slice(start, start + MASKED_QUERIES) for start in range(0, count, MASKED_QUERIES)):
            shown = (mask[:, :, queries].amax((0, 1, 2)) != -torch.inf).nonzero()
            yield Block(queries, slice(int(shown[0]), int(shown[-1]) + 1) if len(shown) else everything)
    elif count:
        yield Block(slice(0, count), everything)


def _mask_of(mask: Tensor | None, block: Block) -> Tensor | None:
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[:, :, block.queries if mask.shape[2] > 1 else slice(None)]
    mask = mask[..., block.keys] if mask.shape[3] > 1 else mask
    if mask.is_cpu or not any(stride % MASK_ALIGNMENT for stride in mask.stride()[:3]):
        return mask
    return torch.nn.functional.pad(mask, (0, -mask.shape[3] % MASK_ALIGNMENT))[..., : mask.shape[3]]


def _kernel(name: str) -> Any:
    return getattr(aten, f"_scaled_dot_product_{name}").default


def by_position(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """Laid out as the kernels' own results are, with heads inside positions."""
    return torch.empty_permuted(shape, (0, 2, 1, 3)[: len(shape)], dtype=dtype, device=like.device)


def _forward(name: str, tensors: list[Tensor], mask: Tensor | None, causal: bool, scale: Any) -> tuple[Tensor, Tensor]:
    if name == CPU:
        results = _kernel(name)(*tensors, 0.0, causal, attn_mask=mask, scale=scale)
    else:
        results = _kernel(name)(
            *tensors, *(() if name == "flash_attention" else (mask, True)), 0.0, causal, scale=scale
        )
    return results[0], results[1].flatten(2)[..., : tensors[0].shape[2]]


def _backward(name: str, tensors: list[Tensor], mask: Any, causal: bool, scale: Any, trains_mask: bool) -> Any:
    """`tensors` are the incoming gradient, the query, key, value and output, and the logsumexp."""
    kernel, (*inputs, output, logsumexp) = _kernel(f"{name}_backward"), tensors
    if name == CPU:
        return kernel(*tensors, 0.0, causal, attn_mask=mask, scale=scale)
    lengths, logsumexp = (inputs[1].shape[2], inputs[2].shape[2]), logsumexp.contiguous()
    seeds = [output.new_empty((), dtype=torch.int64)] * 2  # Without dropout they aren't read.
    if name == EFFICIENT:
        logsumexp = torch.nn.functional.pad(logsumexp, (0, -lengths[0] % EFFICIENT_ALIGNMENT), value=torch.inf)
        wanted = [True, True, True, trains_mask]
        return kernel(*inputs, mask, output, logsumexp, *seeds, 0.0, wanted, causal, scale=scale)
    if name == "flash_attention":
        state = output.new_empty(2, dtype=torch.uint64)
        return kernel(*inputs, output, logsumexp, None, None, *lengths, 0.0, causal, state, seeds[0], scale=scale)
    return kernel(*inputs, output, logsumexp[..., None], *seeds, mask, None, None, *lengths, 0.0, causal, scale=scale)


@torch.library.custom_op("zfx::scaled_dot_product_part", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    kernel: str,
    ranks: int,
    rank: int,
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    output = by_position(query, (*query.shape[:3], value.shape[3]), query.dtype)
    logsumexp, last = by_position(query, query.shape[:3], wide), None
    for block in _blocks(query, key, attn_mask, is_causal, ranks, rank):
        tensors = [query[:, :, block.queries], key[:, :, block.keys], value[:, :, block.keys]]
        values, sums = _forward(kernel, tensors, _mask_of(attn_mask, block), block.is_causal, scale)
        so_far, sums_so_far = output[:, :, block.queries], logsumexp[:, :, block.queries]
        if block.queries == last:
            values = so_far.to(wide).lerp_(values.to(wide), (sums - sums_so_far).sigmoid_()[..., None])
            sums = torch.logaddexp(sums, sums_so_far)
        so_far.copy_(values)
        sums_so_far.copy_(sums)
        last = block.queries
    return output, logsumexp


@torch.library.custom_op("zfx::scaled_dot_product_part_backward", mutates_args=())
def attend_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    trains_mask: bool,
    kernel: str,
    ranks: int,
    rank: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the keys and values are this rank's terms. That of the mask is empty unless it trains."""
    gradients = [by_position(each, each.shape, each.dtype).zero_() for each in (query, key, value)]
    of_mask = attn_mask.new_zeros(attn_mask.shape) if attn_mask is not None and trains_mask else query.new_empty(0)
    for block in _blocks(query, key, attn_mask, is_causal, ranks, rank):
        queries, keys = block.queries, block.keys
        places = (queries, queries, keys, keys, queries, queries)
        tensors = [t[:, :, at] for t, at in zip((grad_out, query, key, value, out, logsumexp), places, strict=True)]
        terms = _backward(kernel, tensors, _mask_of(attn_mask, block), block.is_causal, scale, trains_mask)
        for gradient, at, term in zip(gradients, places[1:], terms, strict=False):
            gradient[:, :, at] += term
        if trains_mask:
            of_mask[:, :, queries, keys] = terms[3]
    return gradients[0], gradients[1], gradients[2], of_mask


ATTEND = torch.ops.zfx.scaled_dot_product_part.default
ATTEND_BACKWARD = torch.ops.zfx.scaled_dot_product_part_backward.default
