"""Runs a rank on each of two hosts whose names resolve to loopback. Start it in network and UTS namespaces of its own.

Its arguments are the cases. For each, the ranks print how they fared.
"""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys

import torch
import torch.distributed as dist

import zfx.compiler
from zfx.runtime.comm import groups

CLONE_NEWNET = 0x40000000


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def train(case, rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", MASTER_ADDR="10.0.0.1", MASTER_PORT=str(port))
    if case != "started by zfx":
        dist.init_process_group("nccl")
    if case == "wrong interface":
        os.environ["GLOO_SOCKET_IFNAME"], groups.SECONDS_TO_CONNECT = "lo", 2
    try:
        model = zfx.compile(torch.nn.Linear(8, 8), stage=2, offload_optimizer="cpu")
        model(torch.ones(2, 8, device="cuda")).sum().backward()
        for parameter in model.parameters():  # No kernel has made the gradients, but on the host values are real.
            parameter.grad.fill_(0.5)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        outcome = f"{float(model.weight.grad._local_tensor[0, 0]):.3f}"
        zfx.optim.SGD(model.parameters(), lr=0.1).step()
    except zfx.errors.ZfxError as error:
        outcome = str(error)
    os.write(1, f"{case}: {outcome}\n".encode())
    os._exit(0)


def host(rank, linked):
    if rank:
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    linked.wait()
    linked.wait()
    ip("link set lo up", f"address add 10.0.0.{rank + 1}/24 dev eth{rank}", f"link set eth{rank} up")
    for port, case in enumerate(sys.argv[1:], 29500):
        linked.wait()
        process = multiprocessing.get_context("fork").Process(target=train, args=(case, rank, port))
        process.start()
        process.join()


if __name__ == "__main__":
    socket.sethostname("localhost")
    context = multiprocessing.get_context("fork")
    linked = context.Barrier(3, timeout=120)
    hosts = [context.Process(target=host, args=(rank, linked)) for rank in range(2)]
    for each in hosts:
        each.start()
    linked.wait()
    ip(f"link add eth0 type veth peer name eth1 netns {hosts[1].pid}")
    for _ in sys.argv:
        linked.wait()
    for each in hosts:
        each.join()
