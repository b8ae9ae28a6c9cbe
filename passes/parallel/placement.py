"""Decides which nodes of a phase run on a part of an index, and which give one rank's term of a sum.

A split goes down from its seeds through every op that treats the index's values independently, and up into whatever is
read only in that part. Any choice gives the right result, since operands are resharded where neighbours disagree.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from zfx.ir import ops
from zfx.ir.attention import ATTEND, ATTEND_BACKWARD
from zfx.ir.effects import is_pure, is_view
from zfx.ir.graph import operands, phase_of, value_of
from zfx.ir.loop import Combine
from zfx.ir.parts import SPREAD
from zfx.ir.roofline import flops_of
from zfx.ir.tokens import (
    ATTENTIONS,
    RULES,
    Axis,
    Labels,
    Partial,
    Split,
    arguments_of,
    follow,
    is_tensor,
    name_of,
    rank_of,
    values_of,
)
from zfx.ir.values import Phase
from zfx.passes.memory.regions import Survey

aten = torch.ops.aten
Placement = Axis | Partial | None
"""None stands for a value that all ranks have whole."""
Seeds = Callable[[Node], Axis | None]
GROUPED = aten._grouped_mm.default
QUERIES = Axis((2,))
ROUNDS = 2  # What goes up in one may go down another way in the next.


def _resharding(node: Node) -> Labels:
    source, dim = operands(node)[:2]
    row = [None if place == dim else place for place in range(rank_of(source))]
    return Labels([(source, row)], [row])


def _loop(node: Node) -> Labels:
    loop, skipped, *inputs = operands(node)
    rows = [(each, ["row", *[None] * (rank_of(each) - 1)]) for each in (skipped, *inputs[: loop.cut]) if each]
    results = [
        ["row" if how is Combine.JOIN and not dim else None for dim in range(len(value.shape))]
        for how, value in zip(loop.combines, values_of(node), strict=True)
    ]
    wholes = [(each, [None] * rank_of(each)) for each in inputs[loop.cut :] if is_tensor(each)]
    return Labels([*rows, *wholes], results, ["row"])


def _embedding_backward(node: Node) -> Labels | None:
    gradient, indices = operands(node)[:2]
    row = range(rank_of(indices))
    labels = Labels([(gradient, [*row, None]), (indices, row)], [[None, None]], row)
    return None if arguments_of(node)["scale_grad_by_freq"] else labels


def _attention(node: Node) -> Labels:
    named, by_query, by_key = arguments_of(node), [None, None, "query", None], [None] * 4
    inputs: list[Any] = [(named.get(name), by_query) for name in ("query", "grad_out", "out")]
    inputs += [(named.get("logsumexp"), by_query[:3]), (named["key"], by_key), (named["value"], by_key)]
    mask = named["attn_mask"]
    has_rows = mask is not None and rank_of(mask) > 1 and value_of(mask).shape[-2] > 1
    of_mask = [] if mask is None else (by_query if has_rows else by_key)[-rank_of(mask) :]
    results: Any = [by_query, by_key, by_key, of_mask if named.get("trains_mask") else None]
    return Labels([*inputs, (mask, of_mask)], [by_query, by_query[:3]] if node.target is ATTEND else results, ["query"])


def groups_rows(matmul: Node) -> bool:
    """Whether a grouped matmul takes a matrix, the ends of its groups and nothing more."""
    left, _, ends, *more = *operands(matmul), None
    return ends is not None and not any(more) and not any(matmul.kwargs.values()) and rank_of(left) == 2


def _grouped(node: Node) -> Labels | None:
    if not groups_rows(node):
        return None
    left, right = operands(node)[:2]
    if rank_of(right) == 3:
        return Labels([(left, ["row", None]), (right, [None] * 3)], [["row", None]])
    return Labels([(left, [None, "row"]), (right, ["row", None])], [[None] * 3], ["row"])


def _picked_rows(node: Node) -> Labels | None:
    source, (index, *more) = operands(node)
    if more or index is None or rank_of(index) != 1 or value_of(index).dtype is torch.bool:
        return None
    rest = [None] * (rank_of(source) - 1)
    return Labels([(source, [None, *rest]), (index, ["row"])], [["row", *rest]])


ACROSS_RANKS = RULES | {
    **dict.fromkeys(("part", "joined", "summed"), _resharding),
    **dict.fromkeys(("scaled_dot_product_part", "scaled_dot_product_part_backward"), _attention),
    "loop": _loop,
    "_grouped_mm": _grouped,
    "index": _picked_rows,
    "embedding_dense_backward": _embedding_backward,
}
"""With the ops that no tile can hold."""
LINEAR = ("_to_copy", "neg", "sum", "mul", "div", "add")


def users_of(node: Node) -> list[Node]:
    """Those of its own phase that read it. Being saved is no reading."""
    users = (user for user in node.users if phase_of(user) is phase_of(node))
    return [user for user in users if user.target is not ops.results or node in operands(user)[0]]


class Placements:
    def __init__(self, survey: Survey, seeds: Seeds, spreads: bool) -> None:
        """Unless the split `spreads`, only seeds run on parts. `seeds` is asked about nodes that have no split yet."""
        self._survey, self._seeds, self._spreads = survey, seeds, spreads
        self.splits: dict[Node, Split] = {}
        self.terms: dict[Node, list[Node]] = {}
        """Linear nodes that run on each rank's terms of these operands."""
        self.given: dict[Node, Placement] = {}
        """Of what was saved, and of weights and inputs whose parts are there for the taking."""
        self.free: set[Node] = set()
        """Parts whose whole is cheap to compute too."""
        self._scattered: dict[Node, Axis] = {}
        """Sums of which some node reads a part, which the other readers had better use too."""

    def of(self, node: Node) -> Placement:
        return None if self.is_shared(node) else self._scattered.get(node) or self.made(node)

    def made(self, node: Node) -> Placement:
        """What its op gives."""
        if node in self.given:
            return self.given[node]
        maker, item = operands(node) if node.target is operator.getitem else (node, 0)
        if not is_tensor(node):
            return None
        return (
            Partial.SUM if maker in self.terms else self.splits[maker].results[item] if maker in self.splits else None
        )

    def is_shared(self, node: Node) -> bool:
        """Whether its memory is changed behind the graph's edges. It is then whole, since parts are copies."""
        return self._survey.is_written_aside(node)

    def is_free(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return operands(node)[0] in self.free
        is_cheap = is_pure(node) and not flops_of(node) and name_of(node) != "embedding"
        sources = node.all_input_nodes
        is_cheap = is_cheap and self._survey.aliases.is_stable(node)
        return is_cheap and all(s in self.free or (s not in self.splits and not self.of(s)) for s in sources)

    def place(self, nodes: Sequence[Node], saved: Mapping[Node, Placement]) -> None:
        self.given |= saved
        self._scattered.clear()
        self.free.difference_update(node for node in saved if node.op != "placeholder")
        for _ in range(ROUNDS):
            for node in nodes:
                self._down(node)
            for node in reversed(nodes) if self._spreads else ():
                self._up(node)
        for node in (node for node in nodes if node not in self.given):
            (self.free.add if self.is_free(node) else self.free.discard)(node)

    def _is_open(self, node: Node) -> bool:
        return node not in self.splits and node not in self.terms and node not in self.given

    def _down(self, node: Node) -> None:
        if not self._is_open(node):
            return
        if node.op == "placeholder" or node.target is ops.parameter:
            if not self.is_shared(node) and (index := self._seeds(node)):
                self.given[node] = index
                self.free.add(node)
            return
        if node.target is ops.gradient:
            if index := self._seeds(node):
                self.splits[node] = Split({operands(node)[0]: index}, (None,))
            return
        parts = [source for source in node.all_input_nodes if self._spreads and isinstance(self.of(source), Axis)]
        is_split = any(self._try(node, self.of(s), s) for s in sorted(parts, key=self.free.__contains__))
        if not is_split and not ((index := self._seeds(node)) and self._try(node, index)):
            self._pass_terms(node)
        if self.is_free(node):
            self.free.add(node)

    def _up(self, node: Node) -> None:
        maker, item = operands(node) if node.target is operator.getitem else (node, 0)
        if self._is_open(maker) and is_tensor(node) and not self.is_shared(node) and maker.op == "call_function":
            wanted = {self.splits[user].inputs.get(node) if user in self.splits else None for user in users_of(node)}
            is_only_item = maker is node or all(user is node or not user.users for user in maker.users)
            if len(wanted) == 1 and None not in wanted and is_only_item:
                self._try(maker, wanted.pop(), item=item)

    def _try(self, node: Node, index: Any, through: Node | None = None, item: int = 0) -> bool:
        split = follow(node, index, through, item, ACROSS_RANKS) if self._may_change(node) else None
        if split is None or (node.target in (ATTEND, ATTEND_BACKWARD) and split.results[0] != QUERIES):
            return False
        if node.target is GROUPED and any(cut != Axis(cut.dims) for cut in split.inputs.values()):
            return False
        if not is_tensor(node):
            used = (operands(user)[1] if user.target is operator.getitem else -1 for user in node.users if user.users)
            # What else attention gives means something to its own backward alone.
            if name_of(node) not in ATTENTIONS and any(i < 0 or split.results[i] is None for i in used):
                return False
        self.splits[node] = split
        for source in (source for source in split.inputs if self.of(source) is Partial.SUM):
            self._scattered[source] = split.inputs[source]
        return True

    def _may_change(self, node: Node) -> bool:
        survey = self._survey
        results = [node] if is_tensor(node) else list(node.users)
        if any(each in survey.observed and each not in survey.contiguous for each in results):
            return False
        return not any(self.is_shared(each) and survey.aliases.root(each) is not each for each in results)

    def _pass_terms(self, node: Node) -> None:
        """A sum is put off as long as that makes it no larger, so that several become one, or a bucket's."""
        terms = [source for source in node.all_input_nodes if self.of(source) is Partial.SUM]
        readers = ([user for user in term.users if phase_of(user) is phase_of(node)] for term in terms)
        is_only_reader = all(sum(user.target is not ops.results for user in users) == 1 for users in readers)
        if terms and is_only_reader and self._may_change(node) and _is_linear(node, terms):
            self.terms[node] = terms


def _is_linear(node: Node, terms: list[Node]) -> bool:
    args, name = operands(node), name_of(node)
    if name == "loop":
        return _scales(node, terms)
    if not is_tensor(node) or not is_pure(node) or sum(arg is terms[0] for arg in args) != 1:
        return False
    if node.target is SPREAD:
        return True
    value = value_of(node)
    if not value.dtype.is_floating_point or any(value.numel > value_of(term).numel for term in terms):
        return False
    if name == "add":
        are_tensors = all(is_tensor(arg) for arg in args) and not node.kwargs
        return are_tensors and (len(terms) == 2 or phase_of(node) is Phase.BACKWARD)
    if is_view(node) or name == "clone":
        return node.target is not aten.view.dtype and terms == [args[0]]
    is_factor = len(terms) == 1 and (args[0] is terms[0] or name == "mul") and not node.kwargs.get("rounding_mode")
    return name in LINEAR and is_factor and phase_of(node) is Phase.BACKWARD


def _scales(node: Node, terms: list[Node]) -> bool:
    """Whether a loop only multiplies its first input, and casts it."""
    loop, _, first, *_ = operands(node)
    names = sorted(name_of(each) for each in loop.graph.nodes if name_of(each) not in ("", "_to_copy"))
    return terms == [first] and names == ["mul"] and loop.combines == (Combine.JOIN,)
