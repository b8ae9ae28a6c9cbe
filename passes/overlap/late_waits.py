"""Lets reductions and transfers finish behind compute.

A wait whose value nobody reads moves down to where one of its buffers is next touched. Each kind of staging buffer
is discarded a few allocations later, so that the next piece doesn't have to wait for this one's memory.
"""

from collections import defaultdict, deque
from collections.abc import Hashable

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, buffer_accesses, buffer_users
from zfx.ir.graph import find, in_order, is_tensor_flight, nodes_in, operands, phase_of, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Phase, Role, Span


@declare(needs=Property.BUCKETED, optional=True)
def late_waits(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    held = _Held(aliases)
    phase = Phase.FORWARD
    borders = (*find(graph, ops.results), *nodes_in(graph, Phase.BACKWARD)[:1], *nodes_in(graph, Phase.UPDATE))
    for node in in_order({*buffer_users(graph), *find(graph, ops.allocate), *borders}):
        if phase_of(node) is not phase or node.target is ops.results or node.op == "output":
            held.release_all(node)
            phase = phase_of(node)
        if node.target is ops.wait and not node.users and _joins_buffers(operands(node)[0]):
            held.hold_wait(node)
        elif node.target is ops.discard and _is_staging(node.all_input_nodes[0]):
            held.discards[_kind(node.all_input_nodes[0])].append(node)
        elif node.target is ops.discard:
            held.release_waits(aliases.root(operands(node)[0]), None, node)
        elif node.target is ops.allocate:
            held.release_discards(_kind(node), node, keep=setting.strategy.prefetch_depth)
        elif held.waits:
            for access in buffer_accesses(node, aliases):
                held.release_waits(access.root, access.span, node)
    return graph


def _joins_buffers(flight: Node) -> bool:
    return flight.target in ops.ASYNCHRONOUS and not is_tensor_flight(flight)


def _is_staging(buffer: Node) -> bool:
    return (value_of(buffer).role, value_of(buffer).form) != (Role.WEIGHT, Form.WHOLE)


def _kind(buffer: Node) -> Hashable:
    value = value_of(buffer)
    return value.role, value.form, value.tier


class _Held:
    """Nodes that are on their way down."""

    def __init__(self, aliases: Aliases) -> None:
        self.aliases = aliases
        self.waits: dict[Node, list[tuple[Hashable, Span | None]]] = {}
        self.discards: dict[Hashable, deque[Node]] = defaultdict(deque)

    def hold_wait(self, wait: Node) -> None:
        accesses = buffer_accesses(operands(wait)[0], self.aliases)
        self.waits[wait] = [(access.root, access.span) for access in accesses]

    def release_waits(self, root: Node, span: Span | None, successor: Node) -> None:
        for wait, touched in list(self.waits.items()):
            if any(other is root and _overlap(span, other_span) for other, other_span in touched):
                successor.prepend(wait)
                del self.waits[wait]

    def release_discards(self, kind: Hashable, successor: Node, keep: int) -> None:
        while len(self.discards[kind]) > keep:
            discard = self.discards[kind].popleft()
            self.release_waits(self.aliases.root(operands(discard)[0]), None, successor)
            successor.prepend(discard)

    def release_all(self, successor: Node) -> None:
        for wait in self.waits:
            successor.prepend(wait)
        self.waits.clear()
        for kind in self.discards:
            self.release_discards(kind, successor, keep=0)


def _overlap(first: Span | None, second: Span | None) -> bool:
    return first is None or second is None or (first[0] < second[1] and second[0] < first[1])
