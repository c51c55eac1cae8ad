"""What a rank tells the others of itself, when a wait has gone slow and when it leaves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec


class PastCall(NamedTuple):
    number: int
    hash: int
    text: str
    site: str
    method: str
    peer: int
    """For a send."""
    agreed: str = ""
    """The text without what may differ between ranks, if a ragged call has any such."""
    row_shape: str = ""
    """Of x, in a call that joins or cuts rows."""


class Wait(NamedTuple):
    """One link of a wait-for chain."""

    key: str
    """The same for as long as this wait goes without progress."""
    line: str
    thread: str
    callers: Sequence[str]
    """The other threads of its process that may make calls."""
    has_daemons: bool


class Report(NamedTuple):
    """One rank's account of one communicator. It travels as a list."""

    n_collectives: int = 0
    collectives: Sequence[PastCall] = ()
    """The latest, up to the one that was asked about."""
    sends: Sequence[PastCall] = ()
    """Its latest to the asker, or in a farewell to anybody. Each has its tag for a number."""
    last_call: str = ""
    is_waiting: bool = False
    waits_for: Sequence[int] = ()
    chain: Sequence[Wait] = ()
    is_closing: bool = False
    remark: str = ""
    """The exception that it closed on, if any."""
    is_presumed: bool = False
    """No account at all: the rank had gone before this one first called it."""
    position: str = ""
    """Where its program is now; given only to a rank that is about to complain."""
    n_sends: int = 0
    """To the asker, in all."""
    wanted_tags: Sequence[int] | None = None
    """Of its pending receives that the asker could meet; None if they are too many to tell."""
    message_peers: Sequence[int] = ()
    """In a farewell, the ranks to which it has opened the link for sends and receives."""
    shrinks: Sequence[Any] = ()
    """In a farewell, the outcomes of its latest shrinks."""

    @classmethod
    def unpack(cls, data: Any, size: int) -> "Report":
        """Raises ValueError for anything but a report from one of `size` ranks."""
        report: Report = msgspec.convert(data, cls)
        if not all(0 <= rank < size for rank in report.waits_for):
            raise ValueError("the report names a rank that does not exist")
        return report

    def call(self, number: int) -> PastCall | None:
        return next((call for call in self.collectives if call.number == number), None)

    def sends_to(self, rank: int) -> list[PastCall]:
        return [send for send in self.sends if send.peer == rank]
