"""Spells out bf16 attention on the CPU, where batched matmuls and a fused softmax beat torch's kernel severalfold.

Scores are rounded to bf16, as in a model's eager attention, and backward makes them again rather than save them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, find, operands, substitute, value_of
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.ir.values import Value

aten = torch.ops.aten
FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
MOST_SCORES = 1 << 24  # Beyond this, the kernel's small memory matters more.


@declare(optional=True)
def decompose(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    nodes = find(graph, FORWARD, BACKWARD)
    # A backward needs the statistics of a forward that rounded as it does, so either all are spelt out or none.
    attentions = [_Attention(node) for node in nodes]
    if all(a.is_worthwhile() for a in attentions) and all(map(aliases.is_stable, nodes)):
        for node in nodes:
            attention = _Attention(node)
            results = attention.forward() if node.target is FORWARD else attention.backward()
            for item in list(node.users):
                substitute(item, results[operands(item)[1]])
            graph.erase_node(node)
    return graph


def _dimensions(dtype: torch.dtype, *picks: tuple[Value, int] | int) -> Value:
    """A type whose dimensions are those of other values, or numbers."""
    shape = tuple(pick if isinstance(pick, int) else pick[0].shape[pick[1]] for pick in picks)
    names = tuple(
        pick[0].symbolic_shape[pick[1]] if isinstance(pick, tuple) and pick[0].symbolic_shape else str(size)
        for pick, size in zip(picks, shape, strict=True)
    )
    return Value(shape, dtype, symbolic_shape=None if all(map(str.isdigit, names)) else names)


class _Attention:
    def __init__(self, node: Node) -> None:
        self.cursor = Cursor.before(node)
        args = operands(node)
        if node.target is BACKWARD:
            self.incoming, self.statistics, args = args[0], args[5], args[1:4] + args[6:]
        self.query, self.key, self.value = args[:3]
        self.dropout, self.causal = (args[index] if index < len(args) else False for index in (3, 4))
        self.mask = node.kwargs.get("attn_mask")
        query, key = value_of(self.query), value_of(self.key)
        self.scale = node.kwargs.get("scale")
        self.groups = query.shape[1] // max(key.shape[1], 1)
        self.wide = _dimensions(torch.float32, (query, 0), (query, 1), (query, 2), (key, 2))
        self.column = _dimensions(torch.float32, (query, 0), (query, 1), (query, 2), 1)

    def is_worthwhile(self) -> bool:
        query = value_of(self.query)
        has_fixed_heads = not query.symbolic_shape or (query.symbolic_shape[1] + query.symbolic_shape[3]).isdigit()
        return (
            query.dtype is torch.bfloat16
            and not self.dropout
            and has_fixed_heads
            and 0 < self.wide.numel <= MOST_SCORES
        )

    def _add(self, result: Value, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self.cursor.add(op, *args, result=result, **kwargs)

    def _same(self, op: Callable[..., Any], first: Node, *args: Any) -> Node:
        return self._add(value_of(first), op, first, *args)

    def _to(self, node: Node, dtype: torch.dtype) -> Node:
        return self._add(value_of(node).but(dtype=dtype), aten._to_copy.default, node, dtype=dtype)

    def _transposed(self, node: Node) -> Node:
        value = value_of(node)
        return self._add(_dimensions(value.dtype, *((value, i) for i in (0, 1, 3, 2))), aten.transpose.int, node, 2, 3)

    def _matmul(self, left: Node, right: Node) -> Node:
        a, b = value_of(left), value_of(right)
        return self._add(_dimensions(a.dtype, (a, 0), (a, 1), (a, 2), (b, 3)), aten.matmul.default, left, right)

    def _for_each_head(self, node: Node) -> Node:
        if self.groups == 1:
            return node
        value = value_of(node)
        repeated = _dimensions(value.dtype, (value, 0), value.shape[1] * self.groups, (value, 2), (value, 3))
        return self._add(repeated, aten.repeat_interleave.self_int, node, self.groups, 1)

    def _summed_over_groups(self, gradient: Node, like: Node) -> Node:
        if self.groups == 1:
            return gradient
        value = value_of(like)
        grouped = _dimensions(value.dtype, (value, 0), (value, 1), self.groups, (value, 2), (value, 3))
        split = self._add(grouped, aten.unflatten.int, gradient, 1, [value.shape[1], self.groups])
        return self._add(value, aten.sum.dim_IntList, split, [2])

    def _factor(self) -> Any:
        return value_of(self.query).shape[3] ** -0.5 if self.scale is None else self.scale

    def _scores(self, matmul: Node) -> Node:
        scores = self._same(aten.mul.Tensor, self._to(matmul, torch.float32), self._factor())
        if self.mask is not None:
            scores = self._same(aten.add.Tensor, scores, self.mask)
        if self.causal:
            future = self._same(aten.triu.default, self._same(aten.full_like.default, scores, -math.inf), 1)
            scores = self._same(aten.add.Tensor, scores, future)
        return scores

    def forward(self) -> list[Node]:
        key, value = self._for_each_head(self.key), self._for_each_head(self.value)
        scores = self._scores(self._matmul(self.query, self._transposed(key)))
        # The clamps make a row that is masked throughout give zeros, as the kernel does.
        largest = self._add(self.column, aten.amax.default, scores, [-1], True)
        largest = self._same(aten.clamp_min.default, largest, torch.finfo(torch.float32).min)
        weights = self._same(aten.exp.default, self._same(aten.sub.Tensor, scores, largest))
        total = self._same(aten.clamp_min.default, self._add(self.column, aten.sum.dim_IntList, weights, [-1], True), 1)
        probabilities = self._to(self._same(aten.div.Tensor, weights, total), torch.bfloat16)
        statistics = self._same(aten.add.Tensor, self._same(aten.log.default, total), largest)
        rows = _dimensions(torch.float32, *((self.column, i) for i in range(3)))
        statistics = self._add(rows, aten.squeeze.dim, statistics, -1)
        return [self._matmul(probabilities, value), statistics]

    def backward(self) -> list[Node]:
        key, value = self._for_each_head(self.key), self._for_each_head(self.value)
        matmul = self._matmul(self.query, self._transposed(key))
        incoming = self._matmul(self.incoming, self._transposed(value))
        statistics = self._add(self.column, aten.unsqueeze.default, self.statistics, -1)
        probabilities = self._same(aten.exp.default, self._same(aten.sub.Tensor, self._scores(matmul), statistics))
        incoming = self._to(incoming, torch.float32)
        mean = self._add(
            self.column, aten.sum.dim_IntList, self._same(aten.mul.Tensor, probabilities, incoming), [-1], True
        )
        outgoing = self._same(aten.mul.Tensor, probabilities, self._same(aten.sub.Tensor, incoming, mean))
        outgoing = self._to(self._same(aten.mul.Tensor, outgoing, self._factor()), torch.bfloat16)
        probabilities = self._to(probabilities, torch.bfloat16)
        return [
            self._matmul(outgoing, key),
            self._summed_over_groups(self._matmul(self._transposed(outgoing), self.query), self.key),
            self._summed_over_groups(self._matmul(self._transposed(probabilities), self.incoming), self.value),
        ]
