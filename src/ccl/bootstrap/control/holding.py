"""What arrives for a mailbox that has not started: after a split, a peer may be ahead of us."""

import socket

from ccl.bootstrap.control.connection import footprint_bytes
from ccl.bootstrap.control.loop import Loop
from ccl.bootstrap.control.member import Arrival, MailboxId

HOLD_DIAL_S = 900.0
MAX_HELD_BYTES = 64 << 20
MAX_HELD_DESCRIPTORS = 512
_MAX_OVERFLOWS = 4096


class Holding:
    """Past a limit, all that waits for the oldest mailbox is dropped, and that mailbox is told."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._held: dict[MailboxId, list[Arrival]] = {}  # Oldest first.
        self._dropped_senders: dict[MailboxId, int] = {}
        self._nbytes = 0
        self._n_descriptors = 0

    def __contains__(self, mailbox_id: MailboxId) -> bool:
        """For any thread."""
        return mailbox_id in self._held

    def put(self, arrival: Arrival) -> None:
        self._held.setdefault(arrival.mailbox_id, []).append(arrival)
        self._count(arrival, +1)
        while self._nbytes > MAX_HELD_BYTES or self._n_descriptors > MAX_HELD_DESCRIPTORS:
            self._drop_oldest()
        if isinstance(arrival.carrier, socket.socket):
            self._loop.call_later(HOLD_DIAL_S, lambda: self._drop_dial(arrival))

    def take(self, mailbox_id: MailboxId) -> list[Arrival]:
        arrivals = self._held.pop(mailbox_id, [])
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

    def _drop_dial(self, arrival: Arrival) -> None:
        """Its caller may have given up long ago. If not, it calls again."""
        arrivals = self._held.get(arrival.mailbox_id, [])
        if arrival in arrivals:
            arrivals.remove(arrival)
            self._count(arrival, -1)
            arrival.reject()
            if not arrivals:
                del self._held[arrival.mailbox_id]
