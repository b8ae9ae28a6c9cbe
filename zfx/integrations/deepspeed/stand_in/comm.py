"""The calls of `deepspeed.comm` that differ from torch's."""

import os
from typing import Any

import torch.distributed as dist


def get_rank(group: Any = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else int(os.environ.get("RANK", 0))


def get_world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD
