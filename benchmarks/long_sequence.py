"""Step time and peak memory on one long sequence: zfx, and its peers with and without tiling by hand.

    python benchmarks/long_sequence.py --out long_sequence.json
    python benchmarks/long_sequence.py --quick zfx zfx-fused fsdp2 fsdp2-by-hand

The model is a Qwen2 with 30% of its parameters in the vocabulary, with checkpointing, in bf16 at stage 2. Each run has
fresh processes, and the rounds alternate the systems. A system whose losses differ from the first one's is flagged.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from step_launch import RunFailed, execute, rank_environment
from step_matmuls import share_matmuls
from step_rank import forget_peak, peak_memory
from step_systems import ADAMW, BUILDERS, MAX_GRAD_NORM, forward_backward

SHAPE = {"vocab_size": 32768, "hidden_size": 512, "intermediate_size": 2816, "tie_word_embeddings": True}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
ROWS_BY_HAND = 256
LOSS_TOLERANCE = 5e-3
SYSTEMS = {
    "zfx": "",
    "zfx-fused": "fuse=True",
    "fsdp2": "the unchanged model",
    "deepspeed": "the unchanged model",
    "fsdp2-by-hand": "torch's chunked linear_cross_entropy, and MLPs in checkpointed tiles",
    "deepspeed-by-hand": "DeepSpeed's TiledFusedLogitsLoss and TiledMLP",
}
WITH_A_NUMBER = "zfx:MIB and zfx-fused:MIB set memory_budget; compiled:SHARE is FSDP2 with activation_memory_budget"


def make_model(job: dict, checkpointing: bool) -> torch.nn.Module:
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen2Config(**SHAPE, **HEADS, num_hidden_layers=job["layers"], use_cache=False)
    model = transformers.Qwen2ForCausalLM(config).to(torch.bfloat16).train()
    if checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def tile_by_hand(model: torch.nn.Module, library: str, tokens: int) -> None:
    tiles = max(tokens // ROWS_BY_HAND, 1)
    if library == "deepspeed":
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    def summed(head: torch.nn.Module, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float().flatten(0, -2), labels.flatten(), reduction="sum")

    def forward(input_ids: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        hidden, head = model.model(input_ids=input_ids).last_hidden_state, model.lm_head
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        if library == "deepspeed":
            total = TiledFusedLogitsLoss.apply(summed, head, hidden, labels, None, tiles, [head.weight], "sum")
            return SimpleNamespace(loss=total / (labels >= 0).sum())
        options = torch.nn.LinearCrossEntropyOptions()
        return SimpleNamespace(
            loss=F.linear_cross_entropy(hidden.flatten(0, 1), head.weight, labels.flatten(), options=options)
        )

    def mlp_forward(mlp: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        whole, count = type(mlp).forward, max(tiles // 4, 1)
        if library == "deepspeed":
            return TiledMLP.apply(whole, mlp, x, count, list(mlp.parameters()))
        tile = functools.partial(torch.utils.checkpoint.checkpoint, whole, mlp, use_reentrant=False)
        return torch.cat([tile(part) for part in x.chunk(count, 1)], 1)

    model.forward = forward
    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(mlp_forward, layer.mlp)


def ours(model: torch.nn.Module, fuse: bool, mebibytes: str):
    import zfx

    budget = f"{mebibytes}MiB" if mebibytes else None
    model = zfx.compile(model, stage=2, precision="bf16", fuse=fuse, memory_budget=budget)
    optimizer = zfx.optim.AdamW(model.parameters(), **ADAMW, max_grad_norm=MAX_GRAD_NORM)

    def step(batches: torch.Tensor) -> torch.Tensor:
        loss = forward_backward(model, batches[0], 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def make_step(job: dict, device: torch.device):
    system, _, number = job["system"].partition(":")
    model = make_model(job, checkpointing=system != "compiled").to(device)
    case = SimpleNamespace(ranks=job["ranks"], precision="bf16", checkpointing=False, batch=1, micro_batches=1)
    if system.startswith("zfx"):
        return ours(model, system == "zfx-fused", number)
    if system == "compiled":
        torch._functorch.config.activation_memory_budget = float(number)
        return BUILDERS["fsdp2-compiled"](model, case, 2, device)
    if system.endswith("-by-hand"):
        tile_by_hand(model, system := system.removesuffix("-by-hand"), job["tokens"])
    return BUILDERS[system](model, case, 2, device)


def run_rank(folder: Path) -> None:
    job, rank = json.loads((folder / "job.json").read_text()), int(os.environ["RANK"])
    on_gpu = job["device"] == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    _kernels = None if on_gpu or job["system"].startswith("zfx") else share_matmuls(torch.bfloat16)
    step = make_step(job, device)
    # Every step sees the same text, so a wrong gradient shows in the next loss.
    batch = torch.randint(SHAPE["vocab_size"], (1, 1, job["tokens"]), generator=torch.Generator().manual_seed(rank))
    figures: dict = {"losses": [], "seconds": [], "processor_seconds": []}
    for number in range(job["steps"] + 1):
        if number == 1:
            forget_peak(device)
            figures["bytes_between_steps"] = peak_memory(device)
        dist.barrier()
        start, used = time.perf_counter(), time.process_time()
        figures["losses"].append(float(step(batch.to(device))))
        figures["seconds"].append(time.perf_counter() - start)
        figures["processor_seconds"].append(time.process_time() - used)
    (folder / f"rank{rank}.json").write_text(json.dumps(figures | {"peak_bytes": peak_memory(device)}))
    dist.barrier()


def run(job: dict, timeout: float) -> dict:
    """Times and memory are those of the worst rank. The first step, which compiles, is timed apart."""
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "job.json").write_text(json.dumps(job))
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launch, f"--nproc-per-node={job['ranks']}", __file__, "--rank-of", name]
        execute(command, rank_environment(job["device"], None), timeout)
        ranks = [json.loads((Path(name) / f"rank{rank}.json").read_text()) for rank in range(job["ranks"])]
    return {
        "losses": ranks[0]["losses"],
        "first_step_seconds": max(rank["seconds"][0] for rank in ranks),
        **{key: max(statistics.median(rank[key][1:]) for rank in ranks) for key in ("seconds", "processor_seconds")},
        **{key: max(rank[key] for rank in ranks) for key in ("peak_bytes", "bytes_between_steps")},
    }


def main(arguments: argparse.Namespace) -> None:
    job = {key: getattr(arguments, key) for key in ("tokens", "layers", "ranks", "steps", "device")}
    job |= {"layers": 2, "steps": 1} if arguments.quick else {}
    runs: list[dict] = []
    for system in (arguments.systems or list(SYSTEMS)) * arguments.rounds:
        try:
            figures = run(job | {"system": system}, arguments.timeout)
        except RunFailed as failure:
            runs.append({"system": system, "failure": str(failure)})
            print(f"{system:20} failed: {failure}", flush=True)
        else:
            expected = next((each["losses"] for each in runs if "losses" in each), figures["losses"])
            is_right = all(abs(a - b) <= LOSS_TOLERANCE for a, b in zip(figures["losses"], expected, strict=True))
            runs.append({"system": system, "losses_agree": is_right, **figures})
            print(
                f"{system:20} {figures['seconds']:7.2f} s {figures['peak_bytes'] / 2**20:7.0f} MiB"
                f"{'' if is_right else '  its losses differ'}",
                flush=True,
            )
        if arguments.out:
            arguments.out.write_text(json.dumps({"job": job, "torch": torch.__version__, "runs": runs}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = "; ".join(f"{name}{f' ({about})' * bool(about)}" for name, about in SYSTEMS.items())
    parser.add_argument("systems", nargs="*", help=f"by default {listed}. Besides, {WITH_A_NUMBER}")
    for flag, default in {"tokens": 4096, "layers": 8, "ranks": 2, "steps": 2, "rounds": 1, "timeout": 900}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--quick", action="store_true", help="two layers and one timed step")
    parser.add_argument("--out", type=Path, help="a file for the results, as JSON")
    parser.add_argument("--rank-of", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    for unknown in (name for name in given.systems if name.partition(":")[0] not in (*SYSTEMS, "compiled")):
        parser.error(f"unknown system {unknown}")
    run_rank(given.rank_of) if given.rank_of else main(given)
