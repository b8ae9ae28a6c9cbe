"""The choice of gloo's interface. tests/cuda/test_hosts.py connects two hosts through it."""

import os
from unittest import mock

import pytest

from zfx.runtime.comm import network

NAMES = ["lo", "docker0", "eth10", "eth1", "ib0"]


@pytest.mark.parametrize(
    ("names", "rule", "chosen"),
    [
        (NAMES, None, "ib0"),
        (NAMES[:-1], None, "eth10"),
        (NAMES[:2], None, None),
        (NAMES, "ens,eth1", "eth10"),
        (NAMES, "=eth1", "eth1"),
        (NAMES, "^lo,docker,eth", "ib0"),
        (NAMES, "^=lo,docker", "docker0"),
    ],
)
def test_rules_mean_what_they_do_to_nccl(names, rule, chosen):
    assert network.preferred(names, rule) == chosen


@pytest.mark.parametrize(
    ("variables", "has_name", "chosen"),
    [
        ({}, False, "ib0"),
        ({}, True, None),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, True, "eth1"),
        ({"GLOO_SOCKET_IFNAME": "eth10"}, False, "eth10"),
        ({"LOCAL_WORLD_SIZE": "4"}, False, None),
    ],
)
def test_gloos_own_choice_stays_where_it_works(variables, has_name, chosen):
    host = mock.patch.multiple(network, _interfaces=lambda: NAMES, _has_reachable_name=lambda: has_name)
    with host, mock.patch.dict(os.environ, variables, clear=True):
        network.choose_interface(4)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen
