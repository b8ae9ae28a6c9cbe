"""The engine that `zfx.initialize` returns: DeepSpeed's calls, over a compiled model."""

import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from zfx.checkpoint.optimizer_state import unwrapped
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError, ZfxError
from zfx.integrations.deepspeed.builders import build_loader
from zfx.integrations.deepspeed.checkpoints import EngineCheckpoints
from zfx.integrations.deepspeed.config import Config
from zfx.integrations.deepspeed.remedies import UnsupportedName, unsupported
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.runtime.interrupts import Hold

logger = logging.getLogger("zfx")

_BY_MODEL: "weakref.WeakValueDictionary[int, ScriptEngine]" = weakref.WeakValueDictionary()


@contextlib.contextmanager
def frozen_for_now(model: torch.nn.Module) -> Iterator[None]:
    """zfx gives fp32 masters to the weights that it finds trainable, which a model that is only run doesn't need."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        parameters = dict(model.named_parameters())
        for name in names:
            parameters[name].requires_grad_(True)


class ScriptEngine(EngineCheckpoints):
    """Call it as the model, then `backward(loss)` and `step()` for every micro-batch. It counts the accumulation."""

    config: Any

    def __init__(
        self,
        module: torch.nn.Module,
        config: Config,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
        loader: DataLoader | None,
    ) -> None:
        super().__init__()
        self.module, self.lr_scheduler, self.training_dataloader = module, lr_scheduler, loader
        self.optimizer: Any = optimizer
        self._stepper = Stepper(module, config)
        self._core = self._stepper.engine
        self.device = self._core.device
        self.global_rank, self.world_size = self._core.world.rank, self._core.world.size
        self.mp_world_size, self.mpu = config.group_size, None
        self.dp_world_size = self.world_size // self.mp_world_size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.micro_steps = self.global_samples = 0
        self._boundary: bool | None = None
        """What the script has set, which stays until it sets another."""
        self._position = self._backwards = 0
        """The calls of `step` and of `backward` since the last update."""
        self._ran_backward = self._holds_gradients = self._was_applied = self._is_destroyed = False
        _BY_MODEL[id(self._core)] = self

    @staticmethod
    def of(core: Engine) -> "ScriptEngine | None":
        return _BY_MODEL.get(id(core))

    @property
    def basic_optimizer(self) -> Optimizer | None:
        return unwrapped(self.optimizer) if isinstance(self.optimizer, Optimizer) else None

    @property
    def _config(self) -> Config:
        return self._stepper.config

    def __getattr__(self, name: str) -> Any:
        """As in DeepSpeed, the model's own attributes show through."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise UnsupportedName(f"Neither zfx's engine nor its model has {name!r}. {unsupported(f'engine.{name}')}")

    # Training.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_destroyed and self.module.training and torch.is_grad_enabled():
            raise ZfxError(
                "This engine was destroyed, so it can't train: call initialize again. A Trainer destroys it when "
                "train() follows evaluate() or train(): make a new Trainer, or evaluate with eval_on_start=True."
            )
        only_runs = not torch.is_grad_enabled() and not any(bucket.trainable for bucket in self._core.layout.buckets)
        freezing = frozen_for_now(self.module) if only_runs else contextlib.nullcontext()
        with self._stepper.timed("forward"), self._synchronizing(), freezing:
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
        self._ran_backward, self._backwards = True, self._backwards + 1
        return loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For a script that calls `backward()` on the result. The model applies fp16's scale itself."""
        self._ran_backward, self._backwards = True, self._backwards + 1
        return loss / self.gradient_accumulation_steps()

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """After a window's last micro-batch: clips, updates, clears the gradients and steps the scheduler."""
        if (optimizer := self.basic_optimizer) is None:
            raise OptionError('engine.step() needs an optimizer: pass optimizer=, or add an "optimizer" to the config.')
        if self.gradient_accumulation_steps() > 1 and not self._ran_backward and self._has_gradients():
            raise ZfxError("Call engine.backward(loss) before each engine.step(): it scales the loss for accumulation.")
        with Hold():  # A signal's handler finds the counters and the scheduler at the step of the weights.
            self._was_applied = False
            if self.is_gradient_accumulation_boundary() or not self._config.manages_accumulation:
                self._stepper.step(optimizer)
                self._was_applied = not self._stepper.was_skipped
                self.global_samples += self._backwards * (self._config.micro_batch_size or 0) * self.dp_world_size
                self._start_window()
                if self.lr_scheduler is not None and self._was_applied:
                    self.lr_scheduler.step(**(lr_kwargs or {}))
            else:
                self._position += 1
            self.micro_steps += 1
            self._ran_backward, self._holds_gradients = False, self._has_gradients()

    def _start_window(self) -> None:
        self.module.zero_grad()
        self._position, self._backwards, self._holds_gradients = 0, 0, False

    def no_sync(self) -> contextlib.AbstractContextManager:
        return self._core.no_sync()

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        self._core.prepare_step()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """From now on `step()` updates the weights if, and only if, this was last given True. None counts again."""
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps."""
        if self._config.micro_batch_size is None:
            raise OptionError("set_train_batch_size needs train_micro_batch_size_per_gpu: add it to the config.")
        each = self._config.micro_batch_size * self.dp_world_size
        if train_batch_size < each or train_batch_size % each:
            raise OptionError(f"train_batch_size is {train_batch_size}: use a multiple of {each}, all micro-batches.")
        self._set_batch(self._config.micro_batch_size, int(train_batch_size // each))

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        if micro_batch_size < 1:
            raise OptionError(f"micro_batch_size is {micro_batch_size}: use 1 or more.")
        self._set_batch(micro_batch_size, self.gradient_accumulation_steps())

    def _set_batch(self, micro: int, steps: int) -> None:
        total = micro * steps * self.dp_world_size
        self._stepper.config = dataclasses.replace(
            self._config, train_batch_size=total, micro_batch_size=micro, gradient_accumulation_steps=steps
        )

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader:
        config = dataclasses.replace(self._config, micro_batch_size=batch_size or self._config.micro_batch_size)
        options = {"shuffle": route == "train", "sampler": data_sampler, "workers": num_local_io_workers or 0}
        return build_loader(dataset, collate_fn, config, self._core.world, **options)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """The model is compiled already."""

    def empty_partition_cache(self) -> None:
        """No gathered weight outlives a call of the model, so only the allocator has memory to give back."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def destroy(self) -> None:
        """Lets go of the gradients and the optimizer. The model still runs, and `initialize` takes it again."""
        self._start_window()
        self.optimizer = self.lr_scheduler = None
        self._is_destroyed = True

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
        if self._boundary is not None:
            return self._boundary
        return self._config.manages_accumulation and self._position + 1 >= self.gradient_accumulation_steps()

    def was_step_applied(self) -> bool:
        return self._was_applied

    def managed_gradient_accumulation(self) -> bool:
        return self._config.manages_accumulation

    def gradient_clipping(self) -> float:
        return self._config.max_grad_norm or 0.0

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self._config.wall_clock_breakdown

    def get_batch_info(self) -> tuple[int | None, int | None, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def get_data_parallel_rank(self) -> int:
        return self.global_rank // self.mp_world_size

    def get_model_parallel_rank(self) -> int:
        return self.global_rank % self.mp_world_size

    def get_tensor_parallel_rank(self) -> int:
        return self.global_rank % (self.autotp_size() or 1)

    def autotp_size(self) -> int:
        return (self._config.mesh or {}).get("tensor", 0)

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def gradient_accumulation_steps(self) -> int:
        return self._config.gradient_accumulation_steps

    def train_batch_size(self) -> int | None:
        return self._config.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._config.micro_batch_size

    def zero_optimization_stage(self) -> int:
        return 0 if self._config.stage == 0 else self._core.setting.strategy.stage

    def fp16_enabled(self) -> bool:
        return self._config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision == "bf16"

    def get_lr(self) -> list[float]:
        return [float(group["lr"]) for group in getattr(self.optimizer, "param_groups", ())]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum")) for group in getattr(self.optimizer, "param_groups", ())]

    def get_global_grad_norm(self) -> float | None:
        """Of the last update, before clipping. None before the first."""
        return None if self._stepper.grad_norm is None else float(self._stepper.grad_norm)
