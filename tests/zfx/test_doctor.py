import sys

import pytest
import torch

from zfx.cli import main
from zfx.runtime.kernels import kernels_for


@pytest.fixture
def kernels():
    return kernels_for(torch.device("cpu"))


def test_shows_and_tests_what_is_in_use(kernels, capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output and "gloo" in output
    assert f"{kernels.name}: combine, norm and update agree with torch" in output


@pytest.mark.parametrize(("method", "name"), [("combine", "combine"), ("squared_norm", "norm"), ("update", "update")])
def test_a_wrong_kernel_fails(kernels, method, name, monkeypatch, capsys):
    monkeypatch.setattr(type(kernels), method, lambda *arguments, **options: None)
    assert main(["doctor"]) == 1
    assert f"{name} on torch.float32 disagrees with torch" in capsys.readouterr().out


def test_compiles_what_it_can_and_fails_on_the_rest(capsys):
    pytest.importorskip("cuda.bindings")
    assert main(["doctor", "--compile-for", "sm_20, sm_86"]) == 1
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert "FAILED" in lines["sm_20"] and "kernels compiled" in lines["sm_86"]


def test_compiling_needs_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert main(["doctor", "--compile-for", "sm_90"]) == 1
    assert "zfx[cuda]" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("architectures", ["hopper", "", "sm_90,"])
def test_a_bad_architecture_is_refused(architectures, capsys):
    assert main(["doctor", "--compile-for", architectures]) == 1
    assert "write it like sm_90" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_gpu_uses_the_cuda_kernels(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("NVRTC): combine, norm and update agree") == torch.cuda.device_count()
