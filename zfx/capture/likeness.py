"""Whether one module would do what another did, and the guards that keep it so.

The guards of a trace list all that it read. So a second module does the same if each of those reads, made on its own
objects, gives an equal value or the object that corresponds.
"""

import collections
import enum
import functools
import operator
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zfx.capture.guards import ABSENT, Checklist, Guard, Key, same
from zfx.capture.identity import parameter_for
from zfx.capture.interception import Entry, Parameters
from zfx.capture.kinds import BOUND_NATIVES, SCALARS, Kind, kind_of, native_base
from zfx.capture.reads import parts_of

PLAIN_DICTS = (dict, collections.OrderedDict)
SEEN_THROUGH = (object, types.SimpleNamespace, types.CellType, weakref.ref)
"""Instances of these differ in nothing but what guards can read."""


@dataclass(frozen=True)
class Common:
    """What a module is required to share with the traced one, such as classes, globals and a config.

    Most guards are on those. As long as they hold, they come out alike for every module, and needn't be followed again.
    """

    rest: Mapping[Key, Guard]
    """The other guards."""
    guards: Checklist = field(default_factory=lambda: Checklist(()))
    owners: set[int] = field(default_factory=set)
    """Of the places that `guards` read."""
    objects: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    """Each paired with itself."""


class Likeness:
    """Pairs objects one to one, so that `is` answers alike on both sides. A shared object is paired with itself."""

    def __init__(self, common: "Common") -> None:
        self._pairs = common.objects.copy()
        self._taken = set(common.objects)
        self._moved: dict[int, Any] = {}
        self._stayed = common.owners.copy()
        """Objects whose guards were taken as they are, so that the second module has to share them."""

    def __contains__(self, old: Any) -> bool:
        return id(old) in self._pairs

    def of(self, old: Any) -> Any:
        return self._moved.get(id(old), old)

    def key_for(self, key: Key) -> Key:
        return (id(self._moved[key[0]]), key[1]) if key[0] in self._moved else key

    def in_common(self, followed: Mapping[Key, Guard]) -> Common | None:
        """What the two modules share, if they are two, and all of it is as it was when the first was traced."""
        shared = Checklist(guard for key, guard in followed.items() if key[0] not in self._moved)
        if not self._moved or shared.first_change() is not None:
            return None
        rest = {key: guard for key, guard in followed.items() if key[0] in self._moved}
        objects = {address: pair for address, pair in self._pairs.items() if address not in self._moved}
        return Common(rest, shared, self._stayed, objects)

    def pair(self, old: Any, new: Any) -> bool:
        cls = type(old)
        if cls in SCALARS or old is ABSENT:
            return old is new or same(old, new)
        if (known := self._pairs.get(id(old))) is not None:
            return known[1] is new
        if type(new) is not cls:
            return False
        if cls in PLAIN_DICTS:  # Most of a module's own objects are its tables of hooks.
            return self._join(old, new, may_differ=True)
        kind = kind_of(cls)
        if kind is Kind.VALUE:
            return same(old, new)
        if kind is Kind.HOLDER:  # Many are made anew by each read.
            return self._pair_all(parts_of(old), parts_of(new))
        if cls in BOUND_NATIVES and parts_of(old):
            return old.__name__ == new.__name__ and self.pair(old.__self__, new.__self__)
        is_joined = self._join(old, new, _may_differ(old, kind))
        return is_joined and self._pair_all(_reached_unguarded(old, kind), _reached_unguarded(new, kind))

    def _join(self, old: Any, new: Any, may_differ: bool) -> bool:
        if id(new) in self._taken or (old is not new and (id(old) in self._stayed or not may_differ)):
            return False
        self._pairs[id(old)] = old, new
        self._taken.add(id(new))
        if old is not new:
            self._moved[id(old)] = new
        return True

    def _pair_all(self, old: list[Any], new: list[Any]) -> bool:
        return len(old) == len(new) and all(map(self.pair, old, new))

    def follow(self, guards: Mapping[Key, Guard], rename: Callable[[str], str]) -> dict[Key, Guard] | None:
        """Each guard as the second module would have made it, or None if one comes out otherwise."""
        moved, twins = self._moved, {}
        for (owner, part), guard in guards.items():
            read, value = guard.read, guard.value
            write: Any = guard.write
            if owner in moved:
                owner, read = id(moved[owner]), _replaced(read, moved)
                write = write and functools.partial(_write_to_moved, write, moved)
                found = value = operator.call(*read)
            else:
                self._stayed.add(owner)
                found = operator.call(*read)
            if not self.pair(guard.value, found) or (read[0] is dict.get and not self._is_shared(part)):
                return None
            twins[owner, part] = Guard(read, value, write, rename(guard.label), guard.site)
        return twins

    def _is_shared(self, key: Any) -> bool:
        """Whether the second module would look for the same key."""
        cls = type(key)
        if cls is tuple:
            return all(map(self._is_shared, key))
        if cls in SCALARS or kind_of(cls) in (Kind.VALUE, Kind.CLASS) or isinstance(key, enum.Enum):
            return True
        return key in self and self.of(key) is key


def _replaced(objects: tuple[Any, ...], moved: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(map(moved.get, map(id, objects), objects))


def _write_to_moved(write: functools.partial, moved: dict[int, Any], value: Any) -> None:
    """Few places are ever written, so their objects are looked up only then."""
    write.func(*_replaced(write.args, moved), value)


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
