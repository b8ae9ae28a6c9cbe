"""`generate` at stage 3."""

import copy

import pytest
import torch
from torch import nn

import zfx
from tests.training import assert_same_weights, rank_and_size, seeded
from zfx.engine.compiled_model import Engine
from zfx.errors import ZfxError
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


class Teller(nn.Sequential):
    def __init__(self, quirk=None):
        super().__init__(*(nn.Linear(8, 8) for _ in range(3)))
        self.quirk, self.kinds = quirk, []

    def forward(self, rows):
        self.kinds.append(type(self[1].weight))
        if self.quirk == "edits" or (self.quirk == "edits late" and len(self.kinds) > 2):
            self[1].weight.mul_(0.5)
        if self.quirk == "mixes dtypes" and len(self.kinds) > 1:
            rows = rows.float()
        return super().forward(rows)

    @torch.inference_mode()
    def generate(self, rows):
        self.kinds.clear()
        for _ in range(4):
            rows = self(rows).to(rows.dtype)
        return rows


def decode_on_plain_tensors(stage):
    for quirk in (None, "edits", "mixes dtypes"):
        precision, tolerance = ("bf16", 0.02) if quirk == "mixes dtypes" else (None, 1e-6)
        reference = seeded(lambda: Teller(quirk))  # noqa: B023
        model = zfx.compile(copy.deepcopy(reference), stage=stage, precision=precision)
        for _ in range(2):
            got, expected = (subject.generate(torch.ones(8)).float() for subject in (model, reference))
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
            assert model.kinds.count(nn.Parameter) == (0 if quirk else 2)
            for subject in (model, reference):
                subject.quirk = None
                subject(torch.ones(8)).sum().backward()
                torch.optim.SGD(subject.parameters(), lr=0.1).step()
                subject.quirk = quirk
        assert_same_weights(model, reference, tolerance)
    with pytest.raises(ZfxError, match=r"changes 1\.weight in place"):
        zfx.compile(Teller("edits late"), stage=stage).generate(torch.ones(8))


@pytest.mark.parametrize("stage", [2, 3])
def test_decoding_goes_on_with_ordinary_tensors_unless_a_weight_needs_zfx(ranks, stage):
    ranks(2).run(decode_on_plain_tensors, stage)
