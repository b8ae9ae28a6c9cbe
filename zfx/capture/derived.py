"""Numbers that traced code computes from symbols, other than by exact arithmetic on ints.

sympy would reorder floating-point arithmetic, and `floor(n * (1 - ratio))` would come out one higher for some `n`. It
also knows few of Python's functions. So it sees each such result as a new symbol, whose Python code is kept here.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy

from zfx import torch_private
from zfx.capture.numbers import can_vary, is_symbol, stands_for
from zfx.capture.untraceable import Site, Untraceable, source_of
from zfx.ir.graph import SIZE_NAMESPACE
from zfx.ir.sizes import NAME

Assumptions = Callable[[Sequence[Any]], bool]


class Derived:
    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self.examples: dict[str, Any] = {}
        """Of the symbols that a call gives values to."""
        self._symbols: dict[str, Any] = {}
        """By their code."""
        self._codes: dict[str, str] = {}
        """By their name."""
        self._assumed = () if mode.shape_env is None else torch_private.assumed(mode)
        self._sites: list[Site | None] = []

    def code(self, number: Any) -> tuple[str, list[str]]:
        """Python code for a number, and the call's symbols in it."""
        if not is_symbol(number):
            return f"numpy.float64({float(number)!r})" if type(number) is numpy.float64 else repr(number), []
        text, names = torch_private.symbolic_code(number)
        if self._codes.keys().isdisjoint(names):
            return text, names
        text = NAME.sub(lambda name: self._codes.get(name[0], name[0]), text)
        return text, sorted(self.examples.keys() & NAME.findall(text))

    def example(self, number: Any) -> Any:
        """What the code would have seen in its place. That may be one of numpy's floats."""
        return eval(self.code(number)[0], SIZE_NAMESPACE | self.examples) if is_symbol(number) else number

    def make(self, code: str) -> Any:
        if code not in self._symbols:
            if not can_vary((example := eval(code, SIZE_NAMESPACE | self.examples)) + 0):  # The code keeps zero's sign.
                raise Untraceable(f"computes {example} from a number that varies")
            symbol = torch_private.new_symbol(self._mode, f"derived{len(self._symbols)}", example, is_size=False)
            self._symbols[code], self._codes[torch_private.symbol_name(symbol)] = symbol, f"({code})"
        return self._symbols[code]

    def seal(self, result: Any, operands: Sequence[Any]) -> None:
        """For what an operator has just made of symbols. The next one must not see through it."""
        numpys = {type(operand) for operand in operands if isinstance(operand, numpy.generic)}
        if not numpys <= {numpy.float64}:
            raise Untraceable("computes with a number that varies in one of numpy's narrow types")
        if torch_private.is_compound_float(result):
            code = self.code(result)[0]
            torch_private.rebind_symbol(result, self.make(f"numpy.float64({code})" if numpys else code))

    def assumptions(self, given: dict[str, Any]) -> Assumptions:
        """Whether the code would get this far in the same way, if the symbols in `given` had other values."""
        holds = torch_private.shape_guard(self._mode, [*given.values(), *self._symbols.values()])
        if not self._symbols:
            return holds
        names, examples = list(given), list(map(self.example, self._symbols.values()))
        compute = eval(f"lambda {', '.join(names)}: [{', '.join(self._symbols)}]", dict(SIZE_NAMESPACE))

        def assumptions(values: Sequence[Any]) -> bool:
            try:
                derived = compute(*values[: len(names)])
            except (ArithmeticError, ValueError, TypeError):  # The model's own code will raise it.
                return False
            return all(stands_for(a, b + 0) for a, b in zip(examples, derived, strict=True)) and holds(
                [*values[: len(names)], *derived]
            )

        return assumptions

    def place_assumptions(self, site: Site | None) -> None:
        """Those that are new were made by the instruction at `site`."""
        if len(self._assumed) > len(self._sites):
            self._sites += [site] * (len(self._assumed) - len(self._sites))

    def blame(self) -> Callable[[Mapping[str, Any]], str]:
        """Finds the line whose assumption other values of the symbols break."""
        pairs, codes = list(zip(self._assumed, self._sites, strict=False)), self._codes

        @functools.cache
        def checks() -> list[tuple[CodeType, Site | None]]:
            texts = ((torch_private.code_of_assumption(guard), site) for guard, site in pairs)
            inlined = ((NAME.sub(lambda name: codes.get(name[0], name[0]), text), site) for text, site in texts)
            return [(compile(text, "<assumption>", "eval"), site) for text, site in inlined]

        def line(values: Mapping[str, Any]) -> str:
            for code, site in checks():
                with contextlib.suppress(ArithmeticError, ValueError, TypeError, NameError):
                    if not eval(code, SIZE_NAMESPACE | dict(values)):
                        return source_of(site)
            return ""

        return line
