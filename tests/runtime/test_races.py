import contextlib
import itertools

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.training import Awkward
from zfx.ir import ops
from zfx.ir.graph import value_of
from zfx.ir.values import Phase
from zfx.lowering.races import RaceError, check_races
from zfx.lowering.schedule import schedule

PLACEMENTS = [
    {"stage": stage, "offload_optimizer": optimizer, "offload_params": weights}
    for stage in range(4)
    for optimizer in (None, "cpu", "nvme")[: 3 if stage else 1]
    for weights in (None, "cpu", "nvme")[: 3 if stage == 3 else 1]
]


def is_legal(order):
    """Each backward needs a forward since the last update."""
    waiting = 0
    for phase in order:
        waiting = {Phase.FORWARD: waiting + 1, Phase.BACKWARD: waiting - 1, Phase.UPDATE: 0}[phase]
        if waiting < 0:
            return False
    return True


ORDERS = sorted(set(filter(is_legal, itertools.permutations([*Phase] * 2))))


class Wide(nn.Module):
    """Checkpointed, and large enough to be offloaded in several pieces."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 100)
        self.layers = nn.ModuleList(nn.Linear(100, 100, bias=False) for _ in range(3))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = checkpoint(lambda x, layer=layer: layer(x).tanh(), hidden, use_reentrant=False)
        return hidden.sum()


def lowered(make_model, world_size=2, **options):
    tokens = torch.zeros(2, 5, dtype=torch.long)
    report = zfx.plan(make_model(), (tokens,), world_size=world_size, bucket_size=200, staging_size=4096, **options)
    graph = list(report.graphs.values())[-1].graph
    return graph, {phase: schedule(graph, phase) for phase in Phase}


@pytest.mark.parametrize("placement", PLACEMENTS, ids=lambda placement: str(list(placement.values())))
@settings(max_examples=2)
@given(
    make_model=st.sampled_from([Wide, Awkward]),
    world_size=st.integers(1, 4),
    precision=st.sampled_from(["bf16", "fp32"]),
    prefetch_depth=st.sampled_from([2, 0, 1, 5]),
    persistence_threshold=st.sampled_from([0, 101]),
    order=st.sampled_from(ORDERS),
)
def test_every_lowered_step_is_free_of_races(placement, order, **options):
    graph, schedules = lowered(**placement, **options)
    check_races(graph, schedules)
    check_races(graph, schedules, order)


@contextlib.contextmanager
def without(items, item):
    items.remove(item)
    yield
    items.append(item)


def is_implied(plan, position, earlier):
    """Whether other waits give the same order."""
    order, latest = nx.DiGraph(), {}
    for index, step in enumerate(plan.instructions):
        order.add_node(index)
        order.add_edges_from((source, index) for source in [*step.waits, *latest.get(step.stream, [])])
        latest[step.stream] = [index]
    return nx.has_path(order, earlier, position)


@pytest.mark.parametrize("placement", [PLACEMENTS[i] for i in (0, 1, 5, 7, 8, -1)], ids=lambda p: str(list(p.values())))
def test_deleting_any_one_wait_is_caught(placement):
    graph, schedules = lowered(Wide, precision="bf16", **placement)
    missed, deleted = [], 0
    for plan in schedules.values():
        for position, step in enumerate(plan.instructions):
            for earlier in list(step.waits):
                with without(step.waits, earlier), contextlib.suppress(RaceError):
                    assert not is_implied(plan, position, earlier)
                    deleted += 1
                    check_races(graph, {plan.phase: plan}, [plan.phase])
                    missed.append((plan.phase, step.node, plan.instructions[earlier].node))
    assert deleted > 5 and missed == []


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_deleting_a_wait_for_the_last_steps_gather_is_caught(offload):
    graph, schedules = lowered(Wide, stage=2, precision="bf16", offload_optimizer=offload)
    # Backward's are for weights that its forward has waited for.
    steps = [step for phase in (Phase.FORWARD, Phase.UPDATE) for step in schedules[phase].instructions]
    steps = [step for step in steps if step.awaited_weights]
    assert len(steps) >= 8
    for step in steps:
        with without(step.awaited_weights, step.awaited_weights[0]), pytest.raises(RaceError, match="gather stream"):
            check_races(graph, schedules)


def test_buffers_that_share_an_address_are_caught():
    graph, schedules = lowered(Wide, stage=3)
    forward = schedules[Phase.FORWARD]
    forward.offsets = dict.fromkeys(forward.offsets, 0)
    with pytest.raises(RaceError, match="at the address of"):
        check_races(graph, schedules)


def test_gathers_overlap_compute():
    """Safety is easy with a wait after every gather. Here compute is shown not to wait for the latest one."""
    _, schedules = lowered(Wide, stage=3)
    steps = schedules[Phase.FORWARD].instructions
    gathers = [i for i, step in enumerate(steps) if step.node is not None and step.node.target is ops.all_gather]
    position, step = next((i, step) for i, step in enumerate(steps) if step.waits and step.stream == "compute")
    assert step.waits == gathers[:1] and gathers[1] < position
    _, schedules = lowered(Wide, stage=1)
    update = schedules[Phase.UPDATE].instructions
    assert not update[-1].waits
    assert all(step.carries == value_of(step.node).bucket for step in update if step.stream == "gather")
