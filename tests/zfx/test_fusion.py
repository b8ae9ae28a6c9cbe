"""`fuse=True`. Inductor takes seconds for each segment, so most cases run the segments as they are."""

import contextlib
import functools
from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import zfx
from tests import architectures
from tests.training import batch_for, check_parity, opaque_regions, seeded
from zfx import torch_private
from zfx.ir import ops
from zfx.runtime import fusion
from zfx.runtime.layouts import layout_of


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


@pytest.fixture
def inductor(monkeypatch):
    """Counts the builds of a process that has no kernels yet."""
    monkeypatch.setattr(fusion, "_KERNELS", defaultdict(fusion._Kernels))
    monkeypatch.setattr(fusion, "_REFUSALS", {})
    monkeypatch.setattr(torch_private, "inductor", mock.Mock(wraps=torch_private.inductor))
    return torch_private.inductor


def stand_in(module, inputs, symbolic, only_cached):
    """Is built at once, and takes only the layout for which it was."""
    layout, kernel = layout_of(inputs), mock.Mock(side_effect=lambda values: module(*values))
    return mock.Mock(side_effect=lambda values: kernel if layout_of(values) == layout else None, kernel=kernel)


def test_inductor_compiles_identical_blocks_once_and_lengths_twice(inductor):
    model = check_parity(Gated, vectors, total, stage=3, fuse=True, steps=6, bucket_size=64)
    segments = segments_of(model)
    distinct = len({segment.key for segment in segments})
    assert distinct <= len(segments) / 2
    assert 0 < inductor.call_count <= 2 * distinct
    assert not any(map(fusion.refusal, segments))


def test_a_kernel_from_the_cache_takes_only_what_inductor_assumed():
    def build(function, only_cached):
        # One rank builds it from a guess, and another looks it up for a real tensor.
        with contextlib.nullcontext() if only_cached else torch_private.new_fake_mode(symbolic=False):
            example = torch.empty(6, 10)
        return torch_private.inductor(make_fx(function)(torch.empty(6, 10)), [example], True, only_cached)

    x = torch.randn(15, 6)[1:]
    for only_cached in (False, True):
        built = build(lambda x: (x.view(-1, 4).sin(),), only_cached)
        torch.testing.assert_close(built([x])([x])[0], x.view(-1, 4).sin())
        assert not any(built([other]) for other in (x[:7], x[:1, :4], x.t(), x.double(), x.to("meta")))
    with pytest.raises(torch_private.NotCached):
        build(lambda x: (x + 17,), only_cached=True)


def test_a_known_layout_goes_straight_to_its_kernel(inductor, monkeypatch):
    inductor.side_effect = stand_in
    monkeypatch.setattr(fusion, "_choose", mock.Mock(wraps=fusion._choose))
    model, detours = zfx.compile(Gated(), fuse=True), []
    for rows in (3, 5, 7, 5, 7):
        model(torch.randn(rows, 8)).sum().backward()
        detours.append(fusion._choose.call_count)
    assert 0 < detours[1] < detours[2] == detours[-1]


def test_a_batch_of_gradients_passes_the_kernels_by(inductor):
    built = []
    inductor.side_effect = lambda *arguments: built.append(stand_in(*arguments)) or built[-1]
    model, x = zfx.compile(Gated(), fuse=True), torch.randn(3, 8, requires_grad=True)
    expected = torch.autograd.grad(model(x), x, torch.ones(3, 8))[0]
    batch = torch.autograd.grad(model(x), x, torch.ones(2, 3, 8), is_grads_batched=True)[0]
    torch.testing.assert_close(batch[1], expected)
    assert not any(torch_private.is_batched(x) for each in built for call in each.kernel.mock_calls for x in call[1][0])


class Awkward(Gated):
    """A float follows from a size, and one of an op's results is changed in place."""

    def forward(self, x):
        x = self.blocks[0](x).sin() * x.shape[0] ** -0.5
        return self.blocks[1](nn.functional.layer_norm(x.cos() * x.shape[0], (8,)).add_(1))


def test_segments_take_no_floats_and_give_no_tuples(inductor):
    inductor.side_effect = stand_in
    check_parity(Awkward, vectors, total, fuse=True, tolerance=1e-4)
    inputs = {type(x) for call in inductor.mock_calls for x in call.args[1]}
    outputs = [call.args[0].graph.output_node().args[0] for call in inductor.mock_calls]
    assert inputs == {torch.Tensor, int}
    assert not any(isinstance(node.meta["zfx"].result, tuple) for nodes in outputs for node in nodes)


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_ranks_of_a_machine_each_build_a_share_of_what_is_not_on_disk(inductor, monkeypatch, is_cached):
    def build(module, inputs, symbolic, only_cached):
        if only_cached and not is_cached:
            raise torch_private.NotCached
        return stand_in(module, inputs, symbolic, only_cached)

    def built_ahead(rank):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        fusion._KERNELS.clear()
        inductor.reset_mock()
        architectures.loss(model, architectures.text(torch.Generator())).backward()
        kernels = [built.kernel for each in fusion._KERNELS.values() for built in each.built]
        assert all(kernel.called for kernel in kernels), "a layout was guessed wrong"
        calls = (call.args[:2] for call in inductor.mock_calls)
        return {(module.code, layout_of(xs)) for module, xs in calls if type(xs[0]) is not torch.Tensor}, len(kernels)

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    inductor.side_effect = build
    model = zfx.compile(architectures.build("llama", num_hidden_layers=1), fuse=True)
    (first, count), (second, _) = built_ahead(0), built_ahead(1)
    assert len(first | second) == len(first) + len(second) == (0 if is_cached else count)
    assert len(first) - len(second) <= 2


def test_a_segment_that_fails_to_compile_runs_unfused_and_is_reported(inductor, caplog):
    inductor.side_effect = OSError("no C++ compiler")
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
