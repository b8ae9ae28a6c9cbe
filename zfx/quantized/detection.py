"""Finds the quantized weights of a model, and refuses the tensor subclasses that zfx can't hold."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import OptionError
from zfx.quantized.bnb import EightBit, FourBit
from zfx.quantized.format import Format, Unsupported
from zfx.quantized.wrappers import Wrapped, is_wrapper

HELD = "zfx holds plain tensors, and frozen weights from bitsandbytes and torchao: convert it to one of these."


class Found(NamedTuple):
    name: str
    module: torch.nn.Module
    weight: torch.Tensor
    format: Format


def quantized_weights(model: torch.nn.Module) -> Iterator[Found]:
    """A tied weight comes once for each module that has it. Those of a compiled model are packed already."""
    for prefix, module in model.named_modules():
        parameters = torch_private.parameter_dict(module)
        for key in list(parameters):
            name, weight = f"{prefix}.{key}".lstrip("."), dict.__getitem__(parameters, key)
            if weight is not None and (found := format_of(weight, module, name)) is not None:
                yield Found(name, module, weight, found)


def packed_format(tensor: Any) -> Format | None:
    """Of a compiled model's parameter."""
    return vars(tensor).get("zfx_format") if isinstance(tensor, torch.Tensor) else None


def plain_entries(name: str, held: Any, whole: Any) -> dict[str, Any]:
    """What the plain model's state dict has for something that a compiled one holds, given its `whole` value."""
    found = packed_format(held)
    return {name: whole} if found is None or whole is None else found.entries(name, whole)


def format_of(weight: torch.Tensor, module: torch.nn.Module, name: str) -> Format | None:
    try:
        if _is_foreign(weight):
            return _foreign_format(weight, module)
        if type(weight) is torch.nn.Parameter and weight.is_quantized:
            raise Unsupported(f"of dtype {weight.dtype}. {HELD}")
    except Unsupported as refusal:
        raise OptionError(f"{name} is a {type(weight).__name__} {refusal}") from None
    return packed_format(weight)


def _is_foreign(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, DTensor) and type(tensor).__module__.partition(".")[0] not in ("torch", "zfx")


def _foreign_format(weight: torch.Tensor, module: torch.nn.Module) -> Format | None:
    bnb, kind = sys.modules.get("bitsandbytes.nn"), None
    if bnb is not None and isinstance(weight, bnb.Params4bit | bnb.Int8Params):
        kind = FourBit if isinstance(weight, bnb.Params4bit) else EightBit
    elif not any(_overrides(weight, hook) for hook in ("__torch_dispatch__", "__torch_function__")):
        return None
    elif not is_wrapper(weight):
        raise Unsupported(f"whose own rules for ops would be lost once it is sharded. {HELD}")
    found = (kind or Wrapped)(weight, module)
    if weight.requires_grad:
        raise Unsupported("that requires a gradient, but zfx trains only plain tensors: freeze it.")
    return found


def _overrides(tensor: torch.Tensor, hook: str) -> bool:
    owner = next(cls for cls in type(tensor).__mro__ if hook in vars(cls))
    return owner.__module__.partition(".")[0] != "torch" and vars(owner)[hook] is not torch_private.no_torch_function


def refuse_wrapped_buffers(model: torch.nn.Module) -> None:
    """They have no memory of their own to broadcast."""
    for name, buffer in model.named_buffers():
        if _is_foreign(buffer) and _overrides(buffer, "__torch_dispatch__"):
            raise OptionError(f"The buffer {name} is a {type(buffer).__name__}: register it as a frozen parameter.")
