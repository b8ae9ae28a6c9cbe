"""Models that torch's parallelize_module has split."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zfx
from tests.training import assert_same_weights, seeded
from tests.zfx.parallel.models import collectives
from zfx.errors import OptionError


class Block(nn.Module):
    def __init__(self, is_fused=False):
        super().__init__()
        self.up, self.down, self.is_fused = nn.Linear(6, 16), nn.Linear(8 if is_fused else 16, 6), is_fused

    def forward(self, x):
        hidden = self.up(x)
        return self.down(torch.mul(*hidden.chunk(2, -1)) if self.is_fused else hidden.tanh()).square().mean()


def split(model, mesh):
    return parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def train_split_models():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    batches = torch.randn(2, 2, 5, 6, generator=torch.Generator().manual_seed(1))
    for given in (None, mesh["dp"]):
        reference, model = seeded(Block), split(seeded(Block), mesh)
        plain, optimizer = (torch.optim.SGD(each.parameters(), lr=0.5) for each in (reference, model))
        zfx.compile(model, mesh=given)
        for batch in batches:
            for subject, stepper, x in ((reference, plain, batch), (model, optimizer, batch[dist.get_rank() // 2])):
                subject(x).backward()
                torch.nn.utils.clip_grad_norm_(subject.parameters(), 0.1)
                stepper.step()
                stepper.zero_grad()
        assert_same_weights(model, reference)
        assert collectives(model)["forward", "all_reduce", "tensor"] == 1

    with pytest.raises(OptionError, match="needs a tensor axis of 2"):
        zfx.compile(split(Block(), mesh), mesh={"tensor": 4})
    with pytest.raises(OptionError, match="gives other results, first in down"):
        zfx.compile(split(Block(is_fused=True), mesh))(batches[0, 0])


def test_they_train_as_the_plain_model_unless_their_code_counts_on_parts(ranks):
    ranks(4).run(train_split_models)
