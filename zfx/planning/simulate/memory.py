"""What a rank holds at each instruction of a step. The rules mirror how the runtime allocates and frees."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate

from torch.fx import Graph, Node

from zfx.ir import documents, ops
from zfx.ir.attention import ATTEND_BACKWARD
from zfx.ir.cost import SMALLEST_KEPT_GRADIENT, gather_scratch, reduce_scratch
from zfx.ir.effects import Aliases
from zfx.ir.graph import bucket_of, find, info, is_tensor_flight, operands, tensors_in, value_of
from zfx.ir.loop import one_tile
from zfx.ir.roofline import dwarfs_page_faults
from zfx.ir.setting import Setting
from zfx.ir.skeleton import StateTypes, declared_state
from zfx.ir.state import FLOOR_DTYPE
from zfx.ir.tokens import ATTENTIONS, name_of
from zfx.ir.traffic import block_traffic, quantized_bytes, sends_blocks
from zfx.ir.values import Phase, Role, Tier, Value
from zfx.lowering.schedule import Action, Instruction, Schedule, fused_pack, schedule


class Kind(StrEnum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    """Master weights and moments."""
    BUFFERS = "buffers"
    """Gathered weights, gradients on their way, staging and the collectives' work space."""
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"


STATE_KINDS = {
    Role.WEIGHT: Kind.WEIGHTS,
    Role.GRADIENT: Kind.GRADIENTS,
    Role.MASTER: Kind.OPTIMIZER,
    Role.MOMENT: Kind.OPTIMIZER,
}
# Autograd holds these until backward returns.
KEPT_THROUGH_BACKWARD = (ops.gradient, ops.input_gradient)
Block = tuple[Node, int]
"""One allocation: the node that makes it, and which of that node's results it is."""
TILE_BLOCK = -1
"""Stands for all that a loop holds of one tile."""
WORKSPACE_BLOCK = -2
"""Stands for what a kernel allocates for itself."""


@dataclass(frozen=True)
class Memory:
    state: dict[tuple[Kind, Tier], int]
    """What outlives a step, and gradients."""
    buffers: dict[Tier, int]
    on_device: dict[Kind, list[int]]
    """Bytes at each instruction of the three phases."""
    peak_position: int
    activations_at_peak: dict[Block, int]
    offloaded_activations: int = 0

    def at_peak(self, tier: Tier) -> dict[Kind, int]:
        """Only the device's memory varies over a step."""
        if tier is Tier.DEVICE:
            return {kind: series[self.peak_position] for kind, series in self.on_device.items()}
        others = {
            Kind.BUFFERS: self.buffers.get(tier, 0),
            Kind.ACTIVATIONS: self.offloaded_activations * (tier is Tier.CPU),
        }
        return {kind: self.state.get((kind, tier), 0) for kind in Kind} | others


def account(
    graph: Graph, schedules: Sequence[Schedule], aliases: Aliases, setting: Setting, accumulating: bool
) -> Memory:
    instructions = [instruction for schedule in schedules for instruction in schedule.instructions]
    types = _state_types(graph, setting)
    state: Counter[tuple[Kind, Tier]] = Counter()
    for value in types.values():
        state[STATE_KINDS[value.role], value.tier] += value.nbytes
    for (name, index), value in types.items():
        for spec in (spec for spec in setting.optimizer_state if spec.name == name):
            slots = setting.layout.buckets[index].slots
            floors = spec.floor_count(value.numel, len(slots)) * FLOOR_DTYPE.itemsize
            state[Kind.OPTIMIZER, Tier.CPU if value.tier is Tier.NVME else value.tier] += floors
            if spec.orthogonalized:  # What Muon leaves out is taken to have AdamW, and so one more moment.
                others = sum(slot.chunk for slot in slots if slot.name not in spec.orthogonalized)
                state[Kind.OPTIMIZER, value.tier] += others * value.dtype.itemsize
    buffers = {tier: max(plan.arena_bytes.get(tier, 0) for plan in schedules if not plan.runs_on) for tier in Tier}
    buffers[Tier.CPU] += sum(plan.arena_bytes.get(Tier.CPU, 0) for plan in schedules if plan.runs_on)
    buffers[Tier.DEVICE] += _scratch_bytes(instructions, setting)
    on_gpu = setting.cost.native_collectives
    activations, lifetimes = _activations(graph, schedules, instructions, aliases, on_gpu)
    keeps_large = not on_gpu and not dwarfs_page_faults(graph)
    on_device = {
        Kind.WEIGHTS: [state[Kind.WEIGHTS, Tier.DEVICE]] * len(instructions),
        Kind.OPTIMIZER: [state[Kind.OPTIMIZER, Tier.DEVICE]] * len(instructions),
        Kind.BUFFERS: [buffers[Tier.DEVICE]] * len(instructions),
        Kind.GRADIENTS: _gradients(instructions, types, accumulating, keeps_large),
        Kind.ACTIVATIONS: activations,
    }
    varying = list(map(operator.add, on_device[Kind.GRADIENTS], on_device[Kind.ACTIVATIONS]))
    peak = varying.index(max(varying))
    alive = {block: size for block, size, birth, death in lifetimes if birth <= peak <= death}
    offloaded = sum(value_of(node).nbytes for node in find(graph, ops.offload) if is_tensor_flight(node))
    return Memory(dict(state), buffers, on_device, peak, alive, offloaded)


def _state_types(graph: Graph, setting: Setting) -> StateTypes:
    """A frozen bucket that the step never reads is held all the same."""
    types = declared_state(graph)
    for bucket in setting.layout.buckets:
        if ("weight", bucket.index) not in types and not setting.gathers_master(bucket.index):
            numel = bucket.shard_numel if setting.shards_weights(bucket.index) else bucket.whole_numel
            types["weight", bucket.index] = Value(
                (numel,), bucket.dtype, Role.WEIGHT, tier=setting.weight_tier(bucket.index)
            )
    return types


def _scratch_bytes(instructions: list[Instruction], setting: Setting) -> int:
    """Each of the two communicating streams keeps the largest work space that it has needed."""
    largest = {gather_scratch: 0, reduce_scratch: 0}
    for node in (instruction.node for instruction in instructions):
        if node is not None and info(node).quantized:
            scratch, sets = (gather_scratch, 1) if node.target is ops.all_gather else (reduce_scratch, 2)
            largest[scratch] = max(largest[scratch], sets * quantized_bytes(node, setting))
        elif node is not None and node.target in (ops.all_gather, ops.reduce_scatter) and bucket_of(node) is not None:
            whole, scratch = (node, gather_scratch) if node.target is ops.all_gather else (node.args[0], reduce_scratch)
            numel = scratch(setting.layout.buckets[bucket_of(node) or 0], setting.cost.native_collectives)
            numel = _block_scratch(node, setting) if sends_blocks(node) else numel
            largest[scratch] = max(largest[scratch], numel * value_of(whole).dtype.itemsize)
    return sum(largest.values())


def _block_scratch(node: Node, setting: Setting) -> int:
    """A gather packs what its shard has for others. A reduction also lays out the sums, after gloo's took the terms."""
    bucket, traffic = setting.layout.buckets[bucket_of(node) or 0], block_traffic(node, setting)
    if bucket.ways == bucket.blocks and not any(near or far for near, far, _ in traffic):
        return 0
    kept = min(each.kept for each in traffic)
    if node.target is ops.all_gather:
        return bucket.shard_numel - kept
    has_terms = bucket.ways > bucket.blocks and not setting.cost.native_collectives
    return max(2 * bucket.shard_numel - kept, has_terms * bucket.block_offsets[-1])


def _gradients(instructions: list[Instruction], types: StateTypes, accumulating: bool, keeps_large: bool) -> list[int]:
    """A bucket's gradient lives from its first reduction until `zero_grad()`. Short CPU steps keep a large one."""
    growth = [0] * len(instructions)
    waiting = {bucket: value for (kind, bucket), value in types.items() if kind == "gradient"}
    # An update on its own stream keeps the last step's until forward has waited for it.
    running_on = (step.node for step in instructions if step.node and info(step.node).runs_on and not accumulating)
    lent = {bucket_of(node) or 0 for node in running_on}
    for position, instruction in enumerate(instructions):
        for returned in lent & set(lent if instruction.action is Action.FINISH else instruction.awaited_weights):
            lent.remove(returned)
            growth[0] += types["gradient", returned].nbytes
            growth[position] -= types["gradient", returned].nbytes
        if instruction.action is Action.BEGIN_REDUCTION:
            bucket = value_of(instruction.node).bucket
            if bucket in waiting and (value := waiting.pop(bucket)).tier is Tier.DEVICE:
                is_kept = accumulating or (keeps_large and value.nbytes >= SMALLEST_KEPT_GRADIENT)
                growth[0 if is_kept else position] += value.nbytes
    return list(accumulate(growth))


@functools.lru_cache(maxsize=64)
def _tile_bytes(body: Graph, on_gpu: bool) -> int:
    """The most that a loop's body holds, besides its inputs."""
    aliases = Aliases(body)
    schedules = [schedule(body, phase, aliases) for phase in Phase]
    instructions = [step for phase in schedules for step in phase.instructions]
    held, _ = _activations(body, schedules, instructions, aliases, on_gpu)
    return max(held) - held[0]


def _attention_workspace(backward: Node) -> int:
    """A GPU sums the queries' gradient in fp32, and makes that of shared keys and values for each query head."""
    query, key, value = map(value_of, operands(backward)[1:4])
    group = query.shape[1] // max(key.shape[1], 1)
    per_element = documents.WORKSPACE if "borders" in backward.kwargs else 4
    return per_element * query.numel + (group * (key.nbytes + value.nbytes) if group > 1 else 0)


def _workspace(node: Node, on_gpu: bool) -> int:
    if node.target is ATTEND_BACKWARD:  # It adds up the kernel's gradients of one piece of the queries after another.
        query, key, value = map(value_of, operands(node)[1:4])
        return query.nbytes + key.nbytes + value.nbytes + on_gpu * _attention_workspace(node)
    if node.target is documents.FIND_DOCUMENTS:
        rows, _, length, _ = value_of(operands(node)[1]).shape
        return documents.BYTES_TO_READ_A_SCORE * min(rows * length**2, documents.SCORES_AT_ONCE)
    name = name_of(node)
    return _attention_workspace(node) if on_gpu and name in ATTENTIONS and name.endswith("backward") else 0


def _activations(
    graph: Graph, schedules: Sequence[Schedule], instructions: list[Instruction], aliases: Aliases, on_gpu: bool
) -> tuple[list[int], list[tuple[Block, int, int, int]]]:
    """The bytes at each instruction, and each block with its size and its first and last instruction."""
    end_of_step = len(instructions) - 1
    start_of_backward = len(schedules[0].instructions)
    end_of_backward = start_of_backward + len(schedules[1].instructions) - 1
    blocks: dict[Node, list[Block]] = {}
    """The memory that each variable keeps alive."""
    sizes: dict[Block, int] = {}
    births: dict[Block, int] = {}
    deaths: dict[Block, int] = {}

    def create(node: Node, birth: int, death: int) -> None:
        result = info(node).result
        items = result if isinstance(result, tuple) else (result,)
        blocks[node] = [(node, index) for index in range(len(items))]
        for block, item in zip(blocks[node], items, strict=True):
            sizes[block] = sum(value.nbytes for value in tensors_in(item) if value.tier is Tier.DEVICE)
            births[block], deaths[block] = birth, death

    def keep(nodes: Sequence[Node], until: int) -> None:
        for node in nodes:
            for block in blocks.get(aliases.roots[node], ()):
                deaths[block] = max(deaths[block], until)

    for node in graph.find_nodes(op="placeholder"):
        create(node, 0, end_of_step)
    for position, instruction in enumerate(instructions):
        node = instruction.node
        if node is None or instruction.action is not Action.RUN:
            continue
        if node.target is ops.results:
            outputs = [output for output in operands(node)[0] if isinstance(output, Node)]
            keep(outputs, end_of_step)
            keep(
                [s for output in outputs if output.target is ops.deferred for s in output.all_input_nodes], end_of_step
            )
            keep(operands(node)[1], start_of_backward)
            continue
        keep(node.all_input_nodes, end_of_backward if node.target in KEPT_THROUGH_BACKWARD else position)
        if node.target is ops.wait and is_tensor_flight(flight := operands(node)[0]):
            keep(flight.all_input_nodes, position)
        if aliases.roots[node] is not node or node.target in KEPT_THROUGH_BACKWARD or fused_pack(node) is not None:
            continue
        if node.target is operator.getitem:
            source, index = operands(node)
            items = blocks.get(source, [])
            blocks[node] = items[index : index + 1] if len(items) > 1 else items
        elif node.target is ops.tangent:
            create(node, start_of_backward, end_of_backward)
        elif node.target is not ops.deferred:
            create(node, position, position)
        if node.target is ops.orthogonalize:
            sizes[node, 0] += operands(node)[0].scratch_bytes
        if node.target is ops.loop:
            tile = (node, TILE_BLOCK)
            sizes[tile], births[tile], deaths[tile] = _tile_bytes(one_tile(node)[0], on_gpu), position, position
        if workspace := _workspace(node, on_gpu):
            space = (node, WORKSPACE_BLOCK)
            sizes[space], births[space], deaths[space] = workspace, position, position

    change = [0] * (len(instructions) + 1)
    for block, size in sizes.items():
        change[births[block]] += size
        change[deaths[block] + 1] -= size
    return list(accumulate(change[:-1])), [(block, size, births[block], deaths[block]) for block, size in sizes.items()]
