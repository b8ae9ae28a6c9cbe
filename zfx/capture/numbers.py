"""Which numbers a symbol can stand for."""

import math
from typing import Any

import numpy
import torch

FLOATS = (float, numpy.float64)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (int, *FLOATS, torch.SymInt, torch.SymFloat)


def is_symbol(value: Any) -> bool:
    return type(value) in SYMBOLIC


def can_vary(number: Any) -> bool:
    """Symbols are real numbers, so they know neither infinity nor the sign of zero."""
    if type(number) in FLOATS:
        return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)
    return type(number) is int and abs(number) < 1 << 62


def stands_for(example: Any, number: Any) -> bool:
    return type(number) is type(example) and can_vary(number)
