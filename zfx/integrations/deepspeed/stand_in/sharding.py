"""What scripts and libraries ask of ZeRO-3's parameters and hooks.

zfx gathers a weight wherever it is read, and ranks may take different paths. So there is nothing to register, and no
hook to take off.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zfx import torch_private
from zfx.errors import OptionError
from zfx.integrations.deepspeed.zero import gathered_parameters

ZeroParamStatus = enum.IntEnum("ZeroParamStatus", "AVAILABLE NOT_AVAILABLE INFLIGHT")
ZeroStageEnum = enum.IntEnum("ZeroStageEnum", "disabled optimizer_states gradients weights", start=0)
OffloadDeviceEnum = enum.StrEnum("OffloadDeviceEnum", "none cpu nvme")


class Available(torch.Tensor):
    """A weight's `full_tensor()`. TRL takes that of any DTensor, converts it, and then asks it for its `ds_status`."""

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    ds_status = ZeroParamStatus.AVAILABLE

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().to(*args, **kwargs).as_subclass(Available)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def describe_parameters(model: torch.nn.Module) -> None:
    """The attributes by which code knows that it must gather a weight before it reads it outside the model."""
    for number, parameter in enumerate(model.parameters()):
        vars(parameter).update(ds_id=number, ds_numel=parameter.numel(), ds_shape=parameter.shape)
        vars(parameter).update(ds_status=ZeroParamStatus.NOT_AVAILABLE.value, ds_active_sub_modules=set())
        vars(parameter)["zfx_whole_class"] = Available
    vars(model)["ds_external_parameters"] = tuple


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: torch.nn.Module | None = None, enabled: bool = True
) -> contextlib.AbstractContextManager[None]:
    """As in DeepSpeed, and unlike in `zfx.zero`, the weights are in their working dtype."""
    return gathered_parameters(params, modifier_rank, enabled, widens=False)


class ParameterOffload:
    """TRL takes its hooks off while it generates."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    def _register_deepspeed_module(self, module: torch.nn.Module) -> None:
        pass


def register_external_parameter(module: torch.nn.Module, parameter: torch.nn.Parameter) -> None:
    pass


unregister_external_parameter = register_external_parameter


def zero_wrapper_for_fp_tensor_constructor(constructor: Callable[..., Any], *placement: Any, **named: Any) -> Any:
    """transformers swaps it while it builds a model. `zero.Init` runs constructors unchanged."""
    return constructor


@contextlib.contextmanager
def unwrap_model_for_generation(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    with GatheredParameters(model.parameters()):
        yield model


def _mark_leaves(model: torch.nn.Module, classes: list[Any], flag: bool, must_find: bool) -> list[torch.nn.Module]:
    def matches(module: torch.nn.Module) -> bool:
        names = (type(module).__name__, f"{type(module).__module__}.{type(module).__qualname__}")
        return any(isinstance(module, kind) if isinstance(kind, type) else kind in names for kind in classes)

    leaves = [module for module in model.modules() if matches(module)]
    if must_find and not leaves:
        raise OptionError(f"The model has no module of {classes}: name classes that it has.")
    for module in leaves:
        vars(module)["_z3_leaf"] = flag
    return leaves


def set_z3_leaf_modules(model: torch.nn.Module, leaf_module_classes: list[Any], raise_if_not_found: bool = True) -> Any:
    return _mark_leaves(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(model: torch.nn.Module, leaf_module_classes: list[Any]) -> list[torch.nn.Module]:
    return _mark_leaves(model, leaf_module_classes, False, True)


def z3_leaf_module(model: torch.nn.Module) -> bool:
    return vars(model).get("_z3_leaf", False)


def get_z3_leaf_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))
