"""Optimizers whose update is part of the step graph. They take torch's arguments, and `max_grad_norm`."""

from typing import Any

import torch

from zfx.ir.state import StateSpec
from zfx.optim.adam import AdamFamily, EightBitAdam
from zfx.optim.base import GraphOptimizer
from zfx.optim.muon import ShardedMuon
from zfx.runtime.kernels import SgdRule

__all__ = ["SGD", "Adam", "AdamW", "AdamW8bit", "Muon"]


class Adam(AdamFamily, torch.optim.Adam):
    """`torch.optim.Adam`, with global-norm clipping if `max_grad_norm` is given."""


class AdamW(AdamFamily, torch.optim.AdamW):
    """`torch.optim.AdamW`, with global-norm clipping if `max_grad_norm` is given."""


class AdamW8bit(EightBitAdam, torch.optim.AdamW):
    """`AdamW` with both moments in 8 bits. Its `state_dict` and its checkpoints are AdamW's."""


class Muon(ShardedMuon, torch.optim.Muon):
    """`torch.optim.Muon`, with sharded state. Each matrix is orthogonalised once, by one rank."""


class SGD(GraphOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with global-norm clipping if `max_grad_norm` is given."""

    moments = (StateSpec("momentum_buffer"),)

    def rule(self, group: dict[str, Any]) -> SgdRule:
        momentum, dampening, decay = (float(group[name]) for name in ("momentum", "dampening", "weight_decay"))
        return SgdRule(momentum, dampening, decay, group["nesterov"], group["maximize"])
