"""What there is to say about one of zfx's ops. `zfx.ir.ops` says it for each, and all other layers ask here.

Only the race checker and the interpreter of zfx.testing don't, so that a wrong entry can't hide itself.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch.fx

from zfx.errors import ZfxError
from zfx.ir.values import Phase, StreamName

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(Enum):
    VALUE = auto()
    """Takes and gives ordinary values, as an ATen op does."""
    NAME = auto()
    """Names flat memory, or ends its life, and touches none."""
    BUFFER = auto()
    """The runtime does it on flat buffers."""
    COLLECTIVE = auto()
    TRANSFER = auto()


class Cost(Enum):
    FREE = auto()
    LAUNCH = auto()
    ROOFLINE = auto()
    """The slower of its arithmetic and of reading its inputs and writing its results."""
    MEMORY = auto()
    """Reading and writing its operands, in their tier."""
    SCATTER = auto()
    """Like MEMORY, but it touches only as much of its target as its first operand holds."""
    LINK = auto()
    """Its bytes on the link between ranks, or between tiers."""


@dataclass(frozen=True)
class OpSpec:
    """Operands are given by position."""

    kind: Kind
    cost: Cost
    writes: tuple[int, ...]
    """What it overwrites. It reads all other operands."""
    changes: tuple[int, ...]
    """What it reads and writes."""
    gives: int | None
    """The operand whose memory its result shares."""
    stream: StreamName | None
    """None leaves it to the tiers of its operands."""
    phase: Phase | None
    """The only one in which it may work on a bucket, or stand at all if it takes none."""
    removable: bool
    """Whether it may go when nothing uses its result."""
    arity: range | None
    """None if it takes keywords or any number of operands."""


SPECS: dict[Any, OpSpec] = {}


def op(
    kind: Kind = Kind.VALUE,
    cost: Cost = Cost.FREE,
    *,
    writes: str = "",
    changes: str = "",
    gives: str = "",
    stream: StreamName | None = None,
    phase: Phase | None = None,
    removable: bool = False,
) -> Callable[[Function], Function]:
    """Enters an op in the table. Operands are given by name."""

    def enter(declaration: Function) -> Function:
        @functools.wraps(declaration)
        def refuse(*args: Any, **kwargs: Any) -> None:
            name = declaration.__name__
            raise ZfxError(f"A step graph can't be called ({name} needs ranks): run it with zfx.testing.")

        parameters = inspect.signature(declaration).parameters
        place = list(parameters).index
        is_fixed = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        required = sum(each.default is each.empty for each in parameters.values())
        SPECS[refuse] = OpSpec(
            kind,
            cost,
            tuple(map(place, writes.split())),
            tuple(map(place, changes.split())),
            place(gives) if gives else None,
            stream,
            phase,
            removable,
            range(required, len(parameters) + 1) if is_fixed else None,
        )
        torch.fx.node.has_side_effect(refuse)
        return typing.cast(Function, refuse)

    return enter


def ops_where(holds: Callable[[OpSpec], bool]) -> tuple[Callable[..., Any], ...]:
    return tuple(each for each, spec in SPECS.items() if holds(spec))
