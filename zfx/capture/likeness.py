"""Whether one module would do what another did, and the guards that keep it so.

The guards of a trace list all that it read. So a second module does the same if each of those reads, made on its own
objects, gives an equal value or the object that corresponds.
"""

import enum
import functools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from zfx.capture.guards import ABSENT, Guard, Key, same
from zfx.capture.identity import parameter_for
from zfx.capture.interception import Entry, Parameters
from zfx.capture.kinds import BOUND_NATIVES, SCALARS, Kind, kind_of, native_base
from zfx.capture.reads import parts_of

SEEN_THROUGH = (object, types.SimpleNamespace, types.CellType, weakref.ref)
"""Instances of these differ in nothing but what guards can read."""


class Likeness:
    """Pairs objects one to one, so that `is` answers alike on both sides. A shared object is paired with itself."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self._taken: set[int] = set()
        self._moved: dict[int, Any] = {}
        self._stayed: set[int] = set()
        """Objects whose guards were taken as they are, so that the second module has to share them."""

    def __contains__(self, old: Any) -> bool:
        return id(old) in self._pairs

    def of(self, old: Any) -> Any:
        return self._moved.get(id(old), old)

    def key_for(self, key: Key) -> Key:
        return (id(self._moved[key[0]]), key[1]) if key[0] in self._moved else key

    def pair(self, old: Any, new: Any) -> bool:
        cls = type(old)
        if cls in SCALARS or old is ABSENT:
            return same(old, new)
        if (known := self._pairs.get(id(old))) is not None:
            return known[1] is new
        if type(new) is not cls:
            return False
        kind = kind_of(cls)
        if kind is Kind.VALUE:
            return same(old, new)
        if kind is Kind.HOLDER:  # Many are made anew by each read.
            return self._pair_all(parts_of(old), parts_of(new))
        if cls in BOUND_NATIVES and parts_of(old):
            return old.__name__ == new.__name__ and self.pair(old.__self__, new.__self__)
        if id(new) in self._taken or (old is not new and (id(old) in self._stayed or not _may_differ(old, kind))):
            return False
        self._pairs[id(old)] = old, new
        self._taken.add(id(new))
        if old is not new:
            self._moved[id(old)] = new
        return self._pair_all(_reached_unguarded(old, kind), _reached_unguarded(new, kind))

    def _pair_all(self, old: list[Any], new: list[Any]) -> bool:
        return len(old) == len(new) and all(map(self.pair, old, new))

    def follow(self, guards: Iterable[tuple[Key, Guard]]) -> Iterator[tuple[Key, Guard] | None]:
        """Each guard as the second module would have made it, or None at the first that comes out otherwise."""
        moved = self._moved
        for key, guard in guards:
            if key[0] in moved:
                key, twin = self.key_for(key), self._moved_guard(guard)
            else:
                twin = guard
                self._stayed.add(key[0])
            value = twin.now()
            is_alike = self.pair(guard.value, value) and (guard.read[0] is not dict.get or self._is_shared(key[1]))
            if twin is not guard:
                twin.value = value
            yield (key, twin) if is_alike else None

    def _moved_guard(self, guard: Guard) -> Guard:
        write: Any = guard.write
        write = write and functools.partial(write.func, *map(self.of, write.args))
        return Guard(tuple(map(self.of, guard.read)), None, write, guard.label, guard.site)

    def _is_shared(self, key: Any) -> bool:
        """Whether the second module would look for the same key."""
        cls = type(key)
        if cls is tuple:
            return all(map(self._is_shared, key))
        if cls in SCALARS or kind_of(cls) in (Kind.VALUE, Kind.CLASS) or isinstance(key, enum.Enum):
            return True
        return key in self and self.of(key) is key


def _may_differ(value: Any, kind: Kind) -> bool:
    if kind is Kind.OBJECT:
        return native_base(type(value)) in SEEN_THROUGH and not isinstance(value, enum.Enum)
    return kind in (Kind.DICT, Kind.COLLECTION, Kind.ARRAY, Kind.TENSOR, Kind.FUNCTION)


def _reached_unguarded(value: Any, kind: Kind) -> list[Any]:
    """What traced code gets to from an object without a guarded read."""
    if kind is Kind.FUNCTION:
        return [value.__globals__, *(value.__closure__ or ()), *map(_content, value.__closure__ or ())]
    if kind is Kind.TENSOR:
        return [vars(value), parameter_for(value)]
    if type(value) is Entry:
        return [value.module, value.own_forward]
    if type(value) is Parameters:
        return [*dict.keys(value), *dict.values(value)]
    return [weakref.ref.__call__(value)] if isinstance(value, weakref.ref) else []


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
