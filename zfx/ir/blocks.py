"""The form in which quantised buckets travel: blocks of int8 codes, each with an fp32 scale.

A rank's rows of each parameter begin a block, so no scale serves two parameters.
"""

import torch

from zfx.ir.layout import Bucket, Slot

BLOCK = 64  # elements, as in csrc/blocks.h
BLOCK_BYTES = 4 + BLOCK
QUANTIZABLE = (torch.float32, torch.bfloat16, torch.float16)


def blocks_in(slot: Slot) -> int:
    """For one rank's rows."""
    return -(-slot.chunk // BLOCK)


def blocks_per_message(bucket: Bucket, pieces: int = 1) -> int:
    """A message is a shard, or for an all-reduce one of as many `pieces` of it as there are ranks."""
    return -(-sum(map(blocks_in, bucket.slots)) // pieces)
