"""An Accelerator for which each group of ranks that share a batch counts as one process.

Scripts and Trainers divide their data, weigh their loss and gather their metrics by what the Accelerator tells them.
So they stay right under a context or tensor axis without knowing of it.
"""

import functools
import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader, IterableDataset

from zfx.errors import OptionError


class GroupedAccelerator(Accelerator):
    _group_size = 1

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // self._group_size

    @property
    def process_index(self) -> int:
        return self.state.process_index // self._group_size

    @property
    def is_last_process(self) -> bool:
        return self.state.process_index == self.state.num_processes - 1

    @property
    def _speaks_for_group(self) -> bool:
        return self.state.process_index % self._group_size == 0

    @property
    def dispatch_batches(self) -> bool | None:
        asked = super().dispatch_batches
        is_one_group = self._group_size > 1 and self.num_processes == 1  # It has nobody to dispatch to.
        return False if is_one_group else asked

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        if self._group_size == 1 or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        is_stream = isinstance(data_loader.dataset, IterableDataset)
        if self.dispatch_batches or (self.dispatch_batches is None and is_stream):
            raise OptionError(
                "dispatch_batches, the default for an IterableDataset, gives each rank a batch of its own, but a "
                "context or tensor axis shares one. Set dispatch_batches=False in the DataLoaderConfiguration, or in "
                "a Trainer's accelerator_config."
            )
        seed = data_loader.worker_init_fn
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:  # A Trainer's workers may draw masks.
            data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self.num_processes == 1:  # accelerate makes the ranks shuffle alike only where it splits the data.
            loader.rng_types = [*loader.rng_types, "torch"]
        return loader

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self._group_size > 1 and prepared is not scheduler and prepared.step_with_optimizer:
            prepared = self._schedulers[-1] = _Scheduler(prepared, 1 if self.split_batches else self.num_processes)
        return prepared

    def gather(self, tensor: Any) -> Any:
        def from_each_group(gathered: torch.Tensor) -> torch.Tensor:
            shape = (self.num_processes, self._group_size, len(gathered) // self.state.num_processes)
            return gathered.unflatten(0, shape)[:, 0].flatten(0, 1)

        gathered = super().gather(tensor)
        return gathered if self._group_size == 1 else recursively_apply(from_each_group, gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not self._speaks_for_group and (use_gather_object or not _has_only_tensors(input_data)):
            input_data, use_gather_object = [], True
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction == "sum" and not self._speaks_for_group:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def check_trigger(self) -> bool:
        """Any rank may have set it."""
        size, self._group_size = self._group_size, 1
        try:
            return super().check_trigger()
        finally:
            self._group_size = size


class _Scheduler(AcceleratedScheduler):
    """accelerate's takes a step for each rank, where it means one for each batch that the update consumed."""

    def __init__(self, prepared: AcceleratedScheduler, batches: int) -> None:
        super().__init__(prepared.scheduler, prepared.optimizers, split_batches=True)
        self._batches = batches

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._batches if self.gradient_state.sync_gradients else 1):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", math.inf):  # OneCycleLR would raise.
                super().step(*args, **kwargs)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
