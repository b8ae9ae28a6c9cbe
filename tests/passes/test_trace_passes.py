"""Before and after, for the passes that work on one rank's trace."""

import torch

from tests.passes.graphs import Lambda, case_of, graph_after, listing
from zfx.ir import ops
from zfx.ir.graph import find, op_name, value_of
from zfx.ir.values import Role
from zfx.testing import check

aten = torch.ops.aten


def saved(graph):
    return [op_name(node).split(".")[0] for node in find(graph, ops.results)[0].args[1]]


def test_simplify_removes_repeats_and_no_ops():
    model = Lambda(lambda self, x: ((x.sin() + x.sin()).view(8).view(2, 4) @ self.a.t().t()).sum())
    assert listing(graph_after("trace", model)[0], "forward") == "sin sin add view view t t mm sum results"
    assert listing(graph_after("simplify", model)[0], "forward") == "sin add mm sum results"


def test_simplify_keeps_a_repeat_that_is_changed_in_place():
    model = Lambda(lambda self, x: ((x.sin().mul_(2) + x.sin()) @ self.a).sum())
    assert listing(graph_after("simplify", model)[0], "forward") == "sin mul_ sin add mm sum results"
    check(case_of(model))


def test_rematerialize_saves_no_weight_and_at_stage_3_nothing_made_of_one():
    model = Lambda(lambda self, x: (x @ self.a.t() @ self.b.sin()).sum())
    assert saved(graph_after("rematerialize", model, stage=2)[0]) == ["placeholder", "mm", "sin"]
    graph, *_ = graph_after("rematerialize", model, stage=3)
    assert saved(graph) == ["placeholder", "mm"]
    assert listing(graph, "backward", [aten.sin.default]) == "sin"


def test_prune_removes_what_serves_an_output_without_a_gradient():
    model = Lambda(lambda self, x: ((x @ self.a).sum(), x @ self.b))
    before, after = (graph_after(name, model)[0] for name in ("rematerialize", "prune"))
    assert [sorted(node.args[1] for node in find(graph, ops.gradient)) for graph in (before, after)] == [
        ["a", "b"],
        ["a"],
    ]
    assert listing(after, "forward") == listing(before, "forward")
    assert listing(after, "update") == "grad_norm update"


def test_prune_removes_gradients_that_nobody_asked_for():
    graph, *_ = graph_after("prune", changes={"gradients": frozenset({"layers.1.weight"})})
    assert listing(graph, "backward", [aten.mm.default, ops.gradient]) == "mm gradient"


def test_prune_probes_an_output_and_cuts_backward_there():
    model = Lambda(lambda self, x: (((hidden := x @ self.a) @ self.b).sum(), hidden))
    shown = [aten.mm.default, aten.add.Tensor, ops.gradient, ops.output_gradient]

    def backward(**changes):
        return listing(graph_after("prune", model, changes=changes)[0], "backward", shown)

    assert backward(tangents=frozenset({0, 1})) == "mm gradient mm add mm gradient"
    assert backward(tangents=frozenset({0}), probe=1) == "mm output_gradient"
    assert backward(tangents=frozenset({0, 1}), settled=frozenset({1})) == "mm gradient mm gradient"


def test_bucket_packs_gradients_and_zeros_for_what_got_none():
    model = Lambda(lambda self, x: (x @ self.a).sum())
    assert listing(graph_after("prune", model, bucket_size=32)[0], "backward", ops.ALL) == "tangent gradient"
    graph, *_ = graph_after("bucket", model, bucket_size=32)
    assert listing(graph, "backward", ops.ALL) == "tangent allocate:0 pack pack state:0 accumulate:0 discard:0"
    assert [(node.args[0] is None, node.args[2]) for node in find(graph, ops.pack)] == [(False, "a"), (True, "b")]


def test_bucket_leaves_alone_what_the_graph_does_not_own():
    graph, *_ = graph_after("bucket", changes={"owned": frozenset({1})})
    assert listing(graph, "forward", [ops.parameter, ops.unpack]) == "parameter unpack"
    assert listing(graph, "backward", [ops.gradient, ops.accumulate]) == "accumulate:1 gradient"


def test_precision_gives_16_bit_weights_a_master():
    assert listing(graph_after("precision")[0], "update") == "squared_norm grad_norm update:0 update:1"
    assert listing(graph_after("bucket", precision="bf16")[0], "update") == "squared_norm grad_norm update:0 update:1"
    graph, *_ = graph_after("precision", precision="bf16")
    assert listing(graph, "update") == "squared_norm grad_norm update:0 cast:0 update:1 cast:1"
    dtypes = {value_of(node).role: value_of(node).dtype for node in find(graph, ops.state)}
    assert dtypes == dict.fromkeys((Role.GRADIENT, Role.MASTER, Role.MOMENT), torch.float32) | {
        Role.WEIGHT: torch.bfloat16
    }
