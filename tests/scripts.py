"""Training scripts made of habits, which run alike on plain PyTorch and on zfx."""

import contextlib
import dataclasses
import io
import random

import numpy
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn

import zfx
from tests.block_habits import HABITS, WIDTH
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


# What a loop does around a call. Each takes the model, a function that calls it, and a list for what it sees.


def plainly(model, call, seen):
    return call()[0]


def uses_both_outputs(model, call, seen):
    loss, hidden = call()
    return loss + hidden.sin().mean()


def ignores_the_loss(model, call, seen):
    return call()[1].sin().mean() + model.head.bias.square().sum()


def hooks_the_hidden_state(model, call, seen):
    loss, hidden = call()
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: seen.append(gradient.sum()) or gradient * 2)
    return loss + hidden.mean()


def edits_an_output(model, call, seen):
    return call()[0].mul_(2)


def calls_twice(model, call, seen):
    return call()[0] + call()[0] / 2


def evaluates_first(model, call, seen):
    with torch.no_grad():
        model.eval()
        seen.append(call()[0])
        model.train()
    return call()[0]


def penalizes_weights(model, call, seen):
    return call()[0] + sum(parameter.square().sum() for parameter in model.parameters()) / 50


def gathers_a_metric(model, call, seen):
    loss = call()[0]
    seen.append(loss.detach().clone())
    if dist.is_initialized():
        dist.all_reduce(seen[-1])
    return loss


def reloads_its_weights(model, call, seen):
    torch.save({name: value.detach().cpu().clone() for name, value in model.named_parameters()}, file := io.BytesIO())
    file.seek(0)
    model.load_state_dict(torch.load(file, weights_only=False), strict=False)
    return call()[0]


LOOPS = (
    *(plainly, uses_both_outputs, ignores_the_loss, hooks_the_hidden_state, edits_an_output, calls_twice),
    *(evaluates_first, penalizes_weights, gathers_a_metric, reloads_its_weights),
)


@dataclasses.dataclass(frozen=True)
class Script:
    habits: tuple[str, ...]
    changes: tuple[int, ...] = (2,)
    """The steps before which each habit's state changes."""
    loops: tuple = (plainly,) * 4
    """One for each step."""
    paths: tuple[tuple[int, ...], ...] = ((0,),)
    """The blocks that a call goes through. Ranks and steps take these in turn."""
    micro_batches: int = 1
    options: dict = dataclasses.field(default_factory=dict)

    def run(self, compiled):
        """Gives the model, and all that the script could observe."""
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        with contextlib.ExitStack() as exits:
            model = Model(self.habits, exits)
            optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), []
            model = zfx.compile(model, timeout=30, **self.options) if compiled else model
            for step in range(len(self.loops)):
                for block in model.blocks if step in self.changes else ():
                    block.habit.change(1 + step / 16)
                for micro in range(self.micro_batches):
                    is_local = compiled and micro + 1 < self.micro_batches
                    with model.no_sync() if is_local else contextlib.nullcontext():
                        self._backward(model, step, micro, seen)
                if not compiled:
                    average_gradients(model)
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
                optimizer.step()
                optimizer.zero_grad()
            seen += [effect for block in model.blocks for effect in block.habit.effects()]
        weights = zfx.full_state_dict(model) if compiled else model.state_dict()
        return model, {"seen": list(map(torch.as_tensor, seen)), "weights": dict(weights), "random": torch.rand(1)}

    def _backward(self, model, step, micro, seen):
        rank = rank_and_size()[0]
        generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
        x, path = torch.randn(3 + step % 2, WIDTH, generator=generator), self.paths[(step + rank) % len(self.paths)]
        loss = self.loops[step](model, lambda: model(x, path), seen)
        loss.backward()
        seen.append(loss.detach())

    def check(self):
        expected, (model, observed) = self.run(compiled=False)[1], self.run(compiled=True)
        torch.testing.assert_close(observed, expected, atol=2e-5, rtol=2e-4)
        return model


def average_gradients(model):
    """As DDP does with find_unused_parameters."""
    for parameter in model.parameters() if dist.is_initialized() else ():
        used = torch.tensor(float(parameter.grad is not None))
        dist.all_reduce(used)
        if used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


@st.composite
def scripts(draw):
    def tuples(elements, fewest, most):
        return st.lists(elements, min_size=fewest, max_size=most).map(tuple)

    habits = draw(tuples(st.sampled_from(list(HABITS)), 1, 3))
    stage = draw(st.sampled_from([3, 2, 1, 0]))
    options = {"stage": stage, "bucket_size": draw(st.sampled_from([40, 1000]))}
    if stage and draw(st.booleans()):
        options["offload_optimizer"] = "cpu"
    return Script(
        habits,
        changes=draw(tuples(st.integers(1, 3), 1, 2)),
        loops=draw(tuples(st.sampled_from(LOOPS), 4, 4)),
        paths=draw(tuples(tuples(st.integers(0, len(habits) - 1), 1, 3), 1, 2)),
        micro_batches=draw(st.integers(1, 2)),
        options=options,
    )
