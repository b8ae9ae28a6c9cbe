"""A DeepSpeed config, read into zfx's options."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zfx.integrations.deepspeed.axes import group_size, read_axes
from zfx.integrations.deepspeed.document import Source, load_document, source_name
from zfx.integrations.deepspeed.entries import Entries, shown
from zfx.integrations.deepspeed.keys import HONOURED, ZERO
from zfx.integrations.deepspeed.optimization import Recipe, read_optimizer, read_scheduler
from zfx.integrations.deepspeed.values import AUTO, text
from zfx.options import LossScale

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@dataclass(frozen=True)
class Config:
    """What a config asks for. None means off, or left to zfx. Batch sizes are None where it gives none."""

    stage: int | str
    precision: str | None
    grad_dtype: str | None
    loss_scale: LossScale | None
    offload_optimizer: str | None
    offload_params: str | None
    offload_dir: str | None
    bucket_size: int | None
    prefetch_size: int | None
    persistence_threshold: int | None
    fuse: bool | None
    memory_budget: int | None
    timeout: float | None

    train_batch_size: int | None
    micro_batch_size: int | None
    gradient_accumulation_steps: int
    manages_accumulation: bool
    dataloader_drop_last: bool
    max_grad_norm: float | None
    optimizer: Recipe | None
    scheduler: Recipe | None
    steps_per_print: int | None
    wall_clock_breakdown: bool

    name: str = field(compare=False)
    warnings: tuple[str, ...] = field(compare=False)

    mesh: dict[str, int] | None = field(default=None, hash=False)
    reduce_dtype: str | None = None
    predivide: float | None = None
    quantize_traffic: bool | str | None = None
    expert_parallel: int | None = None
    tp_plan: dict[str, str] | None = field(default=None, hash=False)

    @property
    def group_size(self) -> int:
        """How many neighbouring ranks are given the same batch."""
        return group_size(self.mesh)

    def compile_options(self) -> dict[str, Any]:
        """Keywords for `zfx.compile`."""
        names = """stage precision grad_dtype loss_scale offload_optimizer offload_params offload_dir bucket_size
            prefetch_size persistence_threshold fuse memory_budget timeout mesh reduce_dtype predivide
            quantize_traffic expert_parallel tp_plan"""
        options = {name: value for name in names.split() if (value := getattr(self, name)) is not None}
        # At stage 0 the mesh has a replica for each tensor group, and stage 1 splits the weights within it.
        return options | {"stage": 1} if self.stage == 0 and "tensor" in (self.mesh or {}) else options


def read_config(source: Source, *, world_size: int = 1, trainer: Mapping[str, Any] | None = None) -> Config:
    """Read a dict or a JSON file. Logs the warnings on rank 0, and raises `ConfigError` with every problem found.

    `trainer` resolves "auto". Its keys are `TrainingArguments`' names: per_device_train_batch_size,
    gradient_accumulation_steps, max_grad_norm, learning_rate, adam_beta1, adam_beta2, adam_epsilon, weight_decay,
    lr_scheduler_type, fp16 and bf16; and the model's hidden_size. Any may be absent or None.
    """
    known = {name: value for name, value in (trainer or {}).items() if value is not None}
    entries = Entries(load_document(source), source_name(source))
    stage = entries.take(ZERO + "stage", 0, auto=AUTO)
    entries.accept("zero_allow_untested_optimizer")  # zfx always does, and accelerate adds the key to every config.
    precision = _read_precision(entries, known)
    reduce_dtype = entries.take("communication_data_type", "fp32" if entries.take("fp32_allreduce") else None)
    axes = read_axes(entries, stage, world_size)
    config = Config(
        stage=stage,
        precision=precision,
        grad_dtype=entries.take("data_types.grad_accum_dtype", "fp32" if reduce_dtype == "fp32" else precision),
        reduce_dtype=reduce_dtype,
        predivide=_read_predivide(entries, world_size),
        quantize_traffic=_read_quantization(entries, stage),
        **axes,
        loss_scale=_read_loss_scale(entries, precision),
        **_read_offload(entries, stage),
        **_read_sizes(entries, stage, known.get("hidden_size")),
        fuse=entries.take("zfx.fuse"),
        memory_budget=entries.take("zfx.memory_budget"),
        timeout=entries.take("zfx.timeout"),
        **_read_batch(entries, world_size, group_size(axes.get("mesh")), known),
        manages_accumulation=entries.take("managed_gradient_accumulation", True),
        dataloader_drop_last=not known and entries.take("dataloader_drop_last", False),  # A Trainer has its own.
        max_grad_norm=_read_clipping(entries, known),
        optimizer=read_optimizer(entries, known),
        scheduler=read_scheduler(entries, known),
        steps_per_print=entries.take("steps_per_print"),
        wall_clock_breakdown=entries.take("wall_clock_breakdown", False),
        name=entries.name,
        warnings=entries.finish(),  # Last, once every key in use has been taken.
    )
    log_warnings(config.warnings)
    return config


def log_warnings(warnings: Iterable[str]) -> None:
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings:
            logging.getLogger("zfx").warning("%s", warning)


def _read_precision(entries: Entries, trainer: Mapping[str, Any]) -> str | None:
    # Under a Trainer an absent section follows the flag, since Accelerate adds it before DeepSpeed reads the config.
    enabled = [
        name
        for name in ("fp16", "bf16")
        if entries.match(f"{name}.enabled", name, trainer.get(name), default=trainer.get(name))
    ]
    if len(enabled) == 2:
        entries.reject("fp16.enabled", "and bf16.enabled are both true. Keep one; bf16 needs no loss scaling.")
    precision = enabled[-1] if enabled else None
    wanted = entries.take("data_types.param_dtype")
    if wanted not in (None, precision or "fp32"):
        entries.reject("data_types.param_dtype", f"is {shown(wanted)}. Remove it: fp16 and bf16 set the precision.")
    return precision or wanted


def _read_predivide(entries: Entries, world_size: int) -> float | None:
    if entries.take("prescale_gradients"):
        return float(world_size)
    if not 0 < (factor := entries.take("gradient_predivide_factor", 1.0)) < float("inf"):
        entries.reject("gradient_predivide_factor", f"is {shown(factor)}. Write a number above 0, or remove it.")
    return None if factor == 1 else factor


def _read_quantization(entries: Entries, stage: int | str) -> bool | str | None:
    """Only stage 3 gathers weights for the time of their use."""
    has_no_effect = stage not in (3, AUTO) and entries.peek(ZERO + "zero_quantized_weights") is True
    kinds = ("gradients",) if has_no_effect else ("gradients", "weights")
    chosen = [kind for kind in kinds if entries.take(f"{ZERO}zero_quantized_{kind}")]
    return True if len(chosen) == 2 else next(iter(chosen), None)


def _read_loss_scale(entries: Entries, precision: str | None) -> LossScale | None:
    # As in DeepSpeed, these keys wait unused until fp16 and a dynamic scale are chosen.
    entries.accept(*(path for path in HONOURED if path.startswith("fp16.")))
    if precision != "fp16":
        return None
    if fixed := entries.take("fp16.loss_scale"):
        return LossScale(initial=fixed, dynamic=False)

    def positive(key: str, default: float) -> Any:
        if (value := entries.take(f"fp16.{key}", default)) == 0:
            entries.reject(f"fp16.{key}", "is 0. A dynamic loss scale needs a number above 0.")
        return value or default

    if entries.take("fp16.consecutive_hysteresis"):
        entries.reject("fp16.consecutive_hysteresis", "is true, which zfx lacks. Remove it, or raise fp16.hysteresis.")
    initial, minimum = 2.0 ** entries.take("fp16.initial_scale_power", 16), positive("min_loss_scale", 1.0)
    if minimum > initial:
        entries.reject("fp16.min_loss_scale", f"is above the first scale, {initial:g}. Raise initial_scale_power.")
        return None
    return LossScale(
        initial=initial,
        window=positive("loss_scale_window", 1000),
        hysteresis=positive("hysteresis", 2),
        minimum=minimum,
    )


def _read_offload(entries: Entries, stage: int | str) -> dict[str, Any]:
    """DeepSpeed ignores offload at a stage that lacks it. So does this, and the warning lists the keys."""
    options: dict[str, Any] = {"offload_optimizer": None, "offload_params": None, "offload_dir": None}
    for option, section, stages in (
        ("offload_optimizer", ZERO + "offload_optimizer", (1, 2, 3, AUTO)),
        ("offload_params", ZERO + "offload_param", (3, AUTO)),
    ):
        device, folder = f"{section}.device", f"{section}.nvme_path"
        if entries.peek(device) == "none":
            entries.accept(device)
        elif stage in stages:
            options[option] = entries.take(device)
        if options[option] == "nvme" and options["offload_dir"] in (None, entries.peek(folder)):
            try:
                options["offload_dir"] = text(entries.take(folder))
            except ValueError:
                entries.reject(folder, 'must name a folder when the device is "nvme". Write one on a local disk.')
    return options


def _read_sizes(entries: Entries, stage: int | str, hidden: int | None) -> dict[str, Any]:
    bucket, prefetch, threshold = (hidden * hidden, int(0.9 * hidden * hidden), 10 * hidden) if hidden else [None] * 3

    def size(key: str, auto: int | None) -> int | None:
        """Without a model's width, "auto" is zfx's own choice."""
        entries.accept(ZERO + key)
        return auto if entries.peek(ZERO + key) == AUTO else entries.peek(ZERO + key)

    def at_stage_3(key: str, auto: int | None) -> int | None:
        return size(key, auto) if stage in (3, AUTO) else None

    return {
        "bucket_size": size("reduce_bucket_size", bucket),
        "prefetch_size": at_stage_3("stage3_prefetch_bucket_size", prefetch),
        "persistence_threshold": at_stage_3("stage3_param_persistence_threshold", threshold),
    }


def _read_clipping(entries: Entries, trainer: Mapping[str, Any]) -> float | None:
    def is_on(norm: Any) -> bool:
        return norm == AUTO or 0 < norm < float("inf")

    asked, written = trainer.get("max_grad_norm"), entries.peek("gradient_clipping")
    if None not in (asked, written) and not is_on(asked) and not is_on(written):
        asked = written  # Two spellings of off.
    norm = entries.match("gradient_clipping", "max_grad_norm", asked, 1.0)
    return norm if is_on(norm) else None


def _read_batch(entries: Entries, world_size: int, group: int, trainer: Mapping[str, Any]) -> dict[str, Any]:
    """A group of ranks that share a batch counts once."""
    parts, noun = world_size // group, "ranks" if group == 1 else f"groups of {group} ranks"
    micro, steps = trainer.get("per_device_train_batch_size"), trainer.get(_ACCUMULATION)
    if micro and steps:  # The Trainer makes the batches, so absent keys lose nothing.
        total = micro * steps * parts
        entries.match(_MICRO, "per_device_train_batch_size", micro)
        entries.match(_ACCUMULATION, _ACCUMULATION, steps)
        expected = total * group if entries.peek(_TOTAL) == total * group else total
        entries.match(_TOTAL, f"batch ({micro} x {steps} accumulation steps x {parts} {noun})", expected)
    else:
        total, micro, steps = _solve_batch(entries, parts, group, noun)
    return {"train_batch_size": total, "micro_batch_size": micro, "gradient_accumulation_steps": steps}


def _solve_batch(entries: Entries, parts: int, group: int, noun: str) -> tuple[int | None, int | None, int]:
    paths = (_TOTAL, _MICRO, _ACCUMULATION)
    given = {path: entries.take(path) for path in paths if entries.peek(path) not in (None, AUTO)}
    if len(given) == 2:
        entries.accept(*paths)  # An "auto" follows from the other two.
    total, micro, steps = (given.get(path) if len(given) == 2 else entries.take(path) for path in paths)
    # Under AutoTP, DeepSpeed demands a total that counts every rank, so transformers and accelerate write that.
    if total is None or (micro and steps and total == micro * steps * parts * group):
        return (micro * (steps or 1) * parts if micro else None), micro, steps or 1
    steps = steps or (total // (micro * parts) if micro else 1)
    micro = micro or total // (steps * parts)
    if total != micro * steps * parts:
        factors = "".join(f"{path} ({given[path]}) x " for path in paths[1:] if path in given)
        relation = "not equal to" if len(given) == 3 else "not a multiple of"
        entries.reject(_TOTAL, f"is {total}, which is {relation} {factors}{noun} ({parts}). Change or remove it.")
    return total, micro, steps
