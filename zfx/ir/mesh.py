"""The ranks as a grid with named axes."""

import math
from dataclasses import dataclass

from zfx.errors import OptionError
from zfx.options import MESH_AXES, MeshShape

REPLICATE, SHARD = MESH_AXES
Axes = tuple[str, ...]


@dataclass(frozen=True)
class Mesh:
    shape: MeshShape
    """Every axis with its size, outermost first. Ranks that differ only on the last one are neighbours."""

    @classmethod
    def of(cls, asked: MeshShape | None, ranks: int) -> "Mesh":
        """By default all ranks shard. An axis that isn't asked for has size 1."""
        sizes = {SHARD: ranks} if asked is None else dict(asked)
        if (product := math.prod(sizes.values())) != ranks:
            raise OptionError(f"mesh={sizes} takes {product} ranks, but there are {ranks}: change its sizes.")
        return cls(tuple((axis, sizes.get(axis, 1)) for axis in MESH_AXES))

    def size(self, *axes: str) -> int:
        return math.prod(size for axis, size in self.shape if axis in axes)

    def group(self, rank: int, *axes: str) -> list[int]:
        """The ranks that differ from `rank` on these axes alone, in order."""
        members, stride = [0], math.prod(size for _, size in self.shape)
        for axis, size in self.shape:
            stride //= size
            places = range(size) if axis in axes else [rank // stride % size]
            members = [member + place * stride for member in members for place in places]
        return members
