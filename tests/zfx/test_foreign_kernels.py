"""Kernels that read a weight's memory themselves get real weights, in forward and in a custom backward."""

import ctypes

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.habits import Habits, Net, data

habit = Habits()
EXTENSION = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.py_object)(("PyObject_Size", ctypes.pythonapi))
"""A function in C that takes a tensor."""


def read(address):
    assert address > 4096, "a null pointer"
    return torch.tensor(list((ctypes.c_float * 16).from_address(address))).view(4, 4)


def as_in_cpp(weight):
    """An extension is handed the tensor, and no Python method of it runs."""
    return torch.Tensor.data_ptr(weight)


def by_storage(weight):
    return weight.untyped_storage().data_ptr() + 4 * weight.storage_offset()


def launch(address_of, weights):
    """All addresses are taken before any is read."""
    return sum(map(read, [address_of(weight) for weight in weights]))


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, address_of, x, *weights):
        ctx.address_of = address_of
        ctx.save_for_backward(x, *weights)
        return x @ launch(address_of, weights)

    @staticmethod
    def backward(ctx, gradient):
        x, *weights = ctx.saved_tensors
        return None, gradient @ launch(ctx.address_of, weights).T, *[x.T @ gradient] * len(weights)


class Fused(nn.Module):
    """One launch reads five buckets, of which one is frozen and one comes as a view."""

    def __init__(self, address_of):
        super().__init__()
        self.address_of, self.parts = address_of, nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.parts[1].requires_grad_(False)

    def forward(self, x):
        x = x + 0 * float(x.detach().sum())
        first, *others = (part.weight for part in self.parts)
        return Kernel.apply(self.address_of, x, first.view(4, 4), *others).tanh()


def launches(wrap, address_of, call=nn.Module.__call__):
    def forward(net, x):
        return net.body(call(net.second, call(net.first, net.a(x)))).sum()

    model = wrap(Net(forward, first=Fused(address_of), second=Fused(address_of)))
    losses = [model(data(step)) for step in range(2)]
    sum(losses).backward()
    with torch.inference_mode():
        return losses, model(data())


@habit
def takes_addresses_in_python(wrap):
    return launches(wrap, lambda weight: weight.data_ptr()), launches(wrap, by_storage)


@habit
def hands_tensors_to_an_extension(wrap):
    return launches(wrap, as_in_cpp)


@habit(stages=[3])
def hands_tensors_to_an_extension_under_checkpointing(wrap):
    calls = [lambda module, x, kind=kind: checkpoint(module, x, use_reentrant=kind) for kind in (False, True)]
    return [launches(wrap, as_in_cpp, call) for call in calls]


@habit(stages=[3])
def hands_an_extension_any_weight(wrap):
    def forward(net, x):
        EXTENSION(x)
        weights = [weight for weight in net.body.parameters() if weight.dim() == 2]
        return (x @ weights[0] * launch(as_in_cpp, weights)[0]).sum()

    wrap(Net(forward))(data()).backward()


@habit
def exports_weights(wrap):
    def forward(net, x):
        float(x.sum())
        exported = [
            torch.from_dlpack(net.a.weight.detach()),
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(net.b.weight.detach())),
            torch.from_numpy(numpy.asarray(net.c.weight.detach())),
        ]
        return net.body(x).sum() * sum(exported).sum()

    wrap(Net(forward))(data()).backward()


@pytest.mark.parametrize("name", habit)
def test_habit(ranks, name):
    ranks(2).run(check, name, timeout=60)


def check(name):
    habit.check(name)
