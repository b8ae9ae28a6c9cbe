"""An Accelerator that leaves precision, reduction and clipping to zfx."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

from zfx.errors import OptionError
from zfx.integrations.deepspeed.stepper import Stepper

Compile = Callable[[torch.nn.Module, bool], Stepper | None]
"""Takes a model and whether it is only evaluated. Gives a stepper for the trained one."""


class ZeroOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper) -> None:
        super().__init__(optimizer, device_placement=False)
        self.stepper = stepper
        self._norm: torch.Tensor | None = None

    def measure(self) -> torch.Tensor:
        self._norm = self.stepper.measure(self.optimizer)
        return self._norm

    def step(self, closure: None = None) -> None:
        if closure is not None:
            raise OptionError("Under zfx.hf.ZeroMixin, optimizer.step() takes no closure: run backward before it.")
        if self.gradient_state.sync_gradients:
            norm, self._norm = self._norm, None
            self.stepper.step(self.optimizer, norm)

    @property
    def step_was_skipped(self) -> bool:
        return self.stepper.was_skipped


class ZeroAccelerator(Accelerator):
    _compile: Compile
    stepper: Stepper | None

    @classmethod
    def take_over(cls, accelerator: Accelerator, compile_once: Compile) -> None:
        """Trainer builds its Accelerator with no hook for the class, and hands out bound methods of it."""
        accelerator.__class__ = cls
        accelerator._compile, accelerator.stepper = compile_once, None
        accelerator.native_amp, accelerator.scaler = False, None  # A compiled model casts and scales for itself.

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if (stepper := self._compile(model, evaluation_mode)) is not None:
            self.stepper = stepper
            if model not in self._models:
                self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> ZeroOptimizer:
        assert self.stepper is not None, "Trainer prepares the model first"
        if not isinstance(optimizer, ZeroOptimizer):
            optimizer = ZeroOptimizer(optimizer, self.stepper)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        assert self.stepper is not None, "Trainer prepares the model first"
        with self.stepper.timed("backward"):
            super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Only measures. The step clips, to the config's limit, in the same pass over memory as the update."""
        if norm_type != 2:
            raise OptionError(f"zfx clips by the 2-norm, not by norm_type={norm_type}.")
        return self._optimizers[-1].measure()
