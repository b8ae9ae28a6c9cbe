"""Refuses what other libraries would get wrong about a compiled model, through torch's global hooks."""

import functools
import sys
import traceback
import weakref
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from zfx import torch_private
from zfx.engine.compiled_model import engine_of
from zfx.errors import OptionError
from zfx.parameters.sharded import Master

_WATCHED: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


@functools.cache
def watch_wrappers() -> None:
    register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_post_hook(_watch_state_dict)


def _refuse_ddp(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, torch.nn.parallel.DistributedDataParallel) or child is None:
        return
    ignored = getattr(child, "_ddp_params_and_buffers_to_ignore", ())
    if any(isinstance(parameter, Master) and key not in ignored for key, parameter in child.named_parameters()):
        raise OptionError(
            "A compiled model averages its own gradients, so it can't be wrapped in DistributedDataParallel. Use it as "
            "it is, or under zfx.hf.ZeroMixin (Trainer), zfx.hf.ZeroAccelerator or zfx.lightning.ZeroStrategy."
        )


@torch_private.without_dynamo
def _watch_state_dict(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    if optimizer not in _WATCHED:
        _WATCHED.add(optimizer)
        optimizer.register_state_dict_pre_hook(_refuse_one_ranks_state)


def _refuse_one_ranks_state(optimizer: torch.optim.Optimizer) -> None:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    is_sharded = any(isinstance(p, Master) and engine_of(p).layout.ways > 1 for p in optimizer.state)
    if is_sharded and "accelerate.checkpointing" in callers:
        raise OptionError(
            "Accelerator.save_state would write only rank 0's part of this optimizer's state: "
            "use zfx.hf.ZeroAccelerator, or zfx.save."
        )
