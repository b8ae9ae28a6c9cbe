"""The sizes and numbers that a trace leaves open, and how a later call fills them in."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.guards import Guard, Guards, same
from zfx.capture.trees import Arguments
from zfx.capture.untraceable import Untraceable

Dimension = tuple[int, int]
"""A tensor's position among a call's tensors, and one of its dimensions."""
Sizes = dict[str, Any]
"""The value of each symbol in one call, in the order of the graph's placeholders."""
Assumptions = Callable[[Sequence[Any]], bool]


@dataclass(frozen=True)
class Numbers:
    """The ints and floats to trace as symbols. Those that the code reads from tensors then are symbols too."""

    arguments: Collection[int] = ()
    """Positions among a call's numbers."""
    places: Collection[Guard] = ()
    """Attributes, items, globals and the like."""


@dataclass(frozen=True)
class Change:
    """What sets a call apart from a trace."""

    label: str
    source: str = ""
    depth: int = 0
    """How many kinds of check the call had passed."""


def can_vary(number: Any) -> bool:
    """Symbols are real numbers, so they know neither infinity nor the sign of zero."""
    if type(number) is float:
        return math.isfinite(number) and repr(number) != "-0.0"
    return type(number) is int and abs(number) < 1 << 62


def stands_for(example: Any, number: Any) -> bool:
    return type(number) is type(example) and can_vary(number)


class Symbols:
    """Those of a trace that is under way."""

    def __init__(self, mode: Any, declare: Callable[[str, Any], None]) -> None:
        self._mode, self._declare = mode, declare
        self.made: dict[str, Any] = {}
        self.examples: Sizes = {}

    def new(self, example: Any, is_size: bool = False) -> tuple[str, Any]:
        """A size is taken to be 2 or more."""
        symbol = torch_private.new_symbol(self._mode, f"d{len(self.made)}", example, is_size)
        name = torch_private.symbol_name(symbol)
        self.made[name], self.examples[name] = symbol, example
        self._declare(name, symbol)
        return name, symbol

    def assumptions(self) -> Assumptions:
        """Whether what the trace has assumed so far holds for other values."""
        return torch_private.shape_guard(self._mode, list(self.made.values())) if self.made else lambda values: True


@dataclass
class Signature:
    """The shapes and numbers of a traced call, and which of them are symbols."""

    shapes: list[torch.Size]
    numbers: list[Any]
    dimensions: dict[str, list[Dimension]] = field(default_factory=dict)
    """The dimensions that each symbol stands for. Those of equal size share one."""
    arguments: dict[str, int] = field(default_factory=dict)
    places: dict[str, Guard] = field(default_factory=dict)
    read_in_backward: list[str] = field(default_factory=list)
    """Those of `places`."""

    def open_shapes(self, varying: Collection[Dimension], symbols: Symbols) -> list[list[Any]]:
        by_size: dict[int, tuple[str, Any]] = {}
        shapes: list[list[Any]] = [list(shape) for shape in self.shapes]
        for position, axis in sorted(varying):
            if (size := self.shapes[position][axis]) > 1:
                if size not in by_size:
                    by_size[size] = symbols.new(size, is_size=True)
                name, shapes[position][axis] = by_size[size]
                self.dimensions.setdefault(name, []).append((position, axis))
        return shapes

    def open_numbers(self, varying: Collection[int], symbols: Symbols) -> list[Any]:
        numbers = list(self.numbers)
        for position in sorted(varying):
            if can_vary(numbers[position]):
                name, numbers[position] = symbols.new(numbers[position])
                self.arguments[name] = position
        return numbers

    @contextlib.contextmanager
    def opening_places(self, varying: Collection[Guard], symbols: Symbols, guards: Guards) -> Iterator[None]:
        """For as long as the block lasts, each place holds a symbol."""
        lent: list[tuple[str, Any, Guard]] = []
        try:
            for place in varying:
                if place.write is not None and can_vary(number := place.now()):
                    name, symbol = symbols.new(number)
                    self.places[name] = Guard(place.read, number, place.write, place.label, place.site)
                    lent.append((name, symbol, self.places[name]))
                    place.write(symbol)
            yield
        finally:
            changed = [place for _, symbol, place in lent if place.now() is not symbol]
            if lent and (changed or guards.holds_inside([symbol for _, symbol, _ in lent])):
                changed = changed or [lent[0][2]]
                guards.roll_back()
                guards.forget()
            for name, symbol, place in lent:
                assert place.write is not None
                place.write(place.value)
                self.read_in_backward += [name] * guards.release(symbol)
        if changed:
            raise Untraceable(f"changes {changed[0].label}, or reads all that lies beside it")

    def differences(self, arguments: Arguments) -> tuple[set[Dimension], set[int]]:
        """The dimensions and numbers that are other than they were, or are symbols."""
        dimensions = {
            (position, axis)
            for position, (tensor, shape) in enumerate(zip(arguments.tensors, self.shapes, strict=True))
            for axis, size in enumerate(tensor.shape)
            if size != shape[axis]
        }
        numbers = {i for i, number in enumerate(arguments.numbers) if not same(number, self.numbers[i])}
        return dimensions.union(*self.dimensions.values()), numbers.union(self.arguments.values())

    def match(self, arguments: Arguments) -> Sizes | Change:
        """For a call of the same structure. The places come later, as their guards do."""
        tensors, numbers = arguments.tensors, arguments.numbers
        if not (self.dimensions or numbers) and [tensor.shape for tensor in tensors] == self.shapes:
            return {}
        other_dimensions, other_numbers = self.differences(arguments)
        sizes = {}
        for name, dimensions in self.dimensions.items():
            first, *others = (tensors[position].shape[axis] for position, axis in dimensions)
            if first > 1 and all(size == first for size in others):
                sizes[name] = first
                other_dimensions.difference_update(dimensions)
        if other_dimensions:
            return Change(f"the shape of {arguments.name_of_tensor(min(other_dimensions)[0])}")
        for name, position in self.arguments.items():
            if stands_for(self.numbers[position], numbers[position]):
                sizes[name] = numbers[position]
                other_numbers.remove(position)
        return Change(arguments.name_of_number(min(other_numbers)), depth=1) if other_numbers else sizes

    def describe(self, name: str, arguments: Arguments) -> Change | None:
        """What a symbol stands for."""
        if name in self.dimensions:
            return Change(f"the shape of {arguments.name_of_tensor(self.dimensions[name][0][0])}", depth=3)
        if name in self.arguments:
            return Change(arguments.name_of_number(self.arguments[name]), depth=3)
        return Change(self.places[name].label, self.places[name].source, 3) if name in self.places else None
