"""Steps on given gradients, which are the same bits on any layout."""

import torch
from torch import nn

import zfx
from tests.training import seeded
from zfx.parameters.sharded import distribute_like

SMALL = {"bucket_size": 20_000, "staging_size": 4096}


class Shapes(nn.Module):
    """Parameters that are split by rows, flat, unevenly and not at all, and that end anywhere in a block."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(97, 130), nn.Linear(130, 3), nn.Linear(3, 301), nn.Linear(301, 64))
        self.row, self.scalar = nn.Parameter(torch.randn(1, 5)), nn.Parameter(torch.tensor(0.5))


def compiled(**options):
    return zfx.compile(seeded(Shapes), **SMALL | options)


def give_gradients(model, step):
    """Each keeps its sign and its magnitude within a factor of 100, so that no moment is out of its block's reach."""
    generator = torch.Generator().manual_seed(step)
    for parameter in model.parameters():
        signs = torch.arange(parameter.numel()).view(parameter.shape) % 3 * 2 - 1
        gradient = (signs * (torch.rand(parameter.shape, generator=generator) + 0.03)).bfloat16()
        parameter.grad = distribute_like(gradient.to(parameter.device, parameter.dtype), parameter)


def take_steps(model, optimizers, steps, before_step=lambda: None):
    for step in steps:
        give_gradients(model, step)
        before_step()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def weights_of(model):
    return {name: value.cpu() for name, value in zfx.full_state_dict(model).items()}
