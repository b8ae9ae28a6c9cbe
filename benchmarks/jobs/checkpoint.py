"""A blocking save, a load and an export to bf16, beside `torch.distributed.checkpoint` on the same tensors. The model
is a stack of matrices of 16 MiB at stage 3 with AdamW, and `zfx-nvme` has it offloaded to disk. Extra memory is the
growth of the peak resident size, offload mappings included. zfx moves tensors in blocks of 2 MiB, and its load reads
each file twice: once to check it, and once to load it. Files go under `TMPDIR`.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import zfx
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import now, peak_memory, reset_peak
from benchmarks.harness.results import Results
from benchmarks.harness.tables import MIB, count, spread, table
from zfx.checkpoint.export import export

WIDTH = 2048
ACTIONS = ("save", "load", "export")


class Layer(torch.nn.Linear):
    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.5)


def time_actions(system: str, layers: int, repeats: int, folder: Path) -> Figures:
    with torch.device("meta"):
        model = torch.nn.Sequential(*(Layer(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    tier, path, is_first = "nvme" if system == "zfx-nvme" else None, folder / "checkpoint", dist.get_rank() == 0
    zfx.compile(model, 3, precision="bf16", offload_optimizer=tier, offload_params=tier, offload_dir=folder)
    optimizer = zfx.optim.AdamW(model.parameters())
    optimizer.materialize_state(model.parameters())
    actions = {"save": lambda: zfx.save(path, model, optimizer), "load": lambda: zfx.load(path, model, optimizer)}
    if system == "zfx":
        actions["export"] = lambda: is_first and export(path, path / "out", torch.bfloat16, 5 * 10**9, force=False)
    elif system == "torch":
        state = {name: {"weight": p.detach(), **optimizer.state[p]} for name, p in model.named_parameters()}
        actions["save"] = lambda: dcp.save(state, checkpoint_id=path)
        actions["load"] = lambda: dcp.load(state, checkpoint_id=path)
    figures: Figures = {}
    for _ in range(repeats):
        for name, action in actions.items():
            before = reset_peak()
            dist.barrier()
            start = now()
            action()
            figures.setdefault(f"{name}_seconds", []).append(now() - start)
            figures.setdefault(f"{name}_extra_bytes", []).append(peak_memory() - before)
        dist.barrier()
        if is_first:
            shutil.rmtree(path)
    return figures


def measure(system: str, case: Case) -> Figures:
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [Path(own)])
        time_actions(system, 1, 1, *folder)  # Code that is imported and paged in on first use is no cost of a save.
        return time_actions(system, max(1, round(case.millions * 1e6 / WIDTH**2)), case.repeats, *folder)


def report(runs: Results) -> list:
    seconds = {f"{name}, s": spread(f"{name}_seconds") for name in ACTIONS}
    return [table(runs, seconds | {f"{name}, extra MiB": count(f"{name}_extra_bytes", MIB) for name in ACTIONS})]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "zfx-nvme", "torch"], "repeats": 2},
    cases={f"{millions}M-parameters": {"millions": millions} for millions in (25, 200)},
    quick={"millions": 4, "repeats": 1},
)
