"""A save after a signal holds one whole step, or is refused on every rank without waiting for the timeout."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.ranks import fresh_ranks
from tests.training import seeded
from zfx.checkpoint import CheckpointError
from zfx.errors import ZfxError
from zfx.runtime import interrupts
from zfx.runtime.comm import rank_sync

STEPS = 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x, eager=False):
        return self.layers(x * bool(x.numpy().sum() > 0) if eager else x).square().mean()


def build(stage=3, family=zfx.optim):
    model = zfx.compile(seeded(Net), stage=stage, bucket_size=20, timeout=60)
    return model, family.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer, eager=False):
    optimizer.zero_grad()
    model(torch.ones(2, 4), eager).backward()
    optimizer.step()


def state(model, optimizer):
    momenta = [optimizer.state[parameter]["momentum_buffer"] for parameter in model.parameters()]
    wholes = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in (*model.parameters(), *momenta)]
    return torch.cat([whole.detach().flatten() for whole in wholes])


@contextlib.contextmanager
def handled_by(handler):
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def signal_at(point):
    """Signals this process at the `point`th call or return in the block. Gives a count of them."""
    events = itertools.count()

    def count(frame, event, argument):
        polls = frame.f_code.co_filename.endswith(("contact.py", "threading.py"))  # How often depends on timing.
        if not polls and next(events) == point:
            os.kill(os.getpid(), signal.SIGTERM)

    sys.setprofile(count)
    try:
        yield events
    finally:
        sys.setprofile(None)


def interrupt_everywhere(path, stage, family, eager, saves_in_handler):
    """Each rank gets its signal at another point of a step or of the save after it."""
    family = zfx.optim if family == "zfx" else torch.optim
    (model, optimizer), plain = build(stage, family), seeded(Net)
    reference, expected = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(STEPS):
        step(plain, reference)
        expected.append(state(plain, reference))
    step(model, optimizer, eager)
    zfx.save(path / "start", model, optimizer)

    def work():
        step(model, optimizer, eager)
        zfx.save(path / "regular", model, optimizer)

    def handler(*_):
        if saves_in_handler:
            zfx.save(path / "last", model, optimizer)
        raise SystemExit(143)

    for _ in range(2):
        zfx.load(path / "start", model, optimizer)
        with signal_at(-1) as events:
            work()
    length, seen = next(events), set()
    for tenth in range(9):
        zfx.load(path / "start", model, optimizer)
        shutil.rmtree(path / "last", ignore_errors=True)
        with handled_by(handler):
            try:
                with signal_at(length * (tenth + dist.get_rank()) // 10):
                    work()
            except SystemExit:
                if not saves_in_handler:
                    zfx.save(path / "last", model, optimizer)
        zfx.load(path / "last", model, optimizer)
        loaded = state(model, optimizer)
        [steps] = [number for number, whole in enumerate(expected) if torch.allclose(loaded, whole, atol=1e-6)]
        seen.add(steps)
    return seen


@pytest.mark.parametrize(
    ("stage", "family", "eager", "saves_in_handler"),
    [(3, "zfx", False, False), (3, "torch", True, True), (2, "zfx", True, True), (0, "torch", False, False)],
)
def test_a_save_after_a_signal_holds_one_step(ranks, tmp_path, stage, family, eager, saves_in_handler):
    assert ranks(2).run(interrupt_everywhere, tmp_path, stage, family, eager, saves_in_handler) == [{0, 1}] * 2


def signal_late(path, seconds):
    """Rank 0 is interrupted between steps, and rank 1 that much later or never."""
    model, optimizer = build()
    step(model, optimizer)
    before = state(model, optimizer)
    with handled_by(signal.default_int_handler), pytest.MonkeyPatch.context() as patch:
        patch.setattr(rank_sync, "SECONDS_OF_SKEW", 30 if seconds else 0.1)
        with contextlib.nullcontext() if seconds else pytest.raises(ZfxError, match=r"rank 0 is in zfx\.save"):
            if dist.get_rank() == 1:
                if seconds:
                    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)).start()
                with contextlib.suppress(KeyboardInterrupt):
                    step(model, optimizer)
            zfx.save(path, model, optimizer)
    if not seconds:
        assert zfx.checkpoint.latest(path) is None
        zfx.save(path, model, optimizer)
    zfx.load(path, model, optimizer)
    assert torch.equal(state(model, optimizer), before)


@pytest.mark.parametrize("seconds", [0.5, None])
def test_a_rank_whose_signal_is_late_follows_and_without_one_all_are_refused(ranks, tmp_path, seconds):
    ranks(2).run(signal_late, tmp_path, seconds)


def signal_in_failing_backward(path):
    model, optimizer = build()
    x = torch.ones(2, 4, requires_grad=True)
    x.register_hook(lambda _: signal.raise_signal(signal.SIGTERM) or 1 / 0)
    with handled_by(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        with contextlib.suppress(ZeroDivisionError):
            model(x).backward()
        time.sleep(30)
    zfx.save(path, model, optimizer)


def test_a_signal_is_not_lost_with_a_backward_that_fails(ranks, tmp_path):
    ranks(2).run(signal_in_failing_backward, tmp_path)


def get_stuck(path, in_own_collective):
    """Rank 1 waits for rank 0 where no signal reaches it, or stays away while rank 0 waits."""
    model, optimizer = build()
    step(model, optimizer)
    interrupts.SECONDS_UNTIL_STUCK = rank_sync.SECONDS_TO_MEET = 0.3
    start = time.monotonic()
    if dist.get_rank() == 1:
        dist.barrier()
    else:
        with handled_by(signal.default_int_handler):
            try:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
                time.sleep(60) if in_own_collective else step(model, optimizer)
            except KeyboardInterrupt:
                with pytest.raises(ZfxError):
                    zfx.save(path, model, optimizer)
        dist.barrier()
    with pytest.raises(ZfxError):
        zfx.save(path, model, optimizer)
    return time.monotonic() - start


@pytest.mark.parametrize("in_own_collective", [False, True])
def test_nobody_waits_for_the_timeout_when_a_rank_does_not_come(tmp_path, in_own_collective):
    with fresh_ranks(2) as group:
        assert max(group.run(get_stuck, tmp_path, in_own_collective)) < 30
    assert zfx.checkpoint.latest(tmp_path) is None


class Halting(torch.optim.SGD):
    halt = staticmethod(lambda: None)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().sub_(parameter.grad)
            self.halt()


def test_half_an_update_is_never_saved(tmp_path):
    model = build()[0]
    optimizer = Halting(model.parameters())
    zfx.save(tmp_path, model, optimizer)
    optimizer.halt = lambda: 1 / 0
    with handled_by(signal.default_int_handler):
        with pytest.raises(ZeroDivisionError):
            step(model, optimizer)
        with pytest.raises(KeyboardInterrupt):  # The failed step holds back no signal.
            signal.raise_signal(signal.SIGTERM)
    with pytest.raises(CheckpointError, match="begun and not ended"):
        zfx.save(tmp_path, model, optimizer)
    zfx.load(tmp_path, model, optimizer)
    zfx.save(tmp_path, model, optimizer)


def test_a_second_ctrl_c_cuts_in_and_its_handler_may_not_save(tmp_path, monkeypatch):
    model = build()[0]
    optimizer = Halting(model.parameters())
    optimizer.halt = lambda: signal.raise_signal(signal.SIGINT)
    monkeypatch.setattr(interrupts, "SECONDS_OF_ECHO", 0)
    previous = signal.signal(signal.SIGINT, lambda *_: zfx.save(tmp_path, model, optimizer))
    try:
        with pytest.raises(CheckpointError, match="second Ctrl-C"):
            step(model, optimizer)
        optimizer.halt = lambda: None
        step(model, optimizer)
    finally:
        signal.signal(signal.SIGINT, previous)


class Talker(Net):
    def generate(self):
        for token in range(100):
            if token == 3:
                signal.raise_signal(signal.SIGTERM)
            self(torch.ones(2, 4))
            self.spoken = token + 1


def interrupt_generation(path):
    model = zfx.compile(seeded(Talker), stage=3, bucket_size=20)

    def handler(*_):
        zfx.save(path, model)
        raise SystemExit

    with handled_by(handler), pytest.raises(SystemExit):
        model.generate()
    zfx.load(path, model)
    torch.testing.assert_close(zfx.full_state_dict(model), dict(seeded(Talker).state_dict()))
    return model.spoken


def test_generation_is_interrupted_between_tokens(ranks, tmp_path):
    assert ranks(2).run(interrupt_generation, tmp_path) == [3, 3]
