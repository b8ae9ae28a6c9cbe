"""Trades compute for memory: backward makes some activations again instead of forward saving them.

Forward is cut into stretches where the least is alive, as checkpointing would. Within each, a price for memory decides
tensor by tensor: a minimum cut balances the bytes that are saved against the seconds that are repeated. The price rises
until enough is freed, so elementwise ops go first, then matmuls, and attention over long sequences last.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Iterator

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.cost import CostModel
from zfx.ir.effects import Aliases, is_pure
from zfx.ir.graph import find, info, operands, phase_of, tensors_in
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import compute_seconds
from zfx.ir.setting import Setting
from zfx.ir.values import Phase
from zfx.passes.memory.min_cut import repeated_at_least_cost
from zfx.passes.memory.rematerialize import is_free, repeat_in_backward, weight_derived

PRICES = (4, 16, 64, 256, 1024)


@declare(needs=Property.SAVES_LISTED, optional=True)
def recompute(graph: Graph, setting: Setting) -> Graph:
    if not setting.strategy.recompute:
        return graph
    forward = Forward(graph, setting)
    stretches = [_Stretch(forward, nodes, setting.cost) for nodes in _stretches(forward)]
    choices: list[set[Node]] = [set() for _ in stretches]
    missing = setting.strategy.recompute * sum(stretch.freed_by(stretch.repeatable) for stretch in stretches)
    for price, (place, stretch) in itertools.product((*PRICES, None), enumerate(stretches)):
        if missing > 0 and (price is None or setting.strategy.recompute < 1):
            repeated = stretch.repeatable if price is None else stretch.cheaper_than(price)
            if (freed := stretch.freed_by(repeated) - stretch.freed_by(choices[place])) > 0:
                choices[place], missing = repeated, missing - freed
    return repeat_in_backward(graph, forward.free.union(*choices).__contains__)


class Forward:
    """What forward saves, and which of its nodes backward may repeat."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.aliases = aliases = Aliases(graph)
        (end,) = find(graph, ops.results)
        self.nodes = [node for node in graph.nodes if phase_of(node) is Phase.FORWARD and node is not end]
        self.saved: set[Node] = set(operands(end)[1])
        derived = weight_derived(graph, aliases) if setting.gathers_weights else set()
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


class _Stretch:
    def __init__(self, forward: Forward, repeatable: list[Node], cost: CostModel) -> None:
        """What `repeatable` reads of other nodes is saved, and counts as free: most of it lies at a cut."""
        self.nodes, self.repeatable, self.free = repeatable, set(repeatable), forward.free
        self.saved, self.cost = forward.saved & self.repeatable, cost

    def _bytes(self, node: Node) -> int:
        return 0 if isinstance(info(node).result, tuple) else _nbytes(node)

    def freed_by(self, repeated: set[Node]) -> int:
        needed = set(self.saved)
        for node in reversed(self.nodes):
            if node in needed and (node in repeated or node in self.free):
                needed.update(self.repeatable.intersection(node.all_input_nodes))
        return sum(map(self._bytes, self.saved)) - sum(map(self._bytes, needed - repeated - self.free))

    def cheaper_than(self, price: int) -> set[Node]:
        """`price` is in the time that it takes to read a byte."""
        place = {node: index for index, node in enumerate(self.nodes)}
        facts = tuple(
            (
                None if node in self.free or isinstance(info(node).result, tuple) else price * _nbytes(node),
                round(compute_seconds(node, self.cost) * self.cost.memory_bandwidth),
                node in self.saved,
                tuple(place[source] for source in node.all_input_nodes if source in place),
            )
            for node in self.nodes
        )
        repeated = {self.nodes[index] for index in repeated_at_least_cost(facts)}
        return {n for n in self.nodes if (operands(n)[0] if n.target is operator.getitem else n) in repeated}


def _stretches(forward: Forward) -> Iterator[list[Node]]:
    """Of each, the nodes that backward may repeat."""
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
        return

    # Stretches of this size balance what the cuts keep against what one stretch needs in backward.
    typical_cut = sorted(alive_after)[len(nodes) // 10]
    stretch = max(math.sqrt(saved_up_to[-1] * typical_cut), saved_up_to[-1] / 256)
    start, done = 0, 0
    while saved_up_to[-1] - done > 1.25 * stretch:
        first = bisect.bisect_left(saved_up_to, done + 0.5 * stretch)
        window = range(first, bisect.bisect_right(saved_up_to, done + 1.25 * stretch))
        cut = min(window, key=lambda position: (alive_after[position], -position), default=first)
        yield [n for n in nodes[start : cut + 1] if last_use.get(root(n), 0) <= cut and forward.can_repeat(n)]
        start, done = cut + 1, saved_up_to[cut]
