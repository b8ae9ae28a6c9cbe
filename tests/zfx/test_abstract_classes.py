"""Python caches what isinstance has found out about an abstract class. A trace must not depend on that cache."""

from collections.abc import Iterable

import torch
from torch import nn

import zfx
from tests.training import opaque_regions


def test_the_first_isinstance_of_an_abstract_class_is_traced():
    Iterable._abc_caches_clear()
    model = zfx.compile(nn.ConvTranspose2d(4, 5, 2, 2))
    model(torch.randn(2, 4, 9, 9))
    assert not opaque_regions(model)
