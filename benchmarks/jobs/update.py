"""One thread scales a gradient, applies AdamW to the fp32 master and writes the bf16 weight. Each system is first
checked against `torch.optim.AdamW`. `torch` is its fused AdamW, which scales in a pass of its own as `clip_grad_norm_`
does, or inside its kernel as under `GradScaler`. `deepspeed` is `DeepSpeedCPUAdam`, which scales inside its kernel, and
writes the weight there too where the processor allows. GB/s counts only the bytes that an update must move. `copy`
moves as many, and is no peer.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness.job import Case, Figures, Job
from benchmarks.harness.results import Results
from benchmarks.harness.tables import number, speed, spread, table
from zfx.runtime.kernels import AdamRule, Table, kernels_for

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


def zfx_update(state: State) -> Step:
    kernels, table = kernels_for(state.master.device), Table([(len(state.master), 0, 0, 0, 0)])
    rule = AdamRule(weight_decay=WEIGHT_DECAY, decoupled=True)
    moments = (torch.zeros_like(state.master), torch.zeros_like(state.master))
    steps, lr, control = (state.master.new_tensor(values) for values in ([0], [LR], [1, GRAD_SCALE, 0]))
    tensors = {"master": state.master, "grad": state.grad, "weight": state.weight, "lr": lr, "control": control}
    return lambda: kernels.update(rule, table, moments=moments, steps=steps.add_(1), **tensors)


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


PEERS = {
    "torch": torch_fused,
    "torch-scaling-in-kernel": functools.partial(torch_fused, scale_in_kernel=True),
    "deepspeed": deepspeed_cpu_adam,
}


def bytes_moved(elements: int, grad: str) -> int:
    """Read and write the master and two moments, read the gradient, write the weight."""
    return elements * (3 * 2 * 4 + GRAD_DTYPES[grad].itemsize + 2)


@functools.cache
def build(system: str, elements: int, grad: str, device: torch.device) -> Step:
    if system == "copy":
        source, target = (torch.ones(bytes_moved(elements, grad) // 8, device=device) for _ in range(2))
        return lambda: target.copy_(source)
    make = zfx_update if system == "zfx" else PEERS[system]
    check(make, GRAD_DTYPES[grad], device)
    step = make(State.create(elements, GRAD_DTYPES[grad], device))
    step()  # allocates the moments
    return step


def measure(system: str, case: Case) -> Figures:
    device = torch.device(case.device)
    return {"seconds": seconds(build(system, case.elements, case.grad, device), device)}


def report(runs: Results) -> list:
    columns = {
        "ms": spread("seconds", 1e-3),
        "GB/s": lambda run: number(bytes_moved(run.settings.elements, run.settings.grad) / run["seconds"] / 1e9),
        "speed": speed("seconds", PEERS),
    }
    return [table(runs, columns)]


JOB = Job(
    measure,
    report,
    {"systems": ["zfx", *PEERS, "copy"], "ranks": 0, "rounds": 11, "elements": 1 << 26},
    cases={f"{grad}-gradient": {"grad": grad} for grad in GRAD_DTYPES},
    quick={"elements": 1 << 16},
    shared=True,
)
