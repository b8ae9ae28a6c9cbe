"""What a parameter needs of the model that it belongs to."""

from typing import Any, Protocol

import torch


class OutsideUse(Protocol):
    """Serves code that uses parameters outside the model's forward."""

    def stand_ins(self, masters: list[Any], func: Any, args: tuple, kwargs: dict[str, Any]) -> dict[int, torch.Tensor]:
        """What an op gets in the place of these masters and of other operands, by their ids."""

    def catch(self, master: Any, gradient: torch.Tensor) -> None:
        """Takes what autograd would have added to `.grad`."""


class Stages(Protocol):
    """The pipeline of which a model is one stage."""

    def total_norm(self, own: torch.Tensor, order: float, owners: list[Any]) -> torch.Tensor:
        """`own` is the norm of the gradients of `owners`. All ranks of all stages call it."""


class Owner(Protocol):
    @property
    def pipeline(self) -> Stages | None: ...

    @property
    def outside(self) -> OutsideUse: ...

    def follow_edit(self, masters: list[Any], is_mirrored: bool) -> None:
        """Comes after an elementwise edit."""
