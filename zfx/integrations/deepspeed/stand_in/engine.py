"""`deepspeed.initialize`: zfx's, with the parts of DeepSpeed's engine that libraries reach into."""

import functools
import inspect
import os
import sys
from typing import Any

from zfx.integrations.deepspeed import entry
from zfx.integrations.deepspeed.config import log_warnings
from zfx.integrations.deepspeed.document import load_document
from zfx.integrations.deepspeed.engine import ScriptEngine
from zfx.integrations.deepspeed.stand_in.modules import Module, announce
from zfx.integrations.deepspeed.stand_in.optimizers import DeepSpeedOptimizer
from zfx.integrations.deepspeed.stand_in.sharding import ParameterOffload, describe_parameters

DeepSpeedEngine = ScriptEngine

_COUNTED_TWICE = (
    "Ranks share a batch under autotp_size, but accelerate gathers from each of them, as it does with DeepSpeed. So "
    "evaluation metrics are off, and with average_tokens_across_devices=False a Trainer's gradients are too large. "
    "zfx.hf.ZeroMixin and zfx.hf.ZeroAccelerator count each batch once."
)


@functools.wraps(entry.initialize)
def initialize(*args: Any, **kwargs: Any) -> tuple[ScriptEngine, DeepSpeedOptimizer | None, Any, Any]:
    given = inspect.signature(entry.initialize).bind(*args, **kwargs).arguments
    source = entry.only_config(*map(given.get, ("args", "config", "config_params")))
    if isinstance(source, dict) and given.get("optimizer") is None and "optimizer" not in source:
        # A Trainer that only evaluates leaves the scheduler section in, and DeepSpeed ignores it.
        unscheduled = {key: value for key, value in source.items() if key != "scheduler"}
        given |= {"args": None, "config": unscheduled, "config_params": None}
    engine, optimizer, loader, scheduler = entry.initialize(**given)
    if engine.global_rank == 0 and isinstance(sys.modules.get("deepspeed"), Module):
        announce()
    if engine.mp_world_size > 1 and optimizer is not None and _is_under_accelerate():
        log_warnings([_COUNTED_TWICE])
    engine.config = load_document(source)
    wrapper = engine.optimizer = None if optimizer is None else DeepSpeedOptimizer(optimizer, engine._stepper)
    if engine.zero_optimization_stage() == 3:
        describe_parameters(engine.module)
        engine.optimizer = wrapper or ParameterOffload(engine.module)
    return engine, wrapper, loader, scheduler


def _is_under_accelerate() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
