"""The results of the commonest ops on contiguous tensors, which are contiguous too.

torch's rules serve every layout, so they compare each symbolic stride with each other. That takes milliseconds, and
leaves the trace with many assumptions that say nothing.
"""

import math
from typing import Any

import torch
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.ir.effects import schema_of

aten = torch.ops.aten
VIEWS = (aten.view.default, aten._unsafe_view.default)
Outcome = tuple[list[Any], torch.dtype]


def has_rule(op: Any) -> bool:
    schema = schema_of(op)
    is_plain = schema is not None and schema.is_pure and not (schema.is_random or schema.aliased)
    return op in VIEWS or (is_plain and op.namespace == "aten" and torch.Tag.pointwise in op.tags)


def apply_rule(op: Any, args: tuple, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Outcome | None:
    """`tensors` are those among the operands. None leaves the case to torch, as well as any error."""
    if op in VIEWS:
        shape = _viewed(tensors[0].shape, list(args[1]))
        return None if shape is None else (shape, tensors[0].dtype)
    if kwargs.get("memory_format") not in (None, torch.contiguous_format) or (shape := _broadcast(tensors)) is None:
        return None
    dtype = _dtype(op, args, kwargs)
    return None if dtype is None else (shape, dtype)


def _is_literal(size: Any, number: int) -> bool:
    return type(size) is int and size == number


def _viewed(old: torch.Size, new: list[Any]) -> list[Any] | None:
    unknown = [axis for axis, size in enumerate(new) if _is_literal(size, -1)]
    known = [size for size in new if not _is_literal(size, -1)]
    if len(unknown) > 1 or not all(size > 0 for size in (*old, *known)):
        return None
    total, share = math.prod(old), math.prod(known)
    for axis in unknown:
        new[axis] = total // share
    return new if (total % share == 0 if unknown else total == share) else None


def _broadcast(tensors: list[torch.Tensor]) -> list[Any] | None:
    shape = []
    for axis in range(-max(tensor.dim() for tensor in tensors), 0):
        sizes = (tensor.shape[axis] for tensor in tensors if tensor.dim() >= -axis)
        wide = {s if type(s) is int else torch_private.expression_of(s): s for s in sizes if not _is_literal(s, 1)}
        if len(wide) > 1:
            return None
        shape.append(next(iter(wide.values()), 1))
    return shape


def _dtype(op: Any, args: tuple, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The kernel tells, on one element. Promotion goes by whether a tensor has dimensions."""

    def small(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.ones((1,) * value.dim(), dtype=value.dtype, device="cpu")
        return torch_private.example_of(value)

    try:
        with torch_private.without_dispatch_modes():
            call: Any = map_aggregate((args, kwargs), small)
            result = op(*call[0], **call[1])
    except Exception:
        return None
    return result.dtype if isinstance(result, torch.Tensor) else None
