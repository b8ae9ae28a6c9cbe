"""What a steady step issues to the driver."""

import functools
import gc
import sys
import threading
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import zfx
from tests.cuda.jobs import Training, llama, rank_0_of, text
from tests.cuda.log import driver, logged
from tests.cuda.races import races, unordered_collectives
from tests.training import opaque_regions
from tests.zfx.parallel.models import collectives
from tests.zfx.test_collectives import exchange
from zfx.engine.compiled_model import Engine
from zfx.ir import documents, ops, waves
from zfx.ir.graph import Cursor, find
from zfx.ir.roofline import flops_of
from zfx.ir.values import StreamName
from zfx.runtime import kernels
from zfx.runtime.comm import launch_order
from zfx.runtime.comm.groups import join_world
from zfx.runtime.device import background
from zfx.runtime.device.streams import CudaStream, HostEvent
from zfx.runtime.kernels.compiled import LAYOUTS

SMALL = {"bucket_size": 100_000, "staging_size": 16_384}
HYBRID = {"replicate": 2, "shard": 2}
ON_DEVICE = [
    {"stage": 0},
    {"stage": 1, "precision": "fp16"},
    {"stage": 2, "reduce_dtype": "fp32"},
    {"stage": 3},
    {"stage": 1, "mesh": HYBRID},
    {"stage": 3, "mesh": HYBRID, "precision": "fp32"},
]
OFFLOADED = [
    {"stage": 2, "offload_optimizer": "cpu", "precision": "fp16"},
    {"stage": 3, "offload_params": "cpu", "mesh": HYBRID},
    {"stage": 3, "offload_optimizer": "nvme", "offload_params": "nvme"},
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_the_update_of_a_large_model(monkeypatch):
    monkeypatch.setattr("zfx.passes.overlap.overlap_update.LAUNCHES_PER_BUCKET", 0)


def training(model, **options):
    return Training(model, **SMALL | options | ({"offload_dir": "."} if "nvme" in options.values() else {}))


def steady_step(job, batch, micro_batches=1, steps=1, **how):
    job.warm_up(batch, micro_batches)
    with logged(**how) as log:
        job.warm_up(batch, micro_batches, steps=steps)
    return log


@functools.cache
def plain_step(padded=False):
    return steady_step(Training(llama()), text(padded=padded))


def partly_eager():
    model = llama()
    for module in (model.model.layers[0].mlp, model.model):
        module.register_forward_pre_hook(lambda *_: print(end=""))
    return model


def assert_sound(log):
    assert log.launches("gemm") and log.of("collective") and log.launches(*LAYOUTS)
    assert log.null_pointers() == []
    assert races(log) == []
    assert unordered_collectives(log) == []


@pytest.mark.parametrize("options", ON_DEVICE + OFFLOADED, ids=str)
def test_a_traced_step_is_ordered_and_waits_only_to_offload(options):
    with rank_0_of(4):
        job = training(llama(), **options)
        log = steady_step(job, text(), micro_batches=2, steps=2, operands=True)
        assert not opaque_regions(job.model)
    assert_sound(log)
    assert options in OFFLOADED or len(log.of("sync")) <= 4 * len(plain_step().of("sync"))


@pytest.mark.parametrize(
    ("mesh", "kernel"),
    [
        ({"shard": 2, "tensor": 2}, SDPBackend.FLASH_ATTENTION),
        ({"context": 2, "tensor": 2}, SDPBackend.FLASH_ATTENTION),
        ({"context": 4}, SDPBackend.EFFICIENT_ATTENTION),
    ],
    ids=str,
)
def test_a_split_step_is_ordered_and_keeps_its_attention_kernel(mesh, kernel):
    with rank_0_of(4), sdpa_kernel(kernel):
        job = training(llama(num_key_value_heads=4), stage=3, mesh=mesh)
        log = steady_step(job, text(length=37), steps=2, operands=True)
        found = collectives(job.model)
    assert_sound(log)
    assert log.launches("flash_bwd" if kernel is SDPBackend.FLASH_ATTENTION else "fmha_cutlassB")
    assert found["backward", "all_reduce", "tensor"] == 5 * ("tensor" in mesh)
    assert found["backward", "reduce_scatter", "context"] == 4 * ("context" in mesh)


@pytest.mark.parametrize("options", [ON_DEVICE[1], ON_DEVICE[3], *OFFLOADED[:2]], ids=str)
def test_eager_code_is_ordered(options):
    with rank_0_of(4):
        job = training(partly_eager(), **options)
        log = steady_step(job, text(), steps=2, operands=True)
        assert opaque_regions(job.model)
    assert_sound(log)
    assert options in OFFLOADED or len(log.of("sync")) <= 2 * len(plain_step().of("sync"))


@pytest.mark.parametrize("options", [{"stage": 0}, {"stage": 3, "mesh": HYBRID, "offload_params": "cpu"}], ids=str)
def test_quantized_traffic_is_ordered_within_hosts_and_between_them(options):
    with rank_0_of(4):
        join_world(None, None)[0].hosts.update({rank: str(rank // 2) for rank in range(4)})
        job = training(llama(layers=1), quantize_traffic=True, **options)
        log = steady_step(job, text(), micro_batches=2, operands=True)
    assert_sound(log)
    assert log.launches("requantize") and log.launches("dequantize_fp32") and not log.launches("reduce_scatter")


@pytest.mark.parametrize("options", [ON_DEVICE[1], OFFLOADED[2]], ids=str)
def test_an_update_in_8_bits_is_ordered_and_waits_for_nothing_more(options):
    with rank_0_of(4):
        job = training(llama(1), optimizer=zfx.optim.AdamW8bit, **options)
        log = steady_step(job, text(), steps=2, operands=True)
    assert_sound(log)
    assert options in OFFLOADED or (log.launches("adam8") and len(log.of("sync")) <= 2 * len(plain_step().of("sync")))


def muon(parameters, **arguments):
    return zfx.optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], **arguments)


@pytest.mark.parametrize("options", [ON_DEVICE[1], ON_DEVICE[5], OFFLOADED[2]], ids=str)
def test_muon_is_ordered_and_waits_for_nothing_more(options):
    with rank_0_of(4), mock.patch.object(waves, "SMALLEST_WAVE", 1):
        log = steady_step(training(llama(1), optimizer=muon, **options), text(), steps=2, operands=True)
    assert_sound(log)
    assert options in OFFLOADED or len(log.of("sync")) <= 2 * len(plain_step().of("sync"))


@pytest.mark.parametrize(("size", "stage"), [(1, 2), (4, 3)])
def test_a_step_returns_before_the_host_has_updated_anything(size, stage):
    with rank_0_of(size):
        job, gate, opened = training(llama(1), stage=stage, offload_optimizer="cpu"), threading.Event(), []
        job.warm_up(text())
        with logged(operands=True) as log:
            job.loss(job.model, text()).backward()
            Engine.of(job.model).world.device.streams[StreamName.HOST].submit(lambda: opened.append(gate.wait(20)))
            job.optimizer.step()
            job.optimizer.zero_grad()
            gate.set()
            job.loss(job.model, text()).backward()
    assert opened == [True] and races(log) == []


@pytest.mark.parametrize(("size", "options"), [(2, {"stage": 0, "precision": "fp32"}), *((4, o) for o in ON_DEVICE)])
def test_the_update_runs_on_behind_the_next_forward(size, options):
    with rank_0_of(size):
        job = training(llama(1), **options).warm_up(text())
        with logged(operands=True) as log:
            job.step(text())
            assert background.RUNNING
            with torch.cuda.stream(torch.cuda.Stream()):
                background.finish_updates()  # as reading a weight does
            job.step(text())
    updating, multiplying = ({entry.stream for entry in log.launches(name)} for name in ("adam", "gemm"))
    assert len(updating - multiplying) == 1 and races(log) == []


def test_the_gradients_that_an_update_still_reads_add_nothing_to_the_peak():
    def peak(launches):
        with rank_0_of(2), mock.patch("zfx.passes.overlap.overlap_update.LAUNCHES_PER_BUCKET", launches):
            job = Training(llama(4, 256), stage=2, bucket_size=600_000).warm_up(text(256))
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            job.warm_up(text(256), steps=2)
            return torch.cuda.memory_stats()["active_bytes.all.peak"]

    assert peak(0) <= 1.001 * peak(1e9)


def test_a_step_without_its_events_has_races():
    with rank_0_of(4), mock.patch.object(CudaStream, "wait"):
        assert races(steady_step(training(llama(), stage=3), text(), operands=True))


@pytest.mark.parametrize("stage", [2, 3])
def test_ligers_kernels_get_real_memory(stage):
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP
    from liger_kernel.transformers.model.llama import lce_forward

    model = llama()
    for layer in model.model.layers:
        layer.input_layernorm, layer.mlp = LigerRMSNorm(model.config.hidden_size), LigerSwiGLUMLP(model.config)
    model.forward = lce_forward.__get__(model)
    with rank_0_of(4):
        job = training(model, stage=stage)
        with logged() as log:
            job.warm_up(text())
    assert all(map(log.launches, ("rms_norm_forward", "rms_norm_backward", "swiglu", "cross_entropy")))
    assert log.null_pointers() == []


def test_inductors_kernels_get_real_memory_and_save_launches():
    with rank_0_of(4):
        fused, unfused = (steady_step(training(llama(1), stage=3, fuse=fuse), text()) for fuse in (True, False))
    assert fused.launches("triton_") and fused.null_pointers() == []
    assert len(fused.launches()) < 0.75 * len(unfused.launches())
    assert len(fused.of("sync")) <= len(plain_step().of("sync"))


@pytest.mark.parametrize("padded", [False, True])
def test_attention_takes_the_plain_models_kernel(padded):
    log = steady_step(training(llama(), stage=3), text(padded=padded))
    ours, theirs = ([entry.name for entry in each.launches("flash", "fmha")] for each in (log, plain_step(padded)))
    assert ours == theirs != []


def find_documents_of(length, monkeypatch, read=documents._seen):
    """The device computes nothing, so this says what the mask holds."""

    def seen(mask):
        found, positions = read(mask), numpy.arange(mask.shape[1])
        found[..., 0], found[..., 1] = positions // length * length, positions % length + 1
        return found

    monkeypatch.setattr(documents, "_seen", seen)


@pytest.mark.parametrize("length", [9, 40, 90, 4096])
def test_documents_of_any_length_stay_within_their_planned_workspace(length, monkeypatch):
    def rise(function, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()
        results = function(*args, **kwargs)
        return results, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    find_documents_of(length, monkeypatch)
    query = torch.ones(2, 4096, 8, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
    inputs = *[query] * 3, query.new_ones(4096, 4096).expand(2, 8, -1, -1)
    forward, backward = list(documents.TWINS.values())[:2]
    found, to_read = rise(documents.find_documents, inputs[3], query, 0)
    reading = dict(zip(("borders", "packing"), found, strict=True))
    results = forward(*inputs, True, **reading)
    _, to_differentiate = rise(backward, query, *inputs, *results, 0.0, [True, True, True, False], **reading)
    assert to_read <= 1.05 * documents.BYTES_TO_READ_A_SCORE * documents.SCORES_AT_ONCE
    assert found[1][0] and to_differentiate <= 1.05 * documents.WORKSPACE * query.numel()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_packed_documents_take_flash_attention_for_one_more_wait(checkpointed, monkeypatch):
    find_documents_of(100, monkeypatch)
    monkeypatch.setattr("zfx.passes.compute.documents.LAUNCHES_TO_READ_A_COUNT", 1e-3)
    model, batch = llama(), text(510)
    batch["attention_mask"] = torch.ones(2, 1, 510, 510, dtype=torch.bool, device="cuda")
    if checkpointed:
        model.activation_checkpointing_enable()
    with rank_0_of(4):
        job = training(model, stage=3).warm_up(batch, steps=1)
        with logged(operands=True) as log:
            job.step(batch)
        monkeypatch.setattr(documents, "_has_flash", lambda query: False)
        with logged() as masked:
            job.step(batch)
    assert_sound(log)
    assert len(log.launches("flash_fwd")) == len(masked.launches("fmha_cutlassF")) == 2 + 2 * checkpointed
    assert log.launches("flash_bwd") and not log.launches("fmha") and not masked.launches("flash")
    with logged() as one_read:
        batch["labels"].cpu()
    assert len(log.of("sync")) == len(masked.of("sync")) + len(one_read.of("sync"))


class Scores(nn.Sequential):
    def forward(self, x, labels, kept):
        return (super().forward(x).float().log_softmax(1).gather(1, labels[:, None])[:, 0] * kept).sum()


def test_masked_tokens_are_skipped_for_one_wait():
    batch = torch.ones(8192, 4096, device="cuda"), *torch.ones(2, 8192, dtype=torch.int64, device="cuda")
    with rank_0_of(2):
        model = Scores(nn.Linear(4096, 4096), nn.Tanh(), nn.Linear(4096, 4096))
        job = Training(model, lambda model, batch: model(*batch[:2], batch[2].bool()), stage=2)
        log = steady_step(job, batch, operands=True)
    assert log.null_pointers() == races(log) == []
    assert len(log.of("sync")) == 1 and any("nonzero" in entry.op for entry in log)


def test_an_input_on_the_host_gets_its_gradient_under_a_loss_scale():
    x = torch.ones(2, 8, requires_grad=True)
    zfx.compile(nn.Linear(8, 8), precision="fp16")(x).sum().backward()
    assert x.grad.is_cpu and x.grad.shape == x.shape


def test_a_default_device_places_a_traced_models_new_tensors():
    class Counts(nn.Linear):
        def forward(self, x):
            return nn.functional.silu(super().forward(x)) * torch.arange(8)

    with rank_0_of(2), torch.device("cuda"):
        job = Training(Counts(8, 8), lambda model, batch: model(batch).sum(), stage=3).warm_up(torch.ones(2, 8))
        assert not opaque_regions(job.model)


def test_a_frequent_tokens_gradient_is_summed_by_the_plain_models_kernel():
    log = steady_step(training(llama(), stage=2), text())
    ours, theirs = ([entry.name for entry in each.launches("embedding_backward")] for each in (log, plain_step()))
    assert ours == theirs != [] and not log.launches("indexing_backward")


class Stack(nn.Sequential):
    """Each of its parameters has a row for each of 512 ranks."""

    def __init__(self):
        super().__init__(*(nn.Linear(512, 512) for _ in range(4)))


def stack_on(ranks, **options):
    with rank_0_of(ranks):
        job = Training(Stack(), lambda model, batch: model(batch).sum(), bucket_size=600_000, **options)
        batch = torch.ones(4, 512, dtype=torch.bfloat16, device="cuda")
        sync = Engine.of(job.warm_up(batch, steps=6).model).store.sync
        before = sync.rounds, sync.blocking_rounds
        with logged() as log:
            job.step(batch)
        return log, sync.rounds - before[0], sync.blocking_rounds - before[1]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_launches_and_rounds_do_not_grow_with_the_ranks(stage, backend, monkeypatch):
    monkeypatch.setenv("ZFX_KERNELS", backend)
    monkeypatch.setattr(kernels, "_load", functools.cache(kernels._load.__wrapped__))
    (few, *_), (many, rounds, blocking_rounds) = (stack_on(ranks, stage=stage) for ranks in (4, 512))
    assert {entry.ranks for entry in many.of("collective")} == {512}
    assert len(many.launches()) <= min(len(few.launches()), {"auto": 90, "torch": 450}[backend])
    assert rounds <= 4 and blocking_rounds <= 1 and not many.of("sync")


def test_the_kernels_need_only_what_torch_installs():
    assert kernels.kernels_for(torch.device("cuda")).name.startswith("CUDA")
    assert "cuda.core" not in sys.modules


def exchange_activations(graph, setting):
    """Sends each ReLU's result through every collective."""
    for node in find(graph, torch.ops.aten.relu.default):
        users, cursor, result = list(node.users), Cursor.after(node), node
        for name in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send_receive"):
            result = exchange(cursor, name, result, "shard")
        for user in users:
            user.replace_input_with(node, result)
    return graph


def test_collectives_on_activations_are_ordered():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    with rank_0_of(2):
        options = {"stage": 3, "bucket_size": 4000, "passes": [exchange_activations]}
        job = Training(model, lambda model, batch: model(batch).sum(), **options)
        log = steady_step(job, torch.ones(8, 64, device="cuda"), steps=2, operands=True)
    assert_sound(log)
    assert log.launches("receive") and not log.of("sync")


def test_each_kind_of_collective_connects_on_an_idle_device():
    with rank_0_of(4):
        job = training(llama(), stage=3, mesh=HYBRID)
        with logged() as log:
            job.step(text())
    seen, running = set(), set()
    for entry in log:
        if entry.kind == "sync" and entry.stream is entry.event is None:
            running.clear()
        elif entry.kind == "collective":
            kind = entry.communicator, entry.name, entry.reads[0][1]
            assert kind in seen or not running, entry
            seen.add(kind)
            running.add(entry.communicator)
    assert len({communicator for communicator, *_ in seen}) > 2


def test_communicators_overlap_where_nccl_orders_their_launches(monkeypatch):
    monkeypatch.setenv(launch_order.ORDERED_BY_NCCL, "1")
    monkeypatch.setattr("zfx.runtime.comm.groups.launch_order", launch_order.LaunchOrder)
    with rank_0_of(4):
        log = steady_step(training(llama(), stage=3), text(), operands=True)
    assert unordered_collectives(log) and races(log) == []


def test_matmuls_are_issued_while_the_host_adds_up_gradients():
    """The host's thread is held until the issuing thread can go no further."""
    options = {"stage": 2, "offload_optimizer": "cpu", "bucket_size": 200_000, "staging_size": 4096}
    with rank_0_of(4):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
        job, batch = Training(model, lambda model, batch: model(batch).sum(), **options), torch.ones(4, 512).cuda()
        host = Engine.of(job.warm_up(batch).model).store.device.streams[StreamName.HOST]
        loss, released, stalls, wait = job.loss(model, batch), threading.Event(), [], HostEvent.synchronize

        def noting(event):
            if not threading.current_thread().name.startswith("zfx-") and not event.query():
                stalls.append(driver().stub_log_length())
                released.set()
            wait(event)

        with mock.patch.object(HostEvent, "synchronize", noting), logged() as log:
            host.submit(functools.partial(released.wait, 60))
            loss.backward()
    # Each layer has two. When the first bucket's copies stall, the next two layers are queued.
    assert sum(entry.name == "gemm" for entry in log[: stalls[0]]) >= 6


def test_the_planned_peak_of_a_long_sequence_is_the_allocators():
    model, tokens = llama(2, 512, use_cache=False), torch.ones(1, 32768, dtype=torch.int64)
    model.gradient_checkpointing_enable()
    options, batch = {"stage": 3, "precision": "bf16"}, dict.fromkeys(("input_ids", "labels"), tokens)
    planned = zfx.plan(model, batch, world_size=8, device="a100", **options).peak_bytes
    with rank_0_of(8):
        gc.collect()
        others, batch = torch.cuda.memory_allocated(), dict.fromkeys(batch, tokens.cuda())
        job = Training(model, **options).warm_up(batch, steps=1)
        torch.cuda.reset_peak_memory_stats()
        job.step(batch)
        assert planned == pytest.approx(torch.cuda.max_memory_allocated() - others, rel=0.1)


def test_attention_that_repeats_its_dropout_is_costed():
    model = llama(attention_dropout=0.1)
    model.gradient_checkpointing_enable()
    with rank_0_of(4):
        job = Training(model, stage=3).warm_up(text(), steps=1)
        assert "Simulated on" in str(zfx.explain(job.model))
        replays = find(Engine.of(job.model).last_call.whole.compiled.latest.graph, ops.replay)
        assert any(map(flops_of, replays))
