"""The executor: binds generated code to a model's memory and streams, and runs it in step with the other ranks."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import bucket_of, find, info, mapped_operands, op_name, operands, value_of
from zfx.ir.values import Phase, Role, StreamName, Tier
from zfx.lowering.codegen import Watcher, generate
from zfx.lowering.schedule import Action, Instruction, Schedule, schedule
from zfx.runtime.device.background import finish_updates, leave_running
from zfx.runtime.device.cpu_ops import CPU_OPS
from zfx.runtime.fusion import expecting, run_segment
from zfx.runtime.kernels.rows import add_rows
from zfx.runtime.layouts import likely_calls
from zfx.runtime.loops import bodies_on
from zfx.runtime.memory.arena import by_storage
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.memory.loan import Loan
from zfx.runtime.model_store import ModelStore
from zfx.runtime.operations import Operations
from zfx.runtime.optimizer_step import Step
from zfx.runtime.randomness import random_state, replay
from zfx.runtime.turns import Turns


class Program:
    """One phase of a rewritten graph, ready to run."""

    def __init__(
        self,
        graph: Graph,
        phase: Phase,
        store: ModelStore,
        plan: Schedule | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.phase, self.store = phase, store
        self.aliases = Aliases(graph)
        self._likely_calls = functools.partial(likely_calls, graph, phase, store.device.torch_device)
        self.schedule = plan or schedule(graph, phase, self.aliases)
        on_cpu = store.device.torch_device.type == "cpu"
        self.code = generate(graph, self.schedule, self.aliases, CPU_OPS if on_cpu else None, watcher)
        self.packed = self._slots(find(graph, ops.pack, ops.pack_rows, phase=phase))
        """The slots of each bucket that get a gradient."""
        self.slots_read = self._slots(find(graph, ops.unpack, phase=phase))
        self.turns = Turns(graph, self.schedule, store, self.packed)
        axes = self.turns.split_axes if phase is Phase.FORWARD else ()
        self._coordinates = [store.mesh.coordinate(store.world.rank, axis) for axis in axes]
        states = map(value_of, find(graph, ops.state, phase=phase))
        self._copies_host_weights = any((value.role, value.tier) == (Role.WEIGHT, Tier.CPU) for value in states)
        updates = find(graph, ops.update, phase=phase)
        self._on_update_stream = {bucket_of(node) or 0 for node in updates if info(node).runs_on}
        self._step: Step | None = None
        self.views: dict[int, list[torch.Tensor]] = {}
        """Those that the bound code holds, by their storage."""
        self._buffers: dict[Node, Buffer] = {}
        self._bound: tuple[bool, Callable[..., Any]] | None = None

    def _slot(self, node: Node) -> tuple[Node, int, int]:
        """Of a pack or an unpack: its buffer, its bucket, and the index of its parameter there."""
        buffer, name = operands(node) if node.target is ops.unpack else operands(node)[1:3]
        bucket = operands(self.aliases.root(buffer))[-1]
        return buffer, bucket, self.store.states[bucket].bucket.indices[name]

    def _slots(self, nodes: list[Node]) -> dict[int, set[int]]:
        """By bucket. A pack of None fills no slot."""
        slots: dict[int, set[int]] = {}
        for node in nodes:
            _, bucket, index = self._slot(node)
            slots.setdefault(bucket, set()).update([] if operands(node)[0] is None else [index])
        return slots

    # Running.

    def run(
        self,
        values: list[Any],
        lent: dict[str, Any],
        tangents: dict[int, Any],
        doing: str,
        last: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> Any:
        """Gives the phase's results. `last` says that the call needs no collective after these."""
        with self.store.guarded():
            if self.phase is Phase.BACKWARD:
                finish_updates()
            self.turns.announce(doing, last, sizes or {})
            with self._failing_safely(), expecting(lambda: self._likely_calls(sizes or {})):
                values += self._coordinates
                return self._call(values, lent, tangents)

    @contextlib.contextmanager
    def _failing_safely(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.turns.note_failure(error)
            if self.store.device.failure.error is None and self.store.sync.fault is None:
                self.store.device.join()  # The caller may catch the error, and run another program in the arena.
            raise

    def begin_update(self, step: Step) -> Callable[[], None]:
        """Measures the gradients, which changes nothing. Gives what does the rest, once all ranks are known to."""
        store, self._step = self.store, step
        rest = self._function()([], {}, {})

        def advance() -> Any:
            with store.guarded(), self._running():
                return next(rest, None)

        def finish() -> None:
            try:
                with store.updating():
                    if (events := advance()) is not None:
                        self._keep_operands(step)
                        leave_running(store, store.device, events)
                        if not step.may_run_on:
                            finish_updates()
                for bucket, groups in step.members.items():
                    store.states[bucket].note_change(itertools.chain(*groups.values()))
            except BaseException as error:
                store.stop(error)
                raise
            finally:
                self._step = None

        advance()
        return finish

    def _keep_operands(self, step: Step) -> None:
        """The caller may clear the gradients, or drop the model and the optimizer, while the update stream lags."""
        store, device = self.store, self.store.device
        if not (buckets := self._on_update_stream & step.members.keys()):
            return
        tensors = list(vars(step.scalars_on(device.torch_device)).values())
        for bucket in buckets:
            state, moments, gradient = store.states[bucket], step.moments[bucket], store.gradient(bucket).buffer
            assert gradient is not None
            state.loan = Loan(gradient.tensor, device, StreamName.DEVICE_UPDATE)
            tensors += [buffer.tensor for buffer in (state.master, *moments.buffers.values())]
            tensors += moments.floors.values()
        device.streams[StreamName.DEVICE_UPDATE].submit(lambda: list(map(device.hold, tensors)))

    def _function(self) -> Callable[..., Any]:
        profiling = torch_private.is_profiling()
        if self._bound is None or self._bound[0] != profiling:
            with torch.inference_mode(False):
                self._bound = (profiling, self._bind(profiling))
        return self._bound[1]

    def _call(self, *arguments: Any) -> Any:
        function = self._function()
        with self._running():
            return function(*arguments)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        profiling = torch_private.is_profiling()
        named = torch.profiler.record_function(f"zfx::{self.phase}") if profiling else contextlib.nullcontext()
        with named, torch.no_grad(), torch_private.without_autocast():
            yield
        # The caller may edit host weights next, and a GPU's copies to and from them run behind its back.
        for name in (StreamName.TO_DEVICE, StreamName.TO_HOST) if self._copies_host_weights else ():
            if (event := self.store.device.streams[name].record()) is not None:
                event.synchronize()

    def _begin_reduction(self, node: Node, bucket: int) -> None:
        gradient = self.store.gradient(bucket)
        gradient.prepare()  # Whatever can fail does so before the other ranks count on this one.
        self.turns.take(node)
        gradient.open(self.packed[bucket], is_counted=node in self.turns.kinds)

    # Binding.

    def _place(self, blocks: Mapping[Tier, torch.Tensor]) -> dict[Node, Buffer]:
        buffers = {}
        for node, offset in self.schedule.offsets.items():
            value = value_of(node)
            tensor = blocks[value.tier][offset : offset + value.nbytes].view(value.dtype)
            buffers[node] = Buffer.of(tensor, value, self.store.states[operands(node)[0]].bucket)
        return buffers

    def _take_memory(self) -> None:
        arena = self.store.update_arena if self.schedule.runs_on else self.store.arena
        self._buffers = self._place({tier: arena.block(tier, size) for tier, size in self.schedule.arena_bytes.items()})
        arena.tenants.add(self)

    def _bind(self, profiling: bool) -> Callable[..., Any]:
        store, device = self.store, self.store.device.torch_device
        self._take_memory()
        names: dict[str, Any] = self.code.constants | {str(name): each for name, each in store.device.streams.items()}
        names |= {"await_weights": store.await_weights, "fused": run_segment, "add_rows": add_rows}
        names |= {"zeros": lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device)}
        names |= {"random_state": random_state, "replay": replay} | bodies_on(device)
        for name, node in self.code.views.items():
            if node.target in (ops.unpack, ops.pack, ops.pack_rows):
                buffer, bucket, index = self._slot(node)
                home, flat = store.states[bucket].bucket, self._operand(buffer)().tensor
                names[name] = (
                    home.block_view(flat, index) if value_of(buffer).is_block else home.slots[index].view(flat)
                )
            else:
                args, kwargs = mapped_operands(node, lambda source: names[f"v_{source.name}"])
                names[name] = node.target(*args, **kwargs)  # type: ignore[operator]
        self.views = by_storage(names[name] for name in self.code.views)
        for name, instruction in self.code.operations.items():
            assert instruction.node is not None
            operation = self._operation(instruction, instruction.node)
            label = f"zfx::{op_name(instruction.node)} {info(instruction.node).module}".strip()
            names[name] = _named(label, operation) if profiling and instruction.action is Action.RUN else operation
        return self.code.procedure.bind(names)

    def unbind(self) -> None:
        self._bound, self._buffers, self.views = None, {}, {}

    def _temporary(self, root: Node) -> Callable[[], Buffer]:
        fixed = self._buffers[root]
        return lambda: fixed

    def _operand(self, node: Node) -> Callable[[], Buffer]:
        root, own = self.aliases.root(node), value_of(node).span
        if root.target is ops.allocate:
            whole = self._temporary(root)
            return (lambda: whole().piece(own)) if own else whole
        kind, bucket = operands(root)
        state, value = self.store.states[bucket], value_of(root).but(in_flight=False)
        declared = state.moment_type(value.dtype) if value.role is Role.MOMENT else state.types.get(kind)
        if declared != value:
            raise ZfxError(f"A pass made the {kind} of {state.bucket.label} {value_of(root)}, but it is {declared}.")
        span = own or state.tables.everything
        if value.role is Role.GRADIENT:
            return lambda: state.gradient.buffer.piece(span)
        if value.role is Role.MOMENT:
            return lambda: self._step.moment(bucket, kind).piece(span)  # type: ignore[union-attr]
        fixed = getattr(state, kind).piece(span)
        return lambda: fixed

    def _operation(self, instruction: Instruction, node: Node) -> Callable[..., Any]:
        bucket = bucket_of(node)
        if instruction.action is Action.BEGIN_REDUCTION:
            return functools.partial(self._begin_reduction, node, bucket or 0)
        operations = Operations(instruction, self.store, self.aliases, self._operand, lambda: self._step)  # type: ignore[arg-type, return-value]
        if instruction.action is Action.BEGIN_EXCHANGE:
            return operations.begin_exchange
        issue = operations.bind()
        if self.phase is Phase.UPDATE and bucket is not None:
            return lambda: issue() if self._step is None or bucket in self._step.members else None
        if node not in self.turns.taken or self.turns.kinds[node].reduces:
            return issue

        def in_turn(*exchange: Any) -> None:
            self.turns.take(node)
            issue(*exchange)

        return in_turn


def _named(label: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    def run(*values: Any) -> Any:
        with torch.profiler.record_function(label):
            return operation(*values)

    return run
