"""Removes terms of backward that are zero: fresh accumulators, and the absent gradients of a custom backward."""

from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure, is_view, remove_dead_code
from zfx.ir.graph import find, operands, substitute, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.tokens import is_tensor, name_of
from zfx.ir.values import Phase
from zfx.passes.memory.regions import Survey

aten = torch.ops.aten
ZEROS = (ops.zeros, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
KEEP_ZERO = ("neg", "_to_copy", "clone", "index_select")


@declare(needs=Property.PRUNED, optional=True)
def fold_zeros(graph: Graph, setting: Setting) -> Graph:
    if not (pending := find(graph, *ZEROS, phase=Phase.BACKWARD)):
        return graph
    survey, aliases, zero = Survey(graph), Aliases(graph), set(pending)
    sums: set[Node] = set()
    while pending:
        source = pending.pop()
        for user in (user for user in source.users if is_pure(user) and aliases.is_stable(user)):
            keeps = user.args[0] is source and (is_view(user) or name_of(user) in KEEP_ZERO)
            if not (keeps or user.target is aten.mul.Tensor):
                sums.add(user)
            elif user not in zero and is_tensor(user):
                zero.add(user)
                pending.append(user)
    is_folded = [_fold(node, zero, survey) for node in sorted(sums) if not node.kwargs]
    return remove_dead_code(graph) if any(is_folded) else graph


def _fold(node: Node, zero: set[Node], survey: Survey) -> bool:
    args: Any = operands(node)
    if node.target is aten.addmm.default and args[0] in zero:
        node.target, node.args = aten.mm.default, args[1:]
        return True
    if node.target in (aten.add.Tensor, aten.sub.Tensor):
        for term, other in (args, args[::-1])[: 1 + (node.target is aten.add.Tensor)]:
            if other in zero and _can_stand_for(term, node) and survey.contiguous.issuperset((term, node)):
                substitute(node, term)
                return True
    return False


def _can_stand_for(term: Any, node: Node) -> bool:
    """Gradients may not share memory, so the term has to be a tensor of its own."""
    is_own = is_tensor(term) and len(term.users) == 1 and (is_pointwise(term) or term.target is aten.mm.default)
    return is_own and value_of(term) == value_of(node)
