"""One step's memory, traffic and time, read off its rewritten graph."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import info, is_inner_exchange, op_name, value_of
from zfx.ir.setting import Setting
from zfx.ir.values import Phase, Tier
from zfx.lowering.schedule import Action, Schedule, schedule
from zfx.planning.simulate.memory import Kind, Memory, account
from zfx.planning.simulate.timeline import Timeline, is_skipped, play
from zfx.planning.simulate.work import bytes_moved


class Traffic(NamedTuple):
    operations: int
    nbytes: int


@dataclass(frozen=True)
class Simulation:
    """All figures are for one rank, and one forward, backward and update."""

    memory: Memory
    timeline: Timeline
    collectives: dict[str, Traffic]
    """By op name, and for those on activations by axis too."""
    transfers: dict[tuple[Tier, Tier], Traffic]
    """By source and target."""

    @property
    def peak_bytes(self) -> int:
        """On the device."""
        return self.peak_bytes_in(Tier.DEVICE)

    def peak_bytes_in(self, tier: Tier) -> int:
        return sum(self.memory.at_peak(tier).values())

    @property
    def state_bytes(self) -> int:
        """Weights, gradients, masters and moments, in all tiers."""
        return sum(self.memory.state.values())

    @property
    def wire_bytes(self) -> int:
        return sum(traffic.nbytes for traffic in self.collectives.values())

    @property
    def seconds(self) -> float:
        return self.timeline.phases[Phase.UPDATE][1]

    @property
    def exposed_seconds(self) -> float:
        """How long compute waits for collectives, transfers and the host."""
        return sum(self.timeline.stalls.values())

    def memory_over_time(self) -> list[tuple[float, dict[Kind, int]]]:
        """The device's memory, each time it changes."""
        samples = zip(self.timeline.clock, zip(*self.memory.on_device.values(), strict=True), strict=True)
        firsts = (next(run) for _, run in groupby(samples, key=lambda sample: sample[1]))
        return [(time, dict(zip(self.memory.on_device, held, strict=True))) for time, held in firsts]


def simulate(graph: Graph, setting: Setting, *, accumulating: bool = False) -> Simulation:
    """`graph` has been through all passes. `accumulating` says that gradients of an earlier backward are held."""
    aliases = Aliases(graph)
    schedules = [schedule(graph, phase, aliases) for phase in Phase]
    memory = account(graph, schedules, aliases, setting, accumulating)
    return Simulation(memory, play(schedules, setting, accumulating), *_traffic(schedules, setting, accumulating))


def _traffic(
    schedules: list[Schedule], setting: Setting, accumulating: bool
) -> tuple[dict[str, Traffic], dict[tuple[Tier, Tier], Traffic]]:
    collectives: dict[str, Traffic] = {}
    transfers: dict[tuple[Tier, Tier], Traffic] = {}
    for phase in schedules:
        for instruction in phase.instructions:
            node = instruction.node
            if node is None or node.target not in ops.ASYNCHRONOUS or instruction.action is not Action.RUN:
                continue
            if node.target is ops.all_reduce and phase.phase is Phase.UPDATE:  # the two numbers of the norm
                continue
            if node.target in ops.COLLECTIVES:
                axis = f" along {info(node).axes[0]}" if is_inner_exchange(node) else ""
                _count(collectives, op_name(node) + axis, bytes_moved(node, setting))
            elif not is_skipped(node, phase.phase, accumulating):
                _count(transfers, (value_of(node.args[0]).tier, value_of(node).tier), bytes_moved(node, setting))
    return collectives, transfers


def _count(totals: dict, key: object, nbytes: int) -> None:
    before = totals.get(key, Traffic(0, 0))
    totals[key] = Traffic(before.operations + 1, before.nbytes + nbytes)
