"""A simulated rank's flat buffers. Places are worked out here afresh, from the layout's offsets alone."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zfx.ir.layout import SLOT_ALIGNMENT, Bucket, Slot
from zfx.ir.values import Span, Value


class Elements(NamedTuple):
    """Some of a bucket's elements, padding left out: where each lies, and the number of its parameter's slot."""

    in_whole: Tensor
    in_shard: Tensor
    slot: Tensor


def _start_in_whole(bucket: Bucket, slot: Slot) -> int:
    return next(start for start in itertools.count(slot.offset * bucket.ways) if start % SLOT_ALIGNMENT == 0)


@functools.lru_cache(maxsize=4096)
def elements_of(bucket: Bucket, part: int | None, span: Span | None = None) -> Elements:
    """A span of one rank's shard, or with no `part` the whole bucket."""
    columns = []
    for number, slot in enumerate(bucket.slots):
        numbered = torch.arange(math.prod(slot.shape)).view(slot.shape)
        if part is not None and slot.shape:
            chunks = (numbered.flatten() if slot.flat else numbered).chunk(bucket.ways)
            numbered = chunks[part] if part < len(chunks) else numbered[:0]
        count = numbered.numel()
        in_whole = _start_in_whole(bucket, slot) + numbered.flatten()
        columns.append(torch.stack([in_whole, slot.offset + torch.arange(count), torch.full((count,), number)]))
    table = torch.cat(columns, dim=1)
    return Elements(*(table if span is None else table[:, (span[0] <= table[1]) & (table[1] < span[1])]))


@functools.lru_cache(maxsize=4096)
def elements_in_block(bucket: Bucket, block: int) -> Elements:
    """`in_shard` has their places in a block buffer."""
    columns = []
    for number, slot in enumerate(bucket.slots):
        numbered = torch.arange(math.prod(slot.shape)).view(slot.shape).chunk(bucket.blocks, slot.split_dim)[block]
        count, in_whole = numbered.numel(), _start_in_whole(bucket, slot) + numbered.flatten()
        places = bucket.block_offsets[number] + torch.arange(count)
        columns.append(torch.stack([in_whole, places, torch.full((count,), number)]))
    return Elements(*torch.cat(columns, dim=1))


def poison_for(dtype: torch.dtype) -> float:
    return math.nan if dtype.is_floating_point or dtype.is_complex else 1


class Block:
    """The memory behind a `state` or an `allocate`. It starts as NaN."""

    def __init__(self, value: Value, bucket: Bucket, part: int, is_state: bool, block: int = 0) -> None:
        self.block = block
        self.value, self.bucket, self.part, self.is_state = value, bucket, part, is_state
        self.tensor = torch.full(value.shape, poison_for(value.dtype), dtype=value.dtype)
        self.discarded = False

    def region(self, span: Span | None) -> "Region":
        """None stands for all that the block holds."""
        if self.value.is_block:
            elements = elements_in_block(self.bucket, self.block)
            return Region(self, None, elements, elements.in_shard)
        span = span or self.value.span
        elements = elements_of(self.bucket, None if span is None else self.part, span)
        index = elements.in_whole if self.value.span is None else elements.in_shard - self.value.span[0]
        return Region(self, span, elements, index)

    def parameter(self, name: str) -> "Region":
        """One parameter in a whole buffer."""
        whole = elements_of(self.bucket, None)
        chosen = whole.slot == [slot.name for slot in self.bucket.slots].index(name)
        return Region(self, None, Elements(*(column[chosen] for column in whole)), whole.in_whole[chosen])

    def poison(self) -> None:
        self.tensor.fill_(poison_for(self.tensor.dtype))


@dataclass
class Region:
    block: Block
    span: Span | None
    elements: Elements
    index: Tensor

    @property
    def nbytes(self) -> int:
        """Padding included."""
        return (self.span[1] - self.span[0] if self.span else len(self.block.tensor)) * self.block.tensor.itemsize

    def read(self) -> Tensor:
        return self.block.tensor[self.index]

    def write(self, values: Tensor) -> None:
        if not self.block.discarded:
            self.block.tensor[self.index] = values.to(self.block.tensor.dtype)

    def poison(self) -> None:
        self.block.tensor[self.index] = poison_for(self.block.tensor.dtype)


def view_of(whole: Tensor, bucket: Bucket, name: str) -> Tensor:
    slot = next(slot for slot in bucket.slots if slot.name == name)
    return whole.narrow(0, _start_in_whole(bucket, slot), math.prod(slot.shape)).view(slot.shape)


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
