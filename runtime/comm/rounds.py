"""The small messages between hosts by which ranks agree, and what happens when a rank can't go on with them."""

import contextlib
import re
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zfx.errors import CollectiveError, ZfxError
from zfx.runtime.device.streams import Failure, ThreadStream

# Backends raise the same types for a peer that is gone as for a fault of this rank.
_PEER_IS_GONE = re.compile(
    r"gloo/transport|pair closure|Connection (closed|reset|refused)|Broken pipe|Timed out waiting|Operation timed out"
    r"|ncclRemoteError|remote process exited|communicator was aborted|collective operation timeout"
)
_SECONDS_TO_POLL = 1e-3
_UNUSED_TAG = 1 << 30


def lost_contact(doing: str, error: BaseException) -> BaseException:
    """What to raise for an error in communicating. It blames the other ranks only if the backend does."""
    if isinstance(error, ZfxError | torch.OutOfMemoryError):
        return error
    if not isinstance(error, dist.DistNetworkError) and not _PEER_IS_GONE.search(str(error)):
        return ZfxError(f"This rank failed in {doing}: {error}")
    return CollectiveError(
        f"Lost contact with the other ranks in {doing}. One of them has failed, exited, or is waiting elsewhere: "
        f"look for its error. If it is only slow, raise `timeout` in zfx.compile. ({str(error).splitlines()[0]})"
    )


def hang_up(group: Any) -> None:
    """Ends every wait on a gloo group, here and on the other ranks: gloo closes all its connections on a timeout."""
    with torch.inference_mode(False):
        nothing = torch.zeros(1, device="cpu")
    for peer in set(range(group.size())) - {group.rank()}:  # A connection that is closed already can't time out.
        with contextlib.suppress(RuntimeError):
            group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Rounds:
    """In a round, each rank tells all others a few numbers."""

    def __init__(self, group: Any, numbers: int) -> None:
        self.group, self.rank = group, group.rank()
        self.count = 0
        self._peers = [peer for peer in range(group.size()) if peer != self.rank]
        with torch.inference_mode(False):
            table = torch.zeros(group.size(), numbers + 1, dtype=torch.int64, device="cpu")
            self._rows, self._table = list(table), table.numpy()
        self._failure = Failure()
        self._waiter = ThreadStream("rounds", self._failure, torch.device("cpu"))
        self._waiter.submit(lambda: None)

    def run(self, numbers: Sequence[int], timeout: timedelta) -> list[list[int]]:
        self.count += 1
        self._table[self.rank] = (*numbers, self.count)
        own = self._rows[self.rank]
        if len(self._rows) <= 8:  # Direct messages skip the hop to gloo's worker thread.
            works = [self.group.recv([self._rows[peer]], peer, 0) for peer in self._peers]
            works += [self.group.send([own], peer, 0) for peer in self._peers]
        else:
            works = [self.group.allgather([self._rows], [own.clone()])]

        def wait() -> None:
            for work in works:
                work.wait(timeout)

        if self._arrive_soon():
            wait()
        else:  # No signal interrupts gloo's wait.
            self._waiter.submit(wait)
            if (event := self._waiter.record()) is not None:
                event.synchronize()
            self._failure.check()
        return self._table[:, :-1].tolist()

    def _arrive_soon(self) -> bool:
        """gloo's direct messages don't say whether they are complete, but each ends in the number of its round."""
        deadline = time.monotonic() + _SECONDS_TO_POLL
        while min(self._table[:, -1].tolist()) < self.count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0)
        return True
