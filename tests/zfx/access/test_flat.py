"""Parameters whose rows don't split evenly, also on a mesh with replicas, against one plain process."""

import copy
import json
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import zfx
from tests.ranks import fresh_ranks
from tests.training import assert_same_weights, batch_for, check_parity, own_loss, seeded
from tests.zfx.access.test_edits import on_both
from tests.zfx.access.test_reads import pickled, unpickled
from zfx.errors import OptionError, ZfxError
from zfx.runtime.comm import groups


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1, 7, 11))
        self.up = nn.Parameter(torch.randn(1, 11, 23) / 4)
        self.down = nn.Parameter(torch.randn(5, 23, 11) / 4)
        self.convolution = nn.Conv1d(7, 1, 11)
        self.norm = nn.Linear(11, 11)
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        hidden = ((self.norm(x + self.positions) @ self.up).tanh()[:, None] @ self.down).mean(1)
        return {"loss": (self.convolution(hidden) * self.scale - 1).square().mean()}


def images(generator, *_):
    return torch.randn(2, 7, 11, generator=generator)


def pair(options):
    return zfx.compile(seeded(Experts), **options), seeded(Experts)


def step(model, optimizer, number=0):
    own_loss(model, batch_for(images, number, dist.get_rank())).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_took_effect(model, reference):
    assert_same_weights(model, reference, tolerance=1e-6)
    with torch.no_grad():
        torch.testing.assert_close(model(batch_for(images, 0, 0)), reference(batch_for(images, 0, 0)))


def penalised(model, batch):
    local = model.up.to_local() if isinstance(model.up, DTensor) else model.up
    penalty = model.down.square().sum() / 100 + model.positions.clone().abs().mean()
    return own_loss(model, batch) + penalty + (total := local.square().sum()) - total.detach()


def train(options):
    for how in (
        {"clip": 0.1},
        {"clip": 0.1, "family": "torch", "micro_batches": 2, "no_sync": True},
        {"optimizer": ("AdamW", {"lr": 0.01, "foreach": True}), "family": "torch", "tolerance": 2e-4},
        {"optimizer": ("AdamW", {"lr": 0.01, "fused": True}), "family": "torch", "tolerance": 2e-4},
        {"optimizer": ("Adafactor", {}), "family": "torch"},
        {"loss_of": penalised},
    ):
        check_parity(Experts, images, steps=2, **how, **options)


VALUES = torch.arange(5 * 23 * 11.0).view(5, 23, 11).sin()


def by_rows(p):
    return distribute_tensor(VALUES.clone(), p.device_mesh, p.placements) if isinstance(p, DTensor) else VALUES


def rebuilt(p):
    if not isinstance(p, DTensor):
        return p * 2
    return DTensor.from_local(p.to_local() * 2, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())


def placed(p, last):
    if not isinstance(p, DTensor):
        return p
    return p.redistribute(placements=[Replicate()] * (p.device_mesh.ndim - 1) + [last])


READS = [
    lambda p: p,
    lambda p: (p * 2 + p.sin()).double().cpu(),
    lambda p: p / p.norm(),
    lambda p: p.sum() + torch.linalg.vector_norm(p, 3) + torch.norm(p, float("inf")) + torch.linalg.norm(p),
    lambda p: p.sum(0),
    lambda p: p.sum(dim=(1, 2)),
    lambda p: p.norm(dim=-1, keepdim=True),
    lambda p: torch.linalg.vector_norm(p, keepdim=True),
    lambda p: p.mean() + p.max(),
    lambda p: p * VALUES[0],
    lambda p: p * by_rows(p),
    lambda p: by_rows(p) - p,
    lambda p: torch.where(p > 0, p, torch.zeros_like(p)),
    lambda p: torch._foreach_add([p, p], [p, by_rows(p)])[1],
    lambda p: p[3].T @ p[1],
    lambda p: copy.deepcopy(p),
    lambda p: placed(p, Replicate()),
    lambda p: placed(p, Shard(0)),
    lambda p: placed(p, Shard(2)),
    rebuilt,
    lambda p: rebuilt(p) + p,
]
EDITS = [
    lambda p: p.data.normal_(),
    lambda p: nn.init.orthogonal_(p),
    lambda p: p.data[2, 5:].fill_(3),
    lambda p: p.data.mul_(0.5).clamp_(-0.02, 0.02),
    lambda p: p.data.copy_(by_rows(p)),
    lambda p: p.data.add_(VALUES[0, 0]).add_(torch.randn_like(p)),
    lambda p: p.data.copy_(rebuilt(p.data)),
    lambda p: p.data.div_(p.data.norm()),
    lambda p: setattr(p, "data", VALUES / 9),
]


def read_and_edit(options):
    model, reference = pair(options)
    ways = model.down.device_mesh.size(-1)
    assert all(p.to_local().numel() <= -(-p.numel() // ways) for p in (model.up, model.down, model.positions))
    assert [repr(p.placements[-1]) for p in (model.down, model.norm.weight)] == ["Flat()", "Shard(dim=0)"]
    model.down.grad, reference.down.grad = VALUES.cos(), VALUES.cos()
    own_loss(model, batch_for(images, 0, 0)).backward(), own_loss(reference, batch_for(images, 0, 0)).backward()
    for number, read in enumerate(READS):
        for of in (lambda m: m.down.detach(), lambda m: m.down.grad):
            got = read(of(model))
            got = got.full_tensor() if isinstance(got, DTensor) else torch.tensor(got.tolist(), dtype=got.dtype)
            torch.testing.assert_close(got, read(of(reference)), atol=1e-4, rtol=1e-4, msg=f"{number}: {{}}".format)
    for edit in EDITS:
        on_both(model, reference, lambda subject, edit=edit: edit(subject.down))
        assert_took_effect(model, reference)
    with zfx.gathered(model):
        on_both(model, reference, lambda subject: subject.up.data.uniform_())
    assert_took_effect(model, reference)


def resume(options, library, folder):
    def build():
        model = pair(options)[0]
        return model, {"zfx": zfx.optim, "torch": torch.optim}[library].AdamW(model.parameters(), lr=0.01)

    def through_dcp(name):
        state = dict(zip("mo", dcp_state.get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / name)
        dcp_state.set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])

    def from_whole(**how):
        given = copy.deepcopy(whole) if dist.get_rank() == 0 or not how else ({}, {})
        how = dcp_state.StateDictOptions(full_state_dict=True, **how)
        dcp_state.set_model_state_dict(model, given[0], options=how)
        dcp_state.set_optimizer_state_dict(model, optimizer, given[1], options=how)

    model, optimizer = build()
    step(model, optimizer)
    copies = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with warnings.catch_warnings(action="ignore"):
        files = [pickled(model.state_dict()), pickled(optimizer.state_dict())]
    state = dict(zip("mo", dcp_state.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()
    whole = dcp_state.get_state_dict(model, optimizer, options=dcp_state.StateDictOptions(full_state_dict=True))
    whole = copy.deepcopy(whole)
    zfx.save(folder / "zfx", model, optimizer, extra=model.down.detach() * 2)
    first, moments = zfx.full_state_dict(model), copy.deepcopy(copies[1])
    step(model, optimizer, 1)
    second = zfx.full_state_dict(model)
    if dist.get_rank() == 0:
        plain = {"m": Experts().state_dict()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(plain, checkpoint_id=folder / "now", no_dist=True)
        torch.testing.assert_close(dict(plain["m"]), first, atol=0, rtol=0)

    loads = [
        lambda: (model.load_state_dict(copies[0]), optimizer.load_state_dict(copies[1])),
        lambda: (model.load_state_dict(unpickled(files[0])), optimizer.load_state_dict(unpickled(files[1]))),
        lambda: through_dcp("now"),
        lambda: (dcp.load({"m": model.state_dict()}, checkpoint_id=folder / "now"), optimizer.load_state_dict(moments)),
        lambda: through_dcp("later"),
        from_whole,
        lambda: from_whole(broadcast_from_rank0=True),
        lambda: torch.testing.assert_close(zfx.load(folder / "zfx", model, optimizer).full_tensor(), first["down"] * 2),
    ]
    for number, load in enumerate(loads):
        model, optimizer = build()
        load()
        step(model, optimizer, 1)
        torch.testing.assert_close(zfx.full_state_dict(model), second, atol=0, rtol=0, msg=f"{number}: {{}}".format)
    dist.broadcast_object_list(files)
    with pytest.raises(ZfxError, match="only the rows of rank 0"):
        optimizer.load_state_dict(unpickled(files[1]))
        step(model, optimizer)
    return first


def load_weights(path, options):
    model = pair(options)[0]
    zfx.load(path, model, zfx.optim.AdamW(model.parameters()))
    return zfx.full_state_dict(model)


HYBRID = {"mesh": {"replicate": 2, "shard": 2}}


@pytest.mark.parametrize(("size", "options"), [(3, {"stage": 1}), (4, {"stage": 3, **HYBRID})], ids=str)
def test_training(ranks, size, options):
    ranks(size).run(train, options)


@pytest.mark.parametrize(("size", "options"), [(3, {"stage": 3}), (4, {"stage": 2, **HYBRID})], ids=str)
def test_reads_and_edits(ranks, size, options):
    ranks(size).run(read_and_edit, options)


@pytest.mark.parametrize(
    ("size", "options", "library"),
    [(3, {"stage": 2, "offload_optimizer": "cpu"}, "zfx"), (4, {"stage": 3, **HYBRID}, "torch")],
    ids=str,
)
def test_every_kind_of_checkpoint_resumes(ranks, size, options, library, tmp_path):
    saved, path = ranks(size).run(resume, options, library, tmp_path)[0], tmp_path / "zfx"
    assert json.loads((path / "zfx-checkpoint.json").read_text())["format"] == 2
    files = [safetensors.torch.load_file(file) for file in path.glob("*/*.safetensors")]
    written = [sum(piece.numel() for key, piece in file.items() if key.startswith("model/")) for file in files]
    assert min(written) > 0 and sum(written) == sum(weight.numel() for weight in saved.values())
    other = ranks(7 - size).run(load_weights, path, HYBRID if size == 3 else {})
    for loaded in (load_weights(path, {}), *other):
        torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def use_device_meshes():
    def grid(names, ranks=((0, 1), (2, 3))):
        return dist.DeviceMesh("cpu", ranks, mesh_dim_names=names)

    mesh = grid(("replicate", "shard"))
    for stage, last in [(0, Replicate()), (1, Shard(0))]:
        model = check_parity(mesh=mesh, stage=stage, clip=0.1, family="torch", steps=2)
        assert (model.embed.weight.device_mesh, model.embed.weight.placements) == (mesh, (Replicate(), last))
    assert pair({"mesh": mesh["shard"]})[0].up.placements == (Shard(0),)
    for wrong, message in [
        (grid(("dp", "tp")), "needs mesh_dim_names"),
        (grid(("replicate", "shard"), ((0, 2), (1, 3))), "must ascend"),
        ({"replicate": 3}, "takes 3 ranks"),
        ("dp", "must be a DeviceMesh"),
    ]:
        with pytest.raises(OptionError, match=message):
            pair({"mesh": wrong if dist.get_rank() == 3 else mesh})
    # Replicas agree, though each rank has a seed of its own.
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(70, 1), nn.Linear(4, 4))
    weights = [None] * 4
    dist.all_gather_object(weights, zfx.full_state_dict(zfx.compile(model, stage=3, mesh=mesh)))
    torch.testing.assert_close(weights[0], weights[3], atol=0, rtol=0)


def test_device_meshes(ranks):
    ranks(4).run(use_device_meshes)


def train_on_the_replicate_axis():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))["replicate"]
    model, reference = pair({"mesh": mesh, "stage": 3})
    own_loss(model, batch_for(images, 0, dist.get_rank())).backward()
    for rank in mesh.mesh.tolist():
        (own_loss(reference, batch_for(images, 0, rank)) / 2).backward()
    for subject in (model, reference):
        nn.utils.clip_grad_norm_(subject.parameters(), 0.1)
        torch.optim.SGD(subject.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.down.full_tensor(), reference.down)
    assert_same_weights(model, reference)


def test_a_mesh_of_replicas_may_be_part_of_the_job(ranks):
    ranks(4).run(train_on_the_replicate_axis)


def train_beside_a_group_of_the_scripts():
    dist.new_group([0, 1])
    check_parity(Experts, images, steps=1, **HYBRID)
    half = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    model, reference = pair({"mesh": half, "stage": 3})
    assert_same_weights(model, reference)
    # On GPUs, offloading makes groups that also take host tensors.
    for mesh, total in ((half, sum(half.mesh.tolist())), (pair(HYBRID)[0].down.device_mesh, 6)):
        world = groups.join_world(mesh, None)[0]
        with (
            mock.patch.object(world, "native", True),
            mock.patch.object(groups, "BOTH_BACKENDS", "gloo"),
            mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        ):
            made = world.with_host_collectives(mesh)
        ranks = torch.tensor(dist.get_rank())
        for group in made.get_all_groups():
            dist.all_reduce(ranks, group=group)
        assert made is not mesh and ranks == total


def test_meshes_when_ranks_are_in_different_numbers_of_groups():
    with fresh_ranks(4) as group:
        group.run(train_beside_a_group_of_the_scripts)
