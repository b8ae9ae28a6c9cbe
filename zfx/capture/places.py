"""An attribute, item or global whose value keeps changing becomes one more argument of the trace."""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from zfx.capture.guards import Guard, Guards, contents, same
from zfx.capture.numbers import can_vary
from zfx.capture.symbols import Dimension
from zfx.capture.trees import Arguments, map_tensors
from zfx.capture.untraceable import Untraceable

MOST_ITEMS = 64
CONTAINERS = (tuple, list, dict)


def identity_of(place: Guard) -> Hashable:
    """Equal for guards of the same place."""
    return tuple(part if type(part) is str else id(part) for part in place.read)


def _parts(value: Any) -> Iterator[Any]:
    """The value, and all within it."""
    yield value
    if type(value) in CONTAINERS:
        for item in value if type(value) is tuple else contents(value):
            yield from _parts(item)


def can_be_passed(value: Any, written: Collection[int] = ()) -> bool:
    """A number, a tensor that is only read, or a small container of those and of constants."""
    parts = list(itertools.islice(_parts(value), MOST_ITEMS + 1))
    inputs = [part for part in parts if type(part) not in (*CONTAINERS, str, bool, type(None))]
    return len(parts) <= MOST_ITEMS and bool(inputs) and all(can_vary(x) or _is_data(x, written) for x in inputs)


def _is_data(value: Any, written: Collection[int]) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not (value.is_nested or vars(value))
    return is_plain and not (value.requires_grad or value.is_conj() or id(value) in written)


def changed_places(guards: Guards, written: Collection[int]) -> Iterator[Guard]:
    """Those to pass from now on. `written` has the `id` of each tensor that the trace changes in place."""
    changed = set(guards.before_forward.changes())
    holders = {id(g.value): g for g in guards.places.values() if type(g.value) in CONTAINERS} if changed else {}
    for (owner, _), guard in guards.places.items() if changed else ():
        if guard in changed:
            # An item can't be passed alone if the code also goes through all of its container.
            is_alone = guard.write is not None and (owner, contents) not in guards.places
            place = guard if is_alone else holders.get(owner)
            if place and place.write and can_be_passed(place.value, written) and can_be_passed(place.now()):
                yield place


def outline(value: Any) -> Any:
    """A copy that keeps no tensor's memory."""
    return map_tensors(value, lambda tensor: torch.empty_like(tensor, device="meta"), copy_all=True)


def with_their_dimensions(varying: Collection[Dimension], places: Sequence[Guard], call: Arguments) -> set[Dimension]:
    """Adds those of the extra tensors that have a new size."""
    earlier = {size for place in places for part in _parts(place.value) for size in getattr(part, "shape", ())}
    extras = enumerate(call.tensors[call.own[0] :], call.own[0])
    found = ((position, axis, size) for position, tensor in extras for axis, size in enumerate(tensor.shape))
    return {*varying, *((position, axis) for position, axis, size in found if size not in earlier)}


class Values:
    """What some places hold at one moment."""

    def __init__(self, places: Sequence[Guard]) -> None:
        self._held = [(place, Arguments((place.now(),), {})) for place in places]

    def first_change(self) -> Guard | None:
        for place, then in self._held:
            now = Arguments((place.now(),), {})
            is_same = now.structure == then.structure and now.positions == then.positions
            if not is_same or not all(map(same, now.numbers, then.numbers)):
                return place
        return None


@contextlib.contextmanager
def holding(places: Sequence[Guard], copies: Sequence[Any], guards: Guards, read_late: list[Guard]) -> Iterator[None]:
    """For as long as the block lasts, each place holds its copy. Those that backward reads are added to `read_late`."""
    if not places:
        yield
        return
    originals = [place.now() for place in places]
    _write(places, copies)
    before = Values(places)
    try:
        yield
    finally:
        moved = next((place for place, copy in zip(places, copies, strict=True) if place.now() is not copy), None)
        is_inside = guards.holds_inside([copy for copy in copies if not can_vary(copy)])
        if changed := moved or before.first_change() or (places[0] if is_inside else None):
            guards.roll_back()
            guards.forget()
        _write(places, originals)
        wanted = {identity_of(place): place for place in places}
        keys = {key: wanted[name] for key, guard in guards.places.items() if (name := identity_of(guard)) in wanted}
        read_late += [place for key, place in keys.items() if guards.release(key)]
    if changed:
        raise Untraceable(f"changes {changed.label}, or reads all that lies beside it")


def _write(places: Sequence[Guard], values: Sequence[Any]) -> None:
    for place, value in zip(places, values, strict=True):
        assert place.write is not None
        place.write(value)
