"""`generate`, as one call of a compiled model."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from zfx.engine.compiled_model import Engine

STATE_BYTES = 16
"""For a trained element: its master, gradient and two moments."""
SHARE_FOR_WEIGHTS = 0.5
"""Of the memory that the state leaves. The rest is for the cache and activations."""


def rank_memory(engine: Engine) -> int:
    """The least that any rank has. All ranks call it."""
    if engine.device.type == "cuda":
        own = torch.cuda.get_device_properties(engine.device).total_memory
    else:
        own = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(engine.world.sync.exchange(engine.options.memory_budget or own, "zfx.compile"))


def _weights_fit(engine: Engine, memory: int) -> bool:
    """Ranks must decide alike, since transformers makes them meet at each token. So it doesn't ask what is free."""
    buckets = engine.layout.buckets
    whole = sum(bucket.whole_numel * bucket.dtype.itemsize for bucket in buckets)
    state = sum(bucket.shard_numel * (bucket.dtype.itemsize + STATE_BYTES * bucket.trainable) for bucket in buckets)
    if engine.interception.handler is not engine:  # A gathered block has fp32 copies.
        state += sum(4 * bucket.whole_numel for bucket in buckets)
    return not engine.options.offload_params and whole <= SHARE_FOR_WEIGHTS * (memory - state)


def as_one_call(engine: Engine, generate: Callable[..., Any], memory: int) -> Callable[..., Any]:
    """Decoding changes a cache at every token, so it isn't traced. A rank that stops early helps the others finish."""

    def decode(call_scope: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if engine.shards_weights and _weights_fit(engine, memory):
            engine.gatherer.keep_all()
        return generate(*args, **kwargs)

    @functools.wraps(generate)
    def run(*args: Any, **kwargs: Any) -> Any:
        if engine.call_scope is not None:
            return generate(*args, **kwargs)
        return engine.enter(decode, args, kwargs, traces=False)

    return run
