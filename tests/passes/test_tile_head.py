"""Each way to write a loss is held against plain PyTorch, on simulated ranks."""

import itertools

import pytest

from tests.passes.heads import LOSSES, ONE_PASS, TWO_PASSES, UNTILED, LanguageModel
from zfx.ir import ops
from zfx.ir.graph import find, info, phase_of, tensors_in, value_of
from zfx.ir.loop import Combine
from zfx.ir.setting import Logits
from zfx.ir.values import Phase
from zfx.passes.memory.head import PROJECTIONS
from zfx.testing import Case, check

JOBS = [
    {"batches": "symbolic", "ranks": 2, "options": {"stage": 3}},
    {"options": {"precision": "fp16"}},
    {"batches": "symbolic", "options": {"fuse": True, "precision": "bf16"}},
    {"micro_batches": 2},
]


def tiled(model, logits=Logits.DEFERRED, **job):
    outcome = check(Case(model, strategy={"tile": 3, "logits": logits}, **job), each_pass=False)
    return list(outcome.graphs.values())[-1]


def holds_logits(graph):
    nodes = (node for node in graph.nodes if node.target is not ops.deferred)
    shapes = (value.shape for node in nodes for value in tensors_in(info(node).result) if value.bucket is None)
    return any(40 in shape and 6 not in shape and sum(shape) > 42 for shape in shapes)


def matmuls_in_loops(graph):
    """The head's, which have the 40 classes as a dimension. The layers before it run in tiles too."""
    count = 0
    for node in find(graph, ops.loop):
        loop = node.args[0]
        for matmul in find(loop.graph, *PROJECTIONS):
            count += 40 in value_of(matmul.args[-1]).shape
        results = zip(loop.combines, tensors_in(info(node).result), strict=True)
        count += sum(combine is Combine.PRODUCT and 40 in value.shape for combine, value in results)
    return count


@pytest.mark.parametrize(("loss", "job"), list(zip(LOSSES, itertools.cycle(JOBS))), ids=list(LOSSES))
def test_losses(loss, job):
    graph = tiled(LanguageModel(loss, "tied"), **job)
    assert holds_logits(graph) == (loss in UNTILED)
    assert matmuls_in_loops(graph) in ((3,) if loss in ONE_PASS else (4,) if loss in TWO_PASSES else (0, 3))


@pytest.mark.parametrize(
    ("head", "loss", "matmuls"),
    [
        ("bias", "smoothing", 3),
        ("bias", "preference", 4),
        ("frozen", "mean", 2),
        ("frozen", "preference", 2),
        ("frozen", "shifted preference", 2),
        ("adapted", "mean", 5),
        ("scaled in place", "z loss", 3),
    ],
)
def test_heads(head, loss, matmuls):
    graph = tiled(LanguageModel(loss, head))
    assert not holds_logits(graph)
    assert matmuls_in_loops(graph) == matmuls


@pytest.mark.parametrize(("loss", "skips"), [("mean", True), ("smoothing", True), ("z loss", False)])
def test_ignored_tokens_are_skipped_only_where_they_add_nothing(loss, skips):
    loops = [node for node in find(tiled(LanguageModel(loss)), ops.loop) if phase_of(node) is Phase.FORWARD]
    assert sum(node.args[1] is not None for node in loops) == skips


@pytest.mark.parametrize("loss", ["soft cap", "shifted logits", "preference"])
@pytest.mark.parametrize("logits", [Logits.DEFERRED, Logits.READ])
def test_logits_that_get_a_gradient(loss, logits):
    graph = tiled(LanguageModel(loss), logits, loss=lambda result: 3 * result[0] + result[1].square().mean())
    assert bool(find(graph, ops.deferred)) == (logits is Logits.DEFERRED)


def test_a_small_head_is_left_alone():
    graphs = check(Case(LanguageModel()), each_pass=False).graphs
    assert str(graphs["tile_head"]) == str(graphs["simplify"])
