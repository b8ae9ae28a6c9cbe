"""zfx's own rules for the results of ops say what the kernels do."""

import itertools

import pytest
import torch

from zfx.capture.fakes import Fakes

aten = torch.ops.aten
CPU = torch.device("cpu")


def layout(tensor):
    return tensor.shape, tensor.dtype, tensor.is_contiguous()


def agree(op, *args):
    fakes = Fakes(symbolic=False)
    result = fakes.run(op, tuple(fakes.like(x, CPU) if torch.is_tensor(x) else x for x in args), {})
    return layout(result) == layout(op(*args))


@pytest.mark.parametrize("op", [aten.mul.Tensor, aten.div.Tensor, aten.le.Tensor], ids=str)
def test_elementwise_ops_broadcast_and_promote(op):
    first = [torch.ones(2, 1, 3).bfloat16(), torch.ones(3, 4).long().t(), torch.ones(()).double()]
    second = [torch.ones(4, 3).int(), torch.ones(()), torch.ones(1).half()]
    assert all(agree(op, *pair) for pair in itertools.product(first, second))


def test_views_infer_a_size_and_refuse_a_wrong_one():
    x, fakes = torch.ones(2, 6), Fakes(symbolic=False)
    assert all(agree(aten.view.default, x, shape) for shape in ([-1], [3, -1, 2], [1, 12]))
    assert agree(aten.view.default, x[:0], [3, 0])
    for shape in ([5, -1], [-1, -1], [11]):
        with pytest.raises((RuntimeError, ValueError)):
            fakes.run(aten.view.default, (fakes.like(x, CPU), shape), {})
