"""Adds the nodes that take a tensor from one placement on a mesh axis to another."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, find, info, operands, value_of
from zfx.ir.mesh import CONTEXT, COORDINATES
from zfx.ir.parts import PART
from zfx.ir.sizes import ONE, Size, sizes_of, with_shape
from zfx.ir.tokens import Axis
from zfx.ir.values import Form, Info, Phase, Value
from zfx.passes.memory.shaping import Shaper

aten = torch.ops.aten


def add_coordinate(graph: Graph, axis: str) -> None:
    """Gives the graph its rank's place on an axis. Any backward may need any symbol now, so all are saved."""
    inputs = list(graph.find_nodes(op="placeholder"))
    if COORDINATES[axis] not in (node.name for node in inputs):
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            inputs.append(graph.placeholder(COORDINATES[axis]))
        inputs[-1].meta["zfx"] = Info(Phase.FORWARD)
    (end,) = find(graph, ops.results)
    end.update_arg(1, list(dict.fromkeys([*operands(end)[1], *(n for n in inputs if info(n).result is None)])))


def resized(value: Value, dim: int, size: Size) -> Value:
    return with_shape(value, [size if place == dim else each for place, each in enumerate(sizes_of(value))])


class Resharder(Shaper):
    def __init__(self, cursor: Cursor, axis: str, ranks: int) -> None:
        super().__init__(cursor)
        self.axis, self.ranks, self.is_folded = axis, ranks, axis == CONTEXT

    @property
    def rank(self) -> Node:
        return self.symbol(COORDINATES[self.axis])

    def part_length(self, whole: Size, rank: str = "") -> Size:
        """This rank's, or that of `rank`. `zfx.ir.parts` cuts alike."""
        even = whole.divided_by(Size.of(self.ranks))
        text = f"({whole} + {self.ranks - 1} - {rank or COORDINATES[self.axis]}) // {self.ranks}"
        longest = -(-whole.example // self.ranks)
        return even or Size.of(longest, None if rank and whole.is_fixed else text)

    def placed(self, value: Value, form: Form) -> Value:
        return value.but(placements=value.placements.but(form, self.axis))

    def part_type(self, whole: Value, index: Axis) -> Value:
        return self.placed(with_shape(whole, index.part(whole, self.part_length(index.length(whole)))), Form.SHARD)

    def block_dim(self, whole: Value, index: Axis) -> int | None:
        """The dimension, if the parts are its equal and consecutive pieces."""
        length = index.length(whole)
        is_even = length.is_fixed and not length.example % self.ranks and not self.is_folded
        return index.dims[0] if is_even and len(index.dims) == 1 and index.outer == ONE else None

    def block(self, weight: Node, dim: int) -> Node:
        """A view. The pass `blocks` knows it."""
        value = value_of(weight)
        length, name = value.shape[dim] // self.ranks, COORDINATES[self.axis]
        start = self.add(ops.size, f"{name} * {length}", **{name: self.rank})
        result = self.placed(resized(value, dim, Size.of(length)), Form.SHARD)
        return self.add(aten.narrow.default, weight, dim, start, length, result=result)

    def take(self, whole: Node, index: Axis) -> Node:
        value = value_of(whole)
        if whole.target is ops.parameter and (dim := self.block_dim(value, index)) is not None:
            return self.block(whole, dim)
        return self._along(whole, value, index, Form.SHARD, PART, self.ranks, self.rank, self.is_folded)

    def join(self, part: Node, whole: Value, index: Axis) -> Node:
        return self._along(part, whole, index, Form.WHOLE, ops.joined, self.axis)

    def total(self, partial: Node, index: Axis | None = None) -> Node:
        """The sum over the ranks, or this rank's part of it."""
        value = value_of(partial)
        if index is None:
            return self.add(ops.summed, partial, None, self.axis, result=self.placed(value, Form.WHOLE))
        return self._along(partial, value, index, Form.SHARD, ops.summed, self.axis)

    def _along(self, node: Node, whole: Value, index: Axis, gives: Form, op: Callable[..., Any], *more: Any) -> Node:
        """Runs an op that cuts or joins one dimension, after making the index one."""
        part, length = self.part_type(whole, index), index.length(whole)
        result, lengths = part, (length, self.part_length(length))
        if gives is Form.WHOLE:
            result, lengths = self.placed(whole, Form.WHOLE), lengths[::-1]
        dim = index.dims[0] if index == Axis(index.dims[:1]) else self.block_dim(whole, index)
        if dim is not None:
            return self.add(op, node, dim, *more, result=result)
        rest = [dim for dim in range(len(whole.shape)) if dim not in index.dims]
        first, sizes = sum(dim < index.dims[0] for dim in rest), [sizes_of(whole)[dim] for dim in rest]
        order = [*rest[:first], *index.dims, *rest[first:]]
        before, after = ([*sizes[:first], index.outer, each, index.inner, *sizes[first:]] for each in lengths)
        node = self.reshape(self.permute(node, order), before)
        node = self.add(op, node, first + 1, *more, result=with_shape(result, after))
        node = self.reshape(node, [sizes_of(result)[dim] for dim in order])
        return self.permute(node, list(map(order.index, range(len(order)))))
