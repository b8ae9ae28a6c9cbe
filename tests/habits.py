"""Runs a function that uses a model twice, plainly and through zfx, and compares what it saw and the gradients."""

import functools

import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.training import opaque_regions, rank_and_size

SAME_DATA = [False]


class Net(nn.Module):
    """`function(self, x)`. Its body has enough buckets to gather them for itself within eager code."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.d = (nn.Linear(4, 4) for _ in range(4))
        self.body = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(4, 4), nn.Tanh())))
        for name, member in members.items():
            (self.register_buffer if isinstance(member, torch.Tensor) else self.add_module)(name, member)

    def forward(self, x):
        return self.function(self, x)


def data(step=0):
    rank = 0 if SAME_DATA[0] else rank_and_size()[0]
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))


def _gradient(parameter):
    gradient = parameter.grad
    if hasattr(gradient, "full_tensor"):
        return gradient.full_tensor()
    if gradient is not None and dist.is_initialized():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    return None if gradient is None else gradient.clone()


def _run(habit, wrap):
    models = []
    torch.manual_seed(0)
    seen = habit(lambda model: models.append(wrap(model)) or model)
    return models, {"seen": seen, "gradients": [{n: _gradient(p) for n, p in m.named_parameters()} for m in models]}


class Habits(dict):
    """A decorator that collects habits. Each takes the function that compiles a model, or leaves it as it is."""

    def __call__(self, habit=None, **traits):
        if habit is None:
            return functools.partial(self, **traits)
        self[habit.__name__] = (habit, traits)
        return habit

    def check(self, name, **options):
        habit, traits = self[name]
        SAME_DATA[0] = traits.get("same_data", False)
        _, expected = _run(habit, lambda model: model)
        assert any(gradient is not None for model in expected["gradients"] for gradient in model.values())
        for choice in [options] if options else [{"stage": stage} for stage in traits.get("stages", (1, 3))]:
            models, found = _run(habit, functools.partial(zfx.compile, bucket_size=20, **choice))
            torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-4)
            assert not traits.get("one_graph") or not any(map(opaque_regions, models))
