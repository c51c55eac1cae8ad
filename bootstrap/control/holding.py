"""What arrives for a mailbox that has not started: after a split, a peer may be ahead of us."""

import socket
import time

from ccl.bootstrap.control.connection import footprint_bytes
from ccl.bootstrap.control.loop import Loop
from ccl.bootstrap.control.member import Arrival, MailboxId

HOLD_S = 900.0
MAX_HELD_BYTES = 64 << 20
MAX_HELD_DESCRIPTORS = 512
_MAX_OVERFLOWS = 4096


class Holding:
    """Past a limit, all that waits for the oldest mailbox is dropped, and that mailbox is told."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._held: dict[MailboxId, tuple[float, list[Arrival]]] = {}  # With expiry; oldest first.
        self._dropped_senders: dict[MailboxId, int] = {}
        self._nbytes = 0
        self._n_descriptors = 0
        self._sweep_is_due = False

    def put(self, arrival: Arrival) -> None:
        _, arrivals = self._held.setdefault(arrival.mailbox_id, (time.monotonic() + HOLD_S, []))
        arrivals.append(arrival)
        self._count(arrival, +1)
        while self._nbytes > MAX_HELD_BYTES or self._n_descriptors > MAX_HELD_DESCRIPTORS:
            self._drop_oldest()
        self._schedule_sweep()

    def take(self, mailbox_id: MailboxId) -> list[Arrival]:
        _, arrivals = self._held.pop(mailbox_id, (0.0, []))
        for arrival in arrivals:
            self._count(arrival, -1)
        return arrivals

    def take_dropped_sender(self, mailbox_id: MailboxId) -> int | None:
        """A rank whose letters to `mailbox_id` were dropped, if there is one."""
        return self._dropped_senders.pop(mailbox_id, None)

    def close(self) -> None:
        while self._held:
            self._drop_oldest()

    def _count(self, arrival: Arrival, sign: int) -> None:
        self._nbytes += sign * footprint_bytes(arrival.frame.letter)
        is_link = isinstance(arrival.carrier, socket.socket)
        self._n_descriptors += sign * (len(arrival.fds) + is_link)

    def _drop_oldest(self) -> None:
        mailbox_id = next(iter(self._held))
        for arrival in self.take(mailbox_id):
            arrival.reject()
            if not isinstance(arrival.carrier, socket.socket):  # A dial calls again by itself.
                self._dropped_senders[mailbox_id] = arrival.frame.letter.source
        if len(self._dropped_senders) > _MAX_OVERFLOWS:
            del self._dropped_senders[next(iter(self._dropped_senders))]

    def _time_left_s(self) -> float:
        return next(iter(self._held.values()))[0] - time.monotonic()

    def _schedule_sweep(self) -> None:
        if self._held and not self._sweep_is_due:
            self._sweep_is_due = True
            self._loop.call_later(self._time_left_s(), self._sweep)

    def _sweep(self) -> None:
        self._sweep_is_due = False
        while self._held and self._time_left_s() <= 0:
            self._drop_oldest()
        self._schedule_sweep()
