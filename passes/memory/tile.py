"""Runs stretches of one phase tile by tile, where their temporaries take much more memory than their results.

Between two attentions all ops treat tokens independently, and attention treats its heads so. No projection is
repeated, so this gains only where forward saves little: under checkpointing, or after `recompute`.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import is_pure, is_view, remove_dead_code, written_by
from zfx.ir.graph import SIZE_NAMESPACE, erase, find, info, operands, phase_of, tensors_in, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.tokens import ATTENTIONS, Axis, follow, name_of
from zfx.passes.memory import head
from zfx.passes.memory.regions import MOVABLE, Region, Survey, Untileable, make_room, tile_rows, tolerate_strides
from zfx.passes.memory.shaping import Shaper
from zfx.quantized.linear import QUANTIZED_MATMULS

aten = torch.ops.aten
PROJECTIONS = (*head.PROJECTIONS, *QUANTIZED_MATMULS)
FEWEST_TILES = 4
FEWEST_ROWS = 256  # A block has many small ops, whose launches would outweigh a shorter tile.
SMALLEST_GAIN = 4 << 20  # bytes
MOST_MATMULS = 32  # A loop needs all of its weights at once.
MOST_REPEATED = 16  # nodes that a loop repeats to spare one input


@declare(needs=Property.PRUNED, optional=True)
def tile(graph: Graph, setting: Setting) -> Graph:
    strategy = setting.strategy
    is_asked = strategy.tiles_all or strategy.tile is not None
    rows = _rows(setting)
    fewest = 2 if is_asked else FEWEST_TILES * rows
    projections = [node for node in find(graph, *PROJECTIONS) if _projects(node) and value_of(node).shape[0] >= fewest]
    for item in find(graph, operator.getitem) if projections or is_asked else ():
        if phase_of(source := operands(item)[0]) is phase_of(item) and source.next is not item:
            source.append(item)  # so that no stretch ends between the two
    if is_asked:
        _tile_all(_by_heads(graph), 1, setting)
    if projections:
        tokens = Region(Survey(graph))
        for node in (node for node in projections if node not in tokens):
            tokens.flood(tokens.add(node, Axis((0,))))
        _tile_all(tokens, rows, setting)
    return graph


def _rows(setting: Setting) -> int:
    """Blocks are narrower than a head, so their tiles can be longer, which costs less time."""
    return setting.strategy.tile or max(tile_rows(setting), FEWEST_ROWS) * (1 if setting.strategy.tiles_all else 4)


def outgrows(trace: Graph, setting: Setting) -> Callable[[dict[str, int]], bool]:
    """Gives a test of whether a call is long enough for tiles where the traced one wasn't."""
    fewest, values = FEWEST_TILES * _rows(setting), map(value_of, filter(_projects, find(trace, *PROJECTIONS)))
    lengths = {value.symbolic_shape[0] for value in values if value.symbolic_shape and value.shape[0] < fewest}
    codes = [compile(length, "<length>", "eval") for length in lengths]
    return lambda sizes: any(eval(code, SIZE_NAMESPACE | sizes) >= fewest for code in codes)


def _projects(node: Node) -> bool:
    weight = operands(node)[1 if node.target in QUANTIZED_MATMULS else -1]
    return path_to_weight(weight)[-1].target is ops.parameter


def path_to_weight(node: Node) -> list[Node]:
    """Through views and casts."""
    path = [node]
    while is_view(path[-1]) or path[-1].target is aten._to_copy.default:
        path.append(operands(path[-1])[0])
    return path


def _by_heads(graph: Graph) -> Region:
    heads = Region(Survey(graph))
    for node in graph.nodes:
        name = name_of(node)
        if node not in heads and (name in ATTENTIONS or name in ("_softmax", "_safe_softmax")):
            key = operands(node)[0 if "softmax" in name else 2 if name.endswith("backward") else 1]
            if len(value_of(key).shape) == 4 and (axis := _shared_heads(key)).length(value_of(key)).example > 1:
                heads.flood(heads.add(node, axis, key), lambda other: other.target not in PROJECTIONS)
    return heads


def _shared_heads(key: Node) -> Axis:
    """Where a model repeats its keys for groups of queries, a group stays together."""
    repeated = follow(key, Axis((1,))) if name_of(key) in ("view", "reshape") else None
    for source, axis in repeated.inputs.items() if repeated else ():
        if len(axis.dims) == 2 and (groups := follow(key, Axis(axis.dims[:1]), source)):
            return groups.results[0]  # type: ignore[return-value]
    return Axis((1,))


def _tile_all(splittable: Region, rows: int, setting: Setting) -> None:
    survey = splittable.survey
    if not splittable.splits:
        return
    # From the last, so that each finds its inputs as they were.
    for members in reversed(list(_stretches(splittable))):
        try:
            _tile(splittable, members, rows, setting)
        except Untileable:
            continue
    remove_dead_code(survey.graph)


def _can_join(splittable: Region, node: Node) -> bool:
    return node in splittable and bool(is_pure(node) or written_by(node)) and splittable.survey.is_functional(node)


def _fits(splittable: Region, node: Node, members: Collection[Node]) -> bool:
    """Whether it reads each of these just as they are cut."""
    cut, axis = splittable.splits[node].inputs, splittable.axis
    sources = (source for source in node.all_input_nodes if source in members)
    return name_of(node) == "getitem" or all(axis(source) and axis(source) == cut.get(source) for source in sources)


def _stretches(splittable: Region) -> Iterator[list[Node]]:
    """Runs of nodes that need nothing of each other but their own tile."""
    for _, nodes in itertools.groupby(splittable.survey.nodes, phase_of):
        members: dict[Node, None] = {}
        waiting: set[Node] = set()
        matmuls, has_sums = 0, False
        for node in nodes:
            sources = node.all_input_nodes
            waits, follows = not waiting.isdisjoint(sources), any(source in members for source in sources)
            is_summed = any(source in members and _is_sum(splittable, source) for source in sources)
            joins = _can_join(splittable, node) and not is_summed and (follows or name_of(node) != "getitem")
            if joins:
                # After gradients, what reads nothing of them begins the recomputation of another block.
                is_new = has_sums and not follows and not is_view(node) and _begins_block(splittable, node)
                is_full = matmuls >= MOST_MATMULS and node.target in PROJECTIONS
                ends = waits or is_new or is_full or not _fits(splittable, node, members)
            else:
                ends = (waits or follows) and not (is_pure(node) or written_by(node) or node.target in MOVABLE)
            if ends and members:
                yield list(members)
                members, waiting, matmuls, has_sums = {}, set(), 0, False
            if joins:
                members[node] = None
                matmuls, has_sums = matmuls + (node.target in PROJECTIONS), has_sums or _is_sum(splittable, node)
            elif (waits or follows) and not ends:
                waiting.add(node)
        if members:
            yield list(members)


def _is_sum(splittable: Region, node: Node) -> bool:
    return splittable.axis(node) is None and not isinstance(info(node).result, tuple)


def _begins_block(splittable: Region, node: Node) -> bool:
    """Whether it reads a value of forward that backward hasn't read yet, and nothing of backward's."""
    position, root = splittable.survey.position, splittable.survey.aliases.root
    cut = [root(source) for source in splittable.splits[node].inputs]
    earlier = (user for source in cut for user in source.users if position.get(user, position[node]) < position[node])
    return all(phase_of(other) is not phase_of(node) for other in (*cut, *earlier)) and bool(cut)


def _nbytes(node: Node) -> int:
    return sum(value.nbytes for value in tensors_in(info(node).result))


def _tile(splittable: Region, members: list[Node], rows: int, setting: Setting) -> None:
    survey, inside = splittable.survey, set(members)
    # A view that is used outside is made outside, so that the loop gives nothing twice.
    views: dict[Node, None] = {}
    outputs: list[Node] = []
    for node in reversed(members):
        if any(user not in inside or user in views for user in node.users):
            views.setdefault(node) if is_view(node) else outputs.insert(0, node)
    if not outputs or any(isinstance(info(node).result, tuple) for node in outputs):
        raise Untileable
    if setting.strategy.tile is None and not _gains(splittable, members, outputs, rows):
        raise Untileable
    needed = _needed(outputs, inside.__contains__)
    needed |= _repeated(splittable, needed)
    region = Region(survey)
    region.splits = {node: splittable.splits[node] for node in needed}
    region.close(())
    region.check_strides(outputs)
    cut = [(s, axis) for split in region.splits.values() for s, axis in split.inputs.items() if s not in needed]
    if len({axis.length(value_of(source)) for source, axis in cut}) != 1:
        raise Untileable

    shaper = Shaper(make_room(members[-1], survey.overtaken(inside, members[-1])))
    made = region.add_loop(shaper, needed, outputs, rows)
    results = {node: region.restore(shaper, node, made[node]) for node in outputs}
    for view in reversed(views):
        tolerate_strides(view)
        results[view] = shaper.cursor.copy(view, lambda source: results.get(source, source))
    for node, result in results.items():
        node.replace_all_uses_with(result, lambda user: user not in inside)
    erase(members)  # An earlier stretch must not make what only they read.


def _needed(nodes: Collection[Node], may_take: Callable[[Node], bool]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        sources = [source for source in pending.pop().all_input_nodes if source not in found and may_take(source)]
        found.update(sources)
        pending += sources
    return found


def _repeated(splittable: Region, members: set[Node]) -> set[Node]:
    """Cheap nodes of an earlier stretch, where their inputs are smaller than what they would leave for this one."""
    phase, root = phase_of(next(iter(members))), splittable.survey.aliases.root

    def is_cheap(node: Node) -> bool:
        is_alike = _can_join(splittable, node) and phase_of(node) is phase and splittable.axis(node) is not None
        return is_alike and node.target not in PROJECTIONS and name_of(node) != "getitem"

    def held(nodes: set[Node]) -> int:
        sources = {source for node in nodes for source in splittable.splits[node].inputs if source not in nodes}
        return sum(map(_nbytes, set(map(root, sources))))

    taken = set(members)
    inputs = {source for node in members for source in splittable.splits[node].inputs if source not in members}
    for source in splittable.survey.ordered(filter(is_cheap, inputs)):
        more = _needed([source], lambda node: node not in members and is_cheap(node))
        both = taken | more
        if len(more) <= MOST_REPEATED and held(both) < held(taken) and all(_fits(splittable, n, both) for n in both):
            taken = both
    return taken - members


def _gains(splittable: Region, members: list[Node], outputs: list[Node], rows: int) -> bool:
    root = splittable.survey.aliases.root
    ends = {root(source): place for place, node in enumerate(members) for source in node.all_input_nodes}
    ends |= dict.fromkeys(outputs, len(members))
    change = [0] * (len(members) + 2)
    for place, node in enumerate(members):
        if root(node) is node and splittable.axis(node):
            change[place] += _nbytes(node)
            change[ends.get(node, place) + 1] -= _nbytes(node)
    whole = max(itertools.accumulate(change))
    first = next((node for node in members if splittable.axis(node)), None)
    if first is None:
        return False
    length = splittable.axis(first).length(value_of(first))  # type: ignore[union-attr]
    joined = sum(_nbytes(node) for node in outputs if splittable.axis(node))
    if not length.is_fixed and length.example < FEWEST_TILES * rows:  # It was asked for, so calls have grown since.
        return joined < 0.5 * whole
    totals = sum(4 * value_of(node).numel for node in outputs if not splittable.axis(node))
    return joined + totals + whole * rows / length.example < min(0.75 * whole, whole - SMALLEST_GAIN)
