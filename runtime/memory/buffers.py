"""A bucket's buffers at run time, and the tables that tell kernels where each parameter lies in them."""

import contextlib
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import torch

from zfx.ir.blocks import BLOCK, blocks_in
from zfx.ir.layout import Bucket, Slot
from zfx.ir.values import Form, Span, Value
from zfx.runtime.device.huge_pages import empty_on_host
from zfx.runtime.kernels import Table
from zfx.runtime.memory.disk import ALIGNMENT, DiskFile

PIECE = 1 << 20  # elements that are staged at a time outside a program


class Buffer(NamedTuple):
    """A span of this rank's shard, in memory that may hold more."""

    tensor: torch.Tensor
    span: Span
    base: int | None
    """Which element of the shard `tensor[0]` is, or None if `tensor` is a whole buffer."""
    file: DiskFile | None = None
    """For a buffer on disk, `tensor` is the file's mapping."""

    @classmethod
    def of(cls, tensor: torch.Tensor, value: Value, bucket: Bucket, file: DiskFile | None = None) -> "Buffer":
        span = value.span or (0, bucket.shard_numel)
        return cls(tensor, span, span[0] if value.form is Form.SHARD or bucket.ways == 1 else None, file)

    def piece(self, span: Span) -> "Buffer":
        return Buffer(self.tensor, span, self.base, self.file)

    def flat(self) -> torch.Tensor:
        assert self.base is not None
        return self.tensor[self.span[0] - self.base : self.span[1] - self.base]

    def blocks(self) -> torch.Tensor:
        """Its bytes, to the end of the last disk block. Host staging is allocated in whole blocks."""
        raw = self.flat().view(torch.uint8)
        return raw.as_strided((-(-raw.numel() // ALIGNMENT) * ALIGNMENT,), (1,))


class Tables:
    """Builds each table once."""

    def __init__(self, bucket: Bucket, part: int) -> None:
        self.bucket, self.part = bucket, part
        self.everything: Span = (0, bucket.shard_numel)
        self._tables: dict[Hashable, Table] = {}
        self._views: dict[Hashable, tuple[torch.Size, tuple[int, ...], int]] = {}

    def place(self, slot: Slot, base: int | None, part: int | None = None) -> int:
        """Where a rank's rows of a parameter start, in a buffer with this base."""
        return slot.start_in_whole(self.part if part is None else part) if base is None else slot.offset - base

    def rows(self, span: Span, *bases: int | None, only: Collection[int] | None = None) -> list[tuple[int, ...]]:
        """`(length, an offset for each base, the slot's index)` for each parameter in the span. Padding is left out."""
        rows = []
        for index, slot in enumerate(self.bucket.slots):
            start, stop = max(span[0], slot.offset), min(span[1], slot.offset + slot.length(self.part))
            if start < stop and (only is None or index in only):
                rows.append((stop - start, *(self.place(slot, base) + start - slot.offset for base in bases), index))
        return rows

    def table(self, span: Span, *bases: int | None, only: tuple[int, ...] | None = None) -> Table:
        key = (span, bases, only)
        if key not in self._tables:
            self._tables[key] = Table([row[:-1] for row in self.rows(span, *bases, only=only)])
        return self._tables[key]

    def rank_major(self, *, packing: bool, own: bool | None = None) -> Table:
        """Between a whole buffer and one shard after another: for this rank, for the others, or for all."""
        key = ("rank major", packing, own)
        if key not in self._tables:
            rows = []
            for part in (part for part in range(self.bucket.ways) if own in (None, part == self.part)):
                for slot in self.bucket.slots:
                    ends = (slot.start_in_whole(part), part * self.bucket.shard_numel + slot.offset)
                    if slot.shape or packing:
                        rows.append((slot.length(part), *(ends if packing else ends[::-1])))
            self._tables[key] = Table(rows)
        return self._tables[key]

    def in_blocks(self, base: int | None, *, all_ranks: bool = False, scalars: bool = True) -> Table:
        """Between a buffer and the blocks of this rank's shard, or those of one shard after another."""
        key = ("blocks", base, all_ranks, scalars)
        if key not in self._tables:
            rows, code = [], 0
            for turn, part in enumerate(range(self.bucket.ways) if all_ranks else [self.part]):
                shift = 0 if base is None else turn * self.bucket.shard_numel
                for slot in self.bucket.slots:
                    if slot.shape or scalars:
                        rows.append((slot.length(part), shift + self.place(slot, base, part), code))
                    code += blocks_in(slot) * BLOCK
            self._tables[key] = Table(rows or [(0, 0, 0)])
        return self._tables[key]

    def view(self, buffer: Buffer, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's rows of one parameter, taken from `tensor`, an alias of the buffer's."""
        if (key := (index, buffer.base)) not in self._views:  # Each step makes a view for each gradient.
            slot = self.bucket.slots[index]
            like = torch.empty(slot.shard_shape(self.part), device="meta")
            self._views[key] = like.shape, like.stride(), self.place(slot, buffer.base)
        shape, strides, start = self._views[key]
        return tensor.as_strided(shape, strides, tensor.storage_offset() + start)


def transfer(source: Buffer, target: Buffer, tables: Tables) -> None:
    """Copies a span between tiers, in its dtype."""
    if source.file is not None:
        source.file.read(source.span[0] * source.tensor.itemsize, target.blocks())
    elif target.file is not None:
        target.file.write(target.span[0] * target.tensor.itemsize, source.blocks())
    else:
        copy_rows(source, target, tables, non_blocking=True)


def copy_rows(source: Buffer, target: Buffer, tables: Tables, *, non_blocking: bool = False) -> None:
    if source.file is not None:
        for start in range(*source.span, PIECE):
            span = (start, min(start + PIECE, source.span[1]))
            with staged(source.piece(span), writes=False) as piece:
                copy_rows(piece, target.piece(span), tables)
        return
    if source.base is not None and target.base is not None:
        target.flat().copy_(source.flat(), non_blocking=non_blocking)
        return
    for length, start, destination, _ in tables.rows(source.span, source.base, target.base):
        rows = source.tensor[start : start + length]
        target.tensor[destination : destination + length].copy_(rows, non_blocking=non_blocking)


@contextlib.contextmanager
def elements(buffer: Buffer, start: int, length: int, *, writes: bool = True) -> Iterator[torch.Tensor]:
    """Any range of `buffer.tensor`, staged if it is on disk."""
    first = 0 if buffer.file is None else start - start % ALIGNMENT
    with staged(buffer.piece((first, start + length)), writes=writes) as near:
        yield near.tensor[start - first : start - first + length]


@contextlib.contextmanager
def staged(buffer: Buffer, *, reads: bool = True, writes: bool = True) -> Iterator[Buffer]:
    """A buffer on disk, in host memory. Through its mapping a bad disk would be a bus error, not an exception."""
    if buffer.file is None:
        yield buffer
        return
    (start, stop), dtype = buffer.span, buffer.tensor.dtype
    raw = empty_on_host((stop - start) * dtype.itemsize + 2 * ALIGNMENT, torch.uint8)
    staging = Buffer(raw[-raw.data_ptr() % ALIGNMENT :][: raw.numel() - ALIGNMENT].view(dtype), buffer.span, start)
    if reads:
        buffer.file.read(start * dtype.itemsize, staging.blocks())
    yield staging
    if writes:
        buffer.file.write(start * dtype.itemsize, staging.blocks())
