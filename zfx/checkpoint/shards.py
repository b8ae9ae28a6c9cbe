"""Which rank's file holds which rows of a tensor: what a rank writes, and how any rank reads it back."""

import collections
import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx import torch_private
from zfx.checkpoint import folder, values
from zfx.checkpoint.errors import CheckpointError
from zfx.checkpoint.tensor_file import DTYPE_NAMES, DTYPES, Fingerprint, Source, open_file, verify_file, write_file
from zfx.errors import OptionError
from zfx.ir.layout import Slot
from zfx.parameters.parts import Part, is_contiguous_part, part_of, shard_axis
from zfx.runtime.comm.rank_sync import digest


def _own_values_key(rank: int) -> str:
    return f"rank-{rank}/values.json"


class RankWriter:
    """Collects one rank's file. A *common* tensor is split among the files, and an *own* one is kept whole."""

    def __init__(self, number: int, files: int, size: int, release: Callable[[torch.Tensor], None]) -> None:
        """It writes file `number` of `files`. Each `size` of them in a row share their tensors, as a stage's do."""
        self.number, self.files, self.size, self._release = number, files, size, release
        self.rank = number % size
        self._first = number - self.rank
        self.common: dict[str, dict[str, Any]] = {}
        self._turns: collections.Counter[range] = collections.Counter()
        """How many bytes each replica's files have been given."""
        self._pieces: dict[str, Source] = {}
        self._offsets: dict[str, dict[str, list[int]]] = {}

    def add_common(self, tensor: torch.Tensor, name: str, values: Source | None = None) -> str:
        """`tensor` is sharded, or the same on all ranks. `values` are stored in the place of its local elements."""
        local, key, files = self._local(tensor, name), self._unused(name), range(self.size)
        entry = self.common[key] = {"dtype": DTYPE_NAMES[(values or local).dtype], "shape": tuple(tensor.shape)}
        first = 0
        if shard_axis(tensor) is None:
            part = Part(Slot(name, entry["shape"], 0, self.size), self.rank)
            local, first = part.of(local), part.start
        else:
            part = part_of(tensor)
            # Replicas take turns, so that each shard is written once and all ranks write as much.
            replicas = (files[first : first + part.slot.ways] for first in files[:: part.slot.ways])
            files = min(replicas, key=self._turns.__getitem__)
            self._turns[files] += part.slot.numel * local.itemsize
        if part.slot.flat or len(files) < self.files:
            entry["split"] = {"first": self._first + files.start, "ways": len(files), "flat": part.slot.flat}
        if local.numel() and self.rank in files and (part.slot.shape or self.rank == 0):
            self._add(key, local, part.number * part.slot.rows_per_rank)
            if values is not None:
                self._pieces[key] = Source(
                    tuple(local.shape), values.dtype, lambda start, stop: values.blocks(first + start, first + stop)
                )
        return key

    def add_setting(self, tensor: torch.Tensor, name: str) -> str:
        """A common tensor that other stages may have under the same name. Their keys are equal if their values are."""
        suffix = f"-{digest(self._local(tensor, name).tolist()):x}" if self.size < self.files else ""
        return self.add_common(tensor, name + suffix)

    def add_own(self, tensor: torch.Tensor, name: str) -> str:
        if shard_axis(tensor) is not None:
            return self.add_common(tensor, f"from-{self._first}/{name}" if self._first else name)
        key = self._unused(f"rank-{self.number}/{name}")
        self._add(key, self._local(tensor, name), 0)
        return key

    def add_own_values(self, **parts: Any) -> None:
        trees = {name: values.encode(part, name, self.add_own) for name, part in parts.items()}
        text = bytearray(json.dumps(trees).encode())
        self._add(_own_values_key(self.number), torch.frombuffer(text, dtype=torch.uint8), 0)

    def _local(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if isinstance(tensor, DTensor):
            part = part_of(tensor)
            fits = (self.size % part.slot.ways, self.rank % part.slot.ways) == (0, part.number)
            if not is_contiguous_part(tensor) or not fits:
                raise OptionError(f"Can't save {name}, which isn't sharded as the model is: pass its full_tensor().")
        with torch_private.without_torch_function():
            local = torch_private.local_tensor(tensor).detach()
        if local.is_meta or local.layout is not torch.strided or local.is_nested or local.dtype not in DTYPE_NAMES:
            kind = "on the meta device" if local.is_meta else f"a {local.layout} tensor of {local.dtype}"
            raise OptionError(f"Can't save {name}, which is {kind}: only dense tensors with values can be stored.")
        return local

    def _unused(self, key: str) -> str:
        while key in self._pieces or key in self.common:  # The keys 1 and "1" of a dict read the same.
            key += "'"
        return key

    def _add(self, key: str, piece: torch.Tensor, first_row: int) -> None:
        self._pieces[key] = Source.of(piece, lambda: self._release(piece))
        self._offsets[key] = {"saved_offsets": [first_row if axis == 0 else 0 for axis in range(piece.dim())]}

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self._pieces.values())

    def snapshot(self) -> None:
        """Copies everything to host memory, so that training may change the originals."""
        self._pieces = {key: Source.of(piece.read()) for key, piece in self._pieces.items()}

    def write(self, shards: Path, place: int) -> Fingerprint:
        pieces, self._pieces = self._pieces, {}
        # This is how torch.distributed.checkpoint marks the pieces of a tensor in safetensors files.
        metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(self._offsets)}
        return write_file(folder.rank_file(shards, self.number), pieces, metadata | {folder.PLACE: str(place)})


class Checkpoint:
    """The checkpoint at `path`, or the latest in it, which stays until `locks` closes. `verify` it before reading."""

    def __init__(self, path: Path, locks: contextlib.ExitStack) -> None:
        for _ in range(folder.ATTEMPTS):
            found = folder.latest(path)
            if found is None or (found != path and folder.shard_folders(path)):
                incomplete = f"has no {folder.MANIFEST}, so no save was completed there"
                cause = incomplete if path.exists() else "doesn't exist"
                raise CheckpointError(f"{path} {cause}. Pass a folder that zfx.save wrote, or the folder above it.")
            if (manifest := folder.lock_for_reading(found, locks)) is not None:
                break
        else:
            raise CheckpointError(f"Another job keeps replacing the checkpoint in {path}: try again, or stop it.")
        self.path, self.manifest = found, manifest
        self.shards, self.size = found / self.manifest["shards"], len(self.manifest["files"])
        self._files: dict[int, dict[str, Source]] = {}

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Checks every byte of one part of the files, and that the others can be seen from here."""
        for rank, fingerprint in enumerate(self.manifest["files"]):
            file = folder.rank_file(self.shards, rank)
            if rank % parts == part or not file.is_file():
                verify_file(file, Fingerprint(*fingerprint))

    def _file(self, rank: int) -> dict[str, Source]:
        if rank not in self._files:
            self._files[rank] = open_file(folder.rank_file(self.shards, rank))
        return self._files[rank]

    def is_common(self, key: str) -> bool:
        return key in self.manifest["tensors"]

    def source(self, key: str, rank: int = 0) -> Source:
        """A common tensor, or one of the rank's own."""
        if not self.is_common(key):
            return self._file(rank)[key]
        entry = self.manifest["tensors"][key]
        shape = tuple(entry["shape"])
        split = entry.get("split", {"first": 0, "ways": self.size, "flat": False})
        chunk = Slot(key, shape, 0, split["ways"], split["flat"]).chunk

        def blocks(start: int, stop: int) -> Iterator[torch.Tensor]:
            for holder in range(start // chunk, math.ceil(stop / chunk)) if start < stop else ():
                first, piece = holder * chunk, self._file(split["first"] + holder)[key]
                yield from piece.blocks(max(start - first, 0), min(stop - first, chunk))

        return Source(shape, DTYPES[entry["dtype"]], blocks)

    def own_values(self, rank: int) -> dict[str, Any]:
        """Still encoded."""
        return json.loads(self._file(rank)[_own_values_key(rank)].read().numpy().tobytes())

    def weights(self, rank: int = 0) -> dict[str, Source]:
        """Parameters, and the rank's buffers, under all their names."""
        buffers = values.decode(self.own_values(rank)["buffers"], lambda key: self.source(key, rank))
        sources = {name: self.source(key) for name, key in self.manifest["parameters"].items()} | buffers
        return sources | {alias: sources[name] for alias, name in self.manifest["aliases"].items()}
