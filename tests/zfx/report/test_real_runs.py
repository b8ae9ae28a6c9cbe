import pytest
import torch

import zfx
from tests.zfx.report.models import Stack
from tests.zfx.report.real_memory import compare


@pytest.mark.parametrize(
    "case",
    [
        {"stage": 0, "tokens": (1, 16)},
        {"stage": 1, "tokens": (4, 64), "precision": "bf16"},
        {"stage": 2, "tokens": (2, 64), "micro_batches": 2},
        {"stage": 3, "tokens": (4, 64), "precision": "bf16", "checkpointing": True},
    ],
    ids=lambda case: f"stage {case['stage']}",
)
def test_predicted_peak_is_within_a_tenth_of_a_real_run(ranks, case):
    for measured, planned, explained in ranks(2).run(compare, {"layers": 2, "width": 128}, **case):
        assert planned == explained == pytest.approx(measured, rel=0.1)


def profiled_ranges():
    model = zfx.compile(Stack(), stage=3, bucket_size=9000)
    optimizer = zfx.optim.AdamW(model.parameters())
    for profiling in (False, True):
        with torch.profiler.profile() if profiling else torch.enable_grad() as profile:
            model(torch.randn(2, 32)).backward()
            optimizer.step()
    names = [event.name for event in profile.events()]
    return [name for name in names if name.startswith("zfx::")]


def test_real_runs_carry_named_ranges(ranks):
    for names in ranks(2).run(profiled_ranges):
        # The update has a range for its norm, and one for the rest.
        assert [names.count(f"zfx::{phase}") for phase in ("forward", "backward", "update")] == [1, 1, 2]
        for layer in range(4):
            counts = [names.count(f"zfx::{op} layers.{layer}") for op in ("all_gather", "reduce_scatter", "update")]
            assert counts == [2, 1, 1]


def explained_by_one_rank():
    model = zfx.compile(Stack(gates=[1]), stage=3)
    model(torch.randn(2, 32)).backward()
    text = str(zfx.explain(model)) if torch.distributed.get_rank() == 0 else None
    model(torch.randn(2, 32)).backward()
    return text


def test_one_rank_alone_may_explain(ranks):
    assert "stage 3 on 2 ranks" in ranks(2).run(explained_by_one_rank, timeout=60)[0]
