"""Tensors that consist of other tensors, as torchao's quantized optimizer state does.

Only a class that its library has declared safe for `torch.load` is rebuilt, so a checkpoint can't make zfx import or
call anything else.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx.checkpoint.errors import CheckpointError
from zfx.quantized.wrappers import is_wrapper


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _safe_classes() -> dict[str, Any]:
    classes = (each for each in torch.serialization.get_safe_globals() if isinstance(each, type))
    return {_name(cls): cls for cls in classes if issubclass(cls, torch.Tensor) and not issubclass(cls, DTensor)}


def can_take_apart(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, DTensor) and is_wrapper(tensor) and _name(type(tensor)) in _safe_classes()


def take_apart(tensor: Any) -> list[Any]:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return [_name(type(tensor)), inner, context, tensor.shape, tensor.stride()]


def put_together(name: str, *parts: Any) -> torch.Tensor:
    if not hasattr(cls := _safe_classes().get(name), "__tensor_unflatten__"):
        raise CheckpointError(f"The checkpoint holds a {name}: import the library that defines it before loading.")
    return cls.__tensor_unflatten__(*parts)  # type: ignore[union-attr]
