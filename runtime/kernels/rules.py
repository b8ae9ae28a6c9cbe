"""The constants of an optimizer's update, named as in torch.optim."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdamRule:
    """Adam, or AdamW when `decoupled`. Moments: exp_avg, exp_avg_sq and, with `amsgrad`, max_exp_avg_sq."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = False
    amsgrad: bool = False
    maximize: bool = False

    @property
    def moment_count(self) -> int:
        return 3 if self.amsgrad else 2


@dataclass(frozen=True)
class Adam8Rule(AdamRule):
    """Adam on two moments of 8-bit codes, each with its floors. It has no `amsgrad`."""


@dataclass(frozen=True)
class SgdRule:
    """SGD. Its one moment, the momentum buffer, exists only when `momentum` is not 0."""

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    maximize: bool = False

    @property
    def moment_count(self) -> int:
        return 1 if self.momentum else 0


@dataclass(frozen=True)
class MuonRule:
    """Muon. It is no rule of the update kernel, since it needs whole matrices."""

    momentum: float
    weight_decay: float
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    ns_steps: int
    eps: float
    adjust_lr_fn: str | None

    moment_count = 1


Rule = AdamRule | SgdRule
