"""Sorts classes by where their instances keep state. A class written in C hides it, unless it is listed here."""

import _thread
import collections
import contextvars
import functools
import operator
import re
import types
import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

import numpy
import torch

from zfx import torch_private
from zfx.capture.numbers import SYMBOLIC

IMMUTABLE_TYPE = 1 << 8
Answer = TypeVar("Answer")


class Kind(Enum):
    VALUE = auto()
    """It never changes, and leads to nothing that does."""
    HOLDER = auto()
    """It never changes, but what it refers to may."""
    DICT = auto()
    COLLECTION = auto()
    ARRAY = auto()
    OBJECT = auto()
    """Its state is its attributes."""
    FUNCTION = auto()
    NATIVE_FUNCTION = auto()
    CLASS = auto()
    TENSOR = auto()
    OPAQUE = auto()


COPIED = (Kind.DICT, Kind.COLLECTION, Kind.HOLDER, Kind.OBJECT)
"""The kinds of argument of which traced code may get a copy."""
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device})
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
BUILTIN_METHOD: Any = type(re.compile("").match)
BOUND_NATIVES = (types.BuiltinFunctionType, types.MethodWrapperType, BUILTIN_METHOD)
SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
TUPLE_FIELD = type(vars(collections.namedtuple("Any", "field"))["field"])
MEMOIZED: Any = type(functools.cache(int))
NUMPY_FUNCTIONS = (numpy.ufunc, type(numpy.concatenate))

_EXACT = {
    Kind.VALUE: (
        *SCALARS,
        *SLOTS,
        *(types.NotImplementedType, types.CodeType, types.GenericAlias, types.UnionType, re.Pattern),
        *(torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo, torch.jit.ScriptFunction),
        torch_private.OP_NAMESPACE,
        *(TUPLE_FIELD, operator.attrgetter),
    ),
    Kind.HOLDER: (
        *(frozenset, slice, property, staticmethod, classmethod, functools.partial, operator.itemgetter),
        *(types.MethodType, types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    ),
    Kind.DICT: (dict, collections.OrderedDict, collections.defaultdict),
    Kind.COLLECTION: (list, set, collections.deque, bytearray),
    Kind.ARRAY: (numpy.ndarray,),
    Kind.OBJECT: (
        *(object, types.SimpleNamespace, types.ModuleType, types.CellType, weakref.ref, MEMOIZED),
        *(_thread._local, _thread.RLock, _thread.LockType, contextvars.ContextVar, torch.Generator),
        *(torch.distributed.ProcessGroup, torch_private.FunctionContext),
    ),
    Kind.FUNCTION: (types.FunctionType,),
    Kind.NATIVE_FUNCTION: (*NATIVE_METHODS, *BOUND_NATIVES, *NUMPY_FUNCTIONS, type(torch_private.PYBIND_METHOD)),
}
_KINDS = {cls: kind for kind, classes in _EXACT.items() for cls in classes}
_WITH_SUBCLASSES: dict[Any, Kind] = {
    torch.Tensor: Kind.TENSOR,
    type: Kind.CLASS,
    tuple: Kind.HOLDER,
    BaseException: Kind.OBJECT,
    numpy.void: Kind.OPAQUE,  # A record is a view of its array.
    (numpy.generic, numpy.dtype, *SYMBOLIC, *torch_private.OP_CLASSES): Kind.VALUE,
}


def per_class(function: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """A cache that keeps no class alive, since a local class may hold a model."""
    answers: dict[int, Answer] = {}

    @functools.wraps(function)
    def cached(cls: type) -> Answer:
        if id(cls) not in answers:
            answers[id(cls)] = function(cls)
            weakref.finalize(cls, answers.pop, id(cls)).atexit = False
        return answers[id(cls)]

    return cached


def is_mutable(cls: type) -> bool:
    return not cls.__flags__ & IMMUTABLE_TYPE


def _is_native(cls: type) -> bool:
    members = vars(cls)
    return (
        getattr(members.get("__new__"), "__self__", None) is cls
        or any(type(member) in NATIVE_METHODS and member.__objclass__ is cls for member in members.values())
        or type(members.get("__init__")) is type(torch_private.PYBIND_METHOD)
        or not is_mutable(cls)
    )


@per_class
def _native_position(cls: type) -> int:
    # typing's Generic is written in C from Python 3.12, but holds nothing.
    return next(i for i, base in enumerate(cls.__mro__) if _is_native(base) and base.__module__ != "typing")


def native_base(cls: type) -> Any:
    """The nearest of its classes that is written in C."""
    return cls.__mro__[_native_position(cls)]


@per_class
def kind_of(cls: type) -> Kind:
    for roots, kind in _WITH_SUBCLASSES.items():
        if issubclass(cls, roots):
            return kind
    base = native_base(cls)
    is_enum = "__members__" in vars(base)  # pybind11's
    return _KINDS.get(base, Kind.VALUE if is_enum else Kind.OPAQUE)
