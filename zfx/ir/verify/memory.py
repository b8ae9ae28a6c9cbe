"""Follows each flat buffer through its life: written, in flight, discarded. Methods check the op of their name."""

from dataclasses import dataclass, field

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.effects import base_of, operands_at, written_by
from zfx.ir.graph import bucket_of, operands, phase_of, sources_of, value_of
from zfx.ir.op_table import SPECS
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Phase, Span
from zfx.ir.verify.rules import Rule, VerificationError


@dataclass(eq=False, slots=True)
class Block:
    """The memory of one `allocate`, or of one kind of a bucket's state."""

    origin: Node
    bucket: int
    kind: str | None
    """Which state it is, or None for a temporary."""
    extent: Span
    complete: bool
    written: list[Span] = field(default_factory=list)
    packed: set[str] = field(default_factory=set)
    pending: dict[Node, tuple[Span, bool]] = field(default_factory=dict)
    """The collectives and transfers in flight, each with its span and whether it writes."""
    discarded_by: Node | None = None


def covers(spans: list[Span], wanted: Span) -> bool:
    reached = wanted[0]
    for start, stop in sorted(spans):
        if start <= reached:
            reached = max(reached, stop)
    return reached >= wanted[1]


class Memory:
    def __init__(self, setting: Setting) -> None:
        self.layout = setting.layout
        self.blocks: dict[Node, Block] = {}
        """For each buffer, and each view of one."""
        self._states: dict[tuple[str, int], Block] = {}
        self._alive: dict[Node, Block] = {}
        self._in_flight: dict[Node, tuple[Block, ...]] = {}
        self._not_awaited: dict[int, Node] = {}
        """The weights that forward reads without a wait."""

    def span(self, node: Node) -> Span:
        return getattr(node.meta["zfx"].result, "span", None) or self.blocks[node].extent

    def _touch(self, node: Node, operand: Node, writes: bool) -> Block:
        block = self.blocks.get(operand)
        if block is None:
            raise VerificationError(Rule.TYPES, node, f"uses {operand}, which comes from no state or allocate")
        if block.discarded_by is not None:
            problem = f"uses {operand} after {block.discarded_by} discarded its memory"
            raise VerificationError(Rule.DISCARDED, node, problem)
        if block.pending:
            start, stop = self.span(operand)
            for flight, (span, flight_writes) in block.pending.items():
                if (writes or flight_writes) and span[0] < stop and start < span[1]:
                    problem = f"{'changes' if writes else 'reads'} {operand} while {flight} is in flight"
                    raise VerificationError(Rule.WAIT, node, problem)
        if getattr(operand.meta["zfx"].result, "in_flight", False):
            raise VerificationError(Rule.WAIT, node, f"uses {operand} itself, and not what its wait gives")
        return block

    def _read(self, node: Node, operand: Node) -> Block:
        block = self._touch(node, operand, writes=False)
        if not block.complete:
            is_own_part = value_of(operand).form is Form.SHARD or self.layout.ways == 1
            if not (is_own_part and covers(block.written, self.span(operand))):
                raise VerificationError(Rule.WRITTEN, node, f"reads {operand} before all of it is written")
        return block

    def _write(self, node: Node, operand: Node) -> Block:
        block = self._touch(node, operand, writes=True)
        if not block.complete:
            block.written.append(self.span(operand))
            block.complete = value_of(operand).form is not Form.SHARD
        return block

    def as_declared(self, node: Node, *args: object) -> None:
        """Checks an op on buffers from its entry in the op table."""
        spec = SPECS[node.target]
        overwritten, changed = operands_at(node, spec.writes), operands_at(node, spec.changes)
        # Until there are buckets, the update takes parameters and their gradients.
        buffers = [source for source in sources_of(node) if bucket_of(source) is not None]
        read = [(self._read(node, source), source) for source in buffers if source not in overwritten]
        written = [(self._write(node, source), source) for source in buffers if source in (*overwritten, *changed)]
        if spec.gives is not None and operands(node)[spec.gives] in buffers:
            self.blocks[node] = self.blocks[operands(node)[spec.gives]]
        if node.target in ops.ASYNCHRONOUS:
            for writes, touched in enumerate((read, written)):
                for block, source in touched:
                    block.pending[node] = (self.span(source), bool(writes))
            self._in_flight[node] = (*(block for block, _ in read + written), self.blocks[node])

    def compute(self, node: Node) -> None:
        """Checks any other node that has a buffer, or a view of one, among its inputs."""
        for source in sources_of(node):
            if source in self.blocks:
                block = self._read(node, source)
                if getattr(source.meta["zfx"].result, "bucket", None) is not None:
                    raise VerificationError(Rule.TYPES, node, f"computes on the flat buffer {source}: unpack it")
                if block.kind is None and node.target in (ops.results, ops.gradient, ops.input_gradient):
                    problem = f"hands {source} out of the phase, whose end its memory doesn't outlive"
                    raise VerificationError(Rule.DISCARDED, node, problem)
        for target in written_by(node):
            if target in self.blocks:
                raise VerificationError(Rule.UPDATE_ONCE, node, f"changes the weight {target} in place")
        base = base_of(node)
        if base in self.blocks:
            self.blocks[node] = self.blocks[base]

    def state(self, node: Node, kind: str, bucket: int) -> None:
        if (kind, bucket) not in self._states:
            self._states[kind, bucket] = Block(node, bucket, kind, (0, self.layout.buckets[bucket].shard_numel), True)
        block = self.blocks[node] = self._states[kind, bucket]
        if value_of(node).in_flight:
            block.pending[node] = (block.extent, True)
            self._in_flight[node] = (block,)
        elif kind == "weight" and phase_of(node) is Phase.FORWARD:
            self._not_awaited[bucket] = node

    def allocate(self, node: Node, bucket: int) -> None:
        extent = value_of(node).span or (0, self.layout.buckets[bucket].shard_numel)
        self.blocks[node] = self._alive[node] = Block(node, bucket, None, extent, False)

    def discard(self, node: Node, buffer: Node) -> None:
        block = self.blocks.get(buffer)
        if block is None or block.kind is not None:
            raise VerificationError(Rule.DISCARD_ONCE, node, f"discards {buffer}, which is no temporary")
        if block.discarded_by is not None:
            raise VerificationError(Rule.DISCARD_ONCE, node, f"discards what {block.discarded_by} has discarded")
        for flight in block.pending:
            raise VerificationError(Rule.WAIT, node, f"discards {buffer} while {flight} is in flight")
        block.discarded_by = node
        del self._alive[block.origin]

    def piece(self, node: Node, buffer: Node, start: int, stop: int) -> None:
        if buffer in self.blocks:
            self.blocks[node] = self.blocks[buffer]

    def unpack(self, node: Node, buffer: Node, name: str) -> None:
        self.blocks[node] = self._read(node, buffer)

    def pack(self, node: Node, value: Node | None, buffer: Node, name: str) -> None:
        if value in self.blocks:
            self._read(node, value)
        block = self._touch(node, buffer, writes=True)
        if name in block.packed:
            raise VerificationError(Rule.REDUCE_ONCE, node, f"packs the gradient of {name} again")
        block.packed.add(name)
        block.complete = len(block.packed) == len(self.layout.buckets[block.bucket].slots)

    def pack_rows(self, node: Node, value: Node, buffer: Node, name: str, rows: Node) -> None:
        if name not in self._touch(node, buffer, writes=True).packed:
            raise VerificationError(Rule.WRITTEN, node, f"adds to the gradient of {name} before its pack")

    def wait(self, node: Node, in_flight: Node) -> None:
        if in_flight not in self._in_flight:
            raise VerificationError(Rule.WAIT, node, f"waits for {in_flight}, which is complete already")
        for block in self._in_flight.pop(in_flight):
            block.pending.pop(in_flight, None)
            self.blocks[node] = block

    def end_phase(self, phase: Phase) -> None:
        for flight, blocks in self._in_flight.items():
            if phase is not Phase.UPDATE or flight.target is not ops.all_gather or blocks[-1].kind is None:
                raise VerificationError(Rule.WAIT, flight, f"is still in flight at the end of {phase}")
            if blocks[-1].bucket in self._not_awaited:
                problem = f"is read without a wait, though the last step's {flight} may still be in flight"
                raise VerificationError(Rule.WAIT, self._not_awaited[blocks[-1].bucket], problem)
        for origin in self._alive:
            raise VerificationError(Rule.DISCARD_ONCE, origin, f"isn't discarded by the end of {phase}")
