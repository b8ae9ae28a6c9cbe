"""Muon's rule. The `muon` pass puts it into the graph."""

from dataclasses import replace
from typing import Any

import torch

from zfx.errors import OptionError
from zfx.ir.state import StateSpec
from zfx.optim.base import GraphOptimizer
from zfx.runtime.kernels import MuonRule
from zfx.runtime.muon import direction_of, move, orthogonalized


class ShardedMuon(GraphOptimizer):
    moments = (StateSpec("momentum_buffer"),)

    def rule(self, group: dict[str, Any]) -> MuonRule:
        """torch checks some of this only while it steps, which here would be after other ranks have begun."""
        for parameter in (parameter for parameter in group["params"] if parameter.ndim != 2):
            raise OptionError(f"Muon takes matrices only: give AdamW the parameter of shape {tuple(parameter.shape)}.")
        coefficients, steps = tuple(group["ns_coefficients"]), group["ns_steps"]
        if len(coefficients) != 3 or not 0 <= steps < 100:
            raise OptionError(f"Muon needs 3 ns_coefficients and under 100 ns_steps, not {coefficients} and {steps}.")
        momentum, decay, eps = (float(group[name]) for name in ("momentum", "weight_decay", "eps"))
        return MuonRule(momentum, decay, group["nesterov"], coefficients, steps, eps, group["adjust_lr_fn"])

    def _state_specs(self, members: list[tuple[int, Any]]) -> tuple[StateSpec, ...]:
        homes = (p.zfx_home for _, p in members if p.numel() and (p.requires_grad or p.grad is not None))
        names = frozenset(state.bucket.slots[index].name for state, index in homes)
        return (replace(self.moments[0], orthogonalized=names),)

    def _update_plain(self, parameter: torch.Tensor, group: dict[str, Any], control: torch.Tensor) -> None:
        rule, state = self.rule(group), self.state[parameter]
        master = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
        kept = state.get("momentum_buffer")
        momentum = state["momentum_buffer"] = torch.zeros_like(master) if kept is None else kept.to(master)
        assert parameter.grad is not None
        direction = orthogonalized(rule, direction_of(rule, parameter.grad, momentum, control, may_skip=True))
        move(rule, master, direction, parameter.shape, group["lr"] * (1 - control[2]))
        parameter.copy_(master)
