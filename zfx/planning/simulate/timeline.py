"""Plays a step's instructions on their streams, under the events that lowering derived."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.graph import value_of
from zfx.ir.setting import Setting
from zfx.ir.values import Phase, Role, StreamName, Tier
from zfx.lowering.schedule import Action, Schedule
from zfx.planning.simulate.work import seconds_of

COMPUTE = StreamName.COMPUTE
# Streams that take turns on one piece of hardware.
LINK = dict.fromkeys((StreamName.GATHER, StreamName.REDUCE), "link")
KERNELS = {StreamName.DEVICE_UPDATE: COMPUTE}  # What a GPU gains by running both at once has not been measured.
ON_DISK = (StreamName.READ, StreamName.UPDATE_READ, StreamName.WRITE)


class Task(NamedTuple):
    """One node's time on a stream, in seconds from the start of forward."""

    node: Node
    start: float
    stop: float


@dataclass(frozen=True)
class Timeline:
    tasks: dict[StreamName, list[Task]]
    phases: dict[Phase, tuple[float, float]]
    stalls: dict[StreamName, float]
    """How long compute stands still for each other stream."""
    clock: list[float]
    """When compute reaches each instruction of the three phases."""


def is_skipped(node: Node, phase: Phase, accumulating: bool) -> bool:
    """A step's first backward overwrites the sum on disk without reading it."""
    if accumulating or phase is not Phase.BACKWARD or node.target is not ops.prefetch:
        return False
    source = value_of(node.args[0])
    return (source.role, source.tier) == (Role.GRADIENT, Tier.NVME)


def play(schedules: Sequence[Schedule], setting: Setting, accumulating: bool) -> Timeline:
    """A step in the middle of training: what is left of the update before it runs on behind its forward."""
    player = _Player(setting, accumulating)
    player.play(schedules[-1])
    player.start_counting()
    phases = {schedule.phase: player.play(schedule) for schedule in schedules}
    end = phases[Phase.UPDATE][1]
    tasks = {
        stream: [Task(node, start, min(stop, end)) for node, start, stop in player.tasks[stream] if start < end]
        for stream in StreamName
    }
    return Timeline({stream: run for stream, run in tasks.items() if run}, phases, dict(player.stalls), player.clock)


class _Player:
    def __init__(self, setting: Setting, accumulating: bool) -> None:
        self.setting, self.accumulating = setting, accumulating
        self.free: dict[str, float] = defaultdict(float)
        """When each stream, and each shared piece of hardware, has finished what it was given."""
        self.weights_ready: dict[int, tuple[float, StreamName]] = defaultdict(lambda: (0.0, StreamName.GATHER))
        self.postponed: list[tuple[float, StreamName]] = []
        self.tasks: dict[StreamName, list[Task]] = defaultdict(list)
        self.stalls: dict[StreamName, float] = defaultdict(float)
        self.clock: list[float] = []

    def start_counting(self) -> None:
        """Makes now the origin, and forgets all but the work that is still under way."""
        now = self.free[COMPUTE]
        self.free.update({name: time - now for name, time in self.free.items()})
        self.weights_ready.update({bucket: (time - now, on) for bucket, (time, on) in self.weights_ready.items()})
        self.postponed = [(time - now, on) for time, on in self.postponed]
        for tasks in self.tasks.values():
            tasks[:] = [Task(node, max(start - now, 0.0), stop - now) for node, start, stop in tasks if stop > now]
        self.stalls.clear()
        self.clock.clear()

    def play(self, schedule: Schedule) -> tuple[float, float]:
        free, instructions = self.free, schedule.instructions
        began = free[COMPUTE]
        done: list[float] = []
        # Forward's reads slip in between those of an update that runs on.
        shared = LINK | KERNELS | dict.fromkeys(ON_DISK, "disk, for the update" if schedule.runs_on else "disk")
        for instruction in instructions:
            stream, node = instruction.stream, instruction.node
            # Work is issued in program order, so none starts before compute has come to it.
            self.clock.append(free[COMPUTE])
            start = max(free[stream], free[COMPUTE], free[shared.get(stream, stream)])
            events = [(done[earlier], instructions[earlier].stream) for earlier in instruction.waits]
            events += [self.weights_ready[bucket] for bucket in instruction.awaited_weights]
            if instruction.action is Action.FINISH and schedule.runs_on:
                events, self.postponed = [], events
            elif instruction.action is Action.START and schedule.phase is not Phase.FORWARD:
                events, self.postponed = self.postponed, []
            if events:
                latest, cause = max(events)
                is_blocking = schedule.runs_on and stream is StreamName.GATHER and self.setting.cost.native_collectives
                if is_blocking and latest > free[COMPUTE]:  # Only the caller's thread may issue NCCL's work.
                    self.stalls[cause] += latest - free[COMPUTE]
                    free[COMPUTE] = latest
                if latest > start and stream is COMPUTE:
                    self.stalls[cause] += latest - start
                start = max(start, latest)
            stop = start
            runs = node is not None and instruction.action is Action.RUN
            if runs and node and not is_skipped(node, schedule.phase, self.accumulating):
                stop += seconds_of(node, self.setting)
                if stop > start:
                    self.tasks[stream].append(Task(node, start, stop))
            free[stream] = free[shared.get(stream, stream)] = stop
            if instruction.carries is not None:
                self.weights_ready[instruction.carries] = (stop, stream)
            done.append(stop)
        return began, free[COMPUTE]
