"""These figures are **simulated** by `zfx.plan` for H100s, in bf16 with AdamW and checkpointing. Growth is the
difference between the peaks at `tokens` and at half as many, for each token. `zfx-offload` has
`offload_activations="cpu"`. `zfx-offload-all` also offloads the optimizer and the weights, with a `memory_budget` of
the device's 80 GB.
"""

import torch

import zfx
from benchmarks.harness import models
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import count, median, table

LLAMA_8B = {"layers": 32, "width": 4096, "mlp": 14336, "vocabulary": 128256, "heads": 32, "kv_heads": 8}
SHAPES = {"qwen2": models.QWEN_05B, "llama": LLAMA_8B | {"tie_word_embeddings": False}}
OPTIONS = {
    "zfx": {},
    "zfx-offload": {"offload_activations": "cpu"},
    "zfx-offload-all": dict.fromkeys(("offload_activations", "offload_optimizer", "offload_params"), "cpu")
    | {"memory_budget": "80GB"},
}


def peak(system: str, case: Case, tokens: int) -> int:
    with torch.device("meta"):
        model = models.checkpointed(models.decoder(case.kind, **SHAPES[case.kind] | {"layers": case.layers}))
        inputs = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, tokens, dtype=torch.int64))
    options = {"stage": 3, "precision": "bf16"} | OPTIONS[system]
    return zfx.plan(model, inputs, world_size=case.gpus, device="h100", **options).peak_bytes


def measure(system: str, case: Case) -> Figures:
    figures = {"gpus": case.gpus, "tokens": case.tokens, "peak_bytes": peak(system, case, case.tokens)}
    if "memory_budget" not in OPTIONS[system]:  # A budget makes other choices at another length.
        figures["bytes_a_token"] = (figures["peak_bytes"] - peak(system, case, case.tokens // 2)) / (case.tokens / 2)
    return figures


def report(runs: Results) -> list:
    columns = {"GPUs": count("gpus"), "tokens": count("tokens"), "simulated peak, GB": median("peak_bytes", 1e9)}
    return [table(runs, columns | {"simulated growth, KB a token": median("bytes_a_token", 1e3)})]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", "zfx-offload"], "ranks": 0},
    cases={
        "Qwen2.5-0.5B": {"kind": "qwen2", "layers": 24, "gpus": 4, "tokens": 131072},
        "Llama-8B": {"kind": "llama", "layers": 32, "gpus": 1, "tokens": 500_000, "systems": ["zfx-offload-all"]},
    },
    quick={"layers": 1},
    shared=True,
)
