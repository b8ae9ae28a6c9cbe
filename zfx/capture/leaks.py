"""Finds what a trace made up, in objects that would outlive it."""

import gc
import types
from collections.abc import Container
from typing import Any

import torch

from zfx.capture.fakes import Fake
from zfx.capture.kinds import SCALARS, Kind, kind_of
from zfx.capture.numbers import SYMBOLIC


def holds_fakes(value: Any, old: Container[int], copies: Container[int] = ()) -> bool:
    """`old` has the objects from before the trace. A change to one of those is found on its own.

    The `copies` of a call's arguments are fakes too.
    """
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls is Fake or cls in SYMBOLIC or id(value) in copies:
            return True
        is_elsewhere = id(value) in old and kind_of(cls) not in (Kind.DICT, Kind.COLLECTION, Kind.HOLDER)
        if cls in SCALARS or id(value) in seen or is_elsewhere or issubclass(cls, type | types.ModuleType):
            continue
        seen.add(id(value))
        if cls is types.FunctionType:
            pending += (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        elif not issubclass(cls, torch.Tensor):
            pending += gc.get_referents(value)
    return False
