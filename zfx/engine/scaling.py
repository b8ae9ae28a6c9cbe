"""fp16 loss scaling at the model's border: a gradient is scaled as it enters, and unscaled as it leaves."""

from collections.abc import Callable
from typing import Any

import torch

from zfx import torch_private
from zfx.capture.snapshot import Snapshot
from zfx.capture.trees import map_tensors
from zfx.errors import ZfxError
from zfx.runtime.loss_scale import LossScaler

DEEPEST = 5


def _not_in_fp16(what: str) -> ZfxError:
    return ZfxError(f"{what} through a compiled model doesn't go with fp16's loss scale: use bf16 or fp32.")


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.factor = factor
        return tensor.detach().to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled():
            raise _not_in_fp16("A double backward (create_graph=True)")
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * ctx.factor.reshape(()), None, None


class Border:
    def __init__(self, scaler: LossScaler) -> None:
        self.scaler = scaler
        self._entered: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._left: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._snapshot: Snapshot | None = None
        self._start = torch_private.next_sequence_number()

    def _cross(self, crossed: dict[int, Any], tensor: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> Any:
        if not tensor.requires_grad or not torch.is_grad_enabled():
            return tensor
        if torch_private.is_transforming():
            raise _not_in_fp16("torch.func or forward-mode AD")
        if id(tensor) not in crossed:
            result = _ScaleGradient.apply(tensor, factor, dtype)
            crossed[id(tensor)], crossed[id(result)] = (tensor, result), (result, result)
        return crossed[id(tensor)][1]

    def enter(self, call: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Unscales before converting, so that an input's gradient doesn't underflow either."""

        def cross(tensor: torch.Tensor) -> torch.Tensor:
            return self._cross(self._entered, tensor, self.scaler.inverse, tensor.dtype)

        call = map_tensors(call, cross, copy_all=True)
        _replace_hidden(call, cross)
        return map_tensors(call, convert)

    def watch(self, module: torch.nn.Module) -> None:
        """Eager code may leave a tensor in the model's state, and the loss may be taken from there."""
        if self._snapshot is None and torch.is_grad_enabled():
            self._snapshot = Snapshot(module)

    def leave(self, result: Any, call: Any) -> Any:
        """Results leave in fp32, so that a loss computed outside can't underflow before it is scaled."""

        def cross(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            is_new = tensor.grad_fn is not None and torch_private.sequence_number(tensor.grad_fn) >= self._start
            return self._cross(self._left, tensor, self.scaler.scale, dtype or tensor.dtype) if is_new else tensor

        result = map_tensors(result, lambda tensor: cross(tensor, torch.promote_types(tensor.dtype, torch.float32)))
        for holder in (result, call, *(self._snapshot.changed_containers() if self._snapshot else ())):
            _replace_hidden(holder, cross)
        return result


def _replace_hidden(holder: Any, replace: Callable[[torch.Tensor], torch.Tensor], depth: int = 0) -> Any:
    """Replaces tensors in place, in any object."""
    if isinstance(holder, torch.Tensor):
        return replace(holder)
    if depth > DEEPEST or callable(holder) or isinstance(holder, str):
        return holder
    if type(holder) is tuple:
        items = tuple(_replace_hidden(item, replace, depth + 1) for item in holder)
        return holder if all(new is old for new, old in zip(items, holder, strict=True)) else items
    store = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
    for key, item in list(dict.items(store) if isinstance(store, dict) else enumerate(store)):
        if (new := _replace_hidden(item, replace, depth + 1)) is not item:
            store[key] = new
    return holder
