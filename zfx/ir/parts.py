"""Ops that cut a tensor into the parts of the ranks along a mesh axis, and put them together. None communicates.

Parts differ in length by at most one, and the first ranks have the longer ones. A *folded* part is a piece of the first
half and the piece opposite in the second, so that causal attention costs each rank the same.
"""

import itertools

import torch
from torch import Tensor

Pieces = list[tuple[int, int]]


def pieces_of(length: int, ranks: int, folded: bool) -> list[Pieces]:
    """For each rank, the start and the length of each piece of its part."""
    lengths = [(length + ranks - 1 - rank) // ranks for rank in range(ranks)]
    if folded:
        lengths = [each // 2 for each in lengths] + [each - each // 2 for each in reversed(lengths)]
    pieces = list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))
    return [[pieces[rank], pieces[-1 - rank]] if folded else [pieces[rank]] for rank in range(ranks)]


def _resized(like: Tensor, dim: int, length: int) -> list[int]:
    return [length if place == dim else size for place, size in enumerate(like.shape)]


def _copy_part(whole: Tensor, dim: int, pieces: Pieces, target: Tensor) -> int:
    """Gives how much of `target` it has filled."""
    done = 0
    for start, length in pieces:
        target.narrow(dim, done, length).copy_(whole.narrow(dim, start, length))
        done += length
    return done


@torch.library.custom_op("zfx::part", mutates_args=())
def part(whole: Tensor, dim: int, ranks: int, rank: int, folded: bool) -> Tensor:
    pieces = pieces_of(whole.shape[dim], ranks, folded)[rank]
    result = whole.new_empty(_resized(whole, dim, sum(length for _, length in pieces)))
    _copy_part(whole, dim, pieces, result)
    return result


@torch.library.custom_op("zfx::stack_parts", mutates_args=())
def stack_parts(whole: Tensor, dim: int, ranks: int, folded: bool) -> Tensor:
    """All parts along a new first dimension, with zeros after the shorter ones."""
    longest = -(-whole.shape[dim] // ranks)
    result = whole.new_empty([ranks, *_resized(whole, dim, longest)])
    for row, pieces in zip(result, pieces_of(whole.shape[dim], ranks, folded), strict=True):
        done = _copy_part(whole, dim, pieces, row)
        row.narrow(dim, done, longest - done).zero_()
    return result


@torch.library.custom_op("zfx::join_parts", mutates_args=())
def join_parts(stacked: Tensor, dim: int, length: int, folded: bool) -> Tensor:
    """Undoes `stack_parts`."""
    result = stacked.new_empty(_resized(stacked[0], dim, length))
    for row, pieces in zip(stacked, pieces_of(length, len(stacked), folded), strict=True):
        done = 0
        for start, size in pieces:
            result.narrow(dim, start, size).copy_(row.narrow(dim, done, size))
            done += size
    return result


@torch.library.custom_op("zfx::ends_in_part", mutates_args=())
def ends_in_part(ends: Tensor, length: int, ranks: int, rank: int, folded: bool) -> Tensor:
    """Where groups of consecutive rows end within a part of those rows."""
    pieces = pieces_of(length, ranks, folded)[rank]
    return torch.stack([(ends - start).clamp(0, size) for start, size in pieces]).sum(0, dtype=ends.dtype)


@torch.library.custom_op("zfx::spread", mutates_args=())
def spread(block: Tensor, dim: int, ranks: int, rank: int, copies: int) -> Tensor:
    """A weight's gradient, from the block that this rank makes in the place of so many `copies` of its batch."""
    result = block.new_zeros(_resized(block, dim, block.shape[dim] * ranks))
    torch.mul(block, copies, out=result.narrow(dim, rank * block.shape[dim], block.shape[dim]))
    return result


@torch.library.custom_op("zfx::route", mutates_args=())
def route(ends: Tensor, rank: int, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Says how `rows` rows, sorted by expert, reach the ranks. `ends[r, e]` is where expert e's end on rank r.

    Gives how many are sent to each rank and how many arrive from each, as `all_to_all` takes them; the order that sorts
    those by expert, and its inverse; and where each of this rank's experts ends among them.
    """
    ranks, counts = len(ends), ends.diff(dim=1, prepend=ends.new_zeros(len(ends), 1)).long()
    counts = counts.view(ranks, ranks, -1)
    traffic = counts.sum(2).cpu()  # The one wait for the device, for the sizes of the messages.
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()
    own = counts[:, rank]
    experts = torch.arange(own.shape[1], device=ends.device).repeat(ranks)
    order = experts.repeat_interleave(own.flatten(), output_size=sum(received)).argsort(stable=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ends.device))
    sizes = (torch.tensor(each, device="cpu") for each in ([*sent, rows - sum(sent)], [*received, 0]))
    return next(sizes), next(sizes), order, inverse, own.sum(0).cumsum(0, dtype=torch.int32)


PART, STACK_PARTS, JOIN_PARTS = (getattr(torch.ops.zfx, name).default for name in ("part", "stack_parts", "join_parts"))
ENDS_IN_PART, SPREAD, ROUTE = (getattr(torch.ops.zfx, name).default for name in ("ends_in_part", "spread", "route"))
