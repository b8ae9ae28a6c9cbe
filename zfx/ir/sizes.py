"""Arithmetic on the dimensions of values, which may be expressions of a trace's symbols."""

import ast
import functools
import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy

from zfx.ir.values import Value

NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?![\w.(])")
ARITHMETIC: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


@dataclass(frozen=True)
class Size:
    """Two are equal if they are so in every call."""

    expression: Any
    """An int, or an expanded polynomial of sympy's."""
    example: int = field(compare=False)

    @classmethod
    def of(cls, example: int, text: str | None = None) -> "Size":
        return cls(example if text is None else _parse(text), example)

    @property
    def is_fixed(self) -> bool:
        return type(self.expression) is int

    @property
    def symbols(self) -> list[str]:
        return list(dict.fromkeys(NAME.findall(str(self))))

    def __mul__(self, other: "Size") -> "Size":
        return Size(_times(self.expression, other.expression), self.example * other.example)

    def divided_by(self, other: "Size") -> "Size | None":
        """None unless it is a multiple in every call."""
        if not other.example or self.example % other.example:
            return None
        quotient = _quotient(self.expression, other.expression)
        return None if quotient is None else Size(quotient, self.example // other.example)

    def __str__(self) -> str:
        return _text(self.expression)


ONE = Size.of(1)


def sizes_of(value: Value) -> list[Size]:
    return list(map(Size.of, value.shape, value.symbolic_shape or [None] * len(value.shape)))


def with_shape(value: Value, sizes: Iterable[Size]) -> Value:
    sizes = list(sizes)
    texts = None if all(size.is_fixed for size in sizes) else tuple(map(str, sizes))
    return value.but(shape=tuple(size.example for size in sizes), symbolic_shape=texts)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


def _normal(expression: Any) -> Any:
    expanded = sympy.expand(expression)
    return int(expanded) if expanded.is_Integer else expanded


@functools.cache
def _parse(text: str) -> Any:
    return int(text) if text.isdigit() else _normal(_polynomial(ast.parse(text, mode="eval").body))


def _polynomial(tree: ast.expr) -> Any:
    """A term that is no polynomial counts as one symbol."""
    match tree:
        case ast.Constant(value=int(number)):
            return sympy.Integer(number)
        case ast.Name(id=name):
            return sympy.Symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_polynomial(operand)
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))):
            return _polynomial(left) ** power
        case ast.BinOp(left=left, op=op, right=right) if type(op) in ARITHMETIC:
            return ARITHMETIC[type(op)](_polynomial(left), _polynomial(right))
    return sympy.Symbol(f"({ast.unparse(tree)})")


@functools.cache
def _times(left: Any, right: Any) -> Any:
    return left * right if type(left) is type(right) is int else _normal(left * right)


@functools.cache
def _quotient(dividend: Any, divisor: Any) -> Any:
    if type(dividend) is type(divisor) is int:
        return dividend // divisor
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(dividend / divisor)))
    return _normal(numerator) if denominator == 1 else None


_text = functools.cache(str)
