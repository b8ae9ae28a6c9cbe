"""`ZeroMixin`: the places where a Trainer builds, steps, saves and loads."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

import zfx
from zfx.checkpoint import deepspeed_files
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.integrations.deepspeed.builders import build_optimizer, build_scheduler
from zfx.integrations.deepspeed.config import Config, read_config
from zfx.integrations.deepspeed.document import Source
from zfx.integrations.deepspeed.entry import warn_of_replaced_sections
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.integrations.deepspeed.stepper import Stepper
from zfx.integrations.frozen import compile_frozen
from zfx.integrations.hf.accelerator import TrainerAccelerator
from zfx.integrations.hf.arguments import check_arguments, check_ranks, check_shared_batches, values_for_auto
from zfx.integrations.hf.saving import whole_on_writers

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

SHARDS = "zfx"
"""The folder, within a Trainer's checkpoint, that `zfx.save` writes."""


class ZeroMixin(Trainer):
    """Runs a transformers `Trainer` on zfx. Put it first, as in `class MyTrainer(ZeroMixin, SFTTrainer)`.

    `zero_config` is a DeepSpeed config, as a dict or a path. The model is compiled when training or evaluation begins,
    since subclasses change it until then.
    """

    optimizer: Any
    lr_scheduler: Any
    _created_lr_scheduler: bool

    def __init__(self, *args: Any, zero_config: Source | None = None, **kwargs: Any) -> None:
        if zero_config is None:
            raise OptionError(f"{type(self).__name__} needs zero_config=, a DeepSpeed config as a dict or a path.")
        self._stepper: Stepper | None = None
        self._zero_source = zero_config
        super().__init__(*args, **kwargs)
        self._form_groups()
        warn_of_replaced_sections(self.zero_config, self.optimizer or self.optimizer_cls_and_kwargs, self.lr_scheduler)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        before = cls.__mro__[: cls.__mro__.index(ZeroMixin)]
        if any(base.__name__ == "Trainer" and base.__module__.startswith("transformers.") for base in before):
            raise OptionError(f"ZeroMixin must come first: write class {cls.__name__}(ZeroMixin, <the trainer>).")

    # Building.

    @functools.cached_property
    def zero_config(self) -> Config:
        """Read on first use, since subclasses prepare their reference models while they are constructed."""
        auto = values_for_auto(self.args, self.model)
        return read_config(self._zero_source, world_size=self.args.world_size, trainer=auto)

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        TrainerAccelerator.take_over(self.accelerator, self._prepare_model)
        if self.model is not None:  # Subclasses count processes while they are constructed. model_init is yet to run.
            self._form_groups()

    def _form_groups(self) -> None:
        if (size := self.zero_config.group_size) > 1:
            check_shared_batches(self.args)
            self.accelerator._group_size = size
            # The Trainer has bound the method of the plain Accelerator.
            self.gather_function = functools.partial(
                self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
            )

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Compiling moves it a tensor at a time, so a model needn't fit on one GPU."""

    def _prepare_model(self, model: torch.nn.Module, only_evaluated: bool) -> Stepper | None:
        if model is self.model:
            return self._compile_once(model)
        if not only_evaluated and any(parameter.requires_grad for parameter in model.parameters()):
            raise OptionError(
                f"ZeroMixin trains the Trainer's own model only, and this {type(model).__name__} isn't frozen: "
                "call requires_grad_(False) on it, or make it a part of the Trainer's model."
            )
        check_ranks(self.args.world_size)
        compile_frozen(model, self.zero_config, [self.model])
        _expect_ragged_batches(model)
        return None

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's preference trainers run the model here, before they train it."""
        self._compile_once(self.model)
        return super()._precompute_ref_logps(*args, **kwargs)

    def _compile_once(self, model: torch.nn.Module) -> Stepper:
        if not self._is_compiled():
            check_ranks(self.args.world_size)
            self._given_dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
            zfx.compile(model, **self.zero_config.compile_options())
            _expect_ragged_batches(model)
            self._stepper = Stepper(model, self.zero_config)
        assert self._stepper is not None
        return self._stepper

    def _is_compiled(self) -> bool:
        return self._stepper is not None and self._stepper.engine.model is self.model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._compile_once(self.model)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = build_optimizer(self.zero_config, trainable)
        if self.optimizer is None:
            super().create_optimizer(*args, **kwargs)
            move_into_graph(self.optimizer)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and self.zero_config.scheduler is not None:
            self.lr_scheduler = build_scheduler(
                self.zero_config,
                optimizer or self.optimizer,
                num_training_steps=num_training_steps,
                warmup_steps=self.args.get_warmup_steps(num_training_steps),
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    # Stepping.

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        timer = self._compile_once(self.model).timed("forward") if self.model.training else contextlib.nullcontext()
        with super().compute_loss_context_manager(), timer:
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._compile_once(self.model).steps = self.state.global_step
        return super().training_step(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.zero_config.group_size

    def floating_point_ops(self, inputs: Any) -> Any:
        """The Trainer sums it over all ranks."""
        return super().floating_point_ops(inputs) / self.zero_config.group_size

    # Saving and loading.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes whole weights, in the dtypes that the model was given in. Call it on every rank."""
        if not self._is_compiled():
            return super().save_model(output_dir, _internal_call)
        with whole_on_writers(self._compile_once(self.model).engine, self._given_dtypes, self.args.should_save):
            super().save_model(output_dir, _internal_call=True)
        if self.args.push_to_hub and not _internal_call:  # It saves again, so it can't be inside the block.
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        has_adapters = hasattr(self.model, "peft_config")  # A run that resumes loads their base model again.
        zfx.save(Path(output_dir, SHARDS), self.model, self.optimizer.optimizer, exclude_frozen=has_adapters)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: torch.nn.Module | None = None) -> None:
        # The shards have the fp32 masters, and are read once there is an optimizer.
        if _sharded_state(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if (shards := _sharded_state(checkpoint)) is not None:
            extra = self._load_shards(shards, self.optimizer.optimizer)
            # DeepSpeed keeps the state of a scheduler that it steps itself.
            schedule = extra and extra["lr_scheduler"]
            self.lr_scheduler.load_state_dict(
                schedule or torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            )
        elif Path(checkpoint, OPTIMIZER_NAME).exists():
            super()._load_optimizer_and_scheduler(checkpoint)
        elif self.is_world_process_zero():
            logging.getLogger("zfx").warning(
                "%s has no optimizer state that zfx can read: the optimizer and the scheduler start anew.", checkpoint
            )

    def _load_best_model(self) -> None:
        if (shards := _sharded_state(self.state.best_model_checkpoint)) is not None:
            self._load_shards(shards, None)
        else:
            super()._load_best_model()

    def _load_shards(self, shards: Path, optimizer: Any) -> Any:
        lacks_base_model = shards.name != SHARDS and hasattr(self.model, "peft_config")
        return zfx.load(shards, self.model, optimizer, strict=not lacks_base_model)


def _expect_ragged_batches(model: torch.nn.Module) -> None:
    """A collator usually pads each batch to its own length. Fused kernels and a budget's plan gain from a fixed one."""
    engine = Engine.of(model)
    engine.interception.is_ragged = not (engine.options.fuse or engine.options.memory_budget)


def _sharded_state(checkpoint: str) -> Path | None:
    """What zfx or DeepSpeed saved within a Trainer's checkpoint."""
    return Path(checkpoint, SHARDS) if Path(checkpoint, SHARDS).exists() else deepspeed_files.find(Path(checkpoint))
