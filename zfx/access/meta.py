"""Gives values to a model that was built on the meta device.

Its own initialisers run on the sharded weights, so one weight at a time is whole. Tensors start out as NaN, or as
another value that no initialiser gives, so that those left without a value are found.
"""

import inspect
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zfx import torch_private
from zfx.access.block_edits import listed
from zfx.access.pages import release_module, release_pages
from zfx.capture.interception import Entry
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.parameters.full_tensor import mark_edited, scatter_whole

logger = logging.getLogger("zfx")
UNSET_BYTE = 0xA5


def initialize(engine: Engine, on_meta: set[str]) -> None:
    model = engine.model
    _materialize_buffers(engine)
    tensors = _local_tensors(engine)
    # An initialiser covers its whole module, including the tensors that have values already.
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name not in on_meta}
    for name in on_meta:
        _unset(tensors[name])
        release_pages(engine, [name])
    without_values = {id(tensor) for name, tensor in _tensors(engine).items() if name in on_meta}
    needy = {m for m in model.modules() if any(id(t) in without_values for t in (*m.parameters(), *m.buffers()))}
    with torch.no_grad():
        for module, _ in _children_first(model, None, set()):
            for name in ("reset_parameters", "_reset_parameters") if module in needy else ():
                if (reset := _method(module, name, 0)) is not None:
                    reset()
                    break
            release_module(engine, module)
        for module, initializer in _children_first(model, None, set()):
            if module in needy and (own := _method(module, "_init_weights", 0)) is not None:
                own()
            elif module in needy and initializer is not None:
                initializer(module)
            release_module(engine, module)
    _materialize_buffers(engine)
    tensors = _local_tensors(engine)
    for name in on_meta & set(_needing_arguments(model)):
        _unset(tensors[name])
        release_pages(engine, [name])
    for name, values in kept.items():
        tensors[name].copy_(values)
        release_pages(engine, [name])
    for name, buffer in model.named_buffers():
        if name in on_meta:
            scatter_whole(buffer, buffer, engine.world)
    for master in engine.masters.values():
        mark_edited(master)
    engine.settle()
    if unset := _still_unset(engine, on_meta):
        logger.warning(_complaint(unset))
        engine.interception.handler = _AwaitingValues(engine, set(unset))


def _tensors(engine: Engine) -> dict[str, torch.Tensor]:
    return engine.masters | dict(engine.model.named_buffers())


def _local_tensors(engine: Engine) -> dict[str, torch.Tensor]:
    with torch_private.without_torch_function():
        return {name: torch_private.local_tensor(tensor).detach() for name, tensor in _tensors(engine).items()}


def _materialize_buffers(engine: Engine) -> None:
    placed: dict[torch.Tensor, torch.Tensor] = {}
    for name, buffer in list(engine.model.named_buffers(remove_duplicate=False)):
        if buffer.device != engine.device:
            if buffer not in placed and buffer.is_meta:
                placed[buffer] = _unset(torch.empty(buffer.shape, dtype=buffer.dtype, device=engine.device))
            elif buffer not in placed:
                placed[buffer] = buffer.to(engine.device)
            owner, _, attribute = name.rpartition(".")
            setattr(engine.model.get_submodule(owner), attribute, placed[buffer])


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8).view(-1, tensor.itemsize)


def _unset(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    _bytes_of(tensor).fill_(UNSET_BYTE)
    return tensor


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    marked = (_bytes_of(tensor) == UNSET_BYTE).all(1)
    # In a narrow integer the mark is also an ordinary value.
    return bool(marked.any() if tensor.itemsize > 2 or tensor.dtype is torch.bool else marked.all() & marked.any())


def _still_unset(engine: Engine, names: set[str]) -> list[str]:
    engine.world.sync.together("the check that all weights have values")
    tensors = _local_tensors(engine)
    own = set()
    for name in names & tensors.keys():
        if _is_unset(tensors[name]):
            own.add(name)
        release_pages(engine, [name])
    anywhere = set().union(*engine.world.sync.exchange(own, "the check that all weights have values"))
    return [name for name in tensors if name in anywhere]


def _method(module: torch.nn.Module, name: str, arguments: int) -> Callable[..., Any] | None:
    """Only the class's own, since wrappers forward unknown attributes to the model within."""
    if not callable(getattr(type(module), name, None)):
        return None
    method = getattr(module, name)
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    return method


def _children_first(module: torch.nn.Module, initializer: Any, seen: set[int]) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Each module, with the `_init_weights(module)` of the nearest module around it that has one."""
    if id(module) not in seen:
        seen.add(id(module))
        initializer = _method(module, "_init_weights", 1) or initializer
        for child in module.children():
            yield from _children_first(child, initializer, seen)
        yield module, initializer


def _needing_arguments(model: torch.nn.Module) -> Iterator[str]:
    """Weights such as an adapter's `lora_B`, whose `reset_lora_parameters` takes settings that zfx can't know."""
    for prefix, module in model.named_modules():
        for method in dir(type(module)):
            if (match := re.fullmatch(r"reset_(\w+)_parameters", method)) and _method(module, method, 0) is None:
                names = (name for name, _ in module.named_parameters() if name.startswith(f"{match[1]}_"))
                yield from (f"{prefix}.{name}".lstrip(".") for name in names)


def _complaint(names: list[str]) -> str:
    return (
        f"No initialiser gave values to {listed(names)}, from the meta device. Load or set them before the model runs, "
        "or give their module a reset_parameters() that does."
    )


class _AwaitingValues:
    """The handler until a checkpoint, or the user, has supplied what the initialisers didn't."""

    def __init__(self, engine: Engine, unset: set[str]) -> None:
        self.engine, self.unset = engine, unset

    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.engine.lend(parameter)

    def call(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.unset and (unset := _still_unset(self.engine, self.unset)):
            raise ZfxError(_complaint(unset))
        self.unset = set()
        if self.engine.interception.handler is self:
            self.engine.interception.handler = self.engine
        return self.engine.call(entry, args, kwargs)
