"""The kernels as ordinary torch operations: any device and dtype, several passes over memory, no wait for the host."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zfx.ir.state import ADAM_8BIT_STATE, MOMENT_BLOCK
from zfx.runtime.kernels import codes
from zfx.runtime.kernels.blocks import blocks_at, decode, encode
from zfx.runtime.kernels.interface import Kernels
from zfx.runtime.kernels.rules import AdamRule, Rule, SgdRule
from zfx.runtime.kernels.table import Table

# Rows are taken in pieces, which bounds the temporaries. On a CPU they then stay in cache.
CPU_PIECE = 1 << 16
DEVICE_PIECE = 1 << 22


@dataclass
class _Run:
    """Rows of one length at even distances, such as the ranks' parts of a parameter. One op covers them all."""

    length: int
    source: int
    target: int
    count: int = 1
    source_step: int = 0
    target_step: int = 0

    def extend(self, length: int, source: int, target: int) -> bool:
        steps = (self.source_step, self.target_step) if self.count > 1 else (source - self.source, target - self.target)
        expected = (self.length, self.source + self.count * steps[0], self.target + self.count * steps[1])
        if (length, source, target) != expected or min(steps) < 0:
            return False
        self.count, (self.source_step, self.target_step) = self.count + 1, steps
        return True

    def read(self, tensor: Tensor) -> Tensor:
        return tensor[self.source :].as_strided((self.count, self.length), (self.source_step, 1))

    def written(self, tensor: Tensor) -> Tensor:
        return tensor[self.target :].as_strided((self.count, self.length), (self.target_step, 1))


def _runs_of(rows: Iterable[list[int]], limit: int) -> list[_Run]:
    runs: list[_Run] = []
    for row in rows:
        if not (runs and (runs[-1].count + 1) * row[0] <= limit and runs[-1].extend(*row)):
            runs.append(_Run(*row))
    return runs


class TorchKernels(Kernels):
    """`.data` appears throughout so that, as with the native kernels, autograd sees nothing."""

    def __init__(self, device: torch.device, name: str = "torch ops") -> None:
        super().__init__(device, name)
        self._piece = CPU_PIECE if device.type == "cpu" else DEVICE_PIECE

    def _pieces(self, table: Table) -> list[list[slice]]:
        key = ("slices", self._piece)
        if key not in table.forms:
            table.forms[key] = [
                [slice(offset, offset + length) for offset in offsets]
                for length, *offsets in table.split(self._piece).tolist()
            ]
        return table.forms[key]

    def _runs(self, table: Table) -> list[_Run]:
        """A parameter's parts are neighbours in the source when packing, and in the target when unpacking."""
        key = ("runs", self._piece)
        if key not in table.forms:
            rows = table.split(self._piece).tolist()
            orders = (sorted(rows, key=operator.itemgetter(column)) for column in (1, 2))
            table.forms[key] = min((_runs_of(order, self._piece) for order in orders), key=len)
        return table.forms[key]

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
    ) -> None:
        source, target = source.data, target.data
        scaled = scale != 1 or scale_by is not None
        dtype = torch.promote_types(source.dtype, target.dtype)
        if scaled or dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)
        factor = scale if scale_by is None else scale_by.data.reshape(()).to(dtype) * scale
        total = torch.zeros((), dtype=torch.float64, device=self.device) if norm is not None else None
        for run in self._runs(table):
            value, stored = run.read(source), run.written(target)
            if scaled or add or parts is not None:
                value = value.to(dtype, copy=True)
                for part in () if parts is None else parts.data:
                    value += run.written(part)
                if scaled:
                    value *= factor
                if add:
                    value += stored
            stored.copy_(value)
            if total is not None:
                total += _sum_of_squares(stored)
        if norm is not None and total is not None:
            norm.data.copy_(total)

    def _quantize(self, table: Table, source: Tensor, blocks: Tensor) -> None:
        for read, coded in self._pieces(table):
            encode(decode(source, read) if source.ndim == 3 else source.data[read], blocks_at(blocks, coded))

    def _dequantize(
        self,
        table: Table,
        parts: Tensor,
        target: Tensor,
        scale: float,
        scale_by: Tensor | None,
        add: bool,
        norm: Tensor | None,
    ) -> None:
        factor = scale if scale_by is None else scale_by.data.reshape(()) * scale
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for written, coded in self._pieces(table):
            values, stored = decode(parts, coded) * factor, target.data[written]
            stored.copy_(values + stored if add else values)
            if norm is not None:
                total += _sum_of_squares(stored)
        if norm is not None:
            norm.data.copy_(total)

    def _squared_norm(self, table: Table, source: Tensor, out: Tensor) -> None:
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for (read,) in self._pieces(table):
            total += _sum_of_squares(source.data[read])
        out.data.copy_(total)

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
    ) -> None:
        dtype = torch.promote_types(master.dtype, torch.float32)
        inverse_scale, clip, skip = control.data[:3].to(dtype)
        factor, skipped = inverse_scale * clip * (-1 if rule.maximize else 1), skip != 0
        rate = lr.data.reshape(()).double()
        for at_master, at_grad, at_weight, at_step, at_moment, place in self._pieces(table):
            stored = [master.data[at_master], *(moment.data[at_moment] for moment in moments)]
            gradient = grad.data[at_grad].to(dtype) * factor
            step = steps.data[at_step.start].double()
            if floors:
                assert isinstance(rule, AdamRule)
                stored += [codes.floors_of(each, at_step.start, at_moment.start, at_moment.stop) for each in floors]
                values = _adam8(rule, gradient, step, rate, at_moment.start % MOMENT_BLOCK, place.start, *stored)
            elif isinstance(rule, AdamRule):
                values = _adam(rule, gradient, step, rate, *(tensor.to(dtype) for tensor in stored))
            else:
                values = _sgd(rule, gradient, step, rate, *(tensor.to(dtype) for tensor in stored))
            for old, new in zip(stored, values, strict=True):
                old.copy_(torch.where(skipped, old, new))
            if weight is not None:
                weight.data[at_weight].copy_(stored[0])


def _sum_of_squares(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)).abs().square_().sum()


def _adam(
    rule: AdamRule, gradient: Tensor, step: Tensor, rate: Tensor, value: Tensor, *moments: Tensor
) -> list[Tensor]:
    if rule.weight_decay and rule.decoupled:
        value = value * (1 - rate * rule.weight_decay)
    elif rule.weight_decay:
        gradient = gradient.add(value, alpha=rule.weight_decay)
    mean = moments[0].lerp(gradient, 1 - rule.beta1)
    variances = [(moments[1] * rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)]
    if rule.amsgrad:
        variances.append(torch.maximum(moments[2], variances[0]))
    denominator = variances[-1].sqrt().div_((1 - rule.beta2**step).sqrt()).add_(rule.eps)
    return [value - mean * (rate / (1 - rule.beta1**step)) / denominator, mean, *variances]


def _adam8(
    rule: AdamRule, gradient: Tensor, step: Tensor, rate: Tensor, skipped: int, position: int, *stored: Tensor
) -> list[Tensor]:
    """Takes and gives the master, both moments' codes and both moments' floors."""
    signs = [spec.is_signed for spec in ADAM_8BIT_STATE]
    old = (codes.decode(stored[1 + k], stored[3 + k], skipped, signs[k]).to(gradient.dtype) for k in (0, 1))
    value, *moments = _adam(rule, gradient, step, rate, stored[0].to(gradient.dtype), *old)
    dither = codes.dither(position, len(value), step)
    mean, variance = (codes.encode(moments[k], skipped, signs[k], dither) for k in (0, 1))
    return [value, mean[0], variance[0], mean[1], variance[1]]


def _sgd(rule: SgdRule, gradient: Tensor, step: Tensor, rate: Tensor, value: Tensor, *moments: Tensor) -> list[Tensor]:
    if rule.weight_decay:
        gradient = gradient.add(value, alpha=rule.weight_decay)
    if not rule.momentum:
        return [value - gradient * rate]
    buffer = torch.where(step == 1, gradient, (moments[0] * rule.momentum).add_(gradient, alpha=1 - rule.dampening))
    direction = gradient.add(buffer, alpha=rule.momentum) if rule.nesterov else buffer
    return [value - direction * rate, buffer]
