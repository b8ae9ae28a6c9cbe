"""One thread scales a gradient, applies AdamW to the fp32 master and writes the bf16 weight. Each system is first
checked against `torch.optim.AdamW`. `torch` is its fused AdamW, which scales in a pass of its own as `clip_grad_norm_`
does, or inside its kernel as under `GradScaler`. `deepspeed` is `DeepSpeedCPUAdam`, which scales inside its kernel, and
writes the weight there too where the processor allows. GB/s counts only the bytes that an update must move. `copy`
moves as many, and is no peer. `zfx-8bit` is AdamW8bit.

The `-step` cases time a whole `optimizer.step()` on a stack of matrices, at stage 3 on two ranks with bf16 gradients.
Their bytes are those of all live tensors, summed over ranks. `torch-muon` is `torch.optim.Muon` on the same model.
"""

import functools
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zfx
from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results, Run
from benchmarks.harness.tables import median, number, speed, spread, table
from zfx.ir.state import FLOOR_DTYPE, MOMENT_BLOCK
from zfx.parameters.sharded import distribute_like
from zfx.runtime.kernels import Adam8Rule, AdamRule, Table, kernels_for

LR, WEIGHT_DECAY, GRAD_SCALE = 1e-3, 0.1, 0.5
GRAD_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Step = Callable[[], object]


@dataclass
class State:
    master: Tensor
    grad: Tensor
    weight: Tensor

    @classmethod
    def create(cls, size: int, grad_dtype: torch.dtype, device: torch.device) -> "State":
        generator = torch.Generator(device).manual_seed(0)
        master, grad = (torch.randn(size, device=device, generator=generator) for _ in range(2))
        return cls(master, grad.to(grad_dtype), torch.zeros_like(master, dtype=torch.bfloat16))

    def give_master_its_grad(self) -> Step:
        """The peers need an fp32 gradient. Returns the cast, into a reused buffer, that this costs them."""
        wide = self.master.grad = self.grad.float()
        return (lambda: None) if wide is self.grad else (lambda: wide.copy_(self.grad))


def zfx_update(state: State, quantized: bool = False) -> Step:
    kernels, table = kernels_for(state.master.device), Table([(len(state.master), 0, 0, 0, 0)])
    rule = (Adam8Rule if quantized else AdamRule)(weight_decay=WEIGHT_DECAY, decoupled=True)
    moments = [torch.zeros_like(state.master, dtype=torch.uint8 if quantized else None) for _ in range(2)]
    floors = [
        state.master.new_zeros(len(codes) // MOMENT_BLOCK + 1, dtype=FLOOR_DTYPE) for codes in moments if quantized
    ]
    steps, lr, control = (state.master.new_tensor(values) for values in ([0], [LR], [1, GRAD_SCALE, 0]))
    tensors = {"master": state.master, "grad": state.grad, "weight": state.weight, "lr": lr, "control": control}
    return lambda: kernels.update(rule, table, moments=moments, floors=floors, steps=steps.add_(1), **tensors)


def torch_fused(state: State, scale_in_kernel: bool = False) -> Step:
    """Scales in a pass of its own, as clip_grad_norm_ does, or through the divisor that GradScaler would set."""
    cast = state.give_master_its_grad()
    optimizer = torch.optim.AdamW([state.master], LR, weight_decay=WEIGHT_DECAY, fused=True)
    factor = state.master.new_tensor(1 / GRAD_SCALE if scale_in_kernel else GRAD_SCALE)
    if scale_in_kernel:
        optimizer.grad_scale = factor

    def step() -> None:
        cast()
        if not scale_in_kernel:
            state.master.grad.mul_(factor)
        optimizer.step()
        state.weight.copy_(state.master)
        if state.master.grad is state.grad:
            factor.reciprocal_()  # torch stores the scaled gradient, which would shrink into slow subnormal numbers

    return step


def deepspeed_cpu_adam(state: State) -> Step:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    cast = state.give_master_its_grad()
    optimizer = DeepSpeedCPUAdam([state.master], LR, weight_decay=WEIGHT_DECAY)
    one_pass = optimizer.copy_supported()  # its kernel can write the bf16 weight on some processors
    copy = (len(state.master), lambda _, start, count: state.weight[start : start + count], lambda *_: None)

    def step() -> None:
        cast()
        optimizer.step(grad_scale=GRAD_SCALE, bf16_copy=copy if one_pass else None)
        if not one_pass:
            state.weight.copy_(state.master)

    return step


def check(system: Callable[[State], Step], grad_dtype: torch.dtype, device: torch.device) -> None:
    state = State.create(1 << 16, grad_dtype, device)
    reference = state.master.double()
    reference.grad = state.grad.double() * GRAD_SCALE
    torch.optim.AdamW([reference], LR, weight_decay=WEIGHT_DECAY).step()
    system(state)()
    torch.testing.assert_close(state.master, reference.float())
    torch.testing.assert_close(state.weight, state.master.bfloat16(), rtol=0, atol=0)


def seconds(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        step()  # keeps the device busy, so that the host's launch time is not counted
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


OURS = {"zfx": zfx_update, "zfx-8bit": functools.partial(zfx_update, quantized=True)}
OPTIMIZERS = {
    "zfx": zfx.optim.AdamW,
    "zfx-8bit": zfx.optim.AdamW8bit,
    "zfx-muon": zfx.optim.Muon,
    "torch-muon": torch.optim.Muon,
}
PEERS = {
    "torch": torch_fused,
    "torch-scaling-in-kernel": functools.partial(torch_fused, scale_in_kernel=True),
    "deepspeed": deepspeed_cpu_adam,
}


def bytes_moved(system: str, elements: int, grad: str) -> int:
    """Read and write the master and two moments, read the gradient, write the weight."""
    return elements * (2 * (4 + 2 * (1 if system == "zfx-8bit" else 4)) + GRAD_DTYPES[grad].itemsize + 2)


@functools.cache
def build(system: str, elements: int, grad: str, device: torch.device) -> Step:
    if system == "copy":
        source, target = (torch.ones(bytes_moved(system, elements, grad) // 8, device=device) for _ in range(2))
        return lambda: target.copy_(source)
    make = (OURS | PEERS)[system]
    check(make, GRAD_DTYPES[grad], device)
    step = make(State.create(elements, GRAD_DTYPES[grad], device))
    step()  # allocates the moments
    return step


def live_bytes() -> int:
    gc.collect()
    storages = (item.untyped_storage() for item in gc.get_objects() if type(item) is Tensor and not item.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@functools.cache
def build_optimizer(system: str, layers: int, width: int) -> tuple[Step, float]:
    """Gives the step, and the bytes for each parameter."""
    before = live_bytes()
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    zfx.compile(model, stage=3, precision="bf16", grad_dtype="bf16")
    optimizer = OPTIMIZERS[system](model.parameters(), LR)
    for weight in model.parameters():
        weight.grad = distribute_like(torch.randn(width, width, dtype=torch.bfloat16), weight)
    optimizer.step()
    return optimizer.step, (live_bytes() - before) * dist.get_world_size() / (layers * width**2)


def measure(system: str, case: Case) -> Figures:
    device = torch.device(case.device)
    if case.ranks:
        step, nbytes = build_optimizer(system, case.layers, case.width)
        dist.barrier()
        return {"seconds": seconds(step, device), "bytes_each": nbytes}
    return {"seconds": seconds(build(system, case.elements, case.grad, device), device)}


def bandwidth(run: Run) -> str:
    case = run.settings
    return "" if case.ranks else number(bytes_moved(run.system, case.elements, case.grad) / run["seconds"] / 1e9)


def over_adamw(run: Run) -> str:
    return f"{run['seconds'] / run.beside('zfx')['seconds']:.2f}x" if run.system == "zfx-8bit" else ""


def report(runs: Results) -> list:
    columns = {
        "ms": spread("seconds", 1e-3),
        "GB/s": bandwidth,
        "speed": speed("seconds", [*PEERS, "torch-muon"]),
        "time, over AdamW's": over_adamw,
        "bytes a parameter": median("bytes_each"),
    }
    return [table(runs, columns)]


JOB = Job(
    measure,
    report,
    {"systems": [*OURS, *PEERS, "copy"], "ranks": 0, "rounds": 11, "elements": 1 << 26},
    cases={f"{grad}-gradient": {"grad": grad} for grad in GRAD_DTYPES}
    | {
        "adamw-step": {"systems": list(OURS), "ranks": 2, "layers": 16, "width": 2048},
        "muon-step": {"systems": ["zfx-muon", "torch-muon"], "ranks": 2, "rounds": 5, "layers": 16, "width": 256},
    },
    quick={"elements": 1 << 16, "layers": 2, "width": 64},
    shared=True,
)
