"""How ranks stay in step: before communicating, they tell each other what they are about to do.

When all are about to run the same schedule, one small message covers a whole phase. Otherwise they take turns, one
collective at a time, and a rank that doesn't need a collective serves it: it gives its shard to a gather, and zeros to
a reduction. So ranks may take different paths through a model. What can't be served is an error on every rank.
The messages travel between hosts, and never wait for a device.

The user's code may enter collectives of its own, where a rank serves nobody. So a rank leaves a `Span`, such as a
forward or a backward, only after a round in which no rank asked for more: each was done, or all announced the same
schedule as their last.
"""

import contextlib
import hashlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from zfx.errors import CollectiveError
from zfx.runtime import interrupts
from zfx.runtime.comm.rounds import Rounds, hang_up, lost_contact

SECONDS_OF_SKEW = 2.0
"""How much later than one rank another may get the same signal."""
SECONDS_TO_MEET = 20.0
"""How long an interrupted rank waits for the others, beyond the time of its longest span."""


class Kind(IntEnum):
    SCHEDULE = 0
    REFRESH = 1
    GATHER = 2
    GATHER_FOR_BACKWARD = 3
    REDUCE = 4
    REDUCE_HELD = 5
    DONE = 6
    TOGETHER = 7


class End(IntEnum):
    """Where a rank is done. Those that are further on stay, since the others have yet to get there."""

    INNER_BACKWARD = 0
    FORWARD = 1
    BACKWARD = 2


class OutOfStepError(CollectiveError):
    """Raised on all ranks at once, before any has begun its call. So their state is whole."""


class Request(NamedTuple):
    kind: int
    model: int = 0
    bucket: int = 0
    digest: int = 0

    def urgency(self) -> tuple[int, ...]:
        """Whoever is furthest behind goes first, so that ranks fall into step again."""
        if Kind.GATHER_FOR_BACKWARD <= self.kind <= Kind.REDUCE_HELD:
            return Kind.GATHER_FOR_BACKWARD, -self.model, -self.bucket, self.kind
        return self.kind, self.model, self.bucket


class Server(Protocol):
    def serve(self, request: Request) -> None: ...


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Span:
    """A stretch in which ranks may need each other's help. It begins when it is made, and holds signals back."""

    def __init__(self, sync: "RankSync", end: End, doing: str, collective: bool) -> None:
        self.sync, self.end, self.doing = sync, end, doing
        self.collective = collective
        """Whether all ranks enter it. If not, it ends in silence unless a round has shown that they differ."""
        self.hold = interrupts.Hold()
        self.began = time.monotonic()
        sync.diverged &= bool(sync.spans)
        sync.is_settled = False
        sync.spans.append(self)

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.hold:
            self.leave(error)

    def leave(self, error: BaseException | None = None) -> None:
        """Returns once no rank needs this one's help. Signals are still held."""
        sync = self.sync
        sync.spans.remove(self)
        sync.longest_span = max(sync.longest_span, time.monotonic() - self.began)
        if error is not None and interrupts.was_forced(error):
            sync.give_up(error)
        if sync.fault is not None or isinstance(error, OutOfStepError):
            return
        if not any(outer.collective for outer in sync.spans):
            if (self.collective or sync.diverged) and not sync.is_settled:
                sync.done(self.end, self.doing)
        elif self.collective and self.end is End.BACKWARD:  # Its gradients must be complete now.
            sync.done(End.INNER_BACKWARD, self.doing)


class RankSync:
    def __init__(self, group: Any, other_gloo_groups: Sequence[Any] = ()) -> None:
        self.group, self._gloo_groups = group, (group, *other_gloo_groups)
        self.size = 1 if group is None else group.size()
        self.servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self.timeout = timedelta(minutes=30)
        """gloo's direct messages ignore a timeout that is set on their group later."""
        self.spans: list[Span] = []
        self.longest_span = 0.0
        self.diverged = False
        """Whether the ranks have asked for different things since they last met."""
        self.is_settled = False
        """Whether in the latest round all ranks announced the same schedule as the last of their span."""
        self.fault: str | None = None
        """Why this rank has left the others for good."""
        self._models = 0
        self._rounds = Rounds(group, len(Request._fields) + 1) if group is not None else None

    @property
    def rounds(self) -> int:
        return 0 if self._rounds is None else self._rounds.count

    def register(self, server: Server) -> int:
        self._models += 1
        self.servers[self._models] = server
        return self._models

    def give_up(self, cause: BaseException) -> None:
        """This rank can't do what the others count on. They learn so at once, rather than at their timeout."""
        if self.size > 1 and self.fault is None:
            self.fault = str(cause) or type(cause).__name__
            for group in self._gloo_groups:
                hang_up(group)

    def _check_fault(self, doing: str) -> None:
        if self.fault is not None:
            raise CollectiveError(
                f"This rank has left the others after an earlier error, so it can't go on with {doing}: {self.fault}\n"
                "Start again from the last checkpoint."
            )

    @contextlib.contextmanager
    def _talking(self, doing: str) -> Iterator[None]:
        self._check_fault(doing)
        try:
            yield
        except BaseException as error:
            is_backends = isinstance(error, RuntimeError) and not interrupts.was_forced(error)
            if is_backends:  # Another thread may have given up meanwhile.
                self._check_fault(doing)
            reported = lost_contact(doing, error) if is_backends else error
            self.give_up(reported)
            if reported is error:
                raise
            raise reported from error

    def _round(self, request: Request, last: bool, doing: str, timeout: timedelta) -> tuple[list[Request], bool]:
        """Every rank's request, and whether each is the last of its span."""
        assert self._rounds is not None
        self.is_settled = False
        with self._talking(doing):
            rows = self._rounds.run((*request, last), timeout)
        return [Request(*row[:-1]) for row in rows], all(row[-1] for row in rows)

    def take_turn(self, request: Request, doing: str, last: bool = False) -> bool:
        """Serves other ranks until `request` is next. Gives whether every rank made the very same one.

        With `last`, a forward needs nothing after this schedule. If that holds for all, it saves them a round.
        """
        last = last and [span.end for span in self.spans] == [End.FORWARD]
        while self.size > 1:
            requests, all_last = self._round(request, last, doing, self.timeout)
            if requests.count(request) == self.size:
                self.is_settled = all_last
                break
            self.diverged = True
            winner = min(requests, key=Request.urgency)
            if winner[:3] == request[:3] or winner.kind == request.kind == Kind.SCHEDULE:
                return False
            self._serve(winner)
        return True

    def _serve(self, request: Request) -> None:
        if request.kind not in (Kind.SCHEDULE, Kind.DONE):
            try:
                if request.model not in self.servers:
                    raise CollectiveError("Another rank uses a model that this rank has deleted: keep it on all ranks.")
                self.servers[request.model].serve(request)
            except BaseException as error:
                self.give_up(error)
                raise

    def done(self, end: End, doing: str) -> None:
        self.take_turn(Request(Kind.DONE, bucket=end), f"the end of {doing}")
        self.diverged = False

    def together(self, doing: str, detail: Callable[[], str] = str, *, saves: str = "") -> None:
        """Returns once all ranks are here with the same words. `detail` is asked again after serving others.

        A rank that `saves`, to that path, may have got a signal that is about to bring the others here too.
        """
        if self.size == 1:
            return
        timeout, interrupted = self.timeout, bool(saves) and interrupts.is_handling()
        if interrupted:  # The others may wait for this rank in a collective of the script's.
            timeout = min(timeout, timedelta(seconds=SECONDS_TO_MEET + self.longest_span))
        with interrupts.Hold():
            while True:
                words = doing + detail()
                request = Request(
                    Kind.TOGETHER, bucket=digest(saves, interrupted) if saves else 0, digest=digest(words)
                )
                requests, _ = self._round(request, False, words, timeout)
                if requests.count(request) == self.size:
                    break
                if (winner := min(requests, key=Request.urgency)).kind != Kind.TOGETHER:
                    self._serve(winner)
                    continue
                savers = sum(other.bucket != 0 for other in requests)
                may_follow = not saves or (savers == self.size and not interrupted)
                if savers and self._follow_signal(may_follow, must=not saves, doing=words):
                    continue
                if savers == self.size:
                    break
                calls = "; ".join(f"rank {rank} is in {what}" for rank, what in enumerate(self.exchange(words, words)))
                raise OutOfStepError(f"The ranks are out of step: {calls}. Make the same zfx calls on every rank.")
            self.diverged = False

    def _follow_signal(self, may: bool, must: bool, doing: str) -> bool:
        """Runs the handlers of ranks whose signal came later, while their call has changed nothing yet."""
        signalled = may and not self.spans and interrupts.expect(SECONDS_OF_SKEW)
        answers = self.exchange((signalled, signalled or not must), doing)
        follows = any(got for got, _ in answers) and all(can for _, can in answers)
        if follows and signalled:
            interrupts.deliver()
        return follows

    def exchange(self, value: Any, doing: str) -> list[Any]:
        """Every rank's value. Call it only where all ranks are known to be."""
        values = [value] * self.size
        if self.size > 1:
            with interrupts.Hold(), self._talking(doing), torch.inference_mode(False):
                dist.all_gather_object(values, value, group=self.group)
        return values
