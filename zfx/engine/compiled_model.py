"""The engine of a compiled model: it owns the state, and answers the model's calls and reads of parameters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DeviceMesh

from zfx import torch_private
from zfx.capture.cache import TraceCache
from zfx.capture.interception import Entry, Interception
from zfx.capture.trace import Trace
from zfx.capture.tracer import Weights
from zfx.capture.trees import map_tensors, pair_containers, write_back
from zfx.engine.autograd import is_output_of_region
from zfx.engine.backward import Backward
from zfx.engine.bucket_programs import BucketPrograms
from zfx.engine.call_scope import CallScope, Record, materialize
from zfx.engine.check import Check
from zfx.engine.lazy_weights import Gatherer
from zfx.engine.meter import Meter
from zfx.engine.outside import Outside
from zfx.engine.pipelines import Pipeline
from zfx.engine.placement import adopt_parameters, allocate_states, pack_quantized
from zfx.engine.program_cache import Compiled, Variant
from zfx.engine.refresh import Refresher
from zfx.engine.replanning import Budget
from zfx.engine.scaling import Border, Interior
from zfx.engine.structure import Structure
from zfx.engine.teamwork import Team
from zfx.engine.ties import Ties, find_ties
from zfx.engine.whole_gradients import WholeGradients
from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.ir.layout import Layout
from zfx.ir.setting import Setting, Strategy
from zfx.ir.skeleton import skeleton
from zfx.ir.state import StateSpec
from zfx.ir.values import Phase
from zfx.parameters.bucket import BucketState
from zfx.parameters.grads import Gradient
from zfx.runtime import interrupts
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rank_sync import End, Span, digest
from zfx.runtime.device.background import finish_updates
from zfx.runtime.executor import Program
from zfx.runtime.loss_scale import LossScaler
from zfx.runtime.memory.bucket_store import Storage
from zfx.runtime.model_store import ModelStore

# A smaller region leaves gathers and reductions to the code around it, which can overlap them with other regions.
FEWEST_OWNED_BUCKETS = 4
Result = TypeVar("Result")


def engine_of(master: Any) -> "Engine":
    """A parameter knows its model only as an `Owner`."""
    return master.zfx_engine


class Engine:
    def __init__(self, model: torch.nn.Module, setting: Setting, world: World, mesh: DeviceMesh | None) -> None:
        self.model, self.setting, self.world, self.mesh = model, setting, world, mesh
        self.options, self.device = setting.options, world.device.torch_device
        self.store = ModelStore[BucketState, Gradient](world, setting.layout.mesh)
        self.buckets = BucketPrograms(self.store, setting)
        self.refresher = Refresher(self.buckets)
        self.storage = Storage(world.device, None)
        self.store.set_states(allocate_states(setting, world, mesh, self.storage, []))
        world.device.finish()
        formats = pack_quantized(model)
        tied = find_ties(model, world)
        adopt_parameters(model, self.store.states, world)
        self.masters: dict[str, Any] = dict(model.named_parameters())
        for name, found in formats.items():
            self.masters[name].zfx_format = found
        self.weights = Weights(self.layout, self.device, {id(m): name for name, m in self.masters.items()}, frozenset())
        self.gatherer = Gatherer(self.buckets, setting.strategy.prefetch_depth > 0, lambda: self.backward.begin(False))
        self.whole_gradients = WholeGradients(self)
        self.outside, self.ties = Outside(self), Ties(self, tied)
        self.backward = Backward(self)
        self.budget = Budget(self)
        self.team = Team(self.store, self.layout.mesh) if self.layout.inner else None
        self.first_call: Callable[[Engine, Entry, tuple, dict[str, Any]], None] | None = None
        """Is shown the arguments of the model's first call, and may refuse them."""
        self.check: Check | None = None
        self.pipeline: Pipeline | None = None
        """The one of which this model is a stage."""
        self.meter = Meter(self.device)
        self.call_scope: CallScope | None = None
        self.last_call: Record | None = None
        """The last call with gradients, or the last call if there was none."""
        self._caches: dict[str, TraceCache] = {}
        self._within: dict[str, frozenset[int]] = {}
        self._forget_programs()
        self._requires_grad: list[bool] = []
        self.follow_requires_grad()
        self.interception = Interception(model, self)
        self.interception.owner = self
        self.interception.ledger.saves_memory |= self.team is not None  # Nor may its ranks go by their own clocks.
        self._structure, self._interior = Structure(model), Interior()
        for master in self.masters.values():
            master.zfx_engine = self
        self.refresher.refresh_edited()

    @staticmethod
    def of(model: Any) -> "Engine":
        interception = Interception.of(model) if isinstance(model, torch.nn.Module) else None
        if interception is None or interception.owner is None:
            raise OptionError(f"This {type(model).__name__} isn't compiled: pass what zfx.compile returned.")
        return interception.owner

    @property
    def layout(self) -> Layout:
        return self.setting.layout

    # The interception's handler.

    def _running(self) -> CallScope | None:
        if self.call_scope is not None or self.backward.call_scope is None or not torch_private.in_backward():
            return self.call_scope
        # A checkpoint around the model has gradients without the loss scale, so it must cross the border again.
        is_inside = self.store.scaler is None or self._interior.has_running_node(self.backward.task)
        return self.backward.call_scope if is_inside else None

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        call_scope = self._running()
        if call_scope is None:
            return parameter
        name = self.weights.names.get(id(parameter))
        return parameter if name is None else call_scope.lend(name)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        call_scope = self._running()
        # Checkpointing may also run the whole model again.
        if call_scope is not None and (call_scope is self.call_scope or entry.module is not self.model):
            if not call_scope.traces and interrupts.is_pending():
                self._interrupt_generation()
            return call_scope.run(entry, args, kwargs)
        if self.first_call is not None and entry.module is self.model:
            self.first_call(self, entry, args, kwargs)
            self.first_call = None
        return self.enter(lambda call_scope, args, kwargs: call_scope.run(entry, args, kwargs), args, kwargs)

    def _interrupt_generation(self) -> None:
        """It may take minutes. Between two modules the state is whole, so handlers run as if the call were over."""
        sync, call_scope = self.world.sync, self.call_scope
        if len(spans := sync.spans) == 1:
            self.call_scope, sync.spans = None, []
            try:
                interrupts.deliver()
            finally:
                self.call_scope, sync.spans = call_scope, spans

    def enter(self, run: Callable[..., Any], args: tuple, kwargs: dict[str, Any], traces: bool = True) -> Any:
        """Runs a call from outside the model: `run(call_scope, args, kwargs)`."""
        self.backward.end_failed_pass()
        self.store.check_health()
        with Span(self.world.sync, End.FORWARD, "forward", collective=self.shards_weights or self.team is not None):
            return self._run_call(run, args, kwargs, traces)

    def _run_call(self, run: Callable[..., Any], args: tuple, kwargs: dict[str, Any], traces: bool) -> Any:
        self._structure.refuse_new_parameters()
        self.settle(may_be_alone=not (traces and torch.is_grad_enabled()))
        if self.team is not None and traces:
            self.team.begin_call(args, kwargs)
        self.meter.count(args, kwargs)
        call_scope = CallScope(self, traces)
        call_scope.record.accumulating = any(gradient.used for gradient in self.store.gradients())
        border = call_scope.border = Border(self.store.scaler, self._interior) if self.store.scaler else None
        converted: dict[int, torch.Tensor] = {}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in converted:
                converted[id(tensor)] = tensor.to(self.device, self.options.working_dtype(tensor.dtype))
            return converted[id(tensor)]

        call = (args, kwargs)
        call = border.enter(call, convert) if border else map_tensors(call, convert)
        copies = list(pair_containers((args, kwargs), call))
        with self._running_as(call_scope):
            result = run(call_scope, *call)
            if call_scope.ran_eagerly:
                result = map_tensors(result, materialize)
                map_tensors(result, self._announce_backward)
        keeps_training_step = self.last_call and self.last_call.with_gradients and not call_scope.record.with_gradients
        if traces and not keeps_training_step and not torch_private.in_backward():
            self.last_call = call_scope.record
        if self.team is not None and traces and call_scope.record.with_gradients:
            self.team.end_training_call(list(call_scope.record.opaque.values()))
        result = border.leave(result, call) if border else result
        write_back(copies)
        return result

    @contextlib.contextmanager
    def _running_as(self, call_scope: CallScope) -> Iterator[None]:
        self.call_scope = call_scope
        try:
            yield
        finally:
            self.call_scope = None
            call_scope.close()
            if self.store.fault is None:
                with self.store.guarded():
                    self.gatherer.release()

    def _announce_backward(self, output: torch.Tensor) -> torch.Tensor:
        """A rank takes part in backward even if its path through the model leads to no parameter."""
        if output.grad_fn is not None and not is_output_of_region(output):
            output.grad_fn.register_prehook(lambda _: self.backward.begin(reduces=False))
        return output

    # Keeping up with what the user did between calls.

    def settle(self, may_be_alone: bool = False) -> None:
        """Takes in edits to weights, gradients and `requires_grad`."""
        with self.store.guarded(), torch_private.outside_transforms():
            self.follow_requires_grad()
            for gradient in self.store.gradients():
                gradient.follow_user()
            self.ties.follow_edits()
            self.refresher.refresh_edited(may_be_alone)

    def follow_edit(self, masters: list[Any], is_mirrored: bool) -> None:
        """Comes after an elementwise edit of weights."""
        if not is_mirrored and not self.store.is_mid_update:
            self.ties.follow_edits()
        self.refresher.follow_edits([master.zfx_home for master in masters])

    def follow_requires_grad(self) -> None:
        with torch_private.without_torch_function():
            flags = [master.requires_grad for master in self.masters.values()]
        if flags == self._requires_grad:
            return
        trainable = frozenset(name for name, flag in zip(self.masters, flags, strict=True) if flag)
        layout = self.layout.with_trainable({self.layout.places[name][0].index for name in trainable})
        if layout != self.layout:
            self.place(self.setting.but(layout=layout))
        self._requires_grad, self.weights = flags, replace(self.weights, layout=self.layout, trainable=trainable)
        if self.store.scaler is None and any(b.trainable and b.dtype is torch.float16 for b in layout.buckets):
            with torch.inference_mode(False):
                self.store.scaler = LossScaler(self.options.loss_scale, self.world.device, self.world.rank == 0)

    def place(self, setting: Setting) -> None:
        """Moves the state to where another strategy, with the same buckets, wants it. All ranks call it."""
        store = self.store
        self.buckets.reduce_local_sums()
        self.buckets.show_gradients()
        self.world.device.finish()
        with torch.inference_mode(False):
            states = allocate_states(setting, self.world, self.mesh, self.storage, store.states)
        self.setting = setting
        store.set_states(states)
        self.buckets.use(setting)
        self._forget_programs()
        self.refresher.refresh_edited()

    def _forget_programs(self) -> None:
        self._compiled: dict[Trace, dict[tuple[frozenset[int] | None, Strategy], Compiled]] = {}
        self._bare_updates: dict[tuple[StateSpec, ...], Variant] = {}
        self.shards_weights = any(not state.keeps_weights_whole for state in self.store.states)

    # Traces and programs.

    def trace_cache(self, entry: Entry) -> TraceCache:
        if entry.name not in self._caches:
            self._caches[entry.name] = TraceCache(entry)
        return self._caches[entry.name]

    def compiled(
        self, trace: Trace, sizes: dict[str, int], inside: Entry | None, inputs: Sequence[torch.Tensor] = ()
    ) -> Compiled:
        """`inside` is the region's module, if eager code calls it on `inputs`."""
        compiled = self._compile(trace, sizes, inside, splits=True)
        if self.team is None or self.team.can_split(trace.module, compiled.forward.graph, sizes, inputs):
            return compiled
        return self._compile(trace, sizes, inside, splits=False)

    def _compile(self, trace: Trace, sizes: dict[str, int], inside: Entry | None, splits: bool) -> Compiled:
        owned = self._owned_buckets(inside)
        if trace not in self._compiled:
            cached = {item.trace for cache in self._caches.values() for item in cache.cached}
            self._compiled = {kept: programs for kept, programs in self._compiled.items() if kept in cached}
        programs = self._compiled.setdefault(trace, {})
        strategy = self.budget.strategy_for(trace, sizes)
        strategy = strategy if splits else replace(strategy, splits=False)
        if (owned, strategy) not in programs:
            setting = self.setting.but(owned=owned, strategy=strategy)
            programs[owned, strategy] = Compiled(trace, setting, self.store, self.interception.ledger)
            is_tiled = bool(find(programs[owned, strategy].forward.graph, ops.loop))
            self.interception.ledger.saves_memory |= is_tiled or self.options.memory_budget is not None
        return programs[owned, strategy]

    def _owned_buckets(self, inside: Entry | None) -> frozenset[int] | None:
        """A hook needs a parameter's whole gradient in Python, so no graph owns its bucket."""
        buckets = self._buckets_within(inside.name) if inside else None
        if buckets is not None and len(buckets) < FEWEST_OWNED_BUCKETS:
            buckets = frozenset(
                index for index in buckets if self.layout.buckets[index].axis
            )  # Eager code has no blocks.
            if not buckets:
                return buckets
        hooked = {self.layout.places[name][0].index for name, master in self.masters.items() if master.gradient_hooks}
        if not hooked:
            return buckets
        return (frozenset(range(len(self.layout.buckets))) if buckets is None else buckets) - hooked

    def _buckets_within(self, module: str) -> frozenset[int]:
        if module not in self._within:
            prefix = f"{module}." if module else ""
            buckets = (b for b in self.layout.buckets if all(slot.name.startswith(prefix) for slot in b.slots))
            self._within[module] = frozenset(bucket.index for bucket in buckets)
        return self._within[module]

    def update_program(self, state: tuple[StateSpec, ...]) -> Program:
        """The update phase of the last step's graph. It is the same in every trace, so a skeleton's will also do."""
        if state != self.setting.optimizer_state:
            self.setting = self.setting.but(optimizer_state=state)
        whole = self.last_call and self.last_call.whole
        if whole and whole.compiled in self._compiled.get(whole.compiled.trace, {}).values():
            return whole.compiled.variant(optimizer_state=state).program(Phase.UPDATE)
        if state not in self._bare_updates:
            setting = self.setting.but(options=replace(self.options, fuse=False))
            self._bare_updates[state] = Variant(skeleton(self.layout), setting, self.store)
        return self._bare_updates[state].program(Phase.UPDATE)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Stages 0 and 1 accumulate gradients locally. Stages 2 and 3 still reduce, within a replica."""
        previous, self.buckets.synchronizes = self.buckets.synchronizes, False
        try:
            yield
        finally:
            self.buckets.synchronizes = previous

    def prepare_step(self, measure: Callable[[], Result] | None = None) -> Result | None:
        """Returns once all ranks are at the same optimizer step, with complete gradients, and have run `measure`."""
        store = self.store

        def detail() -> str:
            counts = [gradient.reductions for gradient in store.gradients()]
            present = digest([sorted(gradient.used) for gradient in store.gradients()]) % 1000
            return f" of model {store.id}, with {sum(counts)} reductions since zero_grad() (gradient set {present})"

        self.backward.end_failed_pass()
        self.interception.ledger.steps += 1
        result = None
        with interrupts.Hold(), store.guarded():
            finish_updates()
            self.follow_requires_grad()
            for gradient in store.gradients():
                gradient.follow_user()
            self.buckets.reduce_local_sums()
            self.buckets.show_gradients()
            if measure is None:
                store.sync.together("optimizer.step()", detail)
            else:
                result = store.sync.at_step(store.id, "optimizer.step()", detail, measure)
        if self.check is not None:
            self.check.finish_step()
        return result
