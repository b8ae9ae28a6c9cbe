"""Computes only the tokens that a mask keeps, such as those with a label.

Code often scores every token and masks the result, so that its shapes stay fixed. This leaves out the rows that only
feed masked places, and the rows of backward that the mask has made zero. The rest runs on the kept rows alone.
"""

import heapq
import operator
import sys
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import is_pure, remove_dead_code
from zfx.ir.graph import KEPT, Cursor, add_item, erase, find, info, operands, phase_of, value_of
from zfx.ir.pass_spec import declare
from zfx.ir.roofline import LAUNCHES_TO_READ_A_COUNT, compute_seconds, flops_of
from zfx.ir.setting import Setting
from zfx.ir.sizes import ONE, Size, product, sizes_of, with_shape
from zfx.ir.tokens import CONSTANTS, RULES, Axis, Labels, Partial, Split, follow, is_tensor, name_of
from zfx.ir.values import Info, Phase, Role, Value
from zfx.passes.compute.gates import Gate, Mask, gates_in
from zfx.passes.memory.linearity import is_linear
from zfx.passes.memory.regions import Survey, copy_on_part, restore_rows
from zfx.passes.memory.shaping import Shaper

aten = torch.ops.aten
WORK_PER_COPY = 8
"""The matmuls must take so many times as long as gathering and scattering rows, which is lost if all are kept."""


def _accumulation(node: Node) -> Labels | None:
    labels = RULES["addmm"](node)
    return labels and labels._replace(summed=["term"])


ON_KEPT_ROWS = RULES | {"addmm": _accumulation}
"""There is only one part, so a sum over it may be added to something."""


@declare(optional=True)
def skip_tokens(graph: Graph, setting: Setting) -> Graph:
    survey = Survey(graph)
    choices = [_Rows(survey, mask, gates) for mask, gates in gates_in(survey).items() if _may_count_tokens(mask)]
    best = max(choices, key=lambda rows: rows.gain(setting), default=None)
    if best is None or best.gain(setting) <= 0 or not best.can_be_packed():
        return graph
    _Packing(best).apply()
    return remove_dead_code(graph)


def _may_count_tokens(mask: Mask) -> bool:
    value = value_of(mask.flags)
    return phase_of(mask.flags) is Phase.FORWARD and len(value.shape) <= 2 and value.numel > 1


def _maker(node: Node) -> tuple[Node, int]:
    return (operands(node)[0], operands(node)[1]) if node.target is operator.getitem else (node, 0)


class _Rows:
    """The nodes that may run on the rows that one mask keeps."""

    def __init__(self, survey: Survey, mask: Mask, gates: list[Gate]) -> None:
        self.survey, self.mask = survey, mask
        self.axis = Axis(tuple(dim for dim, size in enumerate(sizes_of(value_of(mask.flags))) if size != ONE))
        self.gates = {gate.node: gate for gate in gates}
        self.splits: dict[Node, Split] = {}
        self.zero: dict[Node, Axis] = {}
        """The tensors whose other rows are zero."""
        self._follow_zeros()
        self._follow_readers()

    def made(self, node: Node) -> Axis | Partial | None:
        maker, item = _maker(node)
        return self.splits[maker].results[item] if maker in self.splits and is_tensor(node) else None

    def _split(self, node: Node, axis: Axis, through: Node | None = None, item: int = 0) -> Split | None:
        if node.target is ops.reached:
            return Split({operands(node)[0]: axis}, (axis,))
        accumulates = node.target is aten.addmm_.default
        if not (accumulates or is_pure(node)) or not (split := follow(node, axis, through, item, ON_KEPT_ROWS)):
            return None
        if accumulates:
            is_stable = split.results == (Partial.SUM,) and all(map(self._is_unchanged, split.inputs))
        else:
            is_stable = self.survey.aliases.is_stable(node)
        items = [] if is_tensor(node) else [_maker(user) for user in node.users]
        is_known = all(maker is node and split.results[index] for maker, index in items)
        return split if is_stable and is_known else None

    def _is_unchanged(self, node: Node) -> bool:
        return self.survey.aliases.root(node) not in self.survey.aliases.changed

    def _follow_zeros(self) -> None:
        """Down from the gates of backward, through the nodes that are linear in them."""
        gates = (node for node, gate in self.gates.items() if gate.gives_zero and phase_of(node) is Phase.BACKWARD)
        self.zero = dict.fromkeys(gates, self.axis)
        pending = sorted(user for node in self.zero for user in node.users)
        while pending:
            node = heapq.heappop(pending)
            if node in self.splits or node in self.zero:
                continue
            if node.target is not operator.getitem:
                sources = [source for source in node.all_input_nodes if source in self.zero]
                split = name_of(node) not in CONSTANTS and self._split(node, self.zero[sources[0]], sources[0])
                if not split or any(split.inputs.get(source) != self.zero[source] for source in sources):
                    continue
                adds_to_whole = name_of(node) == "addmm" and split.results == (Partial.SUM,)
                if not (adds_to_whole or is_linear(node, self.zero)):
                    continue
                self.splits[node] = split
            if isinstance(made := self.made(node), Axis):
                self.zero[node] = made
            for user in node.users if node in self.zero or not is_tensor(node) else ():
                heapq.heappush(pending, user)

    def _follow_readers(self) -> None:
        """Up from the gates and those nodes, through whatever is read in the kept rows alone."""
        position = self.survey.position
        sources = [gate.operand for node, gate in self.gates.items() if phase_of(node) is Phase.FORWARD]
        sources += [source for split in self.splits.values() for source in split.inputs]
        pending = sorted(-position[_maker(source)[0]] for source in sources)
        while pending:
            node = self.survey.nodes[-heapq.heappop(pending)]
            if node in self.splits or node in self.zero:
                continue
            items = {node: 0} if is_tensor(node) else {user: _maker(user)[1] for user in node.users}
            wanted = {(index, axis) for item, index in items.items() for axis in self._as_read(item)}
            if not wanted or any(axis is None for _, axis in wanted):
                continue
            index, axis = next(iter(wanted))
            split = axis and self._split(node, axis, item=index)
            if split and all(split.results[index] == axis for index, axis in wanted):
                self.splits[node] = split
                for source in split.inputs:
                    heapq.heappush(pending, -position[_maker(source)[0]])

    def _as_read(self, node: Node) -> Iterator[Axis | None]:
        """None for each reader that needs all rows."""
        for user in node.users:
            if user in self.splits:
                yield from [] if name_of(user) in CONSTANTS else [self.splits[user].inputs.get(node)]
            else:
                yield self.axis if user in self.gates and self.gates[user].operand is node else None

    def exits(self) -> list[Node]:
        """The tensors that are made on the kept rows, and that some node reads whole."""
        results = (each for node in self.splits for each in ([node] if is_tensor(node) else node.users))
        cut = (node for node in results if isinstance(self.made(node), Axis))
        return [node for node in cut if any(self.reads_whole(user, node) for user in node.users)]

    def reads_whole(self, user: Node, node: Node) -> bool:
        if user not in self.splits:
            return True
        return name_of(user) not in CONSTANTS and self.splits[user].inputs.get(node) != self.made(node)

    def gain(self, setting: Setting) -> float:
        cost = setting.cost
        entries = {s for split in self.splits.values() for s, axis in split.inputs.items() if self.made(s) != axis}
        copying = sum(2 * value_of(node).nbytes for node in (*entries, *self.exits())) / cost.memory_bandwidth
        work = sum(compute_seconds(node, cost) for node in self.splits if flops_of(node))
        return work - max(WORK_PER_COPY * copying, LAUNCHES_TO_READ_A_COUNT * cost.launch_seconds)

    def late_ancestors(self) -> list[Node]:
        """The flags and what they are made from, as far as that stands behind the first member."""
        first, found, pending = min(self.splits), set(), [self.mask.flags]
        while pending:
            if (node := pending.pop()) >= first and node not in found:
                found.add(node)
                pending += node.all_input_nodes
        return sorted(found)

    def can_be_packed(self) -> bool:
        survey = self.survey
        can_move = (
            node not in self.splits and (is_pure(node) or node.target is ops.size) and survey.aliases.is_stable(node)
            for node in self.late_ancestors()
        )
        return all(can_move) and survey.contiguous.issuperset(survey.observed.intersection(self.exits()))


class _Packing:
    def __init__(self, rows: _Rows) -> None:
        self.rows, self.exits = rows, set(rows.exits())
        self.all = product(sizes_of(value_of(rows.mask.flags)))
        self.length = Size.of(self.all.example, f"min({KEPT}, {self.all})")
        self.packed: dict[tuple[Node, Axis | Partial | None], Node] = {}
        self.whole: dict[Node, Node] = {}
        first = min(rows.splits)
        for node in rows.late_ancestors():
            first.prepend(node)
        self.shaper = Shaper(Cursor.before(min(first, *find(first.graph, ops.results))))
        self.indices = self._find_kept()

    def _find_kept(self) -> Node:
        shaper, (flags, keeps_set) = self.shaper, self.rows.mask
        flags = shaper.reshape(flags, [self.all])
        if not keeps_set:
            flags = shaper.add(aten.logical_not.default, flags, result=value_of(flags).but(dtype=torch.bool))
        # Some kernels fail on no rows, so the first is always kept.
        others = with_shape(value_of(flags), [Size.of(self.all.example - 1, f"{self.all} - 1")])
        flags = shaper.add(aten.slice.Tensor, flags, 0, 1, sys.maxsize, result=others)
        flags = shaper.add(aten.constant_pad_nd.default, flags, [1, 0], 1, result=with_shape(others, [self.all]))
        indices = with_shape(Value((), torch.int64), [self.length, ONE])
        found = shaper.add(aten.nonzero.default, flags, result=indices)
        with shaper.graph.inserting_after(found):
            count = shaper.graph.create_node("call_function", aten.sym_size.int, (found, 0), name=KEPT)
        count.meta["zfx"] = Info(Phase.FORWARD, None, info(found).module)
        return shaper.reshape(found, [self.length])

    def apply(self) -> None:
        rows, shaper = self.rows, self.shaper
        replaced = set(rows.splits)
        for node in sorted(rows.splits):
            shaper.cursor = Cursor.before(node)
            copy = self._copy(node)
            items = {} if is_tensor(node) else {user: operands(user)[1] for user in sorted(node.users)}
            results = {user: add_item(shaper.cursor, copy, index) for user, index in items.items()} or {node: copy}
            for result, made in results.items():
                axis = rows.made(result)
                self.packed[result, axis] = made
                if axis is Partial.SUM or result in self.exits:
                    self.whole[result] = self._restore(result, made)
            replaced.update(results)
        for node, whole in self.whole.items():
            node.replace_all_uses_with(whole)
        erase(sorted(replaced))

    def _copy(self, node: Node) -> Node:
        split = self.rows.splits[node]

        def read(source: Node) -> Node:
            axis = self.rows.made(source) if name_of(node) in CONSTANTS else split.inputs.get(source)
            if not isinstance(axis, Axis):
                return source
            if (source, axis) not in self.packed:
                self.packed[source, axis] = self._gather(source, axis)
            return self.packed[source, axis]

        return copy_on_part(self.shaper, node, split, self.length, read, self.rows.splits)

    def _gather(self, source: Node, axis: Axis) -> Node:
        shaper = self.shaper
        rows = shaper.to_rows(self.whole.get(source, source), axis)
        result = with_shape(value_of(rows), [self.length, *sizes_of(value_of(rows))[1:]]).but(role=Role.ACTIVATION)
        kept = shaper.add(aten.index_select.default, rows, 0, self.indices, result=result)
        return shaper.from_rows(kept, axis, axis.part(value_of(source), self.length))

    def _restore(self, node: Node, made: Node) -> Node:
        shaper, axis, value = self.shaper, self.rows.made(node), value_of(node)
        if not isinstance(axis, Axis):
            return shaper.cast(made, value.dtype)
        kept = shaper.to_rows(made, axis)
        sizes = [self.all, *sizes_of(value_of(kept))[1:]]
        zeros = shaper.add(
            aten.new_zeros.default, kept, shaper.numbers(sizes), result=with_shape(value_of(kept), sizes)
        )
        rows = shaper.like(aten.index_copy.default, zeros, 0, self.indices, kept)
        return restore_rows(shaper, self.rows.survey, node, axis, rows)
