"""Finds the files of a DeepSpeed checkpoint, and reads their pickles without running code from them."""

import argparse
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint.errors import CheckpointError, disk_errors, some

LATEST = "latest"
_RANK_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_)?mp_rank_00_(model|optim)_states\.pt")


class Record:
    """Stands for an object of one of DeepSpeed's classes, and only keeps its attributes."""

    def __init__(self, *arguments: Any) -> None:
        pass


_ALLOWED: list[Any] = [
    argparse.Namespace,
    *(
        (Record, f"deepspeed.{name}")
        for name in (
            "runtime.fp16.loss_scaler.LossScaler",
            "runtime.fp16.loss_scaler.DynamicLossScaler",
            "runtime.zero.config.ZeroStageEnum",
            "runtime.zero.offload_config.OffloadDeviceEnum",
            "utils.tensor_fragment.fragment_address",
        )
    ),
]


def find(path: Path) -> Path | None:
    """`path` if DeepSpeed saved into it, or else the folder that its `latest` file names, if DeepSpeed saved there."""
    with disk_errors("read", path):
        tags = [(path / LATEST).read_text(errors="replace").strip()] if (path / LATEST).is_file() else []
        return next((found for found in (path, *(path / tag for tag in tags)) if any(found.glob("*_states.pt"))), None)


def rank_files(path: Path) -> dict[str, dict[int, Path]]:
    """The "model" and the "optim" files, by rank."""
    files: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
    for file in sorted(path.glob("*_states.pt")):
        if (match := _RANK_FILE.fullmatch(file.name)) is None:
            raise CheckpointError(
                f"{file} is from DeepSpeed's tensor, pipeline or expert parallelism, which zfx can't resume: "
                "convert the checkpoint to plain weights with DeepSpeed's tools."
            )
        files[match[2]][int(match[1] or 0)] = file
    return files


def read(file: Path) -> Any:
    """Its tensors are mapped, so a rank reads only the parts that it takes."""
    with disk_errors("read", file), torch.serialization.safe_globals(_ALLOWED):
        try:
            if refused := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise CheckpointError(
                    f"DeepSpeed's {file} holds a pickle of {some(sorted(refused))}, which could run code when loaded. "
                    "If you trust the file, allow those with torch.serialization.add_safe_globals."
                )
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except CheckpointError:
            raise
        except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
            raise CheckpointError(
                f"DeepSpeed's {file} can't be read ({str(error).strip()[:200]}). Restore it, or use another checkpoint."
            ) from error
