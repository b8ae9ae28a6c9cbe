"""Training scripts made of habits, which run alike on plain PyTorch and on zfx."""

import contextlib
import dataclasses
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.python_habits import HABITS, WIDTH
from tests.training import rank_and_size


class Block(nn.Module):
    def __init__(self, habit, exits):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.habit = HABITS[habit](self, exits)

    def forward(self, x):
        return x + self.outer(self.habit.inside(self, self.inner(x).tanh())).tanh()


class Model(nn.Module):
    def __init__(self, habits, exits):
        super().__init__()
        self.blocks = nn.ModuleList(Block(habit, exits) for habit in habits)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x, path):
        for index in path:
            x = self.blocks[index](x)
        return self.head(x).square().mean(), x


@dataclasses.dataclass(frozen=True)
class Script:
    habits: tuple[str, ...]
    changes: tuple[int, ...] = (2, 4)
    """The steps before which each habit's state changes."""
    steps: int = 6
    options: dict = dataclasses.field(default_factory=dict)

    def run(self, compiled):
        """Gives the model, and all that the script could observe."""
        rank, size = rank_and_size()
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        with contextlib.ExitStack() as exits:
            model = Model(self.habits, exits)
            model = zfx.compile(model, **self.options) if compiled else model
            optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
            for step in range(self.steps):
                for block in model.blocks if step in self.changes else ():
                    block.habit.change(1 + step / 16)
                generator = torch.Generator().manual_seed(step * size + rank)
                loss, _ = model(torch.randn(3 + step % 2, WIDTH, generator=generator), tuple(range(len(self.habits))))
                loss.backward()
                if not compiled:
                    average_gradients(model)
                optimizer.step()
                optimizer.zero_grad()
                seen.append(loss.detach())
            seen += [torch.as_tensor(effect) for block in model.blocks for effect in block.habit.effects()]
        weights = zfx.full_state_dict(model) if compiled else model.state_dict()
        return model, {"seen": seen, "weights": dict(weights), "random": torch.rand(1)}

    def check(self):
        expected, (model, observed) = self.run(compiled=False)[1], self.run(compiled=True)
        torch.testing.assert_close(observed, expected, atol=2e-5, rtol=1e-4)
        return model


def average_gradients(model):
    """As DDP does with find_unused_parameters."""
    for parameter in model.parameters() if dist.is_initialized() else ():
        used = torch.tensor(float(parameter.grad is not None))
        dist.all_reduce(used)
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
