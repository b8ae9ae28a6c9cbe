"""The ranks as a grid with named axes.

State lies on two of them: each *replica* has all of it, *sharded* over all of its ranks. The other axes divide the
ranks of a replica further, and change only how they share the work of a step.
"""

import math
from dataclasses import dataclass

from zfx.errors import OptionError
from zfx.options import MESH_AXES, MeshShape

REPLICATE, SHARD, CONTEXT, TENSOR = MESH_AXES
EXPERT = "expert"
SAME_BATCH = (CONTEXT, TENSOR)
"""Ranks that differ only on these are given one batch."""
COORDINATES = {axis: f"{axis}_rank" for axis in (EXPERT, CONTEXT, TENSOR)}
"""The symbol that gives a graph its rank's place on each inner axis."""
Axes = tuple[str, ...]


@dataclass(frozen=True)
class Mesh:
    shape: MeshShape
    """The axes of the state with their sizes, outermost first. Ranks that differ only on the last are neighbours."""
    inner: MeshShape = ()
    """The axes within the shard axis that have several ranks, outermost first. They needn't fill it."""

    @classmethod
    def of(cls, asked: MeshShape | None, ranks: int, experts: int = 1) -> "Mesh":
        """By default all ranks shard. An axis that isn't asked for has size 1."""
        sizes = {SHARD: ranks} if asked is None else dict(asked)
        if (product := math.prod(sizes.values())) != ranks:
            raise OptionError(f"mesh={sizes} takes {product} ranks, but there are {ranks}: change its sizes.")
        if sizes.get(SHARD, 1) % experts:
            raise OptionError(
                f"expert_parallel={experts} splits the experts over that many of the ranks that shard, but the shard "
                f"axis has {sizes.get(SHARD, 1)}: choose a number that divides it, or change the mesh."
            )
        replicas, sizes[EXPERT] = sizes.get(REPLICATE, 1), experts
        inner = tuple((axis, sizes[axis]) for axis in COORDINATES if sizes.get(axis, 1) > 1)
        return cls(((REPLICATE, replicas), (SHARD, ranks // replicas)), inner)

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _ in (*self.shape, *self.inner))

    def size(self, *axes: str) -> int:
        return math.prod(size for axis, size in (*self.shape, *self.inner * (SHARD not in axes)) if axis in axes)

    def stride(self, axis: str) -> int:
        """How far apart neighbours on an axis are."""
        return self.size(*self.axes[self.axes.index(axis) + 1 :]) if axis != SHARD else 1

    def coordinate(self, rank: int, axis: str) -> int:
        return rank // self.stride(axis) % self.size(axis) if axis in self.axes else 0

    def group(self, rank: int, *axes: str) -> list[int]:
        """The ranks that differ from `rank` on these axes alone, in order."""
        members = [rank]
        for axis in (axis for axis in self.axes if axis in axes):
            places = range(-self.coordinate(rank, axis), self.size(axis) - self.coordinate(rank, axis))
            members = [member + place * self.stride(axis) for member in members for place in places]
        return members

    def groups(self, *axes: str) -> list[list[int]]:
        firsts = (rank for rank in range(self.size(*self.axes)) if not any(self.coordinate(rank, a) for a in axes))
        return [self.group(first, *axes) for first in firsts]

    def holders(self, axis: str) -> list[list[int]]:
        """For each replica and each place on an inner axis, the ranks that are there."""
        places = range(self.size(axis))
        return [[r for r in ranks if self.coordinate(r, axis) == at] for ranks in self.groups(SHARD) for at in places]

    def copies(self, axis: str) -> int:
        """How many ranks along an axis are given the same batch."""
        return self.size(axis) if axis in SAME_BATCH else 1
