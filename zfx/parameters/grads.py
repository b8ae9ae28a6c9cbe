"""The `.grad` attributes through which users see, edit and clear a bucket's gradient."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from zfx import torch_private
from zfx.errors import ZfxError
from zfx.parameters.mirrors import versions
from zfx.parameters.sharded import Wrapper, distribute_like
from zfx.runtime.memory.bucket_store import GradientStore

if TYPE_CHECKING:
    from zfx.parameters.bucket import BucketState


class Gradient(GradientStore):
    """From a backward's first reduction until its end, `.grad` is withheld, since it is being written."""

    state: "BucketState"

    def __init__(self, state: "BucketState") -> None:
        super().__init__(state)
        self._applied: set[int] = set()
        self._shown: list[Any] = [None] * len(state.parameters)
        self._versions = versions(self._shown)

    def apply(self, index: int) -> bool:
        """Notes that a slot's weight was edited. Gives whether that goes for all that have a gradient."""
        self._applied.add(index)
        return bool(self.used) and self._applied >= self.used

    def shown(self) -> list[Any]:
        return [shown for shown in self._shown if shown is not None]

    def clear(self) -> None:
        super().clear()
        self._shown = [None] * len(self._shown)
        self._versions = versions(self._shown)

    def follow_user(self) -> None:
        """Takes in whatever was done to `.grad` since it was last shown."""
        if self.is_open:
            return
        with torch_private.without_torch_function():
            gradients = [parameter.grad for parameter in self.state.parameters]
        if all(gradient is None for gradient in gradients):
            if self.used:
                self.clear()
            return
        is_ours = [gradient is shown for gradient, shown in zip(gradients, self._shown, strict=True)]
        if all(is_ours) and versions(gradients) == self._versions:
            return
        if self.holds_local_sums:
            self._drop_local_sums(gradients)
        buffer = self._allocate()
        for index, stays in enumerate(is_ours):
            if not stays:
                self._let_go(index)
        with torch.no_grad():
            for index, gradient in enumerate(gradients):
                if not is_ours[index] or not self.used:
                    rows = self.state.tables.view(buffer, index, buffer.tensor)
                    rows.zero_() if gradient is None else rows.copy_(self._rows_of(gradient, index))
        self.used = {index for index, gradient in enumerate(gradients) if gradient is not None}
        self.edited = True
        self._show()

    def _let_go(self, index: int) -> None:
        """Whoever still holds a `.grad` that was cleared or replaced gets a copy, since its rows will be reused."""
        if self._shown[index] is None:
            return
        earlier, self._shown[index] = weakref.ref(self._shown[index]), None
        if (held := earlier()) is not None:
            with torch.inference_mode(False), torch.no_grad(), torch_private.without_torch_function():
                rows = torch_private.local_tensor(held)
                rows.set_(rows.clone())  # type: ignore[call-overload]

    def _drop_local_sums(self, gradients: list[Any]) -> None:
        if any(torch_private.local_tensor(gradient).any() for gradient in gradients if gradient is not None):
            if self.state.bucket.ways == 1:
                return  # A rank sees all of its local sums, so an edit means what it does under DDP.
            raise ZfxError(
                f"Gradients of {self.state.bucket.label} were edited after a backward under no_sync(), when they are "
                "not yet summed over ranks. Run the last backward outside no_sync() first."
            )
        self.holds_local_sums = False

    def _rows_of(self, gradient: torch.Tensor, index: int) -> torch.Tensor:
        with torch_private.without_torch_function():
            return torch_private.local_tensor(distribute_like(gradient, self.state.parameters[index]))

    def prepare(self) -> None:
        self.follow_user()
        super().prepare()

    def open(self, used: set[int], is_counted: bool) -> None:
        was_open = self.is_open
        super().open(used, is_counted)
        self._applied = set()
        if not was_open and not self.overwrites:
            with torch_private.without_torch_function():
                for parameter in self.state.parameters:
                    parameter.grad = None

    def close(self) -> None:
        """Shows the gradients, once all reductions are complete."""
        if not self.is_open:
            return
        self.is_open = False
        buffer = self._allocate()
        with torch_private.without_torch_function():
            for index, parameter in enumerate(self.state.parameters):
                # Something was assigned to it during backward.
                if parameter.grad is not None:
                    with torch.no_grad():
                        self.state.tables.view(buffer, index, buffer.tensor).add_(self._rows_of(parameter.grad, index))
                    self.used.add(index)
                    self.edited = True
        self._show() if self.used else self.clear()

    def _show(self) -> None:
        if not self.used:
            return
        if any(self._shown[index] is None for index in self.used):
            views = self.state.views(self._allocate(), Wrapper.gradient)
            self._shown = [view if shown is None else shown for view, shown in zip(views, self._shown, strict=True)]
        self._shown = [shown if index in self.used else None for index, shown in enumerate(self._shown)]
        with torch_private.without_torch_function():
            for parameter, shown in zip(self.state.parameters, self._shown, strict=True):
                parameter.grad = shown
        self._versions = versions(self._shown)
