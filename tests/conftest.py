import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks
from zfx import progress
from zfx.capture import ledger

ledger.FREE_CALLS, progress.FIRST_NOTICE = 10**9, 3600.0  # as in tests/preload.py
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("long", settings.get_profile("seeded"), max_examples=4000)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:  # Workers share the cores, and idle threads spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, *args)`, on a group that all tests share."""
    groups = {}
    yield lambda size: groups.setdefault(size, Ranks(size))
    for group in groups.values():
        group.stop()


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all that was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch finds none")
