import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.zfx.report.models import Stack
from zfx.errors import ZfxError


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)

    def forward(self, scale=None, input_ids=None):
        return (self.head(self.embedding(input_ids)) * scale).sum()


def measure_steps(stage, optimizer_class):
    model = zfx.compile(Tagger(), stage=stage)
    optimizers = [optimizer_class(part.parameters(), lr=0.1) for part in (model.embedding, model.head)]
    ids = torch.zeros(2, 5 + dist.get_rank(), dtype=torch.int64)
    readings, ends = [], []
    for micro_batches, pause in ((1, 0), (3, 0.2), (2, 0)):
        time.sleep(pause)
        with torch.no_grad():
            model(torch.ones(()), input_ids=ids)
        for _ in range(micro_batches):
            model(torch.ones(()), input_ids=ids).backward()
        for optimizer in optimizers:
            before_last_update = time.perf_counter()
            optimizer.step()
        ends.append((before_last_update, time.perf_counter()))
        model.zero_grad()
        readings.append(zfx.metrics(model))
    if dist.get_rank() == 0:
        assert zfx.metrics(model) == readings[-1]
    return readings, ends


@pytest.mark.parametrize(("stage", "optimizer_class"), [(1, torch.optim.SGD), (3, zfx.optim.AdamW)])
def test_each_rank_gets_its_own_tokens_and_the_time_between_updates(ranks, stage, optimizer_class):
    for rank, (readings, ends) in enumerate(ranks(2).run(measure_steps, stage, optimizer_class, timeout=120)):
        assert [reading["tokens"] for reading in readings] == [n * 2 * (5 + rank) for n in (1, 3, 2)]
        assert readings[1]["step_seconds"] > 0.2
        for reading, earlier, later in zip(readings[1:], ends, ends[1:], strict=False):
            assert later[0] - earlier[1] < reading["step_seconds"] < later[1] - earlier[0]
            assert reading["tokens_per_second"] == reading["tokens"] / reading["step_seconds"]


def test_the_peak_is_each_steps_own():
    model = zfx.compile(Stack(depth=1))
    optimizer = zfx.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ZfxError, match=r"after optimizer\.step"):
        zfx.metrics(model)
    peaks = []
    for extra in (0, 0, 200_000_000, 0):
        torch.ones(extra, dtype=torch.uint8)
        model(torch.randn(2, 3, 32)).backward()
        optimizer.step()
        peaks.append(zfx.metrics(model)["peak_bytes"])
    assert zfx.metrics(model)["tokens"] == 6
    assert [peaks[2] - peaks[1], peaks[2] - peaks[3]] == pytest.approx([200e6, 200e6], rel=0.2)


def test_a_body_and_a_head_that_are_called_apart_count_each_token_once():
    model = zfx.compile(Tagger())
    model.head(model.embedding(torch.zeros(2, 5, dtype=torch.int64))).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert zfx.metrics(model)["tokens"] == 10
