"""Finds the fastest candidate that fits. Only bounds that always hold rule a candidate out unpriced."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph

from zfx.errors import OptionError
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.ir.setting import Setting, Strategy
from zfx.options import readable_size
from zfx.passes.memory.undo_checkpoints import repetitions
from zfx.planning.budget.candidates import Thrift, placements, thrifts
from zfx.planning.budget.notes import describe
from zfx.planning.budget.outline import Outline, Price

TIE = 1 - 1e-7  # Rounding must not overrule the candidates' order of preference.
OnAllRanks = Callable[[Callable[[], Any]], list[Any]]
"""Runs a function on every rank, and gives all results."""


class BudgetError(OptionError):
    """The memory budget can't be met."""

    def __init__(self, message: str, smallest: int | None = None) -> None:
        super().__init__(message)
        self.smallest = smallest
        """The smallest budget that works, where it is known."""


def choose(trace: Graph, setting: Setting) -> tuple[Setting, list[str]]:
    """Gives the setting with the best strategy, and sentences on what was chosen and why."""
    if setting.options.memory_budget is None and setting.options.stage != "auto":
        return setting, []
    strategy, notes = Search(trace, setting).decide()
    return setting.but(strategy=strategy), notes


class Search:
    """With several ranks, each prices its own trace, and the largest and the slowest count for all."""

    def __init__(
        self,
        trace: Graph,
        setting: Setting,
        sizes: dict[str, int] | None = None,
        on_all_ranks: OnAllRanks = lambda work: [work()],
    ) -> None:
        self.trace, self.setting, self.sizes, self.on_all_ranks = trace, setting, sizes or {}, on_all_ranks
        self.prices: dict[Strategy, Price] = {}
        self._best: Strategy | None = None
        opaque = on_all_ranks(lambda: bool(find(trace, ops.opaque)))
        self.is_opaque = any(opaque)
        recomputes = setting.options.memory_budget is not None and not all(opaque)
        has_checkpoints = recomputes and any(on_all_ranks(lambda: bool(repetitions(trace))))
        self.thrifts = thrifts(setting, has_checkpoints) if recomputes else [Thrift.as_asked(setting)]

    def decide(self, candidates: Sequence[Strategy] | None = None) -> tuple[Strategy, list[str]]:
        """Without a budget the device's memory is the limit, and the smallest plan is tried if none fits."""
        budget = self.setting.options.memory_budget
        candidates = candidates or placements(self.setting)
        limit = budget or self.setting.cost.memory_bytes or math.inf
        if self.is_opaque:
            # Eager code's activations are unknown, so half of what is spare is left to them.
            self.fastest(candidates, 0)
            limit = min(limit, (limit + self.prices[self.smallest()].peak) / 2)
        chosen = self.fastest(candidates, limit)
        if chosen is None and budget is not None:
            raise self.refusal()
        chosen = chosen or self.smallest()
        return chosen, describe(self.setting.but(strategy=chosen), self.prices, self.is_opaque)

    def fastest(self, candidates: Sequence[Strategy], limit: float) -> Strategy | None:
        """If none fits, the smallest has been priced."""
        self._best = None
        for shards_weights in (False, True):
            group = [strategy for strategy in candidates if (strategy.stage == 3) == shards_weights]
            for thrift in self.thrifts:
                group = group and self._compare(group, thrift, limit)
        return self._best

    def least_thrift(self, placement: Strategy, limit: float) -> Strategy | None:
        self._best = None
        for thrift in self.thrifts:
            if self._best is None:
                self._compare([placement], thrift, limit)
        return self._best

    def _compare(self, group: list[Strategy], thrift: Thrift, limit: float) -> list[Strategy]:
        """Prices placements with one thrift, and gives those that the next may still help."""
        first = self.setting.but(strategy=thrift.applied_to(group[0]))
        outline = functools.cache(lambda: Outline(self.trace, first, self.sizes))
        compute = max(self.on_all_ranks(lambda: outline().compute_seconds))

        def may_win(placement: Strategy, activations: int) -> bool:
            known = self.prices.get(self.thrifts[0].applied_to(placement))
            if known is None:
                return True
            if self._best is None:
                return known.state + activations <= max(limit, self.prices[self.smallest()].peak)
            return known.state + activations <= limit and compute + known.update_seconds < self._seconds(self._best)

        if group := [placement for placement in group if may_win(placement, 0)]:
            activations = max(self.on_all_ranks(lambda: outline().activations))
            for placement in (placement for placement in group if may_win(placement, activations)):
                strategy = thrift.applied_to(placement)
                price = self._price(outline(), strategy)
                if price.peak <= limit and (self._best is None or price.seconds < self._seconds(self._best) * TIE):
                    self._best = strategy
        return [placement for placement in group if may_win(placement, 0)]

    def _price(self, outline: Outline, strategy: Strategy) -> Price:
        if strategy not in self.prices:
            prices = self.on_all_ranks(lambda: outline.price(self.setting.but(strategy=strategy)))
            self.prices[strategy] = Price(*map(max, zip(*prices, strict=True)))
        return self.prices[strategy]

    def _seconds(self, strategy: Strategy) -> float:
        return self.prices[strategy].seconds

    def smallest(self) -> Strategy:
        return min(self.prices, key=lambda strategy: self.prices[strategy].peak)

    def refusal(self) -> BudgetError:
        options, price = self.setting.options, self.prices[self.smallest()]
        uncounted = " The activations of code that runs eagerly come on top." if self.is_opaque else ""
        return BudgetError(
            f"memory_budget is {readable_size(options.memory_budget or 0)}, and the smallest budget that works is "
            f"{price.peak} bytes ({readable_size(price.peak)}), of which {readable_size(price.state)} is model state."
            f"{uncounted} {remedies(self.setting)}",
            price.peak,
        )


def remedies(setting: Setting) -> str:
    options, ways = setting.options, ["Raise the budget", "use smaller batches", "add ranks"]
    if options.stage not in (3, "auto"):
        ways.append('set stage="auto"')
    elif not options.offload_optimizer or not options.offload_params:
        ways.append(f'allow {"offload_params" if options.offload_optimizer else "offload_optimizer"}="cpu"')
    if not options.offload_activations:
        ways.insert(-1, 'allow offload_activations="cpu"')
    return f"{', '.join(ways[:-1])}, or {ways[-1]}."
