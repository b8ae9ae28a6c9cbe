"""Each architecture of transformers is built tiny from its config, and trains unmodified for 3 steps in fp32 at stage
3. Text has padding masks, and lengths that differ between steps and ranks. Losses and final weights must match plain
PyTorch's, or the table shows a failure.
"""

import functools
import re

import torch

from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import markdown
from tests import architectures
from tests.training import check_parity, opaque_regions, traces_made

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SEQ2SEQ = {
    "vocab_size": architectures.VOCABULARY,
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
VISION = architectures.MODELS["vit"][1]
DECODERS = {
    **{
        name: {"head_dim": 8}
        for name in ["mistral", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "olmo", "olmo2"]
    },
    **{
        name: {}
        for name in ["granite", "cohere", "stablelm", "starcoder2", "smollm3", "gpt_neox", "bloom", "gpt_bigcode"]
    },
    "gptj": {"rotary_dim": 4},
    "falcon": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mamba": {"state_size": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "olmoe": EXPERTS,
}
MODELS = {
    **{name: ("CausalLM", architectures.DECODER | more) for name, more in DECODERS.items()},
    **dict.fromkeys(
        ["roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet", "modernbert"],
        ("MaskedLM", architectures.SMALL),
    ),
    **dict.fromkeys(["bart", "pegasus"], ("Seq2SeqLM", SEQ2SEQ)),
    "mt5": architectures.MODELS["t5"],
    "deit": ("ImageClassification", VISION | {"architectures": ["DeiTForImageClassification"]}),
    **dict.fromkeys(["beit", "dinov2"], ("ImageClassification", VISION)),
    "swin": (
        "ImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "convnext": ("ImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "regnet": (
        "ImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    ),
}


def measure(name: str, case: Case) -> Figures:
    task, settings = MODELS[name]
    make_model = functools.partial(architectures.build, name, task, **settings)

    def make_batch(generator: torch.Generator, step: int, rank: int) -> dict[str, torch.Tensor]:
        if task == "ImageClassification":
            return architectures.images(generator)
        return architectures.text(generator, length=7 + rank + 2 * step)

    optimizer = ("SGD", {"lr": 0.01})
    model = check_parity(
        make_model, make_batch, architectures.loss, stage=3, steps=3, optimizer=optimizer, buffers=False, tolerance=1e-4
    )
    causes = {
        f"`{re.sub(r'[0-9]+', 'N', module) or 'root'}` {cause.reason}"
        for module, cause in opaque_regions(model).items()
    }
    return {"capture": "; ".join(sorted(causes)) or f"one graph; traces: {traces_made(model)}"}


def report(runs: Results) -> list:
    groups: dict[str, list[str]] = {}
    for run in runs:
        outcome = f"FAILED: {run.error[:100]}" if run.error else run.samples("capture")[0]
        groups.setdefault(outcome, []).append(run.system)
    return [markdown(["capture", "architectures"], ([key, ", ".join(sorted(names))] for key, names in groups.items()))]


JOB = Job(measure, report, {"systems": list(MODELS)}, quick={"systems": ["phi", "regnet"]}, shared=True)
