"""Models and text, which are the same for every system."""

import functools
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks.harness.job import Case

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "tiny"
QWEN_05B = {"layers": 24, "width": 896, "mlp": 4864, "vocabulary": 151936, "heads": 14, "kv_heads": 2}

transformers.logging.disable_progress_bar()


def decoder(
    kind: str, layers: int, width: int, mlp: int, vocabulary: int, heads: int = 4, kv_heads: int = 2, **more: Any
) -> Any:
    """A language model with random weights, such as a "llama" or "qwen2". By default its head is tied."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"tie_word_embeddings": True, "use_cache": False} | more)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def checkpointed(model: Any) -> Any:
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


@functools.cache
def download(name: str) -> tuple[str, list[int]]:
    """A model's folder, and Python's reference manual in its tokens."""
    from huggingface_hub import snapshot_download

    text = "\n".join(topics.values())
    if name == TINY:
        return name, list(text.encode())
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    return folder, transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"]


def pretrained(name: str) -> Any:
    """In bf16. `TINY` is a Llama of bytes, with random weights."""
    if name == TINY:
        return decoder("llama", layers=2, width=32, mlp=64, vocabulary=256).bfloat16()
    model = transformers.AutoModelForCausalLM.from_pretrained(download(name)[0], dtype=torch.bfloat16)
    # Loaded weights may be views of the mapped file, whose pages would stay resident for only some systems.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model.config.use_cache = False
    return model.train()


def text_batches(case: Case) -> torch.Tensor:
    """This rank's `batch` x `tokens` ids for the first step, and for `steps` more."""
    tokens, generator = torch.tensor(download(case.model)[1]), torch.Generator().manual_seed(dist.get_rank())
    starts = torch.randint(len(tokens) - case.tokens, (1 + case.steps, case.batch, 1), generator=generator)
    return tokens[starts + torch.arange(case.tokens)]


def random_batches(case: Case, seed: int) -> torch.Tensor:
    """One sequence of `tokens` ids for the first step, and for `steps` more."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(case.vocabulary, (1 + case.steps, 1, case.tokens), generator=generator)
