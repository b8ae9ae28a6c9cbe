"""DeepSpeed's small helpers."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from zfx.integrations.deepspeed.document import ConfigError
from zfx.integrations.deepspeed.stand_in import VERSION
from zfx.integrations.deepspeed.stand_in.accelerator import get_accelerator
from zfx.integrations.deepspeed.stand_in.comm import get_rank
from zfx.integrations.deepspeed.weights import working_copies
from zfx.options import readable_size

__version__ = version = VERSION
DeepSpeedConfigError = ConfigError
clone_tensors_for_torch_save = working_copies

logger = logging.getLogger("DeepSpeed")
"""Not zfx's own, whose warnings must show whatever level a Trainer sets here."""


def log_dist(message: str, ranks: list[int] | None = None, level: int = logging.INFO) -> None:
    if ranks and {-1, get_rank()} & set(ranks):
        logger.log(level, "[Rank %d] %s", get_rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and get_rank() == 0:
        now, peak = get_accelerator().memory_allocated(), get_accelerator().max_memory_allocated()
        print(f"{message}: {readable_size(now)} allocated, {readable_size(peak)} at most", flush=True)


@contextlib.contextmanager
def OnDevice(dtype: torch.dtype, device: str = "meta", enabled: bool = True) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype if enabled else before)
    try:
        with torch.device(device) if enabled else contextlib.nullcontext():
            yield
    finally:
        torch.set_default_dtype(before)


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        with contextlib.suppress(StopIteration):
            return next(self._batches)
        self._batches = iter(self.loader)
        return next(self._batches)
