"""What every backend offers, and the argument checks that keep native code inside its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from zfx.errors import OptionError, ZfxError
from zfx.ir.blocks import BLOCK, BLOCK_BYTES, QUANTIZABLE
from zfx.ir.state import FLOOR_DTYPE, MOMENT_BLOCK
from zfx.runtime.kernels.rules import Adam8Rule, Rule
from zfx.runtime.kernels.table import FULL_UPDATE_WIDTH, Table


class KernelError(ZfxError):
    """A kernel did not compile, load or launch."""


class Unavailable(KernelError):
    """This installation lacks a backend, so torch's ops stand in."""


class Kernels(ABC):
    """Tensors are flat, contiguous and on `device`, at any alignment. Nothing outside a table's rows is touched.

    Rows must not overlap in a tensor that is written. Writes are invisible to autograd and its version counters.
    """

    def __init__(self, device: torch.device, name: str) -> None:
        self.device = device
        self.name = name

    def combine(
        self,
        table: Table,
        source: Tensor,
        target: Tensor,
        *,
        parts: Tensor | None = None,
        scale: float = 1.0,
        scale_by: Tensor | None = None,
        add: bool = False,
        norm: Tensor | None = None,
    ) -> None:
        """Pack, unpack, cast and accumulate. For each row `(length, s, t)`, in fp32:

            target[t + i] = (target[t + i] if add else 0) + scale * scale_by * (source[s + i] + sum(parts[:, t + i]))

        `norm` is overwritten with the sum of squares of the values as stored.
        """
        extents = _extents(table, 3)
        self._check("source", source, extents[0])
        self._check("target", target, extents[1])
        if parts is not None:
            if parts.dim() != 2 or not parts.is_contiguous():
                raise OptionError(f"parts must be contiguous and 2-D; got {_describe(parts)}")
            count, length = parts.shape
            if not count:
                parts = None
            elif length < extents[1] or parts.dtype != source.dtype or parts.device != self.device:
                raise OptionError(
                    f"parts must be {source.dtype} on {self.device}, with rows of at least {extents[1]} elements; "
                    f"got {_describe(parts)}"
                )
        if scale_by is not None:
            self._check_scalar("scale_by", scale_by)
        if norm is not None:
            self._check_scalar("norm", norm)
        self._combine(table, source, target, parts, scale, scale_by, add, norm)

    def squared_norm(self, table: Table, source: Tensor, out: Tensor) -> None:
        """Overwrite `out` with the sum of squares over rows `(length, offset)`: non-finite if any value is."""
        self._check("source", source, _extents(table, 2)[0])
        self._check_scalar("out", out)
        self._squared_norm(table, source, out)

    def update(
        self,
        rule: Rule,
        table: Table,
        *,
        master: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
        weight: Tensor | None,
        steps: Tensor,
        lr: Tensor,
        control: Tensor,
        floors: Sequence[Tensor] = (),
    ) -> None:
        """Unscale, clip, update and write the working weight.

        Rows are `(length, master_offset, state_offset, weight_offset, step_index)`, where the state is `grad` and
        `moments`. Two more columns may give the moments an offset of their own, and the row's place in its parameter.
        `steps` counts from 1. `control` is `[inverse loss scale, clip factor, skip flag]`. A skipped update still
        writes `weight` from `master`. Moments in 8 bits need `floors`, of which a row's first is at
        `step_index + moment_offset // MOMENT_BLOCK`.
        """
        is_full = len(table.extents) + 1 == FULL_UPDATE_WIDTH
        extents = table.extents if is_full else _extents(table, 5)
        moment_extent, is_quantized = extents[4 if is_full else 1], isinstance(rule, Adam8Rule)
        count = rule.moment_count
        if len(moments) < count:
            raise OptionError(f"{rule} needs {count} moments; got {len(moments)}")
        moments = moments[:count]
        self._check("master", master, extents[0])
        self._check("grad", grad, extents[1])
        for moment in moments:
            self._check("a moment", moment, moment_extent, torch.uint8 if is_quantized else master.dtype)
        if is_quantized and (count, len(floors)) != (2, 2):
            raise OptionError(f"{rule} needs two moments, each with its floors; got {count} and {len(floors)}")
        for tensor in floors:
            self._check("floors", tensor, (moment_extent - 1) // MOMENT_BLOCK + extents[3], FLOOR_DTYPE)
        if weight is not None:
            self._check("weight", weight, extents[2])
        self._check("steps", steps, extents[3], torch.float32)
        self._check("control", control, 3, torch.float32)
        self._check_scalar("lr", lr)
        self._update(rule, table, master, grad, moments, weight, steps, lr, control, floors)

    def quantize(self, table: Table, source: Tensor, blocks: Tensor) -> None:
        """For each row `(length, s, b)`, writes the blocks from code `b` on, which is the first of its block.

        `blocks` has the shape `[count, BLOCK_BYTES]`. A source that is several such, stacked, stands for their sum.
        """
        extents = _extents(table, 3)
        self._check_blocks("blocks", blocks[None], extents[1])
        if source.ndim == 3:
            self._check_blocks("source", source, extents[0])
        else:
            self._check("source", source, extents[0], None if source.dtype in QUANTIZABLE else torch.float32)
        self._quantize(table, source, blocks)

    def dequantize(
        self,
        table: Table,
        parts: Tensor,
        target: Tensor,
        *,
        scale: float = 1.0,
        scale_by: Tensor | None = None,
        add: bool = False,
        norm: Tensor | None = None,
    ) -> None:
        """Like `combine`, with the sum of stacked blocks for a source. Rows are those of `quantize`."""
        extents = _extents(table, 3)
        self._check("target", target, extents[0], None if target.dtype in QUANTIZABLE else torch.float32)
        self._check_blocks("parts", parts, extents[1])
        for role, scalar in (("scale_by", scale_by), ("norm", norm)):
            if scalar is not None:
                self._check_scalar(role, scalar)
        self._dequantize(table, parts, target, scale, scale_by, add, norm)

    def _check_blocks(self, role: str, parts: Tensor, extent: int) -> None:
        fits = parts.ndim == 3 and len(parts) and parts.shape[1] * BLOCK >= extent and parts.shape[2] == BLOCK_BYTES
        is_plain = parts.is_contiguous() and not parts.storage_offset() % 4
        if not (fits and is_plain and parts.dtype == torch.uint8 and parts.device == self.device):
            raise OptionError(
                f"{role} must be contiguous, aligned blocks on {self.device} for at least {extent} elements; "
                f"got {_describe(parts)}"
            )

    def _check(self, role: str, tensor: Tensor, extent: int, dtype: torch.dtype | None = None) -> None:
        if (
            tensor.ndim != 1
            or tensor.numel() < extent
            or not tensor.is_contiguous()
            or tensor.device != self.device
            or (dtype is not None and tensor.dtype != dtype)
        ):
            raise OptionError(
                f"{role} must be a flat, contiguous {dtype or 'tensor'} on {self.device} with at least {extent} "
                f"elements; got {_describe(tensor)}"
            )

    def _check_scalar(self, role: str, tensor: Tensor) -> None:
        if tensor.numel() != 1 or tensor.dtype != torch.float32 or tensor.device != self.device:
            raise OptionError(f"{role} must be one torch.float32 element on {self.device}; got {_describe(tensor)}")

    @abstractmethod
    def _combine(
        self,
        table: Table,
        source: Tensor,
        target: Tensor,
        parts: Tensor | None,
        scale: float,
        scale_by: Tensor | None,
        add: bool,
        norm: Tensor | None,
    ) -> None: ...

    @abstractmethod
    def _quantize(self, table: Table, source: Tensor, blocks: Tensor) -> None: ...

    @abstractmethod
    def _dequantize(
        self,
        table: Table,
        parts: Tensor,
        target: Tensor,
        scale: float,
        scale_by: Tensor | None,
        add: bool,
        norm: Tensor | None,
    ) -> None: ...

    @abstractmethod
    def _squared_norm(self, table: Table, source: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def _update(
        self,
        rule: Rule,
        table: Table,
        master: Tensor,
        grad: Tensor,
        moments: Sequence[Tensor],
        weight: Tensor | None,
        steps: Tensor,
        lr: Tensor,
        control: Tensor,
        floors: Sequence[Tensor] = (),
    ) -> None: ...


def _extents(table: Table, width: int) -> tuple[int, ...]:
    if len(table.extents) != width - 1 and table.rows:
        raise OptionError(f"this kernel takes rows of {width} numbers; got {table.rows[0]}")
    return table.extents


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} on {tensor.device} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
