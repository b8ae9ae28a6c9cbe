"""The types of the values in a step graph."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch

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
    WHOLE = "whole"
    SHARD = "shard"
    """This rank's part."""
    PARTIAL = "partial"
    """Whole in size, but only this rank's term of a sum over ranks."""


class Tier(StrEnum):
    DEVICE = "device"
    CPU = "cpu"
    NVME = "nvme"


class StreamName(StrEnum):
    COMPUTE = "compute"
    GATHER = "gather"
    REDUCE = "reduce"
    TO_DEVICE = "to_device"
    TO_HOST = "to_host"
    HOST = "host"
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role = Role.ACTIVATION
    form: Form = Form.WHOLE
    tier: Tier = Tier.DEVICE
    in_flight: bool = False
    bucket: int | None = None
    """Set for a flat buffer, and None for an ordinary tensor."""
    span: Span | None = None
    """Which elements of the bucket's shard a buffer of form SHARD holds."""
    symbolic_shape: tuple[str, ...] | None = None
    """An expression for each dimension, where shapes vary. `shape` is then that of one call."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def but(self, **changes: Any) -> "Value":
        return replace(self, **changes)

    def sliced(self, start: int, stop: int) -> "Value":
        return self.but(shape=(stop - start,), form=Form.SHARD, span=(start, stop))

    def __str__(self) -> str:
        shape = ", ".join(map(str, self.symbolic_shape or self.shape))
        words = [f"{str(self.dtype).removeprefix('torch.')}[{shape}]"]
        if self.role is not Role.ACTIVATION:
            words += [self.form, self.role]
        if self.tier is not Tier.DEVICE:
            words.append(f"on {self.tier}")
        if self.in_flight:
            words.append("in flight")
        return " ".join(words)


Result = Value | tuple["Result", ...] | None
"""What a node gives: a tensor, several, or anything else."""


@dataclass(frozen=True, slots=True)
class Info:
    """All that zfx knows about a node."""

    phase: Phase
    result: Result = None
    module: str = ""
