"""The ZeRO paper's formulas, taken bucket by bucket. Sizes include padding."""

from collections import Counter
from collections.abc import Collection

from zfx.ir.layout import Bucket
from zfx.ir.setting import Accumulation, Setting
from zfx.ir.values import Tier
from zfx.testing import blocks


def state_bytes(setting: Setting, read: Collection[int]) -> Counter[Tier]:
    """What a rank holds in each tier. A frozen bucket counts if the step reads it."""
    options, strategy, ranks = setting.options, setting.strategy, setting.layout.world_size // setting.layout.replicas
    held: Counter[Tier] = Counter()
    for bucket in (bucket for bucket in setting.layout.buckets if bucket.trainable or bucket.index in read):
        whole = bucket.whole_numel
        shard = whole // ranks if strategy.stage else whole
        weight_tier, optimizer_tier = setting.weight_tier(bucket.index), setting.optimizer_tier(bucket.index)
        has_master = bucket.trainable and (bucket.dtype != bucket.master_dtype or weight_tier is not optimizer_tier)
        if not setting.shards_weights(bucket.index):
            held[weight_tier] += whole * bucket.dtype.itemsize
        elif not has_master or {weight_tier, optimizer_tier} != {Tier.DEVICE}:
            held[weight_tier] += shard * bucket.dtype.itemsize
        if bucket.trainable:
            gradients = shard if strategy.stage >= 2 or bucket.axis or optimizer_tier is not Tier.DEVICE else whole
            held[optimizer_tier] += gradients * options.gradient_dtype(bucket.master_dtype).itemsize
            held[optimizer_tier] += shard * (has_master + len(setting.optimizer_state)) * bucket.master_dtype.itemsize
    return held


def wire_bytes(setting: Setting, micro_batches: int, reads: Counter[int], reduced: Collection[int]) -> float:
    """What a rank sends in a step. `reads` counts the phases that read each bucket: forward, and mostly backward."""
    options, stage, replicas = setting.options, setting.strategy.stage, setting.layout.replicas
    total, shards = 0.0, setting.layout.world_size // replicas
    for bucket in setting.layout.buckets:
        gathers = micro_batches * reads[bucket.index] if setting.shards_weights(bucket.index) else bucket.trainable
        itemsize = None if blocks.takes_weights(setting, bucket) else bucket.dtype.itemsize
        total += bool(stage) * gathers * _sent(bucket, shards, itemsize)
        if bucket.index in reduced:
            kept = options.gradient_dtype(bucket.master_dtype)
            may_wait = setting.optimizer_tier(bucket.index) is Tier.DEVICE and (
                options.reduce_dtype != "fp32" or kept.itemsize >= 4
            )
            each_time = once = micro_batches, options.wire_dtype(bucket.dtype)
            if setting.accumulation is not Accumulation.SYNCED and may_wait:
                once = 1, kept
            scattered = [(once if stage == 1 else each_time, shards, False)] * bool(stage)
            for (times, dtype), ranks, to_all in (*scattered, (once, replicas * (1 if stage else shards), True)):
                itemsize = None if blocks.takes_gradients(setting, bucket) else dtype.itemsize
                total += times * _sent(bucket, ranks, itemsize, to_all)
    return total


def _sent(bucket: Bucket, ranks: int, itemsize: int | None, all_reduce: bool = False) -> float:
    """A shard for each other rank, or in an all-reduce two pieces of one. Without an `itemsize`, in int8 blocks."""
    pieces = ranks if all_reduce else 1
    message = blocks.message_bytes(bucket, pieces) if itemsize is None else bucket.shard_numel * itemsize / pieces
    return (1 + all_reduce) * (ranks - 1) * message
