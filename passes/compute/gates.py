"""Finds where a mask decides which elements of a tensor count."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from zfx.ir.graph import find, operands, value_of
from zfx.ir.sizes import sizes_of
from zfx.ir.tokens import is_tensor
from zfx.passes.memory.linearity import is_zero
from zfx.passes.memory.regions import Survey

aten = torch.ops.aten
NEGATIONS = (aten.bitwise_not.default, aten.logical_not.default)


class Mask(NamedTuple):
    flags: Node
    keeps_set: bool
    """Whether the elements that count are those whose flag is not zero, or the others."""


class Gate(NamedTuple):
    node: Node
    operand: Node
    """It is read only where the mask keeps it."""
    gives_zero: bool
    """Everywhere else."""


def gates_in(survey: Survey) -> dict[Mask, list[Gate]]:
    """Those whose mask has a flag for each element, and is never changed in place."""
    found = defaultdict(list)
    for node in find(survey.graph, aten.masked_fill.Scalar, aten.where.self, aten.mul.Tensor):
        for operand, flags, keeps_set, other in _readings(node):
            chain = _back_to_origin(flags) if is_tensor(flags) and is_tensor(operand) else []
            is_gate = chain and operand not in (flags, other) and _are_alike(node, operand, flags)
            if is_gate and all(map(survey.aliases.is_stable, (node, *chain))):
                is_negated = sum(step.target in NEGATIONS for step in chain[:-1]) % 2
                found[Mask(chain[-1], keeps_set != bool(is_negated))].append(Gate(node, operand, is_zero(other)))
    return found


def _readings(node: Node) -> Iterator[tuple[Any, Any, bool, Any]]:
    """Each operand that may be gated, with its flags, whether they keep it when set, and what takes its place."""
    first, second, *rest = operands(node)
    if node.target is aten.masked_fill.Scalar:
        yield first, second, False, rest[0]
    elif node.target is aten.where.self:
        yield from ((second, first, True, rest[0]), (rest[0], first, False, second))
    else:
        yield from ((first, second, True, 0), (second, first, True, 0))


def _back_to_origin(flags: Node) -> list[Node]:
    """Forward and backward each cast and negate a mask for themselves. Empty unless it is one of integers."""
    chain = [flags]
    while (last := chain[-1]).target in (*NEGATIONS, aten._to_copy.default) and last.kwargs.keys() <= {"dtype"}:
        source = operands(last)[0]
        is_widened = last.target is aten._to_copy.default and value_of(last).dtype.is_floating_point
        if value_of(source).dtype is not torch.bool and not (is_widened and _is_integral(source)):
            break
        chain.append(source)
    return chain if _is_integral(chain[-1]) else []


def _is_integral(node: Node) -> bool:
    return not (value_of(node).dtype.is_floating_point or value_of(node).dtype.is_complex)


def _are_alike(first: Node, *others: Node) -> bool:
    return all(sizes_of(value_of(other)) == sizes_of(value_of(first)) for other in others)
