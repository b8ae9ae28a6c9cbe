"""Gathers and reduces only the block of each weight that a rank computes with.

The ranks that compute with one block are its *holders*. Each fetches an equal piece of the block buffer from the shards
that have it, and then they all-gather among themselves. A reduction goes the other way. So most bytes go by
collectives, and a rank has few direct messages.

A shard is a range of a weight's elements. Those of them that lie in one block are a range of that block, so messages
arrive in place and leave from there, and only the shard's side is rearranged.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zfx.ir.cuts import cuts_of, in_piece
from zfx.ir.layout import Bucket
from zfx.ir.mesh import Mesh
from zfx.runtime.comm.collectives import Channel, Message
from zfx.runtime.kernels import Table
from zfx.runtime.memory.buffers import Buffer, Tables


class Overlap(NamedTuple):
    """The elements of one slot that are both in a rank's shard and in a holder's piece."""

    peer: int
    slot: int
    block: int
    span: slice
    """Within the slot's block."""

    @property
    def length(self) -> int:
        return self.span.stop - self.span.start


@functools.lru_cache(maxsize=1024)
def _overlaps(bucket: Bucket, mesh: Mesh, rank: int) -> tuple[list[Overlap], list[Overlap]]:
    """Those of this rank's shard with each holder's piece, and those of its own piece with each other shard."""
    holders = mesh.holders(str(bucket.axis))[: bucket.blocks]
    places = {holder: (block, piece) for block, line in enumerate(holders) for piece, holder in enumerate(line)}

    def between(shard: int, holder: int, peer: int) -> Iterator[Overlap]:
        block, piece = places[holder]
        for index, cut in enumerate(cuts_of(bucket)):
            span = in_piece(cut.in_block(shard, block), bucket.block_offsets, index, piece, len(holders[0]))
            yield from [Overlap(peer, index, block, span)] * (span.stop > span.start)

    of_shard = [overlap for peer in places for overlap in between(rank, peer, peer)]
    return of_shard, [overlap for peer in places if peer != rank for overlap in between(peer, rank, peer)]


class BlockChannel:
    """Has the collectives of a `Channel` along the shard axis, for block buffers."""

    def __init__(self, channel: Channel, holders: Channel, mesh: Mesh, bucket: Bucket) -> None:
        self._channel, self._holders, self._bucket = channel, holders, bucket
        self._of_shard, self._of_piece = _overlaps(bucket, mesh, channel.rank)
        self._sent = sum(overlap.length for overlap in self._of_shard if overlap.peer != channel.rank)
        is_own_shard = holders.size == 1 and not any(slot.split_dim for slot in bucket.slots)
        rows = [(slot.chunk, bucket.block_offsets[index], slot.offset) for index, slot in enumerate(bucket.slots)]
        self._into_shard = Table(rows) if is_own_shard else None
        """Where nothing travels, the way from the block buffer to the shard."""

    def _in_blocks(self, blocks: torch.Tensor, overlap: Overlap) -> torch.Tensor:
        return blocks[self._bucket.block_offsets[overlap.slot] :][overlap.span]

    def _messages(self, blocks: torch.Tensor, scratch: torch.Tensor) -> tuple[list[Message], list[Message]]:
        """Those on the shard's side, and on the piece's. The first has this rank's own elements too, where they are."""
        of_shard = []
        for overlap in self._of_shard:
            is_own = overlap.peer == self._channel.rank
            message = self._in_blocks(blocks, overlap) if is_own else scratch[: overlap.length]
            scratch = scratch if is_own else scratch[overlap.length :]
            of_shard.append((overlap.peer, overlap.slot, message))
        return of_shard, [(each.peer, each.slot, self._in_blocks(blocks, each)) for each in self._of_piece]

    def _pairs(self, shard: torch.Tensor, messages: list[Message]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Views of the shard, each with its place in a message."""
        for overlap, (_, _, message) in zip(self._of_shard, messages, strict=True):
            cut, done = cuts_of(self._bucket)[overlap.slot], 0
            for view in cut.in_shard(shard[cut.slot.offset :], self._channel.rank, overlap.block, overlap.span):
                yield view, message[done : done + view.numel()].view(view.shape)
                done += view.numel()

    def _exchange(self, *directions: list[Message]) -> None:
        self._channel.admit("blocks", self._bucket.index)
        self._channel.exchange(*([each for each in listed if each[0] != self._channel.rank] for listed in directions))

    def all_gather(self, shard: Buffer, target: Buffer, tables: Tables) -> None:
        blocks = target.tensor
        sends, receives = self._messages(blocks, self._channel.scratch(self._sent, blocks.dtype))
        for view, place in self._pairs(shard.flat(), sends):
            place.copy_(view)
        self._exchange(sends, receives)
        if self._holders.size > 1:
            self._holders.gather_rank_major(blocks.view(self._holders.size, -1))

    def reduce_scatter(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        channel, blocks, numel = self._channel, partial.tensor, self._bucket.shard_numel
        if self._into_shard is not None:
            channel.kernels.combine(self._into_shard, blocks, target.tensor, **how)
            return
        pieces = blocks.view(self._holders.size, -1)
        self._holders.sum_own_row(pieces, pieces[self._holders.rank], channel.scratch)
        sums, arriving = channel.scratch(numel + self._sent, blocks.dtype).split([numel, self._sent])
        receives, sends = self._messages(blocks, arriving)
        self._exchange(sends, receives)
        for view, term in self._pairs(sums, receives):
            view.copy_(term)
        channel.kernels.combine(tables.table(tables.everything, 0, 0), sums, target.tensor, **how)
