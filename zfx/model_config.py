"""Reads a Hugging Face model's config for the commands, and refuses one that would take too long to build."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from zfx.errors import OptionError

MAX_BYTES = 10_000_000
# transformers makes an object for each of these, some as soon as it reads the config.
MAX_COUNTS = {r"(n|num)_\w*layers?|(en|de)coder_layers": 1_000, r"num_labels": 100_000}
LONGEST_CAUSE = 1_000


def whole_cause(error: BaseException) -> str:
    """On one line, with the errors that led to it."""
    causes: list[str] = []
    link: BaseException | None = error
    while link is not None:
        text = " ".join(str(link).split())
        if not text or not any(text in cause for cause in causes):
            causes.append(f"{type(link).__name__}: {text}" if text else type(link).__name__)
        link = link.__cause__
    whole = " Caused by ".join(causes)
    return whole if len(whole) <= LONGEST_CAUSE else f"{whole[:LONGEST_CAUSE]}..."


def read_model_config(source: str) -> Any:
    """`source` is a file, a folder or a name on the hub. No remote code is run."""
    from transformers import AutoConfig

    path = Path(source)
    if path.is_dir():
        path /= "config.json"
        if not path.is_file():
            raise OptionError(f"The folder {source} has no config.json.")
    if not path.exists():
        if source.endswith(".json") or source.startswith((".", "/", "~")):
            raise OptionError(f"There is no file or folder {source}.")
        try:
            return AutoConfig.from_pretrained(source, trust_remote_code=False)
        except Exception as error:
            raise OptionError(f"Can't find the model {source} here or on the hub: {whole_cause(error)}") from error
    if not path.is_file():
        raise OptionError(f"{source} is a pipe or a device: save the config in a file, and pass that.")
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers reads plain UTF-8 only, and only from a file
            Path(folder, "config.json").write_text(json.dumps(_read_document(path)))
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except OptionError:
        raise
    except Exception as error:
        cause = whole_cause(error).replace(folder, source)
        raise OptionError(f"Can't read the config in {source}: {cause}") from error


def _read_document(path: Path) -> dict[str, Any]:
    def within_limits(entries: dict[str, Any]) -> dict[str, Any]:
        for key, value in entries.items():
            for pattern, limit in MAX_COUNTS.items():
                if isinstance(value, int) and re.fullmatch(pattern, key) and not 0 <= value <= limit:
                    raise OptionError(f"{key} in {path} is {value:,}: write a number from 0 to the limit of {limit:,}.")
        return entries

    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise OptionError(f"{path} is over 10 MB, the limit for a model's config: pass its config.json or its folder.")
    document = json.loads(raw, object_hook=within_limits)
    if not isinstance(document, dict) or "model_type" not in document:
        raise OptionError(f'Can\'t read the config in {path}: it must be a JSON object that has a "model_type".')
    return document
