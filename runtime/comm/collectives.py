"""Gathers and reductions of buckets, in the way that is fastest on each backend. Each blocks its own stream only.

NCCL runs its own collectives on rank-major buffers. gloo's reduce-scatter sends as much as an all-reduce, and its
all-gather copies twice, so there the ranks exchange rows directly, from and into place, and add in fp32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zfx.ir.cost import is_packed
from zfx.ir.values import StreamName
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rounds import lost_contact
from zfx.runtime.kernels import kernels_for
from zfx.runtime.memory.buffers import Buffer, Tables

Message = tuple[int, int, torch.Tensor]  # peer, tag, data
# Renamed in torch 2.13.
ALL_GATHER: Callable[..., Any] = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
REDUCE_SCATTER: Callable[..., Any] = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Channel:
    """One model's use of one process group, from one stream."""

    def __init__(self, group: Any, world: World, stream: StreamName) -> None:
        self._sync, self._stream = world.sync, world.device.streams[stream]
        self.group, self.device, self.native = group, world.device, world.native
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.ranks_per_host = world.ranks_per_host(group)
        self.kernels = kernels_for(world.device.torch_device)
        self._scratch: torch.Tensor | None = None
        self.admit = functools.partial(world.admit, group)

    def submit(self, doing: str, work: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        def run() -> None:
            try:
                work(*args, **kwargs)
            except Exception as error:
                if self._sync.size == 1:
                    raise
                reported = lost_contact(doing, error)
                self.device.failure.error = self.device.failure.error or reported
                self._sync.give_up(reported)  # The caller's thread may be in a round, and the others in this.
                raise reported from error

        self._stream.submit(run)

    def scratch(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        if self._scratch is None or self._scratch.numel() < nbytes:
            self._scratch = None
            self._scratch = self.device.empty(nbytes, torch.uint8)
        return self._scratch[:nbytes].view(dtype)

    def exchange(self, sends: list[Message], receives: list[Message]) -> None:
        """NCCL has no tags, so two ranks must list their messages to each other in one order."""
        if self.native:
            ends = ((dist.irecv, receives), (dist.isend, sends))
            messages = [(op, peer, data) for op, listed in ends for peer, _, data in listed if data.numel()]
            peers = [dist.P2POp(op, data, group=self.group, group_peer=peer) for op, peer, data in messages]
            for work in dist.batch_isend_irecv(peers) if peers else ():
                work.wait()
            return
        works = [self.group.recv([data], peer, tag) for peer, tag, data in receives if data.numel()]
        works += [self.group.send([data], peer, tag) for peer, tag, data in sends if data.numel()]
        for work in works:
            work.wait(self._sync.timeout)

    def sum(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            self.admit("all_reduce", tensor.dtype, tensor.numel())
            dist.all_reduce(tensor, group=self.group)

    def all_reduce(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        """`how` holds the scale, and whether to add, for `Kernels.combine`."""
        self.sum(partial.flat())
        table = tables.table(tables.everything, partial.base, target.base)
        self.kernels.combine(table, partial.tensor, target.tensor, **how)

    def all_gather(self, shard: Buffer, whole: Buffer, tables: Tables) -> None:
        bucket, tensor = tables.bucket, whole.tensor
        if shard.tensor is not tensor:
            self.kernels.combine(tables.table(tables.everything, shard.base, whole.base), shard.tensor, tensor)
        if bucket.ways == 1:
            return
        if is_packed(bucket, self.native):
            packed = self.scratch(bucket.whole_numel, tensor.dtype)
            self.kernels.combine(tables.rank_major(packing=True, own=True), tensor, packed)
            self.gather_rank_major(packed.view(self.size, -1))
            self.kernels.combine(tables.rank_major(packing=False, own=False), packed, tensor)
        elif self.native:
            self.gather_rank_major(tensor.view(self.size, -1))
        else:
            # Every rank has its own copy of a scalar.
            slots = [(tag, slot) for tag, slot in enumerate(bucket.slots) if slot.shape]
            own = [(tag, _rows(tensor, slot, self.rank)) for tag, slot in slots]
            self.exchange(
                [(peer, tag, rows) for peer in self.peers for tag, rows in own],
                [(peer, tag, _rows(tensor, slot, peer)) for peer in self.peers for tag, slot in slots],
            )

    def gather_rank_major(self, shards: torch.Tensor) -> None:
        if self.native:
            raw = shards.view(torch.uint8)  # NCCL lacks some dtypes that frozen weights may have.
            self.admit("all_gather", raw.numel())
            ALL_GATHER(raw.view(-1), raw[self.rank], group=self.group)
        else:
            own = shards[self.rank]
            self.exchange([(peer, 0, own) for peer in self.peers], [(peer, 0, shards[peer]) for peer in self.peers])

    def all_to_all(self, sent: torch.Tensor, received: torch.Tensor, members: range) -> None:
        """Row i goes to the ith of the members, and comes from it. The other ranks do so among themselves."""
        if self.native:
            rows = None if len(members) == self.size else [int(rank in members) for rank in range(self.size)]
            self.admit("all_to_all", sent.numel(), len(members), members.step)
            dist.all_to_all_single(received, sent, rows, rows, group=self.group)
        else:
            own, others = members.index(self.rank), [pair for pair in enumerate(members) if pair[1] != self.rank]
            received[own].copy_(sent[own])
            others = others[own:] + others[:own]
            self.exchange([(peer, 0, sent[i]) for i, peer in others], [(peer, 0, received[i]) for i, peer in others])

    def reduce_scatter(self, partial: Buffer, target: Buffer, tables: Tables, **how: Any) -> None:
        bucket, tensor = tables.bucket, partial.tensor
        if bucket.ways == 1:
            self.all_reduce(partial, target, tables, **how)
        elif is_packed(bucket, self.native):
            spare = 0 if self.native else bucket.shard_numel * (self.size - 1)
            packed, others = self.scratch(bucket.whole_numel + spare, tensor.dtype).split([bucket.whole_numel, spare])
            self.kernels.combine(tables.rank_major(packing=True), tensor, packed)
            self.reduce_rank_major(packed, target, tables, others, **how)
        elif self.native:
            self.reduce_rank_major(tensor, target, tables, **how)
        else:
            others = self.scratch(bucket.shard_numel * (self.size - 1), tensor.dtype).view(self.size - 1, -1)
            slots = list(enumerate(bucket.slots))
            self.exchange(
                [(peer, tag, _rows(tensor, slot, peer)) for peer in self.peers for tag, slot in slots],
                [
                    (peer, tag, received[slot.offset : slot.offset + slot.length(self.rank)])
                    for peer, received in zip(self._senders(), others, strict=True)
                    for tag, slot in slots
                ],
            )
            self.kernels.combine(tables.table(tables.everything, None, 0), tensor, target.tensor, parts=others, **how)

    def reduce_rank_major(
        self, packed: torch.Tensor, target: Buffer, tables: Tables, others: torch.Tensor | None = None, **how: Any
    ) -> None:
        shards = packed.view(self.size, -1)
        if self.size == 1:
            others = None
        elif self.native:
            self.admit("reduce_scatter", packed.dtype, packed.numel())
            REDUCE_SCATTER(shards[self.rank], packed, group=self.group)
            others = None
        else:
            others = self.scratch(shards[1:].numel(), packed.dtype) if others is None else others
            others = others.view(self.size - 1, -1)
            self.exchange(
                [(peer, 0, shards[peer]) for peer in self.peers],
                [(peer, 0, received) for peer, received in zip(self._senders(), others, strict=True)],
            )
        table = tables.table(tables.everything, 0, 0)
        self.kernels.combine(table, shards[self.rank], target.tensor, parts=others, **how)

    def sum_own_row(self, rows: torch.Tensor, total: torch.Tensor, room: Callable[..., torch.Tensor]) -> None:
        """Sums this rank's row over the ranks. `total` may be that row. `room` is like `scratch`."""
        if self.size > 1 and self.native:
            self.admit("reduce_scatter", rows.dtype, rows.numel().bit_length())
            REDUCE_SCATTER(total, rows.view(-1), group=self.group)
        elif self.size > 1:
            terms = room(rows.numel(), rows.dtype).view(rows.shape)
            self.all_to_all(rows, terms, range(self.size))
            torch.sum(terms, 0, out=total)

    def _senders(self) -> list[int]:
        return sorted(self.peers)


class Exchange:
    """A collective on an ordinary tensor. It is made on the compute stream, and `run` on the channel's."""

    def __init__(self, channel: Channel, op: str, tensor: torch.Tensor, other: int | None = None, scale: float = 1.0):
        self._channel, self._op, self._shift, self._scale = channel, op, other or 0, scale
        self._sent = tensor.detach().contiguous()
        rows = {"all_gather": lambda n: n * channel.size, "reduce_scatter": lambda n: n // channel.size}.get(op)
        self.result = _room(tensor, (rows(len(tensor)), *tensor.shape[1:]) if rows else tensor.shape)

    def run(self) -> None:
        channel, sent, result = self._channel, self._sent, self.result
        stays = channel.size == 1 or (self._op == "send_receive" and not self._shift % channel.size)
        if not stays:  # Sizes may vary from step to step, so those of one magnitude count as one.
            channel.admit(self._op, sent.dtype, sent.numel().bit_length(), self._shift)
        if stays:
            result.copy_(sent)
        elif self._op == "all_reduce":
            dist.all_reduce(result.copy_(sent), group=channel.group)
        elif self._op == "send_receive":
            ends = ((dist.isend, sent, self._shift), (dist.irecv, result, -self._shift))
            peers = [
                dist.P2POp(op, x, group=channel.group, group_peer=(channel.rank + far) % channel.size)
                for op, x, far in ends
            ]
            for work in dist.batch_isend_irecv(peers):
                work.wait()
        elif self._op == "reduce_scatter":
            channel.sum_own_row(sent.view(channel.size, result.numel()), result.view(-1), channel.device.empty)
        else:
            (ALL_GATHER if self._op == "all_gather" else dist.all_to_all_single)(result, sent, group=channel.group)
        if self._scale != 1:
            result.mul_(self._scale)


class RaggedExchange:
    """An `all_to_all` with a number of rows for each rank. It is made and run as an `Exchange` is."""

    def __init__(self, channel: Channel, tensor: torch.Tensor, sent: torch.Tensor, received: torch.Tensor) -> None:
        self._channel, self._counts = channel, (received.tolist(), sent.tolist())
        self._sent = tensor.detach().contiguous()
        self.result = _room(tensor, (sum(self._counts[0]), *tensor.shape[1:]))

    def run(self) -> None:
        (*received, _), (*sent, _) = self._counts
        self._channel.admit("all_to_all", self._sent.dtype)
        self.result[sum(received) :].zero_()
        rows = self.result[: sum(received)], self._sent[: sum(sent)]
        dist.all_to_all_single(*rows, received, sent, group=self._channel.group)


def _room(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A stream's thread writes it, and that is never in inference mode."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _rows(whole: torch.Tensor, slot: Any, part: int) -> torch.Tensor:
    start = slot.start_in_whole(part)
    return whole[start : start + slot.length(part)]
