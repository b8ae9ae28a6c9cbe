"""The worked example, tested as its users would test their own pass, and run on real ranks."""

import pytest
import torch
from hypothesis import given, settings

import zfx
from examples.custom_pass import save_in_bf16, train
from tests.passes.graphs import Chain, case_of
from zfx.ir import ops
from zfx.ir.graph import find
from zfx.testing import Case, CheckFailure, RandomModel, VerificationError, cases, check


@settings(max_examples=12)
@given(cases(passes=[save_in_bf16], precision=None))
def test_the_pass_keeps_the_step_up_to_bf16s_rounding(case):
    check(case, tolerance=0.1)


def test_the_copies_of_a_scalar_agree_on_ranks_with_shards_of_other_sizes():
    check(Case(RandomModel(["scalar"], width=3), ranks=5, options={"stage": 1, "bucket_size": 30}))


def test_the_default_tolerance_sees_that_rounding():
    with pytest.raises(CheckFailure, match=r"After the pass save_in_bf16, .* the gradient of"):
        check(Case(RandomModel(["residual"]), options={"passes": [save_in_bf16]}))


def test_on_two_real_ranks_it_halves_what_is_saved(ranks):
    plain, compressed = (ranks(2).run(train, passes) for passes in ([], [save_in_bf16]))
    for (loss, nbytes), (plain_loss, plain_nbytes) in zip(compressed, plain, strict=True):
        assert loss == pytest.approx(plain_loss, rel=0.01) and loss < 0.02
        batch = 64 * 8 * 4
        assert nbytes - batch == (plain_nbytes - batch) / 2


def add_zero(graph, setting):
    """Uses only torch.fx's own interface, so its nodes have no types."""
    for node in find(graph, torch.ops.aten.mm.default):
        with graph.inserting_after(node):
            copy = graph.call_function(torch.ops.aten.add.Tensor, (node, 0))
        node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
    return graph


def forget_a_discard(graph, setting):
    graph.erase_node(find(graph, ops.discard)[0])
    return graph


def test_nodes_without_types_are_typed_in_the_checker_and_in_a_real_compile():
    check(case_of(stage=3, passes=[add_zero]))
    plain, x = Chain(), torch.randn(2, 4)
    expected = plain(x)
    torch.testing.assert_close(zfx.compile(plain, stage=3, passes=[add_zero])(x), expected)


def test_a_real_compile_rejects_a_wrong_pass():
    with pytest.raises(VerificationError, match=r"The pass forget_a_discard broke .* discarded once"):
        zfx.compile(Chain(), stage=3, passes=[forget_a_discard])(torch.randn(2, 4))
