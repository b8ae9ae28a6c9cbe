"""One optimizer step: what the `squared_norm`, `grad_norm` and `update` nodes do."""

import functools
from dataclasses import dataclass, field

import torch

from zfx.ir.state import MOMENT_BLOCK, StateSpec
from zfx.ir.values import StreamName
from zfx.runtime.kernels import AdamRule, MuonRule, SgdRule, kernels_for
from zfx.runtime.memory.bucket_store import GradientStore
from zfx.runtime.memory.buffers import Buffer
from zfx.runtime.memory.moment_store import MomentStore
from zfx.runtime.model_store import ModelStore

Members = dict[int, dict[int, tuple[int, ...]]]
"""For each bucket and parameter group, the slots to update."""


@dataclass
class Scalars:
    """What the update kernel reads from memory rather than from its arguments."""

    control: torch.Tensor
    rates: torch.Tensor
    steps: torch.Tensor

    def to(self, device: torch.device) -> "Scalars":
        return Scalars(self.control.to(device), self.rates.to(device), self.steps.to(device))


@dataclass
class Measurement:
    store: ModelStore
    members: Members

    def squared_norm(self) -> torch.Tensor:
        store, device = self.store, self.store.device.torch_device
        chosen = [
            square
            for bucket, groups in self.members.items()
            for square in _squares(store.gradient(bucket), set().union(*groups.values()))
        ]
        totals = _total(chosen, device).repeat(2)
        if store.scaler is not None:
            # As they arrived, since clipping by value hides an infinity.
            reduced = (gradient for gradient in store.gradients() if gradient.reductions)
            totals[1] += _total([square for gradient in reduced for square in gradient.squares.values()], device)
        return totals


@dataclass
class Step(Measurement):
    rules: list[AdamRule | SgdRule | MuonRule]
    rates: torch.Tensor
    steps: torch.Tensor
    """How often each parameter of the model was updated, in the order of buckets and slots."""
    takes_part: torch.Tensor
    """Ones where `steps` is to be counted up."""
    first_slots: list[int]
    state: tuple[StateSpec, ...]
    moments: dict[int, MomentStore]
    max_norm: float | None
    other_squares: torch.Tensor | None
    """The squared norm of the optimizer's gradients outside this model."""
    may_run_on: bool = False
    """Whether every tensor through which the user can reach the state knows to wait."""
    norm: torch.Tensor | None = None
    _scalars: dict[torch.device, Scalars] = field(default_factory=dict)

    def grad_norm(self, totals: torch.Tensor) -> None:
        squares, overflowed = totals[0], ~totals[1].isfinite()
        others = self.other_squares
        self.norm = (squares if others is None else squares + others).sqrt()
        overflowed = overflowed if others is None else overflowed | ~others.isfinite()
        control = torch.ones(3, dtype=torch.float32, device=squares.device)
        if self.max_norm is not None:
            control[1] = (self.max_norm / (self.norm + 1e-6)).clamp(max=1.0)
        if self.store.scaler is None:
            control[2:].zero_()
            self.steps += self.takes_part
        else:
            control[2] = overflowed
            self.steps += self.takes_part * ~overflowed
            self.store.scaler.adjust(overflowed)
        steps = self.steps.clone() if self.may_run_on else self.steps  # The user may edit them meanwhile.
        self._scalars = {control.device: Scalars(control, self.rates, steps)}

    @property
    def control(self) -> torch.Tensor:
        return next(iter(self._scalars.values())).control

    def scalars_on(self, device: torch.device) -> Scalars:
        if device not in self._scalars:
            self._scalars[device] = next(iter(self._scalars.values())).to(device)
        return self._scalars[device]

    def moment(self, bucket: int, name: str) -> Buffer:
        return self.moments[bucket].buffer(next(spec for spec in self.state if spec.name == name))

    def update(
        self,
        bucket: int,
        master: Buffer,
        gradient: Buffer,
        moments: list[Buffer],
        weight: Buffer | None,
        on: StreamName,
    ) -> None:
        device, tables = master.tensor.device, self.store.states[bucket].tables
        scalars, left = self.scalars_on(device), set(range(len(tables.bucket.slots)))
        kept, first = self.moments[bucket], (moments[0].base or 0) if moments else 0
        bases = (master.base, gradient.base, master.base if weight is None else weight.base, first)
        floors = tuple(kept.floors[spec.name][first // MOMENT_BLOCK :] for spec in self.state if spec.is_quantized)
        kernels, stream = kernels_for(device), self.store.device.streams[on]
        for group, slots in self.members[bucket].items():
            if isinstance(rule := self.rules[group], MuonRule):
                continue
            left.difference_update(slots)
            stream.submit(
                functools.partial(
                    kernels.update,
                    rule,
                    kept.table(master.span, bases, slots),
                    master=master.tensor,
                    grad=gradient.tensor,
                    moments=tuple(moment.tensor for moment in moments),
                    weight=None if weight is None else weight.tensor,
                    steps=scalars.steps[self.first_slots[bucket] :],
                    lr=scalars.rates[group : group + 1],
                    control=scalars.control,
                    floors=floors,
                )
            )
        if weight is not None and left:
            # The target may be staging, which is copied as a whole.
            table = tables.table(master.span, master.base, weight.base, only=tuple(sorted(left)))
            stream.submit(functools.partial(kernels.combine, table, master.tensor, weight.tensor))


def _squares(gradient: GradientStore, slots: set[int]) -> list[torch.Tensor]:
    tables, buffer = gradient.state.tables, gradient.buffer
    assert buffer is not None
    # Every rank has a copy of a scalar, which counts once.
    counted = {index for index in slots if tables.bucket.slots[index].shape or tables.part == 0}
    if counted == gradient.used and not gradient.edited:
        return list(gradient.squares.values())
    square = torch.empty(1, dtype=torch.float32, device=buffer.tensor.device)
    table = tables.table(buffer.span, buffer.base, only=tuple(sorted(counted)))
    kernels_for(square.device).squared_norm(table, buffer.tensor, square)
    gradient.state.release_pages()
    return [square]


def _total(squares: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    total = torch.zeros((), dtype=torch.float32, device=device)
    for place in {torch.device("cpu"), device}:
        if terms := [square for square in squares if square.device == place]:
            total += torch.cat(terms).sum(dtype=torch.float64).to(device)
    return total
