"""One training job, small enough to simulate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from zfx.errors import OptionError, ZfxError
from zfx.ir.layout import describe_parameters, plan_layout
from zfx.ir.setting import Accumulation, Setting, Strategy
from zfx.options import Options
from zfx.pipeline import OPTIONAL
from zfx.testing.optimizers import OPTIMIZERS

BATCHES = ("same", "retraced", "symbolic")


class CheckFailure(ZfxError, AssertionError):
    """A graph didn't do what plain PyTorch or the ZeRO formulas say."""


def loss_in(result: Any) -> torch.Tensor:
    if isinstance(result, Mapping):
        return result["loss"]
    return result[0] if isinstance(result, tuple | list) else result


@dataclass(frozen=True, repr=False)
class Case:
    """One job for `check`: a plain model on the CPU, and how to train it.

    `inputs(generator, rows)` makes the arguments of a batch, and `loss` turns the model's result into a scalar.
    `options` are the keywords of `zfx.compile`, `strategy` fixes what a memory budget might choose, and `without` names
    optional passes to leave out. With `batches="retraced"` or `"symbolic"`, odd ranks get a larger batch.
    """

    model: torch.nn.Module
    """A plain model on the CPU. It is copied, and never changed."""
    inputs: Callable[[torch.Generator, int], tuple | dict[str, Any]] | None = None
    """Makes the arguments for a batch of so many rows. By default, `model.inputs`."""
    ranks: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `zfx.compile`."""
    strategy: Mapping[str, Any] = field(default_factory=dict)
    """What a memory budget might choose: fields of `zfx.ir.setting.Strategy`."""
    without: tuple[str, ...] = ()
    """Optional passes to leave out."""
    micro_batches: int = 1
    optimizer: str = "sgd"
    max_grad_norm: float | None = None
    batches: str = "same"
    """Otherwise odd ranks get a larger batch, and a graph of their own ("retraced") or one for all ("symbolic")."""
    loss: Callable[[Any], torch.Tensor] = loss_in
    """Takes the model's result to a scalar."""
    no_sync: bool = False
    """Whether all micro-batches but the last run under it."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, torch.nn.Module) or not (self.inputs or hasattr(self.model, "inputs")):
            raise OptionError("A Case needs a torch.nn.Module, and inputs=lambda generator, rows: (tensor, ...).")
        if self.ranks < 1 or self.micro_batches < 1:
            raise OptionError("A Case needs at least one rank and one micro-batch.")
        choices = [
            ("optimizer", [self.optimizer], OPTIMIZERS),
            ("batches", [self.batches], BATCHES),
            ("optional pass", self.without, OPTIONAL),
            ("field of the strategy", self.strategy, [item.name for item in fields(Strategy)]),
        ]
        for what, given, known in choices:
            for name in (name for name in given if name not in known):
                raise OptionError(f"Unknown {what} {name!r}: use one of {', '.join(known)}.")

    def __repr__(self) -> str:
        given = ((item.name, getattr(self, item.name), item.default) for item in fields(self))
        return f"Case({', '.join(f'{name}={value!r}' for name, value, default in given if value not in (default, {}))})"

    def setting(self) -> Setting:
        options = Options.from_keywords(**self.options)
        layout = plan_layout(describe_parameters(self.model, options), options, self.ranks)
        strategy = replace(Strategy.as_asked(options, layout), **self.strategy)
        setting = Setting(options, layout, strategy, moments=OPTIMIZERS[self.optimizer].moments)
        return setting.but(accumulation=Accumulation.FINAL) if self.no_sync else setting

    def batch_of(self, rank: int) -> int:
        """Ranks that differ only on the context or the tensor axis share one."""
        mesh = dict(self.options.get("mesh") or {})
        return rank // (mesh.get("context", 1) * mesh.get("tensor", 1))

    def rows(self, rank: int) -> int:
        return 2 if self.batches == "same" or self.batch_of(rank) % 2 == 0 else 3

    def seed(self, step: int, micro_batch: int, rank: int) -> int:
        return (step * self.micro_batches + micro_batch) * self.ranks + self.batch_of(rank)

    def batch(self, seed: int, rank: int) -> tuple[tuple, dict[str, Any]]:
        make: Any = self.inputs or self.model.inputs
        made = make(torch.Generator().manual_seed(seed), self.rows(rank))
        return ((), made) if isinstance(made, dict) else (made if isinstance(made, tuple) else (made,), {})
