"""Accelerators that leave precision and reduction to zfx."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer

import zfx
from zfx.capture.interception import Interception
from zfx.errors import OptionError
from zfx.integrations.deepspeed.config import Config
from zfx.integrations.deepspeed.document import Source, load_document
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.integrations.frozen import compile_frozen
from zfx.integrations.hf.arguments import check_ranks
from zfx.integrations.hf.groups import GroupedAccelerator
from zfx.integrations.loops import read_loop_config

Compile = Callable[[torch.nn.Module, bool], Stepper | None]
"""Takes a model and whether it is only evaluated. Gives a stepper for one that is trained."""


class ZeroOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: torch.optim.Optimizer, stepper: Stepper) -> None:
        super().__init__(optimizer, device_placement=False)
        self.stepper = stepper
        self._norm: torch.Tensor | None = None

    def measure(self) -> torch.Tensor:
        self._norm = self.stepper.measure(self.optimizer)
        return self._norm

    def step(self, closure: None = None) -> None:
        if closure is not None:
            raise OptionError("Under zfx.hf, optimizer.step() takes no closure: run backward before it.")
        if self.gradient_state.sync_gradients:
            norm, self._norm = self._norm, None
            self.stepper.step(self.optimizer, norm)

    @property
    def step_was_skipped(self) -> bool:
        return self.stepper.was_skipped


class _Compiling(GroupedAccelerator):
    def _compile_with(self, compile_once: Compile) -> None:
        self._compile = compile_once
        self._steppers: dict[torch.nn.Module, Stepper] = {}
        self.native_amp, self.scaler = False, None  # A compiled model casts and scales for itself.

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> torch.nn.Module:
        if (stepper := self._compile(model, evaluation_mode)) is not None:
            self._steppers = {kept: self._steppers[kept] for kept in self._models} | {model: stepper}
            if model not in self._models:
                self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> ZeroOptimizer:
        if not isinstance(optimizer, ZeroOptimizer):
            if not (models := self._trained_by(optimizer)):
                raise OptionError("This optimizer's model isn't prepared: pass the model to prepare before it.")
            optimizer = ZeroOptimizer(optimizer, self._steppers[models[0]])
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def _trained_by(self, optimizer: torch.optim.Optimizer) -> list[torch.nn.Module]:
        engines = {getattr(p, "zfx_engine", None) for group in optimizer.param_groups for p in group["params"]}
        return [model for model, stepper in self._steppers.items() if stepper.engine in engines]


class TrainerAccelerator(_Compiling):
    @classmethod
    def take_over(cls, accelerator: Accelerator, compile_once: Compile) -> None:
        """Trainer builds its Accelerator with no hook for the class, and hands out bound methods of it."""
        accelerator.__class__ = cls
        accelerator._compile_with(compile_once)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        with self._steppers[self._models[-1]].timed("backward"):
            super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Only measures. The step clips, to the config's limit, in the same pass over memory as the update."""
        if norm_type != 2:
            raise OptionError(f"zfx clips by the 2-norm, not by norm_type={norm_type}.")
        return self._optimizers[-1].measure()


class ZeroAccelerator(_Compiling):
    """An `Accelerator` whose `prepare` compiles each model. `zero_config` is a DeepSpeed config, a dict or a path."""

    gradient_accumulation_steps: int

    def __init__(self, *args: Any, zero_config: Source | None = None, **kwargs: Any) -> None:
        if zero_config is None:
            raise OptionError("ZeroAccelerator needs zero_config=, a DeepSpeed config as a dict or a path.")
        if not args and not torch.cuda.is_available():  # accelerate counts CPU ranks only if it is told to.
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)
        if self.distributed_type not in ("NO", "MULTI_CPU", "MULTI_GPU") or self.mixed_precision == "fp8":
            raise OptionError("ZeroAccelerator shards the model itself: leave out other plugins, and fp8.")
        check_ranks(self.num_processes, "Accelerator", "pass cpu=True")
        steps = load_document(zero_config).get("gradient_accumulation_steps")
        if self.gradient_accumulation_steps == 1 and type(steps) is int and steps > 1:
            self.gradient_accumulation_steps = steps
        precision = None if self.mixed_precision == "no" else self.mixed_precision
        self.zero_config: Config = read_loop_config(
            zero_config, self.num_processes, self.gradient_accumulation_steps, precision
        )
        self._is_saving = False
        self._group_size = self.zero_config.group_size
        self._compile_with(self._compile_once)

    def _compile_once(self, model: torch.nn.Module, only_evaluated: bool) -> Stepper | None:
        if model in self._steppers:
            return self._steppers[model]
        if only_evaluated or not any(parameter.requires_grad for parameter in model.parameters()):
            compile_frozen(model, self.zero_config, list(self._steppers))
            return None
        if Interception.of(model) is None:
            zfx.compile(model, **self.zero_config.compile_options())
        return Stepper(model, self.zero_config)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for item in args:  # An optimizer may be listed before its model.
            if isinstance(item, torch.nn.Module):
                self.prepare_model(item)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: Any = None) -> ZeroOptimizer:
        move_into_graph(optimizer)
        return super().prepare_optimizer(optimizer)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights, on every rank. Call it on all."""
        if self._is_saving:
            return {}
        return super().get_state_dict(model, unwrap) if Interception.of(model) is None else zfx.full_state_dict(model)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Any:
        """Each model and its optimizers go through `zfx.save`, and the rest through accelerate."""
        parts = self._parts()
        with (
            self._without_optimizers(),
            self.register_save_state_pre_hook(lambda models, weights, folder: weights.clear()),
        ):
            location = super().save_state(output_dir, safe_serialization, **kwargs)
        for name, model, optimizers in parts:
            zfx.save(Path(location, name), model, optimizers)
        return location

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        def load(parts: list[Any], models: list[torch.nn.Module], folder: str) -> None:
            models.clear()
            for name, model, optimizers in parts:
                zfx.load(Path(folder, name), model, optimizers, strict=kwargs.get("strict", True))
                model.zero_grad()

        hook = functools.partial(load, self._parts())
        with self._without_optimizers(), self.register_load_state_pre_hook(hook):
            super().load_state(input_dir, load_kwargs, **kwargs)

    def _parts(self) -> list[tuple[str, torch.nn.Module, list[Any]]]:
        owners = {optimizer: self._trained_by(optimizer) for optimizer in self._optimizers}
        return [
            (f"zfx-model-{number}", model, [optimizer for optimizer in owners if model in owners[optimizer]])
            for number, model in enumerate(self._models)
        ]

    @contextlib.contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        optimizers: list[Any] = self._optimizers
        self._optimizers: list[Any] = []
        self._is_saving = True
        try:
            yield
        finally:
            self._optimizers, self._is_saving = optimizers, False
