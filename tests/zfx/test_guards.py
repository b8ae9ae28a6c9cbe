"""Nothing is frozen into a trace."""

import dataclasses
import datetime
import math
import os
import signal
import time
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import at_alternating_stages, check_parity, opaque_regions, seeded, traces_made
from zfx.capture.cache import TRACES_KEPT
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError

GAIN = [1.0]


class Tunable(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.first, self.activation, self.last = nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)
        self.dropout = nn.Dropout(0.4)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.register_buffer("shift", torch.zeros(6))
        self.temperature, self.settings = 1.0, types.SimpleNamespace(weights={"main": 1.0})
        self.plain = torch.ones(3)

    def forward(self, x):
        hidden = self.frozen(self.dropout(self.activation(self.first(x) + self.shift)))
        factor = self.settings.weights["main"] * self.shared * GAIN[0] / self.temperature
        return (self.last(hidden).float() * self.plain * factor).square().mean()


def vectors(generator, step=0, rank=0):
    return torch.randn(4, 5, generator=generator)


def call(model, x):
    return model(x)


CHANGES = {
    "attribute": lambda model: setattr(model, "temperature", 2.0),
    "nested setting": lambda model: model.settings.weights.update(main=0.5),
    "class attribute": lambda model: setattr(Tunable, "shared", 0.7),
    "global": lambda model: GAIN.__setitem__(0, 0.6),
    "dropout rate": lambda model: setattr(model.dropout, "p", 0.1),
    "eval": lambda model: model.eval(),
    "eval of a child": lambda model: model.dropout.eval(),
    "child": lambda model: setattr(model, "activation", nn.Sigmoid()),
    "buffer in place": lambda model: model.shift.add_(1),
    "buffer replaced": lambda model: setattr(model, "shift", torch.ones(6)),
    "tensor attribute": lambda model: setattr(model, "plain", torch.arange(3.0)),
    "freezing": lambda model: model.first.weight.requires_grad_(False),
    "unfreezing": lambda model: model.frozen.requires_grad_(True),
    "forward hook": lambda model: model.first.register_forward_hook(lambda m, i, out: out * 2),
    "forward pre-hook": lambda model: model.activation.register_forward_pre_hook(lambda m, i: i[0] + 1),
    "backward hook": lambda model: model.last.register_full_backward_hook(lambda m, gi, go: (gi[0] * 3,)),
    "gradient hook": lambda model: model.last.weight.register_hook(lambda gradient: gradient * 0.1),
    "weights through .data": lambda model: [p.data.mul_(0.5) for p in model.parameters()],
    "weights under no_grad": lambda model: torch.no_grad()(lambda: model.last.bias.add_(1))(),
}


def train_with_change(change, stage):
    def between(model, step):
        if step == 2:
            CHANGES[change](model)

    try:
        model = check_parity(Tunable, vectors, call, stage=stage, steps=4, between=between, bucket_size=40)
    finally:
        Tunable.shared, GAIN[0] = 1.0, 1.0
    assert not opaque_regions(model)


@pytest.mark.parametrize(("change", "stage"), at_alternating_stages(CHANGES))
def test_a_change_takes_effect(ranks, change, stage):
    ranks(2).run(train_with_change, change, stage)


def unfreeze_in_bf16(stage):
    def between(model, step):
        model.frozen.requires_grad_(step > 0)

    model = check_parity(Tunable, vectors, call, stage=stage, precision="bf16", between=between, tolerance=0.02)
    assert model.frozen.weight.dtype is torch.float32


@pytest.mark.parametrize("stage", [2, 3])
def test_an_unfrozen_weight_gets_a_master(ranks, stage):
    ranks(2).run(unfreeze_in_bf16, stage)


def test_autocast_takes_effect():
    model = zfx.compile(nn.Linear(5, 5), stage=3)
    x = vectors(torch.Generator())
    assert model(x).dtype is torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        output = model(x)
    assert output.dtype is torch.bfloat16
    output.sum().backward()
    torch.testing.assert_close(model.weight.grad[0], x.sum(0), atol=0.05, rtol=0.02)


def test_dropout_draws_fresh_masks():
    model, x = zfx.compile(Tunable()), vectors(torch.Generator())
    assert len({model(x).item() for _ in range(4)}) == 4
    assert traces_made(model) == 1


def test_an_attribute_that_changes_at_every_step_ends_tracing():
    def between(model, step):
        model.temperature = numpy.float32(1 + step)  # It can't be a symbol.

    model = check_parity(Tunable, vectors, call, steps=20, between=between)
    assert "temperature" in opaque_regions(model)[""].reason
    assert Engine.of(model).trace_cache(model.forward).traces_made < 10


def test_an_attribute_that_forward_never_reads_stays_compiled():
    model = check_parity(Tunable, vectors, call, steps=20, between=lambda model, step: setattr(model, "epoch", step))
    assert not opaque_regions(model)
    assert traces_made(model) == 1


def test_a_new_learning_rate_never_retraces():
    model = zfx.compile(nn.Linear(5, 1, bias=False))
    optimizer = zfx.optim.SGD(model.parameters(), lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    before = model.weight.detach().clone()
    for _ in range(4):
        model(torch.ones(1, 5)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(model.weight.detach(), before - 1.875)
    assert traces_made(model) == 1


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    factor: float
    name: str


class TakesARecord(nn.Linear):
    def forward(self, batch):
        return Batch(super().forward(batch.x) * batch.factor, batch.x.shape[0], batch.name)


def test_the_cache_is_bounded_and_arguments_are_guarded(monkeypatch):
    monkeypatch.setattr("zfx.capture.cache.RETRACE_WINDOW", 0)
    model = zfx.compile(TakesARecord(5, 2))
    for factor in range(1, 20):
        x = torch.ones(factor % 3 + 2, 5)
        result = model(Batch(x, float(factor), str(factor)))
        torch.testing.assert_close(result.x, (x @ model.weight.T + model.bias) * factor)
        assert result.factor == len(x)
    assert len(Engine.of(model).trace_cache(model.forward).cached) == TRACES_KEPT


class InChunks(nn.Linear):
    def forward(self, x):
        return sum(nn.Linear.forward(self, x[start : start + 64]).sum() for start in range(0, x.shape[0], 64))


def test_a_loop_over_chunks_holds_for_many_lengths():
    def make_batch(generator, step, rank):
        return torch.randn(70 + step, 5, generator=generator) / 100

    model = check_parity(lambda: InChunks(5, 2), make_batch, call, steps=10, optimizer=("SGD", {"lr": 1e-4}))
    assert traces_made(model) == 2
    assert "range" not in globals()


class Annealed(nn.Linear):
    def forward(self, x):
        return (super().forward(x) if self.training else super().forward(x) / self.temperature).sum()


def test_an_attribute_that_only_one_path_reads_stays_guarded():
    model, x = zfx.compile(Annealed(5, 1)), torch.ones(1, 5)
    for epoch in range(1, 6):
        model.temperature = float(epoch)
        trained = model.train()(x)
        if epoch > 3:
            torch.testing.assert_close(model.eval()(x), trained / epoch)


class Collects(nn.Linear):
    def forward(self, batch):
        batch["output"] = super().forward(batch["x"])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_writes_to_an_argument_reach_the_caller(precision):
    batch = {"x": torch.ones(1, 5)}
    zfx.compile(Collects(5, 2), precision=precision)(batch)
    assert (batch["x"].dtype, batch["output"].shape) == (torch.float32, (1, 2))


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(5, 5)
        self.function, self.k = function, 1.0

    def forward(self, x):
        return self.function(self, super().forward(x))


ALWAYS_NEW = {
    "time": time.perf_counter,
    "datetime": lambda: datetime.datetime.now().microsecond,
    "a fresh generator": lambda: numpy.random.default_rng().random(),
    "a generator of torch's": lambda: torch.Generator().seed() % 1000003,
    "a clock that C calls": lambda: next(iter(time.perf_counter_ns, None)) % 1000003,
}


@pytest.mark.parametrize("source", ALWAYS_NEW)
def test_a_value_that_is_always_new_is_never_frozen(source):
    model = zfx.compile(Applies(lambda module, hidden: hidden.double() * ALWAYS_NEW[source]()))
    assert len({model(torch.ones(1, 5)).sum().item() for _ in range(4)}) == 4


def gradient_with_a_change_before_backward(function, compiled):
    model = seeded(lambda: Applies(lambda module, hidden: checkpoint(function, module, hidden, use_reentrant=False)))
    model = zfx.compile(model) if compiled else model
    loss = model(torch.ones(1, 5)).sum()
    model.k = 2.0
    loss.backward()
    assert model.k == 2.0
    return model


def test_a_change_before_backward_is_harmless_if_recomputation_comes_out_the_same():
    def warms_up(module, hidden):
        return hidden.sin() if module.k < 5 else hidden

    reference, model = (gradient_with_a_change_before_backward(warms_up, compiled) for compiled in (False, True))
    torch.testing.assert_close(model.weight.grad.detach(), reference.weight.grad)
    assert not opaque_regions(model)
    model(torch.ones(1, 5))
    assert "k in backward" in opaque_regions(model)[""].reason


def test_a_change_that_recomputation_would_see_is_refused():
    with pytest.raises(ZfxError, match=r"k changed between a forward and its backward.*test_guards\.py"):
        gradient_with_a_change_before_backward(lambda module, hidden: (hidden * module.k).sin(), compiled=True)


def test_a_call_of_another_compiled_model_runs_eagerly():
    teacher = zfx.compile(nn.Linear(5, 5).requires_grad_(False))
    model, x = zfx.compile(Applies(lambda module, hidden: teacher(hidden))), torch.ones(1, 5)
    torch.testing.assert_close(model(x), teacher(nn.functional.linear(x, model.weight, model.bias)))
    assert "another compiled model" in opaque_regions(model)[""].reason


def test_a_signal_handler_is_not_taken_for_the_models_code():
    received = []
    previous = signal.signal(signal.SIGUSR1, lambda number, frame: received.append(time.time()))
    model = zfx.compile(Applies(lambda module, hidden: hidden))
    sender = torch.library.custom_op("tests::send", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor")
    # Its fake kernel runs only while tracing, and the handler at the next instruction of the model's.
    sender.register_fake(lambda x: (os.kill(os.getpid(), signal.SIGUSR1), torch.empty_like(x))[1])
    model.function = lambda module, hidden: hidden * torch.ops.tests.send(hidden.detach())
    try:
        model(torch.ones(1, 5))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(received) == 1
    assert not opaque_regions(model)


def test_an_op_with_one_kernel_for_all_tensors_is_never_given_fakes():
    seen = []
    library = torch.library.Library("tests_pointer", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: seen.append(x.data_ptr()) or x * 2, "CompositeImplicitAutograd")
    model = zfx.compile(Applies(lambda module, hidden: torch.ops.tests_pointer.twice(hidden)))
    model(torch.ones(1, 5))
    assert len(seen) == 1 and seen[0]


def test_a_mode_around_the_call_takes_effect():
    class Doubles(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.tanh else result

    model, x = zfx.compile(Applies(lambda module, hidden: torch.tanh(hidden))), torch.ones(1, 5)
    plain = model(x)
    with Doubles():
        doubled = model(x)
    torch.testing.assert_close([doubled, model(x)], [plain * 2, plain])


def test_a_default_device_leaves_the_model_compiled():
    def forward(module, hidden):
        with_python_wrappers = torch.einsum("ij->ij", nn.functional.silu(hidden)).split(5, 1)[0]
        return with_python_wrappers.to(hidden.dtype) * torch.arange(5)

    plain, x = seeded(lambda: Applies(forward)), torch.ones(1, 5, requires_grad=True)
    model = zfx.compile(seeded(lambda: Applies(forward)))
    for twice in (False, True):
        with torch.device("cpu"):
            found, expected = (torch.autograd.grad(m(x).sum(), x, create_graph=twice) for m in (model, plain))
        torch.testing.assert_close(found, expected)
        assert not opaque_regions(model)


def test_inference_mode_is_seen():
    model = zfx.compile(Applies(lambda module, hidden: hidden * 0 + torch.is_inference_mode_enabled()))
    for inference in (False, True, False):
        with torch.inference_mode(inference), torch.no_grad():
            assert model(torch.ones(1, 5)).eq(inference).all()


class Remembers(nn.Linear):
    def forward(self, x, options):
        return super().forward(x) * 0 + (x is self.usual) + 2 * (options is self.defaults)


def test_an_argument_that_the_module_also_keeps_is_the_same_object():
    model = Remembers(5, 1)
    model.usual, model.defaults = torch.ones(1, 5), {}
    zfx.compile(model)
    calls = [(x, options) for options in ({}, model.defaults) for x in (torch.ones(1, 5), model.usual)]
    assert [model(*call).item() for call in calls] == [0, 1, 2, 3]


class Task:
    weight = 1.0


class Weighted(list):
    pass


class Weighs(nn.Linear):
    def forward(self, by_task, rows, sign):
        total = sum(task.weight * x for task, x in by_task.items()) + rows.weight * rows[0]
        return super().forward(total) * 0 + total * math.copysign(1, sign)


def test_all_that_an_argument_leads_to_is_guarded():
    model, task, rows = zfx.compile(Weighs(1, 1)), Task(), Weighted([torch.ones(1)])
    for task.weight, rows.weight, sign in ((1.0, 1.0, 0.0), (2.0, 1.0, 0.0), (2.0, 3.0, 0.0), (2.0, 3.0, -0.0)):
        assert model({task: torch.ones(1)}, rows, sign).item() == math.copysign(task.weight + rows.weight, sign)
    assert not opaque_regions(model)


def test_a_container_that_is_returned_twice_is_one_object():
    model = zfx.compile(Applies(lambda module, hidden: ([hidden],) * 2))
    (first, second), (third, _) = model(torch.ones(1, 5)), model(torch.ones(1, 5))
    assert first is second and first is not third


class Resolves(nn.Linear):
    def forward(self, z):
        return torch.view_as_real(z.resolve_conj()) + 0 * self.bias


def test_a_conjugated_argument_is_told_from_a_plain_one():
    model, z = zfx.compile(Resolves(1, 1)), torch.tensor(1 + 2j)
    assert [model(z).tolist(), model(z.conj()).tolist()] == [[1, 2], [1, -2]]


def test_a_module_made_in_forward_stays_compiled_after_torch_compile_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    model = zfx.compile(Applies(lambda module, hidden: nn.Tanh()(hidden)))
    model(torch.ones(1, 5))
    assert not opaque_regions(model)
