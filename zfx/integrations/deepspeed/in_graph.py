"""Lets a script's optimizer take its step in the graph, and stay the object that the script holds."""

from typing import Any

import torch

from zfx import torch_private
from zfx.errors import OptionError
from zfx.optim import SGD, Adam, AdamW, AdamW8bit, Muon
from zfx.optim.base import GraphOptimizer
from zfx.optim.rebind import follow_compile
from zfx.parameters.parts import is_sharded

_TWINS = {torch.optim.AdamW: AdamW, torch.optim.Adam: Adam, torch.optim.SGD: SGD, torch.optim.Muon: Muon}


def move_into_graph(optimizer: Any) -> None:
    """An optimizer that has an equal in `zfx.optim` becomes one. Others stay as they are."""
    follow_compile(optimizer)
    is_scheduled = torch_private.is_step_tracked(optimizer)
    is_changed = "step" in vars(optimizer) and not is_scheduled
    kind = _TWINS.get(type(optimizer)) or _twin_of_quantized(optimizer)
    if kind is None or is_changed or optimizer.defaults.get("differentiable"):
        return
    twin, own = kind(optimizer.param_groups), dict(vars(optimizer))
    optimizer.__class__ = kind
    vars(optimizer).update(vars(twin) | own | {"defaults": twin.defaults | own["defaults"]})
    if is_scheduled:
        torch_private.track_step(optimizer)


def _twin_of_quantized(optimizer: Any) -> type[GraphOptimizer] | None:
    """For bitsandbytes' and torchao's, whose state can't be sharded. Each Adam of bitsandbytes decays as AdamW does."""
    library, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if library == "bitsandbytes" and (options := getattr(optimizer, "args", None)) is not None:
        bits = options.optim_bits
        is_adamw = optimizer.optimizer_name == "adam" and not options.max_unorm and not options.skip_zeros
    elif library == "torchao" and name.endswith(("8bit", "4bit")):
        bits = int(name[-4])
        is_adamw = name.startswith("AdamW") and not optimizer.defaults["amsgrad"]
    else:
        return None
    if is_adamw and bits in (8, 32) and not optimizer.state:
        return AdamW8bit if bits == 8 else AdamW
    if bits < 32 and any(is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
        problem = "has state already" if is_adamw and bits == 8 else "has no equal in zfx.optim"
        raise OptionError(
            f"This {bits}-bit {name} of {library} {problem}, and every rank would hold all of its state. Use a new "
            'zfx.optim.AdamW8bit (optim="adamw_8bit" in a Trainer), or an optimizer of torch.optim.'
        )
    return None
