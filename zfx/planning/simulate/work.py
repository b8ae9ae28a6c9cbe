"""How many bytes one node moves, and how long it takes under a cost model."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.cost import CostModel, gather_scratch
from zfx.ir.effects import is_view, operands_at
from zfx.ir.graph import bucket_of, find, info, operands, tensors_in, value_of
from zfx.ir.loop import Combine, one_tile
from zfx.ir.op_table import SPECS, Cost, Kind, OpSpec
from zfx.ir.setting import Setting
from zfx.ir.values import Tier, Value
from zfx.lowering.schedule import fused_cast, fused_pack

aten = torch.ops.aten
LEFT_FACTOR: dict[Any, int] = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}


def bytes_moved(node: Node, setting: Setting) -> int:
    """What a rank sends for a collective, or copies for a transfer."""
    source, target = value_of(node.args[0]), value_of(node)
    ranks = setting.layout.mesh.size(*info(node).axes)
    if node.target in ops.TRANSFERS or (node.target is ops.send_receive and ranks > 1):
        return target.nbytes
    whole = target if node.target is ops.all_gather else source
    return (2 if node.target is ops.all_reduce else 1) * whole.nbytes * (ranks - 1) // ranks


def seconds_of(node: Node, setting: Setting) -> float:
    cost, spec = setting.cost, SPECS.get(node.target)
    if node.target is ops.loop:
        return _loop_seconds(node, setting)
    if spec is None or spec.cost is Cost.ROOFLINE:
        return _compute_seconds(node, cost)
    if spec.cost is Cost.FREE or (node.target is ops.pack and node.args[0] and fused_pack(operands(node)[0]) is node):
        return 0.0
    if spec.kind is Kind.COLLECTIVE:
        return _collective_seconds(node, setting)
    if spec.kind is Kind.TRANSFER:
        on_disk = Tier.NVME in (value_of(node.args[0]).tier, value_of(node).tier)
        bandwidth = cost.disk_bandwidth if on_disk else cost.host_link_bandwidth
        return cost.launch_seconds + bytes_moved(node, setting) / bandwidth
    on_host = bucket_of(node) is not None and value_of(node).tier is not Tier.DEVICE
    return cost.launch_seconds + _touched(node, spec) / (
        cost.host_memory_bandwidth if on_host else cost.memory_bandwidth
    )


def _loop_seconds(node: Node, setting: Setting) -> float:
    (body, count), cost = one_tile(node), setting.cost
    seconds = sum(seconds_of(inner, setting) for inner in body.nodes if inner.op == "call_function")
    parts = map(value_of, operands(find(body, ops.results)[0])[0])
    for combine, total in zip(operands(node)[0].combines, tensors_in(info(node).result), strict=True):
        part, arithmetic = next(parts), 0.0
        touched = 2 * (part if combine is Combine.JOIN else total).nbytes
        if combine is Combine.PRODUCT:
            touched += part.nbytes + next(parts).nbytes
            arithmetic = 2 * total.numel * part.shape[1] / _flops_per_second(part, cost)
        seconds += cost.launch_seconds + max(arithmetic, touched / cost.memory_bandwidth)
    return count * seconds


def _flops_per_second(operand: Value, cost: CostModel) -> float:
    return cost.flops_16bit if operand.dtype.itemsize <= 2 else cost.flops_32bit


def _collective_seconds(node: Node, setting: Setting) -> float:
    cost, source, target = setting.cost, value_of(node.args[0]), value_of(node)
    local = 2 * min(source.numel, target.numel) * target.dtype.itemsize
    if target.bucket is not None and source.numel != target.numel:
        wire = target if node.target is ops.all_gather else source
        local += (
            2 * gather_scratch(setting.layout.buckets[target.bucket], cost.native_collectives) * wire.dtype.itemsize
        )
    bandwidth = cost.bandwidth_along(setting.layout.mesh, info(node).axes)
    latency = cost.link_latency * math.ceil(math.log2(setting.layout.mesh.size(*info(node).axes)))
    return cost.launch_seconds + latency + bytes_moved(node, setting) / bandwidth + local / cost.memory_bandwidth


def _touched(node: Node, spec: OpSpec) -> int:
    """The bytes that an op on buffers reads and writes."""
    if spec.cost is Cost.LAUNCH or node.args[0] is None:
        return 0
    if spec.cost is Cost.SCATTER:
        return (2 + len(spec.changes)) * value_of(node.args[0]).nbytes
    cast = fused_cast(node) if node.target is ops.update else None
    touched = (*node.all_input_nodes, *operands_at(node, spec.changes), *([cast] if cast else []))
    return sum(value.nbytes for each in touched for value in tensors_in(info(each).result))


def _compute_seconds(node: Node, cost: CostModel) -> float:
    """The roofline: an op is as slow as the slower of its arithmetic and its memory traffic."""
    if not hasattr(node.target, "tags") and node.target not in ops.ALL:
        return 0.0
    if is_view(node):
        return 0.0
    seconds = _memory_seconds(node, cost)
    if flops := flops_of(node):
        seconds = max(seconds, cost.launch_seconds + flops / _flops_per_second(value_of(node.all_input_nodes[0]), cost))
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
