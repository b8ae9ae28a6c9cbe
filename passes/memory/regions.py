"""A region is a set of nodes that treat tokens independently. This module grows one, and makes a loop of it."""

import math
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, base_of, is_pure, is_view, written_by
from zfx.ir.graph import Cursor, annotate, info, operands, phase_of, symbols_of, value_of
from zfx.ir.loop import TILE, Combine, Loop
from zfx.ir.setting import Setting
from zfx.ir.sizes import ONE, Size, product, sizes_of, with_shape
from zfx.ir.tokens import CONSTANTS, RESHAPES, SHAPES, Axis, Partial, Split, arguments_of, follow, name_of, values_of
from zfx.ir.values import Phase, Role, Value
from zfx.passes.memory.shaping import Shaper, new_body
from zfx.passes.memory.strides import CONTIGUOUS_OPERANDS, known_contiguous, with_observed_strides

aten = torch.ops.aten
SLICES = {"slice": 2, "slice_backward": 3}
"""With the position of their start, which the end and the step follow."""


class Untileable(Exception):
    """Raised before the graph is changed."""


def tile_rows(setting: Setting) -> int:
    """Enough that a tile's matmuls take several times as long as reading the weights and adding to their gradients."""
    balance = setting.cost.flops_16bit / setting.cost.memory_bandwidth
    return setting.strategy.tile or min(max(2 ** round(math.log2(5 * balance)), 128), 4096)


class Survey:
    """The order of a graph's nodes, and which memory they share. It costs nothing until it is asked."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def aliases(self) -> Aliases:
        aliases = Aliases(self.graph)
        for node in self.graph.nodes:  # as they are before loops take their place
            aliases.root(node)
        return aliases

    @cached_property
    def nodes(self) -> list[Node]:
        return list(self.graph.nodes)

    @cached_property
    def position(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def _last_writes(self) -> dict[Node, Node]:
        return {self.aliases.root(target): node for node in self.nodes for target in written_by(node)}

    @cached_property
    def _shared_writes(self) -> set[Node]:
        targets = (target for node in self.nodes for target in written_by(node))
        return {self.aliases.root(t) for t in targets if len(t.users) > 1 or is_view(t) or t.op == "placeholder"}

    def is_functional(self, node: Node) -> bool:
        """Whether its edges tell all. They do of changes in place to a tensor that nothing else has read yet."""
        return self._shared_writes.isdisjoint(map(self.aliases.root, (node, *node.all_input_nodes)))

    def is_written_aside(self, node: Node) -> bool:
        """Whether its memory is changed in a way that the edges don't tell."""
        return self.aliases.root(node) in self._shared_writes

    @cached_property
    def contiguous(self) -> set[Node]:
        return known_contiguous(self.nodes)

    @cached_property
    def observed(self) -> set[Node]:
        return with_observed_strides(self.nodes, self.aliases)

    @cached_property
    def _symbols(self) -> set[str]:
        return set(symbols_of(self.graph))

    def can_pass(self, node: Node) -> bool:
        """A body takes tensors, and sizes that follow from the step's symbols."""
        value = info(node).result
        if not isinstance(value, Value):
            return node.target is ops.size and self._symbols.issuperset(node.kwargs)
        return not value.symbolic_shape or all(self._symbols.issuperset(size.symbols) for size in sizes_of(value))

    def is_final(self, node: Node, at: Node) -> bool:
        """Whether the node's memory is never changed from `at` on."""
        writer = self._last_writes.get(self.aliases.root(node))
        return writer is None or self.position[writer] < self.position[at]

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def span(self, nodes: Collection[Node]) -> list[Node]:
        places = [self.position[node] for node in nodes]
        return self.nodes[min(places) : max(places) + 1]

    def descendants(self, members: Collection[Node], within: Sequence[Node]) -> list[Node]:
        """Those in `within` that are made from members, and are none."""
        found: dict[Node, None] = {}
        for node in within:
            if node not in members and any(s in members or s in found for s in node.all_input_nodes):
                found[node] = None
        return list(found)

    def between(self, members: Collection[Node], but: Node | None = None) -> list[Node]:
        """The other nodes on the paths from one member to another that don't lead through `but`."""
        found: dict[Node, None] = {}
        for node in reversed(self.descendants(members, [node for node in self.span(members) if node is not but])):
            if any(user in members or user in found for user in node.users):
                found[node] = None
        return list(reversed(found))

    def overtaken(self, members: Collection[Node], last: Node) -> list[Node]:
        """What has to move behind `last` if all members are to run there."""
        span = self.span([*members, last])
        moved = dict.fromkeys(self.descendants(members, span))
        if last in moved or not all(is_pure(n) or written_by(n) or n.target in MOVABLE for n in moved):
            raise Untileable
        root = self.aliases.root
        late = [node for node in span if node in members or node in moved]
        for writer in (node for node in span if node not in members):
            for target in map(root, written_by(writer)):
                readers = [node for node in late if target in map(root, node.all_input_nodes)]
                before = [node for node in readers if self.position[node] < self.position[writer]]
                if writer in moved:
                    is_own = target in members or target in moved
                    keeps_order = is_own and _is_tame(writer) and all(n in before for n in readers if n in members)
                else:
                    keeps_order = not before
                if not keeps_order:
                    raise Untileable
        return list(moved)


MOVABLE = (ops.gradient, ops.input_gradient, ops.output_gradient, ops.reached, ops.loop)


def _is_tame(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def make_room(last: Node, overtaken: list[Node]) -> Cursor:
    """Gives the place after `last`, and ahead of the nodes that it overtakes."""
    for node in reversed(overtaken):
        last.append(node)
    return Cursor.after(last)


class Region:
    def __init__(self, survey: Survey, selects: bool = False) -> None:
        """With `selects`, one slice of the tokens may lie within it. The loop then runs on that slice alone."""
        self.survey, self.selects = survey, selects
        self.splits: dict[Node, Split] = {}
        self.same_as: dict[Node, Node] = {}
        """Members that only pass an operand on."""
        self.selections: list[Node] = []

    def __contains__(self, node: Node) -> bool:
        return node in self.splits

    def copy(self) -> "Region":
        region = Region(self.survey, self.selects)
        region.splits, region.same_as, region.selections = dict(self.splits), dict(self.same_as), list(self.selections)
        return region

    def axis(self, node: Node) -> Axis | None:
        """None unless the node is a member that gives one tensor, which is cut."""
        results = self.splits[node].results if node in self and isinstance(info(node).result, Value) else [None]
        return results[0] if isinstance(results[0], Axis) else None

    def width(self, node: Node) -> int:
        """A member's elements for each token."""
        axis = self.axis(node)
        return value_of(node).numel // axis.length(value_of(node)).example if axis else 0

    # Growing.

    def add(self, node: Node, axis: Axis, through: Node | None = None) -> list[Node]:
        """Gives the new members that are tensors, or none if the node mixes tokens. `axis` is as for `follow`."""
        item = 0
        if node.target is operator.getitem:
            node, item = operands(node)
        split = follow(node, axis, through, item) if node.op == "call_function" else None
        if split is None and self.selects and name_of(node) in SLICES and axis == Axis(axis.dims):
            self.selections.append(node)
            return self.pass_on(node, operands(node)[0], axis)
        if isinstance(info(node).result, tuple) and any(user.target is not operator.getitem for user in node.users):
            return []
        items = {user: operands(user)[1] for user in node.users} if isinstance(info(node).result, tuple) else {}
        if split is None or any(split.results[index] is None and user.users for user, index in items.items()):
            return []
        self.splits[node] = split
        self.splits.update({user: Split({}, (split.results[index],)) for user, index in items.items()})
        return list(items) or [node]

    def pass_on(self, node: Node, source: Node, axis: Axis) -> list[Node]:
        self.splits[node], self.same_as[node] = Split({source: axis}, (axis,)), source
        return [node]

    def add_user(self, user: Node) -> list[Node]:
        """Adds a node that reads a member."""
        through = next((source for source in user.all_input_nodes if self.axis(source)), None)
        axis = through and self.axis(through)
        return self.add(user, axis, through) if axis else []

    def flood(self, members: list[Node], may_enter: Callable[[Node], bool] = lambda node: True) -> None:
        """Follows the index from new members as far as it goes, both ways. Neighbours may end up cut differently."""
        pending = deque(members)
        while pending:
            node = pending.popleft()
            maker = operands(node)[0] if node.target is operator.getitem else node
            for source, own in self.splits[maker].inputs.items():
                pending += self.add(source, own) if source not in self and may_enter(source) else []
            if axis := self.axis(node):
                for user in node.users:
                    pending += self.add(user, axis, node) if user not in self and may_enter(user) else []

    def close(self, members: Collection[Node], but: Node | None = None) -> None:
        """Takes in what lies between these members, and checks that all fit together."""
        for node in self.survey.between(members, but) if members else ():
            if node not in self and not self.add_user(node):
                raise Untileable
        for node, split in self.splits.items():
            if node.target is not operator.getitem and name_of(node) not in CONSTANTS:
                sources = [self.same_as[node]] if node in self.same_as else node.all_input_nodes
                if any(s in self and (not self.axis(s) or self.axis(s) != split.inputs.get(s)) for s in sources):
                    raise Untileable
            if not all(self._is_its_own(node, target) for target in written_by(node)):
                raise Untileable
            if not all(source in self or self.survey.can_pass(source) for source in node.all_input_nodes):
                raise Untileable
        if len({self._selection(node) for node in self.selections}) > 1:
            raise Untileable

    def check_strides(self, outputs: Iterable[Node]) -> None:
        """Where a later op can tell the strides of these, `restore` has to know which they were."""
        if not all(node in self.survey.contiguous for node in self.survey.observed.intersection(outputs)):
            raise Untileable

    def _is_its_own(self, writer: Node, target: Node | None) -> bool:
        """Whether a change in place reaches later nodes through the writer's result alone."""
        position, reader = self.survey.position, writer
        while target is not None:
            others = [user for user in target.users if user is not reader]
            if target not in self or any(is_view(user) or position[user] > position[writer] for user in others):
                return False
            reader, target = target, base_of(target)
        return True

    # A slice of the tokens.

    def _selection(self, node: Node) -> tuple[Any, ...]:
        """The sizes of the token dimensions before and after, and which of them is sliced from where."""
        named, axis = arguments_of(node), self.splits[node].inputs[self.same_as[node]]
        sides = (named["self"], node) if name_of(node) == "slice" else (node, named["grad_output"])
        whole, part = (tuple(sizes_of(value_of(side))[dim] for dim in axis.dims) for side in sides)
        dim, start = named["dim"] % len(value_of(node).shape), named["start"] or 0
        if dim not in axis.dims or named["step"] != 1 or not isinstance(start, int) or start < 0:
            raise Untileable
        return whole, part, axis.dims.index(dim), start

    def unselected(self) -> set[Node]:
        """The members that hold all tokens, and not only the slice."""
        found = {node if name_of(node) == "slice_backward" else self.same_as[node] for node in self.selections}
        pending = list(found)
        while pending:
            node = pending.pop()
            users = [user for user in node.users if user not in self.selections]
            for other in (*users, *(() if node in self.selections else node.all_input_nodes)):
                if other in self and other not in found:
                    found.add(other)
                    pending.append(other)
        if any(node in found for node in self.selections if name_of(node) == "slice"):
            raise Untileable
        return found

    def _select(self, shaper: Shaper, rows: Node, inverse: bool = False) -> Node:
        whole, part, dim, start = self._selection(self.selections[0])
        before, after = (part, whole) if inverse else (whole, part)
        rest = sizes_of(value_of(rows))[1:]
        rows = shaper.reshape(rows, [*before, *rest])
        result = with_shape(value_of(rows), [*after, *rest])
        stop = shaper.number(Size(part[dim].expression + start, part[dim].example + start))
        shape = [shaper.numbers([*after, *rest])] if inverse else []
        op = aten.slice_backward.default if inverse else aten.slice.Tensor
        return shaper.reshape(shaper.add(op, rows, *shape, dim, start, stop, 1, result=result), [product(after), *rest])

    # The loop.

    def add_loop(
        self,
        shaper: Shaper,
        members: Collection[Node],
        outputs: Sequence[Node],
        tile: int,
        outside: Callable[[Node], Node] = lambda node: node,
        skipped: Callable[[Callable[[Node], Node]], Node | None] = lambda rows_of: None,
        shows: tuple[int, ...] = (),
    ) -> dict[Node, Node]:
        """Adds a loop that does the work of `members`. Gives `outputs` as it makes them, for `restore`.

        `outside` replaces what it reads. `skipped` gets a way to an input's rows, and flags those to leave out.
        """
        unselected = self.unselected()
        members = self.survey.ordered(members)
        length = Size.of(tile, TILE)
        body = new_body(shaper.cursor.module)
        cut: dict[tuple[Node, Axis], tuple[Node, Node]] = {}
        whole: dict[Node, Node] = {}
        copies: dict[Node, Node] = {}

        def read(source: Node, reader: Node) -> Node:
            axis = self.splits[reader].inputs.get(source)
            if source in copies:
                return copies[source]
            if axis is None:
                return body.take(outside(source), whole)
            if (source, axis) not in cut:
                rows = shaper.to_rows(outside(source), axis)
                is_whole = (reader in unselected) != (reader in self.selections)
                rows = self._select(shaper, rows) if is_whole else rows
                part = body.placeholder(with_shape(value_of(rows), [length, *sizes_of(value_of(rows))[1:]]))
                cut[source, axis] = rows, body.from_rows(part, axis, axis.part(value_of(source), length))
                taken[part] = rows
            return cut[source, axis][1]

        taken: dict[Node, Node] = {}
        products = [n for n in outputs if n.target is aten.mm.default and self.axis(n) is None]
        for node in (node for node in members if node not in products):
            copies[node] = self._copy(body, node, length, read)
        given: list[Node] = []
        combines, results = [], []
        count = sizes_of(value_of(next(iter(taken.values()))))[0]
        for node in outputs:
            value, axis = value_of(node).but(role=Role.ACTIVATION), self.axis(node)
            if axis is not None:
                given.append(body.to_rows(copies[node], axis))
                results.append(with_shape(value, [count, *sizes_of(value_of(given[-1]))[1:]]))
            else:
                given += [read(factor, node) for factor in operands(node)] if node in products else [copies[node]]
                results.append(value.but(dtype=_total_dtype(value)))
            combines.append(Combine.JOIN if axis else Combine.PRODUCT if node in products else Combine.SUM)

        graph, symbols = body.finish(given, [*taken, *whole.values()], last=TILE)
        loop = Loop(graph, len(taken), tuple(combines), tile, shows)
        flags = skipped(lambda source: next(rows for (node, _), (rows, _) in cut.items() if node is source))
        return dict(zip(outputs, shaper.loop(loop, flags, [*taken.values(), *whole], symbols, results), strict=True))

    def _copy(self, body: Shaper, node: Node, length: Size, read: Callable[[Node, Node], Node]) -> Node:
        if node in self.same_as:
            return read(self.same_as[node], node)
        return copy_on_part(body, node, self.splits[node], length, lambda source: read(source, node), self.splits)

    def restore(self, shaper: Shaper, output: Node, made: Node) -> Node:
        """Gives what a loop has made the shape and dtype of the member `output`."""
        value, axis = value_of(output), self.axis(output)
        if axis is None:
            return shaper.cast(made, value.dtype)
        made = self._select(shaper, made, inverse=True) if output in self.unselected() else made
        return restore_rows(shaper, self.survey, output, axis, made)


def restore_rows(shaper: Shaper, survey: Survey, node: Node, axis: Axis, rows: Node) -> Node:
    """Gives the rows of a node's result its shape, and strides that its readers can take."""
    restored = shaper.from_rows(rows, axis, sizes_of(value_of(node)))
    if not _leads(axis) and node in survey.observed:
        restored = shaper.contiguous(restored)
    annotate(restored, result=value_of(node))
    if not _leads(axis):
        tolerate_strides(node)
    return restored


def copy_on_part(
    shaper: Shaper, node: Node, split: Split, length: Size, read: Callable[[Node], Node], members: Container[Node] = ()
) -> Node:
    """Repeats a node on `length` values of its index. `read` gives each operand, and `members` were made on a part."""
    parts = [
        with_shape(value, axis.part(value, length)) if isinstance(axis, Axis) else value
        for value, axis in zip(values_of(node), split.results, strict=True)
    ]
    name, args, kwargs = name_of(node), list(node.args), dict(node.kwargs)
    if name in RESHAPES:
        return shaper.reshape(read(operands(node)[0]), sizes_of(parts[0]))
    if name in SHAPES:
        args[SHAPES[name]] = None
    if name in SLICES and sizes_of(value_of(node)) == sizes_of(value_of(args[0])):
        args[SLICES[name] :] = 0, sys.maxsize, 1  # Its bounds may be a sequence's, and a tile spans several.
    args, kwargs = torch.fx.map_arg((args, kwargs), read)
    args = list(args)
    for place in CONTIGUOUS_OPERANDS.get(name, ()):
        source = operands(node)[place]
        if source not in members and not _leads(split.inputs[source]):
            args[place] = shaper.contiguous(read(source))
    if name in SHAPES:
        args[SHAPES[name]] = shaper.numbers(sizes_of(parts[0]))
    if name == "sum" and split.results[0] is Partial.SUM:
        parts = [parts[0].but(dtype=_total_dtype(parts[0]))]
        kwargs = dict(kwargs) | {"dtype": parts[0].dtype}
    shaper.cursor.module = info(node).module
    result = tuple(parts) if isinstance(info(node).result, tuple) else parts[0]
    return shaper.add(node.target, *args, result=result, **kwargs)


def _leads(axis: Axis) -> bool:
    return axis.outer == ONE and axis.dims == tuple(range(len(axis.dims)))


def _total_dtype(value: Value) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32) if value.dtype.is_floating_point else value.dtype


def tolerate_strides(node: Node) -> None:
    """For a tensor that a loop may lay out otherwise than its op did."""
    if node.target is aten.view.default:
        node.target = aten.reshape.default
    for user in filter(is_view, node.users):
        tolerate_strides(user)


def is_forward(node: Node) -> bool:
    return phase_of(node) is Phase.FORWARD
