"""Dynamic loss scaling for fp16. Its state stays on the device, so that a step never waits to hear of an overflow."""

import collections
import logging
from typing import Any

import torch

from zfx.options import LossScale
from zfx.runtime.device.streams import Device

logger = logging.getLogger("zfx")


class LossScaler:
    def __init__(self, rule: LossScale, device: Device, logs: bool) -> None:
        self.rule, self.device, self.logs = rule, device, logs
        self._state = torch.tensor([rule.initial, 0, rule.hysteresis], dtype=torch.float32, device=device.torch_device)
        self.scale, self._clean_steps, self._tolerance = self._state
        self.inverse = self.scale.reciprocal().reshape(1)
        self._host_inverse: torch.Tensor | None = None
        self.was_used = False
        """Whether a backward ran since the last adjustment. Several optimizers may share one step."""
        self.skipped_steps = 0
        self._outcomes: collections.deque[tuple[torch.Tensor, Any]] = collections.deque()

    def inverse_on_host(self) -> torch.Tensor:
        if self._host_inverse is None:
            self._host_inverse = self.inverse.cpu()
        return self._host_inverse

    def adjust(self, overflowed: torch.Tensor) -> None:
        if not self.was_used:
            return
        self.was_used, rule = False, self.rule
        before = self.scale.clone()
        if rule.dynamic:
            clean_steps = torch.where(overflowed, 0, self._clean_steps + 1)
            grows, shrinks = clean_steps >= rule.window, overflowed & (self._tolerance <= 1)
            scale = torch.where(grows & (before * 2).isfinite(), before * 2, before)
            self.scale.copy_(torch.where(shrinks, (before / 2).clamp(min=rule.minimum), scale))
            self._tolerance.copy_(torch.where(grows, rule.hysteresis, (self._tolerance - overflowed.float()).clamp(1)))
            self._clean_steps.copy_(torch.where(grows, 0, clean_steps))
            self._derive()
        outcome = torch.stack([overflowed.float(), before, self.scale]).to("cpu", non_blocking=True)
        self._outcomes.append((outcome, self.device.compute.record()))
        self.report()

    def _derive(self) -> None:
        self.inverse.copy_(self.scale.reciprocal())
        if self._host_inverse is not None:  # An update on the host waits for the device here anyway; backward needn't.
            self._host_inverse = self.inverse.cpu()

    def report(self) -> None:
        """Logs the overflows that the host has heard of. On a GPU that may be a step later."""
        while self._outcomes and (self._outcomes[0][1] is None or self._outcomes[0][1].query()):
            overflowed, before, after = self._outcomes.popleft()[0].tolist()
            self.skipped_steps += int(overflowed)
            if overflowed and self.logs:
                stuck = (
                    " It can't go lower: look for NaN in the loss, or use bf16." if before <= self.rule.minimum else ""
                )
                logger.warning("fp16 overflow: step skipped on all ranks. Loss scale %g -> %g.%s", before, after, stuck)

    def state_dict(self) -> dict[str, float]:
        return dict(zip(("scale", "clean_steps", "tolerance"), self._state.tolist(), strict=True))

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._state.copy_(torch.tensor([state["scale"], state["clean_steps"], state["tolerance"]]))
        self._derive()
