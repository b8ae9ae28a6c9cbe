"""`quantize_traffic`: the pass on simulated ranks, and the runtime on real ones."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.passes.graphs import case_of, graph_after
from tests.training import Awkward, batch_for, opaque_regions, seeded, tokens
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.integrations.deepspeed.config import read_config
from zfx.ir import ops
from zfx.ir.graph import annotate, find, find_on_buckets, info, op_name
from zfx.ir.verify import VerificationError
from zfx.runtime.comm.collectives import Channel
from zfx.runtime.comm.groups import join_world
from zfx.testing import Case, RandomModel, blocks, check
from zfx.testing.random_model import MAKERS

GRID = {"replicate": 2, "shard": 2}
ACCUMULATING = {"micro_batches": 2, "no_sync": True}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quantize_traffic": True}, {"all_gather", "reduce_scatter"}),
        ({"quantize_traffic": "weights"}, {"all_gather"}),
        ({"quantize_traffic": "gradients"}, {"reduce_scatter"}),
        ({"quantize_traffic": True, "stage": 2}, {"reduce_scatter"}),
        ({"quantize_traffic": True, "mesh": {"replicate": 2}}, {"all_reduce"}),
        ({"quantize_traffic": True, "ranks": 1}, set()),
        ({}, set()),
    ],
)
def test_what_travels_as_int8(options, expected):
    graph = graph_after("late_waits", **{"stage": 3} | options)[0]
    assert {op_name(node) for node in find_on_buckets(graph, *ops.COLLECTIVES) if info(node).quantized} == expected


def test_backward_may_not_gather_other_weights_than_forward():
    def exact_in_backward(graph, setting):
        annotate(find(graph, ops.all_gather, phase="backward")[0], quantized=False)
        return graph

    with pytest.raises(VerificationError, match="is exact, against quantize_traffic"):
        check(case_of(stage=3, quantize_traffic=True, passes=[exact_in_backward]))


def test_simulated_ranks_train_within_the_rounding_and_send_what_the_formulas_say():
    options = {"stage": 3, "mesh": GRID, "offload_params": "cpu", "quantize_traffic": True}
    model = RandomModel(list(MAKERS)[:6], width=9, frozen=[1])
    check(Case(model, ranks=4, options=options, max_grad_norm=0.2, **ACCUMULATING), each_pass=False)


def test_deepspeeds_keys_each_count_alone():
    def option(stage, *kinds):
        section = {"stage": stage} | {f"zero_quantized_{kind}": True for kind in kinds}
        return read_config({"zero_optimization": section}).compile_options().get("quantize_traffic")

    assert [option(3), option(3, "weights"), option(3, "gradients")] == [None, "weights", "gradients"]
    assert option(3, "weights", "gradients") is True and option(2, "weights", "gradients") == "gradients"
    with pytest.raises(OptionError, match="quantize_traffic='weights' needs sharded weights"):
        zfx.compile(nn.Linear(2, 2), stage=2, quantize_traffic="weights")


def trains_within_the_rounding(micro_batches=1, no_sync=False, eager=(), two_hosts=False, tolerance=1e-5, **options):
    """Plain PyTorch computes with the rounded weights. The update starts from exact ones, and zfx's gradients."""
    rank, size, world = dist.get_rank(), dist.get_world_size(), join_world(None, None)[0]
    reference, model = seeded(Awkward), seeded(Awkward)
    if rank in eager:
        model.blocks[0].register_forward_pre_hook(lambda *_: print(end=""))
    with mock.patch.dict(world.hosts, {other: str(other // 2) for other in range(size) if two_hosts}):
        model = zfx.compile(model, **{"quantize_traffic": True, "bucket_size": 200} | options)
    setting, optimizer = Engine.of(model).setting, zfx.optim.SGD(model.parameters(), lr=0.1, max_grad_norm=0.5)
    reference.to(setting.options.working_dtype(torch.float32))
    for step in range(2):
        before, terms = zfx.full_state_dict(model), []
        for name, weight in reference.named_parameters():
            bucket, slot = setting.layout.places[name]
            weight.data.copy_(before[name])
            weight.data = blocks.gathered(weight.data, slot) if blocks.takes_weights(setting, bucket) else weight.data
        for micro in range(micro_batches):
            losses = []
            for other in range(size):
                reference.zero_grad()
                losses.append(reference(batch_for(tokens, step, other, micro))["loss"])
                losses[-1].backward()
                terms.append({name: p.grad.float() for name, p in reference.named_parameters() if p.grad is not None})
            with model.no_sync() if no_sync and micro + 1 < micro_batches else contextlib.nullcontext():
                loss = model(batch_for(tokens, step, rank, micro))["loss"]
                loss.backward()
            torch.testing.assert_close(loss.cpu(), losses[rank], atol=tolerance, rtol=0)
        assert bool(opaque_regions(model)) == (rank in eager)
        gradients = {name: p.grad.full_tensor().cpu() for name, p in model.named_parameters() if p.grad is not None}
        assert gradients.keys() == terms[0].keys()
        errors = []
        for name, gradient in gradients.items():
            own = torch.stack([term[name] for term in terms]) / size
            errors.append((gradient - own.sum(0)).abs().max() / own.abs().reshape(len(own), -1).amax(1).sum())
        trips = 3 * blocks.takes_gradients(setting, bucket)
        assert trips * blocks.ERROR / 30 <= max(errors) <= trips * blocks.ERROR + 10 * tolerance
        optimizer.step()
        optimizer.zero_grad()
        norm, after = nn.utils.get_total_norm(gradients.values()), zfx.full_state_dict(model)
        for name, gradient in gradients.items():
            torch.testing.assert_close(after[name], before[name] - 0.1 * min(0.5 / norm, 1) * gradient)
        everyone = [None] * size
        dist.all_gather_object(everyone, [gradient.tolist() for gradient in gradients.values()])
        assert everyone == everyone[:1] * size, "the replicas have parted"


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"stage": 1, **ACCUMULATING}),
        (2, {"stage": 3, "eager": [1], "offload_params": "cpu", "offload_optimizer": "nvme", "micro_batches": 2}),
        (2, {"stage": 3, "precision": "fp16", "loss_scale": zfx.options.LossScale(128.0), "tolerance": 2e-3}),
        (4, {"stage": 0, "two_hosts": True, **ACCUMULATING}),
        (2, {"stage": 3, "quantize_traffic": "weights"}),
        (4, {"stage": 3, "mesh": GRID, **ACCUMULATING}),
    ],
    ids=str,
)
def test_real_ranks_train_within_the_rounding(ranks, size, options):
    ranks(size).run(trains_within_the_rounding, **options)


def bytes_sent(two_hosts=False, **options):
    """In a steady step: in all, to the other host, and as planned."""
    model, x, sent = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2))), torch.ones(2, 256, requires_grad=True), []
    options |= {"stage": 3, "precision": "bf16"}
    planned = zfx.plan(model, (x,), world_size=dist.get_world_size(), **options).wire_bytes
    hosts = {other: str(other // 2) for other in range(dist.get_world_size()) if two_hosts}
    with mock.patch.dict(join_world(None, None)[0].hosts, hosts):
        model = zfx.compile(model, **options)

    def exchange(channel, sends, receives, real=Channel.exchange):
        sent.extend((peer // 2 != channel.rank // 2, data.nbytes) for peer, _, data in sends)
        real(channel, sends, receives)

    with mock.patch.object(Channel, "exchange", exchange):
        model(x).sum().backward()
    return sum(nbytes for _, nbytes in sent), sum(nbytes for is_far, nbytes in sent if is_far), planned


def test_stage_3_sends_little_more_than_half_the_bytes_as_planned(ranks):
    (exact, *_), (quantized, _, planned) = (ranks(4).run(bytes_sent, quantize_traffic=on)[0] for on in (False, True))
    assert 0.5 < quantized / exact < 0.54 and quantized == planned


def test_each_host_sums_its_terms_before_they_cross_the_network(ranks):
    flat, by_host = (ranks(4).run(bytes_sent, two, quantize_traffic="gradients")[0] for two in (False, True))
    message = 2 * (64 * 256 + 64) // 64 * 68
    assert flat[0] == by_host[0] and flat[1] - by_host[1] == message


def reads_and_saves(stage, folder):
    """Rank 1 serves what only rank 0 reads in its loss."""
    plain, model = (seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))) for _ in range(2))
    model.register_forward_pre_hook(lambda *_: print(end=""))  # Eager code asks for each gather, as the read does.
    model = zfx.compile(model, stage, quantize_traffic=True)
    optimizer, expected = zfx.optim.SGD(model.parameters(), lr=0.0), plain.state_dict()
    for _ in range(2):
        loss = model(torch.ones(2, 16, requires_grad=True)).sum()
        penalty = model[1].weight.square()
        assert torch.equal(penalty.detach().clone(), expected["1.weight"].square())
        (loss + penalty.sum() if dist.get_rank() == 0 else loss).backward()
        optimizer.step()
    zfx.save(folder, model, optimizer)
    with zfx.gathered(model):
        assert torch.equal(model[0].weight, expected["0.weight"])
    other = zfx.compile(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), 1)
    zfx.load(folder, other)
    for each in (model, other):
        torch.testing.assert_close(zfx.full_state_dict(each), expected, atol=0, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_are_read_and_saved_exactly(ranks, stage, tmp_path):
    ranks(2).run(reads_and_saves, stage, tmp_path / "checkpoint")


def gradients_of_bad_values(**options):
    x = torch.zeros(1, 128)
    x[0, 64:70] = torch.tensor([1, torch.inf, -torch.inf, torch.nan, torch.inf, 1])
    x[0, 68] *= (-1) ** dist.get_rank()
    model = zfx.compile(nn.Linear(128, 2, bias=False), **options)
    model(x).sum().backward()
    return model.weight.grad.full_tensor().cpu()


@pytest.mark.parametrize("stage", [0, 3])
def test_inf_nan_and_zeros_give_the_gradients_of_the_exact_run(ranks, stage):
    exact, found = (ranks(2).run(gradients_of_bad_values, stage=stage, quantize_traffic=on)[0] for on in (False, True))
    assert exact.isnan().sum() == exact.isinf().sum() == 4
    torch.testing.assert_close(found, exact, atol=0, rtol=1e-6, equal_nan=True)
