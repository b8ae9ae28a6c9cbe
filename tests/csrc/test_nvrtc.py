"""The CUDA kernels as NVRTC builds them, with no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from zfx import csrc
from zfx.errors import OptionError
from zfx.runtime.kernels import KernelError, driver, nvrtc
from zfx.runtime.kernels.compiled import LAYOUTS, WORK
from zfx.runtime.kernels.cuda import KERNEL_NAMES

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.fixture(scope="module", params=["sm_80", "sm_90", "sm_100"])
def built(request):
    """The log, and each kernel's PTX."""
    _, ptx, log = nvrtc.build(request.param)
    assert f".target {request.param}" in ptx
    return log, {entry.partition("(")[0]: entry for entry in ptx.split(".entry ")[1:]}


def test_no_kernel_spills_or_warns(built):
    log, _ = built
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert frames == [("0", "0", "0")] * len(KERNEL_NAMES)
    assert "warning" not in log


def test_accesses_are_16_bytes_wide_and_nothing_is_fused(built):
    for name in LAYOUTS:
        ptx = built[1][name]
        assert name == "requantize" or re.search(r"ld\.global(\.nc)?\.v4\.[buf]32", ptx), name
        assert name.startswith(("norm", "quantize", "requantize")) or re.search(r"st\.global\.v4\.[buf]32", ptx), name
        assert not re.search(r"\bfma\.|\.approx|\.ftz|\batom\.", ptx), name


def test_signatures_match_what_is_launched(built):
    assert set(built[1]) == set(KERNEL_NAMES)
    for name, ptx in built[1].items():
        size = WORK.size + (LAYOUTS[name].size if name in LAYOUTS else 0)
        assert re.findall(r"\.param (.*) \w+_param_\d+(\S*)", ptx.partition(")")[0]) == [(".align 8 .b8", f"[{size}]")]
        assert re.search(rf"\.maxntid {driver.THREADS}\b", ptx)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A small program in place of the real one, and an empty cache."""
    folder = tmp_path / "my sources"
    folder.mkdir()
    (folder / "value.h").write_text("constexpr int VALUE = 1;")
    (folder / "kernels.cu").write_text('#include "value.h"\n__global__ void set(int* out) { *out = VALUE; }')
    monkeypatch.setattr(csrc, "FOLDER", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_simultaneous_starts_leave_one_entry_that_the_next_start_uses(sources, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        (code,) = set(pool.map(nvrtc.cubin, ["sm_90"] * 4))
    assert code.startswith(b"\x7fELF")
    assert sum(path.is_file() for path in nvrtc.cache_folder().rglob("*")) == 1
    monkeypatch.setattr(nvrtc, "build", None)
    assert nvrtc.cubin("sm_90") == code


def test_the_cache_tells_architectures_and_headers_apart(sources):
    first, second = nvrtc.cubin("sm_90"), nvrtc.cubin("sm_80")
    (sources / "value.h").write_text("constexpr int VALUE = 2;")
    assert len({first, second, nvrtc.cubin("sm_90")}) == 3


@pytest.mark.parametrize("kept", [0, 200])
def test_a_damaged_entry_is_rebuilt(sources, kept):
    code = nvrtc.cubin("sm_90")
    (entry,) = (path for path in nvrtc.cache_folder().rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes()[:kept])
    assert nvrtc.cubin("sm_90") == code


def test_an_unwritable_cache_only_warns(sources, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "value.h"))
    assert nvrtc.cubin("sm_90").startswith(b"\x7fELF")
    assert "XDG_CACHE_HOME" in caplog.text


def test_a_failed_compile_carries_the_log_and_a_remedy(sources):
    (sources / "value.h").write_text("")
    with pytest.raises(KernelError, match=r'(?s)ZFX_KERNELS=torch.*identifier "VALUE" is undefined'):
        nvrtc.cubin("sm_90")


def test_bad_architectures_are_named():
    with pytest.raises(OptionError, match="'h100' is not a CUDA architecture"):
        nvrtc.build("h100")
    with pytest.raises(KernelError, match="for sm_20"):
        nvrtc.build("sm_20")
