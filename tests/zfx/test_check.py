import contextlib
import os
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import Awkward, batch_for, compiled_regions, rank_and_size, seeded, tokens
from tests.zfx.access.common import run
from zfx.engine import check
from zfx.errors import OptionError, ZfxError
from zfx.ir.graph import Cursor, info, phase_of, value_of
from zfx.ir.values import Phase

aten = torch.ops.aten


def compiled(model, interval, **options):
    with mock.patch.dict(os.environ, ZFX_CHECK=str(interval)):
        return zfx.compile(model, **options)


class Busy(nn.Module):
    """Dropout, BatchNorm after a bias, a counting buffer, both kinds of checkpoint, and a path for each rank."""

    def __init__(self, is_partly_eager):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)) for _ in range(3)
        )
        self.heads = nn.ModuleList(nn.Linear(8, 11) for _ in range(2))
        self.register_buffer("scale", torch.ones(()))
        self.calls = [] if is_partly_eager else None

    def forward(self, tokens, head):
        if self.calls is not None:
            self.calls.append(tokens.sum().item())
        hidden = self.blocks[0](self.embed(tokens.flatten()) * self.scale.mul_(0.99).clone())
        hidden = checkpoint(self.blocks[1], hidden, use_reentrant=False)
        hidden = checkpoint(self.blocks[2], hidden, use_reentrant=True)
        logits = self.heads[head](hidden)
        return nn.functional.cross_entropy(logits.float(), tokens.flatten()), logits


def train(interval, is_partly_eager, options):
    rank = rank_and_size()[0]
    model = compiled(seeded(lambda: Busy(is_partly_eager)), interval, **options)
    optimizer, arrivals = zfx.optim.SGD(model.parameters(), lr=0.1), []
    model.heads[0].bias.register_hook(lambda gradient: arrivals.append(gradient.sum().item()))
    for step in range(3):
        for micro in range(2):
            with contextlib.nullcontext() if micro else model.no_sync():
                loss, logits = model(batch_for(tokens, step, rank, micro), rank)
                if step == 1 and options.get("precision") != "fp16":
                    logits.retain_grad()
                (loss + logits.float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (compiled_regions(model) == {""}) != is_partly_eager
    return zfx.full_state_dict(model), torch.get_rng_state(), model.calls, arrivals


def leaves_no_mark(is_partly_eager, options):
    with mock.patch.object(check, "deviation", wraps=check.deviation) as compared:
        unchecked = train(0, is_partly_eager, options)
        assert not compared.called
        torch.testing.assert_close(train(1, is_partly_eager, options), unchecked, atol=0, rtol=0)
        assert compared.call_count >= 6 * 15  # Each micro-batch trains that many weights.


@pytest.mark.parametrize(
    ("size", "is_partly_eager", "options"),
    [
        (0, False, {"stage": 0}),
        (2, False, {"stage": 1, "precision": "fp16"}),
        (2, True, {"stage": 2, "precision": "bf16", "offload_optimizer": "cpu"}),
        (2, False, {"stage": 3, "bucket_size": 60}),
        (2, True, {"stage": 3, "bucket_size": 60}),
    ],
    ids=str,
)
def test_checked_training_is_the_same_to_the_bit(ranks, size, is_partly_eager, options):
    run(ranks, size, leaves_no_mark, is_partly_eager, options)


def faulty(target, module, phase, rank):
    def triple(graph, setting):
        nodes = (node for node in graph.nodes if node.target is target and phase_of(node) is phase)
        node = next((node for node in nodes if info(node).module == module), None)
        if node is not None and rank_and_size()[0] == rank:
            wrong = Cursor.after(node).add(aten.mul.Tensor, node, 3.0, result=value_of(node))
            node.replace_all_uses_with(wrong, lambda user: user is not wrong)
        return graph

    triple.after = "simplify"
    return triple


FAULTS = [
    (aten.addmm.default, "blocks.2.1", Phase.FORWARD, r"blocks\.2\.1 is the first.*Forward"),
    (aten.tanh.default, "blocks.1", Phase.FORWARD, r"blocks\.1\.2 is the first.*Forward"),
    (aten.tanh_backward.default, "blocks.1", Phase.BACKWARD, r"blocks\.1\.2 is the first.*In backward"),
    (aten.sum.dim_IntList, "blocks.0.3", Phase.BACKWARD, r"blocks\.0\.3 is the first.*gradient of blocks\.0\.3\.bias"),
]


def catches(faults, options):
    rank, size = rank_and_size()
    for target, module, phase, message in (FAULTS[index] for index in faults):
        model = compiled(seeded(Awkward), 2, passes=[faulty(target, module, phase, size - 1)], **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(batch_for(tokens, 0, rank))["loss"].backward()
        optimizer.step()
        before = zfx.full_state_dict(model)
        model(batch_for(tokens, 1, rank))["loss"].backward()
        with pytest.raises(ZfxError, match=f"step 2 on rank {size - 1}, {message}"):
            optimizer.step()
        torch.testing.assert_close(zfx.full_state_dict(model), before, atol=0, rtol=0)


@pytest.mark.parametrize(("size", "options"), [(0, {"stage": 2}), (2, {"stage": 3, "precision": "bf16"})], ids=str)
def test_a_faulty_pass_is_caught_on_every_rank_before_the_update(ranks, size, options):
    run(ranks, size, catches, range(len(FAULTS)), options)


def test_a_module_is_named_within_a_fused_kernel():
    with mock.patch("zfx.runtime.executor.run_segment", lambda segment, *inputs: segment.eager(*inputs)):
        catches([1, 2], {"fuse": True})


def test_a_graph_that_has_gone_stale_is_caught():
    model = compiled(seeded(Awkward), 1)
    engine, optimizer = zfx.engine.compiled_model.Engine.of(model), zfx.optim.SGD(model.parameters(), lr=0.1)
    cache = engine.trace_cache(engine.interception.entries[0])
    found, find = [], cache.find
    cache.find = lambda *call: (found or found.append(find(*call)) or found)[0]  # as if a guard were missing
    model(batch_for(tokens, 0, 0))["loss"].backward()
    optimizer.step()
    model.blocks[1][0].eps = 10.0
    model(batch_for(tokens, 0, 0))["loss"].backward()
    with pytest.raises(ZfxError, match=r"blocks\.1\.0 is the first"):
        optimizer.step()


@pytest.mark.parametrize("name", ["llama", "bert", "mixtral"])
def test_rounding_in_bf16_raises_no_alarm(name):
    shape = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape["num_key_value_heads"] = 2
    config = transformers.AutoConfig.for_model(name, **shape, intermediate_size=64, use_cache=False, is_decoder=True)
    model = compiled(seeded(lambda: transformers.AutoModelForCausalLM.from_config(config)), 1, precision="bf16")
    optimizer, batch = zfx.optim.AdamW(model.parameters(), lr=1e-2), batch_for(tokens, 0, 0)
    with mock.patch.object(check, "deviation", wraps=check.deviation) as compared:
        for _ in range(3):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert compared.call_count > 3 * len(list(model.parameters()))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.ones(2, 4))

    def forward(self, scores):
        return self.experts[(scores * torch.tensor([1.0, 2.0])).topk(1).indices].sum()


def test_a_choice_that_rounding_tips_raises_no_alarm():
    def round_otherwise(graph, setting):
        (node,) = graph.find_nodes(op="call_function", target=aten.topk.default)
        scores = node.args[0]
        node.update_arg(0, Cursor.before(node).add(aten.round.decimals, scores, decimals=3, result=value_of(scores)))
        return graph

    round_otherwise.after = "simplify"
    model, plain, scores = compiled(Routed(), 1, passes=[round_otherwise]), Routed(), torch.tensor([2.0, 1.00001])
    for subject in (model, plain):
        subject(scores).backward()
    assert torch.equal(model.experts.grad, plain.experts.grad.flip(0))
    zfx.optim.SGD(model.parameters(), lr=0.1).step()


def test_a_batched_backward_passes_unchecked():
    model, plain = compiled(seeded(lambda: nn.Linear(3, 2)), 1), seeded(lambda: nn.Linear(3, 2))
    assert torch.equal(torch.autograd.functional.jacobian(model, torch.ones(3), vectorize=True), plain.weight)


def bad_intervals():
    rank = rank_and_size()[0]
    for interval, message in (("often", "is 'often'"), (-rank, "is '-1'"), (rank + 1, "disagree on ZFX_CHECK")):
        with pytest.raises(OptionError, match=message):
            compiled(nn.Linear(2, 2), interval)


def test_a_bad_interval_is_refused_on_every_rank(ranks):
    ranks(2).run(bad_intervals)
