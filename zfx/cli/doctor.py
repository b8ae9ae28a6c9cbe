"""`zfx doctor`: what this installation runs on, and whether its kernels agree with torch."""

import argparse
import itertools
import platform
from collections.abc import Callable

import torch
import torch.distributed as dist

from zfx.runtime.kernels import AdamRule, KernelError, Kernels, SgdRule, Table, kernels_for, nvrtc
from zfx.runtime.kernels.compiled import FORMATS, TILE
from zfx.runtime.kernels.cuda import KERNEL_NAMES

SIZE = 2 * TILE + 5  # several tiles, and a ragged end


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile-for",
        metavar="sm_80,sm_90",
        help="also compile every CUDA kernel for these architectures; needs no GPU",
    )


def run(arguments: argparse.Namespace) -> int:
    architectures = [] if arguments.compile_for is None else [word.strip() for word in arguments.compile_for.split(",")]
    for architecture in architectures:
        nvrtc.check_architecture(architecture)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}")
    backends = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    _show("collectives", ", ".join(backends) or "none: this torch was built without torch.distributed")
    try:
        _show("NVRTC", "{}.{}, cache in {}".format(*nvrtc.version(), nvrtc.cache_folder()))
    except KernelError as error:
        _show("NVRTC", str(error))

    _show("cpu", f"{torch.get_num_threads()} threads")
    results = [_report("  kernels", _self_test, torch.device("cpu"))]
    if not torch.cuda.is_available():
        _show("cuda", "no device")
    else:
        for index in range(torch.cuda.device_count()):
            properties = torch.cuda.get_device_properties(index)
            _show(f"cuda:{index}", f"{properties.name}, {properties.total_memory / 2**30:.1f} GiB")
            results.append(_report("  kernels", _self_test, torch.device("cuda", index)))
    results += [_report(architecture, _compile, architecture) for architecture in architectures]
    return 0 if all(results) else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)


def _report(label: str, check: Callable[..., str], subject: object) -> bool:
    try:
        _show(label, check(subject))
    except RuntimeError as error:  # zfx's errors and torch's; the other checks still run
        _show(label, f"FAILED: {error}")
        return False
    return True


def _compile(architecture: str) -> str:
    code = nvrtc.build(architecture).cubin
    if missing := [name for name in KERNEL_NAMES if name.encode() not in code]:
        raise KernelError(f"the compiled code lacks {', '.join(missing)}; reinstall zfx")
    return f"{len(KERNEL_NAMES)} kernels compiled"


def _self_test(device: torch.device) -> str:
    kernels = kernels_for(device)
    for check in (_check_combine, _check_norm, _check_update):
        for dtype in FORMATS:
            values = torch.randn(3, SIZE, generator=torch.Generator().manual_seed(0)).to(device, dtype)
            try:
                check(kernels, values)
            except AssertionError as error:
                culprit = f"{kernels.name}: {check.__name__.removeprefix('_check_')} on {dtype}"
                raise KernelError(
                    f"{culprit} disagrees with torch. Reinstall zfx, {nvrtc.USE_TORCH}.\n{error}"
                ) from None
    return f"{kernels.name}: combine, norm and update agree with torch"


def _check_combine(kernels: Kernels, values: torch.Tensor) -> None:
    for dtype, shift in itertools.product(FORMATS, (0, 1)):
        target, part, length = values[2].to(dtype, copy=True), values[1:2].clone(), SIZE - shift
        expected = target.double()
        expected[shift:] += 0.5 * (values[0, :length].double() + part[0, shift:].double())
        kernels.combine(Table([(length, 0, shift)]), values[0], target, parts=part, scale=0.5, add=True)
        torch.testing.assert_close(target, expected.to(dtype))


def _check_norm(kernels: Kernels, values: torch.Tensor) -> None:
    out = values.new_zeros(1, dtype=torch.float32)
    values[2, -1] = torch.inf
    for row in values:
        kernels.squared_norm(Table([(SIZE, 0)]), row, out)
        torch.testing.assert_close(out[0], row.double().square().sum().float())


def _check_update(kernels: Kernels, values: torch.Tensor) -> None:
    references: dict[AdamRule | SgdRule, Callable[[torch.Tensor], torch.optim.Optimizer]] = {
        AdamRule(weight_decay=0.1, decoupled=True): lambda value: torch.optim.AdamW([value], 0.125, weight_decay=0.1),
        SgdRule(momentum=0.9): lambda value: torch.optim.SGD([value], 0.125, momentum=0.9),
    }
    for rule, make_optimizer in references.items():
        master, weight, reference = values[0].to(torch.float32, copy=True), values[0].clone(), values[0].double()
        optimizer, moments = make_optimizer(reference), (torch.zeros_like(master), torch.zeros_like(master))
        for step in (1, 2):
            reference.grad = values[step].double() * 0.25 * 0.5
            optimizer.step()
            kernels.update(
                rule,
                Table([(SIZE, 0, 0, 0, 0)]),
                master=master,
                grad=values[step],
                moments=moments,
                weight=weight,
                steps=master.new_tensor([step]),
                lr=master.new_tensor([0.125]),
                control=master.new_tensor([0.25, 0.5, 0]),
            )
        torch.testing.assert_close(master, reference.float())
        torch.testing.assert_close(weight, master.to(weight.dtype), rtol=0, atol=0)
