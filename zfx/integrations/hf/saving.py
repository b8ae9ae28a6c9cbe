"""Lets a Trainer's own code write a compiled model, as if it had never been sharded."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from zfx.capture.interception import Untouched
from zfx.engine.compiled_model import Engine
from zfx.parameters.full_tensor import gather_whole
from zfx.runtime.interrupts import Hold


class _WholeWeights(Untouched, dict[int, torch.Tensor]):
    def lend(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.get(id(parameter), parameter)


@contextlib.contextmanager
def whole_on_writers(engine: Engine, dtypes: Mapping[str, torch.dtype], writes: bool) -> Iterator[None]:
    """Within the block, a rank that `writes` sees whole weights on the host. All ranks enter, and share any error."""
    engine.store.check_health()
    with Hold():
        engine.world.sync.together("trainer.save_model, which gathers weights from every rank")
        wholes = _WholeWeights()
        for name, master in engine.masters.items():
            whole = gather_whole(master, engine.world)
            if writes:
                dtype = dtypes[name] if whole.is_floating_point() else whole.dtype
                wholes[id(master)] = torch.nn.Parameter(whole.to("cpu", dtype), master.requires_grad)
            engine.store.states[engine.layout.places[name][0].index].release_pages()
        with engine.world.all_or_none("trainer.save_model"), engine.interception.handled_by(wholes):
            yield
