import collections
from unittest import mock

import pytest
import torch
from torch import nn

import zfx
from tests.training import batch_for, own_loss, rank_and_size, seeded, tokens
from tests.zfx.checkpoint.runs import build
from tests.zfx.optim.common import Shapes, compiled, take_steps, weights_of
from zfx import torch_private
from zfx.errors import OptionError
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.ir import waves
from zfx.ir.layout import Parameter, plan_layout
from zfx.options import Options

ON_DISK = {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme", "precision": "bf16"}
LAYOUTS = [
    {"stage": 0},
    {"stage": 1},
    {"stage": 2, "precision": "fp16", "grad_dtype": "bf16"},
    {"stage": 2, "offload_optimizer": "cpu"},
    {"stage": 3, "precision": "bf16"},
    ON_DISK,
]


def optimizers_of(model, library, **arguments):
    first, *matrices = (p for p in model.parameters() if p.ndim == 2)
    plain = {"params": [first], "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw", "lr": 0.05}
    others = library.SGD([p for p in model.parameters() if p.ndim != 2], lr=0.1)
    return [library.Muon([plain, {"params": matrices}], lr=0.02, **arguments), others]


def plain_weights(steps, before_step=lambda model: None):
    reference = seeded(Shapes)
    take_steps(reference, optimizers_of(reference, torch.optim), steps, lambda: before_step(reference))
    return reference.state_dict()


def drop_one(model):
    model.layers[2].weight.grad = None


def follow_torch(*layouts, tolerance=1e-6):
    """Gives the shapes that this rank orthogonalised under each layout."""
    expected, shapes = plain_weights(range(3), drop_one), []
    for options in layouts:
        model = compiled(**options)
        optimizers = optimizers_of(model, zfx.optim)
        with (
            mock.patch.object(waves, "SMALLEST_WAVE", 1 if len(shapes) % 2 else 1 << 22),
            mock.patch.object(torch_private, "orthogonalized", wraps=torch_private.orthogonalized) as spy,
        ):
            take_steps(model, optimizers, range(3), lambda model=model: drop_one(model))
        torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=tolerance)
        for weight, state in optimizers[0].state.items():
            assert state["momentum_buffer"].to_local().shape == weight.to_local().shape
        shapes.append([tuple(call.args[0].shape) for call in spy.call_args_list])
    return shapes


@pytest.mark.parametrize(
    ("size", "layouts"),
    [(2, LAYOUTS), (4, [{"stage": stage, "mesh": {"replicate": 2, "shard": 2}} for stage in (0, 1, 3)])],
    ids=["2", "hybrid"],
)
def test_it_gives_torchs_results_and_orthogonalises_each_matrix_once(ranks, size, layouts):
    once = collections.Counter([(1, 5), (130, 97), (3, 130), (64, 301)] * 3)
    for by_rank in zip(*ranks(size).run(follow_torch, *layouts), strict=True):
        assert collections.Counter(shape for shapes in by_rank for shape in shapes) == once
        assert all(by_rank[:2])


def clip_and_skip():
    """The gradient's norm is far above the limit, and it changes from step to step."""
    model = compiled(stage=3, precision="fp16")
    optimizers, factors = optimizers_of(model, zfx.optim, max_grad_norm=0.5), iter([1, torch.inf, 8])
    take_steps(model, optimizers, range(3), lambda: model.row.grad.mul_(100 * next(factors)))
    return weights_of(model)


def test_clipping_and_a_skipped_step(ranks):
    factors = iter([1, 8])

    def clip(model):
        model.row.grad.mul_(100 * next(factors))
        nn.utils.clip_grad_norm_([p for p in model.parameters() if p.ndim == 2], 0.5)

    weights, start = ranks(2).run(clip_and_skip)[0], seeded(Shapes).state_dict()
    for name, expected in plain_weights([0, 2], clip).items():
        assert expected.ndim != 2 or (weights[name] - expected).norm() < 0.05 * (expected - start[name]).norm()


def train_with_accumulation(stage):
    (rank, size), setup = rank_and_size(), {"optimizer": ("Muon", {"lr": 0.01}), "stage": stage}
    weights = []
    for family in ("torch", "zfx"):
        model, optimizer = build(family=family, **setup)
        for step in range(2):
            with model.no_sync():
                own_loss(model, batch_for(tokens, step, rank)).backward()
            own_loss(model, batch_for(tokens, step, rank + size)).backward()
            optimizer.step()
            model.zero_grad()
        weights.append(weights_of(model))
    torch.testing.assert_close(*weights, rtol=0, atol=5e-4)
    assert "all_to_all" in zfx.explain(model).listing()


def test_traced_steps_with_accumulation(ranks):
    ranks(2).run(train_with_accumulation, 1)


def resume(steps, load, save, family="zfx", **options):
    model = compiled(**options)
    optimizers = optimizers_of(model, zfx.optim if family == "zfx" else torch.optim)
    if load:
        zfx.load(load, model, optimizers)
    take_steps(model, optimizers, steps)
    zfx.save(save, model, optimizers)
    return weights_of(model)


def test_a_checkpoint_resumes_on_other_layouts_and_with_torchs_muon(ranks, tmp_path):
    ranks(2).run(resume, [0], None, tmp_path / "a", **ON_DISK)
    ranks(2).run(resume, [1], tmp_path / "a", tmp_path / "b", "torch", stage=1)
    weights = resume([2], tmp_path / "b", tmp_path / "c", stage=3)
    torch.testing.assert_close(weights, plain_weights(range(3)), rtol=0, atol=1e-6)


def test_parameters_of_no_compiled_model_and_torchs_object_in_the_graph():
    plain, model = seeded(Shapes), compiled(stage=2)
    moved = optimizers_of(model, torch.optim)
    move_into_graph(moved[0])
    assert type(moved[0]) is zfx.optim.Muon
    for subject, optimizers in ((plain, optimizers_of(plain, zfx.optim)), (model, moved)):
        take_steps(subject, optimizers, range(2))
        torch.testing.assert_close(dict(subject.state_dict()), dict(plain_weights(range(2))), rtol=0, atol=1e-6)


@pytest.mark.parametrize("size", [2, 8, 32])
def test_the_work_is_balanced_and_a_wave_is_small(size):
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    shapes = {f"layers.{i}.{k}": shape for i in range(32) for k, shape in enumerate(layer)}
    layout = plan_layout([Parameter(*item, torch.bfloat16, True) for item in shapes.items()], Options(stage=3), size)
    planned = waves.plan_waves(layout, shapes)
    assert sorted(matrix.slot.name for wave in planned for matrix in wave.matrices) == sorted(shapes)
    total = sum(waves.flops_of(slot) for _, slot in layout.places.values())
    assert sum(wave.flops for wave in planned) <= 1.02 * total / size
    assert max(wave.width * size for wave in planned) == 14336 * 4096


def test_the_plan_counts_one_moment_for_hidden_matrices_and_their_traffic():
    model = nn.Sequential(nn.Embedding(32, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    batch = torch.zeros(1, 4, dtype=torch.long)
    adamw, muon = (zfx.plan(model, batch, world_size=2, stage=3, optimizer=name) for name in ("adamw", "muon"))
    assert adamw.state_bytes - muon.state_bytes == 2 * 64 * 64 * 4 // 2
    assert muon.wire_bytes - adamw.wire_bytes == 2 * 64 * 64 * 2 // 2


def test_bad_options_are_refused_before_anything_changes():
    model = compiled()
    with pytest.raises(OptionError, match="ns_steps"):
        zfx.optim.Muon([model.row], ns_steps=100)
    optimizer = zfx.optim.Muon([model.row])
    optimizer.add_param_group({"params": [model.layers[0].bias]})
    with pytest.raises(OptionError, match="matrices only"):
        take_steps(model, [optimizer], [0])
    torch.testing.assert_close(weights_of(model), dict(seeded(Shapes).state_dict()), rtol=0, atol=0)
