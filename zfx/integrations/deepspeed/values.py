"""The kinds of value that keys take. Each converts the usual spellings, or raises ValueError with what it expects."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from zfx.options import parse_bytes

AUTO = "auto"

Kind = Callable[[Any], Any]


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def boolean(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise ValueError("true or false")
    return spelling in ("true", "1", "1.0")


def _as_float(value: Any) -> float:
    """NaN for what is no number, since NaN fails every range check."""
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def limit(value: Any) -> float:
    """Any number, for keys where -1 or infinity means none."""
    if math.isnan(converted := _as_float(value)):
        raise ValueError("a number")
    return converted


def number(value: Any) -> float:
    if not 0 <= (converted := _as_float(value)) < math.inf:
        raise ValueError("a number, 0 or more")
    return converted


def integer(minimum: int, maximum: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        converted = _as_float(value)
        if not (minimum <= converted <= maximum and converted.is_integer()):
            bounds = f", {minimum} or more" if maximum == math.inf else f" from {minimum} to {maximum}"
            raise ValueError(f"a whole number{bounds}")
        return int(converted)

    return convert


def interval(value: Any) -> int | None:
    """A number of steps, or None for never."""
    return integer(1)(value) if 0 < limit(value) < math.inf else None


def seconds(value: Any) -> float:
    if not 0 < (converted := _as_float(value)) < math.inf:
        raise ValueError("a number of seconds above 0")
    return converted


def byte_count(value: Any) -> int:
    try:
        return integer(1)(parse_bytes(value) if isinstance(value, str) else value)
    except (ValueError, OverflowError):
        raise ValueError('a number of bytes, or a size such as "20GiB"') from None


def betas(value: Any) -> tuple[float, ...]:
    pair = tuple(map(_as_float, value)) if isinstance(value, list | tuple) else ()
    if len(pair) != 2 or not all(0 <= beta < 1 for beta in pair):
        raise ValueError("two numbers from 0 up to 1, such as [0.9, 0.999]")
    return pair


def rates(value: Any) -> float | tuple[float, ...]:
    """One learning rate, or one for each parameter group."""
    return tuple(map(number, value)) if isinstance(value, list | tuple) else number(value)


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a string that is not empty")
    return os.fspath(value)


def choice(*names: str) -> Kind:
    def convert(value: Any) -> str:
        if (spelling := str(value).strip().lower()) not in names:
            raise ValueError("one of " + ", ".join(f'"{name}"' for name in names))
        return spelling

    return convert


def dtype(value: Any) -> str:
    spelling = str(value).strip().lower().removeprefix("torch.")
    long_names = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
    return choice("fp32", "bf16", "fp16")(long_names.get(spelling, spelling))


def plan(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not value or not all(isinstance(style, str) for style in value.values()):
        raise ValueError('modules with their styles, such as {"layers.*.up": "colwise"}')
    return value


def anything(value: Any) -> Any:
    return value
