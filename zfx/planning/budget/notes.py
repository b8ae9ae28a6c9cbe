"""Says what a search chose, and why."""

from collections.abc import Mapping

from zfx.ir.setting import Offloaded, Setting, Strategy
from zfx.options import readable_size
from zfx.planning.budget.outline import Price

UNCOUNTED = (
    "Part of the model runs eagerly. Its activations and temporaries are not counted and can't be recomputed: "
    "half of the memory beyond the smallest plan is left for them."
)


def describe(setting: Setting, prices: Mapping[Strategy, Price], is_opaque: bool) -> list[str]:
    price, budget = prices[setting.strategy], setting.options.memory_budget
    within = "" if budget is None else f" of the budget of {readable_size(budget)}"
    notes = [
        f"Chose {summary(setting)}.",
        f"With gradients accumulating it needs {readable_size(price.peak)}{within}, "
        f"and its simulated step takes {price.seconds * 1e3:.4g} ms.",
    ]
    faster = [strategy for strategy, other in prices.items() if other.seconds < price.seconds * 0.999]
    if faster:
        nearest = min(faster, key=lambda strategy: prices[strategy].peak)
        notes.append(
            f"A faster plan ({prices[nearest].seconds * 1e3:.4g} ms) needs {readable_size(prices[nearest].peak)}: "
            f"{summary(setting.but(strategy=nearest))}."
        )
    else:
        notes.append("More memory would not make it faster.")
    return [*notes, UNCOUNTED] if is_opaque else notes


def summary(setting: Setting) -> str:
    strategy, options, buckets = setting.strategy, setting.options, len(setting.layout.buckets)
    parts = [f"stage {strategy.stage}", f"prefetch depth {strategy.prefetch_depth}"]
    if strategy.stage == 3 and strategy.resident:
        parts.append(f"weights of {len(strategy.resident)} of {buckets} buckets kept whole")
    for what, chosen, tier in (
        ("optimizer state", strategy.offloaded_optimizer, options.offload_optimizer),
        ("weights", strategy.offloaded_weights, options.offload_params),
    ):
        if chosen:
            parts.append(f"{what} of {len(chosen)} of {buckets} buckets on {tier}")
    if strategy.undoes_checkpoints:
        parts.append("the model's checkpointing undone")
    if strategy.recompute:
        parts.append(f"the cheapest {strategy.recompute:.0%} of activations recomputed")
    if strategy.tiles_all:
        parts.append("blocks in tiles")
    if strategy.offloaded_activations:
        hidden = strategy.offloaded_activations == Offloaded.HIDDEN
        parts.append(f"activations on cpu{' as far as compute hides the copies' * hidden}")
    return ", ".join(parts)
