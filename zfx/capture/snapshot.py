"""The containers that a module can reach, for code that runs eagerly and so isn't watched."""

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from zfx.capture.guards import ABSENT, CELL_CONTENTS, contents, put_contents, put_slot, same, slot
from zfx.capture.interception import Entry
from zfx.capture.kinds import Kind, kind_of
from zfx.capture.untraceable import is_user_file

DEEPEST = 6  # objects away from a module
LARGEST = 4096  # entries


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._containers: list[tuple[Any, tuple[Any, ...]]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        seen: dict[int, Any] = {}
        # Breadth first, so that the depth limit cuts by the shortest path.
        pending = collections.deque((member, 0) for member in module.modules())
        while pending:
            value, depth = pending.popleft()
            if id(value) not in seen and depth <= 2 * DEEPEST:  # An object and its dict count as two.
                seen[id(value)] = value
                pending.extend((part, depth + 1) for part in self._visit(value))

    def _visit(self, value: Any) -> Any:
        cls, kind = type(value), kind_of(type(value))
        if kind in (Kind.DICT, Kind.COLLECTION) and len(value) <= LARGEST:
            self._containers.append((value, contents(value)))
            return self._containers[-1][1]
        if cls is types.CellType:
            self._cells.append((value, slot(CELL_CONTENTS, value)))
            return self._cells[-1][1:]
        if cls is types.FunctionType and is_user_file(value.__code__.co_filename):
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            return (*(value.__closure__ or ()), *(value.__defaults__ or ()), *named)
        if cls is types.MethodType:
            return value.__self__, value.__func__
        if cls is functools.partial:
            return value.func, value.args, value.keywords
        if cls is Entry:
            return [value.__wrapped__]
        if kind is Kind.OBJECT and hasattr(value, "__dict__") and not _is_plumbing(cls):
            return vars(value), getattr(cls, "forward", None)
        return value[:LARGEST] if isinstance(value, tuple) else ()

    def changed_containers(self) -> Iterator[Any]:
        return (container for container, before in self._containers if not same(before, contents(container)))

    def roll_back(self) -> None:
        for container, before in self._containers:
            if not same(before, contents(container)):
                put_contents(container, before)
        for cell, value in self._cells:
            if value is not ABSENT:
                put_slot(CELL_CONTENTS, cell, value)


def _is_plumbing(cls: type) -> bool:
    is_zfx = cls.__module__.startswith("zfx.") and not issubclass(cls, torch.nn.Module)
    return is_zfx or issubclass(cls, types.ModuleType) or cls.__module__ == "logging"
