"""Tensor subclasses that list their inner tensors with `__tensor_flatten__`, as torchao's do."""

import copy
import dataclasses
import re
from typing import Any, NamedTuple

import torch

from zfx import torch_private
from zfx.quantized.format import Format, Parts, Unsupported

# torchao's classes for which a linear layer's gradient is that of the dequantized weight.
DEQUANTIZABLE = {"Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor", "NF4Tensor", "AffineQuantizedTensor"}


class _Tree(NamedTuple):
    """All of a wrapper but its values."""

    cls: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    inner: dict[str, "_Tree | None"]


def is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__") and hasattr(type(tensor), "__tensor_unflatten__")


def _tree(tensor: Any) -> _Tree | None:
    if not is_wrapper(tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            raise Unsupported(f"with a sparse or subclassed tensor inside ({type(tensor).__name__}): dequantize it.")
        return None
    names, context = tensor.__tensor_flatten__()
    inner = {name: _tree(getattr(tensor, name)) for name in names}
    return _Tree(type(tensor), _on(torch.device("meta"), context), tensor.shape, tensor.stride(), inner)


def _leaves(tensor: Any, tree: _Tree | None, path: str = "") -> dict[str, torch.Tensor]:
    if tree is None:
        return {path[1:]: tensor}
    found = (_leaves(getattr(tensor, name), inner, f"{path}.{name}") for name, inner in tree.inner.items())
    return {name: leaf for leaves in found for name, leaf in leaves.items()}


def _build(tree: _Tree | None, parts: Parts, device: torch.device, path: str = "") -> Any:
    if tree is None:
        return parts[path[1:]]
    inner = {name: _build(below, parts, device, f"{path}.{name}") for name, below in tree.inner.items()}
    return tree.cls.__tensor_unflatten__(inner, _on(device, tree.context), tree.shape, tree.stride)


def _on(device: torch.device, context: Any) -> Any:
    """A wrapper may note its device, and a gathered one lies on another."""
    if isinstance(context, torch.device):
        return device
    if type(context) in (list, tuple):
        return type(context)(_on(device, item) for item in context)
    if type(context) is dict:
        return {key: _on(device, item) for key, item in context.items()}
    if dataclasses.is_dataclass(context) and isinstance(getattr(context, "device", None), torch.device):
        context = copy.copy(context)
        vars(context)["device"] = device
    return context


class Wrapped(Format):
    def __init__(self, weight: Any, module: Any) -> None:
        self._tree, cls = _tree(weight), type(weight)
        library = cls.__module__.partition(".")[0]
        changes_input = any(name.startswith("act") and value is not None for name, value in vars(weight).items())
        if library == "torchao" and cls.__name__ in DEQUANTIZABLE and not changes_input and weight.dim() == 2:
            self.forward = "torch.nn.modules.linear.Linear.forward"
        settings = re.sub(r" at 0x\w+", "", _settings(self._tree))
        super().__init__(f"{library} {settings}", weight.shape, self.parts_of(weight, module))

    def parts_of(self, weight: Any, module: Any) -> Parts:
        return _leaves(weight, self._tree)

    def build(self, parts: Parts) -> torch.Tensor:
        weight = _build(self._tree, parts, next(iter(parts.values())).device)
        torch_private.mark_as_parameter(weight)
        return weight

    def multiply(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, threshold: float, training: bool
    ) -> torch.Tensor:
        with torch_private.with_torch_function():
            return torch.nn.functional.linear(x, self.build(parts), bias)

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        weight: Any = self.build(parts)
        with torch_private.with_torch_function():
            return getattr(weight, "get_original_weight", weight.dequantize)().to(dtype)


def _settings(tree: _Tree | None) -> str:
    return "" if tree is None else f"{tree.cls.__name__} {tree.context!r}{''.join(map(_settings, tree.inner.values()))}"
