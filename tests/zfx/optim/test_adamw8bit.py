import copy
import io

import pytest
import torch
from torch import nn

import zfx
from tests.training import parity, seeded
from tests.zfx.optim.common import Shapes, compiled, take_steps, weights_of
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError, ZfxError
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.runtime.kernels import Adam8Rule, Table, codes, kernels_for

LR = 0.01
ON_DISK = {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme", "precision": "bf16"}


def round_moments(optimizer):
    """To four significant bits, up with the probability that makes it unbiased. It knows no blocks."""
    for state in optimizer.state.values():
        for moment in (state["exp_avg"], state["exp_avg_sq"]):
            threshold = codes.dither(0, moment.numel(), state["step"]).view(moment.shape) / 2**20
            fraction, exponent = moment.abs().double().frexp()
            moment.copy_((fraction * 16 + threshold).floor() * 2.0 ** (exponent - 4) * moment.sign())


def follow_rounded_adamw(**options):
    model, reference = compiled(**options), seeded(Shapes)
    optimizer = zfx.optim.AdamW8bit(model.parameters(), LR, max_grad_norm=20.0)
    plain = torch.optim.AdamW(reference.parameters(), LR)
    take_steps(model, [optimizer], range(4))
    for step in range(4):
        take_steps(reference, [plain], [step], lambda: nn.utils.clip_grad_norm_(reference.parameters(), 20.0))
        round_moments(plain)
    errors = torch.cat([(w - reference.state_dict()[name]).flatten() for name, w in weights_of(model).items()]).abs()
    assert (errors > 1e-6).float().mean() < 1e-3 and errors.max() < 0.3 * LR  # A moment may lie on a threshold.


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"stage": 0}),
        (2, {"stage": 1, "precision": "fp16", "grad_dtype": "bf16"}),
        (2, {"stage": 2, "offload_optimizer": "cpu"}),
        (2, ON_DISK),
        (4, {"stage": 3, "mesh": {"replicate": 2, "shard": 2}}),
    ],
    ids=str,
)
def test_it_is_adamw_with_rounded_moments_on_any_layout(ranks, size, options):
    ranks(size).run(follow_rounded_adamw, **options)


def test_traced_steps_with_accumulation(ranks):
    optimizer = ("AdamW8bit", {"lr": 1e-3, "eps": 1e-5})
    ranks(2).run(parity, optimizer=optimizer, micro_batches=2, clip=0.5, tolerance=4e-4, stage=3)


def run(steps, load=None, save=None, kind=zfx.optim.AdamW8bit, **options):
    model = compiled(**options)
    optimizer = kind(model.parameters(), LR)
    if load:
        zfx.load(load, model, optimizer)
    take_steps(model, [optimizer], steps)
    if save:
        zfx.save(save, model, optimizer)
    return weights_of(model)


def test_a_checkpoint_resumes_to_the_bit_on_other_layouts(ranks, tmp_path):
    ranks(2).run(run, [0, 1], None, tmp_path / "a", **ON_DISK)
    run([2], tmp_path / "a", tmp_path / "b", stage=1, bucket_size=5000)
    ranks(2).run(run, [3], tmp_path / "b", tmp_path / "c", stage=0)
    resumed = ranks(2).run(run, [4], tmp_path / "c", stage=2)[0]
    torch.testing.assert_close(resumed, run(range(5), stage=3), rtol=0, atol=0)


def test_adamw_and_adamw8bit_resume_from_each_other(tmp_path):
    run([0, 1], None, tmp_path / "exact", torch.optim.AdamW)
    run([2], tmp_path / "exact", tmp_path / "coded")
    for kind in (zfx.optim.AdamW, torch.optim.AdamW):
        resumed = run([3], tmp_path / "coded", None, kind)
        torch.testing.assert_close(resumed, run(range(4), kind=kind), rtol=0, atol=0.3 * LR)


def through_state_dict(**options):
    first, second = compiled(**options), compiled(**options)
    saved, loaded = (zfx.optim.AdamW8bit(model.parameters(), LR) for model in (first, second))
    take_steps(first, [saved], [0, 1])
    take_steps(second, [loaded], [7])
    torch.save(saved.state_dict(), file := io.BytesIO())
    second.load_state_dict(first.state_dict())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert all(entry["exp_avg_codes"].dtype is torch.uint8 and len(entry) == 3 for entry in loaded.state.values())
    for model, optimizer in ((first, saved), (second, loaded)):
        take_steps(model, [optimizer], [2])
    torch.testing.assert_close(weights_of(second), weights_of(first), rtol=0, atol=0)


def test_state_dict_round_trip(ranks):
    through_state_dict(**ON_DISK)
    ranks(2).run(through_state_dict, stage=2)


def test_state_takes_assigned_values_and_moves_when_parameters_are_added():
    model = compiled(stage=2)
    first, *others = model.parameters()
    optimizer = zfx.optim.AdamW8bit(others, LR, betas=(0.5, 0.5))
    take_steps(model, [optimizer], [0])
    before = optimizer.state_dict()["state"][0]["exp_avg"]
    assert torch.equal(copy.deepcopy(optimizer).state_dict()["state"][0]["exp_avg"], before)
    optimizer.add_param_group({"params": [first]})
    optimizer.state[others[0]]["exp_avg_sq"] = torch.full_like(others[0], 6.0)
    take_steps(model, [optimizer], [1], lambda: model.zero_grad(set_to_none=False))
    after = optimizer.state_dict()["state"][0]
    assert torch.equal(after["exp_avg"], before / 2) and after["exp_avg_sq"].eq(3).all()
    optimizer.state[others[0]]["exp_avg_codes"] = torch.ones_like(others[0])
    with pytest.raises(ZfxError, match="codes mean nothing"):
        take_steps(model, [optimizer], [2])


def test_a_variance_decays_though_each_step_is_far_below_a_level():
    size, kernels = 4096, kernels_for(torch.device("cpu"))
    (variance, floors), one = codes.encode(torch.ones(size), 0, False), torch.ones(1)
    state = {"moments": (0 * variance, variance), "floors": (0 * floors, floors), "weight": None, "lr": one}
    state |= {"master": torch.zeros(size), "grad": torch.zeros(size), "control": torch.tensor([1.0, 1, 0])}
    for step in range(1, 1001):
        kernels.update(Adam8Rule(), Table([(size, 0, 0, 0, 0)]), **state, steps=step * one)
    ratio = codes.decode(variance, floors, 0, False) / 0.999**1000
    # Until it drops a level, a value decays at the rate of the upper one, which is a few percent too fast.
    assert 0.92 < ratio.mean() < 1 and ratio.std() < 0.25


@pytest.mark.parametrize(("octaves", "bound"), [(10, 0.06), (17, 0.3)])
def test_it_stays_closer_to_adamw_than_bitsandbytes_where_rows_differ_in_scale(octaves, bound):
    bnb = pytest.importorskip("bitsandbytes")
    scales, moved = (
        torch.logspace(-octaves, 0, 64, base=2)[torch.randperm(64, generator=torch.Generator().manual_seed(0))],
        [],
    )
    for kind in (torch.optim.AdamW, bnb.optim.AdamW8bit, zfx.optim.AdamW8bit):
        model = nn.Embedding.from_pretrained(torch.zeros(64, 64), freeze=False)
        model = zfx.compile(model, stage=3) if kind is zfx.optim.AdamW8bit else model
        optimizer, generator = kind(model.parameters(), lr=LR), torch.Generator().manual_seed(0)
        for _ in range(100):
            model.weight.grad = (torch.randn(64, 64, generator=generator) + 0.3) * scales[:, None]
            optimizer.step()
        moved.append(model.weight.detach().clone())
    theirs, ours = ((each - moved[0]).norm() / moved[0].norm() for each in moved[1:])
    assert ours < min(theirs, bound)


def test_bitsandbytes_own_object_moves_into_the_graph_and_its_state_is_refused():
    bnb = pytest.importorskip("bitsandbytes")
    plain, model = seeded(Shapes), compiled(stage=2)
    theirs, ours = (bnb.optim.Adam8bit(each.parameters(), LR, weight_decay=0.5) for each in (plain, model))
    move_into_graph(ours)
    assert type(ours) is zfx.optim.AdamW8bit
    take_steps(plain, [theirs], [0]), take_steps(model, [ours], [0])
    torch.testing.assert_close(weights_of(model), plain.state_dict(), rtol=0, atol=1e-4)
    with pytest.raises(OptionError, match="another library's"):
        ours.load_state_dict(theirs.state_dict())


def test_stage_3_holds_8_bytes_a_parameter_as_planned():
    options = {"stage": 3, "precision": "bf16", "grad_dtype": "bf16"}
    model, batch = nn.Sequential(*(nn.Linear(200, 200) for _ in range(3))), torch.ones(1, 200)
    planned = zfx.plan(model, (batch,), world_size=1, optimizer="adamw8bit", **options).state_bytes
    optimizer = zfx.optim.AdamW8bit(zfx.compile(model, **options).parameters())
    model(batch).sum().backward()
    optimizer.step()
    stores = [store for moments in optimizer._moments.values() for store in moments.stores.values()]
    held = [b.tensor for s in Engine.of(model).store.states for b in (s.weight, s.master, s.gradient.buffer)]
    held += [b.tensor for b in optimizer.moment_buffers()] + [t for store in stores for t in store.floors.values()]
    total = sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
    assert total == planned == zfx.explain(model).state_bytes < 8.05 * 3 * 201 * 200


def test_amsgrad_is_refused():
    with pytest.raises(OptionError, match="amsgrad"):
        zfx.optim.AdamW8bit(Shapes().parameters(), amsgrad=True)
