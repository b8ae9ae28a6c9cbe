"""Makes a low-rank matmul, as in LoRA, cost what its arithmetic does.

`y + (a @ b) * scale` goes over memory as wide as `y` six times, and its backward scales a gradient of that width. Here
the matmul is added where `y` lies, and backward scales what is narrow.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir.effects import Aliases, remove_dead_code
from zfx.ir.graph import Cursor, find, info, operands, phase_of, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Value

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default)
NARROWER = 4  # times, at least


@declare(needs=Property.PRUNED, optional=True)
def low_rank(graph: Graph, setting: Setting) -> Graph:
    if not any(map(_is_thin, find(graph, aten.mm.default))):
        return graph
    aliases = Aliases(graph)
    for node in find(graph, aten.mul.Tensor):
        if _is_scaling(node) and aliases.is_stable(node):
            _scale_matmuls_instead(node, aliases)
    for node in find(graph, aten.add.Tensor):
        is_plain = not node.kwargs and all(isinstance(x, Node) and info(x).result == value_of(node) for x in node.args)
        if is_plain and aliases.is_stable(node):
            left, right = operands(node)
            if not _add_in_matmul(node, left, right, aliases):
                _add_in_matmul(node, right, left, aliases)
    return remove_dead_code(graph)


def _is_thin(node: Node) -> bool:
    if node.target is not aten.mm.default:
        return False
    right: Value = value_of(node.args[1])
    return right.symbolic_shape is None and 0 < NARROWER * right.shape[0] <= right.shape[1]


def _is_scaling(node: Node) -> bool:
    """Not in fp16, where a scale may be what keeps a matmul in range."""
    if node.target is not aten.mul.Tensor or type(node.args[1]) not in (int, float):
        return False
    dtype = value_of(node).dtype
    return dtype is value_of(node.args[0]).dtype and dtype.is_floating_point and dtype is not torch.float16


def _scale_matmuls_instead(scaled: Node, aliases: Aliases) -> None:
    matmuls, pending = [], [scaled]
    while pending:
        for user in (node := pending.pop()).users:
            if user.target in (*RESHAPES, aten.t.default):
                pending.append(user)
            elif user.target is aten.mm.default and user.args.count(node) == 1 and user not in matmuls:
                matmuls.append(user)
            else:
                return
    is_narrow = NARROWER * sum(value_of(matmul).numel for matmul in matmuls) <= value_of(scaled).numel
    if is_narrow and all(map(aliases.is_stable, matmuls)):
        for matmul in matmuls:
            users = list(matmul.users)
            result = Cursor.after(matmul).add(aten.mul.Tensor, matmul, scaled.args[1], result=value_of(matmul))
            for user in users:
                user.replace_input_with(matmul, result)
        substitute(scaled, operands(scaled)[0])


def _behind(node: Node, user: Node) -> Node | None:
    """What it is a reshape of, if nothing but `user` reads either."""
    source: Any = node.args[0] if node.target in RESHAPES else node
    is_private = len(node.users) == len(source.users) == 1 and phase_of(source) is phase_of(user)
    return source if is_private else None


def _add_in_matmul(total: Node, first: Node, second: Node, aliases: Aliases) -> bool:
    """`in_place` later writes the `addmm` over a matmul's result that nothing else reads."""
    term, scale = second.args if _is_scaling(second) and len(second.users) == 1 else (second, 1)
    assert isinstance(term, Node)
    base, matmul = _behind(first, total), _behind(term, total)
    if base is None or matmul is None or base is matmul or base.target not in (aten.mm.default, aten.addmm.default):
        return False
    if not _is_thin(matmul) or value_of(base) != value_of(matmul) or not aliases.is_stable(matmul):
        return False
    cursor = Cursor.before(total)
    factors: dict[str, Any] = {} if scale == 1 else {"alpha": scale}
    result = cursor.add(aten.addmm.default, base, *matmul.args, **factors, result=value_of(base))
    if first is not base:
        result = cursor.copy(first, lambda source: result if source is base else source)
    substitute(total, result)
    for node in dict.fromkeys((first, second, term, matmul)):
        if not node.users:
            node.graph.erase_node(node)
    return True
