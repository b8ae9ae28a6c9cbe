"""This node's ranks, under torchrun's agent."""

import contextlib
import fcntl
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from zfx.cli.launch import rank
from zfx.cli.launch.job import Failure, Job, signal_name
from zfx.environment import SAVING_VARIABLE

SECONDS_TO_STOP = 30


class Agent(threading.Thread):
    """A thread, because the agent waits for other nodes in calls that no signal interrupts."""

    def __init__(self, job: Job, port: int, folder: Path) -> None:
        super().__init__(daemon=True)
        self._job, self._port, self._folder = job, port, folder
        self._error: Exception | None = None
        self._signalled: set[tuple[int, int]] = set()
        settings: dict[str, object] = {"launcher": os.getpid(), "cores": job.cores, "module": job.module}
        settings |= {"pass_local_rank": job.pass_local_rank, "saving_variable": SAVING_VARIABLE}
        (folder / rank.SETTINGS_FILE).write_text(json.dumps(settings))
        (folder / rank.SAVING_FILE).touch()

    def run(self) -> None:
        job = self._job
        host = f"[{job.master_addr}]" if ":" in job.master_addr else job.master_addr
        try:
            config = LaunchConfig(
                min_nodes=job.nodes,
                max_nodes=job.nodes,
                nproc_per_node=job.ranks,
                run_id="zfx",
                rdzv_backend="static",
                rdzv_endpoint=f"{host}:{self._port}",
                rdzv_configs={"rank": job.node_rank},
                max_restarts=0,
                logs_specs=DefaultLogsSpecs(log_dir=str(self._folder / "torchrun")),
            )
            elastic_launch(config, sys.executable)("-u", rank.__file__, str(self._folder), *job.command)
        except Exception as error:
            self._error = error

    def stop(self, first_signal: int, impatient: Callable[[], bool]) -> None:
        """Signal every rank, and kill those that outstay the grace period or the user's patience. A save extends it."""
        (self._folder / rank.STOPPING_FILE).touch()
        deadline = time.monotonic() + SECONDS_TO_STOP
        while self.is_alive():
            announced = list(self._folder.glob(f"*{rank.PID_SUFFIX}"))
            running = [int(path.read_text()) for path in announced if _is_locked(path)]
            if _is_locked(self._folder / rank.SAVING_FILE):
                deadline = time.monotonic() + SECONDS_TO_STOP
            late = time.monotonic() > deadline or impatient()
            for pid in running:
                self._signal_once(pid, signal.SIGKILL if late else first_signal)
            if late or (not running and len(announced) == self._job.ranks):
                break
            self.join(0.05)
        self.join(1)

    def _errors(self) -> dict[int, dict[str, Any]]:
        return {int(path.stem): json.loads(path.read_text()) for path in self._folder.glob(f"*{rank.ERROR_SUFFIX}")}

    def failed_save(self) -> str:
        """Whoever stopped the job must hear if it left no checkpoint. Other errors only follow from the stop."""
        for error in sorted(self._errors().values(), key=lambda error: error["time"]):
            if error["in_save"]:
                return f"\nThen the save failed on rank {error['rank']}: {error['text'].splitlines()[-1]}"
        return ""

    def first_failure(self) -> Failure | None:
        """Why this node's ranks failed, leaving out those that were only stopped."""
        errors = self._errors()
        first = min(errors.values(), key=lambda error: error["time"], default=None)
        if isinstance(self._error, ChildFailedError):
            noticed_first = next(iter(self._error.failures.values()))
            for number, process in self._error.failures.items():
                if process.local_rank in errors or not self._died_by_itself(process, noticed_first):
                    continue
                if first and process.exitcode == -signal.SIGABRT:
                    continue  # Backends abort when a peer is gone.
                also = f"\nRank {first['rank']} reported: {first['text'].splitlines()[-1]}" if first else ""
                status = process.exitcode if process.exitcode > 0 else 128 - process.exitcode
                return Failure(0, status, f"rank {number} {_how_it_died(process.exitcode)}.{also}")
        if first:
            return Failure(first["time"], first["status"], f"rank {first['rank']} failed:\n{first['text']}")
        if self._error is not None and not self._signalled:
            return Failure(time.time(), 1, f"torchrun failed on node {self._job.node_rank}: {self._error}")
        return None

    def _died_by_itself(self, process: ProcessFailure, noticed_first: ProcessFailure) -> bool:
        if process is noticed_first:
            return (process.pid, -process.exitcode) not in self._signalled
        # After the first failure torchrun sends SIGTERM, and much later SIGKILL. Its times are in whole seconds.
        soon = process.timestamp <= noticed_first.timestamp + 1
        stopped = process.exitcode == -signal.SIGTERM or (process.pid, -process.exitcode) in self._signalled
        return soon and not stopped

    def _signal_once(self, pid: int, number: int) -> None:
        if (pid, number) not in self._signalled:
            self._signalled.add((pid, number))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)


def _how_it_died(exit_code: int) -> str:
    if exit_code > 0:
        return f"exited with status {exit_code}"
    hint = ", which often means that the host ran out of memory" if exit_code == -signal.SIGKILL else ""
    return f"was killed by {signal_name(-exit_code)}{hint}"


def _is_locked(path: Path) -> bool:
    with path.open("r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
