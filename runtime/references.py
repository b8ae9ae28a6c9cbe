"""Parameters that someone took from a model before it was compiled.

Such an object can't become the master itself, since a DTensor's layout differs. So it stands for it from then on.
"""

from collections import OrderedDict
from typing import Any

import torch

from zfx import torch_private
from zfx.runtime.edits import Leading
from zfx.runtime.masters import catch_gradients, user_attributes
from zfx.runtime.op_names import call_with, tensors_in


class Reference(Leading, torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        masters = {id(t): master_of(t) for t in tensors_in((*args, *kwargs.values())) if isinstance(t, Reference)}
        if not masters:
            raise TypeError(f"{func.__name__} holds a parameter from before zfx.compile: read it from its module.")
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


def take_over(original: Any, master: Any) -> None:
    """The master gets the original's attributes and hooks, and the original gives up its memory."""
    master.requires_grad_(original.requires_grad)
    vars(master).update(user_attributes(original))
    with torch_private.without_torch_function(), torch.inference_mode(original.is_inference()):
        before, after = torch_private.take_hooks(original)
        master.gradient_hooks = OrderedDict() if before is None else before
        master.accumulation_hooks = OrderedDict() if after is None else after
        original.grad = None
        # An autograd Function takes the object itself, so it keeps its shape.
        filler = torch.nan if original.is_floating_point() else 0
        original.data = original.new_full((), filler).expand(original.shape)
        torch.autograd.graph.increment_version(original)
        catch_gradients(original)
    vars(original).clear()
    vars(original)["zfx_master"] = master
    original.__class__ = Reference
    vars(master)["zfx_reference"] = original  # Someone may have kept only its id.
