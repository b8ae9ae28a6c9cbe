"""What a call in traced code depends on. A Python function is watched as it runs, so this is about all the others."""

import _thread
import abc
import contextvars
import functools
import itertools
import operator
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from zfx import torch_private
from zfx.capture import natives
from zfx.capture.guards import ABSENT, outcome
from zfx.capture.interception import Entry, Interception
from zfx.capture.kinds import MEMOIZED, SCALARS, Kind, kind_of, native_base
from zfx.capture.leaks import holds_fakes
from zfx.capture.natives import Native
from zfx.capture.numbers import SYMBOLIC
from zfx.capture.reads import Reads
from zfx.capture.tensor_uses import COPY_FROM_LISTS, TensorUses, has_tensors, is_tensor, refuse_tensors_in_lists
from zfx.capture.untraceable import Untraceable

READS_ATTRIBUTES = re.compile(r"\{[^{}:]*[.\[]")  # in a format string
# These methods of containers don't look inside what they store or give.
CHANGE_ONLY = ("append", "appendleft", "insert", "pop", "popleft", "popitem", "setdefault", "clear", "__setitem__")
READ_MORE = ("__getattribute__", "__setattr__", "__delattr__", "__call__", "__reduce_ex__", "__getstate__")
GIVE_ADDRESSES = ("id", "hash", "__hash__")
LOOKUPS = ("get", "__getitem__", "__contains__")


class Calls:
    def __init__(
        self, reads: Reads, tensors: TensorUses, interception: Interception, example_of: Callable[[Any], Any]
    ) -> None:
        self.reads, self.tensors, self.interception, self._example_of = reads, tensors, interception, example_of
        self.has_closure = False
        """Whether the running function has variables of an enclosing one."""
        self._left_inference_mode = torch.is_inference_mode_enabled()
        reads.require_pure = self._require_pure

    # What is done by instructions as well as by built-in functions.

    def attribute(self, owner: Any, name: str) -> None:
        if is_tensor(owner):
            self.tensors.attribute(owner, name)
        elif (
            type(owner) in SYMBOLIC and self.reads.guards.by_user and _tells_apart(owner, self._example_of(owner), name)
        ):
            raise Untraceable(f"reads .{name} of a number that varies")
        else:
            self.reads.attribute(owner, name)

    def set_attribute(self, owner: Any, name: str) -> None:
        if is_tensor(owner):
            self.tensors.set_attribute(owner, name)
        else:
            self.reads.attribute(owner, name, writes=True)

    # Calls.

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> bool:
        """Gives whether C code may go on to look into what Python callbacks give it."""
        cls = type(function)
        if cls is types.FunctionType:
            return False
        if cls is types.MethodType:
            return self.call(function.__func__, [function.__self__, *args], keywords)
        if cls is functools.partial:
            self.reads.use(function.keywords, deep=False)
            return self.call(function.func, [*function.args, *args], function.keywords | keywords)
        if cls is Entry and function.interception is not self.interception:
            raise Untraceable("calls another compiled model")
        if cls is MEMOIZED:
            return self._memoized(function, args, keywords)
        if cls is operator.attrgetter or cls is operator.itemgetter:
            return self._getter(function, *args)
        if isinstance(function, torch_private.OP_CLASSES):
            self.tensors.op(function)
        kind = kind_of(cls)
        if kind is Kind.NATIVE_FUNCTION:
            return self._native(function, args, keywords)
        method = self.reads.class_attribute(self.reads.class_of(function), "__call__")
        if kind is Kind.OPAQUE and type(method) is not types.FunctionType:
            raise natives.refusal(natives.describe(function), has_tensors([*args, *keywords.values()]))
        if cls is torch.jit.ScriptFunction:
            return self._hand_over(args, keywords)
        if method is ABSENT:
            return False
        return self.call(method, [function, *args], keywords) if type(method) is not staticmethod else False

    def _getter(self, getter: Any, owner: Any) -> bool:
        for key in getter.__reduce__()[1]:
            if type(getter) is operator.itemgetter:
                self.tensors.index(key) if is_tensor(owner) else self._lookup(owner, key)
            elif "." in key:
                raise Untraceable(f"reads {key} with attrgetter")
            else:
                self.attribute(owner, key)
        return False

    def _native(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> bool:
        native = natives.describe(function)
        args = [*native.receiver, *args]
        if args and native.name in GIVE_ADDRESSES:
            self.reads.refuse_copy(args[0])
        if function is id and args and id(args[0]) in self.reads.old and not is_tensor(args[0]):
            self.reads.identified.append(args[0])
        else:
            self.reads.takes_addresses |= native.name in GIVE_ADDRESSES
        if (special := self._special(native, args)) is not None:
            return bool(special(args, keywords))
        if function is torch.is_inference_mode_enabled:
            raise Untraceable("asks whether inference mode is on, which a trace leaves")
        if native.name == "is_inference_mode_enabled" and self._left_inference_mode:
            raise Untraceable("asks for inference mode, which is off while tracing")
        if natives.is_switch(native):
            if all(type(arg) in SCALARS for arg in args) and not keywords:
                self.reads.guards.ask(function, tuple(args), f"torch's {native.name}()")
            return False
        if not natives.is_pure(native):
            raise natives.refusal(native, has_tensors([*args, *keywords.values()]))
        self.tensors.native_call(native.name, [*args, *keywords.values()])
        return self._hand_over(args, keywords)

    def _hand_over(self, args: list[Any], keywords: dict[str, Any]) -> bool:
        for value in (*args, *keywords.values()):
            if self.reads.guards.by_user and type(value) is str:
                self.tensors.inspected([value])
            self.reads.use(value)
        return True

    def _require_pure(self, function: Any) -> None:
        """For one that is passed to C code, which may call it unseen."""
        if type(function) is operator.attrgetter:
            raise Untraceable("hands an attrgetter to code that can't be watched")
        if isinstance(function, type):
            native = Native(native_base(function).__module__, function.__name__, ())
            is_pure = natives.is_pure_class(function) or issubclass(function, torch_private.TensorBase)
        else:
            native = natives.describe(function)
            self.tensors.inspected([value for value in native.receiver if type(value) is str])
            self.reads.takes_addresses |= native.name in GIVE_ADDRESSES
            is_pure = natives.is_pure(native) and native.name not in READ_MORE
            is_pure &= native.home is not contextvars.ContextVar
        if not is_pure:
            raise natives.refusal(native)

    def _special(self, native: Native, args: list[Any]) -> Callable[[list[Any], dict[str, Any]], Any] | None:
        """A function that reads more than its arguments' contents, or less."""
        reads, home, name = self.reads, native.home, native.name
        is_builtin, is_method = home == "builtins", not isinstance(home, str) and bool(args)
        if (is_builtin and name in ("getattr", "hasattr")) or (is_method and name == "__getattribute__"):
            return lambda args, _: self.attribute(*args[:2])
        if (is_builtin and name in ("setattr", "delattr")) or (is_method and name in ("__setattr__", "__delattr__")):
            return lambda args, _: self.set_attribute(*args[:2])
        if is_builtin and name == "locals" and not self.has_closure:  # All else in it came by a watched road.
            return lambda args, _: None
        if is_builtin and args:
            return {
                "vars": lambda args, _: self.attribute(args[0], "__dict__"),
                "len": lambda args, _: reads.length(args[0]),
                "next": self._next,
                "isinstance": self._isinstance,
                **dict.fromkeys(("issubclass", "callable", "id", "__build_class__"), lambda args, _: None),
            }.get(name)
        if home == "_abc" and name in ("_abc_instancecheck", "_abc_subclasscheck"):
            return lambda args, _: self._abstract(args[0], args[1] if "subclass" in name else type(args[1]))
        if not is_method:
            return None
        if name == "__call__":
            return self._call_slot(home)
        if name in ("__reduce_ex__", "__reduce__", "__getstate__"):
            return lambda args, _: reads.all_attributes(args[0])
        if name == "__new__":
            return lambda args, keywords: self._new(args[1] if args[1:] else args[0], args[2:], keywords)
        if home is contextvars.ContextVar and name in ("get", "set", "reset"):
            return lambda args, _: reads.variable(args[0]) and None
        if home is _thread.LockType and name in ("acquire", "release"):
            raise Untraceable("waits for another thread, or wakes one")
        if home is str and name == "startswith" and reads.guards.by_user:
            return lambda args, _: self._starts_with(args)
        if home is str and name in ("format", "format_map") and READS_ATTRIBUTES.search(args[0]):
            raise Untraceable("formats an object's attributes")
        if kind_of(home) is Kind.DICT and name in LOOKUPS and args[1:]:
            return lambda args, _: self._lookup(*args[:2])
        if kind_of(home) in (Kind.DICT, Kind.COLLECTION) and name not in ("fromkeys", "__class_getitem__"):
            return lambda args, keywords: self._container_method(name, args, keywords)
        return None

    def _starts_with(self, args: list[Any]) -> None:
        self.tensors.inspected(args)
        self.reads.use(tuple(args))

    def _lookup(self, container: Any, key: Any) -> None:
        if self.reads.guards.by_user:
            self.tensors.inspected([key, container])
        self.tensors.look_for(key, container)
        self.reads.lookup(container, key)

    def _container_method(self, name: str, args: list[Any], keywords: dict[str, Any]) -> bool:
        self.tensors.native_call(name, args)
        self.reads.change(args[0])
        return name not in CHANGE_ONLY and self._hand_over(args, keywords)

    def _call_slot(self, home: type) -> Callable[[list[Any], dict[str, Any]], Any] | None:
        if issubclass(home, type):
            return lambda args, keywords: self._construct(args[0], args[1:], keywords)
        if home is weakref.ref:
            return lambda args, _: self.reads.referent(args[0]) if id(args[0]) in self.reads.old else None
        if home is functools.partial:
            return lambda args, keywords: self.call(args[0].func, [*args[0].args, *args[1:]], keywords)
        if kind_of(home) in (Kind.FUNCTION, Kind.NATIVE_FUNCTION) or home in (types.MethodType, MEMOIZED):
            return lambda args, keywords: self.call(args[0], args[1:], keywords)
        return None

    def _construct(self, cls: type, args: list[Any], keywords: dict[str, Any]) -> bool:
        if cls is type and len(args) == 1:
            if self.reads.guards.by_user and type(args[0]) in SYMBOLIC:
                raise Untraceable("asks for the type of a size that varies")
            self.reads.class_of(args[0])
            return False
        if cls is bool and args:
            self.reads.length(args[0])
        if cls in (super, bool):
            return False
        for name in ("__new__", "__init__"):
            self.reads.class_attribute(cls, name)
        return self._new(cls, args, keywords)

    def _new(self, cls: type, args: list[Any], keywords: dict[str, Any]) -> bool:
        if cls is not operator.attrgetter and not natives.is_pure_class(cls):
            raise natives.refusal(Native(native_base(cls).__module__, cls.__name__, ()))
        if natives.makes_tensors(cls):
            refuse_tensors_in_lists(args)
        if cls in (map, itertools.starmap) and getattr(args[0], "__name__", "") in COPY_FROM_LISTS:
            raise Untraceable("makes tensors from lists that can't be seen")
        if args and native_base(cls) is weakref.ref:
            self.reads.refuse_copy(args[0])
        only_refers = native_base(cls) in (object, weakref.ref, functools.partial, types.MethodType)
        return not only_refers and self._hand_over(args, keywords)

    def _next(self, args: list[Any], keywords: dict[str, Any]) -> bool:
        self.reads.use(args[0], deep=False)
        return True

    def _isinstance(self, args: list[Any], keywords: dict[str, Any]) -> None:
        value, classes = args
        self.reads.class_of(value)
        is_size = self.reads.guards.by_user and isinstance(value, SYMBOLIC)
        if is_size and isinstance(self._example_of(value), classes) and not isinstance(value, classes):
            raise Untraceable("asks for the type of a size that varies")

    def _abstract(self, base: type, cls: type) -> None:
        """A class may be registered with an abstract one later."""
        if not issubclass(cls, torch.Tensor):
            self.reads.guards.ask(abc.ABCMeta.__subclasscheck__, (base, cls), f"the subclasses of {base.__name__}")

    def _memoized(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> bool:
        """A function under `lru_cache` runs once, so it runs here on real tensors, and its result is guarded."""
        reads, given = self.reads, (*args, *keywords.values())
        if id(function) not in reads.old or outcome(hash, given) is TypeError:
            return False
        if not self._outlives_the_call(given):
            raise Untraceable(f"passes {function.__name__}, which has a cache, an object that it has just made")
        generator = torch.default_generator
        with torch_private.without_dispatch_modes():
            before = generator.get_state()
            result = outcome(functools.partial(function, *args, **keywords))
            drew = not torch.equal(before, generator.get_state())
        if drew or holds_fakes(result, reads.old):
            function.cache_clear()
            raise Untraceable(f"fills the cache of {function.__name__}", may_pass=True)
        reads.know(result, f"{function.__name__}()")
        reads.guards.ask(_with_keywords, (function, tuple(args), tuple(keywords.items())), f"{function.__name__}()")
        return False

    def _outlives_the_call(self, value: Any) -> bool:
        if type(value) in (tuple, torch.Size, frozenset):
            return all(map(self._outlives_the_call, value))
        if is_tensor(value) or type(value) in SYMBOLIC:
            return False
        return kind_of(type(value)) is Kind.VALUE or self.reads.is_old(value)


def _tells_apart(symbol: Any, example: Any, name: str) -> bool:
    """Whether the attribute shows that it is no int or float."""
    return name == "__class__" or hasattr(type(symbol), name) != hasattr(example, name)


def _with_keywords(function: Any, args: tuple, keywords: tuple[tuple[str, Any], ...]) -> Any:
    return function(*args, **dict(keywords))
