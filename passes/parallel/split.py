"""Makes the ranks along a mesh axis, which have one batch, share the work of its step.

Outputs and the gradients of inputs end up whole on each of them. A weight's gradient ends up such that its mean over
them is the whole one, so the ZeRO passes treat these ranks like any others.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.attention import ATTEND, ATTEND_BACKWARD
from zfx.ir.effects import is_view, remove_dead_code
from zfx.ir.graph import Cursor, add_item, annotate, erase, find, info, operands, phase_of, value_of
from zfx.ir.parts import ENDS_IN_PART, SPREAD
from zfx.ir.setting import Setting
from zfx.ir.sizes import Size, sizes_of
from zfx.ir.tokens import Axis, Partial, name_of, values_of
from zfx.ir.values import Form, Phase, Role
from zfx.passes.memory.regions import Survey, copy_on_part
from zfx.passes.parallel.placement import GROUPED, Placement, Placements, Seeds, users_of
from zfx.passes.parallel.resharding import Resharder, add_coordinate

aten = torch.ops.aten
LINEAR_IN_FIRST = (SPREAD, aten.embedding_dense_backward.default)
"""Their first operand is the smaller one to scale."""


def split(graph: Graph, setting: Setting, axis: str, seeds: Seeds, spreads: bool = True) -> Graph:
    add_coordinate(graph, axis)
    survey = Survey(graph)
    rewriter = _Rewriter(survey, setting, axis, Placements(survey, seeds, spreads))
    saved: dict[Node, Placement] = {}
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        saved = rewriter.run([node for node in survey.nodes if phase_of(node) is phase], saved)
    erase(node for node in survey.nodes if node in rewriter.replaced)
    return remove_dead_code(graph)


class _Rewriter:
    def __init__(self, survey: Survey, setting: Setting, axis: str, placements: Placements) -> None:
        self.survey, self.setting, self.placements = survey, setting, placements
        (self.end,) = find(survey.graph, ops.results)
        self.shaper = Resharder(Cursor.before(self.end), axis, setting.layout.mesh.size(axis))
        self.versions: dict[Node, dict[Placement, Node]] = {}
        """What stands for a node in this phase, where that isn't just itself."""
        self._tuples: dict[Node, Node] = {}
        """The copy of each node that gives several tensors. Only its items are resharded."""
        self._ends: dict[Node, Node] = {}
        """For the ends of a grouped matmul's groups, those within this rank's part of the rows."""
        self.replaced: set[Node] = set()
        # Asked now, while the graph is as it was.
        self._readers = {node: users_of(node) for node in operands(self.end)[1]}
        self._loose_views = [n for n in find(survey.graph, aten.view.default) if survey.aliases.is_stable(n)]

    def run(self, nodes: list[Node], saved: dict[Node, Placement]) -> dict[Node, Placement]:
        """Rewrites a phase, and gives the placements of what it saves."""
        self.placements.place(nodes, saved)
        for node in nodes:
            self.shaper.cursor = Cursor.before(node)
            if node.target is ops.results:
                saved = self._end_forward()
            elif node.target is ops.gradient:
                node.update_arg(0, self._gradient(node))
            elif node.op == "call_function":
                self._rewrite(node)
        for view in self._loose_views:  # What is gathered may have other strides than its op gave it.
            view.target = aten.view.default if value_of(view.args[0]).role is Role.WEIGHT else aten.reshape.default
        return saved

    # Values.

    def _read(self, node: Node, wanted: Placement = None) -> Node:
        versions = self.versions.setdefault(node, {None: node})
        if wanted in versions:
            return versions[wanted]
        if isinstance(wanted, Axis):
            has_only_terms = None not in versions and Partial.SUM in versions
            result = (
                self.shaper.total(versions[Partial.SUM], wanted)
                if has_only_terms
                else self.shaper.take(self._read(node), wanted)
            )
        elif Partial.SUM in versions:
            result = self.shaper.total(versions[Partial.SUM])
        elif self._is_rearranged(node):
            result = self.shaper.cursor.copy(node, self._read)
            result.target = aten.reshape.default if result.target is aten.view.default else result.target
        else:
            index, part = next(iter(versions.items()))
            assert isinstance(index, Axis)
            result = self.shaper.join(part, value_of(node), index)
            if result.target is aten.permute.default and node in self.survey.observed:
                result = self.shaper.contiguous(result)
        if wanted is None or not self.placements.is_shared(node):
            versions[wanted] = result
        return result

    def _is_rearranged(self, node: Node) -> bool:
        """Whether it only repeats, widens or rearranges its operand, which is then the one to gather."""
        is_copy = (is_view(node) and node.target is not operator.getitem) or name_of(node) in ("clone", "_to_copy")
        is_at_hand = is_copy and phase_of(node) is self.shaper.cursor.phase and self.survey.aliases.is_stable(node)
        return is_at_hand and value_of(node.args[0]).nbytes <= value_of(node).nbytes

    def _rewrite(self, node: Node) -> None:
        placements = self.placements
        maker = operands(node)[0] if node.target is operator.getitem else node
        if maker not in placements.splits and maker not in placements.terms:
            self._keep(node)
            return
        if maker is not node:
            copy = add_item(self.shaper.cursor, self._tuples[maker], operands(node)[1])
        else:
            copy = self._on_part(node) if node in placements.splits else self._on_terms(node)
        if (made := placements.made(node)) is not None:
            form = Form.SHARD if isinstance(made, Axis) else Form.PARTIAL
            annotate(copy, result=self.shaper.placed(value_of(copy), form))
        if isinstance(info(node).result, tuple):
            self._tuples[node], self.versions[node] = copy, {}
        else:
            self.versions[node] = {made: copy}
        if node in placements.free and not placements.is_shared(node):
            self.versions[node][None] = node
            self._keep(node)
            return
        self.replaced.add(node)
        if placements.is_shared(node):
            self.versions[node] = {None: self._read(node)}

    def _keep(self, node: Node) -> None:
        if name_of(node).startswith("new_") or self._is_blank(node):
            self._like_any_version(node)
            return
        for source in node.all_input_nodes:
            if (whole := self._read(source)) is not source:
                node.replace_input_with(source, whole)

    def _is_blank(self, node: Node) -> bool:
        """As for a dropout's mask, which is drawn whole so that it is the plain model's."""
        return node.target is aten.empty_like.default and operands(node)[0] in self.survey.contiguous

    def _any_version(self, node: Node) -> Node:
        return next(iter(self.versions.get(node, {None: node}).values()))

    def _like_any_version(self, node: Node) -> None:
        """It takes just a dtype and a device from its operand."""
        source, *rest = operands(node)
        if node.target is aten.empty_like.default:
            node.target, rest = aten.new_empty.default, [self.shaper.numbers(sizes_of(value_of(node)))]
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "memory_format"}
        node.args = (self._any_version(source), *rest)

    def _on_part(self, node: Node) -> Node:
        split, shaper = self.placements.splits[node], self.shaper
        cut = [(index, value) for index, value in zip(split.results, values_of(node), strict=True)]
        cut += [(index, value_of(source)) for source, index in split.inputs.items()]
        length = next(index.length(value) for index, value in cut if isinstance(index, Axis))

        def read(source: Node) -> Node:
            if name_of(node).startswith("new_"):
                return self._any_version(source)
            if node.target is GROUPED and source is node.args[2]:
                return self._ends_in_part(source, length)
            return self._read(source, split.inputs.get(source))

        copy = copy_on_part(shaper, node, split, shaper.part_length(length), read)
        if node.target in (ATTEND, ATTEND_BACKWARD):
            copy.args = (*copy.args[:-2], shaper.ranks, shaper.rank)
        return shaper.cast(copy, value_of(node).dtype) if name_of(node) == "sum" else copy

    def _ends_in_part(self, ends: Node, rows: Size) -> Node:
        if ends not in self._ends:
            shaper = self.shaper
            how = shaper.number(rows), shaper.ranks, shaper.rank, shaper.is_folded
            self._ends[ends] = shaper.like(ENDS_IN_PART, self._read(ends), *how)
        return self._ends[ends]

    def _on_terms(self, node: Node) -> Node:
        terms = self.placements.terms[node]
        sources = {s: self._read(s, Partial.SUM if s in terms else None) for s in node.all_input_nodes}
        if name_of(node) == "add" and len(terms) == 1:  # Each rank adds its share of the other.
            (other,) = (sources[source] for source in sources if source not in terms)
            share = 1 / self.shaper.ranks
            return self.shaper.add(aten.add.Tensor, sources[terms[0]], other, alpha=share, result=value_of(node))
        copy = self.shaper.cursor.copy(node, sources.__getitem__)
        copy.target = aten.reshape.default if copy.target is aten.view.default else copy.target
        return copy

    # The ends of the phases.

    def _end_forward(self) -> dict[Node, Placement]:
        outputs, saved = operands(self.end)
        outputs = torch.fx.map_arg(outputs, self._read)
        placements = {node: self._to_save(node) for node in saved}
        self.versions = {node: {each: self._read(node, each)} for node, each in placements.items()}
        self._ends = {ends: own for ends, own in self._ends.items() if ends in placements}
        kept = [self.versions[node][each] for node, each in placements.items()]
        self.end.args = outputs, list(dict.fromkeys([*kept, *self._ends.values()]))
        return {node: each for node, each in placements.items() if node.op != "placeholder"}

    def _to_save(self, node: Node) -> Placement:
        """The smallest form that forward has made, since backward does much the same."""
        if node.op == "placeholder" or self.placements.is_shared(node):
            return None
        versions, splits = self.versions.get(node, {None: node}), self.placements.splits
        parts = [each for each in versions if isinstance(each, Axis)]
        is_read_whole = any(reader not in splits or node not in splits[reader].inputs for reader in self._readers[node])
        if parts and (self.placements.made(node) is not None or not is_read_whole):
            return parts[0]
        return None if None in versions else Partial.SUM

    def _gradient(self, node: Node) -> Node:
        (value, name), shaper, asked = operands(node), self.shaper, self.placements.splits.get(node)
        made = asked.inputs[value] if asked else self.placements.made(value)
        if self.setting.owns(self.setting.layout.places[name][0]):  # Otherwise Python sees it.
            if made is Partial.SUM and None not in self.versions[value]:
                return self._scaled(self._read(value, made))
            if isinstance(made, Axis) and (dim := shaper.block_dim(value_of(value), made)) is not None:
                how = dim, shaper.ranks, shaper.rank, shaper.ranks
                return shaper.add(SPREAD, self._read(value, made), *how, result=value_of(value))
        return self._read(value)

    def _scaled(self, term: Node) -> Node:
        """The ranks' terms are to be added, and a reduction averages."""
        if term.target in LINEAR_IN_FIRST and phase_of(term) is Phase.BACKWARD:
            first: Any = term.args[0]
            op: Any = term.target
            return self.shaper.add(op, self._scaled(first), *term.args[1:], result=value_of(term))
        return self.shaper.like(aten.mul.Tensor, term, self.shaper.ranks)
