"""Runs the demo's job on local ranks, and hands rank 0's progress to the calling process."""

import multiprocessing
import os
import sys
import tempfile
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from zfx.cli.demo.job import Job, Listener, train
from zfx.errors import ZfxError


def choose_device(ranks: int) -> str:
    return "cuda" if dist.is_nccl_available() and torch.cuda.device_count() >= ranks else "cpu"


def launch(job: Job, listener: Listener) -> None:
    events = multiprocessing.get_context("spawn").SimpleQueue()

    def deliver_events() -> None:
        while not events.empty():
            event = events.get()
            if isinstance(event, ZfxError):
                raise event
            listener(event)

    with tempfile.TemporaryDirectory() as folder:
        # As an argument, a job larger than a pipe would hold up each start until that rank had imported torch.
        torch.save(job, Path(folder, "job"))
        group = start_processes(run_rank, (Path(folder), events), job.ranks, join=False)
        try:
            while not group.join(timeout=0.1):
                deliver_events()
            deliver_events()
        except ProcessException as error:
            deliver_events()
            raise ZfxError(f"rank {error.error_index} failed: {str(error).strip()}") from None
        finally:
            for process in group.processes:
                process.kill()
                process.join()


def run_rank(rank: int, folder: Path, events: SimpleQueue) -> None:
    job: Job = torch.load(folder / "job", weights_only=False)
    size = str(job.ranks)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    torch.set_num_threads(max(1, torch.get_num_threads() // job.ranks))
    if job.device == "cuda":
        torch.cuda.set_device(rank)
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's name need not resolve
    backend = "nccl" if job.device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=job.ranks, rank=rank)
    try:
        train(job, events.put if rank == 0 else lambda event: None)
    except ZfxError as error:
        events.put(ZfxError(str(error)))
        raise
    dist.barrier()
    dist.destroy_process_group()
