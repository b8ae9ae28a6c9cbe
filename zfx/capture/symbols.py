"""The sizes and numbers that a trace leaves open, and how a later call fills them in."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.derived import Assumptions, Derived
from zfx.capture.guards import Guard, same
from zfx.capture.numbers import can_vary, stands_for
from zfx.capture.trees import Arguments, addresses_of, containers_in

Dimension = tuple[int, int]
"""A tensor's position among a call's tensors, and one of its dimensions."""
Sizes = dict[str, Any]
"""The value of each symbol in one call, in the order of the graph's placeholders."""


@dataclass(frozen=True)
class Numbers:
    """The ints and floats to trace as symbols. Those that the code reads from tensors then are symbols too."""

    arguments: Collection[int] = ()
    """Positions among a call's numbers."""
    places: Sequence[Guard] = ()
    """Attributes, items, globals and the like, whose numbers and tensors are to count as arguments."""


@dataclass(frozen=True)
class Change:
    """What sets a call apart from a trace."""

    label: str
    source: str = ""
    depth: int = 0
    """How many kinds of check the call had passed."""
    locate: Callable[[], str] = str
    """Gives a better source, if there is one. That takes too long to do for each trace that doesn't fit."""


class Symbols:
    """Those of a trace that is under way."""

    def __init__(self, mode: Any, derived: Derived, declare: Callable[[str, Any], None]) -> None:
        self._mode, self._derived, self._declare = mode, derived, declare
        self.made: dict[str, Any] = {}
        self.examples: Sizes = {}

    def new(self, example: Any, is_size: bool = False) -> tuple[str, Any]:
        """A size is taken to be 2 or more."""
        symbol = torch_private.new_symbol(self._mode, f"d{len(self.made)}", example, is_size)
        name = torch_private.symbol_name(symbol)
        self.made[name], self.examples[name] = symbol, example
        self._derived.examples[name] = example
        self._declare(name, symbol)
        return name, symbol

    def assumptions(self) -> Assumptions:
        """Whether what the trace has assumed so far holds for other values."""
        return self._derived.assumptions(self.made) if self.made else lambda values: True


@dataclass
class Signature:
    """The shapes and numbers of a traced call, and which of them are symbols."""

    shapes: list[torch.Size]
    numbers: list[Any]
    places: Sequence[Guard] = ()
    """Their values are the call's extra arguments."""
    extras: Any = ((),)
    """The structure of those."""
    known: Collection[int] = ()
    """What the code reaches in other ways than as an argument, by `id`."""
    dimensions: dict[str, list[Dimension]] = field(default_factory=dict)
    """The dimensions that each symbol stands for. Those of equal size share one."""
    arguments: dict[str, int] = field(default_factory=dict)
    read_in_backward: list[Guard] = field(default_factory=list)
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

    def add_extras(self, arguments: Arguments) -> bool:
        """Gives whether they have the structure that was traced."""
        if not (self.places or arguments.extras):
            return True
        is_alike = arguments.set_extras([place.now() for place in self.places]) == self.extras
        return is_alike and not arguments.obstacle and not self.shares_containers(arguments)

    def shares_containers(self, arguments: Arguments) -> bool:
        """The code gets a copy of each extra, which is right only if no other path leads to it."""
        extras = containers_in(tuple(arguments.extras))
        others = [*containers_in((arguments.args, arguments.kwargs)), *map(id, arguments.mutable)] if extras else []
        return any(extras.count(key) > 1 or key in others or key in self.known for key in extras)

    def shares_objects(self, arguments: Arguments) -> bool:
        """Likewise for the objects among the arguments, and all within them."""
        return any(address in self.known for address in addresses_of(*arguments.mutable))

    def differences(self, arguments: Arguments) -> tuple[set[Dimension], set[int]]:
        """The dimensions and numbers that are other than they were, or are symbols."""
        dimensions = {
            (position, axis)
            for position, (tensor, shape) in enumerate(zip(arguments.tensors, self.shapes, strict=False))
            for axis, size in enumerate(tensor.shape)
            if size != shape[axis]
        }
        numbers = {i for i, number in enumerate(arguments.numbers) if not same(number, self.numbers[i])}
        return dimensions.union(*self.dimensions.values()), numbers.union(self.arguments.values())

    def match(self, arguments: Arguments) -> Sizes | Change:
        """For a call of the same structure."""
        if not self.add_extras(arguments):
            kinds = zip(self.extras[0], arguments.set_extras(arguments.extras)[0], strict=True)
            return self._change("{}", next((position for position, (a, b) in enumerate(kinds) if a != b), 0), 2)
        if self.shares_objects(arguments):
            return Change("an argument that the code also reaches in another way", depth=2)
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
            return self._change("the shape of {}", arguments.name_of_tensor(min(other_dimensions)[0]), 0)
        for name, position in self.arguments.items():
            if stands_for(self.numbers[position], numbers[position]):
                sizes[name] = numbers[position]
                other_numbers.remove(position)
        return self._change("{}", arguments.name_of_number(min(other_numbers)), 1) if other_numbers else sizes

    def describe(self, name: str, arguments: Arguments) -> Change | None:
        """What a symbol stands for."""
        if name in self.dimensions:
            return self._change("the shape of {}", arguments.name_of_tensor(self.dimensions[name][0][0]), 3)
        return self._change("{}", arguments.name_of_number(self.arguments[name]), 3) if name in self.arguments else None

    def _change(self, label: str, name: str | int, depth: int) -> Change:
        if isinstance(name, str):
            return Change(label.format(name), depth=depth)
        return Change(label.format(self.places[name].label), self.places[name].source, max(depth, 2))
