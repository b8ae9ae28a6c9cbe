"""Streams a checkpoint's weights into plain safetensors, as `from_pretrained` reads them."""

import collections
import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint import values
from zfx.checkpoint.errors import CheckpointError, disk_errors, some
from zfx.checkpoint.pretrained import INDEX, SINGLE
from zfx.checkpoint.shards import Checkpoint
from zfx.checkpoint.tensor_file import Source, write_file

logger = logging.getLogger("zfx")

WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(path: Path, out: Path, dtype: torch.dtype | None, largest_file: int, force: bool) -> list[Path]:
    """`out` is a folder, or one .safetensors file. Gives the files that were written."""
    with contextlib.ExitStack() as locks, disk_errors("write to", out):
        checkpoint = Checkpoint(path, locks)
        if (earlier := _earlier(out)) and not force:
            raise CheckpointError(f"{earlier[0]} exists: export to another place, or pass --force to replace it.")
        if quantized := list(checkpoint.manifest.get("quantized", ())):
            raise CheckpointError(
                f"{path} has quantized weights ({some(quantized)}), which only their library can write: "
                "load it with zfx.load, and call save_pretrained or zfx.full_state_dict."
            )
        checkpoint.verify()
        if left_out := checkpoint.manifest.get("left_out"):
            logger.warning("%s was saved without its frozen weights, so the export lacks %s.", path, some(left_out))
        stored = checkpoint.weights() | _module_state(checkpoint)
        return write_weights(stored, out, dtype, largest_file, checkpoint.manifest)


def _earlier(out: Path) -> list[Path]:
    if out.suffix == ".safetensors":
        return [out] if out.exists() else []
    return [file for file in out.glob("model*") if WEIGHT_FILE.fullmatch(file.name)]


def write_weights(
    stored: dict[str, Source], out: Path, dtype: torch.dtype | None, largest_file: int, manifest: Any = None
) -> list[Path]:
    """Replaces the weights that `out` has. The `manifest` gives the model's configs."""
    is_file = out.suffix == ".safetensors"
    home = out.parent if is_file else out
    weights = {name: _cast(name, source, dtype) for name, source in stored.items()}
    files = {out.name: weights} if is_file else _split(weights, largest_file)
    documents = {} if is_file else _documents(manifest or {"configs": {}, "parameters": {}}, weights, files)
    home.mkdir(parents=True, exist_ok=True)
    # Nothing gets its name before everything is written.
    with tempfile.TemporaryDirectory(prefix=".zfx-export-", dir=home) as drafts:
        for name, tensors in files.items():
            write_file(Path(drafts, name), tensors, {})
        for name, document in documents.items():
            Path(drafts, name).write_text(json.dumps(document, indent=2) + "\n")
        for file in _earlier(out):
            file.unlink()
        return [Path(drafts, name).replace(home / name) for name in [*files, *documents]]


def _module_state(checkpoint: Checkpoint) -> dict[str, Source]:
    tensors = {}
    for module, tree in checkpoint.own_values(0)["modules"]["dict"]:
        name = f"{module}._extra_state".lstrip(".")
        if (key := values.tensor_key(tree)) is not None:
            tensors[name] = checkpoint.source(key)
        else:
            logger.warning("%s is left out, since safetensors holds only tensors: load with strict=False.", name)
    return tensors


def _cast(name: str, source: Source, dtype: torch.dtype | None) -> Source:
    if dtype in (None, source.dtype) or not source.dtype.is_floating_point or source.dtype.itemsize == 1:
        return source
    assert dtype is not None

    def blocks(start: int, stop: int) -> Iterator[torch.Tensor]:
        for block in source.blocks(start, stop):
            cast = block.to(dtype)
            if not all(bound.isfinite() for bound in cast.aminmax()) and (cast.isinf() & block.isfinite()).any():
                raise CheckpointError(f"{name} has values that are too large for {dtype}: export a wider --dtype.")
            yield cast

    return Source(source.shape, dtype, blocks)


def _split(weights: dict[str, Source], largest_file: int) -> dict[str, dict[str, Source]]:
    groups: list[dict[str, Source]] = [{}]
    size = 0
    for name, source in weights.items():
        if groups[-1] and size + source.nbytes > largest_file:
            groups.append({})
            size = 0
        groups[-1][name] = source
        size += source.nbytes
    if len(groups) == 1:
        return {SINGLE: weights}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": group for number, group in enumerate(groups, 1)}


def _documents(manifest: dict[str, Any], weights: dict[str, Source], files: dict[str, Any]) -> dict[str, Any]:
    documents = dict(manifest["configs"])
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for name in manifest["parameters"]:
        if weights[name].dtype.is_floating_point:
            counts[weights[name].dtype] += weights[name].numel
    if "config.json" in documents and counts:
        dtype = str(counts.most_common(1)[0][0]).removeprefix("torch.")
        documents["config.json"] = _with_dtype(documents["config.json"] | {"dtype": dtype}, dtype)
    if len(files) > 1:
        documents[INDEX] = {
            "metadata": {"total_size": sum(source.nbytes for source in weights.values())},
            "weight_map": {name: file for file, tensors in files.items() for name in tensors},
        }
    return documents


def _with_dtype(config: Any, dtype: str) -> Any:
    """`from_pretrained` casts each part of a model to what its config says."""
    if not isinstance(config, dict):
        return config
    return {key: dtype if key == "dtype" else _with_dtype(value, dtype) for key, value in config.items()}
