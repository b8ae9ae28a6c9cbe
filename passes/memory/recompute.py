"""Trades compute for memory: backward makes some activations again instead of forward saving them.

Stretches of forward are repeated whole, as checkpointing would, between the places where the least is alive.
"""

import bisect
import itertools
import math

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pure
from zfx.ir.graph import find, info, operands, phase_of, tensors_in
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.passes.memory.rematerialize import is_free, repeat_in_backward, weight_derived


@declare(needs=Property.SAVES_LISTED, optional=True)
def recompute(graph: Graph, setting: Setting) -> Graph:
    if not setting.strategy.recompute:
        return graph
    forward = Forward(graph, setting)
    return repeat_in_backward(graph, (_stretches(forward, setting) | forward.free).__contains__)


class Forward:
    """What forward saves, and which of its nodes backward may repeat."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.aliases = aliases = Aliases(graph)
        (end,) = find(graph, ops.results)
        self.nodes = [node for node in graph.nodes if phase_of(node) is Phase.FORWARD and node is not end]
        self.saved: set[Node] = set(operands(end)[1])
        derived = weight_derived(graph, aliases) if setting.strategy.stage == 3 else set()
        self.free = {node for node in self.nodes if is_free(node, aliases) or node in derived}
        # Callers may change inputs and outputs in place, as long as autograd wouldn't have saved them.
        outputs = {aliases.root(output) for output in operands(end)[0] if isinstance(output, Node)}
        inputs = {node for node in self.nodes if node.op == "placeholder" and info(node).result is not None}
        self.not_ours = (outputs | inputs) - self.saved

    def can_repeat(self, node: Node) -> bool:
        needs_input = any(self.aliases.root(source) in self.not_ours for source in node.all_input_nodes)
        return node.op == "call_function" and is_pure(node) and self.aliases.is_stable(node) and not needs_input


def _nbytes(node: Node) -> int:
    return sum(value.nbytes for value in tensors_in(info(node).result))


def _stretches(forward: Forward, setting: Setting) -> set[Node]:
    nodes, root = forward.nodes, forward.aliases.root
    last_use = {root(source): position for position, node in enumerate(nodes) for source in node.all_input_nodes}
    change = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        if node in last_use and node not in forward.free:
            change[position] += _nbytes(node)
            change[last_use[node]] -= _nbytes(node)
    alive_after = list(itertools.accumulate(change))
    saved_up_to = list(itertools.accumulate(_nbytes(node) if node in forward.saved else 0 for node in nodes))
    if not nodes or not saved_up_to[-1]:
        return set()

    # Stretches of this size balance what the cuts keep against what one stretch needs in backward.
    typical_cut = sorted(alive_after)[len(nodes) // 10]
    stretch = max(math.sqrt(saved_up_to[-1] * typical_cut), saved_up_to[-1] / 256)
    chosen: set[Node] = set()
    start, done = 0, 0
    while done < saved_up_to[-1] * setting.strategy.recompute and saved_up_to[-1] - done > 1.25 * stretch:
        first = bisect.bisect_left(saved_up_to, done + 0.5 * stretch)
        window = range(first, bisect.bisect_right(saved_up_to, done + 1.25 * stretch))
        cut = min(window, key=lambda position: (alive_after[position], -position), default=first)
        chosen.update(n for n in nodes[start : cut + 1] if last_use.get(root(n), 0) <= cut and forward.can_repeat(n))
        start, done = cut + 1, saved_up_to[cut]
    return chosen
