"""Takes arguments and outputs apart into tensors, and puts them together again with their types."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from zfx.capture.fakes import Fake
from zfx.capture.kinds import SCALARS, native_base, per_class
from zfx.capture.numbers import NUMBERS, SYMBOLIC
from zfx.capture.untraceable import Untraceable

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum, torch.dtype, torch.device)
CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, torch.nn.Module)
RECORDS = (collections.UserDict, collections.UserList, types.SimpleNamespace)
MOST_PARTS, DEEPEST = 1024, 12  # of arguments that include an object. Each call goes through them all.


def _is_record(value: Any, objects: bool = False) -> bool:
    is_known = (dataclasses.is_dataclass(value) and not isinstance(value, type)) or isinstance(value, RECORDS)
    return is_known or (objects and is_object(value))


def is_object(value: Any) -> bool:
    """Whether it is no container, and all of its state is attributes."""
    return _has_only_a_dict(type(value))


@per_class
def _has_only_a_dict(cls: type) -> bool:
    if native_base(cls) is not object or issubclass(cls, (*ATOMS, *CALLABLES, *SYMBOLIC)):
        return False
    return cls.__dictoffset__ != 0 and not hasattr(cls, "__del__") and not any(map(_slots_in, cls.__mro__))


def _slots_in(cls: type) -> Any:
    return vars(cls).get("__slots__", ())


@per_class
def _slots(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name in _slots_in(base) if name[:2] != "__"]


def _is_leaf(value: Any) -> bool:
    """Code that carries state is none: it is new in each call, and would keep that state alive in a trace's key."""
    if type(value) is types.FunctionType:
        return not value.__closure__
    return type(value) in SCALARS or isinstance(value, (torch.Tensor, *ATOMS, *SYMBOLIC, slice, type, torch.nn.Module))


def mutable_parts(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The objects, records, lists and dicts in a call, or none if it can't be copied as a tree."""
    found, seen = [], set()
    level, count = [*args, *kwargs.values()], 0
    for _ in range(DEEPEST):
        values, level = level, []
        for value in itertools.filterfalse(_is_leaf, values):
            is_container = isinstance(value, tuple | list | dict)
            count += 1 + (len(value) if is_container else 0) + len(getattr(value, "__dict__", ()))
            if not (is_container or _is_record(value, True)) or count > MOST_PARTS:
                return []
            level += (*entries_of(value).values(), *attributes_of(value).values())
            if not isinstance(value, tuple):
                found.append(value)
                for address in addresses_of(value):
                    if address in seen:
                        return []
                    seen.add(address)
        if not level:
            return found
    return []


def addresses_of(*parts: Any) -> list[int]:
    """Of each and of its attributes, which objects may share."""
    return [id(each) for part in parts for each in ((part, vars(part)) if type(part).__dictoffset__ else (part,))]


def attributes_of(value: Any) -> dict[str, Any]:
    slots = _slots(type(value))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def entries_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, tuple | list | collections.deque) else {}


def _maker(like: Any) -> Callable[[dict[Any, Any], dict[str, Any]], Any]:
    """Builds objects of `like`'s type from entries and attributes, without calling its constructor."""
    cls = type(like)
    if isinstance(like, tuple):
        make = getattr(cls, "_make", cls)
        return lambda entries, attributes: set_attributes(make(entries.values()), attributes)
    bases = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, types.SimpleNamespace)
    base: Any = next((base for base in bases if isinstance(like, base)), object)
    setup = (like.default_factory,) if base is collections.defaultdict else ()
    setup = ((), like.maxlen) if base is collections.deque else setup  # type: ignore[assignment]

    def build(entries: dict[Any, Any], attributes: dict[str, Any]) -> Any:
        made = base.__new__(cls)
        base.__init__(made, *setup)
        if issubclass(base, dict):
            for key, item in entries.items():
                base.__setitem__(made, key, item)
        elif entries:
            base.extend(made, entries.values())
        return set_attributes(made, attributes)

    return build


def set_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    """Past any descriptor, since its setter has run already."""
    for name, item in attributes.items():
        if name in _slots(type(made)):
            object.__setattr__(made, name, item)
        else:
            vars(made)[name] = item
    return made


def map_tensors(
    value: Any,
    function: Callable[[torch.Tensor], Any],
    *,
    copy_all: bool = False,
    numbers: Iterator[Any] | None = None,
    objects: bool = False,
) -> Any:
    """Rebuilds the containers in which a tensor was replaced, or all of them. `numbers` replace ints and floats.

    With `objects`, those count as containers too.
    """
    if isinstance(value, torch.Tensor):
        return function(value)
    if not (isinstance(value, tuple | list | dict) or _is_record(value, objects)):
        return next(numbers) if numbers is not None and type(value) in NUMBERS else value
    parts = (entries_of(value), {} if type(value) in (tuple, list, dict) else attributes_of(value))
    numbers = None if isinstance(value, enum.Enum) else numbers
    mapped = [
        {
            key: map_tensors(item, function, copy_all=copy_all, numbers=numbers, objects=objects)
            for key, item in part.items()
        }
        for part in parts
    ]
    same = all(new[key] is old[key] for new, old in zip(mapped, parts, strict=True) for key in old)
    return value if same and not copy_all else _maker(value)(*mapped)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of a permuted, dense tensor's dimensions. Any other tensor is passed to a graph contiguous."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if memory_order(tensor) else tensor.contiguous()


def pair_containers(own: Any, copied: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each list and dict that `map_tensors` copied, with its copy and what the copy holds now."""
    if own is copied or isinstance(own, torch.Tensor):
        return
    if isinstance(own, dict | list):
        yield own, copied, entries_of(copied)
    if _is_record(own) and hasattr(own, "__dict__"):
        yield from pair_containers(vars(own), vars(copied))
    for item, twin in zip(entries_of(own).values(), entries_of(copied).values(), strict=True):
        yield from pair_containers(item, twin)


def write_back(copies: list[tuple[Any, Any, Any]]) -> None:
    """Gives the caller's containers what the model did to their copies."""
    for own, copied, before in copies:
        now, originals = entries_of(copied), entries_of(own)
        if now.keys() == before.keys() and all(now[key] is item for key, item in before.items()):
            continue
        now = {key: originals[key] if key in before and before[key] is item else item for key, item in now.items()}
        own.clear()
        own.update(now) if isinstance(own, dict) else own.extend(now.values())


def containers_in(value: Any, kinds: tuple[type, ...] = (list, dict)) -> list[int]:
    """The `id` of each within it, as often as it occurs."""
    inner = [key for item in entries_of(value).values() for key in containers_in(item, kinds)]
    return [id(value), *inner] if isinstance(value, kinds) else inner


def _leaves(path: str, value: Any, objects: bool = False) -> Iterator[tuple[str, Any]]:
    if isinstance(value, enum.Enum) or not (isinstance(value, dict | tuple | list) or _is_record(value, objects)):
        yield path, value
        return
    for key, item in entries_of(value).items():
        yield from _leaves(f"{path}[{key!r}]" if isinstance(key, int | str) else path, item, objects)
    for name, item in attributes_of(value).items():
        yield from _leaves(f"{path}.{name}", item, objects)


class Arguments:
    """A call's distinct tensors, its ints and floats, and a key for all the rest of it."""

    def __init__(self, args: tuple, kwargs: dict[str, Any], objects: bool = False) -> None:
        """With `objects` the call may be passed some, such as a KV cache, and may change them."""
        self.args, self.kwargs = args, kwargs
        self.mutable = mutable_parts(args, kwargs) if objects else []
        self._takes_objects = bool(self.mutable)
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.shared: list[Any] = []
        """What traced code gets as it is: functions, modules and the keys of dicts."""
        self.positions: dict[int, int] = {}
        self.obstacle: str | None = None
        """Why such a call can't be traced."""
        self.structure = (tuple(map(self._key, args)), tuple((name, self._key(item)) for name, item in kwargs.items()))
        self.own = len(self.tensors), len(self.numbers)
        """How many of the tensors and of the numbers the caller has passed."""
        self.extras: Sequence[Any] = ()
        self._takes_objects = False

    @property
    def given(self) -> list[Any]:
        """What a result may hold of the call."""
        return self.tensors + self.mutable

    def copy(self, function: Callable[[torch.Tensor], Any] = lambda tensor: tensor) -> "Arguments":
        """With containers and objects of its own, and without the extras."""
        objects = bool(self.mutable)
        args, kwargs = map_tensors((self.args, self.kwargs), function, copy_all=True, objects=objects)
        return Arguments(args, kwargs, objects)

    def set_extras(self, values: Sequence[Any]) -> Any:
        """Counts these as passed after the caller's own, in the place of any earlier ones. Gives their structure."""
        if self.extras:
            self.positions = {key: position for key, position in self.positions.items() if position < self.own[0]}
            self.tensors, self.numbers, self.obstacle = self.tensors[: self.own[0]], self.numbers[: self.own[1]], None
        self.extras = values
        return tuple(map(self._key, values)), *map(memory_order, self.tensors[self.own[0] :] * (not self.obstacle))

    def is_unchanged(self) -> bool:
        now = Arguments(self.args, self.kwargs)
        is_alike = now.structure == self.structure and now.positions == self.positions
        return is_alike and all(map(operator.is_, now.numbers, self.numbers))

    def _leaves(self) -> Iterator[tuple[str | int, Any]]:
        """Each with its path, or with its position among the extras."""
        for name, item in ({f"argument {i}": item for i, item in enumerate(self.args)} | self.kwargs).items():
            yield from _leaves(name, item, bool(self.mutable))
        yield from ((position, leaf) for position, item in enumerate(self.extras) for _, leaf in _leaves("", item))

    def name_of_tensor(self, position: int) -> str | int:
        return next(name for name, leaf in self._leaves() if leaf is self.tensors[position])

    def name_of_number(self, position: int) -> str | int:
        return [name for name, leaf in self._leaves() if type(leaf) in NUMBERS][position]

    def _key(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            if id(value) not in self.positions:
                self.positions[id(value)] = len(self.tensors)
                self.tensors.append(value)
                is_plain = cls in (torch.Tensor, torch.nn.Parameter, Fake) and value.layout is torch.strided
                if not is_plain or value.is_nested:
                    self.obstacle = f"is passed a sparse, nested or subclassed tensor ({cls.__name__})"
                elif value.is_conj():
                    self.obstacle = "is passed a lazily conjugated tensor"
            names = vars(value) if cls is not Fake else ()  # of the attributes that the caller gave it
            return self.positions[id(value)], value.dtype, value.device, value.dim(), value.requires_grad, *names
        if cls in NUMBERS:
            self.numbers.append(value)
            return cls
        if isinstance(value, ATOMS) and (isinstance(value, enum.Enum) or not getattr(value, "__dict__", None)):
            return cls, value
        if cls is tuple or cls is list:
            return cls, tuple(map(self._key, value))
        if isinstance(value, slice):
            count, key = len(self.numbers), self._key((value.start, value.stop, value.step))
            bounds, self.numbers[count:] = repr(self.numbers[count:]), []
            return cls, key, bounds
        if isinstance(value, dict | tuple | list) or _is_record(value, self._takes_objects):
            parts = (entries_of(value), attributes_of(value))
            self.shared += [key for key in parts[0] if type(key) is not str]
            return cls, tuple((key, self._key(item)) for part in parts for key, item in part.items())
        if isinstance(value, CALLABLES):
            self.shared.append(value)
            return cls, value
        self.obstacle = f"is passed a {cls.__name__}, which it may change"
        return cls


Builder = Callable[[list[Any], list[Any]], Any]
"""Makes a call's result from the graph's outputs and what the call was given."""
_Part = Callable[[list[Any], list[Any], dict[int, Any]], Any]
"""Also takes the containers made so far, since a result may hold one twice."""


class Outputs:
    """Splits a traced result into the values that the graph must give, and a builder for the rest."""

    def __init__(self, result: Any, inputs: list[Any], known: Mapping[int, Any]) -> None:
        self.values: list[Any] = []
        self._inputs = {id(tensor): position for position, tensor in enumerate(inputs)}
        self._positions: dict[int, int] = {}
        self.constants: list[Any] = []
        self.returned: set[int] = set()
        """The positions of the inputs that the result holds."""
        self._known = known
        self._open: set[int] = set()
        self._builders: dict[int, tuple[Any, _Part]] = {}
        build = self._builder(result)
        self.build: Builder = lambda values, inputs: build(values, inputs, {})

    def holds(self, address: int) -> bool:
        return address in self._builders

    def _can_be_a_key(self, value: Any) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(map(self._can_be_a_key, value))
        return self._is_constant(value)

    def _is_constant(self, value: Any) -> bool:
        return isinstance(value, (*ATOMS, type)) or id(value) in self._known

    def _builder(self, value: Any) -> _Part:
        if id(value) in self._builders:
            return self._builders[id(value)][1]
        if id(value) in self._inputs:
            self.returned.add(position := self._inputs[id(value)])
            return lambda values, inputs, made: inputs[position]
        if isinstance(value, (torch.Tensor, *SYMBOLIC)):
            position = self._positions.setdefault(id(value), len(self.values))
            if position == len(self.values):
                self.values.append(value)
            return lambda values, inputs, made: values[position]
        if self._is_constant(value):
            self.constants.append(value)
            return lambda values, inputs, made: value
        if isinstance(value, set | frozenset) and all(isinstance(item, ATOMS) for item in value):
            return lambda values, inputs, made: copy.copy(value)
        is_plain = isinstance(value, tuple | list | dict | collections.deque) or _is_record(value)
        is_python_object = hasattr(value, "__dict__") and type(value).__basicsize__ <= _Plain.__basicsize__
        if id(value) in self._open or isinstance(value, CALLABLES) or not (is_plain or is_python_object):
            raise Untraceable(f"returns a {type(value).__name__}, which can't be rebuilt")
        self._open.add(id(value))
        parts = (entries_of(value), attributes_of(value))
        if not all(map(self._can_be_a_key, parts[0])):
            raise Untraceable("returns a dict whose keys it has made")
        entries, attributes = ({key: self._builder(item) for key, item in part.items()} for part in parts)
        self._open.remove(id(value))
        make, number = _maker(value), len(self._builders)

        def build(values: list[Any], inputs: list[Any], made: dict[int, Any]) -> Any:
            if number not in made:
                made[number] = make(
                    {key: part(values, inputs, made) for key, part in entries.items()},
                    {key: part(values, inputs, made) for key, part in attributes.items()},
                )
            return made[number]

        self._builders[id(value)] = value, build
        return build


class _Plain:
    """As large as any object whose whole state is its attributes."""
