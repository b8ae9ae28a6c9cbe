"""What a script did with its parameters before compiling keeps its meaning."""

import pytest
import torch
from torch import nn

import zfx
from tests.training import assert_same_weights, rank_and_size, seeded
from tests.zfx.access.common import run
from zfx.errors import OptionError


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def backward(model, ranks, step, loss_of=lambda y: y.square().mean()):
    for rank in ranks:
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(5 * step + rank))
        (loss_of(model(x)) / len(ranks)).backward()


def compare(script, options, *args):
    rank, size = rank_and_size()
    model, reference = seeded(layers), seeded(layers)
    got = script(model, lambda: zfx.compile(model, **options), [rank], *args)
    expected = script(reference, lambda: None, range(size), *args)
    assert_same_weights(model, reference)
    torch.testing.assert_close(got, expected)


def hold_references(model, compile_it, ranks):
    held, hook_calls = list(model.parameters()), []
    held[0].owner = "mine"
    handle = held[1].register_hook(lambda gradient: hook_calls.append(1) or 2 * gradient)
    optimizer = torch.optim.SGD(held, lr=0.1, momentum=0.9)
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()  # It has state now, and the gradients stay for the next step.
    places = {parameter: place for place, parameter in enumerate(held)}
    compile_it()
    assert [places[parameter] for parameter in model.parameters()] == [0, 1, 2, 3]
    assert held[0] in set(model.parameters()) and (model[0].weight.data == held[0]).all()
    held[2].note = 3
    assert (model[0].weight.owner, model[2].weight.note) == ("mine", 3)
    for step in range(3):
        backward(model, ranks, step)
        nn.utils.clip_grad_norm_(held, 0.5)
        optimizer.step()
        for parameter in held:
            parameter.grad = None
        held[0].data.mul_(0.9)
        held[3].requires_grad = False
        handle.remove()
    return [parameter.tolist() for parameter in held]


def tie(model, compile_it, ranks, transposes, library, name):
    model[2].weight.data = model[0].weight.data.t() if transposes else model[0].weight.data
    library = library if compile_it() else torch.optim
    optimizer = getattr(library, name)(model.parameters(), lr=0.05)
    for step in range(3):
        backward(model, ranks, step)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            model[2].weight.data[3] = 0.5


def step_ties_by_hand(model, compile_it, ranks):
    model[2].weight.data = model[0].weight.data
    compile_it()
    backward(model, ranks, 0)
    for parameter in model.parameters():
        parameter.data -= parameter.grad


def switch_momentum_on(model, compile_it, ranks):
    optimizer = (zfx.optim if compile_it() else torch.optim).SGD(model.parameters(), lr=0.1, dampening=0.5)
    for step, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.9]):
        optimizer.param_groups[0]["momentum"] = momentum
        backward(model, ranks, step)
        optimizer.step()
        optimizer.zero_grad()


def all_scripts(options):
    compare(hold_references, options)
    compare(switch_momentum_on, options)
    if options:
        compare(step_ties_by_hand, options)
    for transposes, library, name in (
        (False, zfx.optim, "Adam"),
        (False, torch.optim, "SGD"),
        (True, zfx.optim, "SGD"),
    ):
        compare(tie, options, transposes, library, name)


@pytest.mark.parametrize(("size", "options"), [(0, {}), (2, {"stage": 1}), (2, {"stage": 3})], ids=str)
def test_references_and_ties_train_as_in_pytorch(ranks, size, options):
    run(ranks, size, all_scripts, options)


def tie_too_late():
    model = zfx.compile(layers())
    with pytest.warns(UserWarning, match="doesn't tie"):
        model[2].weight.data = model[0].weight.data


def test_a_tie_after_compiling_warns(ranks):
    ranks(2).run(tie_too_late)


def test_only_memory_that_overlaps_is_a_tie():
    model, reference = seeded(layers), seeded(layers)
    for subject in (model, reference):
        subject[0].weight.data, subject[2].weight.data = torch.arange(32.0).view(4, 8).div(32).chunk(2, dim=1)
    for subject in (zfx.compile(model), reference):
        backward(subject, [0], 0)
        torch.optim.SGD(subject.parameters(), lr=0.1).step()
    assert_same_weights(model, reference)
    model = layers()
    model.register_buffer("row", model[0].weight.data[1])
    with pytest.raises(OptionError, match=r"row shares memory with 0\.weight"):
        zfx.compile(model)
