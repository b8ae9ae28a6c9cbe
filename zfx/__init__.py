"""A compiler for sharded data-parallel training."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from zfx.moved import MovedModules

if TYPE_CHECKING:
    from zfx import hf, lightning, optim, testing, zero  # noqa: F401
    from zfx.access import full_state_dict, gathered
    from zfx.checkpoint import load, save
    from zfx.compiler import compile
    from zfx.integrations.deepspeed.entry import add_config_arguments, init_distributed, initialize  # noqa: F401
    from zfx.integrations.pipelining import PipelineStage
    from zfx.report import Report, explain, metrics, plan

__all__ = [
    "PipelineStage",
    "Report",
    "compile",
    "explain",
    "full_state_dict",
    "gathered",
    "initialize",
    "load",
    "metrics",
    "optim",
    "plan",
    "save",
]

sys.meta_path.insert(0, MovedModules())

# Names load on first use, so that the launcher and `zfx --help` don't wait for torch, and extras stay optional.
_HOMES = {
    "compile": "zfx.compiler",
    "PipelineStage": "zfx.integrations.pipelining",
    **dict.fromkeys(("full_state_dict", "gathered"), "zfx.access"),
    **dict.fromkeys(("load", "save"), "zfx.checkpoint"),
    **dict.fromkeys(("Report", "explain", "metrics", "plan"), "zfx.report"),
    **dict.fromkeys(("add_config_arguments", "init_distributed", "initialize"), "zfx.integrations.deepspeed.entry"),
}
_SUBMODULES = ("checkpoint", "errors", "hf", "lightning", "optim", "options", "testing", "zero")
_DEEPSPEEDS = (
    *("DeepSpeedConfigError", "DeepSpeedEngine", "checkpointing", "comm", "get_accelerator", "ops", "tp_model_init"),
    "utils",
)
"""For scripts that `import zfx as deepspeed`."""


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"zfx.{name}")
    if name in _DEEPSPEEDS:
        return getattr(importlib.import_module("zfx.integrations.deepspeed.stand_in.modules").module("deepspeed"), name)
    if name not in _HOMES:
        raise AttributeError(f"module 'zfx' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
