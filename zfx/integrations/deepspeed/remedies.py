"""What to use in place of the names of DeepSpeed that zfx lacks."""

import re

from zfx.errors import ZfxError

_REMEDIES = {
    "pipe": "zfx has no pipeline engine: shard the whole model with ZeRO stage 3",
    "moe|expert": "Build the experts as ordinary modules, as transformers does, and set zfx.expert_parallel",
    "autotp|tensor_parallel": "Set tensor_parallel.autotp_size in the config",
    "inference|module_inject|replace_transformer|hybrid": "Call model.generate, which works on a compiled model",
    "sequence|ulysses": "Set zfx.context_parallel in the config",
    "profil|timer|monitor|log_summary": "Use zfx.explain, zfx.metrics or torch.profiler",
    "estimate": "Use `zfx plan`",
    "tiled|tiling": "Use ordinary layers, and give zfx a memory_budget",
    "universal|ds_to": "Every checkpoint loads at any world size and stage as it is",
    "offload_states|reload_states": 'Set "offload_optimizer" in the config',
    "compile": 'The model is compiled already, and "zfx": {"fuse": true} in the config adds Inductor',
    "lamb|lion|adagrad|onebit|muon": "Pass an optimizer of zfx.optim or torch.optim",
    "lr_schedules": "Pass a scheduler of torch.optim.lr_scheduler",
    r"\.ops\b|op_builder": "Use torch's own modules: zfx has none of DeepSpeed's kernels",
    "groups": "Use the engine's dp_world_size and get_data_parallel_rank(), or torch.distributed",
    r"\.comm\b": "Use torch.distributed",
    "checkpointing": "Use torch.utils.checkpoint",
    "accelerator": "Use torch.accelerator or torch.cuda",
}


class UnsupportedName(ZfxError, AttributeError):
    pass


class UnsupportedModule(ZfxError, ModuleNotFoundError):
    pass


def unsupported(name: str) -> str:
    remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, name, re.IGNORECASE))
    remedy = next(remedies, "Use the calls that docs/reference/deepspeed-api.md lists")
    return f"{name} is unsupported in zfx. {remedy}."
