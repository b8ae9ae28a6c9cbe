"""An output that is computed when something first reads it, and holds no memory until then."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from zfx import torch_private
from zfx.ir.effects import schema_of

aten = torch.ops.aten


class Promise:
    """A value that its aliases share. What it is computed from never changes."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self.value: Tensor | None = None

    def keep(self) -> Tensor:
        if self.value is None:
            assert self.compute is not None
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch_private.without_autocast(),
                torch_private.without_dispatch_modes(),
                torch_private.without_torch_function(),
                torch_private.outside_transforms(),
            ):
                self.value, self.compute = self.compute().contiguous(), None
        return self.value


class Deferred(Tensor):
    """Detaching or casting one gives another, as autograd and mixed-precision wrappers do that to every output."""

    zfx_promise: Promise

    @classmethod
    def of(cls, promise: Promise, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Deferred":
        with torch_private.without_dispatch_modes():
            tensor = torch_private.make_wrapper(cls, torch.empty(shape, dtype=dtype, device="meta"), device)
        tensor.zfx_promise = promise
        return tensor

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @classmethod
    @torch_private.without_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if torch_private.is_composite(func):  # Under inference_mode they arrive whole.
            return func.decompose(*args, **kwargs)
        if isinstance(first, Deferred) and (compute := first.zfx_promise.compute) is not None:
            if func is aten.detach.default:
                return cls.of(first.zfx_promise, first.shape, first.dtype, first.device)
            if func is aten._to_copy.default and _only_casts(first, kwargs):
                dtype = kwargs.get("dtype") or first.dtype
                return cls.of(Promise(lambda: compute().to(dtype)), first.shape, dtype, first.device)
        call: Any = map_aggregate((args, kwargs), lambda arg: arg._read() if isinstance(arg, Deferred) else arg)
        result = func(*call[0], **call[1])
        schema = schema_of(func)
        if isinstance(first, Deferred) and schema and schema.written and result is call[0][0]:
            first._follow(result)
            return first
        return result

    def _read(self) -> Tensor:
        """From here on C++ may read its memory directly, too."""
        if "zfx_value" not in vars(self):
            value = self.zfx_promise.keep()
            with torch.inference_mode(False):
                self._follow(value.detach())
        return vars(self)["zfx_value"]

    def _follow(self, value: Tensor) -> None:
        vars(self)["zfx_value"] = value
        torch_private.set_memory(self, value.untyped_storage(), value.storage_offset(), like=value)

    # These read memory without going through the dispatcher.

    def _plain(self) -> Tensor:
        return self._read().detach().requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._read().untyped_storage()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain() if self.is_leaf else self.view_as(self), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))


def _only_casts(tensor: Tensor, options: dict[str, Any]) -> bool:
    kept = {"device": tensor.device, "layout": torch.strided, "memory_format": torch.preserve_format}
    return all(name == "dtype" or not value or value == kept.get(name) for name, value in options.items())
