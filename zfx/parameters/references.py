"""Parameters that someone took from a model before it was compiled.

Such an object can't become the master itself, since a DTensor's layout differs. So it stands for it from then on.
"""

import functools
from collections import OrderedDict
from typing import Any

import torch

from zfx import torch_private
from zfx.parameters.op_names import call_with, name_of, tensors_in
from zfx.parameters.sharded import catch_gradients, user_attributes
from zfx.parameters.tensors import Leading


class _Same(torch.Tensor):
    """What comparing a reference with its master gives. Sets, dicts and lists ask for its truth."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __bool__(self) -> bool:
        return True


class Reference(Leading, torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        masters = {id(t): master_of(t) for t in tensors_in((*args, *kwargs.values())) if isinstance(t, Reference)}
        if not masters:
            raise TypeError(f"{func.__name__} holds a parameter from before zfx.compile: read it from its module.")
        if name_of(func) in ("__eq__", "eq") and len(args) == 2 and master_of(args[0]) is master_of(args[1]):
            return torch.tensor(True, device=args[0].device).expand(args[0].shape).as_subclass(_Same)
        return call_with(masters, func, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name[:2] == "__" else getattr(master_of(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(master_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(master_of(self), name)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(master_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return master_of(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return master_of(self).__reduce_ex__(protocol)


def master_of(parameter: Any) -> Any:
    """The master that took a parameter's place. Anything else is returned as it is."""
    return vars(parameter).get("zfx_master", parameter) if isinstance(parameter, torch.Tensor) else parameter


@functools.cache
def _filler(dtype: torch.dtype, device: torch.device, is_inference: bool) -> torch.Tensor:
    """One for all, since a small block that stays would split the heap where each weight has passed through."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)


def take_over(original: Any, master: Any) -> None:
    """The master gets the original's attributes and hooks, and the original gives up its memory."""
    master.requires_grad_(original.requires_grad)
    vars(master).update(user_attributes(original), zfx_original=original)
    with torch_private.without_torch_function(), torch.inference_mode(original.is_inference()):
        before, after = torch_private.take_hooks(original)
        master.gradient_hooks = OrderedDict() if before is None else before
        master.accumulation_hooks = OrderedDict() if after is None else after
        original.grad = None
        # An autograd Function takes the object itself, so it keeps its shape.
        original.data = _filler(original.dtype, original.device, original.is_inference()).expand(original.shape)
        torch.autograd.graph.increment_version(original)
        catch_gradients(original)
    vars(original).clear()
    vars(original)["zfx_master"] = master
    original.__class__ = Reference
    vars(master)["zfx_reference"] = original  # Someone may have kept only its id.
