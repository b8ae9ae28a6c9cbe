"""A GPU's masked attention gives the same results on packed documents, for the sum of their squares."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import zfx
from tests.gpu_attention import attend, gpu_attention
from tests.runtime.test_cpu_attention import LENGTH, MASKS, SPLIT, TWO_ROWS, packed
from tests.training import check_parity, opaque_regions, seeded, traces_made
from zfx.ir import documents
from zfx.ir.setting import Strategy

WHOLE = 2 * LENGTH**2
UNSCALED = zfx.options.LossScale(initial=1.0)
EXACT = {"causal", "bidirectional", "one for all rows", "sliding window", "two dimensions", "the lowest number"}
CASES = {name: (mask, scores if name in EXACT else None) for name, (mask, scores) in MASKS.items()} | {
    "a window on both sides": (TWO_ROWS.tril(20).triu(-7), SPLIT),
    "one document": (torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(), WHOLE),
    "a window for each row": (torch.stack([TWO_ROWS[0].tril().triu(-50), TWO_ROWS[1].tril().triu(-9)]), None),
    "right padding": ((torch.arange(LENGTH) < 200).expand(LENGTH, -1).tril(), None),
    "a hole": (TWO_ROWS.tril() & (torch.arange(LENGTH) != 70), None),
    "very short documents": (packed([4] * 64).tril(), None),
}
del CASES["padding that sees all"]  # Its logsumexp has no digits left, so no kernel's backward is right.


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("zfx.passes.compute.documents.LAUNCHES_TO_READ_A_COUNT", 1)
    monkeypatch.setattr(documents, "SCORES_AT_ONCE", 50_000)


@pytest.fixture
def calls():
    with gpu_attention() as calls:
        yield calls


class Layers(nn.ModuleList):
    def __init__(self, kernel="efficient", reentrant=None, depth=2):
        super().__init__(nn.Linear(32, 96, dtype=torch.float16) for _ in range(depth))
        self.kernel, self.reentrant = kernel, reentrant

    def block(self, layer, x, mask):
        query, key, value = layer(x).unflatten(2, (12, 8)).transpose(1, 2).chunk(3, 1)
        return x + attend(self.kernel, query.contiguous(), key, value, mask).transpose(1, 2).flatten(2)

    def forward(self, x, mask):
        for layer in self:
            run = functools.partial(self.block, layer)
            x = run(x, mask) if self.reentrant is None else checkpoint(run, x, mask, use_reentrant=self.reentrant)
        return x.float().square().mean()


def activations(generator=None, *_, length=LENGTH):
    return torch.randn(2, length, 32, generator=generator).half().requires_grad_()


def trains_alike(make_model, loss_of, make_batch=activations, **options):
    """With a rate at which a wrong gradient shows in 16 bits."""
    options = {"steps": 1, "optimizer": ("SGD", {"lr": 3.0}), "tolerance": 1e-3} | options
    model = check_parity(make_model, make_batch, loss_of, loss_scale=UNSCALED, **options)
    assert not opaque_regions(model)
    return model


@pytest.mark.parametrize(("name", "kernel"), [(name, ("efficient", "cudnn")[n % 2]) for n, name in enumerate(CASES)])
def test_only_a_mask_that_documents_describe_exactly_takes_flash_attention(name, kernel, calls):
    mask, scores = CASES[name]
    mask = mask.masked_fill(mask == torch.finfo().min, -65504).half() if mask.is_floating_point() else mask
    trains_alike(lambda: Layers(kernel, depth=1), lambda model, x: model(x, mask))
    assert calls[2:] == [("flash", scores) if scores else (kernel, WHOLE)] * 2


@pytest.mark.parametrize(
    ("kernel", "reentrant", "options"),
    [
        ("efficient", False, {"stage": 3}),
        ("cudnn", True, {}),
        ("cudnn", False, {"offload_activations": "cpu"}),
    ],
)
def test_one_reading_serves_all_layers_and_lengths(kernel, reentrant, options, calls, monkeypatch):
    if "offload_activations" in options:  # All is offloaded, and attention runs in groups of heads.
        as_asked = Strategy.as_asked
        monkeypatch.setattr(Strategy, "as_asked", lambda *args: dataclasses.replace(as_asked(*args), tile=2))
    masks = {length: packed([40, length - 40], [length - 35, 35]).tril() for length in (100, 77, 128)}
    with mock.patch.object(documents, "_seen", wraps=documents._seen) as reading:
        model = trains_alike(
            lambda: Layers(kernel, reentrant),
            lambda model, x: model(x, masks[x.shape[1]]),
            lambda generator, step, _: activations(generator, length=list(masks)[step]),
            steps=3,
            optimizer=("SGD", {"lr": 1.0}),
            **options,
        )
    assert (reading.call_count, traces_made(model)) == (3, 2)
    calls.clear()
    model(activations(length=128), masks[128]).backward()
    assert {name for name, _ in calls} == {"flash"}


class Edits(Layers):
    def forward(self, x, mask):
        mask = torch.zeros_like(mask, dtype=x.dtype).masked_fill_(~mask, -torch.inf).expand(-1, 4, -1, -1)
        x = self.block(self[0], x, mask)
        mask[:, 0, 128:, :128] = -torch.inf
        return self.block(self[1], x, mask)


def test_a_mask_that_changes_in_place_is_read_again(calls):
    x, mask = activations(), TWO_ROWS.tril()
    with torch.no_grad():
        expected, found = seeded(Edits)(x, mask), zfx.compile(seeded(Edits))(x, mask)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)
    assert calls[2:] == [("flash", SPLIT), ("flash", 100**2 + 1 + 27**2 + 56**2 + 72**2 + 2 * 128**2)]


def test_a_mask_that_trains_gets_its_gradient_from_the_masked_kernel(calls):
    x, gradients = activations(), []
    for model in (seeded(Layers), zfx.compile(seeded(Layers), loss_scale=UNSCALED)):
        mask = TWO_ROWS.tril().log().half().requires_grad_()
        gradients += torch.autograd.grad(1e4 * model(x, mask), mask)
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-2)
    assert [name for name, _ in calls[4:]] == ["flash", "flash", "efficient", "efficient"]


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_many_documents_go_through_backward_in_groups(kernel, calls):
    mask = packed([100, 126, *[1] * 30], [16] * 16).tril()
    trains_alike(lambda: Layers(kernel, depth=1), lambda model, x: model(x, mask))
    names, scores = zip(*calls[2:], strict=True)
    assert set(names) == {"flash"} and len(names) > 10 and sum(scores) == 2 * (100**2 + 126**2 + 30 + 16**3)


def test_cudnns_fill_hides_keys_in_bf16_too(calls):
    zfx.compile(Layers("cudnn", depth=1).float(), precision="bf16")(activations(), TWO_ROWS.tril())
    assert calls == [("flash", SPLIT)]


def test_a_mask_of_keys_alone_is_not_read(calls):
    with mock.patch.object(documents, "_seen") as reading:
        zfx.compile(Layers(depth=1))(activations(), torch.ones(2, 1, 1, LENGTH, dtype=torch.bool))
    assert calls == [("efficient", WHOLE)] and not reading.called


def test_a_short_batch_is_not_worth_a_wait(calls, monkeypatch):
    monkeypatch.setattr("zfx.passes.compute.documents.LAUNCHES_TO_READ_A_COUNT", 10)
    model, kernels = zfx.compile(Layers()), []
    for length in (64, 70, 256, 66):
        model(activations(length=length), packed([32, length - 32]).tril())
        kernels.append(calls[-1][0])
    assert kernels == ["efficient", "efficient", "flash", "efficient"]


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_a_twins_results_are_laid_out_as_the_kernels(kernel, calls):
    query, key = torch.randn(2, 4, 70, 8).half(), torch.randn(2, 70, 4, 8).half().transpose(1, 2)
    mask = packed([37, 33]).tril().log().half().expand(2, 4, -1, -1)
    reading = dict(zip(("borders", "packing"), documents.find_documents(mask, query, 0), strict=True))
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default
    expected, found = op(query, key, key, mask, True), documents.TWINS[op](query, key, key, mask, True, **reading)
    torch.testing.assert_close(found[:2], expected[:2], check_stride=True)
    assert [name for name, _ in calls] == [kernel, "flash"]


def cudnn_in_parts():
    with gpu_attention() as calls:
        for mask in (None, TWO_ROWS.tril()):
            trains_alike(lambda: Layers("cudnn", depth=1), lambda m, x, mask=mask: m(x, mask), mesh={"context": 2})
    return calls[-1]


def test_a_context_axis_keeps_cudnns_kernel(ranks):
    assert ranks(2).run(cudnn_in_parts)[0] == ("cudnn", WHOLE // 2)


class Attends(Layers):
    def block(self, layer, x, mask):
        query, key, value = layer(x).unflatten(2, (6, 16)).transpose(1, 2).chunk(3, 1)
        return x + nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=str)
@pytest.mark.parametrize("name", ["causal", "bidirectional", "sliding window", "a window on both sides", "a hole"])
def test_documents_on_a_gpu_train_as_the_plain_model(name, kernel, monkeypatch):
    mask, scores = CASES[name]
    monkeypatch.setattr("zfx.passes.compute.documents.LAUNCHES_TO_READ_A_COUNT", 1e-3)
    with (
        sdpa_kernel([kernel, SDPBackend.FLASH_ATTENTION], set_priority=True),
        mock.patch.object(documents, "_flash", wraps=documents._flash) as flash,
    ):
        trains_alike(Attends, lambda model, x: model(x, mask), tolerance=3e-3)
    assert flash.call_count == (4 if scores else 0)
