"""`deepspeed.ops.adam`, and the wrapper that DeepSpeed's `initialize` puts around an optimizer."""

from typing import Any

import torch

from zfx.errors import OptionError
from zfx.integrations.deepspeed.remedies import UnsupportedName, unsupported
from zfx.integrations.deepspeed.stand_in.sharding import ParameterOffload
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.optim import Adam


class FusedAdam(Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if not bias_correction:
            raise OptionError("zfx's Adam always corrects the bias: leave out bias_correction=False.")
        first, second = betas
        super().__init__(params, lr, (first, second), eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)


class DeepSpeedCPUAdam(FusedAdam):
    """The config's `offload_optimizer` decides where it runs."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class DeepSpeedOptimizer(torch.optim.Optimizer):
    """Groups, state and hooks are those of the `optimizer` within."""

    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper) -> None:
        vars(self).update(optimizer=optimizer, _stepper=stepper)
        vars(self)["parameter_offload"] = ParameterOffload(stepper.engine.model)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or not hasattr(self.optimizer, name):
            raise UnsupportedName(unsupported(f"The optimizer's {name}"))
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def overflow(self) -> bool:
        return self._stepper.was_skipped

    @property
    def cur_scale(self) -> float:
        scaler = self._stepper.engine.store.scaler
        return 1.0 if scaler is None else float(scaler.scale)

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        scaler = self._stepper.engine.store.scaler
        return scaler is not None and scaler.rule.dynamic

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        self._stepper.step(self.optimizer)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
