"""Each system's training step of a causal language model: bf16, with AdamW on fp32 masters, and clipping.

Wherever a peer has a choice, it gets the faster one: a fused optimizer, and gradients reduced in 16 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.harness.job import Case, is_ours
from benchmarks.harness.matmuls import share_matmuls

Step = Callable[[Tensor], Tensor]
"""Takes token ids, and returns the loss."""

ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0
DEEPSPEED_BUCKET = 10**7


def build(system: str, model: nn.Module, case: Case, **options: Any) -> Step:
    """`model` is in bf16, and `case` has a `stage`. `options` are for `zfx.compile`."""
    if case.device == "cpu" and not is_ours(system):
        share_matmuls(torch.bfloat16)
    return BUILDERS[system](model if is_ours(system) else model.to(case.device), case, **options)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def stepper(model: nn.Module, *after_backward: Callable[[], object]) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        for action in after_backward:
            action()
        return loss.detach()

    return step


def torch_stepper(model: nn.Module) -> Step:
    parameters = trainable(model)
    optimizer = torch.optim.AdamW(parameters, **ADAMW, fused=True)
    clip = functools.partial(nn.utils.clip_grad_norm_, parameters, MAX_GRAD_NORM, foreach=True)
    return stepper(model, clip, optimizer.step, optimizer.zero_grad)


def ours(model: nn.Module, case: Case, **options: Any) -> Step:
    import zfx

    model = zfx.compile(model, stage=case.stage, precision="bf16", **options)
    optimizer = zfx.optim.AdamW(trainable(model), **ADAMW, max_grad_norm=MAX_GRAD_NORM)
    return stepper(model, optimizer.step, optimizer.zero_grad)


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)


def shard(model: nn.Module, stage: int, device: str, dtype: torch.dtype | None = None) -> None:
    """FSDP2, block by block."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    shape = {"replicate": dist.get_world_size(), "shard": 1} if stage == 0 else {"shard": dist.get_world_size()}
    mesh = dist.init_device_mesh(device, tuple(shape.values()), mesh_dim_names=tuple(shape))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(param_dtype=dtype)}
    for block in blocks_of(model):
        fully_shard(block, reshard_after_forward=stage == 3, **options)
    # Backward needs the root's weights at once, so resharding them would cost a gather and save nothing.
    fully_shard(model, reshard_after_forward=False, **options)


def fsdp2(model: nn.Module, case: Case, compiled: bool = False) -> Step:
    for parameter in trainable(model):
        parameter.data = parameter.data.float()
    if compiled:
        model.loss_function = torch.compile(model.loss_function)
        for block in blocks_of(model):
            block.compile()
    shard(model, case.stage, case.device, torch.bfloat16)
    return torch_stepper(model)


def ddp(model: nn.Module, case: Case) -> Step:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    def in_bf16(group: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return bf16_compress_hook(group, bucket)  # DDP takes it directly only with NCCL, but gloo sums bf16 too.

    model.forward = torch.autocast(case.device, torch.bfloat16)(model.forward)
    wrapped = nn.parallel.DistributedDataParallel(model.float(), gradient_as_bucket_view=True, broadcast_buffers=False)
    wrapped.register_comm_hook(None, in_bf16)
    return torch_stepper(wrapped)


def deepspeed(model: nn.Module, case: Case) -> Step:
    from deepspeed import initialize

    sizes = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
    config = {
        "train_micro_batch_size_per_gpu": 1,  # only for its own statistics
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": case.stage,
            "overlap_comm": case.device == "cuda",  # it overlaps on streams, which its CPU accelerator lacks
            **dict.fromkeys(sizes, DEEPSPEED_BUCKET),
            # The default of 1e9 would keep all of a small model's weights whole, which is not stage 3.
            "stage3_max_reuse_distance": DEEPSPEED_BUCKET,
        },
    }
    optimizer = torch.optim.AdamW(trainable(model), **ADAMW, fused=True)
    engine, *_ = initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens: Tensor) -> Tensor:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


BUILDERS: dict[str, Callable[..., Step]] = {
    "zfx": ours,
    "zfx-fused": functools.partial(ours, fuse=True),
    "fsdp2": fsdp2,
    "fsdp2-compiled": functools.partial(fsdp2, compiled=True),
    "deepspeed": deepspeed,
    "ddp": ddp,
    "no-update": lambda model, case: stepper(model, model.zero_grad),
}
