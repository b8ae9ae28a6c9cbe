"""Checks a log of the stub driver for work that nothing orders, however far each stream lags.

zfx/lowering/races.py proves this of a schedule. Here the streams, events and addresses are those that torch and NCCL
were really given, so scratch buffers, eager code and the caching allocator's reuse of memory are covered too.
"""

import collections

from tests.cuda.log import LAUNCHES

PAGE = 1 << 14


def with_clocks(log):
    """Each piece of work, and for each stream how much of its work is sure to be over when that piece ends.

    The host's threads count as one.
    """
    streams, events, host = collections.defaultdict(collections.Counter), {}, collections.Counter()
    for entry in log:
        if entry.kind == "host":
            yield entry, host.copy()
        elif entry.kind == "sync" and entry.event is not None:
            host |= events.get(entry.event, collections.Counter())
        elif entry.kind == "sync":
            for clock in streams.values() if entry.stream is None else [streams[entry.stream]]:
                host |= clock
        else:
            clock = streams[entry.stream]
            clock |= host
            if entry.kind == "record":
                events[entry.event] = clock.copy()
            elif entry.kind == "wait":
                clock |= events.get(entry.event, collections.Counter())
            elif entry.kind in LAUNCHES:
                clock[entry.stream] += 1
                yield entry, clock.copy()


def races(log):
    found, history = [], collections.defaultdict(dict)
    for entry, clock in with_clocks(log):
        touches = [(*each, False) for each in entry.reads] + [(*each, True) for each in entry.writes]
        for start, size, writes in (touch for touch in touches if touch[1]):
            for page in range(start // PAGE, (start + size - 1) // PAGE + 1):
                for (first, length, wrote, stream), (time, earlier) in history[page].items():
                    if clock[stream] < time and (writes or wrote) and first < start + size and start < first + length:
                        found.append(f"{entry} races with {earlier}")
                if entry.stream is not None:  # The host's work is over once it is in the log.
                    history[page][start, size, writes, entry.stream] = clock[entry.stream], entry
    return list(dict.fromkeys(found))


def unordered_collectives(log):
    """Kernels of two communicators that ranks may start in different orders, where each can block the other."""
    found, latest = [], {}
    for entry, clock in with_clocks(log):
        if entry.kind == "collective":
            found += [
                f"{entry} may overtake {earlier}"
                for communicator, (time, earlier) in latest.items()
                if communicator != entry.communicator and clock[earlier.stream] < time
            ]
            latest[entry.communicator] = clock[entry.stream], entry
    return list(dict.fromkeys(found))
