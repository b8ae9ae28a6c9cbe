"""Runs a job on this node until it ends, fails anywhere, or is interrupted."""

import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from zfx.cli.launch.agent import Agent
from zfx.cli.launch.job import Failure, Job, signal_name
from zfx.cli.launch.nodes import POLL_SECONDS, Nodes


def launch(job: Job) -> int:
    """Returns the exit status. This takes over the process's signals and logging."""
    os.environ.update(job.environment)
    if "LOGLEVEL" not in os.environ:  # torchrun's own switch.
        logging.disable(logging.CRITICAL)
    nodes = Nodes(job)
    nodes.meet()
    signals = _record_signals()
    with tempfile.TemporaryDirectory(prefix="zfx-run-", ignore_cleanup_errors=True) as folder:
        agent = Agent(job, nodes.port, Path(folder))
        agent.start()
        failure = _supervise(job, agent, nodes, signals)
    if failure is not None:
        print(f"zfx run: {failure.report}", file=sys.stderr, flush=True)
    status = failure.status if failure else 0
    if agent.is_alive():
        os._exit(status)  # It waits for a node that has left, and would abort the interpreter's shutdown.
    return status


def _record_signals() -> list[int]:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, lambda number, _: received.append(number))
    return received


def _supervise(job: Job, agent: Agent, nodes: Nodes, signals: list[int]) -> Failure | None:
    def impatient() -> bool:
        return signals.count(signal.SIGINT) > 1

    def interruption() -> Failure | None:
        where = f" on node {job.node_rank}" if job.nodes > 1 else ""
        if not signals:
            return None
        return Failure(0, 128 + signals[0], f"stopped by {signal_name(signals[0])}{where}.{agent.failed_save()}")

    while agent.is_alive() and not signals and not nodes.should_stop():
        agent.join(POLL_SECONDS)
    if agent.is_alive():
        nodes.ask_to_stop()
        agent.stop(signals[0] if signals else signal.SIGTERM, impatient)
    failure = interruption() or agent.first_failure()
    nodes.report(failure)
    while not (nodes.all_finished() or nodes.should_stop()):
        time.sleep(POLL_SECONDS)
        if failure := interruption():
            nodes.report(failure)
    return nodes.first_failure(failure, impatient)
