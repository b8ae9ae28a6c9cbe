"""Lets what forward saves wait on the host. Copies run behind compute, and few are under way at any time."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, find, info, operands, phase_of, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import compute_seconds
from zfx.ir.setting import Offloaded, Setting
from zfx.ir.values import Phase, Role, Tier, Value

SMALLEST = 1 << 16  # bytes
WINDOWS = 32  # One such share of all that is offloaded may be on its way, besides the newest tensor.


@declare(needs=Property.SAVES_LISTED, optional=True)
def offload_activations(graph: Graph, setting: Setting) -> Graph:
    (end,) = find(graph, ops.results)
    saved = _movable(graph, end, SMALLEST if setting.strategy.tile is None else 1)
    if not saved:
        return graph
    window = sum(value_of(node).nbytes for node in saved) / WINDOWS
    on_host = _send(_Clock(graph, Phase.FORWARD, setting), saved, window, setting)
    end.update_arg(1, [on_host.get(node, node) for node in operands(end)[1]])
    _fetch(_Clock(graph, Phase.BACKWARD, setting), on_host, window, setting)
    return graph


def _movable(graph: Graph, end: Node, smallest: int) -> list[Node]:
    """The saved tensors that nothing else keeps alive or changes."""
    aliases, (outputs, saved) = Aliases(graph), operands(end)
    shown = [output for output in outputs if isinstance(output, Node)]
    shown += [source for output in shown if output.target is ops.deferred for source in output.all_input_nodes]
    holders, listed = Counter(map(aliases.root, (*shown, *saved))), set(saved)

    def is_movable(node: Node) -> bool:
        root, value = aliases.root(node), info(node).result
        if not isinstance(value, Value) or holders[root] > 1 or root in aliases.changed or root.op == "placeholder":
            return False
        whole = info(root).result
        if value.tier is not Tier.DEVICE:
            return False
        return isinstance(whole, Value) and whole.role is not Role.WEIGHT and whole.nbytes == value.nbytes >= smallest

    return [node for node in graph.nodes if node in listed and is_movable(node)]


class _Clock:
    """When compute reaches each node of a phase."""

    def __init__(self, graph: Graph, phase: Phase, setting: Setting) -> None:
        self.nodes = [node for node in graph.nodes if phase_of(node) is phase and node.op == "call_function"]
        self.position = {node: place for place, node in enumerate(self.nodes)}
        seconds = (compute_seconds(node, setting.cost) for node in self.nodes)
        self.times = list(itertools.accumulate(seconds, initial=0.0))


def _ahead(places: Sequence[int], sizes: Sequence[int], window: float, last: int) -> list[int]:
    """For each tensor, the place of the one with which a window more has followed it."""
    totals = list(itertools.accumulate(sizes))
    return [[*places, last][min(bisect.bisect_left(totals, total + window), len(places))] for total in totals]


def _send(clock: _Clock, saved: list[Node], window: float, setting: Setting) -> dict[Node, Node]:
    """Depends on forward alone, since any backward may follow."""
    starts, sizes = [clock.position[node] + 1 for node in saved], [value_of(node).nbytes for node in saved]
    last = len(clock.nodes) - 1
    on_host, link_is_free = {}, 0.0
    for node, start, size, latest in zip(saved, starts, sizes, _ahead(starts, sizes, window, last), strict=True):
        seconds = size / setting.cost.host_link_bandwidth
        done = max(link_is_free, clock.times[start]) + seconds
        is_hidden = done <= clock.times[latest]
        if not is_hidden and (latest == last or setting.strategy.offloaded_activations == Offloaded.HIDDEN):
            continue
        link_is_free = min(done, clock.times[latest])
        # The clock is an estimate, so the wait leaves as much time again.
        arrival = max(min(bisect.bisect_left(clock.times, done + seconds), latest), start)
        flight = _start(Cursor.after(node), ops.offload, node, Tier.CPU)
        on_host[node] = Cursor.before(clock.nodes[arrival], info(node).module).wait(flight)
    return on_host


def _fetch(clock: _Clock, on_host: dict[Node, Node], window: float, setting: Setting) -> None:
    uses = {node: [clock.position[user] for user in node.users if user in clock.position] for node in on_host}
    needed = sorted((node for node in on_host if uses[node]), key=lambda node: -min(uses[node]))
    firsts, sizes = [min(uses[node]) for node in needed], [value_of(node).nbytes for node in needed]
    link_is_taken, starts = clock.times[-1], []
    for first, size, earliest in zip(firsts, sizes, _ahead(firsts, sizes, window, 0), strict=True):
        begin = min(link_is_taken, clock.times[first]) - 2 * size / setting.cost.host_link_bandwidth
        starts.append(min(max(bisect.bisect_right(clock.times, begin) - 1, earliest), first))
        link_is_taken = clock.times[starts[-1]]
    for node, first, start in reversed(list(zip(needed, firsts, starts, strict=True))):
        module = info(node).module
        flight = _start(Cursor.before(clock.nodes[start], module), ops.prefetch, on_host[node], Tier.DEVICE)
        node.replace_all_uses_with(
            Cursor.before(clock.nodes[first], module).wait(flight), lambda user: user in clock.position
        )


def _start(cursor: Cursor, op: object, source: Node, tier: Tier) -> Node:
    return cursor.add(op, source, None, result=value_of(source).but(tier=tier, in_flight=True))  # type: ignore[arg-type]
