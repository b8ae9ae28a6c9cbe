"""Times one round of agreement on local ranks, beside gloo's all-gather of as many bytes, which is a ring.

    python benchmarks/rounds.py [ranks ...]

With more ranks than cores this measures the work of all ranks together, not the latency between hosts.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from zfx.runtime.comm.rank_sync import RankSync
from zfx.runtime.comm.rounds import hops

REPEATS, ROUNDS = 5, 20


def measure(rank: int, size: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    sync, rows = RankSync(dist.new_group()), list(torch.zeros(size, 19, dtype=torch.int64))
    ways = {"round": lambda: sync.together("a round"), "ring": lambda: dist.all_gather(rows, rows[rank].clone())}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(REPEATS + 1):
        for name, run in ways.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(ROUNDS):
                run()
            times[name].append((time.perf_counter() - start) / ROUNDS * 1e3)
    if rank == 0:
        spreads = {name: [round(f(ms[1:]), 2) for f in (min, statistics.median, max)] for name, ms in times.items()}
        print(json.dumps({"ranks": size, "hops": len(hops(size)), "milliseconds (least, median, most)": spreads}))
    dist.barrier()


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (2, 8, 16, 32)):
        with tempfile.TemporaryDirectory() as folder:
            context = multiprocessing.get_context("fork")
            ranks = [context.Process(target=measure, args=(rank, size, folder)) for rank in range(size)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
