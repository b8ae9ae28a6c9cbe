"""The strategies that a search compares. They don't depend on the budget, so a larger one can only add choices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from zfx.errors import OptionError
from zfx.ir.layout import Bucket
from zfx.ir.setting import Offloaded, Setting, Strategy
from zfx.pipeline import passes_for

RECOMPUTED_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
RESIDENT_SHARES = (0.75, 0.5, 0.25)
OFFLOADED_SHARES = tuple(eighths / 8 for eighths in range(1, 9))


class Thrift(NamedTuple):
    """The fields of a strategy that are a rank's own affair, since they concern only its activations."""

    recompute: float = 0.0
    undoes_checkpoints: bool = False
    tiles_all: bool = False
    offloaded_activations: Offloaded = Offloaded.NONE

    @classmethod
    def of(cls, strategy: Strategy) -> "Thrift":
        return cls(*(getattr(strategy, name) for name in cls._fields))

    @classmethod
    def as_asked(cls, setting: Setting) -> "Thrift":
        return cls.of(Strategy.as_asked(setting.options, setting.layout))

    def applied_to(self, strategy: Strategy) -> Strategy:
        return replace(strategy, **self._asdict())


def thrifts(setting: Setting, has_checkpoints: bool) -> list[Thrift]:
    """From the fastest to the smallest. Copies that compute hides are free, so they come before any repetition."""
    hidden = Offloaded.HIDDEN if setting.options.offload_activations else Offloaded.NONE
    found = [
        Thrift(0.0, has_checkpoints),
        *(Thrift(share, has_checkpoints, False, hidden) for share in RECOMPUTED_SHARES),
    ]
    # The model's own checkpoints can repeat what the pass can't, such as dropout.
    if has_checkpoints:
        found += [Thrift(0.0, False, tiles_all, hidden) for tiles_all in (False, True)]
    found += [Thrift(1.0, False, True, each) for each in (hidden, Thrift.as_asked(setting).offloaded_activations)]
    return list(dict.fromkeys(found))


def placements(setting: Setting) -> list[Strategy]:
    """Where state may live, with activations as asked. Of two that are equally fast, the earlier is preferred."""
    options = setting.options
    found = _within_budget(setting) if options.memory_budget is not None else _stages(setting)
    return [strategy for strategy in dict.fromkeys(found) if _has_room_for_user_passes(setting.but(strategy=strategy))]


def _stages(setting: Setting) -> Iterator[Strategy]:
    """Without a budget only the stage is open. Stage 1 comes first, since under no_sync it sends the least."""
    asked = Strategy.as_asked(setting.options, setting.layout)
    if setting.options.stage == "auto" and not asked.offloaded_weights:
        yield from (replace(asked, stage=stage) for stage in (1, 2))
    yield asked


def _within_budget(setting: Setting) -> Iterator[Strategy]:
    options, buckets = setting.options, setting.layout.buckets
    asked = Strategy.as_asked(options, setting.layout)
    sharded = replace(asked, offloaded_optimizer=frozenset(), offloaded_weights=frozenset())
    if options.stage == "auto":
        whole = replace(sharded, stage=2)
        yield replace(sharded, stage=1)
    else:
        whole = replace(sharded, resident=_first(buckets, 1.0)) if options.stage == 3 else sharded
    for depth in _depths(asked, deeper=True):
        yield replace(whole, prefetch_depth=depth)
    if asked.stage == 3:
        yield from (replace(sharded, resident=asked.resident | _first(buckets, share)) for share in RESIDENT_SHARES)
        yield from (replace(sharded, prefetch_depth=depth) for depth in _depths(asked, deeper=True))

    # The last buckets go first: backward reaches them early and forward late, which hides their transfers.
    trained = [bucket for bucket in reversed(buckets) if bucket.trainable]
    gathered = [bucket for bucket in reversed(buckets) if bucket.index in asked.offloaded_weights]
    for share in OFFLOADED_SHARES if options.offload_optimizer else ():
        # Frozen buckets are included, in case they train later.
        optimizer = asked.offloaded_optimizer if share == 1 else _first(trained, share)
        yield from (replace(weights, offloaded_optimizer=optimizer) for weights in (whole, sharded))
    yield from (replace(asked, offloaded_weights=_first(gathered, share)) for share in OFFLOADED_SHARES[1::2])
    yield from (replace(asked, prefetch_depth=depth) for depth in _depths(asked, deeper=False))


def _depths(asked: Strategy, deeper: bool) -> list[int]:
    depth = asked.prefetch_depth
    return [depth, min(depth, 1), 0, *([2 * depth] if deeper else [])]


def _first(buckets: Sequence[Bucket], share: float) -> frozenset[int]:
    """The leading buckets that make up at least `share` of the elements."""
    missing = share * sum(bucket.whole_numel for bucket in buckets)
    chosen = set()
    for bucket in buckets:
        if missing > 0:
            chosen.add(bucket.index)
            missing -= bucket.whole_numel
    return frozenset(chosen)


def _has_room_for_user_passes(setting: Setting) -> bool:
    """A user's pass may follow one that only some strategies have."""
    try:
        passes_for(setting)
    except OptionError:
        return False
    return True
