"""`copy.deepcopy` of a compiled model, as `AveragedModel` makes: the plain model with whole weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine
from zfx.parameters.sharded import user_attributes
from zfx.quantized.detection import packed_format


class Additions:
    """The methods and hooks that a module gets between now and `allow_copies`. A copy leaves them out."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        self._own_methods, self._own_hooks = self._methods(), self._hooks()
        self._added: dict[str, Callable[..., Any]] = {}
        self._added_hooks: set[tuple[str, int]] = set()

    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {name: value for name, value in vars(self.module).items() if callable(value)}

    def _hooks(self) -> set[tuple[str, int]]:
        return {(name, key) for name in torch_private.LOADING_HOOKS for key in vars(self.module)[name]}

    def allow_copies(self, engine: Engine) -> None:
        if not hasattr(type(self.module), "__deepcopy__"):
            vars(self.module)["__deepcopy__"] = self._copy
        self._engine, self._added_hooks = engine, self._hooks() - self._own_hooks
        self._added = {name: m for name, m in self._methods().items() if m is not self._own_methods.get(name)}

    def remove(self) -> None:
        self._take_out(vars(self.module))

    def _take_out(self, state: dict[str, Any]) -> None:
        for name, method in self._added.items():
            if state.get(name) is method:
                del state[name]
                state |= {name: self._own_methods[name]} if name in self._own_methods else {}
        for name, key in self._added_hooks:
            state[name] = copy.copy(state[name])
            state[name].pop(key, None)

    def _copy(self, memo: dict[int, Any]) -> torch.nn.Module:
        module, engine = self.module, self._engine
        replica = memo[id(module)] = type(module).__new__(type(module))
        for child in module.modules():
            for master in dict.values(torch_private.parameter_dict(child)):
                if id(master) in engine.weights.names and id(master) not in memo:
                    memo[id(master)] = _whole_copy(master, engine)
        state = dict(module.__getstate__())
        self._take_out(state)
        parameters = torch_private.parameter_dict(module)
        memo[id(parameters)] = copy.deepcopy(dict(dict.items(parameters)), memo)
        replica.__setstate__(copy.deepcopy(state, memo))
        return replica


def _whole_copy(master: Any, engine: Engine) -> torch.Tensor:
    """All weights of the copy must suit each other, though frozen ones have no fp32 master."""
    dtype = master.zfx_home[0].bucket.dtype
    if engine.options.precision and dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32)
    values = torch.empty(master.shape, dtype=dtype, device=engine.device).copy_(master.detach())
    if (quantized := packed_format(master)) is not None:
        return quantized.unpack(values)
    whole = torch.nn.Parameter(values, master.requires_grad)
    vars(whole).update(user_attributes(master))
    return whole
