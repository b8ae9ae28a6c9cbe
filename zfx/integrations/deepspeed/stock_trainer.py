"""Lets transformers' Trainer train after it has evaluated or trained, under `deepspeed=`."""

import os
import sys
import traceback
from typing import Any

from zfx.integrations.deepspeed.document import load_document


def hand_back_model(engine: Any) -> None:
    """`train()` destroys the engine that it had, but prepares a new one only once it holds the bare model again."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        trainer = frame.f_locals.get("self") if frame.f_globals.get("__name__") == "transformers.trainer" else None
        if getattr(trainer, "model_wrapped", None) is engine:
            return _reset(trainer)


def _reset(trainer: Any) -> None:
    trainer.model_wrapped = trainer.model
    # An evaluation has deleted the optimizer section, and has fixed the scheduler's "auto" at 0 steps.
    source = trainer.args.deepspeed or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if source != "none":
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        written = load_document(source)
        config.config.update({name: written[name] for name in ("optimizer", "scheduler") if name in written})
        config.trainer_config_process(trainer.args)
