"""Gathers and reductions of buckets as int8 blocks. Each method stands in for `Channel`'s of the same name.

Codes can't be added on the way, so a reduction is an all-to-all, after which each rank sums what is its own in fp32.
Every rank's term would cross the network then. So, as in ZeRO++, each host sums its ranks' terms first.
"""

import functools
from typing import Any

import torch

from zfx.ir.blocks import BLOCK, BLOCK_BYTES, blocks_per_message
from zfx.runtime.comm.collectives import Channel
from zfx.runtime.kernels import Table
from zfx.runtime.memory.buffers import Buffer, Tables


@functools.cache
def _whole_blocks(count: int) -> Table:
    return Table([(count * BLOCK, 0, 0)])


class QuantizedChannel:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.kernels, self.rank, self.size = channel, channel.kernels, channel.rank, channel.size

    def _messages(self, sets: int, blocks: int) -> torch.Tensor:
        """Sets of one message for each rank."""
        shape = (sets, self.size, blocks, BLOCK_BYTES)
        return self.channel.scratch(sets * self.size * blocks * BLOCK_BYTES, torch.uint8).view(shape)

    def all_gather(self, shard: Buffer, whole: Buffer, tables: Tables) -> None:
        """A rank reads its own rows back too, so that all compute with the same weights."""
        if shard.tensor is not whole.tensor:
            self.kernels.combine(tables.table(tables.everything, shard.base, whole.base), shard.tensor, whole.tensor)
        (messages,) = self._messages(1, blocks_per_message(tables.bucket))
        self.kernels.quantize(tables.in_blocks(None), whole.tensor, messages[self.rank])
        self.channel.gather_rank_major(messages.flatten(1))
        table = tables.in_blocks(None, all_ranks=True, scalars=False)  # Every rank has its own copy of a scalar.
        self.kernels.dequantize(table, messages.view(1, -1, BLOCK_BYTES), whole.tensor)

    def reduce_scatter(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        sent, spare = self._messages(2, blocks_per_message(tables.bucket))
        self.kernels.quantize(tables.in_blocks(partial.base, all_ranks=True), partial.tensor, sent.flatten(0, 1))
        terms, _ = self._scatter(sent, spare)
        self.kernels.dequantize(tables.in_blocks(target.base), terms, target.tensor, **how)

    def reduce_rank_major(self, packed: torch.Tensor, target: Buffer, tables: Tables, **how: Any) -> None:
        self.reduce_scatter(Buffer(packed, tables.everything, 0), target, tables, **how)

    def all_reduce(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        """Each rank sums one piece, and all read the sums from the same blocks."""
        sent, spare = self._messages(2, blocks_per_message(tables.bucket, self.size))
        self.kernels.quantize(tables.in_blocks(partial.base), partial.tensor, sent.flatten(0, 1))
        terms, sums = self._scatter(sent, spare)
        self.kernels.quantize(_whole_blocks(sums.shape[1]), terms, sums[self.rank])
        self.channel.gather_rank_major(sums.flatten(1))
        self.kernels.dequantize(tables.in_blocks(target.base), sums.view(1, -1, BLOCK_BYTES), target.tensor, **how)

    def _scatter(self, sent: torch.Tensor, spare: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the terms of this rank's sum, in one of the two sets of messages, and the other set."""
        local = self.channel.ranks_per_host
        hosts, place = self.size // local, self.rank % local
        if 1 in (local, hosts):
            self.channel.all_to_all(sent, spare, range(self.size))
            return spare, sent
        # A rank sums its host's terms for the ranks that have its place on each host.
        by_place, received = (each.view(local, -1, BLOCK_BYTES) for each in (spare, sent))
        by_place.view(local, hosts, -1).copy_(sent.view(hosts, local, -1).transpose(0, 1))
        self.channel.all_to_all(by_place, received, range(self.rank - place, self.rank - place + local))
        self.kernels.quantize(_whole_blocks(received.shape[1]), received, by_place[0])
        self.channel.all_to_all(spare[:hosts], sent[:hosts], range(place, self.size, local))
        return sent[:hosts], spare
