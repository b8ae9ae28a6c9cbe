"""What to start on this node, and how it may end."""

import signal
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Job:
    command: list[str]
    module: bool
    pass_local_rank: bool
    ranks: int
    cores: list[list[int]] | None
    environment: dict[str, str]
    nodes: int
    node_rank: int
    master_addr: str
    master_port: int  # 0 picks a free one.


class Failure(NamedTuple):
    """The smallest is the cause. An interruption or a sudden death has time 0: the errors elsewhere follow from it."""

    time: float
    status: int
    report: str


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
