"""The executor: binds generated code to a store's memory and streams, and runs it."""

import contextlib
import functools
import itertools
import linecache
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.ir import ops
from zfx.ir.effects import Aliases
from zfx.ir.graph import find, info, op_name, operands, value_of
from zfx.ir.values import Phase, Role, StreamName, Tier
from zfx.lowering.codegen import Watcher, generate
from zfx.lowering.schedule import Action, Instruction, Schedule, fused_cast, schedule
from zfx.runtime.comm.rank_sync import Kind, Request, digest
from zfx.runtime.fusion import run_segment
from zfx.runtime.kernels import kernels_for
from zfx.runtime.machine import Machine
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.optimizer_step import Step
from zfx.runtime.randomness import random_state, replay

_SERIAL = itertools.count()


class Program:
    """One phase of a rewritten graph, ready to run."""

    def __init__(
        self, graph: Graph, phase: Phase, store: Machine, plan: Schedule | None = None, watcher: Watcher | None = None
    ) -> None:
        self.phase, self.store = phase, store
        self.aliases = Aliases(graph)
        self.schedule = plan or schedule(graph, phase, self.aliases)
        self.code = generate(graph, self.schedule, self.aliases, store.device.torch_device.type == "cpu", watcher)
        self.collectives = [(node.target, value_of(node).bucket) for node in find(graph, *ops.COLLECTIVES, phase=phase)]
        self.packed: dict[int, set[int]] = {}
        """The slots of each bucket that get a gradient."""
        for node in find(graph, ops.pack, ops.pack_rows, phase=phase):
            bucket, index = self._slot(node.args[1], operands(node)[2])
            self.packed.setdefault(bucket, set()).update([] if node.args[0] is None else [index])
        self.slots_read: dict[int, set[int]] = {}
        for bucket, index in (self._slot(*node.args) for node in find(graph, ops.unpack, phase=phase)):
            self.slots_read.setdefault(bucket, set()).add(index)
        order = [(op is ops.all_gather, bucket) for op, bucket in self.collectives]
        self.digest = digest(phase, order, sorted((bucket, sorted(slots)) for bucket, slots in self.packed.items()))
        self._gather_kind = Kind.GATHER_FOR_BACKWARD if phase is Phase.BACKWARD else Kind.GATHER
        states = map(value_of, find(graph, ops.state, phase=phase))
        self._copies_host_weights = any((value.role, value.tier) == (Role.WEIGHT, Tier.CPU) for value in states)
        self._step: Step | None = None
        self._bound: tuple[bool, Callable[..., Any]] | None = None
        # Tracebacks show the generated line that failed.
        filename = f"<zfx {phase} {next(_SERIAL)}>"
        linecache.cache[filename] = (len(self.code.source), None, self.code.source.splitlines(True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)
        self._compiled = compile(self.code.source, filename, "exec")

    def _slot(self, buffer: Any, name: Any) -> tuple[int, int]:
        bucket = operands(self.aliases.root(buffer))[-1]
        return bucket, [slot.name for slot in self.store.states[bucket].bucket.slots].index(name)

    # Running.

    def run(
        self, values: list[Any], lent: dict[str, Any], tangents: dict[int, Any], doing: str, last: bool = False
    ) -> Any:
        """Gives the phase's results. `last` says that the call needs no collective after these."""
        store = self.store
        requests = [
            Request(self._gather_kind if op is ops.all_gather else store.reduction_kind(bucket), store.id, bucket)
            for op, bucket in self.collectives
            if bucket is not None and (op is ops.all_gather or not store.stays_local(bucket))
        ]
        announced = hash((self.digest, *requests)) >> 1
        with store.guarded(), store.following(requests, announced, doing, last):
            return self._call(values, lent, tangents)

    def run_update(self, step: Step) -> None:
        """The ranks have agreed on the step already."""
        store = self.store
        self._function()  # If there is no memory for it, nothing has changed yet.
        self._step = step
        try:
            with store.updating(), store.guarded(), store.following((), 0, "optimizer.step()"):
                self._call([], {}, {})
            for bucket, groups in step.members.items():
                store.states[bucket].note_change(itertools.chain(*groups.values()))
        except BaseException as error:
            store.stop(error)
            raise
        finally:
            self._step = None

    def _function(self) -> tuple[bool, Callable[..., Any]]:
        profiling = torch_private.is_profiling()
        if self._bound is None or self._bound[0] != profiling:
            with torch.inference_mode(False):
                self._bound = (profiling, self._bind(profiling))
        return self._bound

    def _call(self, *arguments: Any) -> Any:
        profiling, function = self._function()
        named = torch.profiler.record_function(f"zfx::{self.phase}") if profiling else contextlib.nullcontext()
        with named, torch.no_grad(), torch_private.without_autocast():
            results = function(*arguments)
        # The caller may edit host weights next, and a GPU's copies to and from them run behind its back.
        for name in (StreamName.TO_DEVICE, StreamName.TO_HOST) if self._copies_host_weights else ():
            if (event := self.store.streams[name].record()) is not None:
                event.synchronize()
        return results

    # Binding.

    def _bind(self, profiling: bool) -> Callable[..., Any]:
        store, device = self.store, self.store.device.torch_device
        arenas = {tier: store.arena(tier, nbytes) for tier, nbytes in self.schedule.arena_bytes.items()}
        store.programs.add(self)
        buffers = {}
        for node, offset in self.schedule.offsets.items():
            value = value_of(node)
            tensor = arenas[value.tier][offset : offset + value.nbytes].view(value.dtype)
            buffers[node] = Buffer.of(tensor, value, store.states[operands(node)[0]].bucket)
        names: dict[str, Any] = self.code.constants | {str(name): stream for name, stream in store.streams.items()}
        names |= {"await_weights": store.await_weights, "fused": run_segment}
        names |= {"zeros": lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device)}
        names |= {"random_state": random_state, "replay": replay}
        for name, node in self.code.views.items():
            if node.target in (ops.unpack, ops.pack, ops.pack_rows):
                buffer, parameter = operands(node)[:2] if node.target is ops.unpack else operands(node)[1:3]
                bucket, index = self._slot(buffer, parameter)
                names[name] = store.states[bucket].bucket.slots[index].view(self._operand(buffer, buffers)().tensor)
            else:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: names[f"v_{source.name}"])
                names[name] = node.target(*args, **kwargs)  # type: ignore[operator]
        for name, instruction in self.code.operations.items():
            assert instruction.node is not None
            operation = self._operation(instruction, instruction.node, buffers)
            label = f"zfx::{op_name(instruction.node)} {info(instruction.node).module}".strip()
            names[name] = _named(label, operation) if profiling and instruction.action is Action.RUN else operation
        exec(self._compiled, names)
        return names.pop(str(self.phase))

    def unbind(self) -> None:
        self._bound = None

    def _operand(self, node: Node, buffers: dict[Node, Buffer]) -> Callable[[], Buffer]:
        root, span = self.aliases.root(node), value_of(node).span
        if root.target is ops.allocate:
            fixed = buffers[root]
        else:
            kind, bucket = operands(root)
            state = self.store.states[bucket]
            declared = state.types.get("moment0" if kind.startswith("moment") else kind)
            if declared != value_of(root).but(in_flight=False):
                raise ZfxError(
                    f"A pass made the {kind} of {state.bucket.label} {value_of(root)}, but it is {declared}."
                )
            span = span or state.tables.everything
            if kind == "gradient":
                return lambda: state.gradient.buffer.piece(span)
            if kind.startswith("moment"):
                number = int(kind.removeprefix("moment"))
                return lambda: self._step.moment(bucket, number).piece(span)  # type: ignore[union-attr]
            fixed = getattr(state, kind)
        fixed = fixed.piece(span) if span else fixed
        return lambda: fixed

    def _operation(self, instruction: Instruction, node: Node, buffers: dict[Node, Buffer]) -> Callable[[], None]:
        if node.target is ops.grad_norm:
            return lambda: self._step.grad_norm()  # type: ignore[union-attr]
        bucket = value_of(node).bucket
        assert bucket is not None
        if instruction.action is Action.BEGIN_REDUCTION:
            return functools.partial(self.store.begin_reduction, bucket, self.packed[bucket])
        operation = self._bucket_operation(instruction, node, bucket, buffers)
        if self.phase is not Phase.UPDATE:
            return operation
        return lambda: operation() if bucket in self._step.members else None  # type: ignore[union-attr]

    def _bucket_operation(
        self, instruction: Instruction, node: Node, bucket: int, buffers: dict[Node, Buffer]
    ) -> Callable[[], None]:
        store, stream, args = self.store, instruction.stream, operands(node)
        state = store.states[bucket]
        source, target = (self._operand(operand, buffers) for operand in args[:2])
        scale = args[2] if len(args) > 2 else 1.0
        if node.target is ops.update:
            moments = [self._operand(moment, buffers) for moment in args[2]]
            cast = fused_cast(node)
            weight = self._operand(operands(cast)[1], buffers) if cast else lambda: None
            return lambda: self._step.update(bucket, source(), target(), [m() for m in moments], weight(), stream)  # type: ignore[union-attr]
        if node.target in ops.REDUCTIONS:
            return lambda: store.reduce(bucket, source(), target(), scale)
        if node.target is ops.accumulate:
            return lambda: store.accumulate(bucket, source(), target(), scale, stream)

        def gather() -> None:
            store.all_gather(bucket, source(), target(), self._gather_kind)
            if instruction.carries is not None:
                state.ready = store.streams[StreamName.GATHER].record()

        def convert() -> None:
            master, rounded = source(), target()
            table = state.tables.table(master.span, master.base, rounded.base)
            combine = kernels_for(master.tensor.device).combine
            store.streams[stream].submit(functools.partial(combine, table, master.tensor, rounded.tensor))

        value = value_of(args[0])
        reads_earlier_sum = self.phase is Phase.BACKWARD and (value.role, value.tier) == (Role.GRADIENT, Tier.NVME)

        def transfer() -> None:
            if not (reads_earlier_sum and store.gradient(bucket).overwrites):
                store.transfer(bucket, source(), target(), stream)

        return gather if node.target is ops.all_gather else convert if node.target is ops.cast else transfer


def _named(label: str, operation: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        with torch.profiler.record_function(label):
            operation()

    return run
