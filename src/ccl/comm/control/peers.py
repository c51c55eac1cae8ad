"""What a rank hears from the others outside its links: messages, failures, farewells and deaths.

Each rank watches a few neighbours on the ring and some further off, and every rank that it links
to or waits for. A failure spreads from watcher to watcher, ahead of any farewell or end-of-file on
the same connection. So each rank learns the cause first, and never blames the messenger.

A farewell reaches only those who were watching. So a stranger that has gone when we first call may
have left in good order: had it died, its neighbours would say so.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ccl.algorithms.topology import Topology
from ccl.bootstrap.control import Details, Mailbox, Roster, pack_message
from ccl.comm.control.report import Report
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.errors import (
    Error,
    MismatchError,
    RankLostError,
    TransportError,
    pack_error,
    show,
    unpack_error,
)
from ccl.log import logger
from ccl.threads import News

Receiver = Callable[[int, dict[str, Any], list[int]], None]
"""Gets the sender, the message and any descriptors, on the control thread. It must not block."""

WAS_LOST = "was lost:"

_N_NEAR_NEIGHBOURS = 4
_MAX_ERROR_CHARS = 1 << 16
_NEIGHBOURS_WORD_S = 0.5  # How long word of a death may take to come from its neighbours.


class Reporter(Protocol):
    """Speaks for this rank."""

    def activity(self) -> str: ...
    def farewell(self, remark: str, /) -> Report: ...
    def status(self) -> dict[str, Any]: ...


class Peers:
    """The handler of one rank's mailbox.

    `lost` and `left` are replaced and never changed, so any thread may go through them.
    """

    def __init__(self, membership: Membership, life: Lifecycle, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self.watched: set[int] = set()
        self.lost: dict[int, str] = {}
        """The ranks that vanished, and how."""
        self.left: dict[int, Report] = {}
        """The ranks that closed, and their last reports."""
        self.news = News()
        """Announced when a rank is lost, leaves or reports."""
        self.reporter: Reporter
        self.on_dialled: Callable[[int, dict[str, Any], socket.socket], None]
        self._membership, self._rank, self._abort = membership, membership.rank, life.abort
        self._members = membership.members
        self._receivers: dict[str, Receiver] = {"failed": self._on_failed, "terms": self._on_terms}
        self._acquaintances: set[int] = set()  # These would not leave without a farewell to us.

    def start(self) -> None:
        """Begin to listen and to watch, once every part has said which messages are its own."""
        membership, terms = self._membership, self._membership.terms
        neighbours = neighbours_of(membership.topology, self._rank)
        self._acquaintances |= neighbours
        if not self.mailbox.is_started:
            self.mailbox.start(
                self._members.contacts,
                self,
                addresses=membership.addresses,
                greeting={"kind": "terms", "terms": terms} if terms else None,
            )
        for rank in neighbours:
            self.watch(rank)
        self._abort.listen(self._spread)

    def close(self, remark: str, shrinks: list[Any], linger_s: float) -> None:
        """Say farewell, with the last calls and any failure."""
        self._abort.forget(self._spread)
        report = self.reporter.farewell(remark)._replace(shrinks=shrinks)
        say_farewell(self.mailbox, report, self._abort.error, linger_s)

    def on(self, kind: str, receiver: Receiver) -> None:
        self._receivers[kind] = receiver

    def send(self, rank: int, kind: str, fds: Sequence[int] = (), **fields: object) -> None:
        self.watched.add(rank)
        self.mailbox.send(rank, {"kind": kind, **fields}, fds)

    def watch(self, rank: int) -> None:
        if rank not in self.watched and rank != self._rank:
            self.watched.add(rank)
            self.mailbox.watch(rank)

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> None:
        """Wait for news that makes `condition` true. A failure ends the wait too."""
        self.news.wait_until(lambda: condition() or self._abort.error, timeout_s)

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
            f"rank {rank} ({self._members[rank]}) {verb} {when}{report.remark}, while rank "
            f"{self._rank} {activity}. {remedy}",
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
                report = Report.unpack(message["report"], self._membership.size)
        self._note_departure(rank, report)

    def on_lost(self, rank: int, reason: str) -> None:
        is_known = rank in self._acquaintances and not self.mailbox.has_left_in_order(rank)
        if is_known or self._abort.error:
            self._note_loss(rank, reason)
            return

        def decide() -> None:
            if self._abort.error:
                self._note_loss(rank, reason)
            else:
                self._note_departure(rank, Report(is_closing=True, is_presumed=True))

        self.mailbox.call_later(_NEIGHBOURS_WORD_S, decide)

    def on_trouble(self, rank: int, error: TransportError) -> None:
        self._abort.set(error)

    def on_connection(self, rank: int, hello: dict[str, Any], sock: socket.socket) -> None:
        self._acquaintances.add(rank)
        with self._handling(rank):
            self.on_dialled(rank, hello, sock)

    def status(self) -> dict[str, Any]:
        return self.reporter.status()

    @contextlib.contextmanager
    def _handling(self, rank: int) -> Iterator[None]:
        """To drop a message would leave its sender waiting, so fail the communicator instead."""
        try:
            yield
        except Exception as error:
            text = (
                f"rank {self._rank} could not act on a control message from rank {rank} "
                f"({error!r}); check that all ranks run the same build of ccl"
            )
            logger.info("%s", text, exc_info=True)
            self._abort.set(TransportError(text, [rank]))

    def _note_departure(self, rank: int, report: Report) -> None:
        self.left = self.left | {rank: report}
        self.news.announce()

    def _note_loss(self, rank: int, reason: str) -> None:
        self.lost = self.lost | {rank: reason}
        self._abort.set(
            RankLostError(
                f"rank {rank} ({self._members[rank]}) {WAS_LOST} {reason}. Rank {self._rank} "
                f"noticed {self.reporter.activity()}. Look at rank {rank}'s output for the cause; "
                "to go on without it, call shrink()",
                [rank],
            )
        )
        self.news.announce()

    def _on_terms(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        ours, theirs = self._membership.terms or {}, message["terms"]
        if names := [name for name in ours if theirs.get(name) != ours[name]]:
            addresses = self._membership.addresses
            lines = [
                f"  rank {address}: "
                + ", ".join(f"{name}={show(terms.get(name))}" for name in names)
                for address, terms in sorted(
                    {addresses[self._rank]: ours, addresses[rank]: theirs}.items()
                )
            ]
            remedy = "Pass the same list, in the same order, and the same config on every member."
            text = "\n".join(["subgroup: the parent's ranks disagree:", *lines, remedy])
            self._abort.set(MismatchError(text, sorted([addresses[self._rank], addresses[rank]])))

    def _on_failed(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        self._abort.set(unpack_error(message["error"]))

    def _spread(self, error: Error) -> None:
        for rank in self.watched.copy() - self.lost.keys() - self.left.keys() - {self._rank}:
            self.send(rank, "failed", error=_pack(error))


@functools.lru_cache(64)
def neighbours_of(topology: Topology, rank: int) -> frozenset[int]:
    """The ranks that this one watches from the start."""
    position, size = topology.position(rank), topology.size
    distances = {*range(1, _N_NEAR_NEIGHBOURS + 1), *(1 << n for n in range(size.bit_length()))}
    positions = {(position + d * way) % size for d in distances for way in (1, -1)} - {position}
    return frozenset(map(topology.rank_at, positions))


def say_farewell(
    mailbox: Mailbox, report: Report | None, error: Error | None, linger_s: float
) -> None:
    """Close a mailbox. A rank whose init never got the table has no report."""
    mailbox.close({"report": report, "error": error and _pack(error)}, linger_s)


def leave_dormant(
    mailbox: Mailbox,
    membership: Membership,
    n_calls: int,
    report: Callable[[], Report],
    linger_s: float,
) -> None:
    """The same for one that never started. Its report is made only if it is wanted."""
    details = Details(
        lambda: {"report": report(), "error": None},
        lambda: Roster(membership.members.contacts, membership.addresses),
    )
    mailbox.close_dormant(_brief_farewell(n_calls), details, linger_s)


@functools.lru_cache(64)
def _brief_farewell(n_calls: int) -> bytes:
    report = Report(n_calls, last_call=f"call #{n_calls}" if n_calls else "", is_closing=True)
    return pack_message({"report": report, "error": None})


def _pack(error: Error) -> list[object]:
    name, text, ranks = pack_error(error)
    return [name, str(text)[:_MAX_ERROR_CHARS].encode(errors="replace").decode(), ranks]
