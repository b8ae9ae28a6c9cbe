"""A DDP strategy for which each group of ranks that share a batch counts once, in samplers and in what is logged."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy


class GroupedStrategy(DDPStrategy):
    _group_size = 1
    _across_groups: Any = None
    """A process group of this rank and those at its place in the other groups."""

    def _form_groups(self, size: int) -> None:
        if size > 1 and size != self._group_size:
            places = [list(range(place, self.world_size, size)) for place in range(size)]
            self._across_groups, _ = dist.new_subgroups_by_enumeration(places, self._timeout)
        self._group_size = size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size // self._group_size, "rank": self.global_rank // self._group_size}

    def reduce(self, tensor: torch.Tensor, group: Any = None, reduce_op: Any = "mean") -> torch.Tensor:
        return super().reduce(tensor, self._once_for_each_batch(group), reduce_op)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return super().all_gather(tensor, self._once_for_each_batch(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every rank has a say, as in when to stop."""
        votes = super().reduce(torch.tensor(int(decision), device=self.root_device), reduce_op="sum")
        return bool(votes == self.world_size if all else votes)

    def _once_for_each_batch(self, group: Any) -> Any:
        return self._across_groups if self._group_size > 1 and group in (None, dist.group.WORLD) else group
