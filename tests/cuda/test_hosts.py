"""Two real ranks on two hosts, with real gloo between them."""

import os
import subprocess
import sys

import pytest

# With a PID namespace, no rank outlives a time-out.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child"]
CASES = ["NCCL only", "started by zfx", "wrong interface"]


@pytest.fixture(scope="module")
def outcomes():
    if subprocess.run([*ISOLATED, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("needs namespaces and veth, to make two hosts")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    command = [*ISOLATED, sys.executable, "-m", "tests.cuda.two_hosts", *CASES]
    lines = subprocess.check_output(command, env=environment, text=True, timeout=240).splitlines()
    return {case: [line.partition(": ")[2] for line in lines if line.startswith(case)] for case in CASES}


@pytest.mark.parametrize("case", CASES[:2])
def test_hosts_named_for_loopback_connect_and_clip_offloaded_gradients(outcomes, case):
    assert outcomes[case] == [f"{72**-0.5:.3f}"] * 2


def test_ranks_that_gloo_cannot_connect_say_what_to_set(outcomes):
    assert ["set GLOO_SOCKET_IFNAME" in outcome for outcome in outcomes["wrong interface"]] == [True, True]
