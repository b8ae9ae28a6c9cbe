"""The `.grad` that a model's own forward sees. Its weights are whole there, so their gradients are too, in the
same dtype."""

from typing import TYPE_CHECKING

import torch

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters.full_tensor import gather_whole
from zfx.parameters.parts import is_sharded
from zfx.parameters.sharded import distribute_like

if TYPE_CHECKING:
    from zfx.engine.compiled_model import Engine


class WholeGradients:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._copies: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        """What was handed out, and this rank's rows as they were then. An edit through `.data` leaves no other mark."""

    def read(self, name: str) -> torch.Tensor | None:
        """All ranks must, if it is sharded."""
        engine = self.engine
        shard = engine.masters[name].grad
        if shard is not None and name not in self._copies:
            gradient = engine.store.states[engine.layout.places[name][0].index].gradient
            if gradient is not None and gradient.holds_local_sums and is_sharded(shard):
                raise ZfxError(
                    f"The model reads {name}.grad after a backward under no_sync(), when it is not yet summed over "
                    "ranks. Leave out no_sync(), or read the gradient outside forward, after the last backward."
                )
            if is_sharded(shard):
                engine.store.sync.together(f"the read of {name}.grad in forward")
            with torch.inference_mode(False), torch.no_grad():
                whole = gather_whole(shard, engine.world).to(engine.layout.places[name][0].dtype)
                self._copies[name] = (whole, self._rows(whole, name).clone())
        return None if shard is None else self._copies[name][0]

    def write(self, name: str, whole: torch.Tensor | None) -> None:
        self._copies.pop(name, None)
        master = self.engine.masters[name]
        with torch_private.without_torch_function():
            master.grad = (
                None if whole is None else distribute_like(whole.detach().to(master.device, master.dtype), master)
            )

    def write_back(self) -> None:
        """Passes on the edits that were made to the copies, and forgets them."""
        while self._copies:
            name, (whole, earlier) = self._copies.popitem()
            if not torch.equal(self._rows(whole, name), earlier):
                self.write(name, whole)

    def _rows(self, whole: torch.Tensor, name: str) -> torch.Tensor:
        with torch_private.without_torch_function():
            return torch_private.local_tensor(distribute_like(whole, self.engine.masters[name]))
