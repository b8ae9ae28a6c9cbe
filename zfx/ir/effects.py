"""Which values share memory, and which nodes read or change it. Traces keep in-place ops, so passes ask here."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.graph import find, operands, sources_of, value_of
from zfx.ir.op_table import SPECS, Kind, ops_where
from zfx.ir.values import Span

# Their schemas don't admit to sharing memory or to updating statistics.
UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
UNDECLARED_WRITES = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}
# Views of the op table, under their released names.
GIVE_THEIR_FIRST, GIVE_THEIR_TARGET = ops_where(lambda spec: spec.gives == 0), ops_where(lambda spec: spec.gives == 1)
REMOVABLE = (*ops_where(lambda spec: spec.removable), operator.getitem)


@dataclass(frozen=True)
class Schema:
    is_view: bool
    written: tuple[tuple[int, str], ...]
    aliased: tuple[tuple[int, str], ...]
    is_random: bool
    is_pure: bool
    is_foreign: bool


_SCHEMAS: dict[int, tuple[Any, Schema | None]] = {}


def schema_of(op: Any) -> Schema | None:
    """None for what isn't a dispatcher op."""
    if (known := _SCHEMAS.get(id(op))) is None:  # An op's own hash runs in Python.
        if type(op) is str:
            return None
        known = _SCHEMAS[id(op)] = op, _describe(op)
    return known[1]


def _describe(op: Any) -> Schema | None:
    schema = torch_private.op_schema(op)
    if schema is None:
        return None
    arguments = list(enumerate(schema.arguments))
    written = tuple((i, arg.name) for i, arg in arguments if arg.alias_info and arg.alias_info.is_write)
    gives_alias = any(result.alias_info for result in schema.returns)
    aliased = tuple((i, arg.name) for i, arg in arguments if arg.alias_info and gives_alias)
    if schema.name in UNDECLARED_VIEWS:
        aliased = ((0, "self"),)
    if schema.name in UNDECLARED_WRITES:
        written = tuple((i, arg.name) for i, arg in arguments if arg.name.startswith("running_"))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_pure = bool(schema.returns) and not written and schema.name.startswith(("aten::", "zfx::"))
    is_foreign = op.namespace not in ("aten", "prims", "zfx")
    return Schema(bool(aliased) and not written, written, aliased, is_random, is_pure, is_foreign)


def draws_random_numbers(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether an op may do so. Nothing obliges one from outside ATen to carry the tag."""
    schema = schema_of(op)
    if schema and schema.is_foreign:
        return True
    if not schema or not schema.is_random:
        return False
    # Attention and recurrent kernels are tagged as random even when their dropout is off.
    for position, argument in enumerate(torch_private.op_schema(op).arguments):
        if argument.name in ("dropout_p", "dropout"):
            return bool(args[position] if position < len(args) else kwargs.get(argument.name))
    return True


def is_random(graph: Graph) -> bool:
    """Whether one of its nodes may draw random numbers."""
    schemas = {op: schema_of(op) for op in torch_private.called_targets(graph)}
    suspects = find(
        graph, *(op for op, schema in schemas.items() if schema and (schema.is_random or schema.is_foreign))
    )
    return any(draws_random_numbers(node.target, node.args, node.kwargs) for node in suspects)


def _call(node: Node) -> tuple[Any, tuple]:
    return (node.args[1], node.args[2:]) if node.target is ops.replay else (node.target, node.args)


def _arguments(node: Node, places: tuple[tuple[int, str], ...]) -> list[Node]:
    args = operands(node)[2:] if node.target is ops.replay else operands(node)
    if len(places) == 1 and places[0][0] < len(args) and isinstance(only := args[places[0][0]], Node):
        return [only]
    found: list[Node] = []
    torch.fx.map_arg([args[i] if i < len(args) else node.kwargs.get(name) for i, name in places], found.append)
    return found


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(operands(node)[0])
    schema = schema_of(node.target)
    return bool(schema and schema.is_view)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Whether an ATen node's result follows from its inputs, and it does nothing else."""
    if node.target is operator.getitem:
        return True
    schema = schema_of(node.target)
    if schema is None or not schema.is_pure:
        return False
    return not (schema.is_random and draws_random_numbers(node.target, node.args, node.kwargs))


def written_by(node: Node) -> list[Node]:
    """The tensors that a compute node changes in place."""
    schema = schema_of(node.args[1] if node.target is ops.replay else node.target)
    return _arguments(node, schema.written) if schema and schema.written else []


def base_of(node: Node) -> Node | None:
    """The input whose memory the node's result shares."""
    source, index, schema = node, 0, schema_of(node.target)
    if schema is None:
        if (spec := SPECS.get(node.target)) and spec.gives is not None:
            return operands(node)[spec.gives]
        source, index = operands(node) if node.target is operator.getitem else (node, 0)
        schema = schema_of(_call(source)[0])
    bases = _arguments(source, schema.aliased) if schema and schema.aliased else None
    return bases[min(index, len(bases) - 1)] if bases else None


def writers(graph: Graph) -> list[Node]:
    """The compute nodes that may change a tensor in place, in the graph's order."""
    in_place = (op for op in torch_private.called_targets(graph) if (schema := schema_of(op)) and schema.written)
    return find(graph, ops.replay, *in_place)


class _Roots(dict[Node, Node]):
    def __missing__(self, node: Node) -> Node:
        views = [node]
        while (base := base_of(views[-1])) is not None and base not in self:
            views.append(base)
        root = views[-1] if base is None else self[base]
        for view in views:
            self[view] = root
        return root


class Aliases:
    """Maps each node to its root: the node that made its memory. It follows a node when it is first asked about it."""

    def __init__(self, graph: Graph) -> None:
        self.roots: dict[Node, Node] = _Roots()
        self.root: Callable[[Node], Node] = self.roots.__getitem__
        self.changed = {self.root(target) for node in writers(graph) for target in written_by(node)}
        # What shares changed memory is followed at once, so that it stays known when a pass replaces its root.
        pending, followed = list(self.changed), set(self.changed)
        while pending:
            views = [user for user in pending.pop().users if user not in followed and self.root(user) in self.changed]
            followed.update(views)
            pending += views

    def is_stable(self, node: Node) -> bool:
        """Whether neither the node's result nor its inputs are ever changed in place."""
        return not self.changed or all(self.root(item) not in self.changed for item in (node, *node.all_input_nodes))


def sharing_memory(roots: Iterable[Node]) -> set[Node]:
    """The nodes and all views of them. It costs only as much as they have users."""
    found = set(pending := list(roots))
    while pending:
        node = pending.pop()
        views = [user for user in node.users if user not in found and base_of(user) in found]
        found.update(views)
        pending += views
    return found


def buffer_users(graph: Graph) -> set[Node]:
    """The nodes that have a flat buffer, or a view of one, among their operands. Most compute has none."""
    return {user for node in sharing_memory(find(graph, ops.state, ops.allocate)) for user in node.users}


class Access(NamedTuple):
    """A node's use of a flat buffer."""

    root: Node
    """The `state` or `allocate` node."""
    span: Span | None
    """None for all of the buffer."""
    writes: bool


def operands_at(node: Node, places: tuple[int, ...]) -> list[Node]:
    found: list[Node] = []
    for place in places:
        torch_private.map_nodes(operands(node)[place], found.append)
    return found


def buffer_accesses(node: Node, aliases: Aliases) -> list[Access]:
    """What a node reads and writes of flat buffers, through views too."""
    accesses = []
    for source in sources_of(node):
        root = aliases.roots[source]
        if root.target is ops.state or root.target is ops.allocate:
            spec = None if schema_of(node.target) else SPECS.get(node.target)
            if spec and spec.kind is Kind.NAME:
                break
            writes = spec is not None and source in operands_at(node, spec.writes + spec.changes)
            accesses.append(Access(root, None if is_view(source) else value_of(source).span, writes))
    return accesses


def remove_dead_code(graph: Graph) -> Graph:
    aliases = Aliases(graph)
    needed_memory: set[Node | None] = set()
    for node in reversed(graph.nodes):
        if not node.users and node.op == "call_function":
            targets = [aliases.root(target) for target in written_by(node)]
            writes_unread = bool(targets) and all(t.op != "placeholder" and t not in needed_memory for t in targets)
            if node.target is ops.replay or draws_random_numbers(node.target, node.args, node.kwargs):
                removable = node.target is ops.replay and (writes_unread or not targets)
            else:
                removable = node.target in REMOVABLE or is_pure(node) or writes_unread
            if removable:
                graph.erase_node(node)
                continue
        if aliases.changed:  # Only changed memory matters, and all that shares it has been followed.
            needed_memory.update(map(aliases.roots.get, sources_of(node)))
    return graph
