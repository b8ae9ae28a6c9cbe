"""`tp_model_init`, which asks for a tensor axis ahead of `initialize`."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from zfx.errors import OptionError
from zfx.integrations.deepspeed.axes import AUTOTP
from zfx.integrations.deepspeed.config import Config, read_config
from zfx.integrations.deepspeed.document import Source, load_document, source_name
from zfx.integrations.deepspeed.entries import Entries
from zfx.options import DTYPES

_ASKED: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[int, torch.dtype, Any]]" = weakref.WeakKeyDictionary()


def tp_model_init(
    model: torch.nn.Module, tp_size: int, dtype: torch.dtype, config: Source | None = None, *, tp_group: Any = None
) -> torch.nn.Module:
    """Returns the model as it is. `initialize` then splits it, as if its config's `autotp_size` were `tp_size`."""
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"tp_model_init takes a torch.nn.Module, not a {type(model).__name__}.")
    if type(tp_size) is not int or tp_size < 1:
        raise OptionError(f"tp_size must be a whole number of at least 1, not {tp_size!r}.")
    _ASKED[model] = tp_size, dtype, tp_group
    return model


def read_config_for(model: torch.nn.Module, source: Source, world_size: int) -> Config:
    """The config, with what `tp_model_init` was told about the model or one that it wraps."""
    asked = next((_ASKED[module] for module in model.modules() if module in _ASKED), None)
    if asked is None:
        return read_config(source, world_size=world_size)
    size, dtype, group = asked
    first = dist.get_rank() // size * size
    if group is not None and (members := dist.get_process_group_ranks(group)) != list(range(first, first + size)):
        raise OptionError(f"tp_group has the ranks {members}, but zfx splits over {size} neighbours: leave it out.")
    document = load_document(source)
    if (written := Entries(document, source_name(source)).peek(AUTOTP)) not in (None, size):
        raise OptionError(f"tp_model_init was given tp_size={size}, but {AUTOTP} is {written}: make them agree.")
    if isinstance(section := document.get("tensor_parallel") or {}, dict):
        document["tensor_parallel"] = {"autotp_size": size} | {k: v for k, v in section.items() if v is not None}
    config = read_config(document, world_size=world_size)
    if config.precision in ("bf16", "fp16") and DTYPES[config.precision] != dtype:
        raise OptionError(f"tp_model_init was given {dtype}, but the config has {config.precision}: make them agree.")
    return config
