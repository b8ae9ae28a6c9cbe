import functools
import gc
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import zfx
from tests.runtime.simulated_streams import DelayedDevice, WatchedDevice, installed
from tests.training import Awkward, batch_for, check_parity, own_loss, rank_and_size, seeded, tokens
from zfx.engine import program_cache
from zfx.engine.bucket_programs import BucketPrograms
from zfx.ir.values import StreamName
from zfx.lowering.races import RaceError
from zfx.runtime.model_store import ModelStore

MODES = {
    "0": {"stage": 0},
    "1": {"stage": 1},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "2, cpu": {"stage": 2, "offload_optimizer": "cpu"},
    "3, cpu weights": {"stage": 3, "offload_params": "cpu"},
    "3, nvme": {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme"},
}
SMALL = {"bucket_size": 200}


class Branching(Awkward):
    """The root runs eagerly, and ranks skip different blocks."""

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            if (tokens.cpu().numpy()[0, index] + index) % 3:
                hidden = hidden + block(hidden) * block[0].weight
        logits = self.head(hidden) * self.temperature
        return {"loss": nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())}


def train_delayed(seed, native, **arguments):
    with installed(DelayedDevice(seed * 10 + rank_and_size()[0]), native):
        check_parity(steps=2, **SMALL, **arguments)


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=2)
@given(seed=st.integers(0, 1000), data=st.data())
def test_delayed_streams_give_plain_pytorchs_result(ranks, mode, seed, data):
    # The shift varies the simplest example, which hypothesis always tries first.
    ways = list(itertools.product((Awkward, Branching), (True, False), (0, 1, 2)))
    make_model, no_sync, depth = ways[(data.draw(st.integers(0, 11)) + 5 * list(MODES).index(mode)) % len(ways)]
    arguments = {"make_model": make_model, "no_sync": no_sync, "prefetch_depth": depth, "micro_batches": 2}
    ranks(2).run(train_delayed, seed, native=False, clip=0.5, **arguments, **MODES[mode])


@pytest.mark.parametrize(
    "arguments",
    [
        {"stage": 0, "no_sync": True},
        {"stage": 1, "no_sync": True, "optimizer": ("AdamW", {"lr": 1e-3}), "tolerance": 2e-4},
        {"stage": 2, "offload_optimizer": "cpu"},
        {"stage": 3},
        {"stage": 3, "make_model": Branching},
    ],
    ids=str,
)
def test_the_collectives_meant_for_nccl_are_right_on_gloo(ranks, arguments):
    ranks(3).run(train_delayed, 0, native=True, micro_batches=2, **arguments)


def square_layers():
    """Each bucket is one parameter that divides evenly, so it is sent from where it lies."""
    return nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(3)))


def rows(generator, *_):
    return torch.randn(2, 24, generator=generator)


def mean_square(model, batch):
    return model(batch).square().mean()


@pytest.mark.parametrize("stage", [1, 3])
def test_the_collectives_meant_for_nccl_work_in_place(ranks, stage):
    arguments = {"make_model": square_layers, "make_batch": rows, "loss_of": mean_square}
    ranks(3).run(train_delayed, 0, native=True, stage=stage, **arguments)


def watch(make_model=Awkward, family="zfx", native=True, **options):
    """Gives the races, what made the host wait in the last step, and the streams that did any work."""
    rank = rank_and_size()[0]
    with installed(WatchedDevice(), native) as device:
        model = zfx.compile(seeded(make_model), **SMALL | options)
        make = functools.partial(zfx.optim.AdamW, max_grad_norm=1.0) if family == "zfx" else torch.optim.SGD
        optimizer = make(model.parameters())
        for step in range(2):
            device.host_waits.clear()
            with model.no_sync():
                own_loss(model, batch_for(tokens, step, rank)).backward()
            own_loss(model, batch_for(tokens, step, rank, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        waits = list(device.host_waits)
        del model, optimizer
        gc.collect()
        device.begin_op()
    return sorted(set(device.races)), waits, device.streams_used


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (1, "bf16"), (2, "fp16"), (3, "bf16")])
def test_a_steady_step_is_ordered_and_never_waits_for_the_device(ranks, stage, precision):
    for races, waits, streams in ranks(2).run(watch, stage=stage, precision=precision):
        assert races == waits == []
        assert {StreamName.REDUCE, StreamName.DEVICE_UPDATE} <= streams and (StreamName.GATHER in streams or stage == 0)


@pytest.mark.parametrize(
    "arguments",
    [
        *(MODES[mode] for mode in ("2, cpu", "3, cpu weights", "3, nvme")),
        *({"make_model": Branching, **MODES[mode]} for mode in ("1", "3", "3, nvme")),
        {"family": "torch", "stage": 1},
    ],
    ids=lambda arguments: str([getattr(value, "__name__", value) for value in arguments.values()]),
)
def test_offload_and_opaque_code_are_ordered_when_every_stream_may_lag(ranks, arguments):
    assert [races for races, *_ in ranks(2).run(watch, **arguments)] == [[], []]


def change_weights_after_serving():
    """Rank 0 evaluates once more, so rank 1 gives it its shards on the way into its next call."""
    with installed(WatchedDevice(), native=True) as device:
        model = zfx.compile(seeded(Awkward), stage=3, precision="bf16", **SMALL)
        optimizer, batch = torch.optim.SGD(model.parameters()), batch_for(tokens, 0, 0)
        own_loss(model, batch).backward()
        with torch.no_grad():
            for _ in range(1 if rank_and_size()[0] else 2):
                model(batch)
        optimizer.step()
    return sorted(set(device.races))


def test_weights_change_only_after_the_gathers_that_served_others(ranks):
    assert ranks(2).run(change_weights_after_serving) == [[], []]


def watch_broken(fault, **options):
    lower = program_cache.schedule

    def without_first_wait(*arguments):
        plan = lower(*arguments)
        waiting = (step for step in plan.instructions if step.stream == fault and step.waits)
        if step := next(waiting, None):
            step.waits.clear()
        return plan

    with pytest.MonkeyPatch.context() as patch:
        if fault in list(StreamName):
            patch.setattr(program_cache, "schedule", without_first_wait)
            with pytest.raises(RaceError):
                watch(**options)
            patch.setattr(program_cache, "check_races", lambda *_: None)
        else:
            patch.setattr(
                {"hold": WatchedDevice, "await_weights": ModelStore}.get(fault, BucketPrograms), fault, lambda *_: None
            )
        return watch(**options)[0]


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        ("compute", {"stage": 3}),
        ("gather", {"stage": 3}),
        ("reduce", {"stage": 2}),
        ("to_host", {"stage": 2, "offload_optimizer": "cpu"}),
        ("await_weights", {"stage": 1}),
        ("hold", {"stage": 1}),
        ("_keep", {"stage": 3, "make_model": Branching}),
        ("wait", {"stage": 3, "make_model": Branching}),
    ],
    ids=str,
)
def test_a_missing_wait_is_seen_at_run_time(ranks, fault, options):
    assert all(ranks(2).run(watch_broken, fault, **options))


def test_reading_a_value_counts_as_waiting_for_the_device():
    class Reading(Branching):
        def forward(self, tokens):
            return super().forward(tokens.roll(tokens[0, 0].item(), 0))

    assert "_local_scalar_dense" in watch(Reading)[1]
