"""Values that traced code reads from tensors, as in `if mask.all()`, `int(lengths.max())` or `x[mask]`.

Where such a value follows from the call's inputs and buffers alone, the few ops that lead to it are run on the real
tensors: once during the trace, and then before each call. A truth value must come out as it did, or the trace doesn't
hold. A number may be a symbol.
"""

import operator
import traceback
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from zfx import torch_private
from zfx.capture.derived import Assumptions
from zfx.capture.guards import same
from zfx.capture.numbers import can_vary, stands_for
from zfx.capture.symbols import Change, Sizes, Symbols
from zfx.capture.trees import dense
from zfx.capture.untraceable import user_line
from zfx.ir import ops
from zfx.ir.dtypes import MATMULS
from zfx.ir.effects import draws_random_numbers, schema_of
from zfx.ir.graph import SIZE_NAMESPACE, info
from zfx.ir.values import Phase

MOST_OPS = 128  # for one value. They run twice in each call.
MOST_READINGS = 8  # Each makes the host wait for a GPU, and code that needs more seldom takes one path twice.
UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


@dataclass(frozen=True, slots=True)
class _Slot:
    """An earlier step's result, or by its name a placeholder of the graph."""

    key: int | str


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any


@dataclass(frozen=True)
class Reading:
    steps: tuple[_Step, ...]
    """The last one gives the value."""
    value: Any
    symbol: str | None
    is_size: bool
    assumptions: Assumptions
    """What the trace had assumed by then. The steps may fail, or harm a GPU, unless that holds."""
    source: str

    @property
    def change(self) -> Change:
        return Change("a size that depends on data" if self.is_size else "a value read from a tensor", self.source, 4)

    def admits(self, value: Any) -> bool:
        if self.symbol is None:
            return same(self.value, value)
        return stands_for(self.value, value) and (value > 1 or not self.is_size)


def evaluate(steps: Sequence[_Step], inputs: Sequence[Any], held: Sequence[Any], sizes: Sizes) -> Any:
    results: list[Any] = []

    def fill(slot: Any) -> Any:
        if type(slot) is not _Slot:
            return slot
        if isinstance(slot.key, int):
            return results[slot.key]
        kind, _, position = slot.key.partition("_")
        return sizes[kind] if not position else held[int(position)] if kind == "held" else dense(inputs[int(position)])

    with torch.no_grad(), torch_private.without_autocast():
        for function, args, kwargs in steps:
            results.append(function(*map_aggregate(args, fill), **map_aggregate(kwargs, fill)))
    return results[-1]


def _size(expression: str, **symbols: Any) -> Any:
    return eval(expression, SIZE_NAMESPACE | symbols)


class Prelude:
    """Gathers the readings of a trace that is under way."""

    def __init__(
        self, inputs: Sequence[torch.Tensor], held: list[torch.Tensor], constants: Container[int], symbols: Symbols
    ) -> None:
        self._inputs, self._held, self._constants, self._symbols = inputs, held, constants, symbols
        self.readings: dict[str, Reading] = {}
        """By the text of their steps, so that each of many layers may ask the same."""
        self.makes_symbols, self.most_readings = False, MOST_READINGS
        self.earlier: Mapping[str, Reading] = {}
        """Where the call's tensors are gone, the readings of its first trace answer for them."""
        self._order: dict[Node, tuple[int, int | None]] = {}
        self._writers: dict[int | None, list[Node]] = {}

    def note(self, node: Node, memory: int | None = None, written: Sequence[int] = ()) -> None:
        """Memory is named by its storage."""
        self._order[node] = (self._order[node][0] if node in self._order else len(self._order), memory)
        for target in written:
            self._writers.setdefault(target, []).append(node)

    def read(self, function: Callable[..., Any], args: Any, kwargs: Any, phase: Phase, is_size: bool = False) -> Any:
        """The value of `function` on nodes, or None if it can't be known before the call."""
        sources: list[Node] = []
        map_arg((args, kwargs), sources.append)
        nodes = self._leading_to(sources)
        if nodes is None:
            return None
        slots = {node: _Slot(node.name) for node in nodes if node.op == "placeholder"}
        real = [self._tensor(node) for node in slots if info(node).result is not None]
        if any(tensor.requires_grad for tensor in real):  # An activation follows from weights, and changes with them.
            return None
        is_constant = len(real) == len(slots) and all(id(tensor) in self._constants for tensor in real)
        buffers = [n for n in slots if n.name.startswith("held_") and id(self._tensor(n)) not in self._constants]
        computed = [node for node in nodes if node not in slots]
        slots |= {node: _Slot(position) for position, node in enumerate(computed)}
        calls = [(_size if node.target is ops.size else node.target, node.args, node.kwargs) for node in computed]
        steps = tuple(_Step(f, *map_arg(rest, slots.get)) for f, *rest in (*calls, (function, args, kwargs)))  # type: ignore[arg-type]

        # Checkpointing makes the same constants again.
        text = repr((steps, [t.tolist() for t in real if id(t) in self._constants and t.numel() <= MOST_OPS]))
        if text not in self.readings:
            is_too_many = len(self.readings) == self.most_readings and not is_constant
            if text in self.earlier:
                value = self.earlier[text].value
            elif is_too_many or any(tensor.is_meta for tensor in real) or (buffers and phase is Phase.BACKWARD):
                return None
            else:
                value = evaluate(steps, self._inputs, self._held, self._symbols.examples)
            if is_constant:
                return value
            self.readings[text] = self._reading(steps, value, is_size)
        reading = self.readings[text]
        return reading.value if reading.symbol is None else self._symbols.made[reading.symbol]

    def _reading(self, steps: tuple[_Step, ...], value: Any, is_size: bool) -> Reading:
        assumptions = self._symbols.assumptions()
        is_open = self.makes_symbols and can_vary(value) and (value > 1 or not is_size)
        symbol = self._symbols.new(value, is_size)[0] if is_open else None
        return Reading(steps, value, symbol, is_size, assumptions, user_line(traceback.walk_stack(None)))

    def _tensor(self, placeholder: Node) -> torch.Tensor:
        kind, _, position = placeholder.name.partition("_")
        return (self._held if kind == "held" else self._inputs)[int(position)]

    def _leading_to(self, sources: list[Node]) -> list[Node] | None:
        """In the graph's order. Whatever has changed their memory in place leads there too."""
        found: set[Node] = set()
        pending = list(sources)
        while pending:
            if (node := pending.pop()) in found:
                continue
            found.add(node)
            if node not in self._order or len(found) > MOST_OPS:
                return None
            writers = self._writers.get(self._order[node][1], [])
            is_placeholder = node.op == "placeholder"
            if (is_placeholder and writers) or not (is_placeholder or _can_run_early(node, bool(writers))):
                return None
            pending += (*node.all_input_nodes, *writers)
        return sorted(found, key=lambda node: self._order[node][0])


def _can_run_early(node: Node, is_written: bool) -> bool:
    if node.target in (ops.size, operator.getitem):
        return True
    op: Any = node.target
    if schema_of(op) is None or draws_random_numbers(op, node.args, node.kwargs):
        return False
    name = op.overloadpacket.__name__
    return name not in MATMULS and (is_written or name not in UNINITIALIZED)


def check(
    readings: Sequence[Reading], inputs: Sequence[Any], held: Sequence[Any], sizes: Sizes
) -> Change | Assumptions | None:
    """Adds the symbols that they give to `sizes`. Stops at the first value that differs or assumption that fails."""
    for reading in readings:
        if not reading.assumptions(list(sizes.values())):
            return reading.assumptions
        try:
            value = evaluate(reading.steps, inputs, held, sizes)
        except Exception:  # The model's own code will raise it.
            return reading.change
        if not reading.admits(value):
            return reading.change
        if reading.symbol is not None:
            sizes[reading.symbol] = value
    return None
