"""DeepSpeed's warm-up schedules as torch schedulers, with its arguments, its rates and its state dict."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zfx.errors import OptionError

Rates = float | Sequence[float]
VALID_LR_SCHEDULES = ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


class _Warmup(LRScheduler):
    """DeepSpeed counts from -1, where torch counts from 0: so the first two steps both have the lowest rate."""

    def __init__(self, optimizer: Optimizer, steps: int, warmup_type: str, last_batch_iteration: int) -> None:
        if warmup_type not in ("log", "linear"):
            raise OptionError(f'warmup_type is {warmup_type!r}. Use "log" or "linear".')
        if steps < 0:
            raise OptionError(f"warmup_num_steps is {steps}. Use 0 or more.")
        self.warmup_num_steps, self.warmup_type = max(2, steps), warmup_type
        super().__init__(optimizer)
        self._seek(last_batch_iteration)

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    def step(self, last_batch_iteration: int | None = None) -> None:
        self._seek(self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration)

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "last_batch_iteration" not in state_dict:
            raise OptionError(f"this state is not a {type(self).__name__}'s. Resume with the scheduler that saved it.")
        self._seek(state_dict["last_batch_iteration"])

    def _seek(self, last_batch_iteration: int) -> None:
        self.last_epoch = last_batch_iteration + 1
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _warming_up(self) -> bool:
        return self.last_batch_iteration < self.warmup_num_steps

    def _warmed(self) -> float:
        """How far the warm-up has come, from 0 to 1."""
        iteration = max(0, self.last_batch_iteration)
        if self.warmup_type == "linear":
            return iteration / self.warmup_num_steps
        return 1.0 / math.log(self.warmup_num_steps) * math.log(iteration + 1)


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr` (by default the optimizer's rate), and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_max_lr is None:
            warmup_max_lr = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self.min_lrs = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self.max_lrs = _per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float | Tensor]:
        height = self._warmed() if self._warming_up() else self._height_after_warmup()
        return [low + (high - low) * height for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]

    def _height_after_warmup(self) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    """Rises as `WarmupLR`, then falls in a line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height_after_warmup(self) -> float:
        steps_left = max(0, self.total_num_steps - self.last_batch_iteration)
        return steps_left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Rises to the optimizer's rate, then falls along a cosine. Both ends are ratios of that rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float | Tensor]:
        return [float(rate) * self._ratio() for rate in self.base_lrs]

    def _ratio(self) -> float:
        if self.last_batch_iteration < 0:
            return 0.0  # DeepSpeed's first step ignores warmup_min_ratio.
        if self._warming_up():
            floor, height = self.warmup_min_ratio, self._warmed()
        else:
            span = max(1, self.total_num_steps - self.warmup_num_steps)
            progress = min(1.0, (self.last_epoch - self.warmup_num_steps) / span)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return floor + (1.0 - floor) * height


def _per_group(optimizer: Optimizer, name: str, rates: Rates) -> list[float]:
    groups = len(optimizer.param_groups)
    if not isinstance(rates, Sequence):
        return [rates] * groups
    if len(rates) != groups:
        raise OptionError(f"{name} has {len(rates)} rates for {groups} parameter groups. Give one, or one for each.")
    return list(rates)
