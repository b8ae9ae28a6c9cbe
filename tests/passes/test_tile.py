"""Blocks in tiles, checkpoints undone and activations on the host, against plain PyTorch on simulated ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zfx.ir import ops
from zfx.ir.graph import find, info, is_tensor_flight, phase_of, tensors_in
from zfx.ir.setting import Offloaded
from zfx.ir.tokens import name_of
from zfx.ir.values import Phase
from zfx.passes.memory import tile
from zfx.testing import Case, check

aten = torch.ops.aten
WIDTH, INNER, HEADS, LENGTH = 16, 44, 4, 5


class Block(nn.Module):
    def __init__(self, attention, dropout):
        super().__init__()
        self.attention, self.dropout = attention, dropout
        self.first, self.second, self.out = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.query, self.key, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
        self.gate, self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

    def attend(self, query, key, value):
        if self.attention != "grouped":
            key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (key, value))
        if self.attention == "eager":
            return (query @ key.mT + torch.full((LENGTH, LENGTH), -1e4).triu(1)).softmax(-1) @ value
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.attention == "grouped")

    def forward(self, x):
        normed, turn = self.first(x), torch.arange(LENGTH, dtype=x.dtype).cos()[:, None]
        query, key, value = (
            f(normed).unflatten(2, (-1, 4)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        x = x + self.out(self.attend(query * turn, key * turn, value).transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + F.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)), self.dropout)


class Transformer(nn.Module):
    def __init__(self, attention="grouped", reentrant=False, dropout=0.0, depth=1):
        super().__init__()
        torch.manual_seed(0)
        self.start, self.reentrant = nn.Linear(3, WIDTH), reentrant
        self.blocks = nn.ModuleList(Block(attention, dropout) for _ in range(depth))

    def inputs(self, generator, rows):
        return torch.randn(rows, LENGTH, 3, generator=generator)

    def forward(self, x):
        x = self.start(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def final(model, strategy, **job):
    return list(check(Case(model, strategy=strategy, **job), each_pass=False).graphs.values())[-1]


@pytest.mark.parametrize(
    ("model", "job"),
    [
        (Transformer("grouped", depth=2), {"ranks": 2, "options": {"stage": 3, "bucket_size": 600}}),
        (Transformer("repeated", reentrant=True), {"ranks": 2, "batches": "symbolic"}),
        (Transformer("eager"), {"options": {"fuse": True}}),
    ],
    ids=["grouped", "repeated", "eager"],
)
def test_no_whole_inner_activations_or_scores_exist(model, job):
    graph = final(model, {"tile": 3}, **job)
    shapes = [value.shape for node in graph.nodes for value in tensors_in(info(node).result) if value.bucket is None]
    assert not [
        shape for shape in shapes if INNER in shape and len(shape) > 1 and WIDTH not in shape and 1 not in shape
    ]
    assert not [shape for shape in shapes if shape[-2:] == (LENGTH, LENGTH) and len(shape) > 2]
    assert not [node for node in graph.nodes if "attention" in name_of(node)]


class Attention(nn.Module):
    def __init__(self, split):
        super().__init__()
        torch.manual_seed(0)
        self.split, self.first, self.last = split, nn.Linear(3, 24), nn.Linear(8, 3)

    def inputs(self, generator, rows):
        return 3 * torch.randn(rows, LENGTH, 3, generator=generator)

    def block(self, x):
        heads = (each.transpose(1, 2) for each in self.split(self.first(x)))
        return self.last(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False).square().mean()


SPLITS = {
    "scaled": lambda x: [(part * 0.5).unflatten(2, (2, 4)) for part in x.chunk(3, -1)],
    "selected": lambda x: [x.unflatten(2, (3, 2, 4))[:, :, part] for part in range(3)],
    "transposed": lambda x: [(part.unflatten(2, (2, 4)).mT * 0.5).mT for part in x.chunk(3, -1)],
}


@pytest.mark.parametrize("split", SPLITS)
def test_attention_in_groups_of_heads_gets_each_head_contiguous(split):
    graph = final(Attention(SPLITS[split]), {"tile": 3})
    assert split == "transposed" or not [node for node in graph.nodes if "attention" in name_of(node)]


class NormedHeads(Attention):
    def forward(self, x):
        query, key, value = (each.transpose(1, 2) for each in self.split(self.first(x)))
        mixed = F.scaled_dot_product_attention(F.layer_norm(query, (4,)), key, value)
        return self.last(mixed.transpose(1, 2).flatten(2)).square().mean()


@pytest.mark.parametrize("phase", [Phase.FORWARD, Phase.BACKWARD])
def test_a_norm_that_is_tiled_by_heads_in_one_phase_only(phase, monkeypatch):
    stretches = tile._stretches
    monkeypatch.setattr(tile, "_stretches", lambda region: [s for s in stretches(region) if phase_of(s[0]) is phase])
    loops = find(final(NormedHeads(SPLITS["scaled"]), {"tile": 3}), ops.loop)
    assert any("layer_norm" in name_of(node) for loop in loops for node in loop.args[0].graph.nodes)


class ChannelsFirst(nn.Module):
    """Its residual lies in memory as a convolution left it."""

    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.then, self.convolution = then, nn.Conv1d(3, 4, 1)
        self.mlp = nn.Sequential(nn.Linear(4, INNER), nn.SiLU(), nn.Linear(INNER, 4))

    def inputs(self, generator, rows):
        return torch.randn(rows, 3, LENGTH, generator=generator)

    def block(self, x):
        x = self.convolution(x).mT
        return self.then((x + self.mlp(x)).mT).sin().cumsum(1).square().mean()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


@pytest.mark.parametrize(
    "then",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: x.as_strided((7,), (2,))[None],
        lambda x: x * torch.rand_like(x),
        lambda x: F.cross_entropy(x, x.argmax(1), reduction="none").cumsum(1),
    ],
    ids=["group_norm", "as_strided", "rand_like", "classes second"],
)
def test_ops_that_depend_on_strides_get_those_of_the_plain_model(then):
    final(ChannelsFirst(then), {"tile": 3})


@pytest.mark.parametrize("reentrant", [False, True])
def test_undone_checkpoints_repeat_nothing(reentrant):
    model = Transformer(reentrant=reentrant, dropout=0.2)
    repeats = [aten.silu.default, aten.addmm.default]
    assert find(final(model, {}), *repeats, phase=Phase.BACKWARD)
    assert not find(final(model, {"undoes_checkpoints": True}), *repeats, phase=Phase.BACKWARD)


def test_offloaded_activations_come_back():
    strategy = {"tile": 100, "undoes_checkpoints": True, "offloaded_activations": Offloaded.ALL}
    options = {"stage": 3, "offload_params": "cpu", "fuse": True}
    graph = final(Transformer(), strategy, ranks=2, options=options, without=("tile",))
    sent, fetched = (list(filter(is_tensor_flight, find(graph, op))) for op in (ops.offload, ops.prefetch))
    assert len(sent) == len(fetched) > 10
