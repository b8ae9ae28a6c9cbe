import copy
import random

import pytest
import torch
from torch import nn

import zfx
from tests.training import Awkward
from tests.zfx.report.models import Block, PaperModel, Stack, numel
from zfx.errors import OptionError

X = (torch.randn(8, 32),)


@pytest.mark.parametrize(("stage", "gigabytes", "traffic"), [(0, 120, 2), (1, 31.4, 2), (2, 16.6, 2), (3, 1.6, 3)])
def test_the_table_of_the_zero_paper(stage, gigabytes, traffic):
    report = zfx.plan(PaperModel(), PaperModel.inputs, world_size=64, stage=stage, precision="bf16", grad_dtype="bf16")
    assert round(report.state_bytes / 1e9, 1) == gigabytes
    assert report.wire_bytes == pytest.approx(traffic * 2 * 7.5e9 * 63 / 64, rel=1e-5)  # slots are aligned
    assert {type(report.state_bytes), type(report.peak_bytes), type(report.wire_bytes)} == {int}


@pytest.mark.parametrize("offload", [{}, {"offload_optimizer": "nvme", "offload_params": "cpu"}])
def test_state_counts_all_tiers_and_the_peak_only_the_device(offload):
    model = Stack(depth=16)
    report = zfx.plan(model, X, world_size=4, stage=3, precision="bf16", bucket_size=9000, **offload)
    assert report.state_bytes == (18 if offload else 16) * numel(model) // 4
    assert (report.peak_bytes < report.state_bytes) == bool(offload)
    assert ("state on nvme" in str(report)) == ("cpu to device" in str(report)) == bool(offload)


def test_frozen_weights_have_no_gradient_or_moments_even_if_never_read():
    model = Stack()
    model.spare = nn.Linear(32, 32, bias=False).requires_grad_(False)
    model.layers[0].requires_grad_(False)
    frozen = numel(model.spare) + numel(model.layers[0])
    report = zfx.plan(model, X, world_size=1, bucket_size=1024)
    assert report.state_bytes == 4 * frozen + 16 * (numel(model) - frozen)


def test_the_graph_does_not_grow_with_the_ranks():
    sizes = [len(zfx.plan(Stack(), X, world_size=n, stage=3).listing().splitlines()) for n in (8, 1024)]
    assert sizes[0] == sizes[1]


def test_meta_and_real_models_and_inputs_give_one_plan():
    model = Awkward()
    tokens = torch.zeros(2, 5, dtype=torch.int64)
    real = zfx.plan(model, (tokens,), world_size=3, precision="bf16")
    with torch.device("meta"):
        model = Awkward()
    meta = zfx.plan(model, {"tokens": tokens.to("meta")}, world_size=3, precision="bf16")
    assert real.listing().count("bfloat16") > 50
    assert (real.peak_bytes, real.wire_bytes) == (meta.peak_bytes, meta.wire_bytes)


def test_inputs_are_cast_as_the_engine_casts_them():
    assert "input_0 = input: bfloat16[8, 32]" in zfx.plan(Stack(), X, world_size=2, precision="bf16").listing("trace")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.block, self.calls, self.seen = nn.BatchNorm1d(32), Block(32), 0, []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        self.seen.append(random.random())
        return nn.functional.dropout(self.block(self.norm(x) + torch.randn(32))).sum()


def test_planning_leaves_the_model_and_the_generators_as_they_were():
    model = Stateful()
    before, generators = copy.deepcopy(model), (torch.get_rng_state().tolist(), random.getstate())
    assert zfx.plan(model, X, world_size=2, precision="bf16").opaque
    assert (model.calls, model.seen) == (0, [])
    assert generators == (torch.get_rng_state().tolist(), random.getstate())
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert vars(model).keys() == vars(before).keys()
    zfx.compile(model)(*X).backward()


def test_a_compiled_model_can_be_planned_for_other_ranks_and_trains_on():
    plain = Stack().bfloat16()
    compiled = zfx.compile(copy.deepcopy(plain), stage=1)
    loss = compiled(X[0].bfloat16())
    plans = [zfx.plan(model, (X[0].bfloat16(),), world_size=8, stage=3) for model in (plain, compiled)]
    assert str(plans[0]) == str(plans[1])
    loss.backward()
    assert compiled(X[0].bfloat16()) == loss


def test_an_untraceable_model_is_planned_like_its_traceable_twin():
    class Ungated(nn.Module):
        def __init__(self, gate):
            super().__init__()
            self.linear, self.scale = gate.linear, gate.scale

        def forward(self, x):
            return self.linear(x).tanh() * self.scale

    model, inputs = Stack(depth=6, gates=[1, 4]), (torch.randn(512, 32),)
    estimate = zfx.plan(model, inputs, world_size=2, stage=3)
    model.layers[1], model.layers[4] = Ungated(model.layers[1]), Ungated(model.layers[4])
    exact = zfx.plan(model, inputs, world_size=2, stage=3)
    assert [region.module for region in estimate.opaque] == ["layers.1", "layers.4"]
    assert "estimates" in str(estimate) and "estimates" not in str(exact)
    assert (estimate.state_bytes, estimate.wire_bytes) == (exact.state_bytes, exact.wire_bytes)
    assert estimate.peak_bytes == pytest.approx(exact.peak_bytes, rel=0.1)


class Picky(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.first, self.last, self.pick = Block(32), Block(32), pick

    def forward(self, x):
        return self.last(self.pick(self.first(x))).sum()


@pytest.mark.parametrize(
    ("pick", "reaches_the_end"),
    [
        (lambda x: x[x[:, 0] > 0], True),
        (lambda x: x[torch.where(x[:, 0] > 0)[0]], True),
        (lambda x: x * x.sum(1).tolist()[0] * x.max().item(), True),
        (lambda x: x * 2 if torch.equal(x, x.relu()) else x, True),
        (lambda x: x[x.argmax(1).unique()], False),
    ],
)
def test_code_that_needs_data_is_planned_as_far_as_it_goes(pick, reaches_the_end):
    model = Picky(pick)
    report = zfx.plan(model, X, world_size=2, stage=2)
    assert [region.module for region in report.opaque] == [""]
    assert ("can't go on without data" not in " ".join(str(report).split())) == reaches_the_end
    assert report.wire_bytes == 4 * numel(model)


def test_a_budget_is_kept_and_the_choice_is_told():
    model, inputs = Stack(depth=4), (torch.randn(64, 32),)
    budget = zfx.plan(model, inputs, world_size=4, stage=1, bucket_size=9000).peak_bytes - 1
    report = zfx.plan(model, inputs, world_size=4, stage="auto", memory_budget=budget, bucket_size=9000)
    assert report.peak_bytes <= budget
    assert "budget" in str(report)
    with pytest.raises(OptionError, match="smallest"):
        zfx.plan(model, inputs, world_size=4, memory_budget=1000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gpt2"}, "takes a torch.nn.Module"),
        ({"inputs": 3}, "tuple of arguments or a dict"),
        ({"inputs": (torch.randn(8, 31),)}, "fails on these inputs"),
        ({"inputs": {"y": X[0]}}, "unexpected keyword argument 'y'"),
        ({"world_size": 0}, "world_size must be"),
        ({"world_size": 2.0}, "world_size must be"),
        ({"stage": 4}, "Unknown stage"),
        ({"precission": "bf16"}, "Did you mean precision"),
        ({"device": "h1000"}, "Unknown device 'h1000': use one of"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_usable(changes, message):
    model = Stack()
    with pytest.raises(OptionError, match=message):
        zfx.plan(**{"model": model, "inputs": X, "world_size": 2} | changes)
    assert copy.deepcopy(model)(*X) == model(*X)
