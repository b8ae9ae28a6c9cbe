"""Prices many strategies for one trace quickly.

Where state lives changes neither compute nor activations. So the whole graph is simulated once for each share of
recomputation, and each placement only on an outline, in which one node stands for a whole run of compute.
"""

import functools
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import Cursor, copy_graph, find, info, operands, phase_of, value_of, with_sizes
from zfx.ir.setting import Pass, Setting
from zfx.ir.skeleton import empty_graph
from zfx.ir.values import Phase, Role, Tier, Value
from zfx.ir.verify import infer_types
from zfx.lowering.schedule import fused_pack, only_views
from zfx.passes.parallel.blocks import blocks, hold_blocks, whole_buffers
from zfx.pipeline import built_in_passes, passes_for
from zfx.planning.simulate import Kind, Simulation, simulate
from zfx.planning.simulate.work import seconds_of

FIRST_PLACING_PASS = "precision"
ON_ACTIVATIONS = ("fuse", "fuse_loops", "offload_activations", "in_place")
STRUCTURE = (ops.state, ops.allocate, ops.accumulate, ops.discard, ops.results)
NOTHING = Value((0,), torch.uint8)
NamedPasses = list[tuple[str, Pass]]


class Price(NamedTuple):
    """Device bytes and simulated seconds of a step that adds to earlier gradients."""

    peak: int
    seconds: float
    state: int
    update_seconds: float


class Outline:
    """Holds for all strategies that agree with `setting` in their thrift, and in being at stage 3 or not."""

    def __init__(self, trace: Graph, setting: Setting, sizes: dict[str, int]) -> None:
        self._setting, self._sizes = setting, sizes
        shared, self._later_passes = _split(passes_for(setting))
        self._whole = _apply(shared, copy_graph(trace), setting)
        self.graph, self.compute_seconds = _outline(_sized(self._whole, sizes), setting)

    @functools.cached_property
    def _rewritten(self) -> Graph:
        return _sized(_apply(self._later_passes, self._whole, self._setting), self._sizes)

    @functools.cached_property
    def _compared(self) -> tuple[int, float]:
        whole, outlined = simulate(self._rewritten, self._setting, accumulating=True), self._simulate(self._setting)
        waiting = max(whole.exposed_seconds - outlined.exposed_seconds, 0.0)
        offloads = self._setting.strategy.offloaded_activations
        return whole.peak_bytes - _besides_activations(outlined), waiting if offloads else 0.0

    @property
    def activations(self) -> int:
        """Their most at any time, after fusion, offload and the user's passes."""
        return self._compared[0]

    def price(self, setting: Setting) -> Price:
        simulation = self._simulate(setting)
        held = _besides_activations(simulation)
        start, stop = simulation.timeline.phases[Phase.UPDATE]
        state = held - simulation.memory.buffers[Tier.DEVICE]
        return Price(held + self.activations, simulation.seconds + self._compared[1], state, stop - start)

    def _simulate(self, setting: Setting) -> Simulation:
        passes = built_in_passes(setting)
        for name in ON_ACTIVATIONS:
            passes.pop(name, None)
        if blocks.__name__ in passes:
            passes[blocks.__name__] = self._hold_blocks
        return simulate(_apply(_split(passes)[1], copy_graph(self.graph), setting), setting, accumulating=True)

    def _hold_blocks(self, graph: Graph, setting: Setting) -> Graph:
        """The outline doesn't show which part of a weight compute reads, so it follows the whole graph."""
        in_blocks = {_purpose(node) for node in find(self._rewritten, ops.allocate) if value_of(node).is_block}
        for origin, buffers in whole_buffers(graph, setting).items():
            if _purpose(origin) in in_blocks:
                hold_blocks(buffers, setting.layout.buckets[operands(origin)[0]], setting)
        return graph


def _purpose(buffer: Node) -> tuple[Phase, Role, int | None]:
    return phase_of(buffer), value_of(buffer).role, value_of(buffer).bucket


def _sized(graph: Graph, sizes: dict[str, int]) -> Graph:
    return with_sizes(graph, sizes) if sizes else graph


def _split(passes: dict[str, Pass]) -> tuple[NamedPasses, NamedPasses]:
    rewrites, position = list(passes.items()), list(passes).index(FIRST_PLACING_PASS)
    return rewrites[:position], rewrites[position:]


def _apply(passes: NamedPasses, graph: Graph, setting: Setting) -> Graph:
    """Without the verifier, which sees the chosen plan later."""
    for name, rewrite in passes:
        graph = rewrite(graph, setting)
        if rewrite in setting.options.passes:
            if not isinstance(graph, Graph):
                raise OptionError(f"The pass {name} gave {type(graph).__name__}: it must return the torch.fx.Graph.")
            infer_types(graph, name)
    return graph


def _besides_activations(simulation: Simulation) -> int:
    return sum(series[0] for kind, series in simulation.memory.on_device.items() if kind is not Kind.ACTIVATIONS)


def _outline(graph: Graph, setting: Setting) -> tuple[Graph, float]:
    """Keeps what the placing passes and the streams see: where each buffer is first touched, and last read."""
    aliases, cost = Aliases(graph), setting.cost
    last_reader = {aliases.root(source): node for node in graph.nodes for source in node.all_input_nodes}
    outline, end = empty_graph()
    copies: dict[Node, Node] = {}
    views: dict[Node, Node] = {}
    packs: dict[Node, Node] = {}
    read: set[Node] = set()
    first_reads: list[Node] = []
    owed = total = 0.0

    def catch_up(cursor: Cursor, *reads: Node) -> None:
        # The simulator times an opaque node by the bytes that it gives.
        nonlocal owed
        reads = (*reads, *first_reads)
        first_reads.clear()
        if owed or reads:
            nbytes = round((owed - cost.launch_seconds) * cost.memory_bandwidth)
            cursor.add(ops.opaque, "compute", *reads, result=NOTHING.but(shape=(nbytes,)))
        owed = 0.0

    previous = Phase.FORWARD
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        cursor = Cursor(end, phase_of(node), info(node).module)
        if node.target in STRUCTURE or cursor.phase is Phase.UPDATE:
            catch_up(Cursor(end, previous))
            is_end = node.target is ops.results
            copies[node] = cursor.add(ops.results, [], []) if is_end else cursor.copy(node, copies.__getitem__)
        elif node.target is ops.unpack:
            buffer, name = operands(node)
            if buffer not in views:
                views[buffer] = cursor.add(ops.unpack, copies[buffer], name, result=value_of(node).but(shape=(0,)))
        else:
            pack = node if node.target is ops.pack else fused_pack(node)
            if pack is not None and (buffer := operands(pack)[1]) not in packs:
                catch_up(cursor)
                packs[buffer] = cursor.add(ops.pack, None, copies[buffer], "")
                owed -= seconds_of(packs[buffer], setting)
            roots = dict.fromkeys(map(aliases.root, node.all_input_nodes))
            # Compute waits for a gather where it first reads the weights.
            if not only_views(node) and (unread := [root for root in roots if root in views and root not in read]):
                catch_up(cursor)
                read.update(unread)
                first_reads.extend(views[root] for root in unread)
            seconds = seconds_of(node, setting)
            owed, total = owed + seconds, total + seconds
            if finished := [views[root] for root in roots if root in views and last_reader[root] is node]:
                catch_up(cursor, *finished)
        previous = cursor.phase
    return outline, total
