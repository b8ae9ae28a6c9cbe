"""The types of the values in a step graph."""

import functools
import math
import operator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import torch

from zfx.ir.mesh import COORDINATES, SHARD, Axes

Span = tuple[int, int]


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Role(StrEnum):
    ACTIVATION = "activation"
    WEIGHT = "weight"
    GRADIENT = "gradient"
    MASTER = "master"
    MOMENT = "moment"


class Form(StrEnum):
    """A value's placement on one mesh axis."""

    WHOLE = "whole"
    SHARD = "shard"
    """This rank's part."""
    PARTIAL = "partial"
    """Whole in size, but only this rank's term of a sum over ranks."""


class Placements(NamedTuple):
    """A value is whole on every axis that isn't listed."""

    sharded: Axes = ()
    partial: Axes = ()

    @functools.cache  # noqa: B019 (there are only a few)
    def on(self, axis: str) -> Form:
        return Form.SHARD if axis in self.sharded else Form.PARTIAL if axis in self.partial else Form.WHOLE

    @functools.cache  # noqa: B019
    def but(self, form: Form, *axes: str) -> "Placements":
        sharded, partial = (set(listed).difference(axes) for listed in self)
        {Form.SHARD: sharded, Form.PARTIAL: partial}.get(form, set()).update(axes)
        return Placements(tuple(sorted(sharded)), tuple(sorted(partial)))


class Tier(StrEnum):
    DEVICE = "device"
    CPU = "cpu"
    NVME = "nvme"


class StreamName(StrEnum):
    COMPUTE = "compute"
    GATHER = "gather"
    REDUCE = "reduce"
    EXCHANGE = "exchange"
    """For activations along the inner axes. Compute waits for them, so they mustn't queue behind reductions."""
    TO_DEVICE = "to_device"
    TO_HOST = "to_host"
    DEVICE_UPDATE = "device_update"
    HOST = "host"
    READ = "read"
    UPDATE_READ = "update_read"
    """The update reads on a stream of its own, so that the next forward's reads needn't queue behind it."""
    WRITE = "write"


@dataclass(frozen=True, slots=True, init=False)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    placements: Placements
    tier: Tier
    in_flight: bool
    bucket: int | None
    """Set for a flat buffer, and None for an ordinary tensor."""
    span: Span | None
    """Which elements of the bucket's shard a buffer of form SHARD holds."""
    symbolic_shape: tuple[str, ...] | None
    """An expression for each dimension, where shapes vary. `shape` is then that of one call."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        role: Role = Role.ACTIVATION,
        form: Form | None = None,
        tier: Tier = Tier.DEVICE,
        in_flight: bool = False,
        bucket: int | None = None,
        span: Span | None = None,
        symbolic_shape: tuple[str, ...] | None = None,
        placements: Placements = Placements(),  # noqa: B008
    ) -> None:
        """`form` sets the placement on the shard axis."""
        placements = placements if form is None else placements.but(form, SHARD)
        given = (shape, dtype, role, placements, tier, in_flight, bucket, span, symbolic_shape)
        for assign, value in zip(_VALUE_SETTERS, given, strict=True):
            assign(self, value)

    @property
    def form(self) -> Form:
        """Its placement on the shard axis."""
        return self.placements.on(SHARD)

    @property
    def is_block(self) -> bool:
        """Whether it is a flat buffer with this rank's block of each parameter, in the place of the whole."""
        return self.bucket is not None and not COORDINATES.keys().isdisjoint(self.placements.sharded)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def but(self, **changes: Any) -> "Value":
        """`dataclasses.replace` takes twice as long, and passes and the verifier call this for every buffer."""
        return Value(**dict(zip(self.__slots__, _value_fields(self), strict=True), **changes))

    def sliced(self, start: int, stop: int) -> "Value":
        return self.but(shape=(stop - start,), form=Form.SHARD, span=(start, stop))

    def __str__(self) -> str:
        shape = ", ".join(map(str, self.symbolic_shape or self.shape))
        words = [f"{str(self.dtype).removeprefix('torch.')}[{shape}]"]
        if self.role is not Role.ACTIVATION:
            words += [self.form, self.role]
        for axis in (*self.placements.sharded, *self.placements.partial):
            words += [f"{self.placements.on(axis)} on {axis}"] * (axis != SHARD or self.role is Role.ACTIVATION)
        if self.tier is not Tier.DEVICE:
            words.append(f"on {self.tier}")
        if self.in_flight:
            words.append("in flight")
        return " ".join(words)


_value_fields = operator.attrgetter(*Value.__slots__)
_VALUE_SETTERS = [vars(Value)[name].__set__ for name in Value.__slots__]
Result = Value | tuple["Result", ...] | None
"""What a node gives: a tensor, several, or anything else."""


@dataclass(frozen=True, slots=True)
class Info:
    """All that zfx knows about a node."""

    phase: Phase
    result: Result = None
    module: str = ""
    axes: Axes = (SHARD,)
    """Along which a collective runs."""
    quantized: bool = False
    """Whether a bucket's collective sends int8 blocks."""
    runs_on: bool = False
    """Whether a part of the update on the device leaves the compute stream to the next forward."""
