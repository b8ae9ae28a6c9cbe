"""`zfx.plan` for an A100 against `torch.cuda.max_memory_allocated()` in a Llama's third step, as rank 0 of `world_size`
at stage 3 with checkpointing. On the stub driver the allocator is real and the device's memory is apart from the
host's, so offload can be checked. No kernel runs.
"""

import torch

import zfx
from benchmarks.harness import models
from benchmarks.harness.job import Case, Figures, Job, needs_stub
from benchmarks.harness.measure import peak_memory, reset_peak
from benchmarks.jobs.peaks import report
from tests.cuda.jobs import Training, llama, rank_0_of

OFFLOAD = {"offload_activations": "cpu", "offload_optimizer": "cpu"}
VARIANTS = {"tiled": {}, "tiled-offloaded": OFFLOAD, "tiled-offloaded-fused": OFFLOAD | {"fuse": True}}


def measure(variant: str, case: Case) -> Figures:
    model = models.checkpointed(llama(case.layers, case.width, vocab_size=case.vocabulary, use_cache=False))
    options, tokens = {"stage": 3, "precision": "bf16"} | VARIANTS[variant], torch.ones(1, case.tokens).long()
    inputs = dict.fromkeys(("input_ids", "labels"), tokens)
    planned = zfx.plan(model, inputs, world_size=case.world_size, device="a100", **options).peak_bytes
    with rank_0_of(case.world_size):
        batch = dict.fromkeys(inputs, tokens.cuda())
        job = Training(model, **options).warm_up(batch, steps=2)
        reset_peak("cuda")
        job.step(batch)
        return {"planned_bytes": planned, "measured_bytes": peak_memory("cuda")}


JOB = Job(
    measure,
    report,
    {"systems": list(VARIANTS), "device": "cuda", "ranks": 0, "world_size": 8}
    | {"layers": 4, "width": 512, "vocabulary": 8192, "tokens": 32768},
    quick={"systems": ["tiled-offloaded"], "layers": 1, "tokens": 256},
    prepare=needs_stub,
)
