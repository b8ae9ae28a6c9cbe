"""`safe_get_*` and `safe_set_*`: a parameter's fp32 weights, gradient and optimizer state, whole or this rank's part.

All ranks call the `full` ones and those that set. Nothing comes back for a parameter that isn't compiled.
"""

from typing import Any

import torch

from zfx import torch_private
from zfx.engine.compiled_model import engine_of
from zfx.errors import OptionError
from zfx.integrations.deepspeed.engine import ScriptEngine
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.references import master_of
from zfx.parameters.sharded import Master, distribute_like


def _part(parameter: Any, what: str, *, together: bool) -> Any:
    """`what` is "weights", "gradient" or a key of the optimizer's state."""
    if not isinstance(master_of(parameter), Master):
        return None
    master = master_of(parameter)
    engine = engine_of(master)
    if together:
        engine.world.sync.together(f"a safe_get or safe_set of {engine.weights.names[id(master)]}'s {what}")
    if what == "weights":
        return master.detach()
    if what == "gradient":
        if together:
            engine.prepare_step()  # Before stage 2, ranks keep their sums to themselves within a window.
        return master.grad
    optimizer = getattr(ScriptEngine.of(engine), "basic_optimizer", None)
    if not master.requires_grad or optimizer is None:
        return None
    if what not in (state := optimizer.state.get(master, {})):
        raise OptionError(f"The optimizer has no {what} for this parameter, only {sorted(state)}: take a step first.")
    return state[what]


def _get_full(parameter: Any, what: str) -> torch.Tensor | None:
    part = _part(parameter, what, together=True)
    return None if part is None else gather_whole(part, master_of(parameter).zfx_engine.world).float()


def _get_local(parameter: Any, what: str) -> torch.Tensor | None:
    if (part := _part(parameter, what, together=False)) is None:
        return None
    master_of(parameter).zfx_engine.world.device.join()
    with torch_private.without_torch_function():
        return torch_private.local_tensor(part).detach().to(torch.float32, copy=True).flatten()


@torch.no_grad()
def _set(parameter: Any, what: str, value: torch.Tensor, *, whole: bool) -> None:
    if (part := _part(parameter, what, together=True)) is None:
        raise OptionError(f"This parameter has no {what} to set: call it after initialize, and backward for gradients.")
    engine = master_of(parameter).zfx_engine
    engine.world.device.join()
    with engine.world.all_or_none(f"setting the {what}"), torch_private.without_torch_function():
        local = torch_private.local_tensor(part)
        if value.numel() != (size := part.numel() if whole else local.numel()):
            raise OptionError(f"The value has {value.numel()} elements: pass {size}, as the matching safe_get gives.")
        own = torch_private.local_tensor(distribute_like(value.reshape(part.shape), part)) if whole else value
        local.copy_(own.reshape(local.shape))
        torch.autograd.graph.increment_version(part)
    if what == "weights":
        engine.settle()


def safe_get_full_fp32_param(param: Any) -> torch.Tensor | None:
    return _get_full(param, "weights")


def safe_get_full_grad(param: Any) -> torch.Tensor | None:
    return _get_full(param, "gradient") if isinstance(master_of(param), Master) else param.grad


def safe_get_full_optimizer_state(param: Any, optim_state_key: str) -> torch.Tensor | None:
    return _get_full(param, optim_state_key)


def safe_get_local_fp32_param(param: Any) -> torch.Tensor | None:
    return _get_local(param, "weights")


def safe_get_local_grad(param: Any) -> torch.Tensor | None:
    return _get_local(param, "gradient")


def safe_get_local_optimizer_state(param: Any, optim_state_key: str) -> torch.Tensor | None:
    return _get_local(param, optim_state_key)


def safe_set_full_fp32_param(param: Any, value: torch.Tensor) -> None:
    _set(param, "weights", value, whole=True)


def safe_set_full_grad(param: Any, value: torch.Tensor) -> None:
    _set(param, "gradient", value, whole=True)


def safe_set_full_optimizer_state(param: Any, value: torch.Tensor, optim_state_key: str) -> None:
    _set(param, optim_state_key, value, whole=True)


def safe_set_local_fp32_param(param: Any, value: torch.Tensor) -> None:
    _set(param, "weights", value, whole=False)


def safe_set_local_grad(param: Any, value: torch.Tensor) -> None:
    _set(param, "gradient", value, whole=False)


def safe_set_local_optimizer_state(param: Any, value: torch.Tensor, optim_state_key: str) -> None:
    _set(param, optim_state_key, value, whole=False)
