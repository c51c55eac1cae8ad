"""One rank's place in the control plane of one communicator."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from ccl.abort import AbortFlag
from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import MAX_FDS, Parcel
from ccl.bootstrap.control.contact import Contact, is_host_ip
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.bootstrap.control.dial import Dial, DialError
from ccl.bootstrap.control.dormant import Details
from ccl.bootstrap.control.endpoint import Endpoint
from ccl.bootstrap.control.frames import Kind, Letter, Message, pack_message, tag_of
from ccl.bootstrap.control.member import Handler, MailboxId, Member, Roster, cannot_reach
from ccl.errors import ArgumentError, TransportError, UsageError

_CLOSE_MARGIN_S = 2.0  # Past the linger, for a control thread that some handler holds up.


class Mailbox:
    """Any thread may call any method. It must be closed, or the control thread stays.

    Only `dial` and `close` block. The others take no lock either, so a signal handler or a
    finalizer may call them; after `close` they do nothing.
    """

    _roster: Roster | None = None
    _is_closing = _is_closed = False
    _member: Member | None = None  # These two belong to the control thread.
    _has_retired = False

    def __init__(self, secret: bytes, address: int, place: "str | Mailbox") -> None:
        """`place` is the IP address to listen on, or a parent. A child's is of use after `open`."""
        if not 0 <= address < 1 << 32:
            raise ArgumentError(f"rank={address}: expected a number from 0 to 2**32 - 1")
        if isinstance(place, str) and not is_host_ip(place):
            raise ArgumentError(f"{place!r} is not the IP address of one interface")
        self.secret = secret
        self._id = MailboxId(tag_of(secret), address)
        self._closers: list[SimpleQueue[None]] = []
        self.endpoint: Endpoint
        self.contact: Contact
        self.endpoint, self.contact = (
            Endpoint.acquire(place, self)
            if isinstance(place, str)
            else (place.endpoint, place.contact)
        )
        self._loop = self.endpoint.loop

    def open(self) -> None:
        """Keep the control thread until `close`, whatever becomes of the parent."""
        self.endpoint.hold(self)

    @property
    def trouble_accepting(self) -> str | None:
        """Why this process cannot take connections just now, such as a lack of descriptors."""
        return self.endpoint.reception.trouble

    @property
    def is_started(self) -> bool:
        return self._roster is not None

    def has_started(self, rank: int) -> bool | None:
        """Whether a watched rank has started its mailbox; None if its process has yet to say."""
        return self._member.has_started.get(rank) if self._member else None

    def has_left_in_order(self, rank: int) -> bool:
        """Whether the rank's process is known to have closed all its mailboxes."""
        return self._contact_of(rank).process_id in self.endpoint.router.departures

    def start(
        self,
        contacts: Sequence[Contact],
        handler: Handler,
        *,
        addresses: Sequence[int] | None = None,
        greeting: Message | None = None,
    ) -> None:
        """Deliver what has been held, and all that follows. `contacts` is kept, not copied.

        `addresses` are those that the ranks gave their mailboxes, if not their numbers. Each rank
        gets `greeting` before any other message.
        """
        self._refuse_in_child()
        if self._roster:
            raise UsageError("this mailbox has already been started")
        packed = pack_message(greeting) if greeting else b""
        roster = Roster(contacts, addresses or range(len(contacts)), packed)
        self._loop.post(self._start, roster, handler)  # Before `_roster` lets anybody queue a send.
        self._roster = roster

    def start_later(self, wake: Callable[[], object]) -> None:
        """Have the control thread call `wake`, which is to start this mailbox, once a message comes
        for it or some tens of milliseconds have passed. Until then it is *dormant*."""
        router = self.endpoint.router
        router.dormant.add(self._id, wake)
        if self._id in router.holding:
            self.wake()

    def wake(self) -> None:
        """If it is dormant, have it started now."""
        self._loop.post(self.endpoint.router.attend_to_held, self._id)

    def send(self, rank: int, message: Message, fds: Sequence[int] = ()) -> None:
        """Queue a message, in order per rank, and watch that rank. `fds` stay the caller's.

        Raises TransportError if `fds` cannot be duplicated.
        """
        contact = self._contact_of(rank)
        body = pack_message(message)
        if fds and not contact.is_local:
            raise ArgumentError(f"descriptors cannot go to rank {rank}, which is on another host")
        if len(fds) > MAX_FDS:
            raise ArgumentError(f"{len(fds)} descriptors in one message: the limit is {MAX_FDS}")
        try:
            copies = [Descriptor(os.dup(fd)) for fd in fds]
        except OSError as error:
            trouble = f"cannot pass it a descriptor: {sockets.explain(error)}"
        else:
            self._loop.post(self._if_open, Member.send, rank, body, copies)
            return
        raise self._cannot_reach(rank, trouble)

    def watch(self, rank: int) -> None:
        """Connect to the rank, so that `on_farewell` or `on_lost` tells when it is gone."""
        self._contact_of(rank)
        self._loop.post(self._if_open, Member.watch, rank)

    def dial(self, rank: int, hello: Message, *, local: bool, abort: AbortFlag) -> socket.socket:
        """A new connection, in blocking mode, whose other end goes to the rank's `on_connection`.

        Waits for as long as the rank is stopped or has not started its mailbox. Raises the abort
        flag's cause, or TransportError. Forked children close their copies of both ends.
        """
        contact = self._contact_of(rank)
        if threading.current_thread() is self._loop.thread:
            raise UsageError("dial would block the control thread; call it from another")
        assert self._roster
        letter = Letter(Kind.LINK, *self._id, self._roster.addresses[rank], pack_message(hello))
        request = Parcel(letter, self.secret)

        def check() -> None:
            abort.check()
            if self._is_closing:
                raise DialError("the communicator was closed on this side")

        try:
            return Dial(self.contact.process_id, contact, request, check).run(local=local)
        except DialError as error:
            raise self._cannot_reach(rank, str(error)) from None

    def call_later(self, delay_s: float, function: Callable[[], object]) -> None:
        """Run `function` on the control thread, unless that has ended by then."""
        self._loop.call_later(delay_s, function)

    def close(self, farewell: Message, linger_s: float) -> None:
        """Say farewell to every rank that has dealt with this one, after all earlier messages.

        Returns when the process may end without losing them, or after `linger_s`. On the control
        thread it does the same without waiting, and in a forked child it does nothing.
        """
        if self.endpoint.pid != os.getpid():
            return
        body = pack_message(farewell)
        self._is_closing = True
        self._loop.post(self._retire, body, linger_s)
        self._await_retirement(linger_s)

    def close_dormant(self, brief: bytes, details: Details, linger_s: float) -> None:
        """As `close`, but it sends nothing and does not wait, unless it is the process's last.

        Its farewell waits to be asked for. Once the details have been dropped, it is `brief`.
        """
        endpoint, self._is_closing = self.endpoint, True
        endpoint.router.dormant.close(self._id, self.secret, brief, details)
        if self._id in endpoint.router.holding:
            self.wake()
        if not endpoint.release_unless_last(self):
            self._loop.post(endpoint.release, self, (), linger_s, self._wake_closers)
            self._await_retirement(linger_s)

    def _await_retirement(self, linger_s: float) -> None:
        closed: SimpleQueue[None] = SimpleQueue()
        self._closers.append(closed)
        if threading.current_thread() is self._loop.thread:
            return
        try:
            if not self._is_closed:
                closed.get(
                    timeout=min(max(linger_s, 0) + _CLOSE_MARGIN_S, threading.TIMEOUT_MAX / 2)
                )
        except Empty:
            return
        if self.endpoint.has_ended:
            self._loop.thread.join(_CLOSE_MARGIN_S)

    def _refuse_in_child(self) -> None:
        if self.endpoint.pid != os.getpid():
            raise UsageError("a forked child cannot use its parent's communicator; make a new one")

    def _contact_of(self, rank: int) -> Contact:
        self._refuse_in_child()
        if not self._roster:
            raise UsageError("this mailbox has not been started")
        contacts = self._roster.contacts
        if not 0 <= rank < len(contacts):
            raise ArgumentError(f"rank={rank}: expected 0..{len(contacts) - 1}")
        return contacts[rank]

    def _cannot_reach(self, rank: int, trouble: str) -> TransportError:
        assert self._roster
        own_rank = self._roster.addresses.index(self._id.address)
        return cannot_reach(own_rank, rank, self._roster.contacts[rank], trouble)

    # ---- On the control thread ----

    def _start(self, roster: Roster, handler: Handler) -> None:
        self._roster = roster  # A held message may be answered before `start` has returned.
        if not (self._member or self._has_retired):
            router = self.endpoint.router
            self._member = Member(self.secret, self._id, roster, handler, router.peer_for)
            router.start(self._member)

    def _if_open(self, method: Callable[..., None], *args: object) -> None:
        if self._member:
            method(self._member, *args)

    def _retire(self, body: bytes, linger_s: float) -> None:
        if self._has_retired:
            return
        member, self._member, self._has_retired = self._member, None, True
        self.endpoint.router.retire(self._id, self.secret, body, member)
        peers = set(member.acquaintances.values() if member else ())
        self.endpoint.release(self, peers, linger_s, self._wake_closers)

    def _wake_closers(self) -> None:
        self._is_closed = True  # Set first: a closer adds itself first, and then looks at this.
        for closed in self._closers:
            closed.put(None)
