"""Collectives along mesh axes: hybrid sharding, the dtype of the sum, and passes that send activations."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zfx
from tests.passes.graphs import Lambda, case_of, graph_after, listing
from tests.training import parity
from zfx.errors import OptionError, ZfxError
from zfx.ir import ops
from zfx.ir.graph import Cursor, find, info, value_of
from zfx.ir.mesh import Mesh
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Accumulation
from zfx.ir.values import Form
from zfx.ir.verify import VerificationError
from zfx.pipeline import built_in_passes
from zfx.testing import check

aten = torch.ops.aten
GRID = {"replicate": 2, "shard": 2}


def test_groups_are_those_of_a_tensor_of_ranks():
    mesh, ranks = Mesh.of((("replicate", 3), ("shard", 4)), 12), torch.arange(12).view(3, 4)
    assert mesh.group(6, "shard") == ranks[1].tolist() and mesh.group(6, "replicate") == ranks[:, 2].tolist()
    assert mesh.group(6, "replicate", "shard") == list(range(12))


def test_hybrid_sends_only_shards_between_replicas_and_no_sync_leaves_that_out():
    choices = {"ranks": 4, "stage": 2, "mesh": GRID}
    graph = graph_after("hybrid", **choices)[0]
    sent = [(info(node).axes, value_of(node.args[0]).numel) for node in find(graph, *ops.REDUCTIONS, phase="backward")]
    assert sent == [(("shard",), 16), (("replicate",), 8)] * 2
    local = graph_after("no_sync", changes={"accumulation": Accumulation.LOCAL}, **choices)[0]
    shown = listing(local, "backward", (*ops.REDUCTIONS, ops.accumulate_locally))
    assert shown == "reduce_scatter:1 accumulate_locally:1 reduce_scatter:0 accumulate_locally:0"


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0, "micro_batches": 2, "no_sync": True, "predivide": 8.0},
        {"stage": 1, "micro_batches": 3, "no_sync": True},
        {"stage": 2, "offload_optimizer": "nvme", "micro_batches": 2, "no_sync": True},
        {"stage": 3, "offload_params": "cpu"},
        {"stage": 3, "mesh": {"replicate": 4}, "micro_batches": 2, "no_sync": True},
    ],
)
def test_hybrid_sharding_gives_the_weights_of_one_process(ranks, options):
    ranks(4).run(parity, clip=0.5, bucket_size=200, **{"mesh": GRID} | options)


def mean_of_terms(eager, **options):
    """Each term is exact in bf16, and their sum isn't."""
    terms = [256.0, 1.0, 1.0, 1.0]
    model = nn.Linear(1, 8, bias=False)
    if eager:
        model.register_forward_pre_hook(lambda _, args: print(end="") or None)
    model = zfx.compile(model, precision="bf16", **options)
    model(torch.tensor([[terms[dist.get_rank()]]])).sum().backward()
    return bool((model.weight.grad.to_local() == sum(terms) / 4).all())


@pytest.mark.parametrize("options", [{"stage": 0, "eager": False}, {"stage": 3, "mesh": GRID, "eager": True}])
def test_reduce_dtype_fp32_sums_exactly_where_bf16_rounds(ranks, options):
    assert all(ranks(4).run(mean_of_terms, reduce_dtype="fp32", **options))
    assert not any(ranks(4).run(mean_of_terms, **options))


EXCHANGES = {
    "all_gather": ((None,), 2.0, lambda own, other, place: torch.cat([own, other][:: 1 - 2 * place])),
    "all_reduce": ((None, 0.5), 1, lambda own, other, place: (own + other) / 2),
    "reduce_scatter": ((None,), 0.5, lambda own, other, place: (own + other).chunk(2)[place]),
    "all_to_all": (
        (),
        1,
        lambda own, other, place: torch.cat([x.chunk(2)[place] for x in (own, other)][:: 1 - 2 * place]),
    ),
    "send_receive": ((1,), 1, lambda own, other, place: other),
}


def exchange(cursor, name, tensor, axis):
    more, growth, _ = EXCHANGES[name]
    value = value_of(tensor)
    placements = value.placements.but(Form.SHARD if name == "reduce_scatter" else Form.WHOLE, axis)
    result = value.but(shape=(int(value.shape[0] * growth), *value.shape[1:]), placements=placements)
    return cursor.wait(cursor.collective(getattr(ops, name), tensor, *more, result=result, axes=(axis,)))


class Copies(nn.Linear):
    def forward(self, x):
        return [x + number for number in range(len(EXCHANGES))]


def exchange_outputs(axis):
    def send(graph, setting):
        (end,) = find(graph, ops.results)
        outputs = zip(EXCHANGES, end.args[0], strict=False)
        end.update_arg(0, [exchange(Cursor.before(end), name, output, axis) for name, output in outputs])
        return graph

    def data(rank, rows=4):
        return torch.randn(rows, 3, generator=torch.Generator().manual_seed(rank))

    rank, stride = dist.get_rank(), {"shard": 1, "replicate": 2}[axis]
    model = zfx.compile(Copies(1, 1), mesh=GRID, passes=[send], timeout=30)
    with torch.no_grad():
        for number, ((*_, expected), found) in enumerate(zip(EXCHANGES.values(), model(data(rank)), strict=True)):
            own, other = data(rank) + number, data(rank ^ stride) + number
            torch.testing.assert_close(found, expected(own, other, rank // stride % 2))
        with pytest.raises(ZfxError, match=r"out of step.*all_gather of a tensor"):
            model(data(rank).double() if rank == 3 else data(rank))


@pytest.mark.parametrize("axis", GRID)
def test_a_pass_may_send_activations_along_an_axis(ranks, axis):
    ranks(4).run(exchange_outputs, axis)


def there_and_back(graph, setting):
    """Leaves the numbers as they were, if all ranks do their part."""
    for node in find(graph, aten.tanh.default) if setting.layout.world_size > 1 else ():
        users, cursor, moved = list(node.users), Cursor.after(node), node
        for name in ("all_to_all", "send_receive", "send_receive", "all_to_all"):
            moved = exchange(cursor, name, moved, "shard")
        for user in users:
            user.replace_input_with(node, moved)
    return graph


def tanh_case(rewrite):
    return case_of(Lambda(lambda self, x: ((x @ self.a).tanh() @ self.b).sum()), stage=3, passes=[rewrite])


def test_the_interpreter_runs_collectives_on_activations():
    assert len(find(check(tanh_case(there_and_back)).graphs["there_and_back"], ops.all_to_all)) == 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda flight: flight.next.replace_all_uses_with(flight), "uses all_to_all itself"),
        (lambda flight: Cursor.after(flight).add(aten.zero_.default, flight.args[0]), "changes tanh while"),
        (lambda flight: zfx.ir.graph.annotate(flight, axes=("experts",)), "needs some of the axes"),
        (lambda flight: zfx.ir.graph.retype(flight, shape=(1, 4)), r"but gives float32\[2, 4\]"),
    ],
)
def test_the_verifier_follows_them(spoil, words):
    def spoilt(graph, setting):
        spoil(find(there_and_back(graph, setting), ops.all_to_all)[0])
        return graph

    with pytest.raises(VerificationError, match=words):
        check(tanh_case(spoilt))


def test_a_pass_that_runs_before_what_it_needs_is_refused():
    @declare(needs=Property.BUCKETED)
    def early(graph, setting):
        return graph

    early.after = "simplify"
    with pytest.raises(OptionError, match="early needs a graph that is BUCKETED"):
        check(tanh_case(early))


def test_every_built_in_pass_has_declared_itself():
    setting = case_of(ranks=4, mesh=GRID, stage=3, fuse=True, offload_params="cpu").setting()
    assert all(rewrite.spec.name == name for name, rewrite in built_in_passes(setting).items())
