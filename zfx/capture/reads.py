"""Turns what traced code does with objects into guards.

An object is *old* if it was there before the trace: it is a class or a module, or it came out of a guarded place.
Whatever is read from an old object is guarded in turn. An old object whose state can't be seen ends the trace.
"""

import contextvars
import enum
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from zfx.capture import guards, hooks
from zfx.capture.guards import ABSENT, Guard, Guards, Key, Read
from zfx.capture.kinds import BOUND_NATIVES, SCALARS, SLOTS, Kind, is_mutable, kind_of, native_base
from zfx.capture.untraceable import Untraceable, is_user_file

MOST_ITEMS, MOST_BYTES = 1 << 16, 1 << 20  # of one container or array: each call compares them all
CONTAINERS = (Kind.DICT, Kind.COLLECTION, Kind.ARRAY)
_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = """getitem setitem delitem missing contains iter next reversed len bool hash eq ne lt le gt ge neg pos abs
    invert int float complex index round floor ceil str repr format call enter exit array torch_function"""
SPECIAL_METHODS = frozenset(
    f"__{name}__" for name in (*_PROTOCOLS.split(), *(s + name for name in _ARITHMETIC.split() for s in ("", "r", "i")))
)
PLUMBING = ("__dict__", "_modules", "_buffers", "_parameters")


def _joined(label: str, name: Any) -> str:
    return label if name in PLUMBING else f"{label}.{name}".lstrip(".") if type(name) in SCALARS else label


def _class_dict(cls: type) -> dict[str, Any]:
    return gc.get_referents(type.__dict__["__dict__"].__get__(cls))[0]


class Reads:
    def __init__(self, record: Guards, on_tensor: Callable[[torch.Tensor, str], None]) -> None:
        self.guards, self._on_tensor = record, on_tensor
        self.old: dict[int, Any] = {}
        self.passed: set[int] = set()
        """The copies of the containers among the arguments. The code finds those of the extras in old places."""
        self.objects: set[int] = set()
        """The copies of the objects among the arguments."""
        self.changeable: set[int] = set()
        """Those, and of the containers in such a call. The caller may change the originals before backward."""
        self.only_code = False
        """While set, the code may look up functions and classes but no data, since it has to see later changes."""
        self.takes_addresses = False
        """Whether the code has asked for a hash, or for the `id` of a tensor or a new object, which no guard sees."""
        self.identified: list[Any] = []
        """The other objects whose `id` it has asked for."""
        self.require_pure: Callable[[Any], None] = lambda function: None
        self._labels: dict[int, str] = {}
        self._done: dict[Hashable, Any] = {}

    def look_up_id(self, table: dict, address: int) -> None:
        """If the call has made the table from other `id`s, all that comes out is whether the objects are the same."""
        *others, last = self.identified or [None]
        if self.identified and address == id(last) and id(table) not in self.old and {*table} <= {*map(id, others)}:
            self.identified.pop()

    def refuse_copy(self, value: Any) -> None:
        """Before code that may go by its identity."""
        if id(value) in self.objects:
            raise Untraceable(f"does more with the {type(value).__name__} that it is passed than use its attributes")

    def _refuse_late(self, value: Any) -> None:
        if self.guards.in_backward and id(value) in self.changeable:
            raise Untraceable(
                f"reads a {type(value).__name__} that it is passed in backward, by when it may have changed"
            )

    def begin_backward(self) -> None:
        self.guards.in_backward = True
        self._done.clear()

    # Old objects.

    def know(self, value: Any, label: str) -> None:
        if type(value) in SCALARS or id(value) in self.old or id(value) in self.passed or value is ABSENT:
            return
        kind = kind_of(type(value))
        if kind is Kind.TENSOR:
            self._on_tensor(value, label)
        self.old[id(value)], self._labels[id(value)] = value, label
        if kind is Kind.HOLDER or type(value) in BOUND_NATIVES:
            for part in parts_of(value):
                self.know(part, label)
        elif kind is Kind.FUNCTION:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._read((id(value), name), (getattr, value, name), f"{value.__qualname__}.{name}", checks=False)
            if value.__kwdefaults__:
                self._contents(value.__kwdefaults__, checks=False)
            if not is_user_file(value.__code__.co_filename):  # A decorator that isn't watched hands these on.
                for cell in value.__closure__ or ():
                    self.know(guards.slot(guards.CELL_CONTENTS, cell), label)

    def is_old(self, value: Any) -> bool:
        if id(value) not in self.old and issubclass(type(value), type | types.ModuleType | enum.Enum):
            self.know(value, getattr(value, "__name__", ""))
        return id(value) in self.old

    def name(self, value: Any, label: str) -> None:
        """Like `know`, for a label that is better than the path by which it was found."""
        self.know(value, label)
        self._labels[id(value)] = label

    def label(self, value: Any) -> str:
        return self._labels.get(id(value), "")

    def _read(self, key: Key, read: Read, label: str, write: Any = None, checks: bool = True) -> Guard:
        guard = self.guards.add(key, read, label, write)
        self.know(guard.value, label)
        if checks and self.only_code and not self._is_code(guard):
            raise Untraceable(f"reads {label} in backward, by when it may have changed")
        return guard

    @staticmethod
    def _is_code(guard: Guard) -> bool:
        """A constant counts too, as does all that lies in a library's module. They are checked before backward."""
        value, owner = guard.value, guard.read[1]
        if value is ABSENT or callable(value) or isinstance(value, types.ModuleType | staticmethod | classmethod):
            return True
        if type(owner) is not dict or "__spec__" not in owner:
            return False
        return guard.label.rpartition(".")[2].isupper() or not is_user_file(owner.get("__file__") or "<frozen>")

    def _refuse_opaque(self, value: Any) -> None:
        what = f"{self.label(value)}, a {type(value).__name__}".lstrip(", ")
        if "random" in type(value).__module__.split(".") or "random" in native_base(type(value)).__module__:
            raise Untraceable("draws random numbers in Python")
        raise Untraceable(f"uses {what}, whose state can't be guarded", may_pass=True)

    # Single places.

    def item(self, mapping: dict[Any, Any], key: Any, label: str | None = None, checks: bool = True) -> Guard:
        label = _joined(self.label(mapping) if label is None else label, key)
        write = functools.partial(guards.put_item, mapping, key)
        return self._read((id(mapping), key), (dict.get, mapping, key, ABSENT), label, write, checks)

    def _slot(self, owner: Any, descriptor: Any, label: str, checks: bool = True) -> Guard:
        write = functools.partial(guards.put_slot, descriptor, owner)
        return self._read((id(owner), descriptor), (guards.slot, descriptor, owner), label, write, checks)

    def cell(self, cell: types.CellType, name: str) -> Guard:
        return self._slot(cell, guards.CELL_CONTENTS, name)

    def referent(self, reference: Any) -> None:
        self._read((id(reference), "()"), (native_base(type(reference)).__call__, reference), self.label(reference))

    def variable(self, variable: contextvars.ContextVar) -> Guard:
        write = functools.partial(guards.put_variable, variable)
        return self._read((id(variable), "()"), (contextvars.ContextVar.get, variable, ABSENT), variable.name, write)

    def _contents(self, container: Any, checks: bool = True) -> Guard:
        label = self.label(container)
        read: Any
        write: Any
        if kind_of(type(container)) is Kind.ARRAY:
            is_too_much = container.nbytes > MOST_BYTES or container.dtype.hasobject
            read, write = guards.array_contents, guards.put_array_contents
        else:
            is_too_much = native_base(type(container)).__len__(container) > MOST_ITEMS or container is sys.modules
            read, write = guards.contents, guards.put_contents
            if not self.guards.by_user and hooks.has_marks(container):
                read, write = hooks.distinct_hooks, hooks.put_hooks
        if is_too_much:
            raise Untraceable(f"uses all of {label}, which is too large to guard")
        return self._read((id(container), read), (read, container), label, functools.partial(write, container), checks)

    # Attributes.

    def class_attribute(self, cls: type, name: str, *, shadowed_too: bool = False, checks: bool = False) -> Any:
        key = (id(cls), name, shadowed_too, checks and self.only_code)
        if key not in self._done:
            found = ABSENT
            for base in type.__dict__["__mro__"].__get__(cls):
                members = _class_dict(base)
                value = members.get(name, ABSENT)
                if is_mutable(base):
                    read, label = (dict.get, members, name, ABSENT), f"{base.__name__}.{name}"
                    write = functools.partial(guards.put_class_attribute, base, name)
                    self._read((id(members), name), read, label, write, checks and type(value) not in SLOTS)
                found = value if found is ABSENT else found
                if found is not ABSENT and not shadowed_too:
                    break
            self._done[key] = (cls, found)
        return self._done[key][1]

    def class_of(self, value: Any) -> type:
        cls = type(value)
        if is_mutable(cls) and id(value) in self.old:
            write = functools.partial(object.__dict__["__class__"].__set__, value)
            self.guards.add((id(value), type), (type, value), f"the class of {self.label(value)}", write)
        return cls

    def _dict_of(self, owner: Any) -> dict[str, Any] | None:
        base = native_base(type(owner))
        if not type(owner).__dictoffset__ and base.__name__ != "_local":
            return None
        read = (base.__getattribute__, owner, "__dict__")
        return self._read((id(owner), vars), read, self.label(owner), checks=False).value

    def attribute(self, owner: Any, name: str, writes: bool = False) -> None:
        cls = type(owner)
        self._refuse_late(owner)
        if cls is super:
            self.class_attribute(owner.__self_class__, name, shadowed_too=True)
            return
        key = (id(owner), name, self.only_code)
        if cls in SCALARS or (key in self._done and not writes):
            return
        is_old = self.is_old(owner)
        found = self._through_class(self.class_of(owner), name, writes)
        if is_old:
            self._done[key] = owner
            guard = self._own_attribute(owner, name, found)
            if writes and guard is not None:
                self.guards.note_write(guard)

    def _through_class(self, cls: type, name: str, writes: bool) -> Any:
        for hook in ("__setattr__", "__delattr__") if writes else ("__getattribute__", "__getattr__"):
            self.class_attribute(cls, hook)
        found = self.class_attribute(cls, name, checks=not issubclass(cls, type))
        if type(found) is property and type(found.fget) is not types.FunctionType and kind_of(cls) is not Kind.VALUE:
            raise Untraceable(f"reads {cls.__name__}.{name}, which is computed in C")
        return found

    def _own_attribute(self, owner: Any, name: str, found: Any) -> Guard | None:
        kind, label = kind_of(type(owner)), _joined(self.label(owner), name)
        if kind is Kind.OPAQUE:
            self._refuse_opaque(owner)
        elif kind is Kind.ARRAY:
            return self._contents(owner)
        elif type(owner) is types.MethodType and found is ABSENT:
            self.attribute(owner.__func__, name)
        elif kind is Kind.CLASS and name == "__dict__":
            self.know(_class_dict(owner), label)
        elif type(found) in SLOTS:
            return None if kind is Kind.VALUE else self._slot(owner, found, label, checks=name[:2] != "__")
        elif kind is Kind.CLASS:
            self.class_attribute(owner, name, checks=True)
            members = _class_dict(owner)
            return self.item(members, name, checks=False) if is_mutable(owner) else None
        elif type(owner).__module__ != "torch._ops" and (attributes := self._dict_of(owner)) is not None:
            guard = self.item(attributes, name, self.label(owner))
            if guard.value is ABSENT and isinstance(owner, types.ModuleType):
                self.item(attributes, "__getattr__")
            return guard
        return None

    def all_attributes(self, owner: Any) -> None:
        self.use(owner)
        if id(owner) in self.old and kind_of(type(owner)) is not Kind.CLASS:
            self.use(self._dict_of(owner), deep=False)
            for members in map(vars, type(owner).__mro__):
                for name in [name for name, member in members.items() if type(member) is types.MemberDescriptorType]:
                    self.attribute(owner, name)

    # Containers.

    def length(self, value: Any) -> None:
        """Also its truth."""
        self._refuse_late(value)
        cls = self.class_of(value)
        has_length = [self.class_attribute(cls, name) is not ABSENT for name in ("__bool__", "__len__")]
        if id(value) in self.old and not self.guards.by_user and hooks.has_marks(value):
            self._contents(value)
        elif id(value) in self.old and kind_of(cls) in (Kind.DICT, Kind.COLLECTION):
            self._read((id(value), len), (native_base(cls).__len__, value), self.label(value))
        elif any(has_length) and kind_of(cls) is not Kind.OBJECT:
            self.use(value, deep=False)

    def lookup(self, container: Any, key: Any) -> None:
        """`container[key]`. Of a dict or a list, the other items are no concern."""
        self.use(key)
        self._refuse_late(container)
        cls = self.class_of(container)
        for name in ("__getitem__", "__contains__", "__missing__"):
            self.class_attribute(cls, name)
        if not self.is_old(container) or kind_of(cls) is Kind.OBJECT:
            if cls is types.MappingProxyType:
                self.use(container, deep=False)
        elif kind_of(cls) is Kind.DICT and guards.outcome(hash, key) is not TypeError:
            self.item(container, key)
            if key not in dict.keys(container) and hasattr(container, "default_factory"):
                self.attribute(container, "default_factory")
                self.use(container.default_factory)
        elif cls is list and type(key) is int:
            self._read((id(container), key), (guards.outcome, list.__getitem__, container, key), self.label(container))
        else:
            self.use(container, deep=False)

    def change(self, container: Any) -> None:
        self.use(container, deep=False)
        if id(container) in self.old and kind_of(type(container)) in CONTAINERS:
            self.guards.note_write(self._contents(container))

    def use(self, value: Any, deep: bool = True) -> None:
        """Code that isn't watched gets `value`. It may call special methods, and look into containers."""
        if type(value) in SCALARS:
            return
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if type(value) in SCALARS or id(value) in seen or (id(value), deep, self.only_code) in self._done:
                continue
            seen.add(id(value))
            parts = self._use(value, deep)
            if deep or type(value) is types.MappingProxyType or type(value).__name__.startswith("dict_"):
                pending += parts()

    def _use(self, value: Any, deep: bool) -> Callable[[], Any]:
        self.refuse_copy(value)
        self._refuse_late(value)
        cls, is_old = type(value), self.is_old(value)
        kind = kind_of(cls)
        self._special_methods(torch.Tensor if kind is Kind.TENSOR else self.class_of(value))
        if is_old:
            if kind is Kind.OPAQUE:
                self._refuse_opaque(value)
            if kind in CONTAINERS:
                self._contents(value)
            if issubclass(cls, BaseException):
                self.attribute(value, "args")
            self._done[id(value), deep, self.only_code] = value
        if deep and (kind in (Kind.NATIVE_FUNCTION, Kind.CLASS) or cls is operator.attrgetter):
            self.require_pure(value)
        if kind is Kind.CLASS and issubclass(value, torch.autograd.Function):  # Autograd looks these up in C.
            for name in ("forward", "setup_context", "backward", "vjp"):
                self.class_attribute(value, name)
        if kind in (Kind.DICT, Kind.COLLECTION):
            return functools.partial(guards.contents, value)
        if issubclass(cls, types.SimpleNamespace):
            return lambda: [self._dict_of(value) if is_old else vars(value)]
        return functools.partial(parts_of, value) if kind is Kind.HOLDER or cls in BOUND_NATIVES else tuple

    def _special_methods(self, cls: type) -> None:
        if is_mutable(cls) and id(cls) not in self._done:
            self._done[id(cls)] = cls
            for base in filter(is_mutable, cls.__mro__):
                names = _class_dict(base).keys()
                for name in SPECIAL_METHODS & names:
                    self.class_attribute(base, name)
                read = (names.isdisjoint, SPECIAL_METHODS - names)
                self.guards.add((id(base), SPECIAL_METHODS), read, f"the special methods of {base.__name__}")


def parts_of(holder: Any) -> list[Any]:
    if type(holder) in BOUND_NATIVES:  # A function of a C module has that module, or a record of pybind11's.
        owner = holder.__self__
        return [] if isinstance(owner, types.ModuleType) or getattr(holder, "__module__", None) else [owner]
    return [part for part in gc.get_referents(holder) if part is not type(holder)]
