"""Notices parameters that join a model after it was compiled. Nobody would average their gradients."""

import itertools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters.sharded import Master


class Structure:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._views: list[Any] = []
        self._members: list[int] | None = None
        self._alive: list[Any] = []

    def refuse_new_parameters(self) -> None:
        if list(map(id, itertools.chain.from_iterable(self._views))) == self._members:
            return
        modules = dict(self._model.named_modules())
        strangers = {
            f"{owner}.{name}".lstrip("."): parameter
            for owner, module in modules.items()
            for name, parameter in dict.items(torch_private.parameter_dict(module))
            if parameter is not None and not isinstance(parameter, Master)
        }
        # torch.func.functional_call puts tensors there for one call, and their gradients are the caller's.
        if names := [
            name for name, tensor in strangers.items() if isinstance(torch.func.debug_unwrap(tensor), DTensor)
        ]:
            raise ZfxError(
                f"{', '.join(names[:3])} was replaced by a sharded tensor, but the model computes with whole ones. "
                "Give functional_call {name: p.full_tensor() for name, p in model.named_parameters()}."
            )
        if names := [name for name, p in strangers.items() if p.requires_grad and isinstance(p, torch.nn.Parameter)]:
            raise ZfxError(
                f"{', '.join(names[:3])} was added or replaced after zfx.compile, so it would not train alike on all "
                "ranks. Finish building the model (adapters, resized embeddings) before compiling it."
            )
        getters = (torch_private.parameter_dict, torch_private.child_dict)
        self._views = [dict.values(get(module)) for module in modules.values() for get in getters]
        self._alive = list(itertools.chain.from_iterable(self._views))  # so that no id is used again
        # A frozen stranger is harmless, but it may be unfrozen at any time.
        self._members = None if strangers else list(map(id, self._alive))
