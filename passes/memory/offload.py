"""ZeRO-Offload and ZeRO-Infinity: moves state to the host or to disk, and streams it in pieces of bounded size."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx.ir import ops
from zfx.ir.effects import Aliases, remove_dead_code
from zfx.ir.graph import Cursor, erase, find, info, operands, retype, value_of
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.values import Phase, Role, Span, Tier

TIERS = list(Tier)
PIECE_ALIGNMENT = 4096  # elements, so that a piece of any dtype starts on a disk block


@declare(needs=Property.SHARDED_GRADIENTS, gives=Property.OFFLOADED)
def offload(graph: Graph, setting: Setting) -> Graph:
    aliases = Aliases(graph)
    for node in graph.nodes:
        root = aliases.root(node)
        if root.target is ops.state and value_of(root).bucket is not None and node.target is not ops.unpack:
            kind, bucket = operands(root)
            tier = setting.weight_tier(bucket) if kind == "weight" else setting.optimizer_tier(bucket)
            if tier is not Tier.DEVICE:
                retype(node, tier=tier)
    for node in find(graph, ops.all_gather):
        if value_of(node.args[0]).tier is not Tier.DEVICE:
            _fetch_before_gather(node, setting)
    for node in find(graph, *ops.REDUCTIONS):
        if value_of(node).tier is not Tier.DEVICE:
            _offload_after_reduction(node, setting)
    _stream_updates(graph, setting)
    return remove_dead_code(graph)


def _spans(buffer: Node, setting: Setting) -> list[Span]:
    step = -(-setting.options.staging_size // PIECE_ALIGNMENT) * PIECE_ALIGNMENT
    length = value_of(buffer).numel
    return [(start, min(start + step, length)) for start in range(0, length, step)]


def _start_copy(cursor: Cursor, source: Node, target: Node) -> Node:
    towards_device = TIERS.index(value_of(target).tier) < TIERS.index(value_of(source).tier)
    return cursor.start(ops.prefetch if towards_device else ops.offload, source, target)


def _staging(cursor: Cursor, like: Node, tier: Tier = Tier.CPU) -> Node:
    return cursor.allocate(value_of(like).but(tier=tier))


def _copy(cursor: Cursor, source: Node, target: Node) -> Node:
    """Copies between any two tiers. The device and the disk meet in host memory."""
    if Tier.CPU in (value_of(source).tier, value_of(target).tier):
        return cursor.wait(_start_copy(cursor, source, target))
    staging = _copy(cursor, source, _staging(cursor, source))
    arrived = _copy(cursor, staging, target)
    cursor.add(ops.discard, staging)
    return arrived


def _fetch_before_gather(gather: Node, setting: Setting) -> None:
    """The shard goes straight to its place in the whole buffer."""
    shard, whole = operands(gather)
    cursor = Cursor.before(gather)
    for span in _spans(shard, setting):
        _copy(cursor, cursor.piece(shard, *span), cursor.piece(whole, *span))
    gather.update_arg(0, cursor.piece(whole, 0, value_of(shard).numel))


def _offload_after_reduction(reduction: Node, setting: Setting) -> None:
    partial, total, scale = operands(reduction)
    (wait,) = reduction.users
    op: Any = reduction.target
    cursor = Cursor.before(reduction)
    # Sums stay in fp32, so that offloading changes no result. One rank has nothing to sum.
    dtype = value_of(partial).dtype
    dtype = torch.promote_types(dtype, torch.float32) if setting.layout.world_size > 1 else dtype
    summed = cursor.allocate(value_of(total).but(tier=Tier.DEVICE, dtype=dtype))
    summed = cursor.wait(cursor.start(op, partial, summed, 1.0, axes=info(reduction).axes))
    for span in _spans(total, setting):
        source, target = cursor.piece(summed, *span), cursor.piece(total, *span)
        arrived = _copy(cursor, source, _staging(cursor, source))
        if value_of(total).tier is Tier.CPU:
            cursor.add(ops.accumulate, arrived, target, scale, result=value_of(target))
        else:
            earlier = _copy(cursor, target, _staging(cursor, target))
            _copy(cursor, cursor.add(ops.accumulate, arrived, earlier, scale, result=value_of(earlier)), target)
            cursor.add(ops.discard, earlier)
        cursor.add(ops.discard, arrived)
    cursor.add(ops.discard, summed)
    erase([reduction, wait])


@dataclass
class _Piece:
    """The update of one span of one bucket."""

    update: Node
    span: Span
    is_last: bool
    homes: list[Node] = field(default_factory=list)
    reads: list[Node] = field(default_factory=list)


def _stream_updates(graph: Graph, setting: Setting) -> None:
    pieces = []
    for update in find(graph, ops.update):
        if any(value_of(node).tier is not Tier.DEVICE for node in (update, *update.users)):
            spans = _spans(update, setting)
            pieces += [_Piece(update, span, span == spans[-1]) for span in spans]
    if not pieces:
        return
    # Reads run one piece ahead, into the next bucket too, so that bucket's state must be named by then.
    (norm,) = find(graph, ops.grad_norm)
    for state in find(graph, ops.state, phase=Phase.UPDATE):
        if norm not in state.users and state.args[0] != "gradient":
            norm.prepend(state)
    _start_reads(Cursor.before(pieces[0].update), pieces[0])
    for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
        if following:
            _start_reads(Cursor.before(piece.update, info(following.update).module), following)
        _update_piece(Cursor.before(piece.update), piece)


def _start_reads(cursor: Cursor, piece: _Piece) -> None:
    master, gradient, moments, _ = operands(piece.update)
    for buffer in (master, gradient, *moments):
        whole = operands(buffer)[0] if buffer.target is ops.piece else buffer
        home = cursor.piece(whole, *piece.span)
        piece.homes.append(home)
        on_disk = value_of(home).tier is Tier.NVME
        piece.reads.append(_start_copy(cursor, home, _staging(cursor, home)) if on_disk else home)


def _update_piece(cursor: Cursor, piece: _Piece) -> None:
    buffers = [cursor.wait(read) if value_of(read).in_flight else read for read in piece.reads]
    master, gradient, *moments = buffers
    updated = cursor.add(ops.update, master, gradient, moments, piece.update.args[3], result=value_of(master))
    cast = next((user for user in piece.update.users if user.target is ops.cast), None)
    if cast is not None:
        weight = operands(cast)[1]
        target = cursor.piece(operands(weight)[0] if weight.target is ops.piece else weight, *piece.span)
        tier = value_of(master).tier
        rounded = target if value_of(target).tier is tier else _staging(cursor, target, tier)
        cursor.add(ops.cast, updated, rounded, result=value_of(rounded))
        if rounded is not target:
            _copy(cursor, rounded, target)
            cursor.add(ops.discard, rounded)
    for buffer, home in zip(buffers, piece.homes, strict=True):
        if buffer is not home:
            if value_of(home).role is not Role.GRADIENT:
                _copy(cursor, buffer, home)
            cursor.add(ops.discard, buffer)
    if piece.is_last:
        if cast is not None:
            cast.replace_all_uses_with(operands(cast)[1])
        erase([piece.update] if cast is None else [piece.update, cast])
