"""`zfx.save`.

Each rank writes its file and then a receipt, and whichever rank finds all receipts writes the manifest. So the
writing needs no process group, and may outlive it in a background thread.
"""

import atexit
import contextlib
import fcntl
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint import folder, values
from zfx.checkpoint.errors import CheckpointError, as_path, disk_errors, on_all_ranks, some
from zfx.checkpoint.locks import new_job
from zfx.checkpoint.model_state import ModelState, config_files, page_releaser, random_state
from zfx.checkpoint.optimizer_state import Optimizers, describe_optimizer, listed
from zfx.checkpoint.shards import RankWriter
from zfx.checkpoint.stages import merged
from zfx.engine.compiled_model import Engine
from zfx.engine.pipelines import Pipeline
from zfx.environment import SAVING_VARIABLE
from zfx.errors import OptionError, ZfxError
from zfx.parameters.parts import shard_axis
from zfx.runtime import interrupts
from zfx.runtime.comm.groups import World
from zfx.runtime.comm.rank_sync import digest
from zfx.runtime.memory.host import require_host_memory

logger = logging.getLogger("zfx")

_UNDER_WAY: dict[World, "Save"] = {}


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    keep: int | None = None,
    exclude_frozen: bool = False,
) -> None:
    """Writes a checkpoint into the folder `path`, replacing atomically any that is there. Call it on every rank.

    With `background` it returns once the state is copied to host memory. An error in writing is then raised by the
    next `save`, `load` or `zfx.checkpoint.wait`, or at exit. With `keep`, only that many remain of the checkpoints
    whose names differ from this one's in their last number, as step-100 does from step-200.

    `optimizer` may be a list. With `exclude_frozen`, parameters that don't require a gradient are left out, and `load`
    leaves them as the model has them. Given a stage of a pipeline, it saves all stages.
    """
    pipeline = Pipeline.around(Engine.of(model))
    world = pipeline.world
    with interrupts.Hold() as hold, torch.inference_mode(False), torch.no_grad():
        _meet(pipeline, path)
        hold.patient = True
        wait_for(world)
        with on_all_ranks(world, "zfx.save"):
            target = as_path(path)
            _check_keep(keep, target)
            writer, description, own = _collect(pipeline, listed(optimizer), exclude_frozen)
            lent = _portable(own) if world is not pipeline.inner and pipeline.inner.rank == 0 else None
        facts = {"the path": str(target), "background": bool(background), "keep": keep}
        _require_agreement(world, facts | {"having an optimizer": len(listed(optimizer))})
        others = [state for state in pipeline.from_each_place(lent, "zfx.save") if state is not None]
        with on_all_ranks(world, "zfx.save"):
            # As without a pipeline, each rank's file has the buffers and the module state of the whole model.
            own = {part: {k: v for state in (*others, own) for k, v in state[part].items()} for part in own}
            writer.add_own_values(**own, random=random_state(world.device.torch_device), extra=extra)
        with on_all_ranks(world, "zfx.save"):
            steps = [engine.store.updates for engine in pipeline.engines]
            _require_agreement(pipeline.inner, {"the number of steps taken": steps} | writer.common)
        description = merged(pipeline.from_each_place(description, "zfx.save"))
        job = Save(world, target, writer, description, keep)
        try:
            job.create_folder()
            with on_all_ranks(world, "zfx.save"):
                in_thread = background and _snapshot(writer)
        except BaseException:
            job.locks.close()
            raise
        job.start() if in_thread else job.run()
        if background:
            _UNDER_WAY[world] = job
        else:
            job.finish()


def _meet(pipeline: Pipeline, path: object) -> None:
    """Returns once all ranks are here, which after a signal may take some of them the rest of a phase."""
    if interrupts.is_forced():
        refusal = CheckpointError(
            "zfx.save was called by a signal handler in the middle of a step, after a second Ctrl-C or because another "
            "rank didn't answer. Nothing is saved: resume from the last checkpoint."
        )
        pipeline.give_up(refusal)
        raise refusal
    for engine in pipeline.engines:
        engine.backward.end_failed_pass()
    pipeline.world.sync.together("zfx.save", saves=repr(path))


def wait() -> None:
    """Returns once any background save is complete, or raises its error. Call it on every rank."""
    for world in list(_UNDER_WAY):
        wait_for(world)


def wait_for(world: World) -> None:
    if world in _UNDER_WAY:
        with interrupts.Hold() as hold:
            hold.patient = True
            _UNDER_WAY[world].finish()


def _check_keep(keep: Any, path: Path) -> None:
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
        raise OptionError(f"keep must be a whole number of at least 1, or None to keep all, not {keep!r}.")
    if keep is not None and folder.series_of(path) is None:
        raise OptionError(f"keep needs numbered checkpoints: save to a path such as {path / 'step-100'}.")


def _collect(
    pipeline: Pipeline, optimizers: list[Any], exclude_frozen: bool
) -> tuple[RankWriter, dict[str, Any], dict[str, dict[str, Any]]]:
    """Also gives the state that is this rank's own."""
    engines = pipeline.engines
    for engine in engines:
        with engine.store.guarded():
            engine.world.device.finish()
        if engine.store.is_mid_update:
            raise CheckpointError(
                "optimizer.step() has begun and not ended, so some weights may be updated and others not. Nothing is "
                "saved: save between steps, or resume from the last checkpoint."
            )
    model, scaler = ModelState(engines), engines[0].store.scaler
    writer = RankWriter(pipeline.rank, pipeline.world.size, pipeline.inner.size, page_releaser(engines, optimizers))
    kept = {name: tensor for name, tensor in model.parameters.items() if tensor.requires_grad or not exclude_frozen}
    left_out = {name: list(tensor.shape) for name, tensor in model.parameters.items() if name not in kept}
    description = {
        "parameters": {name: writer.add_common(tensor, f"model/{name}") for name, tensor in kept.items()},
        "aliases": {alias: name for alias, name in model.aliases.items() if name not in left_out},
        "frozen": [name for name, tensor in kept.items() if not tensor.requires_grad],
        "quantized": {name: kind for name, kind in model.formats.items() if name in kept},
        "left_out": left_out,
        "optimizer": [(describe_optimizer(each, model, writer), _stages_in(each, pipeline)) for each in optimizers],
        "loss_scale": None if scaler is None else scaler.state_dict(),
        "configs": config_files(engines[0].model),
        "tensors": writer.common,
    }
    module_state = {name: module.get_extra_state() for name, module in model.modules_with_extra_state.items()}
    return writer, description, {"buffers": model.buffers, "modules": module_state}


def _stages_in(optimizer: torch.optim.Optimizer, pipeline: Pipeline) -> set[int]:
    members = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    stages = {index for index, engine in pipeline.parts.items() if not members.isdisjoint(engine.weights.names)}
    return stages or set(pipeline.parts)


def _portable(state: Any) -> Any:
    """A copy for the ranks of other stages."""
    tensors: list[torch.Tensor] = []

    def store(tensor: torch.Tensor, name: str) -> str:
        if shard_axis(tensor) is not None:
            raise OptionError(f"Can't save {name} from a pipeline, since it is sharded: use its full_tensor().")
        tensors.append(tensor.detach().to("cpu", copy=True))
        return str(len(tensors) - 1)

    return values.decode(values.encode(state, "the stage", store), lambda key: tensors[int(key)])


def _require_agreement(world: World, facts: dict[str, Any]) -> None:
    if len(set(world.sync.exchange(digest(sorted(facts.items())), "zfx.save"))) > 1:
        first, *others = world.sync.exchange(facts, "zfx.save")
        differing = {key: None for other in others for key in first | other if first.get(key) != other.get(key)}
        raise OptionError(f"The ranks disagree on {some(differing)}: pass the same to zfx.save on every rank.")


def _ask_launcher_to_wait(stack: contextlib.ExitStack) -> None:
    """`zfx run` kills no rank while this file is locked."""
    with contextlib.suppress(KeyError, OSError):
        file = stack.enter_context(open(os.environ[SAVING_VARIABLE]))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_SH)
        stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked data loader may keep it open.


def _snapshot(writer: RankWriter) -> bool:
    try:
        require_host_memory(writer.nbytes * min(writer.files, int(os.environ.get("LOCAL_WORLD_SIZE", writer.files))))
    except ZfxError:
        logger.warning("Host memory has no room for a copy of the state, so this save runs in the foreground.")
        return False
    writer.snapshot()
    return True


class Save:
    def __init__(
        self, world: World, path: Path, writer: RankWriter, description: dict[str, Any], keep: int | None
    ) -> None:
        self.world, self.path = world, path
        self.job = world.sync.exchange(new_job(), "zfx.save")[0]
        self.shards = folder.shards_of(path, self.job)
        self.locks = contextlib.ExitStack()
        self.place = 0
        self.writer, self.description, self.keep = writer, description, keep
        self.error: Exception | None = None
        self.committed = False
        self.process = os.getpid()
        self._thread: threading.Thread | None = None

    def create_folder(self) -> None:
        """All ranks call it."""
        world, path = self.world, self.path
        _ask_launcher_to_wait(self.locks)
        with on_all_ranks(world, "zfx.save"), disk_errors("create", path):
            if world.rank == 0:
                self._lock(first=True)
                self.place = folder.next_place(path)
                folder.remove_unused_shards(path)
                self.shards.mkdir()
        self.place = world.sync.exchange(self.place, "zfx.save")[0]
        with on_all_ranks(world, "zfx.save"), disk_errors("create", path):
            # Creating it again asks the file server, where looking may ask only a cache.
            with contextlib.suppress(FileExistsError):
                self.shards.mkdir(parents=True)
                self.shards.rmdir()
                raise CheckpointError(
                    f"{path} is not the folder that rank 0 sees: use a file system that all hosts share."
                )
            if world.rank != 0:
                self._lock(first=False)

    def _lock(self, first: bool) -> None:
        self._folder_lock, held = folder.lock_for_saving(self.path, self.job, self.keep is not None, first=first)
        self.locks.enter_context(held)

    def start(self) -> None:
        # Not a daemon, so the interpreter waits for it.
        self._thread = threading.Thread(target=self.run, name="zfx-save", daemon=False)
        self._thread.start()

    def _receipt(self, rank: int) -> Path:
        return folder.rank_file(self.shards, rank).with_suffix(".receipt")

    def run(self) -> None:
        try:
            receipt = self._receipt(self.writer.number)
            contents = [self.writer.write(self.shards, self.place), None if self.writer.number else self.description]
            folder.write_atomically(receipt, json.dumps(contents).encode(), receipt.with_suffix(".draft"))
            self._commit_if_last()
        except BaseException as error:
            if interrupts.was_forced(error) or not isinstance(error, Exception):
                self.world.sync.give_up(error)
                raise
            self.error = error
            error.__traceback__ = None  # Its frames hold the copy of the state.
        finally:
            self.locks.close()

    def _commit_if_last(self) -> None:
        receipts = [self._receipt(rank) for rank in range(self.world.size)]
        with disk_errors("complete", self.shards):
            if not set(receipts) <= set(self.shards.iterdir()):
                return
            try:
                # Several ranks may have seen all receipts, and only one of them can take this away.
                claimed = receipts[0].rename(self.shards / f"claimed-by-{self.world.rank}")
            except FileNotFoundError:
                return
            receipts[0] = claimed
            contents = [json.loads(receipt.read_bytes()) for receipt in receipts]
        self._folder_lock.check()
        files = [fingerprint for fingerprint, _ in contents]
        folder.write_manifest(self.shards, {"files": files, folder.PLACE: self.place, **contents[0][1]})
        self.committed = True
        for receipt in receipts:
            with contextlib.suppress(OSError):
                receipt.unlink()
        folder.remove_unused_shards(self.path)
        if self.keep is not None:
            folder.keep_last(self.path, self.keep)

    def finish(self) -> None:
        """All ranks call it."""
        if self._thread is not None:
            self._thread.join()
        _UNDER_WAY.pop(self.world, None)
        doing = f"the save of {self.path.name}"
        try:
            with on_all_ranks(self.world, doing):
                if self.error is not None:
                    raise CheckpointError(f"Saving {self.path} failed. {self.error}") from self.error
            if not any(self.world.sync.exchange(self.committed, doing)):
                self._commit_on_rank_zero(doing)
        except CheckpointError:
            if self.world.rank == 0:
                folder.remove_if_unused(self.shards)
                with contextlib.suppress(OSError):
                    self.path.rmdir()
            self.world.sync.together(doing)
            raise

    def _commit_on_rank_zero(self, doing: str) -> None:
        """A network file system may show a rank the others' receipts late."""
        with on_all_ranks(self.world, doing):
            if self.world.rank == 0:
                with self.locks, disk_errors("complete", self.path):
                    self._lock(first=True)
                    self._commit_if_last()
                if not self.committed:
                    raise CheckpointError(f"Files vanished from {self.shards}: let only one job save to {self.path}.")


@atexit.register
def _fail_on_unreported_error() -> None:
    errors = [job for job in _UNDER_WAY.values() if job.error is not None and job.process == os.getpid()]
    for job in errors:
        print(f"zfx: saving {job.path} in the background failed. {job.error}", file=sys.stderr, flush=True)
    if errors:
        sys.stdout.flush()
        os._exit(1)  # An exception would leave the exit status at 0.
