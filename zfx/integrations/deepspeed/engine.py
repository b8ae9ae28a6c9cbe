"""The engine that `zfx.initialize` returns: DeepSpeed's calls, over a compiled model."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import zfx
from zfx.errors import OptionError, ZfxError
from zfx.integrations.deepspeed.config import Config
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.runtime.interrupts import Hold

logger = logging.getLogger("zfx")

LATEST = "latest"


class ScriptEngine(torch.nn.Module):
    """Call it as the model, then `backward(loss)` and `step()` for every micro-batch. It counts the accumulation."""

    def __init__(
        self,
        module: torch.nn.Module,
        config: Config,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
        loader: DataLoader | None,
    ) -> None:
        super().__init__()
        self.module, self.optimizer, self.lr_scheduler, self.training_dataloader = (
            module,
            optimizer,
            lr_scheduler,
            loader,
        )
        self._config, self._stepper = config, Stepper(module, config)
        self._core = self._stepper.engine
        self.device = self._core.device
        self.global_rank, self.world_size = self._core.world.rank, self._core.world.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.micro_steps = 0
        self._ran_backward = False
        self._holds_gradients = False

    def __getattr__(self, name: str) -> Any:
        """As in DeepSpeed, the model's own attributes show through."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise AttributeError(f"Neither zfx's engine nor its model has {name!r}. zfx's docs list the engine's calls.")

    # Training.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._stepper.timed("forward"), self._synchronizing():
            return self.module(*args, **kwargs)

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> torch.Tensor:
        """Divides the loss by the accumulation steps, and returns it so divided."""
        if self._holds_gradients and not self._has_gradients():
            logger.warning(
                "zero_grad() dropped the gradients of earlier micro-batches. Remove it: engine.step() clears them."
            )
        if scale_wrt_gas:
            loss = loss / self.gradient_accumulation_steps()
        with self._stepper.timed("backward"), self._synchronizing():
            loss.backward(retain_graph=retain_graph)
        self._ran_backward = True
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """After a window's last micro-batch: clips, updates, clears the gradients and steps the scheduler."""
        if self.optimizer is None:
            raise OptionError('engine.step() needs an optimizer: pass optimizer=, or add an "optimizer" to the config.')
        if self.gradient_accumulation_steps() > 1 and not self._ran_backward and self._has_gradients():
            raise ZfxError("Call engine.backward(loss) before each engine.step(): it scales the loss for accumulation.")
        with Hold():  # A signal's handler finds the counters and the scheduler at the step of the weights.
            if self.is_gradient_accumulation_boundary():
                self._stepper.step(self.optimizer)
                self.module.zero_grad()
                if self.lr_scheduler is not None and not self._stepper.was_skipped:
                    self.lr_scheduler.step(**(lr_kwargs or {}))
            self.micro_steps += 1
            self._ran_backward, self._holds_gradients = False, self._has_gradients()

    def _has_gradients(self) -> bool:
        return any(master.grad is not None for master in self._core.masters.values())

    def _synchronizing(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self._core.no_sync()

    # What scripts ask.

    @property
    def global_steps(self) -> int:
        return self._stepper.steps

    @property
    def skipped_steps(self) -> int:
        return self._stepper.skipped_steps

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates the weights."""
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def gradient_accumulation_steps(self) -> int:
        return self._config.gradient_accumulation_steps

    def train_batch_size(self) -> int | None:
        return self._config.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._config.micro_batch_size

    def zero_optimization_stage(self) -> int:
        return self._core.setting.strategy.stage

    def fp16_enabled(self) -> bool:
        return self._config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision == "bf16"

    def get_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping. None before the first."""
        return None if self._stepper.grad_norm is None else float(self._stepper.grad_norm)

    # Checkpoints.

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
    ) -> bool:
        """Writes `save_dir/tag` with `zfx.save`, and names it in `save_dir/latest`. All ranks call it."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        if self.micro_steps % self.gradient_accumulation_steps() and self.global_rank == 0:
            logger.warning("%s is saved within an accumulation window, whose micro-batches so far it leaves out.", tag)
        extra = {
            "client_state": client_state or {},
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "steps": self.global_steps,
            "skipped_steps": self.skipped_steps,
        }
        with Hold():
            zfx.save(Path(save_dir, tag), self.module, self.optimizer, extra)
            with self._core.world.all_or_none("save_checkpoint"):
                if save_latest and self.global_rank == 0:
                    draft = Path(save_dir, f".{LATEST}")
                    with draft.open("w") as file:
                        file.write(tag)
                        file.flush()
                        os.fsync(file.fileno())
                    draft.replace(Path(save_dir, LATEST))
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        *,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the path and the client state, or None for both if there is no `tag` and nothing was saved yet."""
        tag = self._latest_tag(Path(load_dir, LATEST)) if tag is None else tag
        if tag is None:
            return None, None
        path = Path(load_dir, str(tag))
        extra = zfx.load(path, self.module, self.optimizer if load_optimizer_states and not load_module_only else None)
        self.module.zero_grad()
        self._holds_gradients = False
        if not isinstance(extra, dict) or "client_state" not in extra:  # It came from zfx.save.
            return str(path), extra
        if not load_module_only:
            self._stepper.steps, self._stepper.skipped_steps = extra["steps"], extra["skipped_steps"]
            if load_lr_scheduler_states and self.lr_scheduler is not None and extra["lr_scheduler"] is not None:
                self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
        return str(path), extra["client_state"]

    def _latest_tag(self, latest: Path) -> str | None:
        world = self._core.world
        with world.all_or_none("load_checkpoint"):
            tag = latest.read_text().strip() if world.rank == 0 and latest.is_file() else None
        tag = world.sync.exchange(tag, "load_checkpoint")[0]
        if tag is None and world.rank == 0:
            logger.warning("There is no %s, so nothing is loaded.", latest)
        return tag
