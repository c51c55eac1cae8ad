"""What a rank hears from the others outside its links: messages, failures, farewells and deaths.

Each rank watches a few neighbours on the ring and some further off, and every rank that it links
to or waits for. A failure spreads from watcher to watcher, ahead of any farewell or end-of-file on
the same connection. So each rank learns the cause first, and never blames the messenger.

A farewell reaches only those who were watching. So a stranger that has gone when we first call may
have left in good order: had it died, its neighbours would say so.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ccl.abort import POLL_INTERVAL_S
from ccl.comm.reports import Report, current_activity, own_report, own_status
from ccl.errors import Error, RankLostError, TransportError, pack_error, unpack_error
from ccl.log import logger

if TYPE_CHECKING:
    from ccl.comm.core import Core

Receiver = Callable[[int, dict[str, Any], list[int]], None]
"""Gets the sender, the message and any descriptors, on the control thread. It must not block."""

_N_NEAR_NEIGHBOURS = 4
_MAX_ERROR_CHARS = 1 << 16
_NEIGHBOURS_WORD_S = 0.5  # How long word of a death may take to come from its neighbours.


class Peers:
    """The handler of one rank's mailbox.

    `lost` and `left` are replaced and never changed, so any thread may go through them.
    """

    def __init__(self, core: "Core") -> None:
        self.watched: set[int] = set()
        self.lost: dict[int, str] = {}
        """The ranks that vanished, and how."""
        self.left: dict[int, Report] = {}
        """The ranks that closed, and their last reports."""
        self.news = threading.Condition()
        """Notified when a rank is lost, leaves or reports."""
        self.on_dialled: Callable[[int, dict[str, Any], socket.socket], None]
        self._core = core
        self._receivers: dict[str, Receiver] = {"failed": self._on_failed}
        self._acquaintances: set[int] = set()  # These would not leave without a farewell to us.
        self._started = False

    def start(self) -> None:
        """Begin to listen and to watch, once the core has its table."""
        core = self._core
        ring, position = core.topology.ring, core.topology.position(core.rank)
        near = range(1, _N_NEAR_NEIGHBOURS + 1)
        distances = {*near, *(1 << n for n in range(core.size.bit_length()))}
        neighbours = {ring[(position + d * way) % core.size] for d in distances for way in (1, -1)}
        self._acquaintances |= neighbours
        core.mailbox.start([member.contact for member in core.members], self)
        self._started = True
        for rank in neighbours:
            self.watch(rank)
        core.abort.listen(self._spread)

    def close(self, remark: str, linger_s: float) -> None:
        """Say farewell, with the last calls and any failure."""
        core = self._core
        core.abort.forget(self._spread)
        farewell = {
            "report": own_report(core, remark=remark) if self._started else None,
            "error": core.abort.error and _pack(core.abort.error),
        }
        core.mailbox.close(farewell, linger_s)

    def on(self, kind: str, receiver: Receiver) -> None:
        self._receivers[kind] = receiver

    def send(self, rank: int, kind: str, fds: Sequence[int] = (), **fields: object) -> None:
        self.watched.add(rank)
        self._core.mailbox.send(rank, {"kind": kind, **fields}, fds)

    def watch(self, rank: int) -> None:
        if rank not in self.watched and rank != self._core.rank:
            self.watched.add(rank)
            self._core.mailbox.watch(rank)

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait for news that makes `condition` true. A failure ends the wait too."""
        deadline = time.monotonic() + timeout_s
        with self.news:
            while not condition():
                if self._core.abort.error or (rest_s := deadline - time.monotonic()) <= 0:
                    return False
                self.news.wait(min(rest_s, POLL_INTERVAL_S))
        return True

    def wait_gone(self, rank: int, timeout_s: float) -> bool:
        return self.wait_until(lambda: rank in self.left or rank in self.lost, timeout_s)

    def departure(self, rank: int, activity: str, report: Report | None = None) -> RankLostError:
        """The error for a rank that closed while this one still needed it."""
        report = report or self.left[rank]
        when = f"after {report.last_call}" if report.last_call else "before its first call"
        if report.is_presumed:
            when = "some time ago"
        verb = "left" if rank in self.left else "is leaving"
        remedy = "Every rank must make the same calls before it closes or exits"
        if report.remark:
            remedy = f"Look at rank {rank}'s output for the cause"
        return RankLostError(
            f"rank {rank} ({self._core.members[rank]}) {verb} {when}{report.remark}, while rank "
            f"{self._core.rank} {activity}. {remedy}",
            [rank],
        )

    # ---- From the control thread ----

    def on_message(self, rank: int, message: dict[str, Any], fds: list[int]) -> None:
        try:
            self.watched.add(rank)
            self._acquaintances.add(rank)
            with self._handling(rank):
                self._receivers[message["kind"]](rank, message, fds)
        finally:
            for fd in fds:
                os.close(fd)

    def on_farewell(self, rank: int, message: dict[str, Any]) -> None:
        report = Report(is_closing=True)
        with self._handling(rank):
            if message["error"]:
                self._on_failed(rank, message, [])
            if message["report"]:
                report = Report.unpack(message["report"], self._core.size)
        self._note_departure(rank, report)

    def on_lost(self, rank: int, reason: str) -> None:
        core = self._core
        if rank in self._acquaintances or core.abort.error:
            self._note_loss(rank, reason)
            return

        def decide() -> None:
            if core.abort.error:
                self._note_loss(rank, reason)
            else:
                self._note_departure(rank, Report(is_closing=True, is_presumed=True))

        core.mailbox.call_later(_NEIGHBOURS_WORD_S, decide)

    def on_trouble(self, rank: int, error: TransportError) -> None:
        self._core.abort.set(error)

    def on_connection(self, rank: int, hello: dict[str, Any], sock: socket.socket) -> None:
        self._acquaintances.add(rank)
        with self._handling(rank):
            self.on_dialled(rank, hello, sock)

    def status(self) -> dict[str, Any]:
        return own_status(self._core)

    @contextlib.contextmanager
    def _handling(self, rank: int) -> Iterator[None]:
        """To drop a message would leave its sender waiting, so fail the communicator instead."""
        try:
            yield
        except Exception as error:
            text = (
                f"rank {self._core.rank} could not act on a control message from rank {rank} "
                f"({error!r}); check that all ranks run the same build of ccl"
            )
            logger.info("%s", text, exc_info=True)
            self._core.abort.set(TransportError(text, [rank]))

    def _note_departure(self, rank: int, report: Report) -> None:
        with self.news:
            self.left = self.left | {rank: report}
            self.news.notify_all()

    def _note_loss(self, rank: int, reason: str) -> None:
        core = self._core
        self.lost = self.lost | {rank: reason}
        core.abort.set(
            RankLostError(
                f"rank {rank} ({core.members[rank]}) was lost: {reason}. Rank {core.rank} noticed "
                f"{current_activity(core)}. Look at rank {rank}'s output for the cause; to go on "
                "without it, call shrink()",
                [rank],
            )
        )
        with self.news:
            self.news.notify_all()

    def _on_failed(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        self._core.abort.set(unpack_error(message["error"]))

    def _spread(self, error: Error) -> None:
        for rank in self.watched.copy() - self.lost.keys() - self.left.keys() - {self._core.rank}:
            self.send(rank, "failed", error=_pack(error))


def _pack(error: Error) -> list[object]:
    name, text, ranks = pack_error(error)
    return [name, str(text)[:_MAX_ERROR_CHARS].encode(errors="replace").decode(), ranks]
