"""16-bit matmuls for processors without instructions for them, where torch's fp32 matmul is much faster.

Operands are widened a tile at a time, summed in fp32 and rounded once. torch's own kernels do the same arithmetic.
"""

import functools
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zfx import torch_private
from zfx.errors import OptionError
from zfx.ir.attention import ATTEND_BACKWARD

aten = torch.ops.aten
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
TILE = 1024  # rows or columns, which bounds the work space at four blocks of 4 MiB
FEWEST_ROWS = 16  # A thinner matmul is bound by reading its operands, which widening would repeat.
FEWEST_MULTIPLICATIONS = 1 << 20


@functools.cache
def widened_dtypes() -> frozenset[torch.dtype]:
    choice = os.environ.get("ZFX_PRODUCTS") or "auto"
    if choice not in ("auto", "torch"):
        raise OptionError(f"ZFX_PRODUCTS is {choice!r}; set it to 'auto' or 'torch', or unset it")
    if choice == "torch" or platform.machine() not in ("x86_64", "AMD64"):
        return frozenset()
    return frozenset((torch.bfloat16, torch.float16)) - torch_private.native_x86_matmuls()


def _is_worthwhile(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape[-2:], right.shape[-1]) >= FEWEST_ROWS and (
        left.numel() * right.shape[-1] >= FEWEST_MULTIPLICATIONS
    )


def _tiles(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _tiled(bias: Tensor | None, left: Tensor, right: Tensor, out: Tensor | None, alpha: float = 1) -> Tensor:
    out = left.new_empty(len(left), right.shape[1]) if out is None else out
    first, *others = _tiles(len(right), TILE)
    for rows in _tiles(len(left), TILE):
        leading = left[rows, first].float()
        for columns in _tiles(right.shape[1], TILE):
            total = torch.mm(leading, right[first, columns].float())
            for terms in others:
                total.addmm_(left[rows, terms].float(), right[terms, columns].float())
            if alpha != 1:
                total.mul_(alpha)
            out[rows, columns] = total if bias is None else total.add_(bias.expand_as(out)[rows, columns])
    return out


def mm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _tiled(None, left, right, out) if _is_worthwhile(left, right) else torch.mm(left, right, out=out)


def addmm(bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor | None = None, **factors: Any) -> Tensor:
    if "beta" in factors or not _is_worthwhile(left, right):
        return torch.addmm(bias, left, right, out=out, **factors)
    return _tiled(bias, left, right, out, **factors)


def addmm_(total: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    if "beta" in factors or not _is_worthwhile(left, right):
        return total.addmm_(left, right, **factors)
    return _tiled(total, left, right, total, **factors)


def bmm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    if not _is_worthwhile(left, right):
        return torch.bmm(left, right, out=out)
    out = left.new_empty(*left.shape[:2], right.shape[2]) if out is None else out
    if at_once := TILE**2 // max(matrices[0].numel() for matrices in (left, right, out)):
        for batch in _tiles(len(left), at_once):
            out[batch] = torch.bmm(left[batch].float(), right[batch].float())
    else:
        for operands in zip(left, right, out, strict=True):
            _tiled(None, *operands)
    return out


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() < 3 or left.shape[:-2] != right.shape[:-2]:
        return torch.matmul(left, right)
    return bmm(left.flatten(0, -3), right.flatten(0, -3)).unflatten(0, left.shape[:-2])


def attention_backward(incoming: Tensor, *args: Any, op: Any = ATTENTION_BACKWARD, **kwargs: Any) -> tuple[Tensor, ...]:
    """Its kernel is made of the slowest kinds of matmul. Forward's is fast enough as it is."""

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype is incoming.dtype else value

    gradients = op(widen(incoming), *map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
    return tuple(gradient.to(incoming.dtype) for gradient in gradients)


WIDENED: dict[Any, Callable[..., Any]] = {
    aten.mm.default: mm,
    aten.addmm.default: addmm,
    aten.addmm_.default: addmm_,
    aten.bmm.default: bmm,
    aten.matmul.default: matmul,
    ATTENTION_BACKWARD: attention_backward,
    ATTEND_BACKWARD: functools.partial(attention_backward, op=ATTEND_BACKWARD),
}
"""What stands in for an op, and for its variant with `out`."""


def add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """`total` is in fp32, and is overwritten if `beta` is 0. A product in fp16 could overflow, so that is widened."""
    widens = left.dtype is torch.float16 or left.dtype in widened_dtypes()
    for columns in _tiles(right.shape[1], TILE):
        factor = right[:, columns].float() if widens else right[:, columns]
        for rows in _tiles(len(left), TILE):
            block = total[rows, columns]
            if widens:
                block.addmm_(left[rows].float(), factor, beta=beta)
            else:
                (block.add_ if beta else block.copy_)(left[rows] @ factor)
