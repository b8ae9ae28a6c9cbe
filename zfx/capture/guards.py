"""The places in Python's memory that a trace read or wrote, with what was there first.

One record does three jobs. Compared after the trace, it finds side effects. Written back, it undoes them. Compared
before a later call, it says whether the trace still holds.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CellType, MethodType, ModuleType
from typing import Any

import numpy

from zfx.capture.trees import ATOMS
from zfx.capture.untraceable import Site, source_of

ABSENT: Any = type("Absent", (), {})()
Read = tuple[Any, ...]
"""A function and its arguments."""
Key = tuple[int, Hashable]
"""The `id` of an object, and which part of it is meant."""


@dataclass(slots=True, eq=False)
class Guard:
    read: Read
    value: Any
    write: Callable[[Any], object] | None
    label: str
    site: Site | None
    """The instruction of the user's that last wrote it, or else first read it."""
    is_written_by_user: bool = False

    def now(self) -> Any:
        return operator.call(*self.read)

    @property
    def source(self) -> str:
        return source_of(self.site)


def same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))
    if type(old) is functools.partial:  # Scripts make such a setting anew without changing it.
        return same(*((f.func, f.args, contents(f.keywords), contents(vars(f))) for f in (old, new)))
    if isinstance(old, float | numpy.generic):
        return repr(old) == repr(new)
    return isinstance(old, (*ATOMS, MethodType, numpy.dtype)) and old == new


class Checklist:
    """Guards in the form that is quickest to check, which happens at every call."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.guards = list(guards)
        self._reads, self._values = [guard.read for guard in self.guards], [guard.value for guard in self.guards]

    def changes(self) -> Iterator[Guard]:
        moved = map(operator.is_not, itertools.starmap(operator.call, self._reads), self._values)
        return (guard for guard in itertools.compress(self.guards, moved) if not same(guard.value, guard.now()))

    def first_change(self) -> Guard | None:
        return next(self.changes(), None)


def put(values: Iterable[tuple[Guard, Any]]) -> None:
    for guard, value in values:
        if guard.write is not None and not same(value, guard.now()):
            guard.write(value)


class Guards:
    def __init__(self) -> None:
        self.site: Site | None = None
        self.by_user = False
        """Whether the running instruction is the user's, rather than torch's or the standard library's."""
        self.in_backward = False
        self.places: dict[Key, Guard] = {}
        self.of_backward: dict[Key, Guard] = {}
        self.answers: dict[tuple[Callable[..., Any], tuple], Guard] = {}

    def add(self, key: Key, read: Read, label: str, write: Callable[[Any], object] | None = None) -> Guard:
        guard = self.places.get(key)
        if guard is None:
            guard = self.places[key] = Guard(read, operator.call(*read), write, label, self.site)
        if self.in_backward:
            self.of_backward[key] = guard
        return guard

    def note_write(self, guard: Guard) -> None:
        guard.site = self.site
        guard.is_written_by_user |= self.by_user

    def ask(self, function: Callable[..., Any], args: tuple, label: str) -> None:
        """Guards a call's result as it is outside the trace, which has switches of its own."""
        if (function, args) not in self.answers:
            self.answers[function, args] = Guard((outcome, function, *args), None, None, label, self.site)

    def release(self, key: Key) -> bool:
        """Drops a guard. Gives whether backward reads its place."""
        del self.places[key]
        return self.of_backward.pop(key, None) is not None

    def holds_inside(self, symbols: list[Any]) -> bool:
        """Whether one of them is among the guarded contents of a container."""
        wanted = set(map(id, symbols))
        tuples = (guard.value for guard in self.places.values() if type(guard.value) is tuple)
        return any(not wanted.isdisjoint(map(id, items)) for items in tuples)

    def forget(self) -> None:
        self.places.clear()

    def changes(self) -> list[Guard]:
        return list(Checklist(self.places.values()).changes())

    def roll_back(self) -> None:
        put((guard, guard.value) for guard in reversed(self.changes()))

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[Callable[[], None]]:
        """Whatever has changed has its old value again, until the block ends or calls the function that it is given."""
        current = [(guard, guard.now()) for guard in self.changes()]
        self.roll_back()
        try:
            yield lambda: put(current)
        finally:
            put(current)

    def seal(self) -> None:
        """Comes after the trace and its switches. Calls are checked last, since one may fill a cache."""
        for guard in self.answers.values():
            guard.value = guard.now()
        self.before_forward = Checklist((*self.places.values(), *self.answers.values()))
        self.before_backward = Checklist(self.of_backward.values())


# How each kind of place is read and written. None of these runs a subclass's own methods.


def outcome(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def put_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    base = _base_of(mapping)
    if value is not ABSENT:
        base.__setitem__(mapping, key, value)
    elif not isinstance(dict.get(mapping, key), ModuleType):  # An import can't be undone.
        base.pop(mapping, key, None)


def put_class_attribute(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is ABSENT else type.__setattr__(cls, name, value)


def slot(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return ABSENT


def put_slot(descriptor: Any, owner: Any, value: Any) -> None:
    descriptor.__delete__(owner) if value is ABSENT else descriptor.__set__(owner, value)


def put_variable(variable: contextvars.ContextVar, value: Any) -> None:
    if value is not ABSENT:  # Tracing has a context of its own, so this needn't be complete.
        variable.set(value)


CELL_CONTENTS = vars(CellType)["cell_contents"]
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)


def _base_of(container: Any) -> Any:
    return next(base for base in _CONTAINERS if issubclass(type(container), base))


def contents(container: Any) -> tuple[Any, ...]:
    base = _base_of(container)
    return (*base.keys(container), *base.values(container)) if issubclass(base, dict) else (*base.__iter__(container),)


def put_contents(container: Any, items: tuple[Any, ...]) -> None:
    base, half = _base_of(container), len(items) // 2
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[:half], items[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def array_contents(array: numpy.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, numpy.ndarray.tobytes(array)


def put_array_contents(array: numpy.ndarray, recorded: tuple[Any, ...]) -> None:
    shape, dtype, data = recorded
    array[...] = numpy.frombuffer(data, dtype).reshape(shape)
