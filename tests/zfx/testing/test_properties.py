"""The built-in passes, on random models and options."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.passes.graphs import Lambda, case_of
from zfx.errors import OptionError
from zfx.ir.graph import info, is_inner_exchange
from zfx.pipeline import OPTIONAL
from zfx.testing import Case, RandomModel, cases, check
from zfx.testing.random_model import MAKERS

EVERY_LAYER = RandomModel(list(MAKERS), width=5, frozen=[1])
STREAMED = {"stage": 3, "precision": "bf16", "offload_params": "nvme", "offload_optimizer": "nvme", "staging_size": 1}


@settings(max_examples=14)
@given(cases())
@example(Case(EVERY_LAYER, ranks=2, options=STREAMED, micro_batches=2, optimizer="adamw", max_grad_norm=0.2))
@example(
    Case(EVERY_LAYER, ranks=3, options={"stage": 1, "fuse": True}, strategy={"recompute": 1.0}, batches="symbolic")
)
def test_each_pass_keeps_the_step_and_the_last_graph_meets_the_formulas(case):
    check(case)


@settings(max_examples=10)
@given(cases(precision=None, grad_dtype=None, without=()), st.sets(st.sampled_from(OPTIONAL), min_size=1))
def test_optional_passes_change_no_result_in_any_subset(case, left_out):
    full, partial = (check(replace(case, without=names), each_pass=False) for names in ((), tuple(left_out)))
    assert not left_out & set(partial.graphs)
    torch.testing.assert_close(partial.weights, full.weights, rtol=1e-5, atol=1e-6)
    assert partial.state_bytes == full.state_bytes


@pytest.mark.parametrize(
    ("stage", "state", "traffic"), [(0, 16, 2), (1, 4 + 12 / 4, 2), (2, 2 + 14 / 4, 2), (3, 14 / 4, 3)]
)
def test_the_papers_table(stage, state, traffic):
    """No parameter needs padding, and backward reads every weight. Stage 3 saves the paper's 16-bit shard."""
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 8, bias=False))
    options = {"stage": stage, "precision": "bf16", "grad_dtype": "bf16"}

    def inputs(generator, rows):
        return torch.randn(rows, 8, generator=generator)

    outcome = check(Case(model, inputs, 4, options, optimizer="adamw", loss=torch.sum), each_pass=False)
    assert outcome.state_bytes == {"device": state * 256}
    assert outcome.wire_bytes == traffic * 2 * 256 * 3 / 4


def test_the_model_and_the_random_generator_are_left_alone():
    case = Case(RandomModel(["in place", "dropout"]), options={"precision": "bf16"})
    weights, state = {name: value.clone() for name, value in case.model.state_dict().items()}, torch.get_rng_state()
    check(case)
    torch.testing.assert_close(case.model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Case(nn.Linear(2, 2)), "inputs="),
        (lambda: Case(RandomModel(), optimizer="lion"), "Unknown optimizer 'lion'"),
        (lambda: Case(RandomModel(), without=("bucket",)), "Unknown optional pass 'bucket'"),
        (lambda: Case(RandomModel(["lstm"])), "Unknown layer 'lstm'"),
        (lambda: case_of(Lambda(lambda self, x: x @ self.a)), "must be a scalar"),
        (lambda: case_of(Lambda(lambda self, x: self.a.sum() * x.numpy().sum())), "is one graph"),
        (lambda: case_of(passes=[lambda graph, setting: None]), "must return the torch.fx.Graph"),
    ],
)
def test_bad_input(make, words):
    with pytest.raises(OptionError, match=words):
        check(make())


SPLIT = RandomModel(["attention", "dropout", "experts", "checkpointed", "window", "in place", "tied"], width=4)


@pytest.mark.parametrize(
    ("mesh", "experts"), [({"context": 3}, None), ({"shard": 2, "tensor": 2}, 2), ({"context": 2, "tensor": 2}, None)]
)
@settings(max_examples=2)
@given(st.data())
def test_inner_axes_keep_the_step(mesh, experts, data):
    case = data.draw(cases(model=SPLIT, ranks=math.prod(mesh.values()), mesh=mesh, expert_parallel=experts))
    last = check(case, each_pass=False).graphs["exchange"]
    assert {info(node).axes[0] for node in last.nodes if is_inner_exchange(node)} >= mesh.keys() - {"shard"}
