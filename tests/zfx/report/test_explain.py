import linecache

import pytest
import torch
from torch import nn

import zfx
from tests.zfx.report.models import Block, Stack, numel
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError, ZfxError
from zfx.ir.graph import info
from zfx.report import last_step
from zfx.runtime.kernels import TorchKernels

X = torch.randn(8, 32)


def trained(model, inputs=X, **options):
    zfx.compile(model, **options)(inputs).backward()
    return model


def flowing(report):
    return " ".join(str(report).split())


def test_the_report_of_a_run_is_its_plan():
    planned = zfx.plan(Stack(), (X,), world_size=1, stage=3, precision="bf16")
    explained = zfx.explain(trained(Stack(), stage=3, precision="bf16"))
    assert str(explained) == str(planned)
    assert explained.listing() == planned.listing()


@pytest.mark.parametrize(
    ("name", "arguments", "floats"), [("SGD", {}, 2), ("SGD", {"momentum": 0.9}, 3), ("Adam", {}, 4)]
)
def test_state_follows_the_optimizer(name, arguments, floats):
    model = trained(Stack())
    getattr(zfx.optim, name)(model.parameters(), lr=0.1, **arguments).step()
    assert zfx.explain(model).state_bytes == 4 * floats * numel(model)


def test_varying_shapes_are_those_of_the_last_call():
    model = zfx.compile(Stack(depth=2))
    for rows in (4, 6, 900):
        model.zero_grad()
        model(torch.randn(rows, 32)).backward()
    assert Engine.of(model).last_call.whole.sizes
    expected = zfx.plan(Stack(depth=2), (torch.randn(900, 32),), world_size=1).peak_bytes
    assert zfx.explain(model).peak_bytes == pytest.approx(expected, rel=0.01)
    assert info(next(iter(zfx.explain(model).graphs["trace"].graph.nodes))).result.shape == (900, 32)


def test_held_gradients_raise_the_peak_of_a_later_micro_batch():
    model = trained(Stack(), torch.randn(2000, 32), bucket_size=1000)
    first = zfx.explain(model).peak_bytes
    model(torch.randn(2000, 32)).backward()
    assert zfx.explain(model).peak_bytes - first == pytest.approx(4 * numel(model), rel=0.15)


def test_each_opaque_region_is_listed_once_and_its_callers_are_not():
    model = trained(Stack(depth=5, gates=[1, 3]), stage=3)
    report = zfx.explain(model)
    assert [region.module for region in report.opaque] == ["layers.1", "layers.3"]
    file, _, line = report.opaque[0].source.rpartition(":")
    assert "the opaque line" in linecache.getline(file, int(line))
    assert "Opaque: layers.1, layers.3, each of which reads a tensor's value" in flowing(report)
    assert "estimates" in flowing(report)
    assert report.state_bytes == 16 * numel(model)
    assert "opaque(" in report.listing(module="layers.1") and "opaque(" in report.listing("trace")


def test_a_side_effect_is_blamed_on_the_module_that_has_it():
    class Counting(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Stack()
    model.layers[2] = Counting(32)
    assert [region.module for region in zfx.explain(trained(model)).opaque] == ["layers.2"]


def test_a_module_that_eager_code_calls_twice_is_reduced_once():
    model = Stack(depth=3, gates=[1])
    model.layers[2] = model.layers[0]
    listing = zfx.explain(trained(model)).listing("trace")
    assert sum("= gradient(" in line for line in listing.splitlines()) == len(list(model.parameters()))


def test_many_opaque_regions_still_fit_one_screen():
    def opaque_for_its_own_line(number):
        scope = {}
        exec(
            compile("def forward(self, x): return x * self.weight[0].sum().item()", f"layer{number}.py", "exec"), scope
        )
        return type("Layer", (nn.Linear,), {"forward": scope["forward"]})(32, 1)

    model = zfx.compile(nn.Sequential(*map(opaque_for_its_own_line, range(30)), nn.Linear(32, 1)))
    model(X).sum().backward()
    report = zfx.explain(model)
    assert len(report.opaque) == 30
    assert len(str(report).splitlines()) <= 32 and "more: save the report" in str(report)


def test_buckets_with_gradient_hooks_are_still_counted():
    model = zfx.compile(Stack(), bucket_size=9000)
    model.layers[0].up.weight.register_hook(lambda gradient: gradient)
    model(X).backward()
    report = zfx.explain(model)
    assert "gradient hooks" in flowing(report)
    assert report.listing().count("reduce_scatter(") == 4


@pytest.mark.parametrize("gates", [[], [1]])
def test_a_call_without_gradients_says_so(gates):
    model = zfx.compile(Stack(gates=gates))
    with torch.no_grad():
        model(X)
    assert "without gradients" in flowing(zfx.explain(model))
    assert "reduce_scatter" not in str(zfx.explain(model))


def test_slow_kernels_are_named(monkeypatch):
    model = trained(Stack())
    monkeypatch.setattr(last_step, "kernels_for", TorchKernels)
    assert "Slow path" in str(zfx.explain(model))


def test_a_segment_that_inductor_refuses_is_named_with_its_reason(monkeypatch):
    monkeypatch.setattr("zfx.runtime.executor.run_segment", lambda segment, *inputs: segment.eager(*inputs))
    model = trained(Stack(depth=1), fuse=True)
    assert "Not fused" not in str(zfx.explain(model))
    monkeypatch.setattr(last_step, "refusal", lambda segment: "no C++ compiler")
    report = zfx.explain(model)
    assert "Not fused" in str(report) and "no C++ compiler" in flowing(report)
    assert "fused({" in report.diff("fuse") and "fuse" in report.graphs


def test_explain_needs_a_compiled_model_that_has_run():
    with pytest.raises(OptionError, match="isn't compiled"):
        zfx.explain(Stack())
    with pytest.raises(ZfxError, match="hasn't run yet"):
        zfx.explain(zfx.compile(Stack()))
