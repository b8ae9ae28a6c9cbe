"""`deepspeed.checkpointing`, on torch's. Where activations wait is left to zfx's memory budget."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from zfx.errors import OptionError

_is_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: Any = None, *settings: Any, **named_settings: Any) -> None:
    global _is_configured
    if mpu_ is not None:
        raise OptionError("zfx takes no mpu: pass None to checkpointing.configure.")
    _is_configured = True


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """DeepSpeed frees its contiguous buffers here, and zfx has none."""
