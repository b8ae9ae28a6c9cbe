"""Runs the bodies of `loop` and `deferred` nodes, which are lowered as a step's forward is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zfx import torch_private
from zfx.ir.effects import Aliases
from zfx.ir.graph import SIZE_NAMESPACE, value_of
from zfx.ir.loop import Body, Combine, Loop
from zfx.ir.values import Phase
from zfx.lowering.codegen import generate
from zfx.lowering.schedule import schedule
from zfx.runtime.deferred import Deferred, Promise
from zfx.runtime.device import cpu_matmul
from zfx.runtime.device.cpu_ops import CPU_OPS
from zfx.runtime.fusion import run_segment

Function = Callable[[list[Any]], list[Tensor]]
_LOWERED: dict[tuple[str, torch.device], Function] = {}


def bodies_on(device: torch.device) -> dict[str, Callable[..., Any]]:
    """What generated code calls for these nodes."""
    return {
        "loop": lambda loop, *arguments: run_loop(_lowered(loop, device), loop, *arguments),
        "deferred": lambda body, *inputs: _defer(_lowered(body, device), body, device, inputs),
    }


def _lowered(body: Body, device: torch.device) -> Function:
    if (body.key, device) not in _LOWERED:
        graph, aliases = body.graph, Aliases(body.graph)
        code = generate(
            graph, schedule(graph, Phase.FORWARD, aliases), aliases, CPU_OPS if device.type == "cpu" else None
        )
        names: dict[str, Any] = code.constants | {"fused": run_segment}
        names["zeros"] = lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device)
        forward = code.procedure.bind(names)
        _LOWERED[body.key, device] = lambda values: forward(values, {}, {})[0]
    return _LOWERED[body.key, device]


def _defer(function: Function, body: Body, device: torch.device, inputs: Sequence[Any]) -> Tensor:
    value = value_of(body.outputs[0])
    symbols = {node.name: given for node, given in zip(body.inputs, inputs, strict=True) if isinstance(given, int)}
    shape = [eval(size, SIZE_NAMESPACE | symbols) for size in value.symbolic_shape or ()] or value.shape
    return Deferred.of(Promise(lambda: function(list(inputs))[0]), shape, value.dtype, device)


def run_loop(body: Function, loop: Loop, skipped: Tensor | None, *inputs: Any) -> list[Tensor]:
    length = len(inputs[0])
    if any(isinstance(tensor, Tensor) and torch_private.is_batched(tensor) for tensor in inputs):
        # A batch of gradients can't be written into plain tensors.
        parts = body([*inputs, length])
        return [parts.pop(0) @ parts.pop(0) if how is Combine.PRODUCT else parts.pop(0) for how in loop.combines]
    kept = None if skipped is None else skipped.logical_not().flatten().nonzero().flatten()
    if kept is not None and len(kept) in (0, length):
        # If all are skipped, one row gives the zeros in their shapes.
        kept = None if len(kept) == length else kept.new_zeros(1)
    count = length if kept is None else len(kept)
    size = max(loop.tiles(count)[1], 1)  # A rank's part may have no rows.
    results: list[Any] = [None] * len(loop.combines)
    for start in range(0, max(count, 1), size):
        rows = slice(start, start + size) if kept is None else kept[start : start + size]
        cut = [tensor[rows] for tensor in inputs[: loop.cut]]
        _combine(loop, results, body([*cut, *inputs[loop.cut :], len(cut[0])]), rows, length)
    return results


def _combine(loop: Loop, results: list[Any], parts: list[Tensor], rows: slice | Tensor, length: int) -> None:
    for place, combine in enumerate(loop.combines):
        part, is_first = parts.pop(0), results[place] is None
        wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
        if combine is Combine.JOIN:
            if is_first:
                results[place] = _empty((length, *part.shape[1:]), part.dtype, part.device)
                results[place] = results[place] if isinstance(rows, slice) else results[place].zero_()
            results[place][rows] = part
        elif combine is Combine.SUM:
            results[place] = part.to(wide, copy=True) if is_first else results[place].add_(part)
        else:
            right = parts.pop(0)
            if is_first:
                results[place] = _empty((len(part), right.shape[1]), wide, part.device)
            _add_product(results[place], part, right, beta=0 if is_first else 1)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return CPU_OPS.empty(list(shape), dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    if left.dtype is total.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        cpu_matmul.add_product(total, left, right, beta)
