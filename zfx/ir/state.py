"""What a rank holds between steps."""

from dataclasses import dataclass

import torch

from zfx.ir.values import Role

MODEL_STATE = {"weight": Role.WEIGHT, "gradient": Role.GRADIENT, "master": Role.MASTER}


@dataclass(frozen=True)
class StateSpec:
    """A tensor that the optimizer keeps for each weight. Passes give it the master's placements and tier."""

    name: str
    """Its key in `optimizer.state[parameter]`, and in `state` nodes."""
    dtype: torch.dtype | None = None
    """By default, the master's."""


def adam_state(count: int = 2) -> tuple[StateSpec, ...]:
    """Stands for any optimizer of which only the number of tensors is known."""
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", *(f"moment{number}" for number in range(3, count)))
    return tuple(map(StateSpec, names[:count]))
