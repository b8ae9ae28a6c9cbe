"""Attention over packed documents on a GPU, whose masked kernels compute every score before they hide it.

`find_documents` reads a mask once for all layers. Each masked kernel has a twin with the same name, operands and
results, which also takes that reading. It runs flash attention on the documents, or else the kernel itself.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import current_flash_attention_impl

from zfx import torch_private
from zfx.ir.attention import EFFICIENT_ALIGNMENT, by_position, highest_hidden

aten = torch.ops.aten
SCORES_AT_ONCE, BYTES_TO_READ_A_SCORE = 1 << 24, 6
SHORTEST_MEAN = 8  # tokens of a document. The kernel works on blocks of many more.
PADDING = 128  # rows that flash attention's backward adds to its fp32 workspace for each document
WORKSPACE = 10  # bytes for each element of the queries that backward may take, however many documents there are
UNBOUNDED = -1
_LIBRARY = torch.library.Library("zfx", "FRAGMENT")


class Packing(NamedTuple):
    """What the host needs to know. There are no documents unless they describe the mask exactly."""

    documents: int = 0
    longest: int = 0
    before: int = UNBOUNDED
    """How far a query sees within its document."""
    after: int = UNBOUNDED


FIELDS = len(Packing._fields)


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
    """Gives the borders on the device, and on the host the `Packing` followed by them.

    The host has to wait for that, which isn't worth it for a mask with fewer scores for each head.
    """
    rows, heads, length, _ = query.shape
    mask = mask.expand(rows, heads, length, length)
    borders = query.new_empty(rows * length + 1, dtype=torch.int32)
    on_host = numpy.zeros(FIELDS + len(borders), numpy.int32)
    may_be_packed = (heads == 1 or mask.stride(1) == 0) and mask.stride(2) != 0
    if may_be_packed and rows * length**2 >= max(fewest_scores, 1) and _has_flash(query):
        packing, found = _packing(_seen(mask[:, 0]))
        if packing.documents:
            on_host[: FIELDS + len(found)] = *packing, *found
            borders.copy_(torch.from_numpy(on_host[FIELDS:]), non_blocking=True)
    return borders, torch.from_numpy(on_host)


def _has_flash(query: Tensor) -> bool:
    """Other versions than torch's own differ in what they take."""
    can_run = can_use_flash_attention(SDPAParams(query, query, query, None, 0.0, False, False))
    return can_run and current_flash_attention_impl() is None


def _flash(op: Any, tensors: list[Tensor], borders: Tensor, packing: Packing, *more: Any, scale: Any) -> Any:
    is_causal = (packing.before, packing.after) == (UNBOUNDED, 0)
    how = borders, borders, packing.longest, packing.longest, 0.0, is_causal
    return op(*tensors, *how, *more, scale=scale, window_size_left=packing.before, window_size_right=packing.after)


def _groups(borders: numpy.ndarray) -> Iterator[tuple[int, int]]:
    """The first and last border of each run of documents whose backward stays within `WORKSPACE`."""
    padded, first = borders + PADDING * numpy.arange(len(borders)), 0
    # With several runs, a run's three 16-bit gradients take the rest until they are copied.
    most_rows = padded[-1] if 4 * padded[-1] <= WORKSPACE * int(borders[-1]) else borders[-1]
    while first < len(borders) - 1:
        last = max(int(padded.searchsorted(padded[first] + most_rows, "right")) - 1, first + 1)
        yield first, last
        first = last


def _by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _by_head(result: Tensor, like: Tensor, is_cudnn: bool) -> Tensor:
    """With the strides that the masked kernel would give it, which later views may rely on."""
    result = result.unflatten(0, (like.shape[0], like.shape[2])).transpose(1, 2)
    wanted = torch.empty_like(like) if is_cudnn else by_position(like, like.shape, like.dtype)
    strides = zip(like.shape, result.stride(), wanted.stride(), strict=True)
    return result if all(size == 1 or own == other for size, own, other in strides) else wanted.copy_(result)


def _forward(named: dict[str, Any], borders: Tensor, places: Any, packing: Packing, is_cudnn: bool) -> tuple[Any, ...]:
    query, inputs = named["query"], [_by_token(named[name]) for name in ("query", "key", "value")]
    rows, heads, length, _ = query.shape
    output, sums, *_ = _flash(aten._flash_attention_forward, inputs, borders, packing, False, scale=named.get("scale"))
    output, sums = _by_head(output, query, is_cudnn), sums.view(heads, rows, length).transpose(0, 1)
    seeds = [query.new_empty((), dtype=torch.int64) for _ in range(2)]  # Without dropout they aren't read.
    if is_cudnn:
        return output, sums.contiguous()[..., None], None, None, length, length, *seeds, None
    sums = torch.nn.functional.pad(sums, (0, -length % EFFICIENT_ALIGNMENT), value=torch.inf)
    return output, sums.contiguous(), *seeds


def _backward(named: dict[str, Any], borders: Tensor, places: Any, packing: Packing, is_cudnn: bool) -> tuple[Any, ...]:
    """`places` are the borders on the host."""
    incoming, inputs = next(iter(named.values())), [named[name] for name in ("query", "key", "value")]
    sums = named["logsumexp"].flatten(2)[..., : incoming.shape[2]].transpose(0, 1).flatten(1)
    tensors = list(map(_by_token, (incoming, *inputs, named["out"])))
    unread = incoming.new_empty(2, dtype=torch.uint64), incoming.new_empty((), dtype=torch.uint64)

    def on_group(first: int, last: int) -> tuple[Tensor, ...]:
        tokens, own = slice(int(places[first]), int(places[last])), borders[first : last + 1]
        operands = [*(tensor[tokens] for tensor in tensors), sums[:, tokens].contiguous()]
        own = own - tokens.start if first else own
        return _flash(aten._flash_attention_backward, operands, own, packing, *unread, scale=named.get("scale"))

    if len(groups := list(_groups(places))) == 1:
        found = on_group(*groups[0])
    else:
        found = tuple(tensor.new_empty(tensor.shape) for tensor in tensors[1:4])
        for first, last in groups:
            parts = (whole[places[first] : places[last]] for whole in found)
            list(map(Tensor.copy_, parts, on_group(first, last)))  # No name keeps them alive for the next.
    gradients = tuple(_by_head(gradient, like, is_cudnn) for gradient, like in zip(found, inputs, strict=True))
    return gradients if is_cudnn else (*gradients, None)


def _twin(name: str) -> tuple[Any, Any]:
    kernel = getattr(aten, name).default
    schema = torch_private.op_schema(kernel)
    names = [argument.name for argument in schema.arguments]
    on_documents = functools.partial(_backward if name.endswith("backward") else _forward, is_cudnn="cudnn" in name)

    def run(*args: Any, borders: Tensor, packing: Tensor, **kwargs: Any) -> Any:
        on_host = packing.numpy()
        if not (found := Packing(*on_host[:FIELDS].tolist())).documents:
            return kernel(*args, **kwargs)
        named, count = dict(zip(names, args, strict=False)) | kwargs, found.documents + 1
        return on_documents(named, borders[:count], on_host[FIELDS : FIELDS + count], found)

    _LIBRARY.define(str(schema).removeprefix("aten::").replace(") ->", ", Tensor borders, Tensor packing) ->"))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    return kernel, getattr(torch.ops.zfx, name).default


FIND_DOCUMENTS = torch.ops.zfx.find_documents.default
TWINS = dict(
    _twin(f"_scaled_dot_product_{kernel}_attention{suffix}")
    for kernel in ("efficient", "cudnn")
    for suffix in ("", "_backward")
)
