"""Lowering, first half: cuts the graph into phases, gives each node a stream and each temporary buffer an address,
and derives the events that order the streams. Like a pass, this needs no device.

A phase starts once compute has reached it, and ends by making compute wait for the other streams. Only the gathers of
updated weights run on, and the next phase that touches such a bucket waits for its event.

An update on the host or on the update stream *runs on* as a whole, in an arena of its own. Forward waits for each
bucket's new weights, and the waits at the update's end are left to the next backward or update.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.effects import Access, Aliases, buffer_accesses, is_view, schema_of, sharing_memory
from zfx.ir.graph import (
    bucket_of,
    info,
    is_inner_exchange,
    is_tensor_collective,
    is_tensor_flight,
    nodes_in,
    operands,
    phase_of,
    sources_of,
    value_of,
)
from zfx.ir.op_table import SPECS, Kind
from zfx.ir.values import Form, Phase, Role, StreamName, Tier

ARENA_ALIGNMENT = {Tier.DEVICE: 256, Tier.CPU: 4096}
TRANSFER_STREAMS = {
    (Tier.NVME, Tier.CPU): StreamName.READ,
    (Tier.CPU, Tier.DEVICE): StreamName.TO_DEVICE,
    (Tier.DEVICE, Tier.CPU): StreamName.TO_HOST,
    (Tier.CPU, Tier.NVME): StreamName.WRITE,
}
aten = torch.ops.aten
WRITE_INTO: dict[Any, Any] = {aten.mm.default: aten.mm.out, aten.addmm.default: aten.addmm.out}
EVERYTHING = 1 << 62


class Action(StrEnum):
    START = "start"
    RUN = "run"
    BEGIN_REDUCTION = "begin reduction"
    BEGIN_EXCHANGE = "begin exchange"
    """Allocates what a collective on an ordinary tensor gives."""
    FINISH = "finish"


class Extent(NamedTuple):
    """Bytes of an arena, or elements of a state buffer."""

    memory: Hashable
    start: int
    stop: int
    writes: bool


@dataclass(slots=True)
class Instruction:
    action: Action
    stream: StreamName
    node: Node | None = None
    extents: list[Extent] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    """Earlier instructions, by position, whose events the stream waits for first."""
    awaited_weights: list[int] = field(default_factory=list)
    """Buckets whose new weights, carried over from the last update, the stream waits for first."""
    records: bool = False
    carries: int | None = None
    """The bucket for which its event is carried over to later phases."""


@dataclass
class Schedule:
    phase: Phase
    instructions: list[Instruction]
    offsets: dict[Node, int]
    """Where each `allocate` lies in its tier's arena."""
    arena_bytes: dict[Tier, int]
    runs_on: bool = False


def stream_of(node: Node) -> StreamName:
    spec = SPECS.get(node.target)
    if spec is None or spec.kind in (Kind.VALUE, Kind.NAME):
        return StreamName.COMPUTE
    if spec.kind is Kind.TRANSFER:
        stream = TRANSFER_STREAMS[value_of(node.args[0]).tier, value_of(node).tier]
        return StreamName.UPDATE_READ if (stream, phase_of(node)) == (StreamName.READ, Phase.UPDATE) else stream
    if is_tensor_collective(node):  # Ranks issue them in one order, which one stream keeps.
        return StreamName.EXCHANGE if is_inner_exchange(node) else StreamName.REDUCE
    if info(node).runs_on:
        return StreamName.DEVICE_UPDATE
    on_host = bucket_of(node) is not None and value_of(node).tier is not Tier.DEVICE
    return spec.stream or (StreamName.HOST if on_host else StreamName.COMPUTE)


def fused_cast(update: Node) -> Node | None:
    """The cast that the update kernel does in the same pass."""
    return next((user for user in update.users if user.target is ops.cast and user.args[0] is update), None)


def fused_pack(node: Node) -> Node | None:
    """The pack that a matmul does itself, by writing straight into the bucket."""
    pack = node.next
    is_only_packed = pack.target is ops.pack and node.target in WRITE_INTO and list(node.users) == [pack]
    return pack if is_only_packed and value_of(node).dtype is value_of(pack.args[1]).dtype else None


def only_views(node: Node) -> bool:
    """Whether a node touches no memory. Composite views, such as reshape, may copy."""
    if node.target is ops.unpack:
        return True
    return is_view(node) and not (torch_private.op_schema(node.target) and torch_private.is_composite(node.target))


def schedule(graph: Graph, phase: Phase, aliases: Aliases | None = None) -> Schedule:
    nodes = [node for node in nodes_in(graph, phase) if node.op == "call_function"]
    aliases = aliases or Aliases(graph)
    offsets, arena_bytes = _place_buffers(nodes, aliases)
    instructions = _instructions(nodes, aliases, offsets)
    is_off_compute = any(node.target is ops.update and stream_of(node) is not StreamName.COMPUTE for node in nodes)
    if runs_on := is_off_compute and Tier.DEVICE not in arena_bytes:
        instructions = _carry_new_weights(instructions)
    _derive_events(instructions)
    return Schedule(phase, instructions, offsets, arena_bytes, runs_on)


def _carry_new_weights(instructions: list[Instruction]) -> list[Instruction]:
    """A gather of one shard moves nothing, and on a GPU the caller would wait for the host before issuing it."""
    kept = [
        step
        for step in instructions
        if not (
            step.node and step.carries is not None and value_of(step.node).numel == value_of(step.node.args[0]).numel
        )
    ]
    last_writers = {
        extent.memory[1]: step
        for kind in ("master", "weight")  # Forward reads the master only where there are no working weights.
        for step in kept
        for extent in step.extents
        if extent.writes and isinstance(extent.memory, tuple) and extent.memory[0] == kind
    }
    for bucket, step in last_writers.items():
        step.carries = None if step.stream is StreamName.COMPUTE else bucket
    return kept


def _place_buffers(nodes: list[Node], aliases: Aliases) -> tuple[dict[Node, int], dict[Tier, int]]:
    """Largest first, each at the lowest address that is free for its whole life."""
    lives = {node: [position, len(nodes)] for position, node in enumerate(nodes) if node.target is ops.allocate}
    for position, node in enumerate(nodes):
        if node.target is ops.discard:
            lives[aliases.root(operands(node)[0])][1] = position
    sizes = {node: -(-value_of(node).nbytes // (unit := ARENA_ALIGNMENT[value_of(node).tier])) * unit for node in lives}
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    alive: list[Node] = []
    for node, (birth, _) in lives.items():
        alive = [other for other in alive if lives[other][1] > birth]
        for other in (other for other in alive if value_of(other).tier is value_of(node).tier):
            neighbours[node].append(other)
            neighbours[other].append(node)
        alive.append(node)
    offsets: dict[Node, int] = {}
    totals: dict[Tier, int] = {}
    for node in sorted(lives, key=lambda node: -sizes[node]):
        offset = 0
        for start, size in sorted((offsets[other], sizes[other]) for other in neighbours[node] if other in offsets):
            if offset + sizes[node] <= start:
                break
            offset = max(offset, start + size)
        offsets[node] = offset
        totals[value_of(node).tier] = max(totals.get(value_of(node).tier, 0), offset + sizes[node])
    return offsets, totals


def _extent(access: Access, offsets: dict[Node, int]) -> Extent:
    if access.root.target is ops.state:
        return Extent(operands(access.root), *(access.span or (0, EVERYTHING)), access.writes)
    value, offset = value_of(access.root), offsets[access.root]
    if access.span is None or value.span is None:
        return Extent(value.tier, offset, offset + value.nbytes, access.writes)
    start, stop = ((bound - value.span[0]) * value.dtype.itemsize for bound in access.span)
    return Extent(value.tier, offset + start, offset + stop, access.writes)


def _instructions(nodes: list[Node], aliases: Aliases, offsets: dict[Node, int]) -> list[Instruction]:
    def extents(node: Node) -> list[Extent]:
        found = [_extent(access, offsets) for access in buffer_accesses(node, aliases)]
        return [] if found and only_views(node) else found

    instructions = [Instruction(Action.START, StreamName.COMPUTE)]
    awaited: set[tuple[int, StreamName]] = set()
    begun: set[int | None] = set()
    states = [node for node in nodes if node.target is ops.state]
    buffers, run, compute = sharing_memory([*states, *offsets]), Action.RUN, StreamName.COMPUTE
    weights = [node for node in states if value_of(node).role is Role.WEIGHT]
    whole_weights = {node.args for node in weights if value_of(node).form is Form.WHOLE}
    read_by_forward = {node.args for node in states if phase_of(node) is Phase.FORWARD}
    shards = {state for state in read_by_forward if state[0] in ("weight", "master")} - whole_weights
    for node in nodes:
        if schema_of(node.target) and buffers.isdisjoint(sources_of(node)) and node.next.target is not ops.pack:
            instructions.append(Instruction(run, compute, node))  # Most nodes touch only activations.
            continue
        if node.target in (ops.state, ops.allocate, ops.discard, ops.piece):
            continue
        if node.target is ops.cast and operands(node)[0].target is ops.update and fused_cast(operands(node)[0]) is node:
            continue
        instruction = Instruction(Action.RUN, stream_of(node), node, extents(node))
        if is_tensor_flight(node):
            instruction.extents.append(Extent(node, 0, 1, True))
            instructions.append(Instruction(Action.BEGIN_EXCHANGE, StreamName.COMPUTE, node, instruction.extents))
        elif node.target is ops.wait and is_tensor_flight(operands(node)[0]):
            instruction.extents = [Extent(operands(node)[0], 0, 1, False)]
        elif node.target is ops.wait:
            # Its event is derived for whichever stream reads the value or reuses the memory, and for no other.
            if operands(node)[0].target is not ops.state:
                continue
            instruction.extents = [Extent(operands(node)[0].args, 0, EVERYTHING, False)]
        elif node.target in (*ops.REDUCTIONS, ops.accumulate_locally) and bucket_of(node) not in begun:
            begun.add(bucket_of(node))
            gradient = Extent(("gradient", value_of(node).bucket), 0, EVERYTHING, True)
            instructions.append(Instruction(Action.BEGIN_REDUCTION, StreamName.COMPUTE, node, [gradient]))
        elif node.target is ops.grad_norm:
            instruction.extents.append(Extent("clip factor", 0, 1, True))
        elif node.target is ops.update:
            cast = fused_cast(node)
            instruction.extents += [Extent("clip factor", 0, 1, False), *(extents(cast) if cast else ())]
        elif (pack := fused_pack(node)) is not None:
            instruction.extents += extents(pack)
        elif node.target is ops.all_gather and not node.users:
            instruction.carries = value_of(node).bucket
        for extent in instruction.extents:
            if extent.memory in shards or (
                extent.memory in whole_weights and instruction.stream is not StreamName.GATHER
            ):
                bucket = extent.memory[1]
                if (bucket, instruction.stream) not in awaited:
                    awaited.add((bucket, instruction.stream))
                    instruction.awaited_weights.append(bucket)
        instructions.append(instruction)
    return [*instructions, Instruction(Action.FINISH, StreamName.COMPUTE)]


def _derive_events(instructions: list[Instruction]) -> None:
    """Each instruction follows earlier conflicting accesses. Vector clocks leave out the waits that others imply."""
    history: dict[Hashable, dict[tuple[int, int, bool, StreamName], int]] = defaultdict(dict)
    clocks: dict[StreamName, dict[StreamName, int]] = defaultdict(dict)
    clock_after: dict[int, dict[StreamName, int]] = {}
    last_joined: dict[StreamName, int] = {}
    for position, instruction in enumerate(instructions):
        if not instruction.extents and instruction.action is Action.RUN:
            continue
        stream, clock = instruction.stream, clocks[instruction.stream]
        needs = {0} if position else set()
        if instruction.action is Action.FINISH:
            needs.update(last_joined.values())
        for extent in instruction.extents:
            for (start, stop, writes, _), earlier in history[extent.memory].items():
                if (writes or extent.writes) and start < extent.stop and extent.start < stop:
                    needs.add(earlier)
        for earlier in sorted(needs, reverse=True):
            source = instructions[earlier].stream
            if source is not stream and clock.get(source, -1) < earlier:
                instruction.waits.append(earlier)
                instructions[earlier].records = True
                for other, seen in clock_after[earlier].items():
                    clock[other] = max(clock.get(other, -1), seen)
        clock[stream] = position
        clock_after[position] = dict(clock)
        for extent in instruction.extents:
            history[extent.memory][extent.start, extent.stop, extent.writes, stream] = position
        if instruction.carries is None or stream is not StreamName.GATHER:
            last_joined[stream] = position
