"""Gathers and reduces only the block of each weight that a rank computes with.

A rank's shard is a range of a weight's elements. Those of them that lie in one block are a range of that block, so
messages arrive in place and leave from there, and only the shard's side is rearranged.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zfx.ir.layout import Bucket, Slot
from zfx.ir.mesh import Mesh
from zfx.runtime.comm.collectives import Channel, Message
from zfx.runtime.kernels import Table
from zfx.runtime.memory.buffers import Buffer, Tables


class Cut(NamedTuple):
    """A weight as rows of `blocks` runs, each of `run` elements."""

    slot: Slot
    blocks: int
    run: int

    def range_of(self, part: int) -> tuple[int, int]:
        start = min(part * self.slot.chunk, self.slot.numel)
        return start, start + self.slot.length(part)

    def before(self, element: int, block: int) -> int:
        """How many of a block's elements come before one of the weight's."""
        rows, rest = divmod(element, self.blocks * self.run)
        return rows * self.run + min(max(rest - block * self.run, 0), self.run)

    def in_block(self, part: int, block: int) -> slice:
        return slice(*(self.before(end, block) for end in self.range_of(part)))

    def in_shard(self, shard: torch.Tensor, part: int, block: int) -> Iterator[torch.Tensor]:
        """The same elements, as views of the part: the rest of a run, whole runs, and the start of another."""
        span, offset = self.in_block(part, block), self.range_of(part)[0]
        done = span.start
        while done < span.stop:
            row, within = divmod(done, self.run)
            rows = 0 if within else (span.stop - done) // self.run
            shape = (rows, self.run) if rows else (1, min(self.run - within, span.stop - done))
            start = (row * self.blocks + block) * self.run + within - offset
            yield shard.as_strided(shape, (self.blocks * self.run, 1), shard.storage_offset() + start)
            done += math.prod(shape)


@functools.lru_cache(maxsize=4096)
def _cuts(bucket: Bucket) -> list[Cut]:
    runs = (math.prod(slot.shape[slot.split_dim :]) // bucket.blocks for slot in bucket.slots)
    return [Cut(slot, bucket.blocks, max(run, 1)) for slot, run in zip(bucket.slots, runs, strict=True)]


def _pairs(views: Iterator[torch.Tensor], flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    done = 0
    for view in views:
        yield view, flat[done : done + view.numel()].view(view.shape)
        done += view.numel()


class BlockChannel:
    """Has the collectives of a `Channel` along the shard axis, for block buffers."""

    def __init__(self, channel: Channel, mesh: Mesh, bucket: Bucket) -> None:
        self._channel, self._bucket, self._cuts = channel, bucket, _cuts(bucket)
        self._block_of = [mesh.coordinate(rank, str(bucket.axis)) for rank in range(channel.size)]
        self._own = self._block_of[channel.rank]
        self._peers = [[p for p in sorted(channel.peers) if self._block_of[p] == b] for b in range(bucket.blocks)]
        self._from_peers = [
            (peer, index, span)
            for peer in channel.peers
            for index, cut in enumerate(self._cuts)
            if (span := cut.in_block(peer, self._own)).stop > span.start
        ]
        """What the others' shards have of this rank's block."""
        self._for_blocks = [
            (block, index, span.stop - span.start)
            for block in range(bucket.blocks)
            for index, cut in enumerate(self._cuts)
            if (span := cut.in_block(channel.rank, block)).stop > span.start
        ]
        """How much this rank's shard has of each block."""
        is_own_shard = channel.size == bucket.blocks and all(not slot.split_dim for slot in bucket.slots)
        rows = [
            (slot.length(channel.rank), bucket.block_offsets[i], slot.offset) for i, slot in enumerate(bucket.slots)
        ]
        self._into_shard = Table(rows) if is_own_shard else None
        """Where nothing travels, the way from the block buffer to the shard."""

    def _place(self, buffer: torch.Tensor, index: int, span: slice | None = None) -> torch.Tensor:
        span = span or self._cuts[index].in_block(self._channel.rank, self._own)
        return buffer[self._bucket.block_offsets[index] :][span]

    def _views(self, shard: torch.Tensor, index: int, block: int) -> Iterator[torch.Tensor]:
        cut = self._cuts[index]
        return cut.in_shard(shard[cut.slot.offset :], self._channel.rank, block)

    def _exchange(self, sends: list[Message], receives: list[Message]) -> None:
        self._channel.admit("blocks", self._bucket.index)
        self._channel.exchange(sends, receives)

    def all_gather(self, shard: Buffer, target: Buffer, tables: Tables) -> None:
        blocks, sends = target.tensor, []
        scratch = self._channel.scratch(sum(n for b, _, n in self._for_blocks if b != self._own), blocks.dtype)
        for block, index, length in self._for_blocks:
            if block == self._own:
                message = self._place(blocks, index)
            else:
                message, scratch = scratch[:length], scratch[length:]
            for view, place in _pairs(self._views(shard.flat(), index, block), message):
                place.copy_(view)
            sends += [(peer, index, message) for peer in self._peers[block]]
        self._exchange(sends, [(peer, i, self._place(blocks, i, span)) for peer, i, span in self._from_peers])

    def reduce_scatter(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        """Each rank's terms are laid out as a shard, in one row for each rank of a block, for one kernel to add up."""
        channel, blocks, bucket = self._channel, partial.tensor, self._bucket
        if self._into_shard is not None:
            channel.kernels.combine(self._into_shard, blocks, target.tensor, **how)
            return
        copies = channel.size // bucket.blocks
        staged = sum(length * len(self._peers[block]) for block, _, length in self._for_blocks)
        rows, arriving = channel.scratch(copies * bucket.shard_numel + staged, blocks.dtype).split(
            [copies * bucket.shard_numel, staged]
        )
        rows, receives = rows.view(copies, -1), []
        moves: list[tuple[torch.Tensor, torch.Tensor]] = []
        for block, index, length in self._for_blocks:
            senders = [channel.rank] * (block == self._own) + self._peers[block]
            for row, sender in zip(rows, senders, strict=True):
                views = list(self._views(row, index, block))
                if sender == channel.rank:
                    moves += _pairs(iter(views), self._place(blocks, index))
                elif len(views) == 1 and views[0].is_contiguous():
                    receives.append((sender, index, views[0].view(-1)))
                else:
                    message, arriving = arriving[:length], arriving[length:]
                    receives.append((sender, index, message))
                    moves += _pairs(iter(views), message)
        self._exchange([(peer, i, self._place(blocks, i, span)) for peer, i, span in self._from_peers], receives)
        for view, term in moves:
            view.copy_(term)
        others = rows[1:] if copies > 1 else None
        channel.kernels.combine(tables.table(tables.everything, 0, 0), rows[0], target.tensor, parts=others, **how)
