"""What real ranks hold and send, against the ZeRO formulas. Nothing here is read off a graph."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from zfx.engine.compiled_model import Engine

WIDTH, DEPTH = 96, 6
PARAMETERS = DEPTH * WIDTH * (WIDTH + 1)


class Chain(nn.Module):
    def __init__(self, reentrant=None, width=WIDTH):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Tanh()) for _ in range(DEPTH))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


class CountingGroup:
    def __init__(self, group, sent):
        self.group, self.sent = group, sent

    def send(self, tensors, *args):
        self.sent.append(tensors[0].nbytes)
        return self.group.send(tensors, *args)

    def __getattr__(self, name):
        return getattr(self.group, name)


@contextlib.contextmanager
def counting_bytes(model):
    store, sent, size = Engine.of(model).store, [], dist.get_world_size()
    store.device.finish()
    for channel in store.channels.values():

        def add_up(tensor, group=channel.group):
            sent.append(2 * tensor.nbytes * (size - 1) / size)  # a ring's
            dist.all_reduce(tensor, group=group)

        channel.group, channel.sum = CountingGroup(channel.group, sent), add_up
    yield sent
    store.device.finish()


def held_bytes(model, optimizer):
    tensors = [state.weight.tensor for state in Engine.of(model).store.states]
    for parameter in model.parameters():
        views = (parameter, parameter.grad, *optimizer.state[parameter].values())
        tensors += [view.to_local() for view in views if view.dim()]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def one_step(stage, reentrant=None, micro_batches=1, width=WIDTH):
    model = zfx.compile(Chain(reentrant, width), stage=stage, precision="bf16", grad_dtype="bf16")
    optimizer = zfx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    x = torch.ones(4, width, requires_grad=True)
    with counting_bytes(model) as sent:
        for micro in range(micro_batches):
            with model.no_sync() if micro else contextlib.nullcontext():
                model(x).backward()
        optimizer.step()
    report = zfx.explain(model)
    return held_bytes(model, optimizer), sum(sent), report.state_bytes, report.wire_bytes


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_state_and_traffic_match_the_zero_table(ranks, stage, size):
    bytes_per_parameter = [16, 4 + 12 / size, 2 + 14 / size, 14 / size][stage]
    unit = 2 * PARAMETERS * (size - 1) / size
    for held, sent, reported_state, reported_wire in ranks(size).run(one_step, stage):
        assert held == reported_state == round(bytes_per_parameter * PARAMETERS)
        assert [sent, reported_wire] == pytest.approx([[2, 2, 2, 3][stage] * unit] * 2, abs=16)


def test_large_buckets_travel_from_place_to_place_at_the_same_cost(ranks):
    for _, sent, *_ in ranks(2).run(one_step, 3, width=768):
        assert sent == pytest.approx(3 * DEPTH * 768 * 769, abs=16)


@pytest.mark.parametrize(("stage", "units"), [(0, 4), (1, 3), (2, 5), (3, 12)])
def test_no_sync_is_silent_up_to_stage_1(ranks, stage, units):
    # The first of four micro-batches reduces, and the step then reduces what the other three left.
    for _, sent, *_ in ranks(2).run(one_step, stage, micro_batches=4):
        assert sent == pytest.approx(units * PARAMETERS, abs=16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_causes_no_extra_gather(ranks, reentrant):
    for _, sent, *_ in ranks(2).run(one_step, 3, reentrant):
        assert sent == pytest.approx(3 * PARAMETERS, abs=16)


def saved_bytes(model, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_only_each_blocks_input(reentrant):
    x = torch.ones(512, WIDTH, requires_grad=True)
    assert saved_bytes(zfx.compile(Chain(reentrant), stage=3), x) == (DEPTH + 1) * x.nbytes
    assert saved_bytes(zfx.compile(Chain(), stage=3), x) >= 2 * DEPTH * x.nbytes


@pytest.mark.parametrize("autocast", [False, True])
def test_forward_saves_no_weight_nor_a_view_or_cast_of_one(autocast):
    model, x = zfx.compile(Chain(), stage=3), torch.ones(1, WIDTH, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        assert saved_bytes(model, x) < WIDTH * WIDTH * 2
