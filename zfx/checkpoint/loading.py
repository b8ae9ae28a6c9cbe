"""`zfx.load`. Everything is checked, on all ranks, before anything is changed."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint import deepspeed_files, folder, pretrained, values
from zfx.checkpoint.deepspeed_zero import DeepSpeedCheckpoint
from zfx.checkpoint.errors import CheckpointError, as_path, on_all_ranks, some
from zfx.checkpoint.model_state import ModelState, fill, local_rows, page_releaser, read_sharded, set_random_state
from zfx.checkpoint.optimizer_state import OptimizerLoader, Optimizers, listed, loaders_for
from zfx.checkpoint.saving import wait_for
from zfx.checkpoint.shards import Checkpoint
from zfx.checkpoint.tensor_file import BLOCK_BYTES, Source
from zfx.engine.compiled_model import Engine
from zfx.engine.pipelines import Pipeline
from zfx.errors import OptionError
from zfx.runtime.interrupts import Hold

logger = logging.getLogger("zfx")


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> Any:
    """Loads into a compiled model, at any world size, stage and precision, and returns the saved `extra`.

    Call it on every rank. `path` is a checkpoint, a folder of checkpoints (the latest is taken), a ZeRO checkpoint
    from DeepSpeed, a .safetensors file or a Hugging Face model folder. The loss scale and the random state are restored
    along with `optimizer`, which may be a list. With `strict=False`, tensors that only the model or only the
    checkpoint has are skipped. Given a stage of a pipeline, it loads all stages.
    """
    pipeline = Pipeline.around(Engine.of(model))
    world, engines = pipeline.world, pipeline.engines
    wait_for(world)
    with Hold() as hold, contextlib.ExitStack() as locks, torch.inference_mode(False), torch.no_grad():
        for _ in range(folder.ATTEMPTS):  # While another job saves, ranks may find different ones to be the latest.
            with on_all_ranks(world, "zfx.load"):
                for engine in engines:
                    engine.store.check_health()
                loader = Loader(as_path(path), pipeline, listed(optimizer), strict, locks)
            choices = world.sync.exchange(loader.choice, "zfx.load")
            if len(set(choices)) == 1:
                break
        else:
            ranks = some([f"rank {choices.index(choice)} {choice}" for choice in dict.fromkeys(choices)])
            raise OptionError(f"The ranks disagree in zfx.load: {ranks}. Pass the same on every rank.")
        hold.patient = True
        names = pipeline.from_each_place(set(loader.model.entries), "zfx.load")
        loader.elsewhere = set().union(*names) - loader.model.entries.keys()
        for check in (loader.verify, loader.prepare):
            with on_all_ranks(world, "zfx.load"):
                check()
        for engine in engines:
            engine.settle()
            with engine.store.guarded():
                engine.world.device.finish()
        try:
            # The optimizer comes first, since it takes in edits to the weights, which needs the other ranks.
            for part in (loader.load_training_state, loader.load_weights):
                with on_all_ranks(world, "zfx.load"):
                    part()
        except CheckpointError as error:
            raise CheckpointError(f"{error} The model is partly loaded: load again before going on.") from error
        for engine in engines:
            engine.store.updates, engine.store.is_mid_update = 0, False
            engine.settle()
    return loader.extra


class Loader:
    def __init__(
        self,
        path: Path,
        pipeline: Pipeline,
        optimizers: list[torch.optim.Optimizer],
        strict: bool,
        locks: contextlib.ExitStack,
    ) -> None:
        self.pipeline, self.optimizers, self.strict = pipeline, optimizers, strict
        self.engine, self.model = pipeline.engines[0], ModelState(pipeline.engines)
        self.elsewhere: set[str] = set()
        """The names that only other ranks' stages have."""
        self.checkpoint = _open(path, bool(optimizers), locks)
        self.path = path if self.checkpoint is None else self.checkpoint.path
        self.extra: Any = None
        self._module_state: dict[str, Any] = {}
        self._random_state: dict[str, Any] | None = None
        self._loss_scale: dict[str, float] | None = None
        self._optimizer_loaders: list[OptimizerLoader] = []
        self._left_out: dict[str, list[int]] = {}
        self._sources: dict[str, Source] = {}
        if self.checkpoint is None and optimizers:
            raise OptionError(f"{path} holds only weights: call zfx.load without the optimizer.")

    @property
    def choice(self) -> str:
        """Each rank may have a copy of its own, under another path."""
        what = "plain weights" if self.checkpoint is None else self.path.name
        what += f"/{self.checkpoint.shards.name}" if isinstance(self.checkpoint, Checkpoint) else ""
        count = len(self.optimizers)
        along = f"with {count} optimizers" if count > 1 else "with an optimizer" if count else "without an optimizer"
        return f"loads {what} {along}"

    def verify(self) -> None:
        if isinstance(self.checkpoint, Checkpoint):
            self.checkpoint.verify(self.pipeline.rank, self.pipeline.world.size)

    def prepare(self) -> None:
        checkpoint, own, size = self.checkpoint, self.pipeline.rank, self.pipeline.world.size
        if checkpoint is None:
            entries = dict.fromkeys(self.elsewhere, torch.empty(0, device="meta")) | self.model.entries
            stored = pretrained.read_weights(self.path, self.engine.model, entries)
            stored = pretrained.with_tied_names(stored, self.engine.model) if self.pipeline.stages > 1 else stored
            self._match(stored, spare_is_error=False)
            return
        if isinstance(checkpoint, DeepSpeedCheckpoint):
            self._match(checkpoint.weights(), spare_is_error=True)
            self.extra, self._module_state = checkpoint.extra, checkpoint.module_state
            self._loss_scale = checkpoint.loss_scale()
        else:
            rank = own if checkpoint.size == size else 0
            self._left_out, self._loss_scale = (
                checkpoint.manifest.get("left_out", {}),
                checkpoint.manifest["loss_scale"],
            )
            self._match(checkpoint.weights(rank), spare_is_error=True)
            self.extra, self._module_state = (self._own(checkpoint, rank, part) for part in ("extra", "modules"))
            # A rank beyond those that saved keeps its own, so that no two draw the same numbers.
            if self.optimizers and own < checkpoint.size:
                self._random_state = self._own(checkpoint, own, "random")
        if self.optimizers:
            self._optimizer_loaders = loaders_for(checkpoint, self.optimizers, self.model, self.pipeline.stages > 1)

    def _own(self, checkpoint: Checkpoint, rank: int, part: str) -> Any:
        def fetch(key: str) -> torch.Tensor:
            source = checkpoint.source(key, rank)
            is_sharded = checkpoint.is_common(key)
            return read_sharded(source, self.engine.mesh, self.engine.device) if is_sharded else source.read()

        return values.decode(checkpoint.own_values(rank)[part], fetch)

    def _match(self, stored: Mapping[str, Source], spare_is_error: bool) -> None:
        missing, misshapen, untied = [], [], []
        formats = self.checkpoint.manifest.get("quantized", {}) if isinstance(self.checkpoint, Checkpoint) else {}
        for name, tensor in self.model.tensors.items():
            found = [stored[alias] for alias in self.model.names[name] if alias in stored]
            if not found:
                missing += [] if self._left_out.get(name) == list(tensor.shape) else [name]
            elif (theirs := formats.get(name)) != (ours := self.model.formats.get(name)):
                misshapen.append(f"{name} ({theirs or 'not packed by zfx'}, not {ours or 'a plain tensor'})")
            elif wrong := [source for source in found if source.shape != tuple(tensor.shape)]:
                misshapen.append(f"{name} ({list(wrong[0].shape)}, not {list(tensor.shape)})")
            elif name in self.model.parameters and not _converts(found[0].dtype, tensor.dtype):
                misshapen.append(f"{name} ({found[0].dtype}, not {tensor.dtype})")
            elif not all(source is found[0] or _equal(found[0], source, tensor) for source in found):
                untied.append(" and ".join(self.model.names[name]))
            else:
                self._sources[name] = found[0]
        known = {alias for names in self.model.names.values() for alias in names} | self.elsewhere
        spare, fits_in_part = sorted(stored.keys() - known), bool(self._sources or self.elsewhere & stored.keys())
        errors = {"has another shape or type for": misshapen, "has different values for the tied": untied}
        skipped = {"lacks": missing, "also has": spare}
        if self.strict or not fits_in_part:
            errors |= skipped if spare_is_error or missing else {}
        if any(errors.values()):
            hint = "" if misshapen or untied or not fits_in_part else ", or pass strict=False to skip these"
            raise CheckpointError(f"{self.path} doesn't fit the model: {_told(errors)}. Build the same model{hint}.")
        if any(skipped.values()) and self.engine.world.rank == 0:
            logger.warning("%s is loaded in part: %s.", self.path, _told(skipped))

    def load_training_state(self) -> None:
        if not self.optimizers:
            return
        for loader in self._optimizer_loaders:
            loader.load(self.pipeline.engines)
        for scaler in (engine.store.scaler for engine in self.pipeline.engines):
            if scaler is not None and self._loss_scale is not None and scaler.rule.dynamic:
                scaler.load_state_dict(self._loss_scale)
        if self._random_state is not None:
            set_random_state(self._random_state, self.engine.device)

    def load_weights(self) -> None:
        release = page_releaser(self.pipeline.engines, [])
        for name, source in self._sources.items():
            fill(self.model.tensors[name], source, release)
        for name, module in self.model.modules_with_extra_state.items():
            if name in self._module_state:
                module.set_extra_state(self._module_state[name])


def _open(path: Path, with_optimizer: bool, locks: contextlib.ExitStack) -> Checkpoint | DeepSpeedCheckpoint | None:
    """None for plain weights. A run's folder may have its final weights beside its checkpoints."""
    has_own = folder.latest(path) is not None
    if not has_own and (foreign := deepspeed_files.find(path)) is not None:
        return DeepSpeedCheckpoint(foreign)
    return (
        None if pretrained.holds_plain_weights(path) and not (with_optimizer and has_own) else Checkpoint(path, locks)
    )


def _converts(stored: torch.dtype, live: torch.dtype) -> bool:
    """Quantized values mean nothing without their scales."""
    return stored == live or all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (stored, live))


def _told(findings: Mapping[str, list[str]]) -> str:
    return "; ".join(f"it {what} {some(names)}" for what, names in findings.items() if names)


def _equal(first: Source, second: Source, tensor: torch.Tensor) -> bool:
    """Compares the rows that this rank holds of `tensor`."""
    local, start = local_rows(tensor)
    stop, step = start + local.numel(), BLOCK_BYTES // first.dtype.itemsize
    for offset in range(start, stop, step):
        empty = torch.empty(min(step, stop - offset), dtype=first.dtype, device="cpu")
        one, other = (source.read_into(empty.clone(), offset).view(torch.uint8) for source in (first, second))
        if not torch.equal(one, other):
            return False
    return True
