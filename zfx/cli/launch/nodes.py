"""What the nodes' launchers tell each other. torchrun alone leaves a node running when another one fails."""

import contextlib
import json
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import DistError, TCPStore

from zfx.cli.launch.agent import SECONDS_TO_STOP
from zfx.cli.launch.job import Failure, Job
from zfx.errors import CollectiveError, OptionError

POLL_SECONDS = 0.2
_SECONDS_TO_MEET = 900
_STOP = "zfx/stop"


class Nodes:
    """Node 0 serves the store. torchrun and the ranks share it, so a job needs one port."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._where = f"{job.master_addr}:{job.master_port}"
        self._lost = False
        try:
            if job.node_rank == 0:
                socket.getaddrinfo(job.master_addr, None)
            else:
                self._await(self._master_listens, f"node 0 at {self._where}")
            self._store = TCPStore(
                job.master_addr,
                job.master_port,
                is_master=job.node_rank == 0,
                timeout=timedelta(seconds=120),
                wait_for_workers=False,
                multi_tenant=True,
            )
        except (DistError, socket.gaierror) as error:
            raise OptionError(
                f"can't meet at {self._where}: {str(error).splitlines()[0]}. Choose another --master_port, "
                "or check that --master_addr is node 0's address."
            ) from None
        self.port = self._store.port

    def meet(self) -> None:
        job, store = self._job, self._store
        try:
            if job.node_rank == 0:
                store.set("zfx/nodes", str(job.nodes))
            if (expected := int(store.get("zfx/nodes"))) != job.nodes:
                raise OptionError(f"node 0 at {self._where} has --num_nodes {expected}, not {job.nodes}.")
            if store.add(f"zfx/joined/{job.node_rank}", 1) > 1:
                raise OptionError(f"node {job.node_rank} has joined already. Give each node its own --node_rank.")
            self._await(lambda: store.check(self._keys("joined")) or store.check([_STOP]), "the other nodes")
        except DistError:
            raise CollectiveError(f"node 0 at {self._where} ended before every node had joined.") from None

    def should_stop(self) -> bool:
        return self._has([_STOP]) or self._lost

    def all_finished(self) -> bool:
        return self._has(self._keys("outcome"))

    def report(self, failure: Failure | None) -> None:
        """Say how this node's ranks ended."""
        with contextlib.suppress(DistError):
            self._store.set(f"zfx/outcome/{self._job.node_rank}", json.dumps(failure))
        if failure is not None:
            self.ask_to_stop()

    def ask_to_stop(self) -> None:
        with contextlib.suppress(DistError):
            self._store.set(_STOP, "")

    def first_failure(self, own: Failure | None, impatient: Callable[[], bool]) -> Failure | None:
        """The cause, from every node that answers in time."""
        failures = [own] if own else []
        self._linger("outcome", SECONDS_TO_STOP + 5, impatient)
        with contextlib.suppress(DistError):
            outcomes = [json.loads(self._store.get(key)) for key in self._keys("outcome") if self._has([key])]
            failures += [Failure(*outcome) for outcome in outcomes if outcome]
            self._store.add(f"zfx/left/{self._job.node_rank}", 1)
        if self._job.node_rank == 0:
            self._linger("left", 5, impatient)
        elif self._lost:
            failures.append(Failure(0, 1, f"node 0 at {self._where} is gone. See its output."))
        return min(failures, default=None)

    def _keys(self, topic: str) -> list[str]:
        return [f"zfx/{topic}/{node}" for node in range(self._job.nodes)]

    def _has(self, keys: list[str]) -> bool:
        try:
            return not self._lost and self._store.check(keys)
        except DistError:
            self._lost = True
            return False

    def _linger(self, topic: str, seconds: float, impatient: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not (self._has(self._keys(topic)) or self._lost or impatient()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _master_listens(self) -> bool:
        try:
            socket.create_connection((self._job.master_addr, self._job.master_port), timeout=5).close()
        except OSError:  # A name may not resolve until its node is up.
            return False
        return True

    def _await(self, ready: Callable[[], bool], what: str) -> None:
        start, announced = time.monotonic(), False
        while not ready():
            waited = time.monotonic() - start
            if waited > _SECONDS_TO_MEET:
                raise CollectiveError(f"waited {_SECONDS_TO_MEET} s for {what}. Run the command on every node.")
            if waited > 2 and not announced:
                print(f"zfx run: waiting for {what}", file=sys.stderr)
                announced = True
            time.sleep(POLL_SECONDS)
