"""Follows each gradient into its state, and each update into the weights. Methods check the op of their name."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.graph import info, phase_of, value_of
from zfx.ir.mesh import REPLICATE, SHARD
from zfx.ir.pass_spec import Property, averaged_axes
from zfx.ir.setting import Accumulation, Setting
from zfx.ir.values import Form, Phase, Span
from zfx.ir.verify.memory import Block, Memory, covers
from zfx.ir.verify.rules import Rule, VerificationError

Writes = list[tuple[Span, Node]]


class Term(NamedTuple):
    """This backward's gradients, as a temporary or the local sums hold them."""

    scale: float = 1.0
    summed: frozenset[str] = frozenset()
    """Over which axes."""


def _require_once(writes: Writes, extent: Span, rule: Rule, witness: Node, what: str) -> None:
    ordered = sorted(writes, key=lambda write: write[0])
    for (earlier, first), (later, second) in itertools.pairwise(ordered):
        if later[0] < earlier[1]:
            raise VerificationError(rule, second, f"writes {what}, and so does {first}")
    if not covers([span for span, _ in writes], extent):
        raise VerificationError(rule, witness, f"leaves {'a part of ' if writes else ''}{what} unwritten")


class Flow:
    def __init__(self, setting: Setting, given: Property, memory: Memory) -> None:
        self.setting, self.given, self.memory = setting, given, memory
        self._axes = averaged_axes(given)
        self.gradients: dict[str, Node] = {}
        self._terms: dict[Block, Term] = {}
        self._packed: dict[str | None, Term] = {}
        """What a buffer holds after its packs, by the axis that it is a block of."""
        self._partials: dict[int, Block] = {}
        self._local_sums: dict[Block, Node] = {}
        self._reductions: dict[Block, Node] = {}
        self._sources: dict[Block, str | None] = {}
        """The state that a temporary is a copy of."""
        self._updated: dict[Block, list[Span]] = defaultdict(list)
        self._writes: dict[tuple[str, int], Writes] = defaultdict(list)
        self._norm: Node | None = None
        self._stale: dict[int, Node] = {}
        """Whole weights of which only this rank's shard is new."""
        self._named: dict[tuple[str, int], Node] = {}

    # Backward.

    def gradient(self, node: Node, value: Node, name: str) -> None:
        if self.gradients.setdefault(name, node) is not node:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"hands over the gradient of {name} again")

    def pack(self, node: Node, value: Node | None, buffer: Node, name: str) -> None:
        block = self.memory.blocks[buffer]
        if self._partials.setdefault(block.bucket, block) is not block:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"packs {name} apart from the rest of its bucket")
        # A block stands for the gradients of all ranks that have its batch.
        axis = self.setting.layout.buckets[block.bucket].axis if value_of(buffer).is_block else None
        if axis not in self._packed:
            self._packed[axis] = Term(1 / self.setting.layout.mesh.copies(axis or ""))
        self._terms[block] = self._packed[axis]
        if value is not None:
            self.gradient(node, value, name)

    def pack_rows(self, node: Node, value: Node, buffer: Node, name: str, rows: Node) -> None:
        self._term(node, buffer)
        self.gradients.setdefault(name, node)

    def _term(self, node: Node, source: Node) -> Term:
        block = self.memory.blocks[source]
        if block not in self._terms:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"adds {source}, which holds no new gradient")
        if block in self._reductions:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"uses what {self._reductions[block]} has reduced")
        return self._terms[block]

    def _reduce(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        term = self._term(node, partial)
        term, block = Term(term.scale * scale, term.summed.union(info(node).axes)), self.memory.blocks[partial]
        if block in self._local_sums and block is self.memory.blocks[target]:
            self._terms[block] = term
        else:
            self._reductions[block] = node
            self._deliver(node, target, term)

    all_reduce = reduce_scatter = _reduce

    def accumulate(self, node: Node, source: Node, target: Node, scale: float = 1.0) -> None:
        term = self._term(node, source)
        if self.memory.blocks[target] in self._terms:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"adds to {target}, which has this gradient already")
        self._deliver(node, target, term._replace(scale=term.scale * scale))

    def rescale(self, node: Node, partial: Node, scale: float) -> None:
        term = self._term(node, partial)
        self._terms[self.memory.blocks[partial]] = term._replace(scale=term.scale * scale)

    def accumulate_locally(self, node: Node, partial: Node, target: Node, scale: float = 1.0) -> None:
        term, block = self._term(node, partial), self.memory.blocks[target]
        if block.kind is None or self._local_sums.setdefault(block, node) is not node:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"adds to {target}, which is no state or has this gradient")
        self._terms[block] = term._replace(scale=term.scale * scale)

    def _complete_local_sums(self) -> None:
        layout = self.setting.layout
        for block, node in self._local_sums.items():
            term = self._terms[block]
            if self.setting.accumulation is Accumulation.LOCAL:  # A later backward averages what it doesn't scatter.
                later = {REPLICATE, *[SHARD] * (layout.ways == 1)} - term.summed
                term = Term(term.scale / layout.mesh.size(*later), frozenset(self._axes))
            self._deliver(node, node, term)

    def _deliver(self, node: Node, target: Node, term: Term) -> None:
        block = self.memory.blocks[target]
        if block.kind is None:
            self._terms[block] = term
            return
        mesh = self.setting.layout.mesh
        ranks = mesh.size(*self._axes, *term.summed)
        if ranks != mesh.size(*term.summed):
            raise VerificationError(Rule.REDUCE_ONCE, node, "keeps a gradient that isn't summed over ranks")
        if not math.isclose(term.scale * ranks, 1):
            raise VerificationError(Rule.AVERAGE, node, f"scales a sum over {ranks} ranks by {term.scale:g} in all")
        self._writes[block.kind, block.bucket].append((self.memory.span(target), node))

    def _transfer(self, node: Node, source: Node, target: Node) -> None:
        sent, arrives = self.memory.blocks[source], self.memory.blocks[target]
        origin = sent.kind or self._sources.get(sent)
        if arrives.kind is None:
            self._sources[arrives] = origin
        if sent in self._terms:
            if arrives.kind is not None and origin != arrives.kind:
                raise VerificationError(Rule.REDUCE_ONCE, node, "overwrites the gradients of earlier micro-batches")
            self._deliver(node, target, self._term(node, source))
        elif arrives.kind is not None and origin != arrives.kind:
            raise VerificationError(Rule.TYPES, node, f"copies {origin or source} into the {arrives.kind}")
        elif arrives.kind is not None or covers(self._updated[sent], self.memory.span(source)):
            self._pass_on_update(node, source, target)

    prefetch = offload = _transfer

    # The update.

    def state(self, node: Node, kind: str, bucket: int) -> None:
        self._named[kind, bucket] = node

    def grad_norm(self, node: Node, gradients: list[Node], squares: Node | None = None) -> None:
        self._norm = node
        if Property.BUCKETED in self.given:
            counted: dict[int, Writes] = defaultdict(list)
            for gradient in gradients:
                counted[self.memory.blocks[gradient].bucket].append((self.memory.span(gradient), node))
            for bucket in (bucket for bucket in self.setting.layout.buckets if bucket.trainable):
                what = f"the norm of {bucket.label}"
                _require_once(counted[bucket.index], (0, bucket.shard_numel), Rule.UPDATE_ONCE, node, what)

    def update(self, node: Node, master: Node, gradient: Node, moments: list[Node], norm: Node) -> None:
        if master.target is ops.parameter:
            return
        for spec, moment in zip(self.setting.optimizer_state, moments, strict=True):
            block = self.memory.blocks[moment]
            if (block.kind or self._sources.get(block)) != spec.name:
                raise VerificationError(Rule.TYPES, node, f"has {moment} in the place of {spec.name}")
        for buffer in (master, *moments):
            self._note_update(node, buffer)

    def cast(self, node: Node, source: Node, target: Node) -> None:
        self._sources[self.memory.blocks[target]] = "weight"
        self._pass_on_update(node, source, target)

    def _pass_on_update(self, node: Node, source: Node, target: Node) -> None:
        if not covers(self._updated[self.memory.blocks[source]], self.memory.span(source)):
            raise VerificationError(Rule.UPDATE_ONCE, node, f"passes on {source} before it is updated")
        self._note_update(node, target)

    def _note_update(self, node: Node, target: Node) -> None:
        block, span = self.memory.blocks[target], self.memory.span(target)
        if any(start < span[1] and span[0] < stop for start, stop in self._updated[block]):
            raise VerificationError(Rule.UPDATE_ONCE, node, f"updates {target} again")
        self._updated[block].append(span)
        if block.kind is not None:
            self._writes[block.kind, block.bucket].append((span, node))
            is_whole = value_of(block.origin).form is Form.WHOLE and self.setting.layout.ways > 1
            if is_whole and value_of(target).form is Form.SHARD:
                self._stale[block.bucket] = node

    def all_gather(self, node: Node, shard: Node, target: Node) -> None:
        block = self.memory.blocks[target]
        if block.kind is not None and phase_of(node) is Phase.UPDATE:
            self._stale.pop(block.bucket, None)

    def finish(self, end: Node) -> None:
        buckets = self.setting.layout.buckets
        self._complete_local_sums()
        for index, block in self._partials.items():
            what = f"the gradient of {buckets[index].label}"
            _require_once(self._writes["gradient", index], block.extent, Rule.REDUCE_ONCE, block.origin, what)
        if Property.BUCKETED not in self.given:
            return
        for bucket in (bucket for bucket in buckets if bucket.trainable):
            kinds = [kind for kind in ("weight", "master") if (kind, bucket.index) in self._named] or ["weight"]
            if not (Property.SHARDED_WEIGHTS in self.given and self.setting.gathers_master(bucket.index)):
                kinds.append("weight")
            for kind in (*kinds, *(spec.name for spec in self.setting.optimizer_state)):
                key, what = (kind, bucket.index), f"the new {kind} of {bucket.label}"
                witness = self._named.get(key, self._norm or end)
                _require_once(self._writes[key], (0, bucket.shard_numel), Rule.UPDATE_ONCE, witness, what)
        for node in self._stale.values():
            raise VerificationError(Rule.UPDATE_ONCE, node, "writes this rank's shard, and no all_gather follows")
