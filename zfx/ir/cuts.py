"""Which elements of a weight lie both in one rank's shard and in one block."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from zfx.ir.layout import Bucket, Slot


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

    def in_shard(self, shard: torch.Tensor, part: int, block: int, span: slice) -> Iterator[torch.Tensor]:
        """Some of those elements, as views of the part: the rest of a run, whole runs, and the start of another."""
        done, offset = span.start, self.range_of(part)[0]
        while done < span.stop:
            row, within = divmod(done, self.run)
            rows = 0 if within else (span.stop - done) // self.run
            shape = (rows, self.run) if rows else (1, min(self.run - within, span.stop - done))
            start = (row * self.blocks + block) * self.run + within - offset
            yield shard.as_strided(shape, (self.blocks * self.run, 1), shard.storage_offset() + start)
            done += math.prod(shape)


@functools.lru_cache(maxsize=4096)
def cuts_of(bucket: Bucket) -> list[Cut]:
    runs = (math.prod(slot.shape[slot.split_dim :]) // bucket.blocks for slot in bucket.slots)
    return [Cut(slot, bucket.blocks, max(run, 1)) for slot, run in zip(bucket.slots, runs, strict=True)]


def in_piece(span: slice, offsets: tuple[int, ...], slot: int, piece: int, pieces: int) -> slice:
    """What lies of a span of a slot's block in one of the equal pieces of a block buffer with these offsets."""
    length = offsets[-1] // pieces
    start = max(span.start, piece * length - offsets[slot])
    return slice(start, max(start, min(span.stop, (piece + 1) * length - offsets[slot])))
