"""The size of the messages of collectives that are quantised, or that send only blocks."""

import functools
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.blocks import BLOCK_BYTES, QUANTIZABLE, blocks_per_message
from zfx.ir.cuts import Cut, cuts_of, in_piece
from zfx.ir.graph import bucket_of, info, value_of
from zfx.ir.mesh import SHARD, Mesh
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


class BlockTraffic(NamedTuple):
    """The elements of a rank's piece of its block that other shards hold. It sends about as many as it receives."""

    near: int
    """On its own node."""
    far: int
    kept: int
    """The rest, which its own shard has."""


def sends_blocks(collective: Node) -> bool:
    return value_of(collective).is_block or value_of(collective.args[0]).is_block


def block_traffic(collective: Node, setting: Setting) -> list[BlockTraffic]:
    """For each rank of a replica."""
    bucket = setting.layout.buckets[bucket_of(collective) or 0]
    # Repeated layers differ only in their names and places.
    cuts = tuple(cut._replace(slot=replace(cut.slot, name="", offset=0)) for cut in cuts_of(bucket))
    return _block_traffic(
        cuts, bucket.block_offsets, setting.layout.mesh, str(bucket.axis), setting.cost.ranks_per_node
    )


def among_holders(collective: Node, setting: Setting) -> int:
    """The elements that a rank sends besides, to the others that compute with its block."""
    bucket = setting.layout.buckets[bucket_of(collective) or 0]
    return bucket.block_offsets[-1] - bucket.block_offsets[-1] * bucket.blocks // bucket.ways


@functools.lru_cache(maxsize=256)
def _block_traffic(
    cuts: tuple[Cut, ...], offsets: tuple[int, ...], mesh: Mesh, axis: str, node: int
) -> list[BlockTraffic]:
    ranks, holders = mesh.size(SHARD), mesh.holders(axis)[: mesh.size(axis)]

    def held(first: int, count: int, block: int, piece: int) -> int:
        spans = (slice(cut.in_block(first, block).start, cut.in_block(first + count - 1, block).stop) for cut in cuts)
        parts = (in_piece(span, offsets, slot, piece, len(holders[0])) for slot, span in enumerate(spans))
        return sum(part.stop - part.start for part in parts)

    found = []
    for block, line in enumerate(holders):
        for piece, rank in enumerate(line):
            kept, on_node = held(rank, 1, block, piece), held(rank - rank % node, node, block, piece)
            found.append(BlockTraffic(on_node - kept, held(0, ranks, block, piece) - on_node, kept))
    return found
