"""How many bytes one node moves, and how long it takes under a cost model."""

import math

from torch.fx import Node

from zfx.ir import ops
from zfx.ir.cost import gather_scratch
from zfx.ir.effects import operands_at
from zfx.ir.graph import bucket_of, info, operands, tensors_in, value_of
from zfx.ir.op_table import SPECS, Cost, Kind, OpSpec
from zfx.ir.roofline import compute_seconds
from zfx.ir.setting import Setting
from zfx.ir.traffic import among_holders, block_traffic, quantized_bytes, sends_blocks
from zfx.ir.values import Tier
from zfx.lowering.schedule import fused_cast, fused_pack


def bytes_moved(node: Node, setting: Setting) -> int:
    """What a rank sends for a collective, or copies for a transfer. Where ranks differ, it is their mean."""
    source, target = value_of(node.args[0]), value_of(node)
    ranks = setting.layout.mesh.size(*info(node).axes)
    if node.target in ops.TRANSFERS or (node.target is ops.send_receive and ranks > 1):
        return target.nbytes
    whole = target if node.target is ops.all_gather else source
    if sends_blocks(node):
        direct = sum(near + far for near, far, _ in block_traffic(node, setting)) // ranks
        return (direct + among_holders(node, setting)) * whole.dtype.itemsize
    nbytes = quantized_bytes(node, setting) if info(node).quantized else whole.nbytes
    return (2 if node.target is ops.all_reduce else 1) * nbytes * (ranks - 1) // ranks


def seconds_of(node: Node, setting: Setting) -> float:
    cost, spec = setting.cost, SPECS.get(node.target)
    if spec is None or spec.cost is Cost.ROOFLINE:
        return compute_seconds(node, cost)
    if spec.cost is Cost.FREE or (node.target is ops.pack and node.args[0] and fused_pack(operands(node)[0]) is node):
        return 0.0
    if node.target in ops.ON_WAVES:
        return _wave_seconds(node, setting)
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


def _wave_seconds(node: Node, setting: Setting) -> float:
    cost, wave = setting.cost, operands(node)[0]
    if node.target is ops.orthogonalize:
        return cost.launch_seconds + wave.flops / cost.flops_16bit
    seconds = 0.0
    for matrix in wave.matrices:  # Each takes about four launches, and reads and writes its part twice.
        speeds = (cost.memory_bandwidth, cost.host_memory_bandwidth, cost.disk_bandwidth)
        bandwidth = dict(zip(Tier, speeds, strict=True))[setting.optimizer_tier(matrix.bucket)]
        itemsize = setting.layout.buckets[matrix.bucket].master_dtype.itemsize
        seconds += 4 * (cost.launch_seconds + matrix.slot.chunk * itemsize / bandwidth)
    return seconds


def _collective_seconds(node: Node, setting: Setting) -> float:
    cost, source, target = setting.cost, value_of(node.args[0]), value_of(node)
    local = 2 * min(source.numel, target.numel) * target.dtype.itemsize
    if info(node).quantized:
        local += max(source.nbytes, target.nbytes) + 2 * quantized_bytes(node, setting)
    elif target.bucket is not None and source.numel != target.numel and not sends_blocks(node):
        wire = target if node.target is ops.all_gather else source
        local += (
            2 * gather_scratch(setting.layout.buckets[target.bucket], cost.native_collectives) * wire.dtype.itemsize
        )
    wire_seconds = _wire_seconds(node, setting)
    hops = math.ceil(math.log2(setting.layout.mesh.size(*info(node).axes))) if wire_seconds else 0
    return cost.launch_seconds + hops * cost.link_latency + wire_seconds + local / cost.memory_bandwidth


def _wire_seconds(node: Node, setting: Setting) -> float:
    """Of the slowest rank, for which the others wait."""
    cost, mesh, axes = setting.cost, setting.layout.mesh, info(node).axes
    if sends_blocks(node):
        itemsize = value_of(node if node.target is ops.all_gather else node.args[0]).dtype.itemsize
        direct = max(cost.direct_seconds(mesh, near, far) for near, far, _ in set(block_traffic(node, setting)))
        ring = cost.bandwidth_among_holders(mesh, setting.layout.buckets[bucket_of(node) or 0].blocks)
        return itemsize * (direct + among_holders(node, setting) / ring)
    if node.target is ops.all_to_all and cost.spans_nodes(mesh, axes):
        neighbours = max(cost.ranks_per_node // mesh.stride(axes[-1]), 1)
        share = (neighbours - 1) / (mesh.size(*axes) - 1) if neighbours < mesh.size(*axes) else 0
        return bytes_moved(node, setting) * cost.direct_seconds(mesh, share, 1 - share)
    return bytes_moved(node, setting) / cost.bandwidth_along(mesh, axes)


def _touched(node: Node, spec: OpSpec) -> int:
    """The bytes that an op on buffers reads and writes."""
    if spec.cost is Cost.LAUNCH or node.args[0] is None:
        return 0
    if spec.cost is Cost.SCATTER:
        return (2 + len(spec.changes)) * value_of(node.args[0]).nbytes
    cast = fused_cast(node) if node.target is ops.update else None
    touched = (*node.all_input_nodes, *operands_at(node, spec.changes), *([cast] if cast else []))
    return sum(value.nbytes for each in touched for value in tensors_in(info(each).result))
