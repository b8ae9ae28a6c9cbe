"""A Qwen2 with random weights and checkpointing trains on one long sequence on each rank. Every step sees the same
tokens, so a wrong gradient shows in the next loss. A peer whose loss strays from FSDP2's by over 0.005 is in no ratio.

| system | what it is |
|---|---|
| `fsdp2`, `deepspeed` | The unchanged model, as zfx gets it |
| `fsdp2-by-hand` | The loss in tiles that repeat no matmul, and MLPs in checkpointed tiles |
| `deepspeed-by-hand` | DeepSpeed's `TiledFusedLogitsLoss` and `TiledMLP` |
| `fsdp2-compiled:SHARE` | That `activation_memory_budget` for `torch.compile`, in place of checkpointing |
| `zfx-fused:SIZE` | That `memory_budget`, which counts only tensors |
"""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import charts, models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import train
from benchmarks.harness.results import Results
from benchmarks.harness.tables import MIB, count, loss_gap, median, share, speed, spread, table

UNCHANGED, BY_HAND = ["fsdp2", "deepspeed"], ["fsdp2-by-hand", "deepspeed-by-hand"]
BUDGETS = ["zfx-fused:1GiB", "fsdp2-compiled:0.1", "fsdp2-compiled:0.5"]
LOSS_ROWS, MLP_ROWS, LOSS_TOLERANCE = 256, 1024, 5e-3
HEADLINE = {
    "zfx": "zfx",
    "zfx-fused": "zfx, `fuse=True`",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed",
    "fsdp2-by-hand": "FSDP2, model tiled by hand",
    "deepspeed-by-hand": "DeepSpeed, model tiled by hand",
    "fsdp2-compiled:1.0": "FSDP2 with `torch.compile`, no checkpointing",
}


def with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Zero, which gives `tensor` that gradient."""
    term = (tensor * gradient).sum()
    return term - term.detach()


def tile_by_hand(model: nn.Module, library: str, tokens: int) -> None:
    if library == "deepspeed":
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    def forward(input_ids: Tensor, labels: Tensor) -> SimpleNamespace:
        hidden, head = model.model(input_ids=input_ids).last_hidden_state, model.lm_head
        labels, tiles = F.pad(labels[:, 1:], (0, 1), value=-100), max(tokens // LOSS_ROWS, 1)
        # The tiles get a leaf of their own, since DeepSpeed refuses a second gradient for the tied weight.
        weight = head.weight.detach().requires_grad_()

        def loss_of(weight: Tensor, rows: Tensor, wanted: Tensor) -> Tensor:
            return F.cross_entropy(F.linear(rows, weight).float(), wanted, reduction="sum") / (labels >= 0).sum()

        if library == "deepspeed":
            loss = TiledFusedLogitsLoss.apply(loss_of, weight, hidden, labels, None, tiles, [weight], "sum")
            return SimpleNamespace(loss=loss + with_gradient(head.weight, weight.grad))
        loss, gradients = 0, []
        for rows, wanted in zip(hidden[0].chunk(tiles), labels[0].chunk(tiles), strict=True):
            (part := loss_of(weight, rows := rows.detach().requires_grad_(), wanted)).backward()
            loss += part.detach()
            gradients.append(rows.grad)
        loss = loss + with_gradient(hidden, torch.cat(gradients)) + with_gradient(head.weight, weight.grad)
        return SimpleNamespace(loss=loss)

    def mlp_forward(mlp: nn.Module, x: Tensor) -> Tensor:
        whole, tiles = type(mlp).forward, max(tokens // MLP_ROWS, 1)
        if library == "deepspeed":
            return TiledMLP.apply(whole, mlp, x, tiles, list(mlp.parameters()))
        return torch.cat([checkpoint(whole, mlp, part, use_reentrant=False) for part in x.chunk(tiles, 1)], 1)

    model.forward = forward
    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(mlp_forward, layer.mlp)


def measure(system: str, case: Case) -> Figures:
    (name, _, budget), options = system.partition(":"), {}
    model = models.decoder("qwen2", case.layers, case.width, case.mlp, case.vocabulary, case.width // 64, 1).bfloat16()
    size = {"parameters": model.num_parameters(), "in_vocabulary": model.lm_head.weight.numel()}
    if name == "fsdp2-compiled":
        torch._functorch.config.activation_memory_budget = float(budget)
    else:
        models.checkpointed(model)
        options = {"memory_budget": budget} if budget else {}
    if name in BY_HAND:
        tile_by_hand(model, name := name.removesuffix("-by-hand"), case.tokens)
    tokens = torch.randint(case.vocabulary, (1, case.tokens), generator=torch.Generator().manual_seed(dist.get_rank()))
    return size | train(systems.build(name, model, case, **options), [tokens] * (1 + case.steps), case)


def sound(runs: Results) -> Results:
    finished = [run for run in runs if not run.error]
    checked = any(run.system == "fsdp2" for run in finished)
    return [run for run in finished if checked and loss_gap(run, "fsdp2") <= LOSS_TOLERANCE]


def describe(runs: Results) -> str:
    run = runs[0]
    return (
        f"A Qwen2 of {run['parameters'] / 1e6:.0f}M parameters, {run['in_vocabulary'] / run['parameters']:.0%} of them "
        f"in its vocabulary, with checkpointing and {run.settings.tokens:,} tokens on each of {run.settings.ranks} "
        f"{'CPU ranks' if run.settings.device == 'cpu' else 'GPUs'}"
    )


def report(runs: Results) -> list:
    good = sound(runs)
    unchanged, by_hand = ([run.system for run in good if run.system in peers] for peers in (UNCHANGED, BY_HAND))
    columns = {
        "step, s": spread("seconds"),
        "speed, to unchanged": speed("seconds", unchanged),
        "speed, to by hand": speed("seconds", by_hand),
        "peak, MiB": count("peak_bytes", MIB),
        "memory, to unchanged": share("peak_bytes", unchanged),
        "memory, to by hand": share("peak_bytes", by_hand),
        "first step, s": median("first_seconds"),
        "loss, from FSDP2's": lambda run: f"{loss_gap(run, 'fsdp2'):.4f}",
    }
    return [
        good and f"{describe(good)}:",
        table(runs, columns),
        charts.bars("Peak memory, MiB", {run.system: run["peak_bytes"] / MIB for run in good}),
        charts.bars("Step, seconds", {run.system: run["seconds"] for run in good}),
    ]


def headline(runs: Results) -> list[str]:
    """For the README."""
    if not (shown := [run for run in sound(runs) if run.system in HEADLINE]):
        return []
    columns = {"step, s": median("seconds"), "peak memory, MiB": count("peak_bytes", MIB)}
    return [f"{describe(shown)} ([method](docs/benchmarks.md#long-sequence)):", table(shown, columns, names=HEADLINE)]


JOB = Job(
    measure,
    report,
    {"systems": [*HEADLINE, *BUDGETS], "stage": 2, "tokens": 4096, "steps": 3}
    | {"layers": 12, "width": 256, "mlp": 1408, "vocabulary": 32768},
    quick={"tokens": 1024, "steps": 1, "layers": 1, "width": 64, "mlp": 128, "vocabulary": 4096},
)
