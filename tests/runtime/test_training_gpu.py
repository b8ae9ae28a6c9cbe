"""Training on CUDA, against plain PyTorch on the CPU."""

from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import zfx
from tests.cuda.op_cases import CASES, Around
from tests.ranks import fresh_ranks
from tests.runtime.test_streams import MODES, SMALL, Branching
from tests.training import Awkward, batch_for, opaque_regions, own_loss, parity, seeded, tokens
from tests.zfx.optim.test_adamw8bit import follow_rounded_adamw
from tests.zfx.optim.test_muon import follow_torch
from tests.zfx.optim.test_overlap import same_weights_as_when_each_update_is_awaited
from tests.zfx.test_quantized_traffic import ACCUMULATING, trains_within_the_rounding
from zfx.runtime import kernels

pytestmark = pytest.mark.gpu
CLOSE = {"tolerance": 2e-4, **SMALL}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(11, 8), nn.LSTM(8, 8, batch_first=True)

    def forward(self, tokens):
        return {"loss": self.lstm(self.embed(tokens))[0].square().mean()}


@pytest.fixture(scope="module", params=[1, 2, 3, 4], ids=lambda size: f"{size} GPUs")
def gpus(request):
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} CUDA devices, and torch finds {torch.cuda.device_count()}")
    with fresh_ranks(request.param, "cpu:gloo,cuda:nccl" if request.param == 3 else "nccl") as group:
        yield group


@pytest.mark.parametrize("make_model", [Awkward, Branching])
@pytest.mark.parametrize("mode", MODES)
def test_parity(gpus, mode, make_model):
    gpus.run(parity, make_model, micro_batches=2, no_sync=True, clip=0.5, **CLOSE, **MODES[mode])


@pytest.mark.parametrize("mode", ["1", "2, cpu", "3"])
@pytest.mark.parametrize("family", ["zfx", "torch"])
def test_parity_of_adam(gpus, mode, family):
    gpus.run(parity, optimizer=("AdamW", {"lr": 1e-3, "eps": 1e-5}), family=family, **CLOSE, **MODES[mode])


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 1e-2)])
@pytest.mark.parametrize("mode", ["2", "3, nvme"])
def test_parity_in_16_bits(gpus, mode, precision, tolerance):
    scale = zfx.options.LossScale(initial=128.0)
    gpus.run(parity, precision=precision, tolerance=tolerance, loss_scale=scale, **SMALL, **MODES[mode])


@pytest.mark.parametrize("two_hosts", [False, True])
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_quantized_traffic(gpus, stage, two_hosts):
    if gpus.size == 1:
        pytest.skip("one rank sends nothing")
    gpus.run(trains_within_the_rounding, stage=stage, two_hosts=two_hosts, tolerance=2e-4, **ACCUMULATING)


@pytest.mark.parametrize("make_model", [Awkward, Recurrent])
def test_parity_without_a_process_group(make_model):
    parity(make_model, stage=3, tolerance=2e-3)


def step_without_waiting(**options):
    model = zfx.compile(seeded(Awkward), **SMALL, **options)
    optimizer = zfx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    batch = batch_for(tokens, 0, 0).cuda()
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            own_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return optimizer.grad_norm.device.type


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (3, "fp16")])
def test_a_steady_step_never_waits_for_the_device(gpus, stage, precision):
    assert set(gpus.run(step_without_waiting, stage=stage, precision=precision)) == {"cuda"}


def edit_offloaded_weights():
    model, reference = zfx.compile(seeded(Awkward), stage=3, offload_optimizer="cpu"), seeded(Awkward)
    for subject in (model, reference):
        subject.embed.weight.data[9] = 0.5
        with zfx.gathered(subject.gate):
            subject.gate.weight.data.mul_(2)
    batch = batch_for(tokens, 0, 0)
    torch.testing.assert_close(own_loss(model, batch).cpu(), own_loss(reference, batch), atol=1e-4, rtol=1e-4)


def test_editing_weights(gpus):
    gpus.run(edit_offloaded_weights)


@pytest.mark.parametrize("stage", [1, 3])
def test_parity_with_replicas(gpus, stage):
    if gpus.size % 2:
        pytest.skip("needs an even number of CUDA devices")
    mesh = {"replicate": 2, "shard": gpus.size // 2}
    gpus.run(parity, stage=stage, mesh=mesh, micro_batches=2, no_sync=True, clip=0.5, **CLOSE)


def test_torchs_clipping_of_offloaded_gradients(gpus):
    gpus.run(parity, family="torch", clip=0.5, **CLOSE, **MODES["2, cpu"])


def parity_with_torchs_ops():
    with mock.patch.object(kernels, "_load", kernels.TorchKernels):
        parity(stage=3, clip=0.5, **CLOSE)


def test_parity_without_zfxs_kernels(gpus):
    gpus.run(parity_with_torchs_ops)


def test_parity_when_copies_wait_for_the_host():
    def wide():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)))

    def loss_of(model, batch):
        return model(batch).square().mean()

    options = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu", "staging_size": 4096}
    parity(wide, lambda generator, *_: torch.randn(8, 256, generator=generator), loss_of, tolerance=2e-4, **options)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_frequent_tokens_gradient_is_summed_in_fp32(precision):
    model = zfx.compile(nn.Embedding(64, 32), precision=precision, loss_scale=zfx.options.LossScale(initial=1.0))
    rows = (torch.rand(8192, device="cuda") ** 8 * 64).long()
    model(rows).float().sum().backward()
    counts = rows.bincount(minlength=64).float()[:, None].expand(64, 32)
    torch.testing.assert_close(model.weight.grad, counts, atol=0, rtol=1e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 1e-1), ("fp16", 2e-2)])
@pytest.mark.parametrize("case", CASES)
def test_ops_that_only_cuda_takes(case, precision, tolerance):
    make_layer, call, shape, _ = CASES[case]
    plain, model = (seeded(lambda: Around(make_layer(), call, is_eager=False)).cuda() for _ in range(2))
    zfx.compile(model, precision=precision, loss_scale=zfx.options.LossScale(initial=1.0))
    x = torch.randn(shape, device="cuda")
    for subject in (plain, model):
        subject(x).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in subject.parameters()]) for subject in (model, plain))
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("variant", ["unfused", "fused", "liger"])
def test_llamas_gradients_at_varying_lengths(variant):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, use_cache=False, **sizes)
    plain, model = (seeded(lambda: transformers.LlamaForCausalLM(config)).cuda() for _ in range(2))
    for layer in model.model.layers if variant == "liger" else ():
        layer.input_layernorm = pytest.importorskip("liger_kernel.transformers").LigerRMSNorm(128)
    zfx.compile(model, stage=3, precision="bf16", fuse=variant == "fused")
    for length in (24, 40, 56):
        batch = torch.randint(0, 512, (2, length), device="cuda")
        for subject in (plain, model):
            subject(input_ids=batch, labels=batch).loss.backward()
    assert variant == "liger" or not opaque_regions(model)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 5e-2 * theirs.grad.norm()


@pytest.mark.parametrize("mode", ["1", "2, cpu", "3", "3, nvme"])
def test_8_bit_moments_follow_a_rounded_adamw(gpus, mode):
    gpus.run(follow_rounded_adamw, **MODES[mode])


def test_muon_follows_torchs(gpus):
    gpus.run(follow_torch, *MODES.values(), tolerance=2e-3)  # The reference sums its bf16 matmuls in the CPU's order.


@pytest.mark.parametrize("mode", ["2, cpu", "3, nvme"])
def test_an_update_behind_the_next_forward(gpus, tmp_path, mode):
    gpus.run(same_weights_as_when_each_update_is_awaited, offload_dir=tmp_path, precision="bf16", **MODES[mode])


def parity_on_the_update_stream(**options):
    with mock.patch.multiple("zfx.passes.overlap.overlap_update", LAUNCHES_PER_BUCKET=0, FEWEST_RANKS=1):
        parity(clip=0.5, **CLOSE, **options)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_an_update_on_its_own_stream(gpus, stage):
    gpus.run(parity_on_the_update_stream, stage=stage)
