"""Where a phase uses just this rank's block of each weight in a bucket, only those blocks travel."""

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, remove_dead_code
from zfx.ir.graph import Cursor, annotate, find, info, operands, phase_of, substitute, value_of
from zfx.ir.layout import Bucket
from zfx.ir.mesh import COORDINATES
from zfx.ir.parts import SPREAD
from zfx.ir.pass_spec import Property, declare
from zfx.ir.roofline import LEFT_FACTOR
from zfx.ir.setting import Setting
from zfx.ir.values import Form, Role, Tier

aten = torch.ops.aten


@declare(needs=Property.SPLIT | Property.SHARDED_WEIGHTS)
def blocks(graph: Graph, setting: Setting) -> Graph:
    for origin, buffers in whole_buffers(graph, setting).items():
        bucket = setting.layout.buckets[operands(origin)[0]]
        uses = [user for buffer in buffers for user in buffer.users if user.target in (ops.unpack, ops.pack)]
        if all(_takes_block(use, bucket, setting) for use in uses):
            hold_blocks(buffers, bucket, setting)
            for use in uses:
                _unpack_block(use) if use.target is ops.unpack else _pack_block(use, origin)
    return remove_dead_code(graph)


def whole_buffers(graph: Graph, setting: Setting) -> dict[Node, list[Node]]:
    """The temporaries that a split bucket is gathered into or reduced from, each with the nodes that give it."""
    aliases, found = Aliases(graph), dict[Node, list[Node]]()
    for node in find(graph, ops.allocate, ops.all_gather, ops.wait, ops.rescale):
        value, origin = value_of(node), aliases.root(node)
        is_whole = origin.target is ops.allocate and value.span is None and value.tier is Tier.DEVICE
        if is_whole and setting.layout.buckets[operands(origin)[0]].axis:
            found.setdefault(origin, []).append(node)
    return found


def hold_blocks(buffers: list[Node], bucket: Bucket, setting: Setting) -> None:
    axis, origin = str(bucket.axis), buffers[0]
    if pieces := [user for user in origin.users if user.target is ops.piece]:  # An offloaded shard has no place in it.
        shard = Cursor.after(origin).allocate(value_of(origin).sliced(0, bucket.shard_numel))
        Cursor.after(buffers[-1]).add(ops.discard, shard)
        for piece in pieces:
            piece.replace_input_with(origin, shard)
    for buffer in buffers:
        value = value_of(buffer)
        annotate(
            buffer, result=value.but(shape=bucket.block_offsets[-1:], placements=value.placements.but(Form.SHARD, axis))
        )
        for reduction in [user for user in buffer.users if user.target is ops.reduce_scatter]:
            reduction.update_arg(2, operands(reduction)[2] * setting.layout.mesh.copies(axis))


def _takes_block(use: Node, bucket: Bucket, setting: Setting) -> bool:
    slot, rank = setting.layout.places[operands(use)[-1]][1], COORDINATES[str(bucket.axis)]
    if use.target is ops.pack:
        value = operands(use)[0]
        return value is None or (
            value.target is SPREAD and (value.args[1], value.args[3].name) == (slot.split_dim, rank)
        )
    length = bucket.block_shape(slot)[slot.split_dim]

    def is_block(view: Node) -> bool:
        if view.target is not aten.narrow.default or not isinstance(start := view.args[2], Node):
            return False
        return (view.args[1], start.args, view.args[3]) == (slot.split_dim, (f"{rank} * {length}",), length)

    return all(map(is_block, use.users))


def _unpack_block(unpack: Node) -> None:
    for view in list(unpack.users):
        annotate(unpack, result=value_of(view).but(role=Role.WEIGHT))
        substitute(view, unpack)


def _pack_block(pack: Node, origin: Node) -> None:
    if (spread := operands(pack)[0]) is None:
        return
    pack.update_arg(0, source := spread.args[0])
    if source.target in LEFT_FACTOR and len(source.users) == 2 and phase_of(source) is info(pack).phase:
        source.append(pack)  # so that the matmul writes straight into the bucket
        if source < origin:
            source.prepend(origin)
