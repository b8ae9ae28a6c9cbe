"""The checks on the log find what they are for, in a few lines of plain torch."""

import pytest
import torch
import torch.distributed as dist

from tests.cuda.jobs import rank_0_of
from tests.cuda.log import logged
from tests.cuda.races import races, unordered_collectives
from zfx.runtime.kernels import Table, kernels_for


def ones():
    return torch.ones(1024, device="cuda")


def by_torch(x):
    x.add_(1)


def by_a_copy(x):
    torch.empty(1024, pin_memory=True).copy_(x, non_blocking=True)


def by_zfx(x):
    kernels_for(x.device).combine(Table([(8, 512, 0)]), x, torch.empty(8, device="cuda"))


def by_nccl(x):
    dist.all_reduce(x)


@pytest.mark.parametrize("use", [by_torch, by_a_copy, by_zfx, by_nccl])
@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_event_is_a_race(use, waits):
    side = torch.cuda.Stream()
    with rank_0_of(2), logged(operands=True) as log:
        x = ones()
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            use(x)
    assert bool(races(log)) != waits


@pytest.mark.parametrize("holds", [True, False])
def test_the_allocators_reuse_of_memory_in_use_is_a_race(holds):
    side = torch.cuda.Stream()
    with logged(operands=True) as log:
        x = ones()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if holds:
            x.record_stream(side)
        del x
        ones()
    assert bool(races(log)) != holds


@pytest.mark.parametrize("waits", [True, False])
def test_the_hosts_read_during_a_copy_is_a_race(waits):
    with logged(operands=True) as log:
        ones().to("cpu", non_blocking=not waits).sum()
    assert bool(races(log)) != waits and bool(log.of("sync")) == waits


@pytest.mark.parametrize("waits", [True, False])
def test_communicators_that_nothing_orders_are_found(waits):
    with rank_0_of(2):
        other, side = dist.new_group([0, 1]), torch.cuda.Stream()
        with logged() as log:
            dist.all_reduce(ones())
            if waits:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                dist.all_reduce(ones(), group=other)
    assert bool(unordered_collectives(log)) != waits


def test_a_tensor_without_memory_is_a_null_pointer():
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    x, weight = ones().view(32, 32), ones()[:32]
    weight.untyped_storage().resize_(0)
    with logged() as log:
        LigerRMSNormFunction.apply(x, x[0], 1e-6)
    assert log.launches("rms_norm") and not log.null_pointers()
    with logged() as log:
        LigerRMSNormFunction.apply(x, weight, 1e-6)
    assert len(log.null_pointers()) == 1
