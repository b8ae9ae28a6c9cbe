"""What the demo trains, and on what: the built-in transformer or a Hugging Face model, and tokenized text."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from zfx.cli.demo.transformer import ByteTransformer
from zfx.errors import OptionError
from zfx.model_config import read_model_config


@dataclass(frozen=True)
class Task:
    model: str | None  # a Hugging Face name or folder, or None for the built-in transformer
    tokens: np.ndarray
    rows: int
    length: int
    learning_rate: float
    default_steps: int

    def __post_init__(self) -> None:
        if len(self.tokens) < self.length:
            raise OptionError(
                f"the text has {len(self.tokens)} tokens, and one sequence takes {self.length}. "
                "Give --data a longer file."
            )

    def build_model(self) -> torch.nn.Module:
        """The same weights at every call."""
        torch.manual_seed(0)
        if self.model is None:
            return ByteTransformer(self.length)
        with loading(self.model) as transformers:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.model)
        model.config.use_cache = False
        return model.train()

    def batches(self, rank: int) -> Iterator[torch.Tensor]:
        generator = np.random.default_rng(rank)
        while True:
            starts = generator.integers(len(self.tokens) - self.length + 1, size=(self.rows, 1))
            yield torch.from_numpy(self.tokens[starts + np.arange(self.length)]).long()

    def loss(self, model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        if self.model is None:
            return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        return model(input_ids=tokens, labels=tokens).loss


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise OptionError(f"can't read {path}: {error.strerror}. Give --data a text file.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{path} is not UTF-8 text (at byte {error.start}). Give --data a text file.") from error
    if not text.strip():
        raise OptionError(f"{path} is empty. Give --data a file with text in it.")
    return text


def built_in_task(text: str) -> Task:
    tokens = np.frombuffer(text.encode(), np.uint8)
    return Task(None, tokens, rows=4, length=64, learning_rate=1e-3, default_steps=60)


def hugging_face_task(name: str, text: str) -> Task:
    with loading(name) as transformers:
        if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
            raise ValueError("there is no such folder")
        config = read_model_config(name)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"a {config.model_type} model doesn't predict the next token")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer")
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int32)
    length = min(128, getattr(config, "max_position_embeddings", None) or 128)
    return Task(name, tokens, rows=2, length=length, learning_rate=1e-4, default_steps=20)


@contextlib.contextmanager
def loading(name: str) -> Iterator[Any]:
    """Gives the transformers module, and turns a failure to load `name` into an error for the user."""
    try:
        import transformers
    except ImportError as error:
        raise OptionError("--model needs transformers. Install it, or zfx's `hf` extra.") from error
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub, JSON, tokenizers and safetensors each raise their own kinds
        raise OptionError(
            f"can't load the model {name!r}: {str(error).strip()}\n"
            "Give --model the name or folder of a Hugging Face causal language model, with weights and tokenizer."
        ) from error
