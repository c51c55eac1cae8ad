"""What is not getting on. The engine's runs wait in queues: one of collectives, and one for each
peer and direction. What holds up the first of a queue holds up the rest, so only it is looked into.
"""

import dataclasses
import time
from collections.abc import Sequence

from ccl.comm.control.report import Wait
from ccl.engine import _engine as native
from ccl.engine._engine import Run


def queue_of(run: Run) -> object:
    return (run.peer, run.is_send) if run.is_message else None


@dataclasses.dataclass(eq=False, slots=True)
class Stall:
    """The first run of a queue, from when it became that, or a transfer with its peers got on."""

    run: Run
    n_moves: int
    since: float
    waits_for: Sequence[int] = ()
    """Empty for a receive from any rank."""
    has_begun: bool = False
    """Some of this message has crossed."""
    n_arrived: int = 0
    """How many of the peer's sends have ever reached this rank."""
    n_warnings: int = 0
    cycle_is_reported: bool = False
    surveyed: Sequence[str] = ()
    """For a receive from any rank: the keys of all ranks' waits, at the last survey."""
    surveyed_at: float = 0.0
    standstill: Sequence[Wait] = ()
    """Those waits, if they were the same the time before."""

    @property
    def number(self) -> int:
        """The collective's number; 0 for a send or a receive."""
        return 0 if self.run.is_message else self.run.number

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.since


class Stalls:
    """One rank's, by queue. The control thread reads them, so a tick replaces the table whole."""

    def __init__(self) -> None:
        self.table: dict[object, Stall] = {}

    def live(self) -> list[Stall]:
        return [stall for stall in self.table.values() if stall.run.state == native.RUN_PENDING]

    def behind(self, run: Run) -> Stall | None:
        """The stall of the run's queue. A message has a tag of its own, so it stands in."""
        stall = self.table.get(queue_of(run))
        if stall is None or stall.run.state != native.RUN_PENDING:
            return None
        return dataclasses.replace(stall, run=run) if run.is_message else stall

    def waits_for(self) -> list[int]:
        return sorted({rank for stall in self.live() for rank in stall.waits_for})

    def longest_s(self) -> float | None:
        return max((stall.age_s for stall in self.live()), default=None)
