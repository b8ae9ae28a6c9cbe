"""How long compute takes under a cost model. Passes choose by it, and the simulator adds it up."""

import functools
import math
from typing import Any

import torch
from torch.fx import Graph, Node

from zfx import torch_private
from zfx.ir import ops
from zfx.ir.cost import CostModel
from zfx.ir.effects import is_view
from zfx.ir.graph import find, info, operands, tensors_in, value_of
from zfx.ir.loop import Combine, one_tile
from zfx.ir.op_table import SPECS, Cost
from zfx.ir.values import Phase, Value
from zfx.quantized.linear import QUANTIZED_MATMULS

aten = torch.ops.aten
TOKENS_TO_DWARF_PAGE_FAULTS = 1024  # A weight's matmuls then take about a hundred times as long as its faults.
LAUNCHES_TO_READ_A_COUNT = 200  # A GPU has to finish its queue first.
LEFT_FACTOR: dict[Any, int] = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
LEFT_FACTOR |= {aten.addmm_.default: 1} | dict.fromkeys(QUANTIZED_MATMULS, 0)


def dwarfs_page_faults(graph: Graph) -> bool:
    """Whether a step on the CPU is so long that it may give the memory of its gradients back, and fault it in again."""
    matmuls = find(graph, aten.mm.default, aten.addmm.default, phase=Phase.FORWARD)
    firsts = (*matmuls, *(node.args[2] for node in find(graph, ops.loop, phase=Phase.FORWARD)))
    return any(value_of(node).shape[0] >= TOKENS_TO_DWARF_PAGE_FAULTS for node in firsts)


def compute_seconds(node: Node, cost: CostModel) -> float:
    """The roofline: an op is as slow as the slower of its arithmetic and its memory traffic."""
    if node.target is ops.loop:
        return _loop_seconds(node, cost)
    spec = SPECS.get(node.target)
    if (spec.cost is not Cost.ROOFLINE if spec else not hasattr(node.target, "tags")) or is_view(node):
        return 0.0
    seconds = _memory_seconds(node, cost)
    if flops := flops_of(node):
        _, args = _op_and_arguments(node)
        seconds = max(seconds, cost.launch_seconds + flops / _flops_per_second(value_of(args[0]), cost))
    return seconds


def _op_and_arguments(node: Node) -> tuple[Any, tuple[Any, ...]]:
    """A replay costs what the op that it repeats does."""
    args = operands(node)
    return (args[1], args[2:]) if node.target is ops.replay else (node.target, args)


def _loop_seconds(node: Node, cost: CostModel) -> float:
    body, count = one_tile(node)
    seconds = sum(compute_seconds(inner, cost) for inner in body.nodes if inner.op == "call_function")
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


def _memory_seconds(node: Node, cost: CostModel) -> float:
    touched = sum(value.nbytes for item in (node, *node.all_input_nodes) for value in tensors_in(info(item).result))
    return cost.launch_seconds + touched / cost.memory_bandwidth


def flops_of(node: Node) -> int:
    """Floating-point operations of matmuls, convolutions and attention. Other ops are bound by memory."""
    target, args = _op_and_arguments(node)
    if target in LEFT_FACTOR:
        return 2 * value_of(node).numel * value_of(args[LEFT_FACTOR[target]]).shape[-1]
    if target is aten._grouped_mm.default:
        left, right = (value_of(arg) for arg in args[:2])
        return 2 * (
            left.numel * right.shape[-1] if len(left.shape) <= len(right.shape) else right.numel * left.shape[-2]
        )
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
