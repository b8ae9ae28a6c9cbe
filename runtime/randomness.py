"""Runs code again with the random numbers that it drew before."""

from collections.abc import Callable
from typing import Any

import torch

RandomState = dict[torch.Generator, torch.Tensor]


def random_state(device: str | torch.device) -> RandomState:
    """A foreign GPU kernel may take its seed from the host's generator, so that is always included."""
    place = torch.device(device)
    on_device = [torch.cuda.default_generators[place.index]] if place.type == "cuda" else []
    return {generator: generator.get_state() for generator in (torch.default_generator, *on_device)}


def replay(recorded: RandomState, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Leaves the generators as they were."""
    current = {generator: generator.get_state() for generator in recorded}
    for generator, state in recorded.items():
        generator.set_state(state)
    try:
        return function(*args, **kwargs)
    finally:
        for generator, state in current.items():
            generator.set_state(state)
