"""Whole weights in the working dtype, which is how DeepSpeed's state dicts have them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.access.pages import release_pages
from zfx.engine.compiled_model import engine_of
from zfx.parameters import mirrors
from zfx.parameters.full_tensor import gather_whole
from zfx.quantized.detection import plain_entries


def trained_state(model: torch.nn.Module, exclude_frozen: bool, **options: Any) -> dict[str, Any]:
    state = model.state_dict(**options)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if exclude_frozen and not parameter.requires_grad:
            state.pop(options.get("prefix", "") + name, None)
    return state


def working_copies(item: Any, device: torch.device | str = "cpu", *, keeps: bool = True) -> Any:
    """Plain copies of the tensors in a state dict, of which tied weights share one.

    Before stage 3 one rank may call it alone. A rank that `keeps` nothing only helps to gather.
    """
    copies: dict[int, torch.Tensor | None] = {}

    def copy(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copy, value))
        if isinstance(value, Mapping):
            found = (plain_entries(name, _source(member), copy(member)) for name, member in value.items())
            return {name: member for entries in found for name, member in entries.items()}
        if not isinstance(value, torch.Tensor):
            return value
        source = mirrors.source_of(value)
        if id(source) not in copies:
            whole, dtype = _whole(source)
            copies[id(source)] = whole.to(device, dtype, copy=True) if keeps else None
        return copies[id(source)]

    return copy(item)


def _source(value: Any) -> Any:
    return mirrors.source_of(value) if isinstance(value, torch.Tensor) else value


def _whole(tensor: Any) -> tuple[torch.Tensor, torch.dtype]:
    if not hasattr(tensor, "zfx_engine"):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach(), tensor.dtype
    engine = engine_of(tensor)
    name = engine.weights.names[id(tensor)]
    with torch_private.without_torch_function():
        if mirrors.is_known(tensor):
            whole = mirrors.known_whole(tensor)
        else:
            engine.world.sync.together(f"gathering {name} for a state dict")
            whole = gather_whole(tensor, engine.world)
    release_pages(engine, [name])
    return whole.detach(), engine.layout.places[name][0].dtype
