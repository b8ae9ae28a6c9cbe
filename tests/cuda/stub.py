"""Runs Python with torch's CUDA build over the stub driver, on a machine with or without a GPU.

    python -m tests.cuda.stub ARGUMENTS...

Dispatch, the choice of kernels, the allocator, ProcessGroupNCCL, NVRTC and Triton are real. Kernels and collectives do
nothing, so values mean nothing.
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "ZFX_STUB_DRIVER"
SOURCE = Path(__file__).with_suffix(".cpp")
REPLACED = ("libcudart", "libcublas", "libcublasLt", "libcudnn", "libnccl")
REPLACED_NAME = re.compile(r" [TW] ((?:__cuda|cuda|cublas|cudnn|nccl)[A-Z]\w*)")
STILL_REAL = {"cudnnGetVersion", "cudnnGetErrorString", "ncclGetVersion", "ncclGetErrorString"}


def package_folder(name):
    spec = find_spec(name)
    if spec is None:
        sys.exit(f"The stub driver needs torch's build for CUDA 13, and {name} is missing here: run `make test-cuda`.")
    return Path(next(iter(spec.submodule_search_locations)))


def function_names(nvidia):
    libraries = [path for name in REPLACED for path in nvidia.glob(f"*/lib/{name}.so.*")]
    symbols = subprocess.run(["nm", "--dynamic", *libraries], check=True, capture_output=True, text=True).stdout
    driver = re.findall(r"\bcu[A-Z]\w+", (nvidia / "cu13/include/cuda.h").read_text())
    return sorted({*REPLACED_NAME.findall(symbols), *driver} - STILL_REAL)


def build():
    """Once for each environment and version of the sources."""
    nvidia, triton = package_folder("nvidia"), package_folder("triton")
    installed = sorted(path.name for path in nvidia.parent.glob("nvidia_*"))
    digest = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes() + repr(installed).encode()).hexdigest()
    library = Path(sys.prefix, "stub-driver", digest[:16], "libcuda.so.1")
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        defaults, built = Path(scratch, "defaults.cpp"), Path(scratch, library.name)
        aliases = "".join(f'[[gnu::weak, gnu::alias("succeed")]] int {name}();\n' for name in function_names(nvidia))
        defaults.write_text(f'extern "C" {{\nstatic int succeed() {{ return 0; }}\n{aliases}}}\n')
        headers = [f"-isystem{folder}" for folder in (nvidia / "cu13/include", triton / "backends/nvidia/include")]
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["g++", *options, *headers, SOURCE, defaults, "-o", built], check=True)
        Path(scratch, "libcuda.so").symlink_to(library.name)  # for linking Triton's launchers
        for name in ("libcuda.so", library.name):
            Path(scratch, name).replace(library.with_name(name))
    return library


def run(arguments):
    """Replaces this process."""
    library = build()
    folder = library.parent
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | {
        VARIABLE: library,
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": folder,
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCH_NCCL_RANKS_PER_ROOT": "1000000",  # Otherwise rank 0 waits for an ID from every 128th rank.
        # What is tuned for a device that runs nothing must stay out of the user's caches.
        "TRITON_CACHE_DIR": folder / "triton",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "XDG_CACHE_HOME": folder / "cache",
    }
    os.execve(sys.executable, [sys.executable, *arguments], environment)


if __name__ == "__main__":
    run(sys.argv[1:])
