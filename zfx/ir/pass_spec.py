"""What a pass needs of a graph, and what it gives. The verifier holds a graph to all that it has been given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, TypeVar

from zfx.ir.mesh import REPLICATE, SHARD, Axes

Function = TypeVar("Function", bound=Callable[..., Any])


class Property(Flag):
    NONE = 0
    SAVES_LISTED = auto()
    """`results` lists what forward saves."""
    PRUNED = auto()
    BUCKETED = auto()
    TYPED = auto()
    """State has the dtypes that the options ask for."""
    AVERAGED = auto()
    """Over the shard axis. Until then a graph is one rank's step."""
    HYBRID = auto()
    """Over the replicate axis too. Until then a graph is one replica's step."""
    SHARDED_OPTIMIZER = auto()
    SHARDED_GRADIENTS = auto()
    SHARDED_WEIGHTS = auto()
    OFFLOADED = auto()
    QUANTIZED = auto()
    """Buckets travel as the options ask."""
    SPLIT = auto()
    """Ranks along an inner axis share the work, so the graph is right only once their gradients are averaged."""


@dataclass(frozen=True)
class PassSpec:
    name: str
    needs: Property = Property.NONE
    gives: Property = Property.NONE
    optional: bool = False
    """It changes speed or memory, and no result beyond its rounding."""
    places_collectives: bool = False
    """It fixes the order in which buckets are gathered and reduced, which every other pass keeps."""


BUILT_IN: dict[str, PassSpec] = {}


def declare(**facts: Any) -> Callable[[Function], Function]:
    """Gives a pass its `spec`. Takes the fields of `PassSpec`."""

    def attach(rewrite: Function) -> Function:
        spec = vars(rewrite)["spec"] = PassSpec(rewrite.__name__, **facts)
        if rewrite.__module__.startswith("zfx.passes."):
            BUILT_IN[spec.name] = spec
        return rewrite

    return attach


def properties(specs: Iterable[PassSpec]) -> Property:
    given = Property.NONE
    for spec in specs:
        given |= spec.gives
    return given


def averaged_axes(given: Property) -> Axes:
    """A graph is the step of the ranks along these."""
    return (REPLICATE,) * (Property.HYBRID in given) + (SHARD,) * (Property.AVERAGED in given)
