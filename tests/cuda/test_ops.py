"""Ops that torch takes only on CUDA, in each precision, traced and eagerly."""

import pytest
import torch
from torch import nn

from tests.cuda.jobs import Training
from tests.cuda.log import logged
from tests.cuda.op_cases import CASES, Around, as_given
from tests.training import opaque_regions, traces_made


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("case", CASES)
def test_an_op_runs(case, precision, is_eager):
    make_layer, call, shape, kernel = CASES[case]
    job = Training(Around(make_layer(), call, is_eager), as_given, stage=3, precision=precision)
    with logged() as log:
        job.step(x := torch.ones(shape, device="cuda", requires_grad=True))
    assert bool(opaque_regions(job.model)) == is_eager
    assert log.launches(kernel) and log.null_pointers() == [] and x.grad.shape == shape


def test_varying_lengths_share_a_graph():
    layer = nn.Sequential(nn.Linear(32, 32), nn.TransformerEncoderLayer(32, 2, 32, batch_first=True))
    job = Training(Around(layer, as_given, is_eager=False), as_given, stage=3)
    for length in range(9, 40, 3):
        job.step(torch.ones(4, length, 32, device="cuda"))
    assert not opaque_regions(job.model) and traces_made(job.model) <= 3
