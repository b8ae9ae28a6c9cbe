import contextlib
import copy
import io
import logging
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import zfx
from tests.ranks import fresh_ranks
from tests.training import assert_same_weights, seeded
from zfx.access import gathering
from zfx.access.block_edits import fingerprint
from zfx.errors import OptionError, ZfxError
from zfx.zero import GatheredParameters, Init


def config(stage, **more):
    return {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": {"stage": stage}} | more


@contextlib.contextmanager
def warns(pattern):
    """With None, nothing may be said."""
    with mock.patch.object(logging.getLogger("zfx"), "handle") as handle:
        yield
    said = [call.args[0].getMessage() for call in handle.call_args_list]
    assert not said if pattern is None else len(said) == 1 and re.search(pattern, said[0]), said


def same(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_a_fingerprint_follows_the_values_alone():
    weight = torch.randn(64, 128)
    edits = [-weight, weight.flip(0), weight.roll(1, 1), weight.t().reshape(64, 128), weight.view(128, 64)]
    for position in (0, 5000, -1):
        edits.append(weight.clone())
        edits[-1].view(torch.int32).view(-1)[position] ^= 1
    assert len({fingerprint(tensor) for tensor in (weight, *edits)}) == len(edits) + 1
    for odd in (weight.t(), weight.view(-1)[1:], weight[:, 0], weight[0, 0], weight[:0], weight > 0, weight / 0 * 0):
        assert fingerprint(odd) == fingerprint(odd.clone(memory_format=torch.contiguous_format))


def small():
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))


def edits(stage, precision):
    rank, reference = dist.get_rank(), seeded(small)
    with Init():
        model = seeded(small)
    if stage is not None:
        zfx.compile(model, stage, precision=precision)

    def edit(amounts, modifier_rank, kept, warning):
        with warns(warning), GatheredParameters(model.parameters(), modifier_rank):
            same(model, reference)
            model[0].weight.data[4] += amounts[rank]
        reference[0].weight.data[4] += kept
        same(model, reference) if stage is None else assert_same_weights(model, reference, tolerance=0)

    edit((0, 0), None, 0, None)
    edit((1, 1), None, 1, None)
    edit((1, 2), None, 0, "dropped.*modifier_rank")
    with mock.patch.object(gathering, "PATIENCE_TO_EDIT", 0.1):
        edit((1, 0), None, 0, None if rank and stage in (0, 1, 2) else "dropped.*modifier_rank")
    edit((3, 3), None, 3, None)
    if stage is not None:
        earlier = model[1].bias.data
        with warns("earlier .data"), GatheredParameters(model[1].bias, 0):
            earlier.add_(1)
            for subject in (model, reference):
                subject[1].bias.data.fill_(0.5)
    edit((1, 2), 1, 2, None)
    edit((0, 2), 0, 0, "dropped.*rank 0 didn't.*modifier_rank")
    with pytest.raises(KeyError if rank else ZfxError, match="typo"), GatheredParameters(model[1].bias, 0):
        model[1].bias.data.zero_()
        if rank:
            raise KeyError("typo")
    with pytest.raises(OptionError, match="modifier_rank must be"), GatheredParameters(model[1].bias, 2):
        pass
    edit((0, 0), 0, 0, None)
    if stage is not None:
        with warns(r"1\.bias was dropped.*source" if rank else None), zfx.gathered(model, source=None):
            model[1].bias.data += rank
        with GatheredParameters(model.parameters()), torch.no_grad():
            for subject in (model, reference):
                subject[1].weight.zero_()
            torch.testing.assert_close(model(torch.ones(4)).float(), reference(torch.ones(4)), atol=4e-3, rtol=0)
        with GatheredParameters(model.parameters(), enabled=False):
            assert isinstance(model[0].bias, dist.tensor.DTensor)


@pytest.mark.parametrize(("stage", "precision"), [(None, None), (0, "bf16"), (1, None), (2, "bf16"), (3, "bf16")])
def test_an_edit_in_a_block_stays_or_is_reported(ranks, stage, precision):
    ranks(2).run(edits, stage, precision)


def read_alone(stage, precision):
    model, reference = zfx.compile(seeded(small), stage, precision=precision), seeded(small)
    with GatheredParameters(model[0].bias, modifier_rank=1):
        for subject in (model, reference):
            subject[0].bias.data.fill_(2)
    for subject in (model, reference):
        subject[1].bias.data.fill_(5)
    with mock.patch.object(gathering, "PATIENCE_TO_READ", 0.1):
        if dist.get_rank() == 0:
            with GatheredParameters(model.parameters()):
                same(model, copy.deepcopy(reference).bfloat16().float() if stage and precision else reference)
        dist.barrier()
        time.sleep(dist.get_rank() * 0.3)  # Too late to gather fp32, but not to edit.
        with GatheredParameters(model[0].weight):
            for subject in (model, reference):
                subject[0].weight.data[0] = 3
        time.sleep(dist.get_rank() * 0.05)
        for amount in (0, 1):  # A late rank's first block may meet the other's second.
            with GatheredParameters(model[0].bias):
                time.sleep(dist.get_rank() * 0.3 * (1 - amount))
                for subject in (model, reference):
                    subject[0].bias.data += amount
    assert_same_weights(model, reference, tolerance=0)


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (1, None), (2, "bf16")])
def test_before_stage_3_one_rank_may_read_alone(ranks, stage, precision):
    ranks(2).run(read_alone, stage, precision)


class Constructed(nn.Module):
    """Its constructor reads, aliases, ties and copies weights that are large enough to be paged."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 160)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(160, 2, 128, 0), 2, enable_nested_tensor=False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(160, 160))
        values = torch.empty(160, 160)
        self.mix = nn.Parameter(values)
        self.head = nn.Linear(160, 200)
        values.normal_(std=0.1)
        self.head.weight = self.embed.weight
        self.other = nn.Linear(160, 160)
        self.other.weight = nn.Parameter(self.mix * self.embed.weight.std())
        self.register_buffer("scale", 1 / self.embed.weight.detach().norm(dim=1))
        self.mix.tag = "kept"

    def forward(self, tokens):
        hidden = self.other(self.normed(self.encoder(self.embed(tokens))) @ self.mix)
        return (self.head(hidden) * self.scale).square().mean()


def is_in_a_file(parameter):
    return parameter.untyped_storage().filename is not None


def uses():
    rank, tokens = dist.get_rank(), torch.arange(6).view(3, 2)
    reference = seeded(Constructed)
    after_plain_build = torch.get_rng_state()
    own = torch.manual_seed(rank).get_state()
    with Init(config_dict_or_path=config(3)), Init():
        model = Constructed()
    assert torch.equal(torch.get_rng_state(), own if rank else after_plain_build)
    assert all(is_in_a_file(p) == (p.numel() >= 1 << 14) for p in model.parameters())
    assert model.head.weight is model.embed.weight and model.mix.tag == "kept"
    same(model, reference)
    if rank == 1:
        assert repr(model.mix) == repr(reference.mix)
        file = io.BytesIO()
        torch.save([model.state_dict(), model.mix], file)
        state, mix = torch.load(io.BytesIO(file.getvalue()))
        assert {type(value) for value in state.values()} == {torch.Tensor} and type(mix) is nn.Parameter
        torch.testing.assert_close(state, reference.state_dict())

    torch.manual_seed(5)
    reference = Constructed()
    model.load_state_dict(reference.state_dict())
    teacher, expected = copy.deepcopy(model).double().requires_grad_(False), copy.deepcopy(reference).double()
    assert is_in_a_file(teacher.embed.weight) and teacher.head.weight is teacher.embed.weight
    optimizer, plain = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference))
    engine = zfx.initialize(model=model, optimizer=optimizer, config=config(3))[0]
    for _ in range(2):
        engine.backward(engine(tokens) * teacher(tokens).float())
        engine.step()
        (reference(tokens) * expected(tokens).detach().float()).backward()
        plain.step()
        plain.zero_grad()
    assert_same_weights(model, reference)
    same(teacher, expected)


def test_every_rank_has_the_weights_of_a_plain_build_with_rank_zeros_seed(ranks):
    ranks(2).run(uses)


def other_sources():
    rank = dist.get_rank()
    with Init():
        model = nn.Linear(200, 200)
        model.bias = nn.Parameter(torch.from_numpy(np.random.default_rng(rank).random(200, np.float32)))
        if rank == 0:
            nn.init.eye_(model.weight)
    assert torch.equal(model.weight, torch.eye(200))
    assert model.bias.tolist() == np.random.default_rng(0).random(200, np.float32).tolist()

    torch.manual_seed(rank)
    built = nn.Linear(200, 200)
    Init(module=built)
    assert is_in_a_file(built.weight)
    same(built, seeded(lambda: nn.Linear(200, 200)))

    with mock.patch.object(tempfile, "tempdir", "/nonexistent"), pytest.raises(ZfxError, match="Set TMPDIR"), Init():
        nn.Linear(200, 200)
    with Init(enabled=False):
        assert type(nn.Linear(200, 200).weight) is nn.Parameter


def test_values_that_no_seed_decides_are_rank_zeros_too(ranks):
    ranks(2).run(other_sources)


def hugging_face(folder):
    shape = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    settings = transformers.LlamaConfig(**shape, num_attention_heads=2, tie_word_embeddings=True)
    reference = seeded(lambda: transformers.AutoModelForCausalLM.from_config(settings))
    reference.save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(dist.get_rank())
    with Init():
        fresh = transformers.AutoModelForCausalLM.from_config(settings)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.arange(8).view(2, 4)
    for model in (fresh, loaded):
        assert is_in_a_file(model.lm_head.weight) and model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model(tokens).logits, reference(tokens).logits)
        zfx.initialize(model=model, config=config(3))
        assert_same_weights(model, reference, tolerance=0)


def test_hugging_face_builds_and_loads(ranks, tmp_path):
    ranks(2).run(hugging_face, tmp_path)


def peak_shares():
    """The growth of this process's peak resident memory, as a share of the model's size."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def build(layers):
        with Init():
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
            model.apply(lambda module: [p.data.mul_(2) for p in module.parameters(recurse=False)])
        teacher = copy.deepcopy(model).requires_grad_(False)
        teacher.load_state_dict(model.state_dict())
        teacher.bfloat16()(torch.ones(1024, dtype=torch.bfloat16))
        built = peak()
        zfx.compile(model, stage=3)
        return built, peak()

    start = build(1)[1]
    return [(reached - start) / (64 << 22) for reached in build(64)]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's account of memory")
def test_no_rank_holds_the_whole_model():
    with fresh_ranks(2) as group:
        for built, sharded in group.run(peak_shares):
            assert built < 0.25 and sharded < 0.5 + 0.3
