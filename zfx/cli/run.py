"""`zfx run`: the flags of DeepSpeed's launcher, on torchrun."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from zfx.cli.launch import resources
from zfx.cli.launch.job import Job
from zfx.cli.launch.resources import Hosts
from zfx.errors import OptionError
from zfx.integrations.deepspeed import stand_in

_DEFAULT_PORT = 29500


def configure(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, summary: str, *others: str, to: Any = parser, **details: Any) -> None:
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        to.add_argument(*(f"--{spelling}" for spelling in spellings), *others, help=summary, **details)

    parser.usage = "zfx run [flags] script.py [the script's arguments]"
    devices = parser.add_mutually_exclusive_group()
    ranks = "ranks on this node (default: one for each GPU, or 1 on the CPU)"
    flag("num_gpus", ranks, "--num_accelerators", to=devices, type=_count, metavar="N")
    flag("include", "devices to use, as in localhost:0,2 or worker-0@worker-1:0,1", "-i", to=devices, metavar="SLOTS")
    flag("exclude", "devices to leave out, written as for --include", "-e", to=devices, metavar="SLOTS")
    flag("num_nodes", "nodes in the job; run the command on each", type=_count, metavar="N")
    flag("node_rank", "this node's number, from 0", type=int, metavar="N")
    flag("master_addr", "node 0's address", metavar="HOST")
    flag("master_port", f"its port (default: a free one; {_DEFAULT_PORT} for several nodes)", type=int, metavar="PORT")
    flag("hostfile", "lines of 'HOST slots=N'; without --node_rank, prints each node's command", "-H", metavar="FILE")
    flag("no_ssh", "accepted for DeepSpeed's sake: zfx never uses ssh", action="store_true")
    flag("bind_cores_to_rank", "give each rank an equal share of the cores", action="store_true")
    flag("bind_core_list", "the cores to share out, as in 0-15,32-47", metavar="CORES")
    flag("no_local_rank", "don't pass --local_rank=N to the script", action="store_true")
    flag("as_deepspeed", "the script's `import deepspeed` gets zfx", action="store_true")
    flag("module", "the script is a module's name, as for python -m", "-m", action="store_true")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    if arguments.script[:1] == ["--"]:
        del arguments.script[0]
    if not arguments.script:
        raise OptionError("name the script to run, as in: zfx run --num_gpus=2 train.py")
    if arguments.hostfile:
        hosts = _chosen_hosts(arguments)
        names = list(hosts)
        arguments.num_nodes, arguments.master_addr = len(names), arguments.master_addr or names[0]
        if arguments.node_rank is None and not (len(names) == 1 and resources.is_this_host(names[0])):
            for node_rank, host in enumerate(names):
                print(f"# on {host}\n{shlex.join(_node_command(arguments, node_rank, hosts[host]))}", flush=True)
            raise OptionError("nothing was started, since zfx doesn't log in to hosts. Run each command on its host.")
        slots = hosts[names[_node_rank(arguments)]]
        arguments.exclude = None
        arguments.num_gpus, arguments.include = _as_flags(slots)
    job = plan_job(arguments)

    from zfx.cli.launch.supervisor import launch  # Loads torchrun, which --help and a bad flag don't need.

    return launch(job)


def plan_job(arguments: argparse.Namespace) -> Job:
    if not arguments.module and not Path(arguments.script[0]).exists():
        raise OptionError(f"there is no script {arguments.script[0]}. Check its path, or pass --module for a module.")
    nodes, node_rank = arguments.num_nodes or 1, _node_rank(arguments)
    if nodes > 1 and not arguments.master_addr:
        raise OptionError("several nodes need --master_addr, the address of node 0.")
    if arguments.master_port is not None and not 0 < arguments.master_port < 2**16:
        raise OptionError(f"--master_port is {arguments.master_port}. Choose one from 1 to 65535.")
    ranks, environment = _local_devices(arguments)
    cores = resources.usable_cores(arguments.bind_core_list)
    if "OMP_NUM_THREADS" not in os.environ:  # torchrun's choice of 1 would starve CPU ranks and the offloaded update.
        environment["OMP_NUM_THREADS"] = str(max(1, len(cores) // ranks))
    if arguments.as_deepspeed:
        environment |= stand_in.environment(os.environ)
    return Job(
        command=arguments.script,
        module=arguments.module,
        pass_local_rank=not arguments.no_local_rank,
        ranks=ranks,
        cores=resources.share_cores(cores, ranks) if arguments.bind_cores_to_rank or arguments.bind_core_list else None,
        environment=environment,
        nodes=nodes,
        node_rank=node_rank,
        master_addr=arguments.master_addr or "127.0.0.1",
        master_port=arguments.master_port or (_DEFAULT_PORT if nodes > 1 else 0),
    )


def _count(text: str) -> int | None:
    if text == "-1":  # DeepSpeed's way to say all.
        return None
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _node_rank(arguments: argparse.Namespace) -> int:
    nodes, node_rank = arguments.num_nodes or 1, arguments.node_rank
    if node_rank is None and nodes > 1:
        raise OptionError(f"several nodes need --node_rank. Run the command on each, with 0 to {nodes - 1}.")
    if not 0 <= (node_rank or 0) < nodes:
        raise OptionError(f"--node_rank is {node_rank}, but --num_nodes is {nodes}. Nodes are numbered from 0.")
    return node_rank or 0


def _slot_filter(arguments: argparse.Namespace) -> tuple[str, Hosts] | None:
    for flag, text in (("--include", arguments.include), ("--exclude", arguments.exclude)):
        if text:
            return flag, resources.parse_filter(flag, text)
    return None


def _local_devices(arguments: argparse.Namespace) -> tuple[int, dict[str, str]]:
    """The number of ranks, and the variables that give them their devices."""
    gpus = resources.visible_gpus()
    if slot_filter := _slot_filter(arguments):
        flag, hosts = slot_filter
        named = {"localhost" if resources.is_this_host(host) else host: slots for host, slots in hosts.items()}
        cpu_slots = (named.get("localhost") if flag == "--include" else None) or ["0"]
        slots = resources.filter_hosts({"localhost": gpus or cpu_slots}, flag, named)["localhost"]
        return len(slots), {"CUDA_VISIBLE_DEVICES": ",".join(slots)} if gpus else {}
    ranks = arguments.num_gpus or len(gpus) or 1
    if gpus and ranks > len(gpus):
        raise OptionError(
            f"{ranks} ranks need as many GPUs, and this node shows {len(gpus)}. "
            "Lower --num_gpus, or set CUDA_VISIBLE_DEVICES= for CPU ranks."
        )
    return ranks, {}


def _chosen_hosts(arguments: argparse.Namespace) -> Hosts:
    hosts = resources.read_hostfile(arguments.hostfile)
    if slot_filter := _slot_filter(arguments):
        hosts = resources.filter_hosts(hosts, *slot_filter)
    if (arguments.num_nodes or 0) > len(hosts):
        raise OptionError(f"--num_nodes is {arguments.num_nodes}, but {arguments.hostfile} offers {len(hosts)}.")
    hosts = dict(list(hosts.items())[: arguments.num_nodes])
    for host, slots in hosts.items():
        if (arguments.num_gpus or 0) > len(slots):
            raise OptionError(f"--num_gpus is {arguments.num_gpus}, but {host} has {len(slots)} slots.")
    return {host: slots[: arguments.num_gpus] for host, slots in hosts.items()}


def _as_flags(slots: list[str]) -> tuple[int | None, str | None]:
    """--num_gpus for a host's first slots, and --include for any others."""
    if slots == [str(slot) for slot in range(len(slots))]:
        return len(slots), None
    return None, f"localhost:{','.join(slots)}"


def _node_command(arguments: argparse.Namespace, node_rank: int, slots: list[str]) -> list[str]:
    values = vars(arguments) | {"node_rank": str(node_rank), "master_port": arguments.master_port or _DEFAULT_PORT}
    values["num_gpus"], values["include"] = _as_flags(slots)
    valued = ("num_nodes", "node_rank", "master_addr", "master_port", "num_gpus", "include", "bind_core_list")
    switches = [
        f"--{name}" for name in ("bind_cores_to_rank", "no_local_rank", "as_deepspeed", "module") if values[name]
    ]
    return [
        "zfx",
        "run",
        *(f"--{name}={values[name]}" for name in valued if values[name]),
        *switches,
        *arguments.script,
    ]
