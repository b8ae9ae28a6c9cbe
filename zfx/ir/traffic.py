"""Which collectives are quantised, and the size of their messages."""

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.blocks import BLOCK_BYTES, QUANTIZABLE, blocks_per_message
from zfx.ir.graph import bucket_of, info
from zfx.ir.setting import Setting


def is_to_be_quantized(collective: Node, setting: Setting) -> bool:
    """Weights that stay whole are gathered exactly, since a rank may read or save those without the others."""
    index, options = bucket_of(collective), setting.options
    if index is None or setting.layout.buckets[index].dtype not in QUANTIZABLE:
        return False
    if setting.layout.buckets[index].axis:  # Blocks travel exactly, and so must the whole.
        return False
    if setting.layout.mesh.size(*info(collective).axes) == 1:
        return False
    if collective.target is ops.all_gather:
        return options.quantizes("weights") and setting.shards_weights(index)
    return options.quantizes("gradients")


def quantized_bytes(collective: Node, setting: Setting) -> int:
    """Of one message for each rank, this one included."""
    bucket, ranks = setting.layout.buckets[bucket_of(collective) or 0], setting.layout.mesh.size(*info(collective).axes)
    return ranks * blocks_per_message(bucket, ranks if collective.target is ops.all_reduce else 1) * BLOCK_BYTES
