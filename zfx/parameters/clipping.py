"""Makes `clip_grad_norm_` on a pipeline's stage mean what it does on the whole model."""

from typing import Any

import torch

from zfx import torch_private
from zfx.parameters.tensors import GuardedShard, Whole, wholes_of


def over_all_stages(operand: Any, norm: torch.Tensor) -> torch.Tensor:
    """Comes after a norm. torch takes that of each gradient, and then the total, which alone is replaced.

    `get_total_norm` is left as it is, since scripts for other libraries sum its result over the stages themselves.
    """
    if isinstance(operand, GuardedShard) or (clip := torch_private.running_clip()) is None:
        return norm
    parameters, order = clip
    owners = list(dict.fromkeys(p.zfx_engine for p in parameters if hasattr(p, "zfx_engine")))
    if (pipeline := next((owner.pipeline for owner in owners if owner.pipeline is not None), None)) is None:
        return norm
    total = pipeline.total_norm(wholes_of([norm], "clip_grad_norm_").get(id(norm), norm), order, owners)
    total.__class__ = Whole
    return total
