"""What a rank holds between steps."""

from dataclasses import dataclass

import torch

from zfx.ir.values import Role

MODEL_STATE = {"weight": Role.WEIGHT, "gradient": Role.GRADIENT, "master": Role.MASTER}
MOMENT_BLOCK = 256
"""Elements of quantised state that share a floor."""
FLOOR_DTYPE = torch.int16


@dataclass(frozen=True)
class StateSpec:
    """A tensor that the optimizer keeps for each weight. Passes give it the master's placements and tier."""

    name: str
    """Its key in `optimizer.state_dict()`, and in `state` nodes."""
    dtype: torch.dtype | None = None
    """By default, the master's. With uint8 it is quantised: a code for each element, and a floor for each block."""
    is_signed: bool = True
    orthogonalized: frozenset[str] = frozenset()
    """Under Muon, the matrices of which it is the momentum."""

    @property
    def is_quantized(self) -> bool:
        return self.dtype is torch.uint8

    def floor_count(self, numel: int, slots: int) -> int:
        """A block that holds the ends of several parameters has a floor for each."""
        return numel // MOMENT_BLOCK + slots if self.is_quantized else 0


ADAM_8BIT_STATE = (StateSpec("exp_avg", torch.uint8), StateSpec("exp_avg_sq", torch.uint8, is_signed=False))


def adam_state(count: int = 2) -> tuple[StateSpec, ...]:
    """Stands for any optimizer of which only the number of tensors is known."""
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", *(f"moment{number}" for number in range(3, count)))
    return tuple(map(StateSpec, names[:count]))
