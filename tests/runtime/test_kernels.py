"""Choosing a backend, the argument checks, and the torch-ops backend."""

import copy
import pickle
import sys

import pytest
import torch

from tests.csrc.contract import RULES, Contract, torch_optimizer
from zfx import csrc
from zfx.errors import OptionError
from zfx.runtime import kernels as package
from zfx.runtime.kernels import AdamRule, Table, cpu, kernels_for
from zfx.runtime.kernels.rows import add_rows
from zfx.runtime.kernels.torch_ops import TorchKernels

CPU = torch.device("cpu")


class TestTorchOps(Contract):
    @pytest.fixture
    def kernels(self):
        return TorchKernels(CPU)


@pytest.fixture
def nothing_loaded():
    def forget():
        package._load.cache_clear()
        cpu.library.cache_clear()

    forget()
    yield
    forget()


def test_every_spelling_of_a_device_gets_the_same_kernels():
    assert kernels_for(CPU) is kernels_for(torch.device("cpu", 0))


def test_the_environment_can_choose_torch_ops(nothing_loaded, monkeypatch, caplog):
    monkeypatch.setenv("ZFX_KERNELS", "fast")
    with pytest.raises(OptionError, match="ZFX_KERNELS is 'fast'"):
        kernels_for(CPU)
    monkeypatch.setenv("ZFX_KERNELS", "torch")
    assert kernels_for(CPU).name == "torch ops"
    assert not caplog.records


def test_a_library_built_from_other_sources_is_not_run(nothing_loaded, monkeypatch, caplog):
    monkeypatch.setattr(csrc, "digest", lambda *suffixes: "edited")
    assert [kernels_for(CPU).name for _ in range(2)] == ["torch ops"] * 2
    assert caplog.text.count("reinstall zfx") == 1


def test_without_the_cuda_extra_torch_ops_stand_in_and_say_so_once(nothing_loaded, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert [package._load(torch.device("cuda", 0)).name for _ in range(2)] == ["torch ops"] * 2
    assert caplog.text.count("zfx[cuda]") == 1


@pytest.mark.parametrize("rule", RULES)
def test_float64_is_updated_in_float64(rule):
    master, grad = torch.randn(2, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    reference = master.clone()
    reference.grad = grad
    torch_optimizer(rule, [reference], 0.25).step()
    state = {"master": master, "grad": grad, "moments": tuple(master.new_zeros(3, 9)), "weight": None}
    scalars = {"steps": torch.ones(1), "lr": torch.tensor([0.25]), "control": torch.tensor([1.0, 1, 0])}
    kernels_for(CPU).update(rule, Table([(9, 0, 0, 0, 0)]), **state, **scalars)
    torch.testing.assert_close(master, reference, rtol=1e-13, atol=1e-13)


def test_integers_are_copied_and_added_exactly():
    source, target = torch.tensor([2**62 + 1, 5]), torch.zeros(3, dtype=torch.int64)
    kernels_for(CPU).combine(Table([(2, 0, 1)]), source, target)
    kernels_for(CPU).combine(Table([(1, 1, 1)]), source, target, add=True)
    assert target.tolist() == [0, 2**62 + 6, 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_parameter_can_be_written(dtype):
    target = torch.nn.Parameter(torch.zeros(2, dtype=dtype))
    kernels_for(CPU).combine(Table([(2, 0, 0)]), torch.ones(2, requires_grad=True), target)
    assert target.tolist() == [1, 1] and target.is_leaf


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copied_table_keeps_no_address(duplicate):
    table = Table([(2, 0)])
    kernels_for(CPU).squared_norm(table, torch.ones(2), torch.zeros(1))
    assert table.forms and not duplicate(table).forms and duplicate(table).rows == table.rows


@pytest.mark.parametrize("rows", [[(1, -1)], [(1, 0), (1, 0, 0)], [(1,)], [(1.5, 0)], [3], [(0,) * 6]])
def test_bad_rows(rows):
    with pytest.raises(OptionError, match="a table's rows must"):
        Table(rows)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("table", Table([(4, 0)])),
        ("source", torch.ones(4)),
        ("source", torch.ones(10)[::2]),
        ("source", torch.ones(1, 5)),
        ("source", torch.ones(5, device="meta")),
        ("target", torch.ones(5)),
        ("parts", torch.ones(1, 5)),
        ("parts", torch.ones(6)),
        ("parts", torch.ones(6, 2).T),
        ("parts", torch.ones(1, 6).half()),
        ("scale_by", torch.ones(1).double()),
        ("norm", torch.ones(0)),
    ],
)
def test_combine_refuses_what_it_would_misread(name, bad):
    good = {"table": Table([(4, 1, 2)]), "source": torch.ones(5), "target": torch.zeros(6)}
    with pytest.raises(OptionError, match="rows of 3" if name == "table" else f"{name} must be"):
        kernels_for(CPU).combine(**{**good, name: bad})
    assert not good["target"].any()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("master", torch.ones(4)),
        ("grad", torch.ones(5)),
        ("moments", (torch.ones(6),)),
        ("moments", (torch.ones(6), torch.ones(5))),
        ("moments", (torch.ones(6), torch.ones(6).half())),
        ("weight", torch.ones(6)),
        ("steps", torch.ones(2)),
        ("steps", torch.ones(3).long()),
        ("lr", torch.ones(2)),
        ("control", torch.ones(2)),
    ],
)
def test_update_refuses_what_it_would_misread(name, bad):
    sizes = {"master": 5, "grad": 6, "weight": 7, "steps": 3, "lr": 1, "control": 3}
    good = {role: torch.ones(size) for role, size in sizes.items()} | {"moments": tuple(torch.ones(2, 6))}
    table = Table([(4, 1, 2, 3, 2)])
    kernels_for(CPU).update(AdamRule(), table, **good)
    with pytest.raises(OptionError, match=name.removesuffix("s")):
        kernels_for(CPU).update(AdamRule(), table, **{**good, name: bad})


@pytest.mark.parametrize("ways", [3, 64])
def test_torchs_ops_pack_a_parameter_for_all_ranks_at_once(ways):
    """Two equal parameters, one whose last part is short, and a scalar that every rank gets."""
    parts = [(4, 0, 0, 4), (4, 4 * ways, 4, 4), (5, 8 * ways, 8, 5), (1, 13 * ways, 13, 0)]
    rows = [
        (length - 2 * (length == 5 and rank == ways - 1), start + rank * step, offset + rank * 16)
        for rank in range(ways)
        for length, start, offset, step in parts
    ]
    whole, packed, expected = torch.arange(14.0 * ways), torch.zeros(16 * ways), torch.zeros(16 * ways)
    for length, source, target in rows:
        expected[target : target + length] = whole[source : source + length]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        TorchKernels(CPU).combine(Table(rows), whole, packed)
    assert torch.equal(packed, expected)
    assert sum(event.name == "aten::copy_" for event in profile.events()) == 5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_frequent_rows_gradient_is_rounded_once(dtype):
    torch.manual_seed(0)
    rows = (torch.rand(8, 512) ** 8 * 50).long().t()
    values, table = torch.rand(512, 8, 4).to(dtype), torch.rand(60, 4).to(dtype)
    expected = table.double().index_put([rows], values.double(), accumulate=True)
    add_rows(table, values, rows)
    torch.testing.assert_close(table.double(), expected, atol=0, rtol=max(torch.finfo(dtype).eps, 1e-5))
