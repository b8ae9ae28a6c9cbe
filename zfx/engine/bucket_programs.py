"""Gathers and reductions for eager code, and for a rank that serves others.

The passes rewrite a step without compute, and each program is one bucket's nodes from one phase of it. So there is no
second way to gather, reduce, offload or cast.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.graph import Cursor, bucket_of, find, operands, phase_of, value_of
from zfx.ir.setting import Accumulation, Setting
from zfx.ir.skeleton import empty_graph, skeleton
from zfx.ir.values import Phase, Role, Tier
from zfx.lowering.schedule import schedule
from zfx.passes.parallel.blocks import hold_blocks, whole_buffers
from zfx.passes.zero.no_sync import holds_local_sums
from zfx.pipeline import OPTIONAL, built_in_passes, rewrite
from zfx.runtime.comm.requests import Kind, Request, slots_digest
from zfx.runtime.device.background import finish_updates
from zfx.runtime.device.streams import Event
from zfx.runtime.executor import Program
from zfx.runtime.memory.arena import new_block
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.model_store import ModelStore
from zfx.runtime.operations import describe
from zfx.runtime.optimizer_step import Measurement, Members

MOST_IN_FLIGHT = 2
ACCUMULATIONS = {
    Kind.REDUCE: Accumulation.SYNCED,
    Kind.REDUCE_LOCAL: Accumulation.LOCAL,
    Kind.REDUCE_HELD: Accumulation.FINAL,
}


class Launch(NamedTuple):
    """One run of a program. Keep it until compute has waited for its events."""

    buffers: dict[Node, Buffer]
    events: list[Event | None]

    @property
    def whole(self) -> torch.Tensor:
        """What is gathered, or is to be reduced."""
        return next(iter(self.buffers.values())).tensor


class BucketProgram(Program):
    """It may run in the middle of another program, so each run has memory of its own. Its caller takes the turn."""

    def __init__(self, graph: Graph, phase: Phase, store: ModelStore) -> None:
        plan = schedule(graph, phase)
        # Two runs would read and write the same sums on different streams.
        self._runs_alone = phase is Phase.BACKWARD and bool(find(graph, *ops.TRANSFERS))
        if phase is not Phase.UPDATE and not self._runs_alone:
            plan.instructions[-1].waits.clear()  # Compute waits for the launch's events instead.
        super().__init__(graph, phase, store, plan)
        self.kind = next(iter(self.turns.kinds.values()), None)
        self.doing = next((describe(node, store) for node in find(graph, *ops.COLLECTIVES)), "")
        self.turns.taken.clear()
        self._streams = {instruction.stream for instruction in self.schedule.instructions if instruction.extents}

    def prepare(self) -> Launch:
        sizes, device = self.schedule.arena_bytes, self.store.device
        self._function()
        with torch.inference_mode(False):
            buffers = self._place({tier: new_block(device, tier, size) for tier, size in sizes.items()})
        return Launch({node: buffers[node] for node in sorted(buffers)}, [])

    def launch(self, launch: Launch) -> Launch:
        device, self._buffers = self.store.device, launch.buffers
        try:
            if self._runs_alone:
                device.join()
            self._call([], {}, {})
        except BaseException as error:
            self.store.sync.give_up(error)  # It has had its turn.
            raise
        finally:
            self._buffers = {}
        launch.events.extend(device.streams[name].record() for name in self._streams)
        return launch

    def measure(self, members: Members) -> torch.Tensor:
        self._step = Measurement(self.store, members)  # type: ignore[assignment]
        with self.store.guarded(), self._running():
            return next(self._function()([], {}, {}))

    def _take_memory(self) -> None:
        """Each run brings its own."""

    def _temporary(self, root: Node) -> Callable[[], Buffer]:
        return lambda: self._buffers[root]

    def _begin_reduction(self, node: Node, bucket: int) -> None:
        """Its caller knows the slots."""


class BucketPrograms:
    def __init__(self, store: ModelStore, setting: Setting) -> None:
        self.store = store
        self.synchronizes = True
        self.in_backward = False
        self._in_flight: list[Launch] = []
        self.use(setting)
        store.sync.servers[store.id] = self

    def use(self, setting: Setting) -> None:
        self._setting = setting.but(optimizer_state=(), strategy=replace(setting.strategy, splits=False))
        self._steps: dict[tuple[Accumulation, bool, bool], dict[tuple[Phase, int | None], list[Node]]] = {}
        self._programs: dict[tuple[Phase, int | None, Accumulation, bool, bool], BucketProgram] = {}

    # Compiling.

    def _program(
        self,
        phase: Phase,
        bucket: int | None,
        way: Accumulation = Accumulation.SYNCED,
        exact: bool = False,
        is_block: bool = False,
    ) -> BucketProgram:
        if (key := (phase, bucket, way, exact, is_block)) not in self._programs:
            graph, end = empty_graph()
            Cursor(end, Phase.FORWARD).add(ops.results, [], [])
            cursor, copies = Cursor(end, phase), dict[Node, Any]()
            for node in self._nodes(way, exact, is_block).get((phase, bucket), ()):
                if node.target is ops.update:
                    copies[node] = copies[operands(node)[0]]
                elif _belongs(node) and (bucket is None or all(source in copies for source in node.all_input_nodes)):
                    copies[node] = cursor.copy(node, copies.get)
            if phase is Phase.UPDATE and bucket is not None:
                self._complete_refresh(cursor, bucket)
            self._programs[key] = BucketProgram(graph, phase, self.store)
        return self._programs[key]

    def _nodes(self, way: Accumulation, exact: bool, is_block: bool) -> dict[tuple[Phase, int | None], list[Node]]:
        if (way, exact, is_block) not in self._steps:
            options = replace(self._setting.options, quantize_traffic=False) if exact else self._setting.options
            setting, nodes = self._setting.but(accumulation=way, options=options), dict[Any, list[Node]]()
            passes = {name: each for name, each in built_in_passes(setting).items() if name not in OPTIONAL}
            graph = rewrite(skeleton(setting.layout), setting, passes)
            for origin, buffers in whole_buffers(graph, setting).items() if is_block else ():
                hold_blocks(buffers, setting.layout.buckets[operands(origin)[0]], setting)
            for node in graph.nodes:
                if node.op == "call_function":
                    nodes.setdefault((phase_of(node), bucket_of(_subject(node))), []).append(node)
            self._steps[way, exact, is_block] = nodes
        return self._steps[way, exact, is_block]

    def _complete_refresh(self, cursor: Cursor, bucket: int) -> None:
        """A frozen bucket has no update from which to take its gather."""
        state = self.store.states[bucket]
        if not state.bucket.trainable and state.is_shared:
            whole = cursor.state("weight", state.types["weight"])
            cursor.start(ops.all_gather, cursor.piece(whole, *state.tables.everything), whole)

    def _keep(self, launch: Launch, at_most: int = MOST_IN_FLIGHT) -> None:
        self._in_flight.append(launch)
        while len(self._in_flight) > at_most:
            self.wait(self._in_flight.pop(0))

    def wait(self, launch: Launch) -> None:
        for event in launch.events:
            self.store.device.compute.wait(event)

    def await_launches(self) -> None:
        while self._in_flight:
            self.wait(self._in_flight.pop())

    # Weights.

    def gather(self, bucket: int, kind: Kind | None, exact: bool = False) -> Launch:
        """Starts gathering a bucket into new memory. Without a `kind`, it is another rank's turn."""
        exact = exact and self._setting.options.quantizes("weights")
        program = self._program(Phase.FORWARD, bucket, exact=exact)
        launch = program.prepare()
        if kind is not None:
            self.store.sync.take_turn(
                Request(Kind.GATHER_EXACTLY if exact else kind, self.store.id, bucket), program.doing
            )
        return program.launch(launch)

    def refresh(self, bucket: int) -> None:
        """Derives the working weights from the master. If they are shared, all ranks do."""
        state = self.store.states[bucket]
        finish_updates()
        self.store.await_weights(bucket)
        state.release_pages()
        if state.master is not state.weight or state.is_shared:
            program = self._program(Phase.UPDATE, bucket)
            program.launch(program.prepare())
        state.note_change(state.edited_slots())
        state.mark_current()

    # Gradients.

    def can_hold(self, bucket: int) -> bool:
        return holds_local_sums(self.store.gradient(bucket).value, self._setting)

    def accumulation(self) -> Accumulation:
        """For a backward that begins now."""
        gradients = self.store.gradients()
        if not self.synchronizes and any(self.can_hold(gradient.state.bucket.index) for gradient in gradients):
            return Accumulation.LOCAL
        for gradient in (gradient for gradient in gradients if gradient.holds_local_sums):
            gradient.follow_user()
        return Accumulation.FINAL if any(gradient.holds_local_sums for gradient in gradients) else Accumulation.SYNCED

    def needs_others(self) -> bool:
        """Whether a backward that begins now reduces anything."""
        gradients = () if self.synchronizes else self.store.gradients()
        return self.synchronizes or not all(g.has_all_rows and self.can_hold(g.state.bucket.index) for g in gradients)

    def reduce(self, bucket: int, gradients: Mapping[int, torch.Tensor], way: Accumulation | None = None) -> None:
        """Starts averaging this rank's gradients, which come by slot."""
        gradient = self.store.gradient(bucket)
        gradient.prepare()
        if way is None:
            way = Accumulation.FINAL if gradient.holds_local_sums else Accumulation.SYNCED
            way = way if self.synchronizes or not self.can_hold(bucket) else Accumulation.LOCAL
        program, launch = self._pack(bucket, gradients, way)
        if program.kind is not None:
            slots = gradients.keys() | (gradient.used if program.kind is Kind.REDUCE_HELD else set())
            request = Request(program.kind, self.store.id, bucket, slots_digest(slots))
            self.store.sync.take_turn(request, program.doing, slots)
        gradient.open(set(gradients), is_counted=program.kind is not None)
        self._keep(program.launch(launch))

    def _pack(
        self, bucket: int, gradients: Mapping[int, torch.Tensor], way: Accumulation
    ) -> tuple[BucketProgram, Launch]:
        program = self._program(Phase.BACKWARD, bucket, way)
        launch = program.prepare()
        for index, slot in enumerate(self.store.states[bucket].bucket.slots):
            place = slot.view(launch.whole)
            place.copy_(gradients[index]) if index in gradients else place.zero_()
        return program, launch

    def reduce_local_sums(self) -> None:
        """Completes what backward passes under no_sync left behind."""
        for gradient in reversed(self.store.gradients()):
            if gradient.holds_local_sums:
                self.reduce(gradient.state.bucket.index, {}, Accumulation.FINAL)

    def show_gradients(self) -> None:
        self.await_launches()
        # Otherwise the next round tells which slots have a gradient, and `settle` comes here again.
        for gradient in () if self.store.sync.is_unsettled else self.store.gradients():
            gradient.close()

    def measure(self, members: Members) -> tuple[torch.Tensor, torch.Tensor]:
        """The global squared norm of some gradients, and whether any at all has overflowed. All ranks call it."""
        totals = self._program(Phase.UPDATE, None).measure(members)
        return totals[0], ~totals[1].isfinite()

    # Serving.

    def serve(self, request: Request) -> None:
        bucket = request.bucket
        if request.kind is Kind.NORM:
            self.measure({})
        elif request.kind is Kind.REFRESH:
            self._serve_refresh(bucket)
        elif request.is_block and not request.kind.reduces:
            program = self._program(Phase.FORWARD, bucket, is_block=True)
            self._keep(program.launch(program.prepare()))
        elif not request.kind.reduces:
            self._keep(self.gather(bucket, None, exact=request.kind is Kind.GATHER_EXACTLY))
        else:
            gradient = self.store.gradient(bucket)
            gradient.open(set(), is_counted=True)
            if request.kind is Kind.REDUCE_HELD:
                self.store.sync.bring(request, gradient.used)
            program = self._program(
                Phase.BACKWARD, bucket, ACCUMULATIONS[request.kind], is_block=bool(request.is_block)
            )
            launch = program.prepare()
            launch.whole.zero_()
            self._keep(program.launch(launch))

    def settle(self, brought: Iterable[tuple[int, set[int]]]) -> None:
        for bucket, slots in brought:
            self.store.gradient(bucket).used |= slots
        if not self.in_backward:
            self.show_gradients()

    def _serve_refresh(self, bucket: int) -> None:
        """This rank may be past its forward, which stays valid if the other has only put the same weights back."""
        state = self.store.states[bucket]
        self.store.await_weights(bucket)
        before = None if state.was_edited() else state.weight.tensor.clone()
        stamps = state.generation, dict(state.stepped)
        self.refresh(bucket)
        self.store.await_weights(bucket)
        if before is not None and state.holds(before):
            state.generation, state.stepped = stamps


def _subject(node: Node) -> Node:
    return operands(node)[0] if node.target is ops.discard else node


def _belongs(node: Node) -> bool:
    """Forward gives a gather, backward a reduction, and the update the norm or a refresh."""
    phase = phase_of(node)
    if bucket_of(_subject(node)) is None:
        return phase is Phase.UPDATE
    role, tier = value_of(_subject(node)).role, value_of(_subject(node)).tier
    if phase is Phase.FORWARD:
        return node.target is not ops.discard or tier is not Tier.DEVICE
    if phase is Phase.BACKWARD:
        return role is Role.GRADIENT
    return role is not Role.GRADIENT and not (node.target is ops.offload and role is Role.MASTER)
