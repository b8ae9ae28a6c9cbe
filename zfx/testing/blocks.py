"""What `quantize_traffic` does to values and to bytes, worked out afresh."""

import math

import torch
from torch import Tensor

from zfx.ir.layout import Bucket, Slot
from zfx.ir.setting import Setting

SIZE, STEPS = 64, 126
ERROR = 0.5 / STEPS
"""The most that one trip changes a value, relative to the largest in its block."""


def takes_weights(setting: Setting, bucket: Bucket) -> bool:
    is_asked = setting.options.quantize_traffic in (True, "weights")
    return is_asked and _can_take(bucket) and setting.shards_weights(bucket.index) and bucket.ways > 1


def takes_gradients(setting: Setting, bucket: Bucket) -> bool:
    return setting.options.quantize_traffic in (True, "gradients") and _can_take(bucket)


def _can_take(bucket: Bucket) -> bool:
    return not bucket.axis and bucket.dtype.is_floating_point and bucket.dtype.itemsize in (2, 4)


def message_bytes(bucket: Bucket, pieces: int) -> int:
    return math.ceil(sum(math.ceil(slot.chunk / SIZE) for slot in bucket.slots) / pieces) * (SIZE + 4)


def rounded(values: Tensor) -> Tensor:
    """Flat values, as they arrive."""
    arrived = values.float().clone()
    for block in arrived.split(SIZE) if len(arrived) else ():
        step = (block.nan_to_num(0, 0, 0).abs().max() / STEPS).clamp(min=2.0**-126)
        block.copy_((block / step).round() * step)
    return arrived


def by_slot(values: Tensor, slots: Tensor) -> Tensor:
    return torch.cat([rounded(values[slots == slot]) for slot in slots.unique()]) if len(values) else values


def gathered(weight: Tensor, slot: Slot) -> Tensor:
    """A scalar doesn't travel."""
    if not weight.dim() or not weight.numel():
        return weight
    return torch.cat(list(map(rounded, weight.flatten().split(slot.chunk)))).view(weight.shape).to(weight.dtype)
