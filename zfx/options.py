"""The options of `zfx.compile`, checked once and then passed around as data."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from zfx.errors import OptionError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MESH_AXES = ("replicate", "shard", "context", "tensor")
MeshShape = tuple[tuple[str, int], ...]
BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class LossScale:
    """fp16's loss scale. It halves after `hysteresis` overflows, and doubles after `window` steps without one.

    It never falls below `minimum`. With `dynamic=False` it stays at `initial`.
    """

    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 2
    minimum: float = 1.0
    dynamic: bool = True

    def __post_init__(self) -> None:
        for name in ("initial", "window", "hysteresis", "minimum"):
            _require_number(f"loss_scale.{name}", getattr(self, name), above=0)


@dataclass(frozen=True)
class Options:
    stage: int | str = 2
    precision: str | None = None
    grad_dtype: str | None = None
    fuse: bool = False
    offload_optimizer: str | None = None
    offload_params: str | None = None
    offload_dir: str | None = None
    memory_budget: int | None = None
    passes: tuple[Callable[..., Any], ...] = ()
    bucket_size: int | None = None
    """Elements that are gathered or reduced together. By default it follows the model's size."""
    prefetch_depth: int = 2
    """Buckets that are gathered ahead of compute, or reduced behind it."""
    prefetch_size: int | None = None
    """The same limit in elements. It replaces `prefetch_depth` for gathers."""
    persistence_threshold: int = 0
    """Parameters of fewer elements stay whole at stage 3."""
    staging_size: int = 1 << 22
    """Elements in one piece of a transfer between tiers."""
    loss_scale: LossScale = field(default_factory=LossScale)
    timeout: float = 1800.0
    """Seconds that a rank waits for the others."""
    offload_activations: str | None = None
    mesh: MeshShape | None = None
    reduce_dtype: str | None = None
    """In which gradients travel and are summed. By default, the dtype in which backward made them."""
    predivide: float = 1.0
    """Gradients are divided by this before they travel, so that a sum in fp16 doesn't overflow."""
    quantize_traffic: bool | str = False
    """Whether gathers and reductions travel as int8. "weights" or "gradients" chooses one of the two."""
    expert_parallel: int = 1
    """Over how many of the ranks that shard the experts are split."""
    tp_plan: tuple[tuple[str, str], ...] | None = None
    """Patterns of modules with their styles, in the place of the model's own."""

    def __post_init__(self) -> None:
        _require_choice("stage", self.stage, (0, 1, 2, 3, "auto"))
        _require_choice("precision", self.precision, (*DTYPES, None))
        _require_choice("grad_dtype", self.grad_dtype, (*DTYPES, None))
        _require_choice("reduce_dtype", self.reduce_dtype, (*DTYPES, None))
        _require_choice("fuse", self.fuse, (False, True))
        _require_choice("quantize_traffic", self.quantize_traffic, (False, True, "weights", "gradients"))
        _require_choice("offload_activations", self.offload_activations, ("cpu", None))
        for name in ("offload_optimizer", "offload_params"):
            _require_choice(name, getattr(self, name), ("cpu", "nvme", None))
        for name in ("bucket_size", "staging_size", "timeout", "memory_budget", "predivide"):
            if getattr(self, name) is not None:
                _require_number(name, getattr(self, name), above=0)
        for name in ("prefetch_depth", "prefetch_size", "persistence_threshold"):
            if getattr(self, name) is not None:
                _require_number(name, getattr(self, name), above=-1)
        if type(self.expert_parallel) is not int or self.expert_parallel < 1:
            raise OptionError(f"expert_parallel must be a whole number of at least 1, not {self.expert_parallel!r}.")
        if self.tp_plan and "tensor" not in dict(self.mesh or ()):
            raise OptionError('tp_plan needs a tensor axis: pass a mesh such as {"shard": 4, "tensor": 2}.')
        if self.offload_optimizer and self.stage == 0:
            raise OptionError("offload_optimizer needs sharded optimizer state: use stage 1, 2 or 3.")
        if self.offload_params and self.stage not in (3, "auto"):
            raise OptionError(f"offload_params needs sharded weights: use stage 3, not stage {self.stage}.")
        if self.quantize_traffic == "weights" and self.stage not in (3, "auto"):
            raise OptionError(f"quantize_traffic='weights' needs sharded weights: use stage 3, not stage {self.stage}.")
        if not all(map(callable, self.passes)):
            raise OptionError("passes must be a list of functions, each taking (graph, setting) and giving a graph.")
        if not isinstance(self.loss_scale, LossScale):
            raise OptionError(f"loss_scale must be a zfx.options.LossScale, not {self.loss_scale!r}.")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "Options":
        """Reads options as users write them. None stands for the default."""
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - known:
            nearest = difflib.get_close_matches(name, known, 1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else f"The options are {', '.join(known)}."
            raise OptionError(f"Unknown option {name}. {remedy}")
        given = {name: value for name, value in keywords.items() if value is not None or name == "stage"}
        if isinstance(given.get("memory_budget"), str):
            given["memory_budget"] = parse_bytes(given["memory_budget"])
        if "mesh" in given:
            given["mesh"] = _mesh_shape(given["mesh"])
        if "tp_plan" in given:
            given["tp_plan"] = _tp_plan(given["tp_plan"])
        if "offload_dir" in given:
            given["offload_dir"] = os.fspath(given["offload_dir"])
        if "passes" in given:
            passes = given["passes"]
            given["passes"] = tuple(passes) if isinstance(passes, list | tuple) else (passes,)
        for name in ("bucket_size", "prefetch_depth", "prefetch_size", "staging_size", "memory_budget"):
            if isinstance(given.get(name), float) and math.isfinite(given[name]):
                given[name] = int(given[name])
        return cls(**given)

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that forward and backward see for a parameter or input of `dtype`."""
        return DTYPES[self.precision] if self.precision and dtype.is_floating_point else dtype

    def quantizes(self, what: str) -> bool:
        """Whether "weights" or "gradients" travel as int8."""
        return self.quantize_traffic in (True, what)

    def wire_dtype(self, working: torch.dtype) -> torch.dtype:
        """The dtype in which gradients are packed and reduced."""
        return DTYPES[self.reduce_dtype] if self.reduce_dtype else working

    def gradient_dtype(self, master: torch.dtype) -> torch.dtype:
        # Gradients are held unscaled, so 16-bit ones need bf16's range even under fp16.
        return torch.bfloat16 if self.grad_dtype in ("bf16", "fp16") else master


def _mesh_shape(mesh: Any) -> MeshShape:
    if not isinstance(mesh, Mapping | tuple):
        raise OptionError(f'mesh must be a DeviceMesh, or sizes as in {{"replicate": 2, "shard": 4}}, not {mesh!r}.')
    sizes = dict(mesh)
    for axis, size in sizes.items():
        _require_choice("mesh axis", axis, MESH_AXES)
        if type(size) is not int or size < 1:
            raise OptionError(f"The mesh axis {axis} must have a whole number of ranks, at least 1, not {size!r}.")
    return tuple((axis, sizes[axis]) for axis in MESH_AXES if axis in sizes)


def _tp_plan(plan: Any) -> tuple[tuple[str, str], ...] | None:
    if plan == "auto":  # as transformers writes it
        return None
    pairs = tuple(dict(plan).items()) if isinstance(plan, Mapping | tuple) else ()
    if not pairs or not all(type(text) is str for pair in pairs for text in pair):
        raise OptionError(f'tp_plan must map modules to styles, as in {{"layers.*.up": "colwise"}}, not {plan!r}.')
    return pairs


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in BYTE_UNITS:
        raise OptionError(f'Can\'t read {text!r} as an amount of memory: write bytes, or a size such as "20GiB".')
    return int(float(match[1]) * BYTE_UNITS[match[2]])


def readable_size(nbytes: int) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} bytes"


def _require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise OptionError(f"Unknown {name} {value!r}: use one of {', '.join(map(repr, choices))}.")


def _require_number(name: str, value: object, above: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not above < value < math.inf:
        raise OptionError(f"{name} must be a number {'above' if above == 0 else 'of at least'} 0, not {value!r}.")
