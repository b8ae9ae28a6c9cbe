"""`fuse=True`. Inductor takes seconds for each segment, so most cases run the segments as they are."""

import functools
from unittest import mock

import pytest
import torch
from torch import nn

import zfx
from tests import architectures
from tests.training import batch_for, check_parity, opaque_regions, seeded
from zfx.ir import ops
from zfx.runtime import fusion


def segments_of(model):
    return [node.args[0] for node in zfx.explain(model).graphs["fuse"].graph.nodes if node.target is ops.fused]


def uncompiled_segments():
    return mock.patch("zfx.runtime.executor.run_segment", lambda segment, *inputs: segment.eager(*inputs))


def train_fused(name, stage):
    def make_batch(generator, step, rank):
        return architectures.batches_for(name)(generator, step, rank + step)

    with uncompiled_segments():
        make_model = functools.partial(architectures.build, name)
        model = check_parity(
            make_model, make_batch, architectures.loss, stage=stage, fuse=True, steps=2, buffers=False, tolerance=1e-4
        )
    return len(segments_of(model))


@pytest.mark.parametrize(("name", "stage"), [("qwen2", 3), ("gpt2", 2), ("resnet", 3), ("mixtral", 3)])
def test_the_rewrite_gives_plain_pytorchs_weights(ranks, name, stage):
    assert min(ranks(2).run(train_fused, name, stage)) > 0


class Attention(nn.Module):
    def __init__(self, **arguments):
        super().__init__()
        self.project, self.arguments = nn.Linear(8, 64), arguments

    def forward(self, x, mask):
        query, key, value = self.project(x).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **self.arguments)


@pytest.mark.parametrize("arguments", [{}, {"is_causal": True}, {"scale": 0.7}])
def test_attention_that_is_spelt_out_matches_the_kernel(arguments):
    reference = seeded(lambda: Attention(**arguments)).bfloat16()
    model = zfx.compile(seeded(lambda: Attention(**arguments)).bfloat16(), fuse=True)
    for length in (5, 9):
        x = torch.randn(2, length, 8).bfloat16()
        # The first row is masked throughout.
        mask = None if "is_causal" in arguments else torch.ones(length, length, dtype=torch.bool).tril(-1)
        with uncompiled_segments():
            outputs = [subject(x, mask) for subject in (model, reference)]
            torch.autograd.backward([output.square().sum() for output in outputs])
        torch.testing.assert_close(*outputs, atol=0.02, rtol=0.02)
    expected = reference.project.weight.grad.float()
    assert (model.project.weight.grad - expected).norm() < 0.02 * expected.norm()
    assert "flash_attention" not in zfx.explain(model).graphs["decompose"].code


def test_an_activations_backward_joins_the_segment_before_it_and_blocks_share_segments():
    model = seeded(lambda: architectures.build("llama", num_hidden_layers=4))
    report = zfx.plan(model, architectures.text(torch.Generator()) | {"use_cache": False}, world_size=2, fuse=True)
    assert "silu_backward" in report.graphs["late_waits"].code
    assert "aten.silu_backward" not in report.graphs["fuse"].code
    segments = [node.args[0] for node in report.graphs["fuse"].graph.nodes if node.target is ops.fused]
    assert len(set(map(id, segments))) < len(segments) / 2


class Classifier(nn.Module):
    def __init__(self, **arguments):
        super().__init__()
        self.head, self.criterion = nn.Linear(8, 5), nn.CrossEntropyLoss(**arguments)

    def forward(self, x, labels):
        return self.criterion(self.head(x) + 1000, labels).sum()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"reduction": "sum", "ignore_index": 0},
        {"reduction": "none", "weight": torch.arange(5.0)},
        {"weight": torch.arange(1.0, 6), "label_smoothing": 0.1},
    ],
    ids=" ".join,
)
def test_cross_entropy_that_is_spelt_out_matches_the_kernels(arguments):
    def make_batch(generator, step, rank):
        labels = torch.arange(4 + step) % 5
        labels[1] = arguments.get("ignore_index", -100)
        return torch.randn(len(labels), 8, generator=generator), labels

    with uncompiled_segments():
        make_model = functools.partial(Classifier, **arguments)
        model = check_parity(make_model, make_batch, lambda model, batch: model(*batch), fuse=True, tolerance=1e-4)
    code = zfx.explain(model).graphs["cross_entropy"].code
    assert "aten._log_softmax.default" not in code
    # Smoothing gives every class a gradient, which takes the kernel's sum.
    assert ("aten._log_softmax_backward_data" in code) == ("label_smoothing" in arguments)


def test_backward_repeats_elementwise_ops_so_forward_saves_less():
    def peak(fuse):
        model = seeded(lambda: architectures.build("llama", num_hidden_layers=6))
        batch = architectures.text(torch.Generator(), length=120) | {"use_cache": False}
        report = zfx.plan(model, batch, world_size=2, precision="bf16", fuse=fuse)
        results = next(node for node in list(report.graphs.values())[-1].graph.nodes if node.target is ops.results)
        return sum(node.meta["zfx"].result.nbytes for node in results.args[1])

    assert peak(fuse=True) < 0.7 * peak(fuse=False)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).sin() * 2
        return x


def vectors(generator, step, rank):
    return torch.randn(3 + step, 8, generator=generator)


def total(model, x):
    return model(x).mean()


def test_inductor_compiles_identical_blocks_once_and_lengths_twice():
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    model = check_parity(Gated, vectors, total, stage=3, fuse=True, steps=6, bucket_size=64)
    segments = segments_of(model)
    distinct = len({segment.key for segment in segments})
    assert distinct <= len(segments) / 2
    assert 0 < counters["stats"]["unique_graphs"] - before <= 2 * distinct
    assert not any(map(fusion.refusal, segments))


class Reordered(Gated):
    """Its segments read their inputs out of order, give several results, and use a size as a number."""

    def forward(self, x):
        for block in self.blocks:
            first, second = block(x), block(x.flip(0))
            x = (second.sin() - first) @ block.weight + (first.cos() / x.shape[0]) @ block.weight
        return x


def test_a_known_layout_goes_straight_to_its_kernel(monkeypatch):
    monkeypatch.setattr("zfx.torch_private.inductor", lambda module, examples: module.forward)
    monkeypatch.setattr(fusion, "_COMPILED", {})
    monkeypatch.setattr(fusion, "_shortcut", mock.Mock(wraps=fusion._shortcut))
    model, reference = zfx.compile(seeded(Reordered), fuse=True), seeded(Reordered)
    detours = []
    for rows in (3, 5, 7, 5, 7):
        x = torch.randn(rows, 8)
        for subject in (model, reference):
            subject(x).square().sum().backward()
        torch.testing.assert_close(*([p.grad.clone() for p in subject.parameters()] for subject in (model, reference)))
        detours.append(fusion._shortcut.call_count)
    assert 0 < detours[1] < detours[2] == detours[-1]


def test_a_segment_that_fails_to_compile_runs_unfused_and_is_reported(monkeypatch, caplog):
    def no_compiler(graph, inputs):
        raise OSError("no C++ compiler")

    monkeypatch.setattr("zfx.torch_private.inductor", no_compiler)
    monkeypatch.setattr(fusion, "_COMPILED", {})
    monkeypatch.setattr(fusion, "_REFUSALS", {})
    model = check_parity(Gated, lambda *_: batch_for(vectors, 0, 0), total, fuse=True)
    assert not opaque_regions(model)
    assert "no C++ compiler" in str(zfx.explain(model))
    assert caplog.text.count("runs unfused") == 1


class Tied(nn.Module):
    def __init__(self, tied, padding):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 4, padding_idx=padding), nn.Linear(4, 12, bias=False)
        self.head.weight = self.table.weight if tied else self.head.weight

    def forward(self, tokens):
        return self.head(self.table(tokens).tanh()).logsumexp(-1)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("tied", [False, True])
def test_embedding_gradients_go_row_by_row_into_their_bucket(tied, padding):
    model = check_parity(functools.partial(Tied, tied, padding), lambda *_: torch.tensor([[2, 5, 5], [1, 2, 9]]), total)
    graphs = zfx.explain(model).graphs
    assert "embedding_dense_backward" in graphs["bucket"].code
    assert "embedding_dense_backward" not in graphs["scatter_rows"].code


def test_large_activations_are_written_into_huge_pages(monkeypatch):
    monkeypatch.setattr("zfx.runtime.device.cpu_ops._CpuOps.large_bytes", 1)
    make_model = functools.partial(architectures.build, "llama", num_hidden_layers=1)
    with mock.patch(
        "zfx.runtime.device.cpu_ops.empty_on_host",
        side_effect=lambda n, dtype: torch.full((n,), torch.nan, dtype=dtype),
    ) as empty:
        check_parity(make_model, lambda g, step, rank: architectures.text(g, length=5 + step), architectures.loss)
    assert empty.called


class WithSmallChange(Gated):
    def forward(self, x):
        return super().forward(x + self.blocks[0](x[0].exp() + 1))


def test_a_segment_that_does_next_to_nothing_stays_unfused():
    code = zfx.plan(WithSmallChange(), (torch.randn(64, 8),), world_size=2, fuse=True).graphs["fuse"].code
    assert "aten.sin" not in code
    assert "aten.exp" in code
