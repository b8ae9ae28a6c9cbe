"""Lets a script's torch optimizer take its step in the graph, and stay the object that the script holds."""

from typing import Any

import torch

from zfx import torch_private
from zfx.optim import SGD, Adam, AdamW
from zfx.optim.rebind import follow_compile

_TWINS = {torch.optim.AdamW: AdamW, torch.optim.Adam: Adam, torch.optim.SGD: SGD}


def move_into_graph(optimizer: Any) -> None:
    """torch's AdamW, Adam and SGD become their subclasses in `zfx.optim`. Others stay as they are."""
    follow_compile(optimizer)
    is_scheduled = torch_private.is_step_tracked(optimizer)
    is_changed = "step" in vars(optimizer) and not is_scheduled
    if type(optimizer) not in _TWINS or is_changed or optimizer.defaults.get("differentiable"):
        return
    twin = _TWINS[type(optimizer)](optimizer.param_groups)
    optimizer.__class__ = type(twin)
    vars(optimizer).update(vars(twin) | vars(optimizer))
    if is_scheduled:
        torch_private.track_step(optimizer)
