"""Proves that no two streams of a lowered step touch the same memory unordered, within a phase or across phases.

It takes from a schedule only what the executor acts on: streams, events and addresses. What each node reads and writes
is derived again from the graph, so that a mistake in the scheduler can't hide itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import networkx as nx
from torch.fx import Graph, Node

from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import base_of, written_by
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


class Moment(NamedTuple):
    """One instruction, in one run of its phase."""

    run: int
    position: int


def check_races(graph: Graph, schedules: Mapping[Phase, Schedule], order: Sequence[Phase] = EVERY_SUCCESSION) -> None:
    """Raises RaceError unless running the phases in this order is safe, however the streams are delayed."""
    touches = {phase: _touches_of(plan) for phase, plan in schedules.items()}
    for phase, plan in schedules.items():
        _check_addresses(plan, touches[phase])
    plans = [schedules[phase] for phase in order if phase in schedules]
    happens_before = _happens_before(plans, touches)
    index = {moment: number for number, moment in enumerate(happens_before)}
    ancestors: dict[Moment, int] = {}  # as bit sets
    for moment in nx.topological_sort(happens_before):
        ancestors[moment] = 1 << index[moment]
        for earlier in happens_before.predecessors(moment):
            ancestors[moment] |= ancestors[earlier]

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
    history: dict[Hashable, dict[tuple[Any, ...], Moment]] = defaultdict(dict)
    for moment in happens_before:
        plan = plans[moment.run]
        instruction = plan.instructions[moment.position]
        is_border = instruction.action in (Action.START, Action.FINISH)
        is_open = behind[moment.run] and (plan.phase is Phase.FORWARD or instruction.action is Action.FINISH)
        for touch in (
            (meanwhile if is_open else by_caller) if is_border else touches[plan.phase].get(moment.position, ())
        ):
            past = history[touch.memory]
            for (start, stop, writes, _), earlier in past.items():
                conflicts = (writes or touch.writes) and start < touch.stop and touch.start < stop
                if conflicts and not ancestors[moment] >> index[earlier] & 1:
                    raise RaceError(
                        f"{_describe(plans, moment)} may {'write' if touch.writes else 'read'} {touch.memory} while "
                        f"{_describe(plans, earlier)} still {'writes' if writes else 'reads'} it: no event orders them."
                    )
            if touch.writes and (touch.start, touch.stop) == ALL:
                past.clear()
            past[touch.start, touch.stop, touch.writes, instruction.stream] = moment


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
    plan = plans[moment.run]
    instruction = plan.instructions[moment.position]
    what = f"the {instruction.action}" if instruction.node is None else instruction.node.name
    return f"{what} of {plan.phase} (on the {instruction.stream} stream)"


def _happens_before(plans: Sequence[Schedule], touches: Mapping[Phase, Mapping[int, list[Touch]]]) -> nx.DiGraph:
    """Its nodes are in the order of issue. That order itself gives no edge, since a device may lag by any amount."""
    graph: nx.DiGraph[Moment] = nx.DiGraph()
    latest: dict[StreamName, Moment] = {}
    carried: dict[int, Moment] = {}
    postponed: list[Moment] = []
    behind = _leaves_update_running(plans)
    for run, plan in enumerate(plans):
        for position, step in enumerate(plan.instructions):
            matters = step.waits or step.records or step.awaited_weights or position in touches[plan.phase]
            if step.action is Action.RUN and not matters:
                continue
            moment = Moment(run, position)
            sources = [latest[step.stream]] if step.stream in latest else []
            if step.action is Action.START and plan.phase is not Phase.FORWARD:
                sources, postponed = sources + postponed, []
            is_postponed = step.action is Action.FINISH and plan.runs_on and behind[run]
            for earlier in step.waits:
                if earlier >= position or not plan.instructions[earlier].records:
                    raise RaceError(f"{_describe(plans, moment)} waits for an event that is not recorded before it.")
                (postponed if is_postponed else sources).append(Moment(run, earlier))
            for bucket in step.awaited_weights:
                if bucket in carried:
                    sources.append(carried.pop(bucket) if step.stream is StreamName.COMPUTE else carried[bucket])
            graph.add_node(moment)
            graph.add_edges_from((source, moment) for source in sources)
            latest[step.stream] = moment
            if step.carries is not None:
                carried[step.carries] = moment
    return graph


def _touches_of(plan: Schedule) -> dict[int, list[Touch]]:
    found = {position: list(_touches(step, plan)) for position, step in enumerate(plan.instructions)}
    return {position: touches for position, touches in found.items() if touches}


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
