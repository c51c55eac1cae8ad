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
from ccl.bootstrap.control.endpoint import Endpoint
from ccl.bootstrap.control.frames import Kind, Letter, Message, pack_message, tag_of
from ccl.bootstrap.control.member import Handler, MailboxId, Member, cannot_reach
from ccl.errors import ArgumentError, UsageError

_CLOSE_MARGIN_S = 2.0  # Past the linger, for a control thread that some handler holds up.


class Mailbox:
    """Any thread may call any method. It must be closed, or the control thread stays.

    Only `dial` and `close` block. The others take no lock either, so a signal handler or a
    finalizer may call them; after `close` they do nothing.
    """

    def __init__(self, secret: bytes, rank: int, local_ip: str) -> None:
        if not 0 <= rank < 1 << 32:
            raise ArgumentError(f"rank={rank}: expected a number from 0 to 2**32 - 1")
        if not is_host_ip(local_ip):
            raise ArgumentError(f"{local_ip!r} is not the IP address of one interface")
        self._secret = secret
        self._id = MailboxId(tag_of(secret), rank)
        self._contacts: Sequence[Contact] | None = None
        self._is_closing = False
        self._is_closed = False
        self._closers: list[SimpleQueue[None]] = []
        self._member: Member | None = None  # These two belong to the control thread.
        self._has_retired = False
        self._endpoint, self.contact = Endpoint.acquire(local_ip)
        self._loop = self._endpoint.loop

    @property
    def trouble_accepting(self) -> str | None:
        """Why this process cannot take connections just now, such as a lack of descriptors."""
        return self._endpoint.reception.trouble

    def start(self, contacts: Sequence[Contact], handler: Handler) -> None:
        """Deliver what has been held, and all that follows. `contacts` is kept, not copied."""
        self._refuse_in_child()
        if self._contacts is not None:
            raise UsageError("this mailbox has already been started")
        # Queued before `_contacts` lets any thread queue a send.
        self._loop.post(self._start, contacts, handler)
        self._contacts = contacts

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
        raise cannot_reach(self._id.rank, rank, contact, trouble)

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
        request = Parcel(Letter(Kind.LINK, *self._id, rank, pack_message(hello)), self._secret)

        def check() -> None:
            abort.check()
            if self._is_closing:
                raise DialError("the communicator was closed on this side")

        try:
            return Dial(self.contact.process_id, contact, request, check).run(local=local)
        except DialError as error:
            raise cannot_reach(self._id.rank, rank, contact, str(error)) from None

    def call_later(self, delay_s: float, function: Callable[[], object]) -> None:
        """Run `function` on the control thread, unless that has ended by then."""
        self._loop.call_later(delay_s, function)

    def close(self, farewell: Message, linger_s: float) -> None:
        """Say farewell to every rank that has dealt with this one, after all earlier messages.

        Returns when the process may end without losing them, or after `linger_s`. On the control
        thread it does the same without waiting, and in a forked child it does nothing.
        """
        if self._endpoint.pid != os.getpid():
            return
        body = pack_message(farewell)
        closed: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, safe in a signal handler.
        self._closers.append(closed)
        self._is_closing = True
        self._loop.post(self._retire, body, linger_s)
        if threading.current_thread() is self._loop.thread:
            return
        try:
            if not self._is_closed:
                closed.get(
                    timeout=min(max(linger_s, 0) + _CLOSE_MARGIN_S, threading.TIMEOUT_MAX / 2)
                )
        except Empty:
            return
        if self._endpoint.has_ended:
            self._loop.thread.join(_CLOSE_MARGIN_S)

    def _refuse_in_child(self) -> None:
        if self._endpoint.pid != os.getpid():
            raise UsageError("a forked child cannot use its parent's communicator; make a new one")

    def _contact_of(self, rank: int) -> Contact:
        self._refuse_in_child()
        if self._contacts is None:
            raise UsageError("this mailbox has not been started")
        if not 0 <= rank < len(self._contacts):
            raise ArgumentError(f"rank={rank}: expected 0..{len(self._contacts) - 1}")
        return self._contacts[rank]

    def _start(self, contacts: Sequence[Contact], handler: Handler) -> None:
        self._contacts = contacts  # A held message may be answered before `start` has returned.
        if not self._has_retired:
            router = self._endpoint.router
            self._member = Member(self._secret, self._id, contacts, handler, router.peer_for)
            router.start(self._member)

    def _if_open(self, method: Callable[..., None], *args: object) -> None:
        if self._member:
            method(self._member, *args)

    def _retire(self, body: bytes, linger_s: float) -> None:
        if self._has_retired:
            return
        member, self._member, self._has_retired = self._member, None, True
        self._endpoint.router.retire(self._id, self._secret, body, member)
        peers = set(member.acquaintances.values() if member else ())
        self._endpoint.release(peers, linger_s, self._wake_closers)

    def _wake_closers(self) -> None:
        self._is_closed = True  # Set first: a closer adds itself first, and then looks at this.
        for closed in self._closers:
            closed.put(None)
