"""Which backward nodes are linear in the gradients that they are given. A custom backward or a hook need not be."""

import operator
from collections.abc import Container
from typing import Any

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import is_view
from zfx.ir.graph import operands, value_of
from zfx.ir.tokens import name_of

TERMS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "masked_fill": (0, 2), "scatter": (0, 3), "scatter_add": (0, 3)}
"""They give a sum or a choice of these operands."""
IN_FIRST = {"_to_copy", "clone", "neg", "sum", "mean", "div", "gather", "constant_pad_nd"}
ZEROS = {"zeros", "new_zeros", "zeros_like"}


def is_linear(node: Node, gradients: Container[Node]) -> bool:
    """`gradients` are the nodes that depend on a tangent."""
    name, args = name_of(node), operands(node)
    if name in ZEROS or node.target is operator.getitem or node.target is ops.reached:
        return True
    places = [place for place, argument in enumerate(args) if isinstance(argument, Node) and argument in gradients]
    if len({args[place] for place in places}) < sum(source in gradients for source in node.all_input_nodes):
        return False
    if name in TERMS:
        others = [args[place] for place in TERMS[name] if place not in places]
        return set(places) <= set(TERMS[name]) and all(map(is_zero, others)) and "reduce" not in node.kwargs
    if name in ("mul", "mm", "bmm"):
        return len(places) == 1
    if name == "addmm":
        return (0 in places or is_zero(args[0])) and (1 in places) != (2 in places)
    if name in IN_FIRST:
        pads = name == "constant_pad_nd" and any(args[2:])
        return (
            places == [0] and value_of(node).dtype.is_floating_point and not (pads or node.kwargs.get("rounding_mode"))
        )
    return places == [0] and (is_view(node) or name.endswith(("_backward", "_backward_data")))


def is_zero(argument: Any) -> bool:
    if not isinstance(argument, Node):
        return argument == 0
    name = name_of(argument)
    return name in ZEROS or (name == "scalar_tensor" and is_zero(argument.args[0]))
