"""What one optimizer keeps for one bucket."""

from collections.abc import Callable, Hashable, Iterator

import torch

from zfx.ir.state import FLOOR_DTYPE, MOMENT_BLOCK, StateSpec
from zfx.ir.values import Span, Tier
from zfx.runtime.device.background import finish_updates
from zfx.runtime.kernels import Table, codes
from zfx.runtime.memory.bucket_store import BucketStore
from zfx.runtime.memory.buffers import Buffer

PIECE = 1 << 18  # elements that are decoded or encoded at a time


class MomentStore:
    """Buffers lie like the shard. In memory they leave out the slots of other optimizers, in whole blocks."""

    def __init__(self, home: BucketStore, slots: frozenset[int]) -> None:
        self.home, self.slots = home, slots
        self.buffers: dict[str, Buffer] = {}
        self.floors: dict[str, torch.Tensor] = {}
        """Of quantised state. They stay where the update runs, so those of a file are in host memory."""
        self._type = home.moment_type(home.bucket.master_dtype)
        self.is_offloaded = self._type.tier is not Tier.DEVICE
        self._tables: dict[Hashable, Table] = {}
        self._shifts: dict[int, int] = {}
        unit, end = home.bucket.shard_numel if self._type.tier is Tier.NVME else MOMENT_BLOCK, 0
        for index in sorted(slots):
            slot = home.bucket.slots[index]
            self._shifts[index] = (slot.offset - end) // unit * unit
            end = slot.offset - self._shifts[index] + slot.chunk
        self._length = self._type.numel - (self._type.numel - max(end, 1)) // unit * unit

    def buffer(self, spec: StateSpec) -> Buffer:
        if spec.name not in self.buffers:
            storage, bucket = self.home.storage, self.home.bucket
            value = self._type.but(shape=(self._length,), dtype=spec.dtype or bucket.master_dtype)
            if count := spec.floor_count(self._length, len(bucket.slots)):
                floors = storage.device.empty(count, FLOOR_DTYPE, host=value.tier is not Tier.DEVICE)
                self.floors[spec.name] = floors.zero_()
            self.buffers[spec.name] = storage.allocate(value, bucket, zero=True)
        return self.buffers[spec.name]

    def start(self, index: int) -> int:
        return self.home.bucket.slots[index].offset - self._shifts[index]

    def rows(self, spec: StateSpec, index: int) -> torch.Tensor:
        """This rank's part of one parameter's state."""
        finish_updates()
        slot, part, start = self.home.bucket.slots[index], self.home.tables.part, self.start(index)
        return self.buffer(spec).tensor[start : start + slot.length(part)].view(slot.shard_shape(part))

    def table(self, span: Span, bases: tuple[int | None, ...], only: tuple[int, ...]) -> Table:
        """For the update kernel. `bases` are those of the master, the gradient, the weight and the moments."""
        if (span, bases, only) not in self._tables:
            tables, rows = self.home.tables, []
            for *row, moment, offset, index in tables.rows(span, *bases, 0, only=only):
                slot = tables.bucket.slots[index]
                position = slot.start_in_whole(tables.part) - slot.whole_offset + offset - slot.offset
                rows.append((*row, index, moment - self._shifts[index], position))
            self._tables[span, bases, only] = Table(rows)
        return self._tables[span, bases, only]

    def release_pages(self) -> None:
        for buffer in self.buffers.values():
            if buffer.file is not None:
                buffer.file.release()

    # Quantised state, by elements of this rank's part of a parameter.

    def _pieces(self, spec: StateSpec, index: int) -> Iterator[tuple[Span, torch.Tensor, torch.Tensor, int]]:
        rows, first = self.rows(spec, index).view(-1), self.start(index)
        for border in range(-(first % MOMENT_BLOCK), len(rows), PIECE) if len(rows) else ():
            start, stop = max(border, 0), min(border + PIECE, len(rows))
            floors = codes.floors_of(self.floors[spec.name], index, first + start, first + stop)
            yield (start, stop), rows[start:stop], floors, start - border

    def decoded(self, spec: StateSpec, index: int, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Piece by piece, in bf16, which is exact."""
        for (first, end), piece, floors, skipped in self._pieces(spec, index):
            if first < stop and start < end:
                values = codes.decode(piece, floors, skipped, spec.is_signed)
                yield values[max(start - first, 0) : stop - first].bfloat16()

    def encode(self, spec: StateSpec, index: int, read: Callable[[int, int], torch.Tensor]) -> None:
        """`read(start, stop)` gives the values."""
        for span, piece, floors, skipped in self._pieces(spec, index):
            new_codes, new_floors = codes.encode(read(*span).to(piece.device), skipped, spec.is_signed)
            piece.copy_(new_codes)
            floors.copy_(new_floors)
