"""Expert parallelism: rows travel to the rank that has their expert, and the grouped matmuls run there.

What lies between two grouped matmuls and treats each row alone stays there too, in backward as in forward. The router
and its losses stay at home, and see just their own rank's batch.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, is_pure, remove_dead_code
from zfx.ir.graph import SURPLUS, Cursor, add_item, annotate, find, info, operands, phase_of, substitute, value_of
from zfx.ir.mesh import EXPERT
from zfx.ir.parts import ROUTE, SPREAD
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.sizes import ONE, Size, sizes_of, with_shape
from zfx.ir.tokens import RESHAPES, SHAPES, Axis, follow, name_of, values_of
from zfx.ir.values import Form, Phase, Tier, Value
from zfx.passes.parallel.placement import GROUPED, groups_rows
from zfx.passes.parallel.resharding import Resharder, add_coordinate, resized

aten = torch.ops.aten


class Route(NamedTuple):
    """The results of `zfx.ir.parts.route`."""

    sent: Node
    received: Node
    order: Node
    inverse: Node
    ends: Node


class Away(NamedTuple):
    """A tensor whose rows, along `dim`, are with their experts."""

    node: Node
    dim: int
    route: Route


@declare(needs=Property.PRUNED, gives=Property.SPLIT)
def experts(graph: Graph, setting: Setting) -> Graph:
    add_coordinate(graph, EXPERT)
    dispatcher = _Dispatcher(graph, setting)
    for node in find(graph, GROUPED, ops.results):
        dispatcher.shaper.cursor = Cursor.before(node)
        dispatcher.end_forward(node) if node.target is ops.results else dispatcher.rewrite(node)
    return remove_dead_code(graph)


def _keeps_experts(node: Node) -> bool:
    """Whether it is a cast, a scale or a transpose that leaves the first dimension alone."""
    split = follow(node, Axis((0,))) if name_of(node) in ("_to_copy", "transpose", "permute", "clone", "mul") else None
    return split is not None and len(node.all_input_nodes) == 1 and list(split.inputs.values()) == [Axis((0,))]


class _Dispatcher:
    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.setting, self.aliases = setting, Aliases(graph)
        self.shaper = Resharder(Cursor.before(find(graph, ops.results)[0]), EXPERT, setting.layout.mesh.size(EXPERT))
        self.routes: dict[Node, Route] = {}
        """By the ends of the groups."""
        self.away: dict[Node, Away] = {}

    def rewrite(self, node: Node) -> None:
        if not groups_rows(node):
            return
        left, right, ends = operands(node)[:3]
        shaper, value = self.shaper, value_of(node)
        if len(value.shape) == 2 and (weight := self._block(right)) is not None:
            route = self._route(ends, sizes_of(value)[0])
            rows = self._send(left, 0, route)
            made = Away(shaper.add(GROUPED, rows, weight, route.ends, result=self._away_type(value, 0)), 0, route)
            substitute(node, home := self._bring_home(made, value))
            if node not in self.aliases.changed:
                self.away[home] = made
            else:
                self.aliases.changed.add(self.aliases.root(home))
        elif len(value.shape) == 3 and (path := self._path_to_gradient(node)):
            route = self._route(ends, sizes_of(value_of(right))[0])
            factors = self._send(left, 1, route), self._send(right, 0, route)
            block = shaper.add(GROUPED, *factors, route.ends, result=self._block_type(value))
            for step in path[:-1]:
                block = shaper.cursor.copy(step, lambda _: block)  # noqa: B023
                annotate(block, result=self._block_type(value_of(step)))
            whole = value_of(path[-1].args[0])
            path[-1].update_arg(0, shaper.add(SPREAD, block, 0, shaper.ranks, shaper.rank, 1, result=whole))

    # Weights.

    def _is_split(self, name: str) -> bool:
        bucket = self.setting.layout.places[name][0]
        return bucket.axis == EXPERT and self.setting.owns(bucket)

    def _block_type(self, whole: Value) -> Value:
        return self.shaper.placed(resized(whole, 0, Size.of(whole.shape[0] // self.shaper.ranks)), Form.SHARD)

    def _block(self, weight: Node) -> Node | None:
        """This rank's experts. Each matmul makes its own view of them."""
        if weight.target is ops.parameter:
            return self.shaper.block(weight, 0) if self._is_split(operands(weight)[0]) else None
        is_derived = phase_of(weight) is self.shaper.cursor.phase and _keeps_experts(weight)
        if not is_derived or (source := self._block(operands(weight)[0])) is None:
            return None
        block = self.shaper.cursor.copy(weight, lambda _: source)
        annotate(block, result=self._block_type(value_of(weight)))
        return block

    def _path_to_gradient(self, node: Node) -> list[Node]:
        """Ends in the gradient of a split weight, if the node gives nothing else."""
        path: list[Node] = []
        while len(node.users) == 1:
            path.append(node := next(iter(node.users)))
            if node.target is ops.gradient:
                return path if self._is_split(operands(node)[1]) else []
            if not _keeps_experts(node):
                break
        return []

    # Rows.

    def _away_type(self, value: Value, dim: int) -> Value:
        rows = sizes_of(value)[dim]
        return self.shaper.placed(resized(value, dim, Size.of(rows.example, f"{rows} + {SURPLUS}")), Form.SHARD)

    def _route(self, ends: Node, rows: Size) -> Route:
        if ends not in self.routes:
            shaper, (count,) = self.shaper, value_of(ends).shape
            own = shaper.reshape(ends, [ONE, Size.of(count)])
            table = shaper.add(ops.joined, own, 0, EXPERT, result=Value((shaper.ranks, count), torch.int32))
            counts = Value((shaper.ranks + 1,), torch.int64, tier=Tier.CPU)
            order = self._away_type(with_shape(Value((), torch.int64), [rows]), 0)
            types = counts, counts, order, order, Value((count // shaper.ranks,), torch.int32)
            node = shaper.add(ROUTE, table, shaper.rank, shaper.number(rows), result=types)
            self.routes[ends] = Route(*(add_item(shaper.cursor, node, item) for item in range(len(types))))
        return self.routes[ends]

    def _swap(self, node: Node, dim: int) -> Node:
        order = list(range(len(value_of(node).shape)))
        order[0], order[dim] = dim, 0
        return self.shaper.permute(node, order)

    def _bring_home(self, away: Away, value: Value) -> Node:
        shaper, route = self.shaper, away.route
        rows = shaper.like(aten.index_select.default, self._swap(away.node, away.dim), 0, route.inverse)
        result = shaper.placed(resized(value_of(rows), 0, sizes_of(value)[away.dim]), Form.WHOLE)
        return self._swap(shaper.add(ops.routed, rows, route.received, route.sent, result=result), away.dim)

    def _send(self, node: Node, dim: int, route: Route) -> Node:
        """As late as possible where its operands are away already, and otherwise just once for all of its views."""
        if (known := self.away.get(node)) and known[1:] == (dim, route):
            return known.node
        shaper, cut = self.shaper, self._cut_operands(node, dim)
        is_moved = cut and (name_of(node) in ("t", "transpose", "permute") or self._is_away(node, dim, route))
        if is_moved:
            result = self._copy_away(node, dim, {source: self._send(source, d, route) for source, d in cut.items()})
        else:
            rows = self._swap(node, dim)
            rows = shaper.add(ops.routed, rows, route.sent, route.received, result=self._away_type(value_of(rows), 0))
            result = self._swap(shaper.like(aten.index_select.default, rows, 0, route.order), dim)
        if self.aliases.root(node) not in self.aliases.changed:
            self.away[node] = Away(result, dim, route)
        return result

    def _is_away(self, node: Node, dim: int, route: Route) -> bool:
        if node in self.away:
            return self.away[node][1:] == (dim, route)
        cut = self._cut_operands(node, dim)
        return bool(cut) and all(self._is_away(source, each, route) for source, each in cut.items())

    def _cut_operands(self, node: Node, dim: int) -> dict[Node, int]:
        """None unless the node can run on another rank's rows: it reads nothing but rows, and is given no shape."""
        maker, item = operands(node) if node.target is operator.getitem else (node, 0)
        is_plain = is_pure(maker) and self.aliases.is_stable(node) and self.aliases.is_stable(maker)
        if not is_plain or phase_of(node) is not self.shaper.cursor.phase or name_of(maker) in (*RESHAPES, *SHAPES):
            return {}
        split = follow(maker, Axis((dim,)), item=item)
        is_by_row = split and len(split.inputs) == len(maker.all_input_nodes) and None not in split.results
        is_whole_slice = name_of(maker) == "slice" and value_of(maker).shape == value_of(maker.args[0]).shape
        return (
            {s: index.dims[0] for s, index in split.inputs.items()}
            if split and is_by_row and not is_whole_slice
            else {}
        )

    def _copy_away(self, node: Node, dim: int, sources: dict[Node, Node]) -> Node:
        maker = operands(node)[0] if node.target is operator.getitem else node
        copy = self.shaper.cursor.copy(maker, sources.__getitem__)
        types = tuple(self._away_type(value, dim) for value in values_of(maker))
        annotate(copy, result=types[0] if maker is node else types)
        return copy if maker is node else add_item(self.shaper.cursor, copy, operands(node)[1])

    def _is_only_away(self, node: Node) -> bool:
        """Rows that no expert takes don't come back, so what forward reads at home has to stay there."""
        readers = {user.target for user in node.users if phase_of(user) is Phase.FORWARD} - {ops.results}
        return ops.routed not in readers or len(readers) == 1

    def end_forward(self, end: Node) -> None:
        """What has been with the experts is saved there. Backward brings it home only if it reads it there."""
        saved = operands(end)[1]
        self.away = {node: self.away[node] for node in saved if node in self.away and self._is_only_away(node)}
        self.routes = {ends: route for ends, route in self.routes.items() if ends in saved}
        routes = dict.fromkeys([*self.routes.values(), *(away.route for away in self.away.values())])
        kept = [self.away[node].node if node in self.away else node for node in saved]
        end.update_arg(1, list(dict.fromkeys([*kept, *(node for route in routes for node in route)])))
        for node, away in list(self.away.items()):
            if readers := [user for user in node.users if phase_of(user) is Phase.BACKWARD]:
                self.shaper.cursor = Cursor.before(min(readers), info(node).module)
                home = self._bring_home(away, value_of(node))
                node.replace_all_uses_with(home, lambda user: phase_of(user) is Phase.BACKWARD)
                self.away[home] = away
