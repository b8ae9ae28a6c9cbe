import argparse
import json
import os
import re
import shlex
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from tests.ranks import CONTEXT
from zfx.cli import main
from zfx.cli import run as command
from zfx.cli.launch import agent

# Most scripts here leave torch out, since importing it is the slow part of starting a rank.
PRELUDE = """
import json, os, signal, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
def say(**facts):
    os.write(1, json.dumps(dict(facts, rank=rank)).encode() + b"\\n")
def meet():
    Path(f"{rank}.new").write_text(str(os.getpid()))
    Path(f"{rank}.new").rename(f"{rank}.pid")
    while len(list(Path().glob("*.pid"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
"""


def launcher(words, folder, log, grace):
    agent.SECONDS_TO_STOP = grace
    os.chdir(folder)
    tempfile.tempdir = str(folder)  # A killed launcher leaves its folder behind.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("OMP_NUM_THREADS", None)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.exit(main(["run", *words]))


class Launch:
    def __init__(self, words, folder, log, grace):
        self.log = log
        self.process = CONTEXT.Process(target=launcher, args=(words, folder, log, grace))
        self.process.start()

    def finish(self):
        self.process.join(90)
        assert self.process.exitcode is not None, "the launcher hung"
        self.errors = self.log.with_suffix(".err").read_text()
        said = map(json.loads, re.findall(r"^\{.*", self.log.with_suffix(".out").read_text(), re.MULTILINE))
        self.said = sorted(said, key=lambda facts: facts["rank"])
        return self.process.exitcode


@pytest.fixture
def start(tmp_path):
    launches = []

    def start(script, *flags, target=("train.py",), grace=agent.SECONDS_TO_STOP):
        if not launches:
            (tmp_path / "train.py").write_text(PRELUDE + script)
        launches.append(Launch([*flags, *target], tmp_path, tmp_path / f"launch{len(launches)}", grace))
        return launches[-1]

    yield start
    for launch in launches:
        launch.process.kill()
        launch.process.join()


def two_nodes(start, script, ranks=(1, 1)):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = ["--num_nodes=2", "--master_addr=127.0.0.1", f"--master_port={free.getsockname()[1]}"]
    return [start(script, *flags, f"--node_rank={node}", f"--num_gpus={ranks[node]}") for node in (1, 0)][::-1]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pids(folder, count):
    eventually(lambda: len(list(folder.glob("*.pid"))) == count)
    return [int(path.read_text()) for path in folder.glob("*.pid")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_script_runs_as_python_would_run_it_with_its_local_rank(start, tmp_path):
    script = "say(argv=sys.argv[1:], name=__name__, path=sys.path[0], torch='torch' in sys.modules)"
    launch = start(script, "--num_gpus", "2", target=["train.py", "--num_gpus=7", "--", "-m", "a b"])
    assert (launch.finish(), launch.errors) == (0, "")
    shared = {"name": "__main__", "path": str(tmp_path), "torch": False}
    assert launch.said == [
        {"rank": rank, "argv": [f"--local_rank={rank}", "--num_gpus=7", "--", "-m", "a b"], **shared} for rank in (0, 1)
    ]


def test_a_module_bound_to_cores_without_local_rank(start):
    cores = sorted(os.sched_getaffinity(0))[:2]
    script = "say(argv=sys.argv[1:], cores=list(os.sched_getaffinity(0)), threads=os.environ['OMP_NUM_THREADS'])"
    flags = [f"--num_gpus={len(cores)}", "--bind_cores_to_rank", f"--bind_core_list={','.join(map(str, cores))}"]
    launch = start(script, *flags, "--no_local_rank", "--module", target=["train"])
    assert launch.finish() == 0
    assert launch.said == [{"rank": n, "argv": [], "cores": [core], "threads": "1"} for n, core in enumerate(cores)]


def test_two_nodes_on_loopback_reduce_together(start):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(10 ** rank)
dist.all_reduce(total)
say(total=total.item())
dist.destroy_process_group()
"""
    nodes = two_nodes(start, script)
    assert [node.finish() for node in nodes] == [0, 0]
    assert [node.said for node in nodes] == [[{"rank": 0, "total": 11}], [{"rank": 1, "total": 11}]]


def test_the_first_error_is_shown_once_and_ends_every_rank(start, tmp_path):
    script = """
import atexit
meet()
if rank == 1:
    atexit.register(lambda: (Path("failed").touch(), time.sleep(600)))
    raise ValueError("the " + "cause")
while rank == 2 or not Path("failed").exists():
    time.sleep(0.01)
raise ConnectionError("a consequence")
"""
    launch = start(script, "--num_gpus=3")
    assert launch.finish() == 1
    assert launch.errors.startswith("zfx run: rank 1 failed:\nTraceback")
    assert launch.errors.count("the cause") == launch.errors.count("Traceback") == launch.errors.count("File ") == 1
    assert "consequence" not in launch.errors
    assert not any(map(is_running, pids(tmp_path, 3)))


@pytest.mark.parametrize(
    ("ending", "status", "report"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
        ("os._exit(7)", 7, "rank 1 exited with status 7"),
        ("sys.exit(3)", 3, "rank 1 failed:\nThe script exited with status 3"),
    ],
)
def test_an_ending_without_a_traceback_is_named(start, ending, status, report):
    launch = start(f"meet()\nif rank == 1: {ending}\ntime.sleep(600)", "--num_gpus=2")
    assert launch.finish() == status
    assert launch.errors.startswith(f"zfx run: {report}")


@pytest.mark.parametrize(("failing", "others"), [(0, "time.sleep(600)"), (2, "time.sleep(600)"), (2, "pass")])
def test_a_failure_on_one_node_ends_the_other_with_the_same_report(start, tmp_path, failing, others):
    script = f"meet()\nif rank == {failing}:\n    time.sleep(0.5)\n    raise ValueError('the ' + 'cause')\n{others}"
    for node in two_nodes(start, script, ranks=(2, 1)):
        assert node.finish() == 1
        assert f"rank {failing} failed" in node.errors
        assert node.errors.count("the cause") == 1
    assert not any(map(is_running, pids(tmp_path, 3)))


def test_ctrl_c_lets_every_rank_clean_up_and_prints_one_line(start, tmp_path):
    script = "try:\n    meet()\n    time.sleep(600)\nfinally:\n    time.sleep(0.5 * rank)\n    say()"
    launch = start(script, "--num_gpus=2")
    ranks = pids(tmp_path, 2)
    os.kill(launch.process.pid, signal.SIGINT)
    assert (launch.finish(), launch.errors) == (130, "zfx run: stopped by SIGINT.\n")
    assert launch.said == [{"rank": 0}, {"rank": 1}]
    assert not any(map(is_running, ranks))


SAVES_ON_SIGTERM = """
import torch, zfx
from zfx.checkpoint import shards
model, write_file = zfx.compile(torch.nn.Linear(2, 2), stage=3), shards.write_file
shards.write_file = lambda *arguments: time.sleep(rank * 4) or write_file(*arguments)
def save(*_):
    zfx.save("saved", model, background=True)
    if rank == 0:
        sys.exit(143)
    zfx.save("saved", model)
signal.signal(signal.SIGTERM, save)
meet()
while True:
    model(torch.ones(2))
"""


def test_a_save_after_sigterm_may_outlast_the_grace_period_and_its_failure_is_shown(start, tmp_path):
    launch = start(SAVES_ON_SIGTERM, "--num_gpus=2", grace=2)
    pids(tmp_path, 2)
    os.kill(launch.process.pid, signal.SIGTERM)
    assert launch.finish() == 143
    assert (tmp_path / "saved/zfx-checkpoint.json").exists()
    assert "Then the save failed on rank 1" in launch.errors


def test_a_second_ctrl_c_kills_ranks_that_ignore_the_first(start, tmp_path):
    launch = start("signal.signal(signal.SIGINT, lambda *_: Path('heard').touch())\nmeet()\ntime.sleep(600)")
    (rank,) = pids(tmp_path, 1)
    os.kill(launch.process.pid, signal.SIGINT)
    eventually((tmp_path / "heard").exists)
    os.kill(launch.process.pid, signal.SIGINT)
    launch.process.join(20)
    assert launch.process.exitcode == 130
    assert not is_running(rank)


def test_a_killed_launcher_takes_every_node_and_rank_with_it(start, tmp_path):
    first, second = two_nodes(start, "meet()\ntime.sleep(600)")
    ranks = pids(tmp_path, 2)
    first.process.kill()
    assert second.finish() == 1
    assert "is gone" in second.errors
    eventually(lambda: not any(map(is_running, ranks)))


def test_a_port_in_use_is_a_clear_error(start):
    with socket.create_server(("", 0)) as taken:
        launch = start("say()", f"--master_port={taken.getsockname()[1]}")
        assert launch.finish() == 1
    assert "Choose another --master_port" in launch.errors
    assert not launch.said


def parse(words):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    return parser.parse_args(words)


@pytest.mark.parametrize(
    ("gpus", "visible", "flags", "ranks", "devices"),
    [
        (0, None, [], 1, None),
        (0, None, ["--include=localhost:2,3,5"], 3, None),
        (4, None, [], 4, None),
        (4, None, ["--num_gpus=-1"], 4, None),
        (4, None, ["--num-gpus=2"], 2, None),
        (4, None, ["--include=localhost:3,1"], 2, "1,3"),
        (4, None, ["--exclude=localhost:0"], 3, "1,2,3"),
        (3, "4,5,6", ["--include=localhost:5,6"], 2, "5,6"),
    ],
)
def test_devices_are_chosen(monkeypatch, gpus, visible, flags, ranks, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    job = command.plan_job(parse([*flags, __file__]))
    assert (job.ranks, job.environment.get("CUDA_VISIBLE_DEVICES")) == (ranks, devices)


def test_a_hostfile_is_answered_with_each_nodes_command(tmp_path, capsys):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# rack 1\r\na slots=2\r\n\r\nb slots=4 # new\r\nc slots=4\r\n")
    assert main(["run", f"--hostfile={tmp_path}/hosts", "--include=b:1,3@a", "--no_local_rank", "t.py", "a b"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[::2] == ["# on a", "# on b"]
    first, second = (parse(shlex.split(line)[2:]) for line in lines[1::2])
    assert (first.node_rank, first.num_gpus, second.node_rank, second.include) == (0, 2, 1, "localhost:1,3")
    for node in (first, second):
        assert (node.num_nodes, node.master_addr, node.no_local_rank, node.script) == (2, "a", True, ["t.py", "a b"])


def test_a_hostfile_of_this_host_just_runs(start, tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launch = start("say()", "--hostfile=hosts")
    assert (launch.finish(), launch.said) == (0, [{"rank": 0}, {"rank": 1}])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name the script"),
        ("absent.py", "no script absent.py"),
        ("--num_gpus=3 t.py", "this node shows 2"),
        ("--num_nodes=2 t.py", "need --node_rank"),
        ("--num_nodes=2 --node_rank=1 t.py", "need --master_addr"),
        ("--node_rank=1 t.py", "numbered from 0"),
        ("--master_port=70000 t.py", "1 to 65535"),
        ("--include=localhost:2 t.py", "slot 2 of localhost"),
        ("--include=localhost:x t.py", "not of the form"),
        ("--include=elsewhere t.py", "names elsewhere"),
        ("--exclude=localhost t.py", "leaves no device"),
        ("--bind_core_list=3-1 t.py", "not of the form"),
        ("--bind_core_list=99999 t.py", "core 99999"),
        ("--hostfile=absent t.py", "can't read the hostfile"),
        ("--hostfile=bad t.py", "bad, line 2"),
        ("--hostfile=good --num_nodes=2 t.py", "offers 1"),
        ("--hostfile=good --num_gpus=3 t.py", "has 2 slots"),
    ],
)
def test_bad_flags_are_explained(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, text in {"t.py": "", "good": "a slots=2", "bad": "a slots=2\nb 2"}.items():
        Path(name).write_text(text)
    assert main(["run", *words.split()]) == 1
    assert message in capsys.readouterr().err
