"""How many bytes one node moves, and how long it takes under a cost model."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.cost import CostModel, gather_scratch
from zfx.ir.effects import is_view
from zfx.ir.graph import info, operands, tensors_in, value_of
from zfx.ir.setting import Setting
from zfx.ir.values import Tier, Value
from zfx.lowering.schedule import fused_cast, fused_pack

aten = torch.ops.aten
LEFT_FACTOR: dict[Any, int] = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
HANDED_OVER = (ops.parameter, ops.size, ops.tangent, ops.results, ops.gradient, ops.input_gradient, ops.random_state)
FREE = frozenset((*HANDED_OVER, ops.output_gradient, ops.reached, ops.unpack, ops.wait))


def bytes_moved(node: Node, setting: Setting) -> int:
    """What a rank sends for a collective, or copies for a transfer."""
    source, target = map(value_of, operands(node)[:2])
    if node.target in ops.TRANSFERS:
        return target.nbytes
    whole, ranks = target if node.target is ops.all_gather else source, setting.layout.world_size
    return (2 if node.target is ops.all_reduce else 1) * whole.nbytes * (ranks - 1) // ranks


def seconds_of(node: Node, setting: Setting) -> float:
    cost, target = setting.cost, node.target
    if target not in ops.ALL or target in (ops.zeros, ops.replay, ops.opaque):
        return _compute_seconds(node, cost)
    if target in FREE:
        return 0.0
    if target in ops.COLLECTIVES:
        return _collective_seconds(node, setting)
    if target in ops.TRANSFERS:
        on_disk = Tier.NVME in (value_of(node.args[0]).tier, value_of(node).tier)
        bandwidth = cost.disk_bandwidth if on_disk else cost.host_link_bandwidth
        return cost.launch_seconds + bytes_moved(node, setting) / bandwidth
    if target is ops.grad_norm:
        # Each reduction has left its squared norm behind.
        return cost.launch_seconds + (_latency(setting) if setting.layout.ways > 1 else 0.0)
    if target is ops.fused:
        return _memory_seconds(node, cost)  # Matmuls stay outside segments.
    if target is ops.pack_rows:
        return cost.launch_seconds + 3 * value_of(node.args[0]).nbytes / cost.memory_bandwidth
    if target is ops.pack:
        gradient = operands(node)[0]
        if gradient is None:
            return cost.launch_seconds
        copied = 2 * value_of(gradient).nbytes
        return 0.0 if fused_pack(gradient) is node else cost.launch_seconds + copied / cost.memory_bandwidth
    bandwidth = cost.memory_bandwidth if value_of(node).tier is Tier.DEVICE else cost.host_memory_bandwidth
    return cost.launch_seconds + _state_traffic(node) / bandwidth


def _latency(setting: Setting) -> float:
    return setting.cost.link_latency * math.ceil(math.log2(setting.layout.world_size))


def _collective_seconds(node: Node, setting: Setting) -> float:
    cost = setting.cost
    source, target = map(value_of, operands(node)[:2])
    assert target.bucket is not None
    packed = gather_scratch(setting.layout.buckets[target.bucket], cost.native_collectives) * source.dtype.itemsize
    local = 2 * packed + 2 * min(source.numel, target.numel) * target.dtype.itemsize
    on_wire = bytes_moved(node, setting) / cost.link_bandwidth
    return cost.launch_seconds + _latency(setting) + on_wire + local / cost.memory_bandwidth


def _state_traffic(node: Node) -> int:
    """Bytes that an update, cast or accumulation reads and writes."""
    if node.target is not ops.update:
        source, target = map(value_of, operands(node)[:2])
        return source.nbytes + target.nbytes * (2 if node.target is ops.accumulate else 1)
    master, gradient, moments, _ = operands(node)
    cast = fused_cast(node)
    changed = sum(value_of(buffer).nbytes for buffer in (master, *moments))
    return 2 * changed + value_of(gradient).nbytes + (value_of(cast).nbytes if cast else 0)


def _compute_seconds(node: Node, cost: CostModel) -> float:
    """The roofline: an op is as slow as the slower of its arithmetic and its memory traffic."""
    if not hasattr(node.target, "tags") and node.target not in ops.ALL:
        return 0.0
    if is_view(node):
        return 0.0
    seconds = _memory_seconds(node, cost)
    if flops := flops_of(node):
        narrow = value_of(node.all_input_nodes[0]).dtype.itemsize <= 2
        seconds = max(seconds, cost.launch_seconds + flops / (cost.flops_16bit if narrow else cost.flops_32bit))
    return seconds


def _memory_seconds(node: Node, cost: CostModel) -> float:
    touched = sum(value.nbytes for item in (node, *node.all_input_nodes) for value in tensors_in(info(item).result))
    return cost.launch_seconds + touched / cost.memory_bandwidth


def flops_of(node: Node) -> int:
    """Floating-point operations of matmuls, convolutions and attention. Other ops are bound by memory."""
    target: Any
    target, args = (
        (operands(node)[1], operands(node)[2:]) if node.target is ops.replay else (node.target, operands(node))
    )
    if target in LEFT_FACTOR:
        return 2 * value_of(node).numel * value_of(args[LEFT_FACTOR[target]]).shape[-1]
    if target is aten.convolution.default:
        return _convolution_flops(value_of(args[0]) if args[6] else value_of(node), value_of(args[1]))
    if target is aten.convolution_backward.default:
        return sum(args[10][:2]) * _convolution_flops(value_of(args[1 if args[7] else 0]), value_of(args[2]))
    if names := _attention_arguments(target):
        named = dict(zip(names, args, strict=False)) | node.kwargs
        query, key, value = (value_of(named[name]).shape for name in ("query", "key", "value"))
        scores = math.prod(query[:-1]) * key[-2] // (2 if named.get("is_causal") else 1)
        # Backward computes the scores again.
        widths = query[-1] + value[-1] if names[0] == "query" else 3 * query[-1] + 2 * value[-1]
        return 2 * scores * widths
    return 0


def _convolution_flops(positions: Value, weight: Value) -> int:
    return 2 * positions.numel * math.prod(weight.shape[1:])


@functools.cache
def _attention_arguments(target: Any) -> tuple[str, ...]:
    schema = torch_private.op_schema(target)
    is_attention = schema is not None and "scaled_dot_product" in schema.name
    return tuple(argument.name for argument in schema.arguments) if is_attention else ()
