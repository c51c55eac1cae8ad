"""Mailboxes that put off their start, so that a brief one costs the control thread nothing.

Callers' threads change these tables themselves, in single steps and with no lock. A caller changes
them and then looks for held frames, and the control thread holds a frame and then looks here, so
one of the two always sees the other.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from ccl.bootstrap.control.frames import Message, pack_message
from ccl.bootstrap.control.loop import Chore, Loop
from ccl.bootstrap.control.member import MailboxId, Roster

DORMANT_S = 0.025
"""A mailbox is woken after one to two times this."""
MAX_FAREWELLS = 4096
"""How many a process keeps, for ranks that ask late. Each takes about 1 KB."""
_MOST_DETAILED = 32


class Details(NamedTuple):
    """What is kept of a mailbox that has only just closed."""

    farewell: Callable[[], Message]
    roster: Callable[[], Roster]


class Dormant:
    def __init__(self, loop: Loop) -> None:
        self.details: OrderedDict[MailboxId, Details] = OrderedDict()
        self._loop, self._look = loop, Chore(loop, DORMANT_S, self._wake_in_a_moment)
        self._wakers: dict[MailboxId, Callable[[], object]] = {}
        self._farewells: OrderedDict[MailboxId, tuple[bytes, bytes]] = OrderedDict()

    def add(self, mailbox_id: MailboxId, wake: Callable[[], object]) -> None:
        self._wakers[mailbox_id] = wake
        self._look.request()

    def discard(self, mailbox_id: MailboxId) -> None:
        """It has closed in the usual way. Starting is no cause: its `wake` may have more to do."""
        self._wakers.pop(mailbox_id, None)
        self._farewells.pop(mailbox_id, None)

    def close(self, mailbox_id: MailboxId, secret: bytes, brief: bytes, details: Details) -> None:
        self.details[mailbox_id] = details
        self._farewells[mailbox_id] = secret, brief
        self._wakers.pop(mailbox_id, None)
        if len(self.details) > _MOST_DETAILED:
            self.details.popitem(last=False)
        if len(self._farewells) > MAX_FAREWELLS:
            self._farewells.popitem(last=False)

    # ---- On the control thread ----

    def wake(self, mailbox_id: MailboxId) -> bool:
        if wake := self._wakers.pop(mailbox_id, None):
            wake()
        return wake is not None

    def farewell_of(self, mailbox_id: MailboxId) -> tuple[bytes, bytes] | None:
        """The secret and the body, of one that closed while it was dormant."""
        if mailbox_id in self._wakers or not (known := self._farewells.get(mailbox_id)):
            return None
        details = self.details.get(mailbox_id)
        return (known[0], pack_message(details.farewell())) if details else known

    def _wake_in_a_moment(self) -> None:
        for mailbox_id in list(self._wakers):
            self._loop.call_later(DORMANT_S, functools.partial(self.wake, mailbox_id))
