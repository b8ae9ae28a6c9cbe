"""Real runs under a budget."""

import ctypes
import functools
import gc
import time
import weakref
from pathlib import Path

import pytest
import torch

import zfx
from tests.ranks import fresh_ranks
from tests.training import check_parity, rank_and_size, seeded
from tests.zfx.planning.budget.models import WIDTH, Stack
from zfx.budget import BudgetError
from zfx.engine.compiled_model import Engine

BUCKETS = {"bucket_size": 40000}
LOSS = torch.nn.Module.__call__
SHALLOW = functools.partial(Stack, depth=2)


class Branching(Stack):
    def forward(self, hidden):
        return super().forward(hidden if hidden.numpy().any() else -hidden)


def smallest(rows, model=None, width=WIDTH, **options):
    with pytest.raises(BudgetError) as caught:
        batch = (torch.zeros(rows, width),)
        zfx.plan(model or Stack(), batch, world_size=rank_and_size()[1], memory_budget=1, **BUCKETS | options)
    return caught.value.smallest


def batches(rows_of):
    return lambda generator, step, rank: torch.randn(rows_of(step, rank), WIDTH, generator=generator)


def strategy_of(model):
    return Engine.of(model).setting.strategy


def train_with_uneven_shapes(factor, folder, options):
    budget = int(smallest(256, **options) * factor)
    make_batch = batches(lambda step, rank: (8, 256)[rank])
    options = options | BUCKETS | {"memory_budget": budget, "offload_dir": folder}
    model = check_parity(Stack, make_batch, LOSS, micro_batches=2, no_sync=True, clip=0.5, **options)
    assert zfx.explain(model).peak_bytes <= budget
    return strategy_of(model)


@pytest.mark.parametrize(
    ("factor", "options", "recomputes"),
    [
        (1, {"stage": 3}, True),
        (1.5, {"stage": "auto", "offload_optimizer": "nvme", "offload_params": "cpu"}, True),
        (100, {"stage": "auto", "offload_optimizer": "cpu"}, False),
    ],
)
def test_ranks_with_different_shapes_follow_one_plan(ranks, tmp_path, factor, options, recomputes):
    first, second = ranks(2).run(train_with_uneven_shapes, factor, tmp_path, options)
    assert first == second
    assert bool(first.recompute) == recomputes


def refuse_and_retry():
    batch = torch.zeros((8, 256)[rank_and_size()[0]], WIDTH)
    with pytest.raises(BudgetError, match="weights alone"):
        zfx.compile(Stack(), 3, memory_budget="100KiB", **BUCKETS)
    model = zfx.compile(seeded(Stack), 3, memory_budget="1MiB", **BUCKETS)
    with pytest.raises(BudgetError, match="smallest budget that works") as caught:
        model(batch)
    torch.testing.assert_close(zfx.full_state_dict(model), dict(seeded(Stack).state_dict()))
    assert caught.value.smallest == smallest(256, stage=3)
    zfx.compile(Stack(), 3, memory_budget=caught.value.smallest, **BUCKETS)(batch).backward()


def test_every_rank_is_told_the_smallest_budget(ranks):
    ranks(2).run(refuse_and_retry)


def grow(factor, stage):
    """The last rank's batch grows after a plan was made for small ones, in the middle of accumulating."""
    budget, calls, used = int(smallest(512, stage=stage) * factor), [], []

    def loss_of(model, batch):
        compiled = hasattr(model, "no_sync")
        large = len(calls) >= 3 and batch[0, 0] == rank_and_size()[1] - 1
        loss = model(batch.repeat(64, 1) if large else batch)
        if compiled:
            calls.append(strategy_of(model))
            used.append(zfx.explain(model).peak_bytes)
        return loss

    def make_batch(generator, step, rank):
        return torch.randn(8, WIDTH, generator=generator).index_fill(1, torch.tensor(0), rank)

    check_parity(Stack, make_batch, loss_of, micro_batches=2, stage=stage, memory_budget=budget, **BUCKETS)
    assert max(used) <= budget
    return calls[0], calls[-1]


def test_a_larger_batch_is_first_met_by_recomputing_on_its_own_rank(ranks):
    for before, after in ranks(2).run(grow, 1.4, 3):
        assert before == after


def test_a_still_tighter_fit_moves_the_state_on_all_ranks(ranks):
    (before, after), other = ranks(2).run(grow, 1, "auto")
    assert (before, after) == other
    assert before.stage == 1 < after.stage


def outgrow():
    rank = rank_and_size()[0]
    model = zfx.compile(Stack(), 2, memory_budget=smallest(64, stage=2), **BUCKETS)
    model(torch.zeros(8, WIDTH)).backward()
    with pytest.raises(BudgetError) as caught:
        model(torch.zeros((8, 512)[rank], WIDTH))
    assert caught.value.smallest == smallest(512, stage=2)
    model(torch.zeros(8, WIDTH)).backward()


def test_a_batch_that_cannot_fit_is_refused_on_every_rank_and_training_goes_on(ranks):
    ranks(2).run(outgrow)


def evaluate_first(folder):
    def evaluate(model, step):
        # At first weights are sharded and all ranks take part. Later one rank may evaluate alone.
        if step == 0 or rank_and_size()[0] == 0:
            with torch.no_grad():
                model(torch.ones(32, WIDTH))
        if step == 0 and hasattr(model, "no_sync"):
            assert strategy_of(model).offloaded_weights

    options = {"stage": "auto", "offload_params": "nvme", "offload_dir": folder, "memory_budget": "1GiB"}
    model = check_parity(SHALLOW, batches(lambda *_: 8), LOSS, between=evaluate, family="torch", **options, **BUCKETS)
    assert strategy_of(model).stage == 1


def test_an_evaluation_before_training_commits_to_no_plan(ranks, tmp_path):
    ranks(2).run(evaluate_first, tmp_path)


def resume(folder):
    def start():
        options = {"stage": "auto", "offload_optimizer": "nvme", "offload_dir": folder, "memory_budget": "1GiB"}
        model = zfx.compile(seeded(SHALLOW), precision="bf16", **options, **BUCKETS)
        return model, zfx.optim.AdamW(model.parameters())

    def step(model, optimizer):
        model(torch.ones(8, WIDTH) * rank_and_size()[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
        return zfx.full_state_dict(model)

    first, second = start(), start()
    step(*first)
    zfx.save(folder / "checkpoint", *first)
    zfx.load(folder / "checkpoint", *second)
    torch.testing.assert_close(step(*second), step(*first), atol=0, rtol=0)


def test_state_that_was_loaded_before_the_plan_moves_with_it(ranks, tmp_path):
    ranks(2).run(resume, tmp_path)


def train_opaque():
    model = check_parity(Branching, batches(lambda *_: 8), LOSS, stage="auto", memory_budget="1GiB", **BUCKETS)
    return " ".join(str(zfx.explain(model)).split())


def test_an_opaque_models_report_says_what_is_not_counted(ranks):
    for report in ranks(2).run(train_opaque):
        assert "activations and temporaries are not counted" in report


def test_stage_auto_needs_no_budget():
    assert strategy_of(check_parity(Stack, batches(lambda *_: 8), LOSS, stage="auto")).stage == 1


def resident(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def collect():
    while gc.collect():
        pass
    ctypes.CDLL(None).malloc_trim(0)


def measure_peaks(factors):
    """The kernel's count, since large buffers are mapped outside torch's allocator."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    make_model, rows, width = functools.partial(Stack, 256, 6), 1024, 256
    least, peaks = smallest(rows, make_model(), width, stage=3, bucket_size=600000), []
    for factor in factors:
        model = zfx.compile(make_model(), 3, memory_budget=int(least * factor), bucket_size=600000)
        optimizer = zfx.optim.AdamW(model.parameters())
        for micro_batches in (1, 2):
            collect()
            Path("/proc/self/clear_refs").write_text("5")
            for _ in range(micro_batches):
                model(torch.ones(rows, width)).backward()
            optimizer.step()
            optimizer.zero_grad()
        peak, planned = resident("VmHWM"), zfx.explain(model).peak_bytes
        dropped = weakref.ref(model)
        del model, optimizer
        while dropped() is not None:  # The gather of updated weights holds the model until it ends.
            time.sleep(0.05)
            gc.collect()
        collect()
        peaks.append((int(least * factor), planned, peak - resident("VmRSS")))
    return peaks


@pytest.mark.skipif(torch.cuda.is_available() or not Path("/proc/self").exists(), reason="reads Linux's counters")
def test_real_memory_stays_within_the_budget():
    with fresh_ranks(2) as group:
        for budget, planned, measured in group.run(measure_peaks, (1, 1.5))[0]:
            assert planned <= budget
            assert 0.9 * planned < measured < 1.05 * budget
