"""Training loops other than forward, backward, step."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import (
    Awkward,
    assert_same_weights,
    at_alternating_stages,
    batch_for,
    check_parity,
    rank_and_size,
    seeded,
    tokens,
)
from zfx.errors import ZfxError

EVERY_STAGE = pytest.mark.parametrize("stage", [0, 1, 2, 3])


class Peeking(Awkward):
    def forward(self, tokens):
        output = super().forward(tokens)
        self.last_loss = output["loss"].item()
        return output


def loss_outside(model, batch):
    return model(batch)["logits"].logsumexp(-1).mean()


def both_outputs(model, batch):
    output = model(batch)
    return output["loss"] + output["logits"].square().mean() / 100


def several_forwards(model, batch):
    model(batch.flip(1))  # never differentiated
    with torch.no_grad():
        model(batch[:1])
    return model(batch)["loss"] + model(batch[:, :3])["logits"].sin().mean()


def edits_its_output(model, batch):
    logits = model(batch)["logits"]
    logits /= 2
    return logits.logsumexp(-1).mean()


def calls_children(model, batch):
    return model.head(model.blocks[0](model.embed(batch))).sin().mean()


def checkpointed_outside(model, batch):
    return checkpoint(lambda batch: model(batch)["loss"], batch, use_reentrant=False)


WAYS = [loss_outside, both_outputs, several_forwards, edits_its_output, calls_children, checkpointed_outside]


@pytest.mark.parametrize(("loss_of", "kind", "stage"), at_alternating_stages(WAYS, [Awkward, Peeking], stages=(1, 3)))
def test_ways_to_get_a_loss(ranks, loss_of, kind, stage):
    ranks(2).run(train, kind, loss_of, stage)


def train(kind, loss_of, stage):
    check_parity(kind, tokens, loss_of, stage=stage, bucket_size=200)


def mean_gradients(reference):
    for parameter in reference.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
    return [parameter.grad for parameter in reference.parameters()]


def whole_gradients(model):
    return [None if parameter.grad is None else parameter.grad.full_tensor() for parameter in model.parameters()]


def retain_graph(kind, stage):
    reference, model = seeded(kind), zfx.compile(seeded(kind), stage=stage, bucket_size=200)
    for subject in (reference, model):
        output = subject(batch_for(tokens, 0, dist.get_rank()))
        output["loss"].backward(retain_graph=True)
        output["logits"].sum().backward()
    torch.testing.assert_close(whole_gradients(model), mean_gradients(reference), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="second time"):
        output["loss"].backward()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", [Awkward, Peeking])
def test_retain_graph(ranks, kind, stage):
    ranks(2).run(retain_graph, kind, stage)


def mlp():
    return nn.Sequential(nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 4))


def input_gradients(stage):
    reference, model = seeded(mlp), zfx.compile(seeded(mlp), stage=stage, bucket_size=50)
    x = torch.full((3, 4), 1.0 + dist.get_rank(), requires_grad=True)
    expected = torch.autograd.grad(reference(x).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(model(x).square().sum(), x), expected)
    assert all(parameter.grad is None for parameter in model.parameters())
    for subject in (reference, model):
        subject(x).square().sum().backward(inputs=[subject[0].bias])
    torch.testing.assert_close(whole_gradients(model), mean_gradients(reference))
    with pytest.raises(ZfxError, match=r"call backward\(\) and read \.grad"):
        torch.autograd.grad(model(x).sum(), list(model.parameters()))


@EVERY_STAGE
def test_gradients_for_inputs_and_for_chosen_parameters(ranks, stage):
    ranks(2).run(input_gradients, stage)


def two_models(stage):
    references = seeded(lambda: [mlp(), mlp(), mlp().requires_grad_(False)])
    models = [zfx.compile(model, stage=stage) for model in seeded(lambda: [mlp(), mlp(), mlp().requires_grad_(False)])]
    parameters = [[p for model in group[:2] for p in model.parameters()] for group in (references, models)]
    plain, sharded = torch.optim.SGD(parameters[0], lr=0.1), zfx.optim.SGD(parameters[1], lr=0.1, max_grad_norm=0.05)
    for step in range(3):
        x = torch.full((2, 4), step - dist.get_rank() / 2)
        for first, second, frozen in (references, models):
            (second(first(x)) - frozen(x)).square().mean().backward()
        mean_gradients(nn.ModuleList(references))
        nn.utils.clip_grad_norm_(parameters[0], 0.05)
        for optimizer in (plain, sharded):
            optimizer.step()
            optimizer.zero_grad()
    for model, reference in zip(models, references, strict=True):
        assert_same_weights(model, reference)


@pytest.mark.parametrize("stage", [2, 3])
def test_several_models_share_one_optimizer_and_one_norm(ranks, stage):
    ranks(2).run(two_models, stage)


def custom_loop(make_optimizer, stage, after_backward=None, clear=None, early=False):
    """`make_optimizer(model, library)` gets torch.optim for the reference and zfx.optim for the model."""
    reference, model = seeded(Awkward), seeded(Awkward)
    plain = make_optimizer(reference, torch.optim)
    sharded = make_optimizer(model, zfx.optim) if early else None
    zfx.compile(model, stage=stage, bucket_size=200)
    sharded = sharded or make_optimizer(model, zfx.optim)
    with torch.inference_mode():
        model(batch_for(tokens, 9, 0))
    for step in range(3):
        for subject, optimizer in ((reference, plain), (model, sharded)):
            subject(batch_for(tokens, step, dist.get_rank()))["loss"].backward()
            if subject is reference:
                mean_gradients(reference)
            if after_backward:
                after_backward(subject)
            optimizer.step()
            (clear or type(optimizer).zero_grad)(optimizer)
    assert_same_weights(model, reference, 2e-4)


def grouped(model, library):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": []}, {"params": vectors, "lr": 0.03, "eps": 1e-3}]
    return library.AdamW(groups, lr=0.01, weight_decay=0.0)


def sgd(model, library):
    return library.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)


def torch_adam(model, library):
    return torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)


def muon(model, library):
    return torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.001)


def halve_through_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.mul_(0.5)


def drop_and_replace(model):
    model.gate.weight.grad = None
    model.gate.bias.grad = model.gate.bias.grad * 3
    model.unused.bias.grad = torch.ones_like(model.unused.bias)


def zero_in_place(optimizer):
    optimizer.zero_grad(set_to_none=False)


LOOPS = {
    "groups, one of them empty": functools.partial(custom_loop, grouped),
    "muon": functools.partial(custom_loop, muon),
    "built before compile": functools.partial(custom_loop, sgd, early=True),
    "torch's, built before compile": functools.partial(custom_loop, torch_adam, early=True),
    "gradients edited": functools.partial(custom_loop, sgd, after_backward=halve_through_data),
    "gradients replaced": functools.partial(custom_loop, sgd, after_backward=drop_and_replace),
    "zeroed in place": functools.partial(custom_loop, sgd, clear=zero_in_place),
}


@pytest.mark.parametrize(("loop", "stage"), [(loop, (i + k) % 4) for i, loop in enumerate(LOOPS) for k in (0, 2)])
def test_custom_loops(ranks, loop, stage):
    ranks(2).run(LOOPS[loop], stage)


def uneven_no_sync(stage):
    """The step follows no_sync directly, and the ranks have run different numbers of micro-batches."""
    reference, model = seeded(Awkward), zfx.compile(seeded(Awkward), stage=stage, bucket_size=200)
    for micro in range(1 + dist.get_rank()):
        batch = batch_for(tokens, 0, dist.get_rank(), micro)
        reference(batch)["loss"].backward()
        with model.no_sync():
            model(batch)["loss"].backward()
    sgd(model, zfx.optim).step()
    mean_gradients(reference)
    sgd(reference, torch.optim).step()
    assert_same_weights(model, reference)


@EVERY_STAGE
def test_uneven_micro_batches(ranks, stage):
    ranks(2).run(uneven_no_sync, stage)


def evaluate_alone(family):
    model = check_parity(stage=2, family=family)
    if rank_and_size()[0] == 0:
        with torch.no_grad():
            assert model.eval()(batch_for(tokens, 0, 0)[:1])["loss"].isfinite()
    dist.barrier()


@pytest.mark.parametrize("family", ["zfx", "torch"])
def test_one_rank_evaluates_alone_while_weights_are_whole(ranks, family):
    ranks(2).run(evaluate_alone, family, timeout=30)


def test_a_kept_gradient_survives_the_next_step():
    model = zfx.compile(nn.Linear(2, 1, bias=False))
    model(torch.ones(1, 2)).sum().backward()
    kept = model.weight.grad
    model.zero_grad()
    model(torch.full((1, 2), 5.0)).sum().backward()
    assert (kept.tolist(), model.weight.grad.tolist()) == ([[1, 1]], [[5, 5]])


def test_a_step_between_forward_and_backward_is_an_error():
    model = zfx.compile(mlp())
    model(torch.ones(1, 4)).sum().backward()
    loss = model(torch.ones(1, 4)).sum()
    zfx.optim.SGD(model.parameters(), lr=1).step()
    with pytest.raises(ZfxError, match="between a forward and its backward"):
        loss.backward()


def test_sparse_gradients_are_made_dense():
    reference, model = seeded(lambda: nn.Embedding(9, 3)), zfx.compile(seeded(lambda: nn.Embedding(9, 3, sparse=True)))
    for subject in (reference, model):
        subject(torch.tensor([1, 1, 4])).square().sum().backward()
    torch.testing.assert_close(model.weight.grad.detach(), reference.weight.grad)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_optimizers_also_train_a_plain_model(name):
    reference, model = seeded(mlp), seeded(mlp)
    plain = getattr(torch.optim, name)(reference.parameters(), lr=0.05)
    ours = getattr(zfx.optim, name)(model.parameters(), lr=0.05, max_grad_norm=0.5)
    for _ in range(3):
        for subject in (reference, model):
            subject.zero_grad()
            subject(torch.ones(2, 4)).square().sum().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        plain.step()
        ours.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_large_gradient_buffer_is_reused_only_if_nobody_holds_it():
    model = zfx.compile(nn.Linear(1024, 1024, bias=False))

    def gradient_for(value):
        model.zero_grad()
        model(torch.full((1, 1024), value)).sum().backward()
        return model.weight.grad

    kept = gradient_for(1.0)
    address = gradient_for(2.0).data_ptr()
    assert gradient_for(3.0).data_ptr() == address != kept.data_ptr()
    assert kept.eq(1).all()


def gradients_after_a_partial_change(change, compiled):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)))
    model = zfx.compile(model, bucket_size=100) if compiled else model
    first, second = model.parameters()
    model(torch.ones(2, 4)).sum().backward()
    kept = first.grad
    if change == "swap":
        first.grad, second.grad = second.grad, first.grad
    else:
        first.grad = None if change == "clear" else kept * 2
    model(torch.arange(8.0).view(2, 4)).sum().backward()
    gradients = [first.grad, second.grad, *([] if change == "swap" else [kept])]
    return [gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.clone() for gradient in gradients]


@pytest.mark.parametrize("change", ["clear", "replace", "swap"])
def test_a_held_gradient_survives_a_change_to_part_of_its_bucket(ranks, change):
    expected = gradients_after_a_partial_change(change, compiled=False)
    alone = gradients_after_a_partial_change(change, compiled=True)
    for gradients in (alone, *ranks(2).run(gradients_after_a_partial_change, change, compiled=True)):
        torch.testing.assert_close(gradients, expected)
