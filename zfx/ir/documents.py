"""Attention over packed documents on a GPU, whose masked kernels compute every score before they hide it.

`find_documents` reads a mask once for all layers. Each masked kernel has a twin with the same name, operands and
results, which also takes that reading. It runs flash attention on the documents, or else the kernel itself.
"""

import functools
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from zfx import torch_private
from zfx.ir.attention import EFFICIENT_ALIGNMENT, by_position, highest_hidden

aten = torch.ops.aten
SCORES_AT_ONCE = 1 << 25  # Reading them takes about 10 bytes each.
SHORTEST_MEAN = 32  # tokens. Flash attention's backward pads each document's workspace by 128.
UNBOUNDED = -1
_LIBRARY = torch.library.Library("zfx", "FRAGMENT")


class Packing(NamedTuple):
    """What the host needs to know. There are no documents unless they describe the mask exactly."""

    documents: int = 0
    longest: int = 0
    before: int = UNBOUNDED
    """How far a query sees within its document."""
    after: int = UNBOUNDED


def _seen(mask: Tensor) -> numpy.ndarray:
    """For each query, the first key that it sees and their number, which is 0 unless they are one unbiased run."""
    rows, length, _ = mask.shape
    keys, found = torch.arange(length, device=mask.device), []
    for part in mask.split(max(SCORES_AT_ONCE // (rows * length), 1), 1):
        shown = part == 0
        first, count = shown.view(torch.uint8).argmax(2, keepdim=True), shown.sum(2, keepdim=True, dtype=torch.int32)
        is_right = torch.where((keys >= first) & (keys < first + count), shown, part <= highest_hidden(mask.dtype))
        found.append(torch.cat([first, count * is_right.all(2, keepdim=True)], 2))
    return torch.cat(found, 1).cpu().numpy()


def _packing(seen: numpy.ndarray) -> tuple[Packing, numpy.ndarray]:
    """Also gives the documents' borders among the tokens of all rows."""
    rows, length, _ = seen.shape
    tokens = numpy.arange(rows * length)
    first = seen[..., 0].ravel() + tokens // length * length
    last = first + seen[..., 1].ravel() - 1
    borders = numpy.union1d(numpy.flatnonzero(first == tokens), numpy.arange(rows + 1) * length)
    lengths = numpy.diff(borders)
    before, after, longest = int((tokens - first).max()), int((last - tokens).max()), int(lengths.max())
    is_exact = (
        min(before, after) >= 0
        and numpy.array_equal(first, numpy.maximum(borders[:-1].repeat(lengths), tokens - before))
        and numpy.array_equal(last, numpy.minimum(borders[1:].repeat(lengths) - 1, tokens + after))
    )
    if not is_exact or lengths.mean() < SHORTEST_MEAN:
        return Packing(), borders
    return Packing(len(lengths), longest, *(UNBOUNDED if n == longest - 1 else n for n in (before, after))), borders


@torch.library.custom_op("zfx::find_documents", mutates_args=())
def find_documents(mask: Tensor, query: Tensor, fewest_scores: int) -> tuple[Tensor, Tensor]:
    """Gives the borders on the device, and the `Packing` on the host, which has to wait for it.

    A mask with fewer scores for each head isn't worth that wait.
    """
    rows, heads, length, _ = query.shape
    mask = mask.expand(rows, heads, length, length)
    packing, borders = Packing(), query.new_empty(rows * length + 1, dtype=torch.int32)
    is_shared = heads == 1 or mask.stride(1) == 0
    if is_shared and rows * length**2 >= max(fewest_scores, 1) and _has_flash(query):
        packing, found = _packing(_seen(mask[:, 0]))
        if packing.documents:
            borders[: len(found)].copy_(torch.from_numpy(found.astype(numpy.int32)), non_blocking=True)
    return borders, torch.tensor(packing, device="cpu")


def _has_flash(query: Tensor) -> bool:
    return can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))


def _flash(op: Any, tensors: list[Tensor], borders: Tensor, packing: Packing, *more: Any, scale: Any) -> Any:
    borders, is_causal = borders[: packing.documents + 1], (packing.before, packing.after) == (UNBOUNDED, 0)
    how = borders, borders, packing.longest, packing.longest, 0.0, is_causal
    return op(*tensors, *how, *more, scale=scale, window_size_left=packing.before, window_size_right=packing.after)


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _by_head(result: Tensor, like: Tensor, is_cudnn: bool) -> Tensor:
    """With the strides that the masked kernel would give it, which later views may rely on."""
    result = result.unflatten(0, (like.shape[0], like.shape[2])).transpose(1, 2)
    wanted = torch.empty_like(like) if is_cudnn else by_position(like, like.shape, like.dtype)
    strides = zip(like.shape, result.stride(), wanted.stride(), strict=True)
    return result if all(size == 1 or own == other for size, own, other in strides) else wanted.copy_(result)


def _forward(named: dict[str, Any], borders: Tensor, packing: Packing, is_cudnn: bool) -> tuple[Any, ...]:
    query, inputs = named["query"], [_by_token(named[name]) for name in ("query", "key", "value")]
    rows, heads, length, _ = query.shape
    output, sums, *_ = _flash(aten._flash_attention_forward, inputs, borders, packing, False, scale=named.get("scale"))
    output, sums = _by_head(output, query, is_cudnn), sums.view(heads, rows, length).transpose(0, 1)
    seeds = [query.new_empty((), dtype=torch.int64) for _ in range(2)]  # Without dropout they aren't read.
    if is_cudnn:
        return output, sums.contiguous()[..., None], None, None, length, length, *seeds, None
    sums = torch.nn.functional.pad(sums, (0, -length % EFFICIENT_ALIGNMENT), value=torch.inf)
    return output, sums.contiguous(), *seeds


def _backward(named: dict[str, Any], borders: Tensor, packing: Packing, is_cudnn: bool) -> tuple[Any, ...]:
    incoming, inputs = next(iter(named.values())), [named[name] for name in ("query", "key", "value")]
    sums = named["logsumexp"].flatten(2)[..., : incoming.shape[2]].transpose(0, 1).flatten(1).contiguous()
    tensors = [*map(_by_token, (incoming, *inputs, named["out"])), sums]
    unread = incoming.new_empty(2, dtype=torch.uint64), incoming.new_empty((), dtype=torch.uint64)
    found = _flash(aten._flash_attention_backward, tensors, borders, packing, *unread, scale=named.get("scale"))
    gradients = tuple(_by_head(gradient, like, is_cudnn) for gradient, like in zip(found, inputs, strict=True))
    return gradients if is_cudnn else (*gradients, None)


def _twin(name: str) -> tuple[Any, Any]:
    kernel = getattr(aten, name).default
    schema = torch_private.op_schema(kernel)
    names = [argument.name for argument in schema.arguments]
    on_documents = functools.partial(_backward if name.endswith("backward") else _forward, is_cudnn="cudnn" in name)

    def run(*args: Any, borders: Tensor, packing: Tensor, **kwargs: Any) -> Any:
        if not (found := Packing(*packing.tolist())).documents:
            return kernel(*args, **kwargs)
        return on_documents(dict(zip(names, args, strict=False)) | kwargs, borders, found)

    _LIBRARY.define(str(schema).removeprefix("aten::").replace(") ->", ", Tensor borders, Tensor packing) ->"))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    return kernel, getattr(torch.ops.zfx, name).default


FIND_DOCUMENTS = torch.ops.zfx.find_documents.default
TWINS = dict(
    _twin(f"_scaled_dot_product_{kernel}_attention{suffix}")
    for kernel in ("efficient", "cudnn")
    for suffix in ("", "_backward")
)
