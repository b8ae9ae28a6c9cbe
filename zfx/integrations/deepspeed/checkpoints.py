"""DeepSpeed's calls that save and load an engine."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import zfx
from zfx.checkpoint.deepspeed_files import LATEST
from zfx.checkpoint.folder import write_atomically
from zfx.errors import OptionError
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.integrations.deepspeed.weights import trained_state, working_copies
from zfx.runtime.interrupts import Hold

logger = logging.getLogger("zfx")


class EngineCheckpoints(torch.nn.Module):
    module: torch.nn.Module
    lr_scheduler: Any
    global_samples: int
    micro_steps: int
    _stepper: Stepper
    _backwards: int

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes `save_dir/tag` with `zfx.save`, and names it in `save_dir/latest`. All ranks call it."""
        stepper, world = self._stepper, self._stepper.engine.world
        tag = f"global_step{stepper.steps}" if tag is None else str(tag)
        if self._backwards and world.rank == 0:
            logger.warning("%s is saved within an accumulation window, whose micro-batches so far it leaves out.", tag)
        extra = {
            "client_state": client_state or {},
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "steps": stepper.steps,
            "skipped_steps": stepper.skipped_steps,
            "samples": self.global_samples,
        }
        with Hold():
            path = Path(save_dir, tag)
            zfx.save(path, self.module, self.basic_optimizer, extra, exclude_frozen=exclude_frozen_parameters)
            with world.all_or_none("save_checkpoint"):
                if save_latest and world.rank == 0:
                    write_atomically(Path(save_dir, LATEST), tag.encode(), Path(save_dir, f".{LATEST}"))
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the path and the client state, or None for both if there is no `tag` and nothing was saved yet."""
        if custom_load_fn is not None:
            raise OptionError("zfx has no custom_load_fn: load with load_module_strict=False, then edit the weights.")
        tag = self._latest_tag(Path(load_dir, LATEST)) if tag is None else tag
        if tag is None:
            return None, None
        path, stepper = Path(load_dir, str(tag)), self._stepper
        optimizer = self.basic_optimizer if load_optimizer_states and not load_module_only else None
        extra = zfx.load(path, self.module, optimizer, strict=load_module_strict)
        self._start_window()
        if not isinstance(extra, dict) or "client_state" not in extra:  # It came from zfx.save.
            return str(path), extra
        if not load_module_only:
            stepper.steps, stepper.skipped_steps = extra["steps"], extra["skipped_steps"]
            self.global_samples = extra.get("samples", 0)
            if load_lr_scheduler_states and self.lr_scheduler is not None and extra["lr_scheduler"] is not None:
                self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        self.micro_steps = stepper.steps * stepper.config.gradient_accumulation_steps
        return str(path), extra["client_state"]

    @property
    def basic_optimizer(self) -> torch.optim.Optimizer | None:
        raise NotImplementedError

    def _start_window(self) -> None:
        raise NotImplementedError

    def _latest_tag(self, latest: Path) -> str | None:
        world = self._stepper.engine.world
        with world.all_or_none("load_checkpoint"):
            tag = latest.read_text().strip() if world.rank == 0 and latest.is_file() else None
        tag = world.sync.exchange(tag, "load_checkpoint")[0]
        if tag is None and world.rank == 0:
            logger.warning("There is no %s, so nothing is loaded.", latest)
        return tag

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        options = {"destination": destination, "prefix": prefix, "keep_vars": keep_vars}
        return trained_state(self.module, exclude_frozen_parameters, **options)

    def load_module_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        self.module.load_state_dict(checkpoint["module"], strict=strict)

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Rank 0 gets it. All ranks call it."""
        keeps = self._stepper.engine.world.rank == 0
        state = working_copies(trained_state(self.module, exclude_frozen_parameters, keep_vars=True), keeps=keeps)
        return state if keeps else None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole weights in the working dtype with `torch.save`. All ranks call it."""
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        with self._stepper.engine.world.all_or_none("save_16bit_model"):
            if state is not None:
                Path(save_dir).mkdir(parents=True, exist_ok=True)
                torch.save(state, draft := Path(save_dir, f".{Path(save_filename).name}"))
                draft.replace(Path(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model
