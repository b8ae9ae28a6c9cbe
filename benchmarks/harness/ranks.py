"""The processes that measure. On the CPU they are forked, so that none spends seconds on imports."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness.job import Case, Figures, Unavailable

CLONE_NEWNET = 0x40000000
Measure = Callable[[str, Case], Figures]
_to_runner: list[Connection] = []


class RankFailed(Exception):
    """The message's last line names the cause."""


def set_environment(case: Case) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR=case.device, MASTER_ADDR="127.0.0.1")
    # DeepSpeed looks for ninja, and `enter_own_network` for ip and tc.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if case.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def enter_own_network(link_gbit: float | None) -> None:
    """Moves this process to a new network namespace, so that only its ranks' traffic is counted or slowed."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise Unavailable("it makes a network namespace, so run it under `unshare --map-root-user`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    if link_gbit:
        subprocess.run(f"tc qdisc add dev lo root tbf rate {link_gbit}gbit burst 1mb latency 200ms".split(), check=True)


def give_way() -> None:
    """Lets each other system of the case take a turn, so that all see the same drift in the host's speed."""
    (pipe,) = _to_runner
    pipe.send(None)
    pipe.recv()


def serve(measure: Measure, case: Case, rank: int, port: int, folder: Path, pipe: Connection) -> None:
    os.setsid()  # so that whatever it starts can be ended with it
    _to_runner.append(pipe)
    with open(folder / f"{rank}.log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case.ranks, "LOCAL_WORLD_SIZE": case.ranks}
    try:
        torch.set_num_threads(1)
        if case.device == "cuda":
            torch.cuda.set_device(rank)
        if case.ranks:
            os.environ.update({name: str(value) for name, value in place.items()}, MASTER_PORT=str(port))
            backend = "nccl" if case.device == "cuda" else "gloo"
            dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=case.ranks)
        while True:
            pipe.send(measure(pipe.recv(), case))
    except Exception:
        pipe.send(RankFailed(traceback.format_exc()))


class Ranks(contextlib.AbstractContextManager):
    """They start when they are needed, and stay until `stop`."""

    def __init__(self, measure: Measure, case: Case) -> None:
        self._measure, self._case = measure, case
        self._pipes: list[Connection] = []
        self._groups: list[int] = []
        self._cleanup = contextlib.ExitStack()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork" if self._case.device == "cpu" else "spawn")
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(self._case.ranks or 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(self._measure, self._case, rank, port, self._folder, theirs))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._groups.append(process.pid)
            self._cleanup.callback(_end, process)

    def measure(self, system: str, timeout: float) -> list[Figures] | None:
        """None if the ranks gave way. They are frozen until the next call, so no work of theirs goes untimed."""
        self._signal(signal.SIGCONT)
        if not self._pipes:
            self._start()
        for pipe in self._pipes:
            pipe.send(system)
        replies, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self._pipes if pipe not in replies]:
            if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                raise RankFailed(f"not done after {timeout:.0f} s")
            try:
                reply = replies[ready[0]] = ready[0].recv()
            except (EOFError, ConnectionError):
                rank = self._pipes.index(ready[0])
                log = (self._folder / f"{rank}.log").read_text(errors="replace")
                raise RankFailed(f"{log[-3000:]}\nrank {rank} died") from None
            if isinstance(reply, RankFailed):
                raise reply
        if None in replies.values():
            self._signal(signal.SIGSTOP)
            return None
        return [replies[pipe] for pipe in self._pipes]

    def _signal(self, number: int) -> None:
        for group in self._groups:
            os.killpg(group, number)

    def stop(self) -> None:
        self._cleanup.close()
        self._pipes, self._groups = [], []

    def __exit__(self, *_: object) -> None:
        self.stop()


def _end(process: multiprocessing.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
