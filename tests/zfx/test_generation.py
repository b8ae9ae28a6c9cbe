"""`generate` at stage 3."""

import pytest
import torch
from torch import nn

import zfx
from tests.training import rank_and_size, seeded
from zfx.engine.compiled_model import Engine
from zfx.integrations.deepspeed.stand_in.sharding import GatheredParameters


class Decoder(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(8, 8) for _ in range(6)))

    @torch.no_grad()
    def generate(self, rows, tokens):
        for _ in range(tokens):
            rows = self(rows).tanh()
        return rows


def counted(**options):
    model = zfx.compile(seeded(Decoder), stage=3, bucket_size=72, **options)
    buckets, started = Engine.of(model).gatherer.buckets, []
    gather = buckets.gather
    buckets.gather = lambda bucket, kind, exact=False: started.append(bucket) or gather(bucket, kind, exact)
    return model, started


def gathers(**options):
    model, started = counted(**options)
    call = torch.ones(8), 3 + rank_and_size()[0]
    for _ in range(2):
        started.clear()
        torch.testing.assert_close(model.generate(*call), seeded(Decoder).generate(*call))
    assert not Engine.of(model).gatherer._gathered
    return started


def test_weights_are_gathered_once_unless_memory_is_short(ranks):
    assert ranks(2).run(gathers) == [list(range(6))] * 2
    assert all(len(started) >= 18 for started in ranks(2).run(gathers, offload_params="cpu"))


def edit_and_generate(options):
    model, reference = counted(**options)[0], seeded(Decoder)
    blocks = zfx.gathered, lambda model: zfx.zero.GatheredParameters(model.parameters())
    for block in (*blocks, lambda model: GatheredParameters(model.parameters())):
        with block(model):
            for _ in range(2):
                for subject in (model, reference):
                    subject[5].bias.data.add_(0.25)
                torch.testing.assert_close(model.generate(torch.ones(8), 2), reference.generate(torch.ones(8), 2))


@pytest.mark.parametrize("options", [{}, {"offload_optimizer": "cpu", "persistence_threshold": 9}])
def test_generate_sees_the_edits_of_a_gathered_block(ranks, options):
    ranks(2).run(edit_and_generate, options)


def generate_in_deepspeeds_block():
    model, started = counted(precision="bf16")
    expected, exact = model.generate(torch.ones(8), 3), seeded(Decoder).state_dict()
    started.clear()
    with GatheredParameters(model.parameters()):
        assert torch.equal(model[0].weight, exact["0.weight"].bfloat16())
        assert model[0].weight.untyped_storage().nbytes() == 2 * 64
        assert torch.equal(model.generate(torch.ones(8), 3), expected) and not started
    with GatheredParameters(model[0].weight, modifier_rank=1):
        model[0].weight.data[0] = rank_and_size()[0]
    exact["0.weight"][0] = 1
    torch.testing.assert_close(dict(zfx.full_state_dict(model)), dict(exact), atol=0, rtol=0)


def test_the_stand_ins_block_holds_16_bit_weights_and_generate_gathers_no_others(ranks):
    ranks(2).run(generate_in_deepspeeds_block)
