"""A small model that is cut into stages, trained on the calling rank, and compared with one plain process."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

import zfx
from tests.training import seeded

CPU = torch.device("cpu")
ROWS, MICRO_BATCHES = 8, 2
SGD, ADAMW = ("SGD", {"lr": 0.3, "momentum": 0.9}), ("AdamW", {"lr": 0.01})


class Block(nn.Module):
    """Has a scalar, odd sizes, an unused weight, a buffer and extra state."""

    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(7, 7), nn.Parameter(torch.tensor(0.7))
        self.unused = nn.Parameter(torch.rand(1, 3))
        self.register_buffer("shift", torch.rand(7))
        self.note = torch.rand(2)

    def forward(self, hidden):
        return hidden + self.gain * self.linear(hidden + self.shift.to(hidden.dtype)).tanh()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def chain():
    return nn.Sequential(nn.Embedding(11, 7), Block(), Block(), nn.Linear(7, 11))


def loss_of(logits, target):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), target.flatten())


def batch(step, length=5):
    return torch.randint(0, 11, (2, ROWS, length), generator=torch.Generator().manual_seed(step))


@functools.cache
def mesh_of(places, order=("pipeline", "shard")):
    sizes = {"pipeline": places, "shard": dist.get_world_size() // places}
    return init_device_mesh("cpu", tuple(sizes[name] for name in order), mesh_dim_names=order)


def optimizer_for(models, optimizer=SGD, family=zfx.optim, **more):
    parameters = [p for model in models for p in model.parameters()]
    groups = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim < 2], "lr": 0.02},
    ]
    return getattr(family, optimizer[0])(groups, **optimizer[1], **more)


class Run:
    """`cuts` are the layers at which the stages after the first begin."""

    def __init__(self, cuts=(2,), schedule="1F1B", places=2, model=None, mesh=None, loss=loss_of, **options):
        self.mesh = mesh or mesh_of(places)
        model, place, count = model or seeded(chain), self.mesh.get_local_rank("pipeline"), len(cuts) + 1
        indexes = [place, count - 1 - place] if schedule.startswith("ZBV") else range(place, count, places)
        borders, self.parts, self.stages = [0, *cuts, None], [], []
        for index in indexes:
            self.parts.append(zfx.compile(model[borders[index] : borders[index + 1]], mesh=self.inner, **options))
            self.stages.append(zfx.PipelineStage(self.parts[-1], index, count, CPU, group=self.pipe))
        given = self.stages if count > places else self.stages[0]
        self.schedule = getattr(pipelining, f"Schedule{schedule}")(given, MICRO_BATCHES, loss)

    @property
    def inner(self):
        return self.mesh[tuple(name for name in self.mesh.mesh_dim_names if name != "pipeline")]

    @property
    def pipe(self):
        return self.mesh.get_group("pipeline")

    def parameters(self):
        return [p for part in self.parts for p in part.parameters()]

    def own(self, rows):
        ranks = self.inner.mesh.flatten().tolist()
        return rows.chunk(len(ranks))[ranks.index(dist.get_rank())]

    def step(self, data, method="step"):
        """Gives the mean loss on the last stage."""
        (tokens, target), losses = map(self.own, data), []
        inputs = [tokens] if any(stage.is_first for stage in self.stages) else []
        getattr(self.schedule, method)(*inputs, target=target, losses=losses)
        return torch.stack(losses).mean().detach() if losses else None

    def train(self, optimizer, steps):
        for step in steps:
            self.step(batch(step))
            optimizer.step()
            optimizer.zero_grad()

    def assert_equals(self, reference, tolerance=2e-5):
        weights, expected = zfx.full_state_dict(self.parts[0]), reference.state_dict()
        assert list(weights) == list(expected)
        torch.testing.assert_close(weights, dict(expected), atol=tolerance, rtol=tolerance)


def plain_step(model, optimizer, data, clip=float("inf"), order=2):
    loss_of(model(data[0]), data[1]).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip, order)
    optimizer.step()
    optimizer.zero_grad()
    return norm
