"""The small messages between hosts by which ranks agree, and what happens when a rank can't go on with them."""

import contextlib
import functools
import itertools
import re
import time
from collections.abc import Callable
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
RADIX = 8
Row = list[int]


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
    """In a round each rank gives a row of numbers, and all learn what `merge` makes of them.

    In each hop a rank tells up to 7 others what it knows so far, at 8 times the distances of the hop before. So a
    round takes log8(N) hops, and `merge` may see a row more than once.
    """

    def __init__(self, group: Any, numbers: int, merge: Callable[[list[Row]], Row]) -> None:
        self.group, self.merge = group, merge
        self.count = 0
        self.hops = hops(group.size())
        with torch.inference_mode(False):
            table = torch.zeros(RADIX, numbers + 1, dtype=torch.int64, device="cpu")
            self._rows, self._table = list(table), table.numpy()
        self._failure = Failure()
        self._waiter = ThreadStream("rounds", self._failure, torch.device("cpu"))
        self._waiter.submit(lambda: None)
        self._rest: Callable[[], None] | None = None

    def start(self, row: Row, timeout: timedelta) -> None:
        """The round goes on by itself."""
        self.count += 1
        self._table[0] = (*row, self.count)
        self._rest = functools.partial(self._complete, self._post(self.hops[0]), timeout)
        if len(self.hops) > 1:
            self._hand_over()

    def result(self) -> Row:
        if (rest := self._rest) is not None and self._arrive_soon():
            self._rest = None
            rest()
        else:  # No signal interrupts gloo's wait.
            self._hand_over()
            if (event := self._waiter.record()) is not None:
                event.synchronize()
            self._failure.check()
        return self._table[0, :-1].tolist()

    def _hand_over(self) -> None:
        if self._rest is not None:
            self._waiter.submit(self._rest)
            self._rest = None

    def _post(self, distances: range) -> list[Any]:
        """gloo's own collectives are rings, and pass through a worker thread."""
        rank, size = self.group.rank(), self.group.size()
        works = [self.group.recv([row], (rank - far) % size, 0) for row, far in zip(self._rows[1:], distances)]  # noqa: B905
        return works + [self.group.send([self._rows[0]], (rank + far) % size, 0) for far in distances]

    def _complete(self, works: list[Any], timeout: timedelta) -> None:
        for number, distances in enumerate(self.hops):
            for work in self._post(distances) if number else works:
                work.wait(timeout)
            self._table[0, :-1] = self.merge(self._table[: len(distances) + 1, :-1].tolist())

    def _arrive_soon(self) -> bool:
        """gloo's direct messages don't say whether they are complete, but each ends in the number of its round."""
        deadline = time.monotonic() + _SECONDS_TO_POLL
        while min(self._table[: len(self.hops[0]) + 1, -1].tolist()) < self.count:
            if time.monotonic() > deadline:
                return False
            time.sleep(0)
        return True


def hops(ranks: int) -> list[range]:
    """For each hop, how far away the ranks are that it reaches."""
    strides = itertools.takewhile(lambda stride: stride < ranks, (RADIX**power for power in itertools.count()))
    return [range(stride, min(stride * RADIX, ranks), stride) for stride in strides]
