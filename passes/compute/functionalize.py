"""Gives each value that passes through a scratch buffer a node of its own.

Hand-written losses and backwards allocate a buffer, and then write and read views of it. Other passes stop at such
memory, since the graph's edges don't tell what it holds.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, base_of, written_by
from zfx.ir.graph import Cursor, erase, operands, phase_of, value_of
from zfx.ir.pass_spec import declare
from zfx.ir.setting import Setting
from zfx.ir.sizes import sizes_of
from zfx.ir.tokens import is_tensor, name_of
from zfx.passes.compute.simplify import simplify
from zfx.passes.memory.shaping import Shaper

aten = torch.ops.aten
CONTIGUOUS_FACTORIES = ("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full")
FACTORIES = (*CONTIGUOUS_FACTORIES, "zeros_like", "ones_like", "full_like")
SLICES = ("slice", "detach", "alias")
VIEWS = (*SLICES, "select", "view", "t", "transpose", "permute", "unsqueeze", "squeeze", "expand")
UPDATES = ("add", "sub", "mul", "div", "neg", "exp", "masked_fill", "addmm")
"""In place, these give what they would have returned, if no operand has another dtype."""
OVERWRITES: dict[Any, Any] = {aten.mm.out: aten.mm.default, aten.addmm.out: aten.addmm.default}
Part = tuple[Hashable, ...]
"""The views that lead from a buffer to some of its elements."""


@declare(optional=True)
def functionalize(graph: Graph, setting: Setting) -> Graph:
    changed, is_rewritten = Aliases(graph).changed, False
    for root in sorted(root for root in changed if name_of(root) in FACTORIES):
        buffer = _Buffer(root, changed)
        if buffer.follow() and buffer.reads_last_writes():
            buffer.rewrite()
            is_rewritten = True
    return simplify(graph, setting) if is_rewritten else graph


class _Buffer:
    def __init__(self, root: Node, changed: set[Node]) -> None:
        self.root, self.changed = root, changed
        self.parts: dict[Node, Part] = {root: ()}
        self.views: dict[Part, Node] = {}
        self.writers: set[Node] = set()
        self.accesses: set[Node] = set()

    def follow(self) -> bool:
        """Finds all that shares its memory. False if some of that is unknown."""
        pending = [self.root]
        while pending:
            source = pending.pop()
            for user in source.users:
                if source in written_by(user):
                    if not self._can_replace(user, source):
                        return False
                    self.writers.add(user)
                    self.parts[user] = self.parts[source]
                elif base_of(user) is not source:
                    if not written_by(user) and getattr(user.target, "is_view", False):  # such as split
                        return False
                    if user.target is ops.results and self.parts[source]:  # The caller would see other strides.
                        return False
                    self.accesses.add(user)
                    continue
                elif name_of(user) in VIEWS and value_of(user).dtype is value_of(source).dtype:
                    self.parts[user] = self.parts[source] + _step(user)
                    self.views.setdefault(self.parts[user], user) if _step(user) else None
                else:
                    return False
                pending.append(user)
        return True

    def _can_replace(self, writer: Node, target: Node) -> bool:
        """By a value whose dimensions lie in memory in the same order."""
        is_sliced = all(step[0] is aten.slice.Tensor for step in self.parts[target])  # type: ignore[index]
        if not is_sliced or phase_of(writer) is not phase_of(self.root):
            return False
        if writer.target is aten.copy_.default:
            fits = is_tensor(writer.args[1]) and sizes_of(value_of(writer.args[1])) == sizes_of(value_of(target))
            return fits and name_of(self.root) in CONTIGUOUS_FACTORIES
        dtypes = {value_of(source).dtype for source in writer.all_input_nodes if is_tensor(source)}
        if not dtypes <= {value_of(target).dtype, torch.bool}:
            return False
        if writer.target in OVERWRITES or name_of(writer) in ("addmm", "masked_fill"):  # Their results are contiguous.
            return name_of(self.root) in CONTIGUOUS_FACTORIES and _functional(writer) is not None
        return _functional(writer) is not None

    def _reads(self, node: Node) -> list[Node]:
        if node.target is aten.copy_.default and node in self.writers:
            return [source for source in operands(node)[1:2] if source in self.parts]
        sources = node.args if node.target in OVERWRITES and node in self.writers else node.all_input_nodes
        return [source for source in sources if isinstance(source, Node) and source in self.parts]

    def reads_last_writes(self) -> bool:
        """Whether all that is read lies within what was written last. A write to one part may spoil the others."""
        held: Part = ()
        for node in sorted(self.accesses | self.writers):
            if any(self.parts[source][: len(held)] != held for source in self._reads(node)):
                return False
            held = self.parts[node] if node in self.writers else held
        return True

    def rewrite(self) -> None:
        values: dict[Part, Node] = {(): self.root}

        def value(part: Part, cursor: Cursor) -> Node:
            if part not in values:
                view, base = self.views[part], value(part[:-1], cursor)
                values[part] = cursor.copy(
                    view, lambda source: base if source in self.parts else _again(source, cursor)
                )
                values[part].target = aten.reshape.default if view.target is aten.view.default else view.target
            return values[part]

        for node in sorted(self.accesses | self.writers):
            cursor = Cursor.before(node)
            for source in dict.fromkeys(self._reads(node)):
                node.replace_input_with(source, value(self.parts[source], cursor))
            if node in self.writers:
                values = {self.parts[node]: self._written(node, Shaper(cursor), values)}
        erase(sorted(self.parts.keys() - {self.root}))

    def _written(self, writer: Node, shaper: Shaper, values: dict[Part, Node]) -> Node:
        result = value_of(writer)
        if writer.target is not aten.copy_.default:
            kwargs = {name: item for name, item in writer.kwargs.items() if name != "out"}
            return shaper.add(_functional(writer), *writer.args, result=result, **kwargs)
        source, contiguous = operands(writer)[1], torch.contiguous_format
        is_computed = source.op == "call_function" and source.target not in ops.ALL and base_of(source) is None
        is_own = is_computed and len(source.users) == 1 and source not in self.changed and source not in values.values()
        if is_own and value_of(source) == result and phase_of(source) is phase_of(writer):
            return shaper.like(aten.contiguous.default, source)
        return shaper.add(aten._to_copy.default, source, dtype=result.dtype, memory_format=contiguous, result=result)


def _functional(writer: Node) -> Any:
    op: Any = writer.target
    if op in OVERWRITES or name_of(writer) not in UPDATES or "out" in writer.kwargs:
        return OVERWRITES.get(op)
    return getattr(getattr(aten, name_of(writer)), op.__name__.partition(".")[2], None)


def _step(view: Node) -> Part:
    """Nothing for a view of all elements in their order."""
    if name_of(view) in SLICES and sizes_of(value_of(view)) == sizes_of(value_of(view.args[0])):
        return ()
    how = torch.fx.map_arg((view.args[1:], view.kwargs), lambda n: n.args[0] if n.target is ops.size else n)
    return ((view.target, repr(how)),)


def _again(size: Node, cursor: Cursor) -> Node:
    """An equal view may stand later in the graph than where it is first needed."""
    return cursor.copy(size) if size.target is ops.size else size
