"""Chooses what a new trace leaves open: what has been seen to change, and what is likely to."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from zfx.capture.guards import Guard
from zfx.capture.numbers import can_vary
from zfx.capture.places import can_be_passed, changed_places, identity_of
from zfx.capture.symbols import Dimension, Numbers
from zfx.capture.trace import Trace
from zfx.capture.trees import Arguments


class Varying(NamedTuple):
    dimensions: set[Dimension]
    numbers: Numbers | None


def seen(arguments: Arguments, similar: list[Trace], others: Iterable[Trace]) -> Varying:
    """All traces are of calls with this structure. The `others` are for other modes, such as evaluation."""
    dimensions: set[Dimension] = set()
    positions: set[int] = set()
    places: dict[Hashable, Guard] = {}
    for trace in (*similar, *others):
        signature, changed = trace.signature, []
        found = set().union(*signature.dimensions.values()), set(signature.arguments.values())
        if trace in similar:
            written = {id(trace.held[position]) for position in trace.flow.written}
            found, changed = signature.differences(arguments), list(changed_places(trace.guards, written))
        dimensions |= {dimension for dimension in found[0] if dimension[0] < arguments.own[0]}
        positions |= {position for position in found[1] if position < arguments.own[1]}
        for place in (*(place for place in signature.places if can_be_passed(place.now())), *changed):
            places.setdefault(identity_of(place), place)
    reads_numbers = any(can_vary(reading.value) for trace in similar for reading in trace.readings.values())
    return Varying(dimensions, Numbers(positions, [*places.values()]) if positions or places or reads_numbers else None)


def likely(arguments: Arguments, known: Varying, is_ragged: bool) -> Varying | None:
    """More than is `known`, for a batch of tokens. `is_ragged` says that their number is expected to change."""
    tensors, numbers = arguments.tensors, known.numbers or Numbers()
    ids = {position: x for position, x in enumerate(tensors) if not x.dtype.is_floating_point and x.dim() in (1, 2)}
    lengths = {x.shape[1] for x in ids.values() if x.dim() == 2}
    tokens = {(position, 1) for position, x in enumerate(tensors) if x.dim() > 1 and x.shape[1] in lengths}
    # A packed batch also has offsets and a longest document. If one of the three changes, all will.
    ints = {position for position, number in enumerate(arguments.numbers) if type(number) is int}
    offsets = {(position, 0) for position, x in ids.items() if x.dim() == 1 and ints}
    has_changed = (tokens | offsets) & known.dimensions or ints.intersection(numbers.arguments)
    if not tokens or not (is_ragged or (offsets and has_changed)):
        return None
    with_ints = replace(numbers, arguments=ints.union(numbers.arguments)) if offsets else known.numbers
    more = Varying(known.dimensions | tokens | offsets, with_ints)
    return None if more == known else more
