"""Adds typed nodes whose shapes may vary, to a step graph or to the body of a node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import remove_dead_code
from zfx.ir.graph import Cursor, add_item, info, operands, symbols_of, tensors_in, value_of
from zfx.ir.loop import Loop
from zfx.ir.sizes import ONE, Size, product, sizes_of, with_shape
from zfx.ir.tokens import Axis
from zfx.ir.values import Info, Phase, Role, Value

aten = torch.ops.aten


class Shaper:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.graph = cursor, cursor.successor.graph

    def add(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return self.cursor.add(op, *args, **kwargs)

    def like(self, op: Any, first: Node, *args: Any, **kwargs: Any) -> Node:
        """For an op whose result has the type of its first operand."""
        return self.add(op, first, *args, result=value_of(first), **kwargs)

    def symbol(self, name: str) -> Node:
        return symbols_of(self.graph)[name]

    def number(self, size: Size) -> int | Node:
        if size.is_fixed:
            return size.example
        return self.add(ops.size, str(size), **{name: self.symbol(name) for name in size.symbols})

    def numbers(self, sizes: Sequence[Size]) -> list[int | Node]:
        return list(map(self.number, sizes))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        value = value_of(node)
        if value.dtype is dtype:
            return node
        return self.add(aten._to_copy.default, node, dtype=dtype, result=value.but(dtype=dtype))

    def contiguous(self, node: Node) -> Node:
        return self.like(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        if node.target is aten.reshape.default and sizes_of(value_of(node.args[0])) == list(sizes):
            return operands(node)[0]
        if sizes_of(value_of(node)) == list(sizes):
            return node
        return self.add(aten.reshape.default, node, self.numbers(sizes), result=with_shape(value_of(node), sizes))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return node
        result = with_shape(value_of(node), map(sizes_of(value_of(node)).__getitem__, order))
        return self.add(aten.permute.default, node, list(order), result=result)

    def loop(
        self, loop: Loop, skipped: Node | None, inputs: Sequence[Node], symbols: list[str], results: Sequence[Value]
    ) -> list[Node]:
        node = self.add(ops.loop, loop, skipped, *inputs, *map(self.symbol, symbols), result=tuple(results))
        return [add_item(self.cursor, node, index) for index in range(len(results))]

    def to_rows(self, node: Node, axis: Axis) -> Node:
        """Makes the index the first dimension."""
        value = value_of(node)
        rest = [dim for dim in range(len(value.shape)) if dim not in axis.dims]
        sizes = [*_unless_one(axis.outer), axis.length(value), *_unless_one(axis.inner)]
        if ends_in_inner(axis, len(value.shape)):
            node = self.reshape(self.permute(node, [*rest, *axis.dims]), [sizes_of(value)[dim] for dim in rest] + sizes)
            return self.permute(node, _index_first(axis, len(rest)))
        node = self.permute(node, [*axis.dims, *rest])
        node = self.reshape(node, sizes + sizes_of(value_of(node))[len(axis.dims) :])
        return node if axis.outer == ONE else self._swap_first(node)

    def from_rows(self, rows: Node, axis: Axis, sizes: Sequence[Size]) -> Node:
        rest = [dim for dim in range(len(sizes)) if dim not in axis.dims]
        if ends_in_inner(axis, len(sizes)):
            order, moved = [*rest, *axis.dims], _index_first(axis, len(rest))
            node = self.permute(rows, list(map(moved.index, range(len(moved)))))
        else:
            order, node = [*axis.dims, *rest], rows if axis.outer == ONE else self._swap_first(rows)
        node = self.reshape(node, [sizes[dim] for dim in order])
        assert product(sizes) == product(sizes_of(value_of(rows)))
        return self.permute(node, list(map(order.index, range(len(order)))))

    def _swap_first(self, node: Node) -> Node:
        return self.permute(node, [1, 0, *range(2, len(value_of(node).shape))])


def ends_in_inner(axis: Axis, rank: int) -> bool:
    """As in [tokens, heads * width]. The width then stays innermost in memory, which attention's kernels assume."""
    return axis.inner != ONE and axis.dims[-1] == rank - 1


def _index_first(axis: Axis, others: int) -> list[int]:
    """Reorders [*others, outer, index, inner], in which an outer of 1 is left out."""
    index = others + (axis.outer != ONE)
    return [index, *range(index), index + 1]


def _unless_one(size: Size) -> list[Size]:
    return [] if size == ONE else [size]


class BodyShaper(Shaper):
    """Makes the graph of a `zfx.ir.loop.Body`. Its nodes count as forward's, so that it lowers like a step's."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._symbols: dict[str, Node] = {}

    def _placeholder(self, name: str, value: Value | None) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(name)
        node.meta["zfx"] = Info(Phase.FORWARD, value)
        return node

    def placeholder(self, value: Value) -> Node:
        return self._placeholder(f"operand_{len(self.graph.nodes)}", value.but(role=Role.ACTIVATION))

    def symbol(self, name: str) -> Node:
        if name not in self._symbols:
            self._symbols[name] = self._placeholder(name, None)
        return self._symbols[name]

    def take(self, source: Node, taken: dict[Node, Node]) -> Node:
        """The stand-in for a node outside. `taken` collects the tensors."""
        if source.target is ops.size:
            return self.add(ops.size, *source.args, **{name: self.symbol(name) for name in source.kwargs})
        if source not in taken:
            taken[source] = self.placeholder(value_of(source))
        return taken[source]

    def finish(self, outputs: list[Node], inputs: list[Node], last: str = "") -> tuple[Graph, list[str]]:
        """Gives the graph, and the symbols that it takes after `inputs`. The symbol `last` follows those."""
        self.add(ops.results, outputs, [])
        remove_dead_code(self.graph)
        values = [value for node in self.graph.nodes for value in tensors_in(info(node).result) if value.symbolic_shape]
        used = {name for value in values for size in sizes_of(value) for name in size.symbols}
        names = sorted((used | self._symbols.keys()) - {last})
        for node in reversed([*inputs, *map(self.symbol, [*names, *([last] if last else [])])]):
            if (first := next(iter(self.graph.nodes))) is not node:
                first.prepend(node)
        return self.graph, names


def new_body(module: str) -> BodyShaper:
    graph = Graph()
    end = graph.output(None)
    end.meta["zfx"] = Info(Phase.UPDATE)
    return BodyShaper(Cursor(end, Phase.FORWARD, module))
