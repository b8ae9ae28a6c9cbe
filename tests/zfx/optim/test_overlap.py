"""An update, offloaded or on a GPU, runs on behind the next forward, and nobody sees it half done."""

import contextlib
import copy
import errno
import gc
import io
import shutil
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import zfx
from tests.runtime.simulated_streams import WatchedDevice, installed
from tests.runtime.test_races import Wide as Layers
from tests.runtime.test_races import lowered, without
from tests.training import batch_for, rank_and_size, seeded
from tests.zfx.test_offload import IN_PIECES, MODES, Branching, Wide, tokens
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
from zfx.ir.values import Phase, StreamName
from zfx.lowering.races import RaceError, check_races
from zfx.lowering.schedule import schedule
from zfx.runtime.device import background
from zfx.runtime.device.streams import CallerStream, Device
from zfx.runtime.kernels import Kernels

PATIENCE = 20


@contextlib.contextmanager
def lagging(model):
    """The streams that update stand still until the caller waits for something that isn't done."""
    gate, wait = threading.Event(), CallerStream.wait

    def opening(stream, event):
        if event is not None and not event.query() and background.RUNNING:
            gate.set()
        wait(stream, event)

    for name in (StreamName.HOST, StreamName.DEVICE_UPDATE):
        Engine.of(model).world.device.streams[name].submit(lambda: gate.wait(PATIENCE))
    del model  # so that the caller can drop it
    with mock.patch.object(CallerStream, "wait", opening):
        try:
            yield gate
        finally:
            gate.set()


@contextlib.contextmanager
def as_on_a_gpu():
    """Threads stand for its streams."""
    device = Device(torch.device("cpu"))
    device.watching = contextlib.nullcontext
    with installed(device, native=True):
        yield


def on_a_gpu(function, *args, **kwargs):
    with as_on_a_gpu():
        function(*args, **kwargs)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def pickled(value):
    with warnings.catch_warnings(action="ignore"):
        torch.save(value, file := io.BytesIO())
    return local(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def loss_of(model, step):
    return model(batch_for(tokens, step, rank_and_size()[0]))


def edit(model, optimizer):
    with torch.no_grad():
        model.up.weight.mul_(0.9)


def drop_one_gradient(model, optimizer):
    model.up.bias.grad = None
    return loss_of(model, 0).detach()


AFTER_THE_STEP = {
    "forward": lambda model, _: loss_of(model, 0).detach(),
    "a weight": lambda model, _: local(model.up.weight * 1),
    "rows": lambda model, _: local(model.down.weight).clone(),
    "data": lambda model, _: local(model.up.bias.data).clone(),
    "a scalar": lambda model, _: model.gain.item(),
    "state_dict": lambda model, _: local(model.state_dict()["up.weight"]).clone(),
    "full_state_dict": lambda model, _: zfx.full_state_dict(model),
    "a pickle": lambda model, _: pickled(model.up.weight).detach(),
    "a copy": lambda model, _: local(copy.deepcopy(model.up.weight)).detach(),
    "a moment": lambda model, optimizer: local(optimizer.state[model.up.weight]["exp_avg"] + 0),
    "a pickled moment": lambda model, optimizer: pickled(optimizer.state[model.up.weight]["exp_avg"]),
    "an edit": edit,
    "zeroing": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "the model's zeroing": lambda model, _: model.zero_grad(set_to_none=False),
    "clearing one gradient": drop_one_gradient,
    "another step": lambda _, optimizer: optimizer.step(),
}


def see_what_a_finished_update_shows(folder, make_model, **options):
    seen = []
    for lags in (False, True):
        model = zfx.compile(seeded(make_model), offload_dir=folder, **IN_PIECES, **options)
        optimizer, results = zfx.optim.AdamW(model.parameters(), 0.01, max_grad_norm=0.5), {}
        for step, (name, action) in enumerate(AFTER_THE_STEP.items()):
            loss_of(model, step).backward()
            if not step:
                gc.collect()  # A trace that failed leaves views of the weights in cycles.
            with lagging(model) if lags else contextlib.nullcontext() as gate:
                optimizer.step()
                assert model.up.weight.numel() and model.up.weight.device and optimizer.grad_norm > 0
                assert background.RUNNING and not (gate and gate.is_set()), f"before {name}"
                if not lags:
                    background.finish_updates()
                results[name] = [result] if (result := action(model, optimizer)) is not None else []
            optimizer.zero_grad()
        seen.append(results | zfx.full_state_dict(model))
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "make_model"), [("2, cpu", Branching), ("3, nvme", Wide)])
def test_whatever_follows_a_step_waits_for_it(ranks, tmp_path, mode, make_model):
    see_what_a_finished_update_shows(tmp_path, make_model, **MODES[mode])
    ranks(2).run(see_what_a_finished_update_shows, tmp_path, make_model, precision="bf16", **MODES[mode])


def test_whatever_follows_a_step_on_the_device_waits_for_it(ranks, tmp_path):
    on_a_gpu(see_what_a_finished_update_shows, tmp_path, Branching, stage=0)
    ranks(2).run(on_a_gpu, see_what_a_finished_update_shows, tmp_path, Wide, stage=3, precision="bf16")


class Generating(Wide):
    def generate(self, tokens):
        return self.mix(self.embed(tokens))


def watch_readers(folder, make_optimizer, **options):
    """Here compute may lag too, and freed memory is reused."""
    with installed(WatchedDevice(), native=True) as device:
        model = zfx.compile(seeded(Generating), **IN_PIECES, **options)
        optimizer, batch = make_optimizer(model.parameters(), 0.01), batch_for(tokens, 0, 0)
        for action in (lambda: model.generate(batch), lambda: zfx.save(folder, model, optimizer), lambda: None):
            loss_of(model, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert background.RUNNING
            with torch.no_grad():
                action()
        optimizer = None
        gc.collect()
        device.begin_op()
        model = None
        gc.collect()
        device.begin_op()
    return sorted(set(device.races))


def test_generating_saving_and_dropping_the_model_are_ordered_after_the_update_stream(tmp_path):
    assert watch_readers(tmp_path, zfx.optim.AdamW8bit, stage=3, precision="bf16") == []


@pytest.mark.parametrize("stage", [1, 3])
def test_forward_gets_each_buckets_gradient_memory_as_it_passes(stage):
    with as_on_a_gpu():
        layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(6)))
        model = zfx.compile(layers, stage=stage, bucket_size=256, prefetch_depth=1)
        optimizer, batch, alive = zfx.optim.SGD(model.parameters()), torch.ones(2, 16), []
        model(batch).sum().backward()
        gradients = [weakref.ref(p.grad.untyped_storage()) for p in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()

        class Matmuls(zfx.torch_private.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if func is torch.ops.aten.mm.default:
                    alive.append(sum(gradient() is not None for gradient in gradients))
                return func(*args, **kwargs or {})

        with Matmuls():
            model(batch)
    assert alive[0] >= 4 and all(count < 6 - layer for layer, count in enumerate(alive))


@pytest.mark.parametrize(
    ("device", "size", "width", "runs_on"),
    [("h100", 2, 4096, True), ("h100", 1, 4096, False), ("h100", 2, 64, False), ("cpu", 2, 4096, False)],
)
def test_the_cost_model_says_where_the_update_leaves_compute(device, size, width, runs_on):
    with torch.device("meta"):
        layers, batch = nn.Sequential(*(nn.Linear(width, width) for _ in range(2))), torch.ones(2, width)
    report = zfx.plan(layers, (batch,), world_size=size, stage=3, precision="bf16", device=device)
    graph = list(report.graphs.values())[-1].graph
    schedules = {phase: schedule(graph, phase) for phase in Phase}
    assert schedules[Phase.UPDATE].runs_on == runs_on
    check_races(graph, schedules)
    for step in (step for step in schedules[Phase.FORWARD].instructions if step.awaited_weights and runs_on):
        with without(step.awaited_weights, step.awaited_weights[0]), pytest.raises(RaceError):
            check_races(graph, schedules)


def same_weights_as_when_each_update_is_awaited(**options):
    weights = []
    for awaits in (False, True):
        model = zfx.compile(seeded(Wide), **IN_PIECES, **options)
        optimizer = zfx.optim.SGD(model.parameters(), 0.1, momentum=0.9, max_grad_norm=0.5)
        for step in range(4):
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            if awaits:
                background.finish_updates()
        weights.append(zfx.full_state_dict(model))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_weights_that_stay_on_the_device_or_whole(ranks):
    options = {"stage": 3, "offload_optimizer": "cpu", "persistence_threshold": 300, "precision": "fp16"}
    ranks(4).run(same_weights_as_when_each_update_is_awaited, mesh={"replicate": 2, "shard": 2}, **options)


def hold_aliases(**options):
    model = zfx.compile(seeded(Wide), **options)
    optimizer, weight = zfx.optim.AdamW(model.parameters()), model.up.weight
    for take in (lambda: None, lambda: weight, lambda: weight.grad, lambda: optimizer.state[weight]["exp_avg"]):
        loss_of(model, 0).backward()
        with torch.no_grad():
            alias = None if take() is None else take().to_local() if rank_and_size()[1] > 1 else take().detach()
        optimizer.step()
        assert bool(background.RUNNING) == (alias is None)
        del alias
        optimizer.step()
        assert background.RUNNING


def test_a_step_finishes_its_update_while_a_plain_alias_is_held(ranks):
    hold_aliases(**MODES["2, cpu"])
    ranks(2).run(hold_aliases, **MODES["2, cpu"])
    on_a_gpu(hold_aliases, stage=1)


@pytest.mark.parametrize("mode", ["2, cpu", "3, cpu", "3, nvme"])
def test_forward_begins_before_the_last_bucket_is_updated(tmp_path, mode):
    layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(5)))
    model = zfx.compile(layers, precision="bf16", bucket_size=256, offload_dir=tmp_path, **MODES[mode])
    optimizer, multiplied, order = zfx.optim.SGD(model.parameters()), threading.Event(), []
    update = Kernels.update

    def last_one_waits(*args, **kwargs):
        order.append(len(order) < 4 or multiplied.wait(PATIENCE))
        update(*args, **kwargs)

    class Matmuls(zfx.torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                multiplied.set()
            return func(*args, **kwargs or {})

    batch = torch.ones(2, 16)
    model(batch).sum().backward()
    with mock.patch.object(Kernels, "update", last_one_waits):
        optimizer.step()
        with Matmuls():
            model(batch).sum().backward()
    assert order == [True] * 5


def test_a_failure_stops_its_own_model_whichever_notices_and_a_dropped_models_stops_none(tmp_path):
    def stepped(folder):
        model = zfx.compile(seeded(Wide), offload_dir=tmp_path / folder, **MODES["3, nvme"])
        loss_of(model, 0).backward()
        return model, zfx.optim.AdamW(model.parameters())

    other, (model, optimizer) = zfx.compile(seeded(Wide), stage=3), stepped("a")
    with (
        mock.patch("os.pwritev", side_effect=OSError(errno.EIO, "bad disk")),
        pytest.raises(ZfxError, match="bad disk"),
    ):
        optimizer.step()
        loss_of(other, 0).backward()
    with pytest.raises(ZfxError, match="last checkpoint"):
        zfx.full_state_dict(model)

    model, optimizer = stepped("b")
    with lagging(model):
        optimizer.step()
        shutil.rmtree(tmp_path / "b")
        del model, optimizer
        gc.collect()
        gc.collect()
        assert loss_of(zfx.compile(seeded(Wide)), 0) > 0


@pytest.mark.parametrize("mode", ["2, nvme", "3, nvme", "3, cpu and nvme"])
def test_deleting_a_forwards_wait_for_the_update_is_caught(mode):
    graph, schedules = lowered(Layers, world_size=1, precision="bf16", **MODES[mode])
    steps = [step for step in schedules[Phase.FORWARD].instructions if step.awaited_weights]
    assert schedules[Phase.UPDATE].runs_on and len(steps) == 4
    for step in steps:
        with without(step.awaited_weights, step.awaited_weights[0]), pytest.raises(RaceError):
            check_races(graph, schedules)
