"""What the `directions`, `orthogonalize` and `descend` nodes do. Offloaded state is worked on in host memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zfx import torch_private
from zfx.ir.waves import DIRECTION_DTYPE, Matrix, Wave
from zfx.runtime.kernels import MuonRule
from zfx.runtime.memory.buffers import elements
from zfx.runtime.optimizer_step import Step


def direction_of(rule: MuonRule, gradient: Tensor, momentum: Tensor, control: Tensor, may_skip: bool) -> Tensor:
    """Advances `momentum`. A skipped step changes nothing and gives finite values, and the host needn't know of it."""
    gradient = gradient.to(momentum.dtype) * control[1]
    if may_skip:
        gradient = torch.where(control[2] != 0, momentum, gradient)
    momentum.lerp_(gradient, 1 - rule.momentum)
    return gradient.lerp_(momentum, rule.momentum) if rule.nesterov else momentum


def orthogonalized(rule: MuonRule, matrix: Tensor) -> Tensor:
    return torch_private.orthogonalized(matrix, rule.ns_coefficients, rule.ns_steps, rule.eps)


def move(rule: MuonRule, master: Tensor, direction: Tensor, shape: tuple[int, ...], rate: Tensor) -> None:
    if rule.weight_decay:
        master.mul_(1 - rate * rule.weight_decay)
    master.addcmul_(direction.to(master.device), rate, value=-torch_private.muon_lr_factor(rule.adjust_lr_fn, shape))


def directions(step: Step, wave: Wave) -> Tensor:
    store, ways = step.store, wave.matrices[0].slot.ways
    sent = torch.empty(ways, wave.width, dtype=DIRECTION_DTYPE, device=store.device.torch_device)
    for matrix, rule, _ in _trained(step, wave):
        tables, kept = store.states[matrix.bucket].tables, step.moments[matrix.bucket]
        gradients, length = store.gradient(matrix.bucket).buffer, matrix.slot.length(tables.part)
        assert gradients is not None
        with (
            elements(gradients, tables.place(matrix.slot, gradients.base), length, writes=False) as gradient,
            elements(kept.buffer(step.state[0]), kept.start(matrix.index), length) as momentum,
        ):
            control = step.scalars_on(momentum.device).control
            direction = direction_of(rule, gradient, momentum, control, store.scaler is not None)
            if matrix.owner // ways == store.world.rank // ways:
                sent[matrix.owner % ways].narrow(0, matrix.start, length).copy_(direction)
    return sent


def orthogonalize(step: Step, wave: Wave, parts: Tensor) -> Tensor:
    results = torch.empty_like(parts)
    for matrix, rule, _ in _trained(step, wave):
        if matrix.owner == step.store.world.rank:
            slot = matrix.slot
            padded = parts.narrow(1, matrix.start, slot.chunk).clone(memory_format=torch.contiguous_format)
            whole = padded.view(-1)[: slot.numel].view(slot.shape)
            whole.copy_(orthogonalized(rule, whole))
            results.narrow(1, matrix.start, slot.chunk).copy_(padded)
    return results


def descend(step: Step, wave: Wave, parts: Tensor) -> None:
    for matrix, rule, group in _trained(step, wave):
        state, slot = step.store.states[matrix.bucket], matrix.slot
        length, scalars = slot.length(state.tables.part), step.scalars_on(state.master.tensor.device)
        rate = scalars.rates[group] if step.store.scaler is None else scalars.rates[group] * (1 - scalars.control[2])
        with elements(state.master, state.tables.place(slot, state.master.base), length) as master:
            move(rule, master, parts[matrix.owner].narrow(0, matrix.start, length), slot.shape, rate)


def _trained(step: Step, wave: Wave) -> Iterator[tuple[Matrix, MuonRule, int]]:
    """The matrices that have a gradient, each with its group."""
    for matrix in wave.matrices:
        for group, slots in step.members.get(matrix.bucket, {}).items():
            if matrix.index in slots and isinstance(rule := step.rules[group], MuonRule):
                yield matrix, rule, group
