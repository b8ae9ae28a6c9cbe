"""Keeps a running model within `memory_budget`, and picks its stage under `stage="auto"`.

State starts in its smallest form. The first training call chooses one plan for all ranks. A later call that doesn't
fit that plan keeps fewer activations, which is a rank's own affair; failing that, all ranks choose again.
"""

import itertools
import logging
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph

from zfx import progress, torch_private
from zfx.capture.trace import Trace
from zfx.engine.habits import Habits
from zfx.ir.setting import Logits, Setting, Strategy
from zfx.ir.skeleton import skeleton
from zfx.ir.values import Role, Tier
from zfx.options import readable_size
from zfx.pipeline import state_for
from zfx.planning.budget.candidates import Thrift, placements
from zfx.planning.budget.search import BudgetError, Search, remedies
from zfx.runtime.comm.groups import World
from zfx.runtime.memory.host import available_host_memory

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine

Call = tuple[Trace, dict[str, int]]
PLANNING = "choosing a memory plan"
USABLE_SHARE = 0.9  # of free memory, without a budget: allocators and kernels need the rest
log = logging.getLogger("zfx")


class Fit(NamedTuple):
    sizes: dict[str, int]
    logits: Logits
    """What callers did with them at the time. The strategy defers them all the same where they wouldn't fit."""
    strategy: Strategy
    rank: int
    """That of its thrift, from 0 for the fastest."""


def initial_setting(setting: Setting, world: World) -> Setting:
    """Where state goes before anything is traced: as sharded and as offloaded as the options allow."""
    budget = setting.options.memory_budget
    if budget is None and setting.options.stage == "auto":
        return setting.but(cost=replace(setting.cost, memory_bytes=_usable_memory(world)))
    if budget is not None:
        on_device = [value for value in state_for(setting).values() if value.tier is Tier.DEVICE]
        weights = sum(value.nbytes for value in on_device if value.role in (Role.WEIGHT, Role.MASTER))
        if weights > budget:
            raise BudgetError(
                f"memory_budget is {readable_size(budget)}, but the weights alone take {readable_size(weights)} on "
                f"each rank, and {readable_size(sum(value.nbytes for value in on_device))} with gradients and Adam's "
                f"state. Given a batch, zfx.plan names the smallest budget that works. {remedies(setting)}"
            )
    return setting


def _usable_memory(world: World) -> float | None:
    device, host = world.device.torch_device, socket.gethostname()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_host_memory()
    world.sync.together(PLANNING)
    reports = world.sync.exchange((host, free), PLANNING)
    hosts = [name for name, _ in reports]
    shares = [nbytes / (1 if device.type == "cuda" else hosts.count(name)) for name, nbytes in reports if nbytes]
    return USABLE_SHARE * min(shares) if shares else None


class Budget:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.habits = Habits()
        self.notes: list[str] = []
        """What was chosen and why, for the report."""
        self._limit = engine.options.memory_budget
        self._is_planned = self._limit is None and engine.options.stage != "auto"
        self._fitting: WeakKeyDictionary[Trace, list[Fit]] = WeakKeyDictionary()
        """For each trace, sizes that are known to fit, and how."""
        self._generations: list[int] = []
        self._calls_since_step = 0

    def review(self, call: Call | None) -> None:
        """Runs before each call from outside the model. None stands for one that isn't a single graph."""
        engine = self.engine
        if (self._is_planned and self._limit is None) or torch_private.in_backward():
            return
        trains = torch.is_grad_enabled() and bool(engine.weights.trainable)
        # One rank may evaluate alone unless weights are sharded, and then it must not wait for the others.
        all_ranks_call = trains or engine.shards_weights or engine.world.size == 1
        with engine.store.guarded():
            if not self._is_planned and (trains or (all_ranks_call and not engine.weights.trainable)):
                engine.world.sync.together(PLANNING)
                self._plan(call, placements(engine.setting))
            elif self._limit is not None:
                fits = call is None or self._fitting_strategy(*call) is not None
                if all_ranks_call and self._is_planned and self._all_plan_again(fits):
                    self._plan_again(call)
                elif not fits:
                    raise self._refusal(self._search(call, alone=True), [self._placement()])
        self._calls_since_step = self._calls_awaiting_step() + trains

    def strategy_for(self, trace: Trace, sizes: dict[str, int]) -> Strategy:
        logits, usual = self.habits.logits_for(trace), self.engine.setting.strategy
        if self._limit is None:
            grown = self.habits.sizes_for(trace, sizes, self.engine.setting)
            return usual if logits == usual.logits and not grown else replace(usual, logits=logits, sizes=grown)
        known = [fit for fit in self._fitting.get(trace, ()) if _within(sizes, fit.sizes)]
        if not known:
            return replace(self._placement(), logits=logits)
        return min(known, key=lambda fit: (fit.logits != logits, fit.rank)).strategy

    def _placement(self) -> Strategy:
        return Thrift.as_asked(self.engine.setting).applied_to(self.engine.setting.strategy)

    # One plan for all ranks.

    def _search(self, call: Call | None, alone: bool = False) -> Search:
        engine = self.engine
        graph: Graph = call[0].graph if call else skeleton(engine.layout)
        setting = engine.setting.but(tangents=call[0].likely_tangents if call else None)
        sizes = call[1] if call else {}
        return Search(graph, setting, sizes) if alone else Search(graph, setting, sizes, self._on_all_ranks)

    def _on_all_ranks(self, work: Callable[[], Any]) -> list[Any]:
        world = self.engine.world
        with world.all_or_none(PLANNING):
            result = work()
        return world.sync.exchange(result, PLANNING)

    def _plan(self, call: Call | None, candidates: list[Strategy], search: Search | None = None) -> None:
        engine = self.engine
        search = search or self._search(call)
        with progress.working(PLANNING):
            strategy, self.notes = search.decide(candidates)
        before = list(map(id, engine.store.states))
        try:
            engine.place(engine.setting.but(strategy=strategy))
        except BaseException as error:
            if before != list(map(id, engine.store.states)):  # Programs would train the memory that was left.
                engine.store.stop(error)
            raise
        engine.gatherer.looks_ahead = strategy.prefetch_depth > 0
        self._is_planned = True
        self._fitting.clear()
        if call is not None:
            self._fitting[call[0]] = [
                Fit(call[1], strategy.logits, strategy, search.thrifts.index(Thrift.of(strategy)))
            ]
        if engine.world.rank == 0:
            log.info(" ".join(self.notes))

    def _all_plan_again(self, fits: bool) -> bool:
        """Whether some rank's call doesn't fit and all ranks are here. It never waits for a rank that is elsewhere."""
        sync, model = self.engine.world.sync, self.engine.store.id
        if sync.vote(model, 1, int(fits), PLANNING) and fits:
            return False
        return sync.vote(model, 2, 0, PLANNING)

    def _plan_again(self, call: Call | None) -> None:
        """Optimizers hold on to their state's tier, and a forward that awaits its backward to all of the state."""
        current = self._placement()
        candidates = [current]
        if all(self._on_all_ranks(self._no_backward_is_due)):
            tiers = current.offloaded_optimizer
            candidates += [replace(other, offloaded_optimizer=tiers) for other in placements(self.engine.setting)]
        search = self._search(call)
        candidates = list(dict.fromkeys(candidates))
        if len(candidates) == 1 or search.fastest(candidates, self._limit or 0) is None:
            raise self._refusal(search, candidates)
        self._plan(call, candidates, search)

    def _calls_awaiting_step(self) -> int:
        generations = [state.generation for state in self.engine.store.states]
        if generations != self._generations:
            self._generations, self._calls_since_step = generations, 0
        return self._calls_since_step

    def _no_backward_is_due(self) -> bool:
        reductions = max((gradient.reductions for gradient in self.engine.store.gradients()), default=0)
        return self._calls_awaiting_step() <= reductions

    def _refusal(self, search: Search, candidates: list[Strategy]) -> BudgetError:
        search.fastest(candidates, 0)
        needed = search.prices[search.smallest()].peak
        search.fastest(placements(self.engine.setting), 0)
        smallest, limit = search.prices[search.smallest()].peak, self._limit or 0
        if smallest > limit:
            return search.refusal()
        return BudgetError(
            f"This call needs {readable_size(needed)} with the state where it is now, and memory_budget is "
            f"{readable_size(limit)}. It fits if training starts with the largest batch, which the plan is made for.",
            smallest,
        )

    # A rank's own adjustments.

    def _fitting_strategy(self, trace: Trace, sizes: dict[str, int]) -> Strategy | None:
        """Sizes are rounded up where that fits, so that ever-changing lengths cost few searches."""
        known, rounded = self._fitting.setdefault(trace, []), {name: _round_up(size) for name, size in sizes.items()}
        logits = self.habits.logits_for(trace)
        for fit in known:
            if fit.logits == logits and _within(sizes, fit.sizes) and (not fit.rank or _within(fit.sizes, rounded)):
                return fit.strategy
        # Later the buffers of the plan's own depth exist already, and a smaller one saves nothing.
        depths = [self._placement().prefetch_depth, *([] if self._is_planned else [0])]
        lengths = (rounded, sizes) if rounded != sizes else (sizes,)
        for built, depth, tried in itertools.product(dict.fromkeys((logits, Logits.DEFERRED)), depths, lengths):
            search = self._search((trace, tried), alone=True)
            start = replace(self._placement(), prefetch_depth=depth, logits=built)
            with progress.working(PLANNING):
                found = search.least_thrift(start, self._limit or 0)
            if found is not None:
                known.append(Fit(tried, logits, found, search.thrifts.index(Thrift.of(found))))
                return found
        return None


def _within(sizes: dict[str, int], largest: dict[str, int]) -> bool:
    return all(size <= largest[name] for name, size in sizes.items())


def _round_up(size: int) -> int:
    """To one of four steps between powers of two."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
