"""`generate` at stage 3."""

import torch
from torch import nn

import zfx
from tests.training import rank_and_size, seeded
from zfx.engine.compiled_model import Engine


class Decoder(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(8, 8) for _ in range(6)))

    @torch.no_grad()
    def generate(self, rows, tokens):
        for _ in range(tokens):
            rows = self(rows).tanh()
        return rows


def gathers(**options):
    model = zfx.compile(seeded(Decoder), stage=3, bucket_size=72, **options)
    buckets, started = Engine.of(model).gatherer.buckets, []
    gather = buckets.gather
    buckets.gather = lambda bucket, kind: started.append(bucket) or gather(bucket, kind)
    call = torch.ones(8), 3 + rank_and_size()[0]
    for _ in range(2):
        started.clear()
        torch.testing.assert_close(model.generate(*call), seeded(Decoder).generate(*call))
    assert not Engine.of(model).gatherer._gathered
    return started


def test_weights_are_gathered_once_unless_memory_is_short(ranks):
    assert ranks(2).run(gathers) == [list(range(6))] * 2
    assert all(len(started) >= 18 for started in ranks(2).run(gathers, offload_params="cpu"))
