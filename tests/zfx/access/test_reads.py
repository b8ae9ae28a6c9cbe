"""Reads of compiled weights: on one rank alone up to stage 2, and on all ranks at stage 3."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.tensor import DTensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import swa_utils

import zfx
from tests.training import assert_same_weights, batch_for, own_loss, tokens
from tests.zfx.access.common import assert_took_effect, pair, trainable
from zfx.errors import ZfxError

OPTIONS = [{"stage": 0}, {"stage": 1}, {"stage": 2, "precision": "bf16"}, {"stage": 3}]
each_stage = pytest.mark.parametrize("options", OPTIONS, ids=str)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unpickled(data, weights_only=True):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def step(model, optimizer, number=0):
    own_loss(model, batch_for(tokens, number, dist.get_rank())).backward()
    optimizer.step()
    optimizer.zero_grad()


def trained_pair(options):
    model, reference = pair(options)
    step(model, zfx.optim.SGD(model.parameters(), lr=0.1))
    reference.load_state_dict(zfx.full_state_dict(model))
    return model, reference


def averaged(model, **how):
    torch.manual_seed(1)
    average = swa_utils.AveragedModel(trainable(), **how)
    average.update_parameters(trainable())
    average.update_parameters(model)
    return list(average.parameters())


def moving_average(model):
    kept = {name: value.clone() for name, value in model.state_dict().items()}
    total = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for name, value in model.state_dict().items():
        kept[name].mul_(0.25).add_(value, alpha=0.5)
    for into, parameter in zip(total, model.parameters(), strict=True):
        into += parameter.detach()
        into += torch.ones(into.shape)
    return [*kept.values(), *total]


def for_each(read):
    return lambda model: [read(parameter) for parameter in model.parameters()]


READS = {
    "AveragedModel": averaged,
    "foreach EMA": lambda m: averaged(m, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)),
    "EMA of clones": moving_average,
    "EMA in place": for_each(lambda p: torch.ones(p.shape).lerp_(p.data, 0.5)),
    "EMA anew": for_each(lambda p: 0.5 * torch.ones(p.shape) + (1 - 0.5) * p.detach()),
    "copy_": for_each(lambda p: torch.empty(p.shape).copy_(p)),
    "vector": lambda m: [parameters_to_vector(m.parameters())],
    "vector without grad": torch.no_grad()(lambda m: [parameters_to_vector(m.parameters())]),
    "inference mode": torch.inference_mode()(for_each(lambda p: (p * 2).sum().item())),
    "allclose": for_each(lambda p: [torch.allclose(p, p.detach().clone()), torch.equal(p, torch.zeros(p.shape))]),
    "norm": for_each(lambda p: [p.norm().item(), p.data.norm().item(), float(p.detach().abs().max())]),
    "python": for_each(lambda p: [p.tolist(), p.detach().cpu().numpy().tolist(), p.clone().detach().tolist()]),
    "views": for_each(lambda p: p.data.flatten()[-2:].double().sum()),
    "deepcopy": lambda m: [*copy.deepcopy(m.state_dict()).values(), copy.deepcopy(m.gate.weight)],
    "safetensors": lambda m: safetensors.torch.load(
        safetensors.torch.save({name: value.cpu() for name, value in m.blocks.state_dict().items()})
    )["0.1.weight"],
}


def assert_reads_alike(model, reference, options, names=READS):
    tolerance = 2e-2 if "precision" in options else 1e-5
    for name in names:
        for got, expected in zip(READS[name](model), READS[name](reference), strict=True):
            got, expected = (torch.tensor(v.tolist() if torch.is_tensor(v) else v) for v in (got, expected))
            torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, msg=f"{name}: {{}}".format)


def read(options):
    model, reference = trained_pair(options)
    takes_part = options["stage"] == 3 or dist.get_rank() == 1
    if takes_part:
        assert_reads_alike(model, reference, options)
    dist.barrier()
    for edit in (
        lambda m: m.load_state_dict({name: value * 2 for name, value in reference.state_dict().items()}),
        lambda m: [p.data.mul_(0.5).add_(p.data.clone()) for p in m.parameters()],
        lambda m: m.embed.weight.data[7].fill_(3),
    ):
        edit(model), edit(reference)
        if takes_part:
            assert_reads_alike(model, reference, options, ["copy_", "vector without grad"])
        dist.barrier()
    assert_took_effect(model, reference, options)


@each_stage
def test_reads_give_whole_weights(ranks, options):
    ranks(2).run(read, options, timeout=90)


def keep_precision():
    options = {"stage": 2, "precision": "bf16"}
    model, reference = trained_pair(options)
    best, mask = copy.deepcopy(model.state_dict()), torch.ones(11, 7).tril()
    vector = parameters_to_vector(model.parameters()).detach()
    for restore in (lambda: model.load_state_dict(best), lambda: vector_to_parameters(vector, model.parameters())):
        step(model, zfx.optim.SGD(model.parameters(), lr=0.1))
        restore()
        assert_same_weights(model, reference, tolerance=0)
    for weight in (model.embed.weight, reference.embed.weight):
        weight.data = weight.data * mask + 0.3
        weight.data.div_(weight.data.norm())
    assert_took_effect(model, reference, options)
    weight, expected = model.embed.weight, reference.embed.weight
    for read in (lambda p: p, lambda p: p.clone(), lambda p: p.data * 3, lambda p: p.detach().norm()):
        torch.testing.assert_close(read(weight).full_tensor(), read(expected), atol=1e-7, rtol=1e-6)


def test_what_all_ranks_write_back_keeps_fp32(ranks):
    ranks(2).run(keep_precision)


def save_alone(options):
    model, reference = trained_pair(options)
    files = [pickled(model.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(files)
    loaded = unpickled(files[0])
    assert {type(value) for value in loaded.values()} == {torch.Tensor}
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    tolerance = 1e-2 if "precision" in options else 0
    torch.testing.assert_close(loaded, reference.state_dict(), atol=0, rtol=tolerance)
    assert type(unpickled(pickled(model.gate.weight))) is nn.Parameter
    model.load_state_dict(loaded)
    torch.testing.assert_close(zfx.full_state_dict(model), dict(loaded), atol=0, rtol=0)


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_one_rank_saves_whole_weights(ranks, options):
    ranks(2).run(save_alone, options)


def resume(options, library, folder):
    def build():
        model = pair(options)[0]
        return model, {"zfx": zfx.optim, "torch": torch.optim}[library].AdamW(model.parameters(), lr=0.01)

    model, optimizer = build()
    step(model, optimizer)
    states = model.state_dict(), optimizer.state_dict()
    copies = copy.deepcopy(states)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        files = [pickled(state) for state in states]
    assert any("only a part" in str(warning.message) for warning in caught) == (options["stage"] > 0)
    assert all(isinstance(value, DTensor) for value in states[0].values())
    dcp.save({"model": states[0]}, checkpoint_id=f"{folder}/now")
    host = dcp_state.get_model_state_dict(model, options=dcp_state.StateDictOptions(cpu_offload=True))
    dcp.async_save({"model": host}, checkpoint_id=f"{folder}/later").result()
    first = zfx.full_state_dict(model)
    step(model, optimizer, 1)
    second = zfx.full_state_dict(model)

    for saved in (copies, [unpickled(file, weights_only=False) for file in files]):
        model, optimizer = build()
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        step(model, optimizer, 1)
        torch.testing.assert_close(zfx.full_state_dict(model), second, atol=0, rtol=0)
    for name in ("now", "later"):
        model = build()[0]
        dcp.load(state := {"model": dcp_state.get_model_state_dict(model)}, checkpoint_id=f"{folder}/{name}")
        dcp_state.set_model_state_dict(model, state["model"])
        torch.testing.assert_close(zfx.full_state_dict(model), first, atol=0, rtol=0)
        if options["stage"] < 3 and dist.get_rank() == 0:
            torch.testing.assert_close(dict(unpickled(pickled(model.state_dict()))), first, atol=0, rtol=1e-2)

    dist.broadcast_object_list(files)
    model, optimizer = build()
    untouched = zfx.full_state_dict(model)
    if options["stage"] == 3:
        with pytest.raises(ZfxError, match="only the rows of rank 0 of 2"):
            model.load_state_dict(unpickled(files[0], weights_only=False))
    if options["stage"] > 0:
        with pytest.raises(ZfxError, match="only the rows of rank 0 of 2"):
            optimizer.load_state_dict(unpickled(files[1], weights_only=False))
            step(model, optimizer)
    torch.testing.assert_close(zfx.full_state_dict(model), untouched, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "library"), [(OPTIONS[0], "torch"), (OPTIONS[2], "torch"), (OPTIONS[3], "zfx")], ids=str
)
def test_shards_resume_exactly_and_only_in_their_own_rows(ranks, options, library, tmp_path):
    ranks(2).run(resume, options, library, str(tmp_path), timeout=90)


def gather_empty():
    model = nn.Linear(2, 2)
    model.empty = nn.Parameter(torch.zeros(3, 0))
    assert zfx.full_state_dict(zfx.compile(model, stage=3))["empty"].shape == (3, 0)


def test_a_parameter_without_elements_keeps_its_shape(ranks):
    ranks(2).run(gather_empty)
