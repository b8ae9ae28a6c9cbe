"""A tiled head on real ranks, and what callers may do with logits that were never built."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import zfx
from tests.passes.heads import LanguageModel
from tests.training import rank_and_size
from zfx.engine.compiled_model import Engine
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.runtime.deferred import Deferred

CLASSES = 4096


def pair(loss="mean", head="tied", **options):
    plain = LanguageModel(loss, head, CLASSES, width=8, length=512)
    return plain, zfx.compile(copy.deepcopy(plain), **options)


def batch(model, seed=0, rows=2):
    return model.inputs(torch.Generator().manual_seed(seed), rows)


def is_unbuilt(logits):
    return isinstance(logits, Deferred) and logits.zfx_promise.value is None


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(expected.detach().abs().max()))


def same_gradients(model, plain, tolerance=1e-4):
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        close(getattr(found.grad, "full_tensor", lambda: found.grad)(), expected.grad, tolerance)  # noqa: B023
    model.zero_grad(), plain.zero_grad()


def read_late_and_alone(stage):
    (plain, model), (rank, size) = pair(stage=stage), rank_and_size()
    optimizers = zfx.optim.SGD(model.parameters(), lr=5.0), torch.optim.SGD(plain.parameters(), lr=5.0)
    for step in range(4):
        # Rank 0 comes to build its logits, and the other doesn't. Lengths vary too.
        batches = [batch(plain, 2 * step + each, 2 + step // 3) for each in range(size)]
        loss, logits, _ = model(*batches[rank])
        assert is_unbuilt(logits) == (rank > 0 or step < 2)
        expected = [plain(*each) for each in batches]
        loss.backward(), (sum(each[0] for each in expected) / size).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        close(loss, expected[rank][0])
        if rank == 0:
            close(logits, expected[0][1])
        dist.barrier()


@pytest.mark.parametrize("stage", [2, 3])
def test_one_rank_reads_after_the_step(ranks, stage):
    ranks(2).run(read_late_and_alone, stage)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def under(mode):
    def read(logits):
        with mode():
            return logits.float() * 1

    return read


READS = [
    lambda x: x[:, :-1].argmax(-1).float(),
    lambda x: torch.cat([x, x]),
    lambda x: torch.from_numpy(x.detach().numpy()),
    lambda x: torch.tensor(x.detach()[0, 0].tolist()),
    lambda x: torch.from_dlpack(x.detach()),
    lambda x: pickle.loads(pickle.dumps(x.detach())),
    lambda x: copy.deepcopy(x.detach()),
    lambda x: x.data.double(),
    lambda x: (x.detach().mul_(2), x)[1],
    lambda x: (x.double(), x.detach().zero_())[0],
    lambda x: torch.nn.Parameter(x.detach()),
    saved,
    under(torch.inference_mode),
    under(lambda: torch.autocast("cpu")),
]


def test_every_kind_of_read():
    plain, model = pair()
    for read in READS:
        tokens, labels = batch(plain)
        expected = read(plain(tokens, labels)[1])
        model(tokens, labels)  # A read now and then is no habit.
        _, logits, hidden = model(tokens, labels)
        assert is_unbuilt(logits.float()) and is_unbuilt(logits.half()) and logits.shape == (2, 512, CLASSES)
        hidden.detach().zero_(), tokens.zero_()
        close(read(logits), expected)
    assert "tensor([[[" in repr(model(tokens, labels)[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    plain, model = pair()
    with mode():
        found, expected = model(*batch(plain)), plain(*batch(plain))
    assert is_unbuilt(found[1])
    close(found[0], expected[0]), close(found[1], expected[1])


def test_gradients_of_and_through_logits():
    plain, model = pair("soft cap")

    def retained(loss, logits, _):
        logits.retain_grad(), loss.backward()
        return logits.grad

    def hooked(loss, logits, _):
        logits.register_hook(lambda gradient: gradient * 3), loss.backward()

    def twice(loss, logits, _):
        (2 * loss).backward(retain_graph=True), (loss + logits.square().mean()).backward()

    def changed(loss, logits, _):
        logits[:, 1:].mul_(2), logits.add_(1), (loss + logits.square().mean()).backward()

    def asked(loss, logits, _):
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        return gradient, loss.backward()

    for use in (retained, hooked, twice, changed, lambda *result: asked(*result)[0]):
        model(*batch(plain))
        result = model(*batch(plain))
        assert is_unbuilt(result[1])
        found, expected = use(*result), use(*plain(*batch(plain)))
        expected is None or close(found, expected)
        same_gradients(model, plain)


def test_logits_that_always_get_a_gradient_are_not_tiled():
    plain, model = pair()
    for is_tiled in (True, True, False):
        for each in (plain, model):
            loss, logits, _ = each(*batch(plain))
            (loss + logits.square().mean()).backward()
        assert bool(find(Engine.of(model).last_call.whole.compiled.latest.graph, ops.loop)) == is_tiled
        same_gradients(model, plain)


def test_a_checkpoint_around_the_model():
    plain, model = pair()
    for each in (plain, model):
        checkpoint(each, *batch(plain), use_reentrant=False)[0].backward()
    same_gradients(model, plain)


@pytest.mark.parametrize("loss", ["mean", "items in batch"])
def test_a_batch_in_which_all_labels_are_ignored_gives_no_gradient(loss):
    plain, model = pair(loss)
    tokens, labels = batch(plain)
    (found := model(tokens, labels.fill_(-100))[0]).backward()
    assert found.isnan() and not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_16_bits_are_as_near_to_fp32_as_rounding_allows(precision, tolerance):
    plain, model = pair("smoothing", "bias", precision=precision)
    (result := model(*batch(plain)))[0].backward(), plain(*batch(plain))[0].backward()
    assert is_unbuilt(result[1])
    same_gradients(model, plain, tolerance)
