"""State on disk stays resident once it has been touched, until its pages are released."""

from collections.abc import Iterable

import torch

from zfx import torch_private
from zfx.engine.compiled_model import Engine


def release_pages(engine: Engine, names: Iterable[str | None]) -> None:
    for index in {engine.layout.places[name][0].index for name in names if name in engine.masters and name}:
        engine.store.states[index].release_pages()


def release_module(engine: Engine, module: torch.nn.Module, *_: object) -> None:
    """Covers the module's own parameters, and not its children's."""
    masters = dict.values(torch_private.parameter_dict(module))
    release_pages(engine, (engine.weights.names.get(id(master)) for master in masters))
