"""What a DeepSpeed config says about a job's memory."""

import logging
from typing import Any

from zfx.errors import OptionError
from zfx.integrations.deepspeed.config import Config, read_config
from zfx.integrations.deepspeed.document import load_document
from zfx.integrations.deepspeed.entries import Entries
from zfx.integrations.deepspeed.values import AUTO, is_auto

ZERO = "zero_optimization"


class DeepSpeedJob:
    """The flags stand in for the Trainer that would resolve each "auto"."""

    def __init__(self, path: str, ranks: int, batch: int | None, precision: str | None, hidden: int | None) -> None:
        document = load_document(path)
        entries = Entries(document, path)
        switches = {name: entries.peek(f"{name}.enabled") for name in ("bf16", "fp16")}
        enabled = [name for name, switch in switches.items() if switch is True]
        is_open = [name for name, switch in switches.items() if switch == AUTO]
        precision = precision or next(iter(enabled + is_open), "fp32")
        if switches.get(precision) is False or (enabled and precision not in enabled):
            raise OptionError(f"--precision {precision} contradicts {path}: leave the flag out, or change the config.")
        self._ranks, self._trainer = ranks, {"hidden_size": hidden} | {name: name == precision for name in switches}
        self._document = {key: value if key == ZERO else _without_auto(value) for key, value in document.items()}
        self._document.pop("scheduler", None)  # It takes no memory, and its step counts are the script's.
        if batch is not None:
            self._document["train_micro_batch_size_per_gpu"] = batch
            if self._document.get("train_batch_size") is not None:
                self._document.pop("gradient_accumulation_steps", None)
        self.config = self._read(self._document)

    @property
    def optimizer(self) -> str | None:
        recipe = self.config.optimizer
        if recipe is None:
            return None
        if recipe.arguments.get("momentum"):
            return "sgd-momentum"
        return "amsgrad" if recipe.arguments.get("amsgrad") else recipe.name.lower()

    def options_at(self, stage: int | str) -> dict[str, Any]:
        """Some keys take effect only from a certain stage."""
        section = self._document.get(ZERO)
        logger = logging.getLogger("zfx")
        was_disabled, logger.disabled = logger.disabled, True  # Its warnings were given at the first reading.
        try:
            changed = (section if isinstance(section, dict) else {}) | {"stage": stage}
            return self._read(self._document | {ZERO: changed}).compile_options()
        finally:
            logger.disabled = was_disabled

    def _read(self, document: dict[str, Any]) -> Config:
        return read_config(document, world_size=self._ranks, trainer=self._trainer)


def as_config_keys(options: dict[str, Any]) -> dict[str, Any]:
    """The keys that ask for these options of `zfx.compile`."""
    sections = {"offload_optimizer": "offload_optimizer", "offload_params": "offload_param"}
    zero = {"stage": options["stage"]} if "stage" in options else {}
    zero |= {section: {"device": options[name]} for name, section in sections.items() if name in options}
    own = {name: options[name] for name in ("fuse", "memory_budget") if name in options}
    return {key: section for key, section in ((ZERO, zero), ("zfx", own)) if section}


def _without_auto(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_auto(item) for key, item in value.items()}
    return None if is_auto(value) else value
