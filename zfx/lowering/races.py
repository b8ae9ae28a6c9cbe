"""Proves that no two streams of a lowered step touch the same memory unordered, within a phase or across phases.

It takes from a schedule only what the executor acts on: streams, events and addresses. What each node reads and writes
is derived again from the graph, so that a mistake in the scheduler can't hide itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import base_of, buffer_users, written_by
from zfx.ir.graph import find, op_name, operands, value_of
from zfx.ir.values import Form, Phase, Role, StreamName
from zfx.lowering.schedule import Action, Instruction, Schedule, fused_cast, fused_pack, only_views

EVERY_SUCCESSION = tuple({phase[0]: phase for phase in Phase}[letter] for letter in "uufufbuffbbfbu")
"""Each phase after each that may precede it. A backward never follows an update of the weights that it reads."""
NAMES_MEMORY = (ops.state, ops.allocate, ops.discard, ops.piece, ops.wait)
WRITTEN_OPERANDS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((ops.all_gather, *ops.TRANSFERS, ops.accumulate, ops.cast, ops.pack, ops.pack_rows), (1,)),
    **dict.fromkeys(ops.REDUCTIONS, (0, 1)),  # The partial sums are work space.
    ops.accumulate_locally: (1,),
    ops.rescale: (0,),
    ops.update: (0, 2),
    **dict.fromkeys((ops.directions, ops.descend), (2,)),
}
ALL = (0, float("inf"))


class RaceError(ZfxError):
    """A schedule is wrong. This is a fault in zfx, or in a custom pass."""


class Touch(NamedTuple):
    memory: Hashable
    start: float
    stop: float
    writes: bool
    buffer: Node | None = None


Moment = tuple[int, int]
"""A run of a phase, and the position of one of its instructions."""
Clock = dict[StreamName, Moment]
"""A stream runs in order, so its last moment that happens before another stands for all of its earlier ones."""
NEVER: Moment = (-1, -1)


def check_races(graph: Graph, schedules: Mapping[Phase, Schedule], order: Sequence[Phase] = EVERY_SUCCESSION) -> None:
    """Raises RaceError unless running the phases in this order is safe, however the streams are delayed."""
    suspects = _may_touch(graph)
    touches = {phase: _touches_of(plan, suspects) for phase, plan in schedules.items()}
    for phase, plan in schedules.items():
        _check_addresses(plan, touches[phase])
    plans = [schedules[phase] for phase in order if phase in schedules]

    # Between phases the caller may run anything on the compute stream, such as another program in the same arenas.
    gathered = {operands(node) for node in find(graph, ops.state) if _is_whole_weight(node)}
    memories = {touch.memory for phase in touches.values() for listed in phase.values() for touch in listed}
    by_caller = [Touch(memory, *ALL, True) for memory in memories - gathered]
    # What an update still works on, the caller touches only after it has waited for all of it.
    busy = {
        touch.memory
        for plan in (plan for plan in schedules.values() if plan.runs_on)
        for position, listed in touches[plan.phase].items()
        for touch in listed
        if plan.instructions[position].stream is not StreamName.COMPUTE
    }
    meanwhile, behind = [touch for touch in by_caller if touch.memory not in busy], _leaves_update_running(plans)
    history: dict[Hashable, dict[tuple[float, float, bool, StreamName], Moment]] = defaultdict(dict)
    for moment, instruction, clock in _clocks(plans, touches):
        run, position = moment
        plan = plans[run]
        if instruction.action is Action.START or instruction.action is Action.FINISH:
            is_open = behind[run] and (plan.phase is Phase.FORWARD or instruction.action is Action.FINISH)
            touched = meanwhile if is_open else by_caller
        else:
            touched = touches[plan.phase].get(position, [])
        for memory, start, stop, writes, _ in touched:
            past = history[memory]
            for (first, last, wrote, stream), earlier in past.items():
                if (writes or wrote) and first < stop and start < last and clock.get(stream, NEVER) < earlier:
                    raise RaceError(
                        f"{_describe(plans, moment)} may {'write' if writes else 'read'} {memory} while "
                        f"{_describe(plans, earlier)} still {'writes' if wrote else 'reads'} it: no event orders them."
                    )
            if writes and (start, stop) == ALL:
                past.clear()
            past[start, stop, writes, instruction.stream] = moment


def _leaves_update_running(plans: Sequence[Schedule]) -> list[bool]:
    """For each run: whether it is an update that a forward overlaps, or such a forward."""
    flags: list[bool] = []
    for plan, following in zip(plans, [*plans[1:], None], strict=False):
        starts = plan.runs_on and following is not None and following.phase is Phase.FORWARD
        flags.append(starts or (plan.phase is Phase.FORWARD and flags[-1:] == [True]))
    return flags


def _is_whole_weight(state: Node) -> bool:
    return (value_of(state).role, value_of(state).form) == (Role.WEIGHT, Form.WHOLE)


def _describe(plans: Sequence[Schedule], moment: Moment) -> str:
    plan = plans[moment[0]]
    instruction = plan.instructions[moment[1]]
    what = f"the {instruction.action}" if instruction.node is None else instruction.node.name
    return f"{what} of {plan.phase} (on the {instruction.stream} stream)"


def _clocks(
    plans: Sequence[Schedule], touches: Mapping[Phase, Mapping[int, list[Touch]]]
) -> Iterator[tuple[Moment, Instruction, Clock]]:
    """In the order of issue. That order itself proves nothing, since a device may lag by any amount."""
    clocks: dict[StreamName, Clock] = defaultdict(dict)
    carried: dict[int, Clock] = {}
    postponed: list[Clock] = []
    behind = _leaves_update_running(plans)
    distinct = {plan.phase: plan for plan in plans}
    steps = {phase: _steps_that_matter(plan, touches[phase]) for phase, plan in distinct.items()}
    for run, plan in enumerate(plans):
        events: dict[int, Clock] = {}
        for position, step in steps[plan.phase]:
            moment, clock = (run, position), clocks[step.stream]
            sources: list[Clock] = []
            if postponed and step.action is Action.START and plan.phase is not Phase.FORWARD:
                sources, postponed = postponed, []
            for earlier in step.waits:
                if earlier not in events:
                    raise RaceError(f"{_describe(plans, moment)} waits for an event that is not recorded before it.")
                is_postponed = plan.runs_on and behind[run] and step.action is Action.FINISH
                (postponed if is_postponed else sources).append(events[earlier])
            for bucket in step.awaited_weights:
                if bucket in carried:
                    sources.append(carried.pop(bucket) if step.stream is StreamName.COMPUTE else carried[bucket])
            for source in sources:
                for stream, latest in source.items():
                    clock[stream] = max(latest, clock.get(stream, NEVER))
            clock[step.stream] = moment
            if step.records:
                events[position] = dict(clock)
            if step.carries is not None:
                carried[step.carries] = dict(clock)
            yield moment, step, clock


def _steps_that_matter(plan: Schedule, touches: Mapping[int, list[Touch]]) -> list[tuple[int, Instruction]]:
    return [
        (position, step)
        for position, step in enumerate(plan.instructions)
        if position in touches or step.waits or step.records or step.awaited_weights or step.action is not Action.RUN
    ]


def _may_touch(graph: Graph) -> set[Node]:
    """All nodes but the compute that has only activations for operands."""
    found = buffer_users(graph).union(find(graph, *ops.ASYNCHRONOUS, ops.wait, ops.grad_norm, ops.update))
    return found.union(pack.prev for pack in find(graph, ops.pack))  # A matmul may write into the bucket itself.


def _touches_of(plan: Schedule, suspects: set[Node]) -> dict[int, list[Touch]]:
    steps = ((position, step) for position, step in enumerate(plan.instructions) if step.node in suspects)
    return {position: touches for position, step in steps if (touches := list(_touches(step, plan)))}


def _touches(instruction: Instruction, plan: Schedule) -> Iterator[Touch]:
    node = instruction.node
    flight = node and (operands(node)[0] if node.target is ops.wait else node)
    if flight and flight.target in ops.ASYNCHRONOUS and value_of(flight).bucket is None:
        yield Touch(f"what {flight.name} gives", *ALL, flight is node)
    if node is None or node.target in NAMES_MEMORY or only_views(node):
        return
    if instruction.action is Action.BEGIN_REDUCTION:  # It may allocate the gradient, or copy the user's into it.
        yield Touch(("gradient", value_of(node).bucket), *ALL, True)
        return
    if node.target in (ops.grad_norm, ops.update):
        yield Touch("the clip factor", *ALL, node.target is ops.grad_norm)
    # One kernel may do the work of two nodes.
    second = fused_cast(node) if node.target is ops.update else fused_pack(node)
    for doer in (node, second) if second else (node,):
        written = written_by(doer)
        for place in WRITTEN_OPERANDS.get(doer.target, ()):
            operand = operands(doer)[place]
            written += operand if isinstance(operand, list | tuple) else [operand]
        for operand in doer.all_input_nodes:
            if (touch := _touch(operand, operand in written, doer, plan)) is not None:
                yield touch


def _touch(operand: Node, writes: bool, user: Node, plan: Schedule) -> Touch | None:
    root, span = operand, None
    while (base := base_of(root)) is not None:
        span = span or (operands(root)[1:] if root.target is ops.piece else None)
        root = base
    if root.target is ops.state:
        first, last = span or ALL
        return Touch(operands(root), first, last, writes)
    if root.target is not ops.allocate:
        return None
    if root not in plan.offsets:
        raise RaceError(f"{user.name} uses {root.name} from an earlier phase, whose memory others have reused.")
    value, start = value_of(root), plan.offsets[root]
    stop = start + value.nbytes
    if stop > plan.arena_bytes[value.tier]:
        raise RaceError(f"{root.name} ends beyond the {value.tier} arena.")
    if span is not None and value.span is not None:
        start, stop = (start + (bound - value.span[0]) * value.dtype.itemsize for bound in span)
    return Touch(f"the {value.tier} arena" + " of the update" * plan.runs_on, start, stop, writes, root)


def _check_addresses(plan: Schedule, touches: Mapping[int, list[Touch]]) -> None:
    """Ordered or not, a buffer must not be written over between its first use and its last."""
    uses: dict[Node, list[int]] = defaultdict(list)
    for position, listed in touches.items():
        for touch in listed:
            if touch.buffer is not None:
                uses[touch.buffer].append(position)
    alive: list[Node] = []
    for buffer, positions in uses.items():
        alive = [other for other in alive if uses[other][-1] >= positions[0]]
        for other in alive:
            first, second = sorted((buffer, other), key=plan.offsets.__getitem__)
            overlaps = plan.offsets[second] < plan.offsets[first] + value_of(first).nbytes
            if overlaps and value_of(first).tier is value_of(second).tier:
                user: Any = plan.instructions[positions[0]].node
                raise RaceError(f"{op_name(user)} uses {buffer.name} at the address of {other.name}, which is in use.")
        alive.append(buffer)
