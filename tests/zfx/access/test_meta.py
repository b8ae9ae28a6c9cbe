import pytest
import torch
from torch import nn

import zfx
from tests.training import assert_same_weights, rank_and_size, seeded
from tests.zfx.access.common import everywhere, run
from zfx.errors import ZfxError
from zfx.parameters import in_place


def layers():
    return nn.Sequential(
        nn.Embedding(11, 8, padding_idx=9),
        nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True),
        nn.BatchNorm1d(4, affine=False),
        nn.Linear(8, 1),
    )


def on_meta(make):
    with torch.device("meta"):
        return make()


def initialise(options):
    torch.manual_seed(rank_and_size()[0])
    model = zfx.compile(on_meta(layers), **options)
    reference = seeded(layers)
    assert_same_weights(model, reference, tolerance=0)
    batch = torch.arange(8).view(2, 4)
    tolerance = 0.1 if "precision" in options else 1e-5
    torch.testing.assert_close(model(batch).float(), reference(batch), atol=tolerance, rtol=tolerance)


@everywhere
def test_equals_building_the_model_directly(ranks, size, options):
    run(ranks, size, initialise, options)


class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.given, self.fresh = nn.Linear(3, 3, device="cpu"), nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.ones(3))
        self.register_buffer("order", torch.arange(3), persistent=False)
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool))

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.bias.data.fill_(2)
        if module is self:
            self.scale.data[:2] = 1

    def forward(self, x):
        return (self.fresh(self.given(x)) * self.scale * self.mask)[self.order]


def leave_some_unset():
    model = seeded(lambda: on_meta(Partly))
    bias = model.given.bias.detach().clone()
    zfx.compile(model, stage=3)
    weights = zfx.full_state_dict(model)
    assert torch.equal(weights["given.bias"], bias) and weights["fresh.bias"].tolist() == [2, 2, 2]
    with pytest.raises(ZfxError, match="values to scale, order, mask,"):
        model(torch.ones(3))
    model.load_state_dict({"scale": torch.ones(3), "mask": torch.ones(3, dtype=torch.bool)}, strict=False)
    with pytest.raises(ZfxError, match="values to order,"):
        model(torch.ones(3))
    model.order = torch.arange(3)
    assert model(torch.ones(3)).isfinite().all()


@pytest.mark.parametrize("size", [0, 2])
def test_what_no_initialiser_sets_must_be_loaded(ranks, size):
    run(ranks, size, leave_some_unset)


def count_whole_weights():
    alive, most, gather = torch.utils.weak.WeakIdKeyDictionary(), [], in_place.gather_whole

    def counted(*args):
        alive[whole := gather(*args)] = True
        most.append(len(alive))
        return whole

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "gather_whole", counted)
        zfx.compile(on_meta(layers), stage=3)
    return max(most)


def test_one_weight_is_whole_at_a_time(ranks):
    assert ranks(2).run(count_whole_weights) == [1, 1]
