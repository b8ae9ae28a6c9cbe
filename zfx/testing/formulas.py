"""The ZeRO paper's formulas, taken bucket by bucket. Sizes include padding."""

from collections import Counter
from collections.abc import Collection

from zfx.ir.setting import Accumulation, Setting
from zfx.ir.values import Tier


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
            gradients = shard if strategy.stage >= 2 or optimizer_tier is not Tier.DEVICE else whole
            held[optimizer_tier] += gradients * options.gradient_dtype(bucket.master_dtype).itemsize
            held[optimizer_tier] += shard * (has_master + len(setting.optimizer_state)) * bucket.master_dtype.itemsize
    return held


def wire_bytes(setting: Setting, micro_batches: int, reads: Counter[int], reduced: Collection[int]) -> float:
    """What a rank sends in a step. `reads` counts the phases that read each bucket: forward, and mostly backward."""
    options, stage, replicas = setting.options, setting.strategy.stage, setting.layout.replicas
    total, shards = 0.0, setting.layout.world_size // replicas
    for bucket in setting.layout.buckets:
        gathers = micro_batches * reads[bucket.index] if setting.shards_weights(bucket.index) else bucket.trainable
        sent = bool(stage) * gathers * bucket.dtype.itemsize * (1 - 1 / shards)
        if bucket.index in reduced:
            kept = options.gradient_dtype(bucket.master_dtype)
            each_time = once = micro_batches * options.wire_dtype(bucket.dtype).itemsize
            may_wait = setting.optimizer_tier(bucket.index) is Tier.DEVICE and (
                options.reduce_dtype != "fp32" or kept.itemsize >= 4
            )
            if setting.accumulation is not Accumulation.SYNCED and may_wait:
                once = kept.itemsize
            if stage == 0:
                sent += 2 * once * (1 - 1 / (shards * replicas))
            else:
                sent += (once if stage == 1 else each_time) * (1 - 1 / shards) + 2 * once * (1 - 1 / replicas) / shards
        total += sent * bucket.whole_numel
    return total
