"""Models that run beside the trained one: a reference, a teacher or a reward model."""

from typing import Any

import torch

import zfx
from zfx.capture.interception import Interception
from zfx.errors import OptionError
from zfx.integrations.deepspeed.config import Config
from zfx.ir.layout import describe_parameters
from zfx.options import Options

_FOR_TRAINING = ("grad_dtype", "loss_scale", "offload_optimizer", "memory_budget")


def compile_frozen(model: torch.nn.Module, config: Config, trained: list[torch.nn.Module]) -> None:
    """Freezes `model` and shards it as the `trained` ones are. One that is compiled already stays as it is."""
    if Interception.of(model) is not None:
        return
    others = {id(parameter) for other in trained for parameter in other.parameters()}
    if shared := [name for name, parameter in model.named_parameters() if id(parameter) in others]:
        raise OptionError(
            f"A model for evaluation shares {shared[0]} with the trained one, so it can't be frozen: "
            "give it weights of its own, as copy.deepcopy does."
        )
    options = {name: value for name, value in config.compile_options().items() if name not in _FOR_TRAINING}
    if config.stage == "auto":  # The budget is the trained model's, so this one takes as little as it can.
        options["stage"] = 3
    zfx.compile(model.requires_grad_(False), **_without_unfit_axes(model, options))


def _without_unfit_axes(model: torch.nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The axes were chosen for the trained model. Another may have no experts, or layers that the plan doesn't suit."""

    def fits(**asked: Any) -> bool:
        try:
            describe_parameters(model, Options.from_keywords(**asked))
        except OptionError:
            return False
        return True

    if "expert_parallel" in options and not fits(expert_parallel=options["expert_parallel"]):
        options = options | {"expert_parallel": None}
    if "tensor" in (mesh := options.get("mesh", {})) and not fits(mesh=mesh, tp_plan=options.get("tp_plan")):
        options = options | {"mesh": mesh | {"shard": mesh["shard"] * mesh["tensor"], "tensor": 1}, "tp_plan": None}
    return options
