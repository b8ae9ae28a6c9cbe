"""Where each parameter lies in the flat buffers that ranks exchange.

A bucket's *shard* holds one rank's part of each of its parameters, one slot after another. Its *whole* buffer is
`ways` times as long and holds each parameter in one piece, at about `ways` times its shard offset, so a weight is a
plain view of it. Where a mesh axis splits the parameters, a *block* buffer holds just this rank's block of each.
The layout follows from the model and the options alone, never from a trace.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import torch

from zfx.errors import OptionError
from zfx.ir.mesh import REPLICATE, SHARD, Mesh
from zfx.ir.splits import WeightSplit, weight_splits
from zfx.options import MeshShape, Options
from zfx.quantized.detection import quantized_weights
from zfx.quantized.format import WORD

SLOT_ALIGNMENT = 8  # elements: 16-byte accesses for 16-bit types
# Padding, in all ranks' shards together, that is worth having whole rows or aligned shards: a number or a share.
FREE_PADDING, PADDING_FOR_ROWS, PADDING_FOR_ALIGNMENT = 56, 0.02, 0.01
BUCKETS_PER_MODEL = 32
CRUMBS_PER_BUCKET = 64
LARGEST_DEFAULT_BUCKET = 1 << 25


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The working dtype."""
    trainable: bool
    split: WeightSplit | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Slot:
    """One parameter in a bucket. Rows are split as by `torch.chunk`; every rank has a copy of a scalar.

    On three or more ranks, those copies' gradients may be summed in different orders, and so be rounded differently.
    """

    name: str
    shape: tuple[int, ...]
    offset: int
    ways: int
    flat: bool = False
    """Whether it is flattened first, so that each element counts as a row."""
    split_dim: int = 0
    """Along which its bucket's axis, if there is one, cuts it into blocks."""

    @staticmethod
    def even(name: str, shape: tuple[int, ...], ways: int) -> "Slot":
        """By rows where they split evenly, and otherwise flat."""
        rows, flat = Slot(name, shape, 0, ways), Slot(name, shape, 0, ways, flat=True)
        return rows if (rows.chunk - flat.chunk) * ways <= max(FREE_PADDING, PADDING_FOR_ROWS * rows.numel) else flat

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def split_shape(self) -> tuple[int, ...]:
        return (self.numel,) if self.flat else self.shape

    @cached_property
    def rows_per_rank(self) -> int:
        return -(-self.split_shape[0] // self.ways) if self.shape else 1

    @cached_property
    def chunk(self) -> int:
        """Elements per rank, padding included."""
        return self.rows_per_rank * math.prod(self.split_shape[1:])

    @property
    def whole_offset(self) -> int:
        return _aligned(self.offset * self.ways)

    def rows(self, part: int) -> range:
        return range(self.split_shape[0])[part * self.rows_per_rank : (part + 1) * self.rows_per_rank]

    def shard_shape(self, part: int) -> tuple[int, ...]:
        return (len(self.rows(part)), *self.split_shape[1:]) if self.shape else ()

    def length(self, part: int) -> int:
        return math.prod(self.shard_shape(part))

    def start_in_whole(self, part: int) -> int:
        return self.whole_offset + (part * self.chunk if self.shape else 0)

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.whole_offset : self.whole_offset + self.numel].view(self.shape)

    def shard_of(self, tensor: torch.Tensor, part: int) -> torch.Tensor:
        """The rows of a whole parameter that belong to `part`."""
        if not self.shape:
            return tensor
        rows = self.rows(part)
        return (tensor.reshape(-1) if self.flat else tensor)[rows.start : rows.stop]


@dataclass(frozen=True)
class Bucket:
    index: int
    slots: tuple[Slot, ...]
    shard_numel: int
    ways: int
    dtype: torch.dtype
    trainable: bool
    persistent: bool
    """Its parameters are below the persistence threshold."""
    axis: str | None = None
    """Each rank along it computes with one block of each parameter."""
    blocks: int = 1

    @cached_property
    def indices(self) -> dict[str, int]:
        """Of the slots, by name."""
        return {slot.name: index for index, slot in enumerate(self.slots)}

    def block_shape(self, slot: Slot) -> tuple[int, ...]:
        return tuple(size // self.blocks if dim == slot.split_dim else size for dim, size in enumerate(slot.shape))

    @cached_property
    def block_offsets(self) -> tuple[int, ...]:
        """Where each slot starts in a block buffer, and then its end. The ranks with one block can split it evenly."""
        *starts, end = itertools.accumulate((_aligned(slot.numel // self.blocks) for slot in self.slots), initial=0)
        unit = max(self.ways // self.blocks, 1) * SLOT_ALIGNMENT
        return *starts, -(-end // unit) * unit

    def block_view(self, buffer: torch.Tensor, index: int) -> torch.Tensor:
        slot, start = self.slots[index], self.block_offsets[index]
        return buffer[start : start + slot.numel // self.blocks].view(self.block_shape(slot))

    @property
    def whole_numel(self) -> int:
        return self.shard_numel * self.ways

    @cached_property
    def master_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @cached_property
    def label(self) -> str:
        """The module that holds the bucket, or the range of modules."""
        first, last = (slot.name.split(".") for slot in (self.slots[0], self.slots[-1]))
        if len(self.slots) == 1:
            return ".".join(first[:-1] or first)
        shared = next(i for i, pair in enumerate(zip([*first, ""], [*last, "."], strict=False)) if pair[0] != pair[1])
        if shared and not first[shared].isdigit():
            return ".".join(first[:shared])
        return f"{'.'.join(first[: shared + 1])} to {'.'.join(last[: shared + 1])}"


@dataclass(frozen=True)
class Layout:
    buckets: tuple[Bucket, ...]
    world_size: int
    ways: int
    """Into how many parts state is split: the ranks of a replica, or 1 at stage 0."""
    replicas: int = 1
    inner: MeshShape = ()

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(((REPLICATE, self.replicas), (SHARD, self.world_size // self.replicas)), self.inner)

    @cached_property
    def places(self) -> dict[str, tuple[Bucket, Slot]]:
        return {slot.name: (bucket, slot) for bucket in self.buckets for slot in bucket.slots}

    def with_trainable(self, indices: set[int]) -> "Layout":
        buckets = (replace(bucket, trainable=bucket.trainable or bucket.index in indices) for bucket in self.buckets)
        return replace(self, buckets=tuple(buckets))


def describe_parameters(model: torch.nn.Module, options: Options) -> list[Parameter]:
    parameters = []
    formats = {found.name: found.format for found in quantized_weights(model)}
    splits = weight_splits(model, options, formats)
    for name, tensor in model.named_parameters():
        if name in formats:
            parameters.append(Parameter(name, (formats[name].words,), WORD, False))
            continue
        if isinstance(tensor, torch.nn.parameter.UninitializedParameter):
            raise OptionError(f"{name} has no shape yet: run the lazy module once before compiling.")
        if tensor.layout is not torch.strided or (tensor.is_complex() and tensor.requires_grad):
            raise OptionError(f"{name} is sparse or complex: store it as a dense real tensor (torch.view_as_real).")
        dtype = options.working_dtype(tensor.dtype)
        parameters.append(Parameter(name, tuple(tensor.shape), dtype, tensor.requires_grad, splits.get(name)))
    return parameters


def plan_layout(parameters: Sequence[Parameter], options: Options, world_size: int) -> Layout:
    """Groups neighbouring parameters of one kind, cutting between modules wherever sizes allow."""
    mesh = Mesh.of(options.mesh, world_size, options.expert_parallel)
    ways = 1 if options.stage == 0 else mesh.size(SHARD)
    shards_weights = options.stage in (3, "auto")
    kinds: dict[tuple[torch.dtype, bool, bool, str | None], list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        axis = parameter.split.axis if parameter.split else None
        persistent = shards_weights and not axis and parameter.numel < options.persistence_threshold
        kinds[parameter.dtype, parameter.trainable, persistent, axis].append(parameter)

    total = sum(parameter.numel for parameter in parameters)
    # Small buckets cost latency, and with sharded weights large ones cost memory.
    smallest = 1 << 14 if shards_weights else 1 << 18
    target = options.bucket_size or min(max(total // BUCKETS_PER_MODEL, smallest), LARGEST_DEFAULT_BUCKET)
    largest_module = options.bucket_size or 2 * target
    groups = [
        (group, kind) for kind, members in kinds.items() for group in _merge(_modules(members, largest_module), target)
    ]
    position = {parameter.name: index for index, parameter in enumerate(parameters)}
    groups.sort(key=lambda item: position[item[0][0].name])

    buckets = []
    for index, (group, kind) in enumerate(groups):
        slots, shard_numel = _place(group, ways)
        buckets.append(Bucket(index, slots, shard_numel, ways, *kind, mesh.size(kind[-1] or "")))
    return Layout(tuple(buckets), world_size, ways, mesh.size(REPLICATE), mesh.inner)


def _place(parameters: Sequence[Parameter], ways: int) -> tuple[tuple[Slot, ...], int]:
    """The slots, and the length of a shard."""

    def padded(offset: int, numel: int) -> int:
        is_cheap = (_aligned(offset) - offset) * ways <= max(FREE_PADDING, PADDING_FOR_ALIGNMENT * numel)
        return _aligned(offset) if is_cheap else offset

    slots, end = [], 0
    for parameter in parameters:
        slot, dim = Slot.even(parameter.name, parameter.shape, ways), parameter.split.dim if parameter.split else 0
        slot = replace(slot, offset=padded(end, parameter.numel), split_dim=dim)
        slots.append(slot)
        end = max(slot.offset + slot.chunk, -(-(slot.whole_offset + slot.numel) // ways))
    return tuple(slots), padded(max(end, 1), _size(parameters))


def _aligned(offset: int) -> int:
    return -(-offset // SLOT_ALIGNMENT) * SLOT_ALIGNMENT


def _size(parameters: Sequence[Parameter]) -> int:
    return sum(parameter.numel for parameter in parameters)


class _Border(Enum):
    """Of a module that is too large for one bucket."""

    OPENS = auto()
    CLOSES = auto()


def _modules(parameters: list[Parameter], limit: int, depth: int = 0) -> Iterator[list[Parameter] | _Border]:
    """The largest modules of at most `limit` elements."""
    children: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        children[parameter.name.split(".")[depth]].append(parameter)
    for members in children.values():
        if len(members) == 1 or _size(members) <= limit:
            yield members
        else:
            yield _Border.OPENS
            yield from _modules(members, limit, depth + 1)
            yield _Border.CLOSES


def _merge(modules: Iterator[list[Parameter] | _Border], target: int) -> list[list[Parameter]]:
    """A crumb, such as a norm's weight, joins a neighbour in its module rather than cost a collective of its own."""
    groups: list[list[Parameter]] = [[]]
    size = 0
    for item in modules:
        is_crumb = size * CRUMBS_PER_BUCKET <= target
        if isinstance(item, list):
            if not is_crumb and _size(item) * CRUMBS_PER_BUCKET > target and size + _size(item) > target:
                groups.append([])
                size = 0
            groups[-1] += item
            size += _size(item)
        elif not is_crumb or (item is _Border.CLOSES and len(groups) > 1):
            if is_crumb:
                crumbs = groups.pop()
                groups[-1] += crumbs
            groups.append([])
            size = 0
    return [group for group in groups if group]
