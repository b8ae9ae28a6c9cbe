"""A stock Qwen3-MoE trains at stage 3 on a link that is [capped](#slow-link) at 4 Gbit/s. It has the 128 experts of
Qwen3-30B-A3B, 8 for each token, at a quarter of that model's widths. Weights and tokens are random, so the experts are
used about evenly. `zfx-experts` has `expert_parallel` on all ranks. Every system runs transformers' grouped matmuls.
Gathering the experts costs the same for any batch, and sending them the tokens doesn't, so there are two batch sizes.
"""

import torch.distributed as dist

from benchmarks.harness import models, systems
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.measure import train
from benchmarks.harness.results import Results
from benchmarks.harness.tables import table, training_columns

SPLIT, PEERS = "zfx-experts", ["fsdp2", "deepspeed"]


def measure(system: str, case: Case) -> Figures:
    sizes = {"num_experts": case.experts, "num_experts_per_tok": 8, "moe_intermediate_size": case.width * 3 // 8}
    more = {"head_dim": case.width // 8, "tie_word_embeddings": False, "experts_implementation": "grouped_mm"}
    model = models.decoder("qwen3_moe", case.layers, case.width, 3 * case.width, case.vocabulary, 16, 2, **sizes | more)
    name, options = ("zfx", {"expert_parallel": case.ranks}) if system == SPLIT else (system, {})
    step = systems.build(name, model.bfloat16(), case, **options)
    return train(step, models.random_batches(case, dist.get_rank()), case)


def report(runs: Results) -> list:
    return [table(runs, training_columns(PEERS))]


JOB = Job(
    measure,
    report,
    {"systems": [SPLIT, "zfx", *PEERS], "stage": 3, "own_network": True, "link_gbit": 4, "steps": 3}
    | {"experts": 128, "layers": 3, "width": 512, "vocabulary": 4096},
    cases={"512-tokens": {"tokens": 512}, "2048-tokens": {"tokens": 2048}},
    quick={"experts": 32, "layers": 1, "width": 64, "vocabulary": 256, "tokens": 32, "steps": 1},
)
