import pytest
import torch

import zfx
from tests.training import Awkward, assert_same_weights, batch_for, seeded, tokens

# Ranks (0: no process group) and options.
SETTINGS = [
    (0, {"stage": 2}),
    (2, {"stage": 0}),
    (2, {"stage": 1, "precision": "bf16"}),
    (4, {"stage": 2, "offload_optimizer": "cpu", "mesh": {"replicate": 2, "shard": 2}}),
    (3, {"stage": 3}),
    (2, {"stage": 3, "precision": "bf16", "offload_optimizer": "nvme", "offload_params": "cpu"}),
]
everywhere = pytest.mark.parametrize(("size", "options"), SETTINGS, ids=str)


def run(ranks, size, function, *args, **kwargs):
    return ranks(size).run(function, *args, **kwargs) if size else [function(*args, **kwargs)]


def trainable():
    return Awkward().requires_grad_()


def pair(options, make=trainable):
    return zfx.compile(seeded(make), **options), seeded(make)


def assert_took_effect(model, reference, options):
    """Both the masters and the working copies that forward reads."""
    assert_same_weights(model, reference, tolerance=1e-7)
    batch = batch_for(tokens, 0, 0)
    dtype = torch.bfloat16 if options.get("precision") == "bf16" else torch.float32
    with torch.no_grad():
        weights = {name: weight.to(dtype) for name, weight in reference.named_parameters()}
        expected = torch.func.functional_call(reference, weights, (batch,))["logits"]
        torch.testing.assert_close(model(batch)["logits"], expected)
