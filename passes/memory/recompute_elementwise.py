"""Once fused, elementwise ops cost next to nothing. So forward saves the fewest bytes from which backward can repeat
them, which is a minimum cut."""

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pointwise, is_pure
from zfx.ir.graph import find, info, operands, phase_of, tensors_in, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.passes.memory.min_cut import repeated_at_least_cost
from zfx.passes.memory.rematerialize import is_free, repeat_in_backward, weight_derived

aten = torch.ops.aten
ALSO_CHEAP = (aten._to_copy.default, aten.cat.default, aten.clone.default, aten._log_softmax.default)


@declare(needs=Property.SAVES_LISTED, optional=True)
def recompute_elementwise(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    (end,) = find(graph, ops.results)
    outputs, saved = [node for node in operands(end)[0] if info(node).result], set(operands(end)[1])
    forward = [node for node in graph.nodes if phase_of(node) is Phase.FORWARD]
    derived = weight_derived(graph, aliases) if setting.gathers_weights else set()
    free = {node for node in forward if is_free(node, aliases) or node in derived}
    # Callers may change in place what autograd wouldn't have saved. What stands beside a loss is seldom touched.
    not_ours = {node for node in forward if node.op == "placeholder" and info(node).result}
    if all(value_of(output).shape for output in outputs):
        not_ours.update(map(aliases.root, outputs))
    not_ours -= saved

    def is_cheap(node: Node) -> bool:
        if node.target not in ALSO_CHEAP and not is_pointwise(node):
            return node in free
        reads_ours = not_ours.isdisjoint(map(aliases.root, node.all_input_nodes))
        return node in free or (reads_ours and is_pure(node) and aliases.is_stable(node))

    place = {node: index for index, node in enumerate(forward)}
    facts = tuple(
        (
            None if node in free else sum(value.nbytes for value in tensors_in(info(node).result)),
            0 if is_cheap(node) else None,
            node in saved,
            tuple(map(place.__getitem__, node.all_input_nodes)),
        )
        for node in forward
    )
    repeated = repeated_at_least_cost(facts)
    return repeat_in_backward(graph, lambda node: node in free or place.get(node) in repeated)
