"""`generate`, as one call of a compiled model."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from typing import Any, Protocol, runtime_checkable

import torch

from zfx.engine.compiled_model import Engine
from zfx.engine.decoding import Decoding

STATE_BYTES = 16
"""For a trained element: its master, gradient and two moments."""
SHARE_FOR_WEIGHTS = 0.5
"""Of the memory that the state leaves. The rest is for the cache and activations."""


@runtime_checkable
class Block(Protocol):
    """A `zfx.gathered` block that is open."""

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Takes in its edits, and leaves the model to the handler before it."""

    def nbytes(self) -> int: ...

    def whole_buckets(self) -> dict[int, torch.Tensor]:
        """Those that it holds as a gather would give them now."""


def rank_memory(engine: Engine) -> int:
    """The least that any rank has. All ranks call it."""
    if engine.device.type == "cuda":
        own = torch.cuda.get_device_properties(engine.device).total_memory
    else:
        own = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(engine.world.sync.exchange(engine.options.memory_budget or own, "zfx.compile"))


def _weights_fit(engine: Engine, memory: int, given: Collection[int]) -> bool:
    """Ranks must decide alike, since transformers makes them meet at each token. So it doesn't ask what is free."""
    buckets = engine.layout.buckets
    missing = [s.bucket for s in engine.store.states if not s.keeps_weights_whole and s.bucket.index not in given]
    whole = sum(bucket.whole_numel * bucket.dtype.itemsize for bucket in missing)
    state = sum(bucket.shard_numel * (bucket.dtype.itemsize + STATE_BYTES * bucket.trainable) for bucket in buckets)
    return not missing or (not engine.options.offload_params and whole <= SHARE_FOR_WEIGHTS * (memory - state))


def as_one_call(engine: Engine, generate: Callable[..., Any], memory: int) -> Callable[..., Any]:
    """Decoding changes a cache at every token, so it isn't traced. A rank that stops early helps the others finish."""

    def decode(blocks: list[Block], call_scope: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = {index: whole for block in blocks for index, whole in block.whole_buckets().items()}
        if not _weights_fit(engine, memory - sum(block.nbytes() for block in blocks), given):
            return generate(*args, **kwargs)
        engine.gatherer.keep_all(given)
        handler = engine.interception.handler
        with engine.interception.handled_by(Decoding(engine) if handler is engine else handler):
            return generate(*args, **kwargs)

    @functools.wraps(generate)
    def run(*args: Any, **kwargs: Any) -> Any:
        if engine.call_scope is not None:
            return generate(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            blocks: list[Block] = []
            while isinstance(block := engine.interception.handler, Block):
                stack.enter_context(block.aside())
                blocks.append(block)
            return engine.enter(functools.partial(decode, blocks), args, kwargs, traces=False)

    return run
