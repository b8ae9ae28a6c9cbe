"""`deepspeed.utils.zero_to_fp32`, for what zfx or DeepSpeed saved. One process calls these alone."""

import contextlib
import os
from pathlib import Path

import torch

from zfx.checkpoint import deepspeed_files, folder
from zfx.checkpoint.deepspeed_zero import DeepSpeedCheckpoint
from zfx.checkpoint.export import write_weights
from zfx.checkpoint.shards import Checkpoint
from zfx.checkpoint.tensor_file import Source
from zfx.options import parse_bytes

Folder = str | os.PathLike[str]


def _weights(root: Folder, tag: str | None, exclude_frozen: bool, locks: contextlib.ExitStack) -> dict[str, Source]:
    latest = Path(root, deepspeed_files.LATEST)
    path = Path(root, str(tag) if tag is not None else latest.read_text().strip() if latest.is_file() else "")
    if not folder.is_checkpoint(path) and (found := deepspeed_files.find(path)) is not None:
        foreign = DeepSpeedCheckpoint(found)
        weights, frozen = foreign.weights(), foreign.frozen
    else:
        own = Checkpoint(path, locks)
        own.verify()
        weights, frozen = own.weights(), set(own.manifest.get("frozen", ()))
    left_out = {id(weights[name]) for name in frozen if exclude_frozen and name in weights}
    return {name: source for name, source in weights.items() if id(source) not in left_out}


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, torch.Tensor]:
    with contextlib.ExitStack() as locks:
        weights = _weights(checkpoint_dir, tag, exclude_frozen_parameters, locks)
        tensors = {id(source): _widened(source.read()) for source in {id(s): s for s in weights.values()}.values()}
        return {name: tensors[id(source)] for name, source in weights.items()}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | int | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Safetensors are streamed, in files of `max_shard_size`. A pickle is one file."""
    if not safe_serialization:
        state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(state, Path(output_dir, "pytorch_model.bin"))
        return
    with contextlib.ExitStack() as locks:
        weights = _weights(checkpoint_dir, tag, exclude_frozen_parameters, locks)
        write_weights(weights, Path(output_dir), torch.float32, parse_bytes(str(max_shard_size or "1000TB")))


def load_state_dict_from_zero_checkpoint(
    model: torch.nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> torch.nn.Module:
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model
