"""Plain weights: a .safetensors file, or a Hugging Face model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint import folder
from zfx.checkpoint.conversion import converted, is_transformers_model
from zfx.checkpoint.errors import CheckpointError, damaged, disk_errors
from zfx.checkpoint.tensor_file import Source, open_file

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def holds_plain_weights(path: Path) -> bool:
    """A checkpoint in the same folder goes first, since it holds more."""
    if path.is_file():
        return True
    if folder.is_checkpoint(path) or folder.shard_folders(path):
        return False
    return (path / SINGLE).exists() or (path / INDEX).exists() or any(path.glob("pytorch_model*.bin"))


def read_weights(path: Path, model: torch.nn.Module, entries: Mapping[str, Any]) -> dict[str, Source]:
    """The stored tensors, under the names that the model has for them in `entries`, its state dict."""
    stored = _open(path)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def renamed(name: str) -> str:
        others = (other for other in (prefix + name, name.removeprefix(prefix)) if other not in stored)
        return name if name in entries else next((other for other in others if other in entries), name)

    sources = {renamed(name): source for name, source in stored.items()}
    if sources.keys() - entries.keys() and is_transformers_model(model):
        return converted(stored, model, entries)
    return sources


def with_tied_names(stored: dict[str, Source], model: torch.nn.Module) -> dict[str, Source]:
    """transformers stores a tied weight once, and a pipeline's stage may know it only by another of its names."""
    ties = vars(model).get("all_tied_weights_keys", {}).items()
    return {name: stored[other] for pair in ties for name, other in (pair, pair[::-1]) if other in stored} | stored


def _open(path: Path) -> dict[str, Source]:
    if path.is_dir():
        path = next((path / name for name in (SINGLE, INDEX) if (path / name).exists()), path)
    if path.is_dir() or path.suffix in PICKLES:
        raise CheckpointError(f"{path} holds a pickle, which could run code when loaded: convert it to safetensors.")
    if path.name == folder.MANIFEST:
        raise CheckpointError(f"{path} is part of a checkpoint: pass its folder.")
    if path.suffix != ".json":
        return open_file(path)
    try:
        with disk_errors("read", path):
            homes = {name: path.parent / file for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, "is not an index of safetensors files") from error
    files = {file: open_file(file) for file in dict.fromkeys(homes.values())}
    for name, file in homes.items():
        if name not in files[file]:
            raise damaged(file, f"lacks {name}, which {path.name} promises")
    return {name: files[file][name] for name, file in homes.items()}
