"""The places that a module can reach, for code that runs eagerly and so isn't watched."""

import collections
import contextvars
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import guards
from zfx.capture.guards import ABSENT, CELL_CONTENTS, Checklist, Guard, contents
from zfx.capture.identity import KEYED, addresses
from zfx.capture.interception import Entry
from zfx.capture.kinds import BOUND_NATIVES, SCALARS, Kind, is_mutable, kind_of
from zfx.capture.untraceable import is_user_file

DEEPEST = 10  # objects away from a module
LARGEST = 4096  # entries of a container that is looked into


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._places: list[Guard] = []
        self._containers: list[Any] = []
        seen: dict[int, Any] = {}
        # Breadth first, so that the depth limit cuts by the shortest path.
        pending = collections.deque((root, 0) for root in (*module.modules(), *torch_private.global_hook_dicts()))
        while pending:
            value, depth = pending.popleft()
            if id(value) not in seen and depth <= 2 * DEEPEST:  # An object and its dict count as two.
                seen[id(value)] = value
                pending.extend((part, depth + 1) for part in self._visit(value) if type(part) not in SCALARS)

    def _note(self, read: tuple[Any, ...], write: Callable[[Any], object]) -> Any:
        self._places.append(Guard(read, read[0](*read[1:]), write, "", None))
        return self._places[-1].value

    def _slot(self, descriptor: Any, owner: Any) -> Any:
        return self._note((guards.slot, descriptor, owner), functools.partial(guards.put_slot, descriptor, owner))

    def _named(self, namespace: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
        may_grow = _is_users(namespace)
        return [
            self._note((dict.get, namespace, name, ABSENT), functools.partial(guards.put_item, namespace, name))
            for name in names
            if name in namespace or may_grow
        ]

    def _visit(self, value: Any) -> Any:
        cls, kind = type(value), kind_of(type(value))
        if kind in (Kind.DICT, Kind.COLLECTION) and len(value) <= LARGEST:
            self._containers.append(value)
            return self._note((contents, value), functools.partial(guards.put_contents, value))
        if cls is types.FunctionType:
            return self._function(value)
        if cls is types.MethodType:
            return value.__self__, value.__func__
        if cls in BOUND_NATIVES:
            return [value.__self__]
        if cls is functools.partial:
            return value.func, value.args, value.keywords
        if cls is Entry:
            return [value.__wrapped__]
        if cls in (staticmethod, classmethod):
            return [value.__func__]
        if issubclass(cls, weakref.ref):
            return [weakref.ref.__call__(value)]
        if cls in weakref.ProxyTypes:  # A method is bound to the referent itself.
            return [getattr(guards.outcome(getattr, value, "__sizeof__"), "__self__", None)]
        if cls is contextvars.ContextVar:
            return [self._note((value.get, ABSENT), functools.partial(guards.put_variable, value))]
        if kind is Kind.CLASS:
            return self._class(value)
        if kind is Kind.OBJECT and not _is_plumbing(cls):
            slots = [self._slot(member, value) for member in slots_of(cls)]
            return guards.outcome(getattr, value, "__dict__"), cls, *slots
        return value[:LARGEST] if issubclass(cls, tuple) else ()

    def _function(self, function: types.FunctionType) -> list[Any]:
        parts = [*(function.__closure__ or ()), *(function.__defaults__ or ()), vars(function)]
        if not is_user_file(function.__code__.co_filename):
            return [vars(function).get("__wrapped__")]
        names = _names_in(function.__code__)
        named = self._named(function.__globals__, names)
        modules = [value for value in named if type(value) is types.ModuleType and _is_users(vars(value))]
        return [*parts, *named, *(value for module in modules for value in self._named(vars(module), names))]

    def _class(self, cls: type) -> list[Any]:
        """Of a library's classes, only the way into forward: all their methods would lead everywhere."""
        parts = [getattr(cls, "forward", None)] if issubclass(cls, torch.nn.Module) else []
        for base in filter(_is_own_class, cls.__mro__):
            parts += self._note((_members, base), functools.partial(_put_members, base))
        return parts

    def keys(self) -> set[int]:
        """The addresses that its dicts and sets are keyed by."""
        return {key for value in self._containers if isinstance(value, KEYED) for key in addresses(value)}

    def changes(self) -> Iterator[Guard]:
        return Checklist(self._places).changes()

    def roll_back(self) -> None:
        guards.put((guard, guard.value) for guard in self._places)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part))
    return tuple({*code.co_names, *inner})


def slots_of(cls: type) -> list[Any]:
    if cls is types.CellType:
        return [CELL_CONTENTS]
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def _members(cls: type) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in vars(cls).items() if name[:2] != "__" or name == "__call__")


def _put_members(cls: type, members: tuple[tuple[str, Any], ...]) -> None:
    wanted = dict.fromkeys(dict(_members(cls)), ABSENT) | dict(members)
    for name in [name for name, value in wanted.items() if vars(cls).get(name, ABSENT) is not value]:
        guards.put_class_attribute(cls, name, wanted[name])


def _is_users(namespace: dict[str, Any]) -> bool:
    """Whether a module is the user's own code, rather than an installed library's."""
    path = namespace.get("__file__") or ""
    return namespace.get("__name__") == "__main__" or (bool(path) and is_user_file(path) and "-packages" not in path)


def _is_own_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return is_mutable(cls) and (module is None or _is_users(vars(module)))


def _is_plumbing(cls: type) -> bool:
    is_zfx = cls.__module__.startswith("zfx.") and not issubclass(cls, torch.nn.Module)
    return is_zfx or issubclass(cls, types.ModuleType | torch.optim.Optimizer) or cls.__module__ == "logging"
