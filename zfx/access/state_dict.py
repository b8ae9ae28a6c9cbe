"""Whole weights of a compiled model."""

from typing import Any

import torch

from zfx.access.pages import release_pages
from zfx.engine.compiled_model import Engine
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.sharded import Master
from zfx.quantized.detection import plain_entries


def full_state_dict(model: torch.nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Returns full fp32 tensors on the CPU, under the plain model's names. Call it on every rank.

    With `rank0_only` the other ranks get an empty dict. Tied weights share one tensor.
    """
    engine = Engine.of(model)
    engine.store.check_health()
    engine.world.sync.together("zfx.full_state_dict")
    keeps = engine.world.rank == 0 or not rank0_only
    wholes: dict[int, torch.Tensor | None] = {}
    result: dict[str, Any] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and id(value) not in wholes:
            whole = value.detach().to("cpu", copy=True) if not isinstance(value, Master) else _whole(value, engine)
            wholes[id(value)] = whole if keeps else None
        result |= plain_entries(name, value, wholes.get(id(value), value))
    return result if keeps else {}


def _whole(master: Any, engine: Engine) -> torch.Tensor:
    whole = gather_whole(master, engine.world).cpu()
    release_pages(engine, [engine.weights.names[id(master)]])
    return whole.to(torch.promote_types(whole.dtype, torch.float32)) if whole.is_floating_point() else whole
