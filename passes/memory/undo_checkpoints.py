"""Makes backward read what forward computed, where the model's own checkpointing would compute it again."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import draws_random_numbers, is_pure, is_view, remove_dead_code, written_by
from zfx.ir.graph import Cursor, add_item, find, operands, phase_of, substitute
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.passes.memory.regions import Survey

REPEATABLE = (ops.size, ops.replay)


@declare(optional=True)
def undo_checkpoints(graph: Graph, setting: Setting) -> Graph:
    for repetition, original in repetitions(graph).items():
        substitute(repetition, original)
    # Forward had no use for some results of an op, and only tensors are saved.
    for item in find(graph, operator.getitem, phase=Phase.BACKWARD):
        source, index = operands(item)
        if phase_of(source) is Phase.FORWARD:
            substitute(item, add_item(Cursor.after(source), source, index))
    return remove_dead_code(graph)


def repetitions(graph: Graph) -> dict[Node, Node]:
    """The backward nodes that compute what a forward node did, with that node."""
    survey = Survey(graph)
    aliases = survey.aliases
    # Callers may change outputs in place.
    outputs = {aliases.root(output) for end in find(graph, ops.results) for output in end.all_input_nodes}
    first: dict[str, Node] = {}
    twins: dict[Node, Node] = {}
    for node in (node for node in graph.nodes if node.op == "call_function" and survey.is_functional(node)):
        call: Any = (node.target, node.args, node.kwargs)
        if node.prev.target is ops.random_state and phase_of(node) is Phase.FORWARD:
            call = (ops.replay, (node.prev, node.target, *node.args), node.kwargs)
        elif draws_random_numbers(*call) or not (is_pure(node) or written_by(node) or node.target in REPEATABLE):
            continue
        key = repr(torch.fx.map_arg(call, lambda source: twins.get(source, source)))
        if phase_of(node) is Phase.FORWARD:
            twins[node] = first.setdefault(key, node)
        elif key in first:
            twins[node] = first[key]
    found = {
        node: twin
        for node, twin in twins.items()
        if phase_of(node) is Phase.BACKWARD and aliases.root(twin) not in outputs and survey.is_final(twin, twin.next)
    }
    # What backward goes on to change in place has to be its own.
    writers = (node for node in graph.nodes if node not in found)
    changed = {aliases.root(target) for writer in writers for target in written_by(writer)}
    found = {node: twin for node, twin in found.items() if aliases.root(node) not in changed}
    return found if any(not is_view(node) and operands(node) and node.target is not ops.size for node in found) else {}
