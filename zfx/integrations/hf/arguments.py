"""What `TrainingArguments` give to a config's "auto", and which of them zfx refuses."""

from typing import Any

import torch
import torch.distributed as dist

from zfx.errors import OptionError
from zfx.runtime.comm.groups import start_process_group

_SHARED_WITH_CONFIG = """per_device_train_batch_size gradient_accumulation_steps max_grad_norm learning_rate adam_beta1
    adam_beta2 adam_epsilon weight_decay lr_scheduler_type fp16 bf16"""

_REFUSED = {
    "deepspeed": "Pass that config to the Trainer as zero_config=",
    "fsdp": "Remove it: zero_config sets the sharding",
    "parallelism_config": "Set tensor_parallel.autotp_size or zfx.context_parallel in zero_config",
    "torch_compile": 'Remove it, and put "zfx": {"fuse": true} in zero_config',
    "auto_find_batch_size": "Set the batch size: a rank that runs out of memory can't restart the others",
    "fp16_full_eval": "Remove it: evaluation runs in the precision of training",
    "bf16_full_eval": "Remove it: evaluation runs in the precision of training",
}


def values_for_auto(args: Any, model: torch.nn.Module) -> dict[str, Any]:
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    widths = getattr(config, "hidden_sizes", None) or [getattr(config, "hidden_size", None)]
    if None in widths:  # A plain module: the shorter side of its largest matrix.
        matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
        widths = [min(max(matrices, key=torch.numel).shape) if matrices else None]
    return {name: getattr(args, name) for name in _SHARED_WITH_CONFIG.split()} | {"hidden_size": max(widths)}


def check_arguments(args: Any) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise OptionError(f"The training argument {name} can't be used with ZeroMixin. {remedy}.")
    if args.n_gpu > 1:
        raise OptionError(f"One process sees {args.n_gpu} GPUs: start a rank for each with `zfx run`.")


def check_shared_batches(args: Any) -> None:
    """These count the ranks by themselves, where the Accelerator would have told them of the groups."""
    counting = {
        "num_generations, as in GRPOTrainer and RLOOTrainer,": hasattr(args, "num_generations"),
        "use_vllm": getattr(args, "use_vllm", False),
        'train_sampling_strategy="batch_rebalance"': getattr(args, "train_sampling_strategy", "") == "batch_rebalance",
    }
    for name in filter(counting.get, counting):
        raise OptionError(
            f"The training argument {name} needs a batch for each rank, but a context or tensor axis shares one: "
            "remove zfx.context_parallel and tensor_parallel.autotp_size from zero_config."
        )


def check_ranks(
    counted: int, counter: str = "Trainer", remedy: str = "set use_cpu=True in the training arguments"
) -> None:
    """accelerate splits the data by its own count of ranks, which is one on CPUs unless it is told otherwise."""
    start_process_group()
    if dist.is_initialized() and dist.get_world_size() != counted:
        raise OptionError(
            f"There are {dist.get_world_size()} ranks, but the {counter} counts {counted}, so all would train "
            f"on the same batches. On CPU ranks, {remedy}."
        )
