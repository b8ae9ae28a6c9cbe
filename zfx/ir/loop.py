"""The compute inside a `loop` or a `deferred` node."""

import hashlib
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import find, info, operands, tensors_in, value_of, with_sizes

TILE = "tile"
"""The symbol for the number of rows that a loop's body is given."""


class Combine(Enum):
    """What a loop does with what its body gives for each tile."""

    JOIN = auto()
    """Puts the tiles' rows together."""
    SUM = auto()
    """Adds them, in fp32 at least."""
    PRODUCT = auto()
    """Takes two matrices, and adds their product in the same way."""


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A graph of its own that ends in `results`. Its placeholders are tensors first, and then symbols."""

    graph: Graph

    @cached_property
    def key(self) -> str:
        """Equal for bodies that do the same."""
        code = [(str(node.target), node.args, node.kwargs, info(node).result) for node in self.graph.nodes]
        return hashlib.blake2b(repr(code).encode(), digest_size=6).hexdigest()

    @cached_property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @cached_property
    def outputs(self) -> list[Node]:
        return list(operands(find(self.graph, ops.results)[0])[0])

    def __repr__(self) -> str:
        return f"body_{self.key}"


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Body):
    """Its last placeholder is the symbol `tile`."""

    cut: int
    """So many of the first inputs are cut along their first dimension. The body gets the others whole."""
    combines: tuple[Combine, ...]
    tile: int
    """The most rows that the body is given at once."""
    shows: tuple[int, ...] = ()
    """The step's outputs that are wide values of the same region, whether it makes them or they are deferred."""

    def tiles(self, rows: int) -> tuple[int, int]:
        """How many there are, and their size. Only the last may be smaller."""
        count = max(-(-rows // self.tile), 1)
        return count, -(-rows // count)

    def __repr__(self) -> str:
        return f"loop_{self.key}"


def one_tile(node: Node) -> tuple[Graph, int]:
    """A `loop` node's body with the shapes of its largest tile, and the number of tiles if none is skipped."""
    loop, _, first, *_ = operands(node)
    count, rows = loop.tiles(value_of(first).shape[0])
    inputs = (value for each in node.graph.find_nodes(op="placeholder") for value in tensors_in(info(each).result))
    typed = (*inputs, *(value for each in node.all_input_nodes for value in tensors_in(info(each).result)))
    pairs = (pair for value in typed for pair in zip(value.symbolic_shape or (), value.shape, strict=False))
    symbols = {name: size for name, size in pairs if name.isidentifier()} | {TILE: rows}
    return _sized(loop, tuple(symbols.items())), count


@lru_cache(maxsize=64)
def _sized(body: Body, symbols: tuple[tuple[str, int], ...]) -> Graph:
    return with_sizes(body.graph, dict(symbols))
