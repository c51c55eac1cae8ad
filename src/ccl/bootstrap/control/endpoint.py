"""The process's one endpoint, which lives from its first mailbox until its last has closed."""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection

from ccl import threads
from ccl.abort import AbortFlag
from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.contact import (
    KEY_BYTES,
    PROCESS_ID_BYTES,
    Contact,
    own_network,
    socket_name,
)
from ccl.bootstrap.control.descriptors import close_tracked
from ccl.bootstrap.control.dial import Dial, DialError
from ccl.bootstrap.control.frames import PROCESS_TAG, Kind, Letter, Message, pack_message
from ccl.bootstrap.control.loop import Loop
from ccl.bootstrap.control.peer import Peer
from ccl.bootstrap.control.reception import Reception
from ccl.bootstrap.control.router import Router
from ccl.errors import TransportError, UsageError

_NEWCOMER_GRACE_S = 0.25
_LINGER_POLL_S = (0.001, 0.02)  # Shortest and longest: no event tells of a TCP acknowledgement.

_lock = threading.RLock()  # Guards `_current`, and its listeners and holders.
_current: "Endpoint | None" = None


class Endpoint:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.process_id = os.urandom(PROCESS_ID_BYTES)
        self.has_ended = False
        self._key = os.urandom(KEY_BYTES)
        self.loop = Loop()
        self.router = Router(self.loop, self.process_id, self._key)
        self._uid = os.geteuid()
        self.reception = Reception(self.loop, self.process_id, self._key, self.router)
        self._listeners: list[socket.socket] = []
        self._contacts: dict[str, Contact] = {}
        self._holders: set[object] = set()

    @staticmethod
    def acquire(ip: str, holder: object) -> "tuple[Endpoint, Contact]":
        """The endpoint, listening on `ip`. It stays until the matching `release`."""
        global _current
        with _lock:
            try:
                endpoint = _current or Endpoint._open(ip)
                contact = endpoint._contact_at(ip)
            except OSError as error:
                raise TransportError(
                    f"cannot listen for other ranks on {ip}: {sockets.explain(error)}"
                ) from None
            _current = endpoint
            endpoint.hold(holder)
        return endpoint, contact

    def hold(self, holder: object) -> None:
        """As `acquire`, while another holds it. Twice is as once."""
        with _lock:
            if _current is not self:
                raise UsageError("the parent communicator was closed meanwhile")
            self._holders.add(holder)

    def is_connected_to(self, contact: Contact) -> bool:
        peer = self.router.peers.get(contact.process_id)
        return peer.is_connected if peer else contact.process_id == self.process_id

    def dial(
        self, contact: Contact, hello: Message, *, local: bool, abort: AbortFlag
    ) -> socket.socket:
        """As a mailbox's, to the process's handler. It waits for none of its mailboxes."""
        request = Parcel(Letter(Kind.LINK, PROCESS_TAG, 0, 0, pack_message(hello)), contact.key)
        try:
            return Dial(self.process_id, contact, request, abort.check).run(local=local)
        except DialError as error:
            raise TransportError(f"cannot reach {contact.address}: {error}") from None

    def release(
        self, holder: object, peers: Collection[Peer], linger_s: float, done: Callable[[], None]
    ) -> None:
        """On the control thread: wait until `peers` have all that was sent, then let go."""
        since = time.monotonic()
        shortest_s, longest_s = _LINGER_POLL_S

        def look() -> None:
            waited_s = time.monotonic() - since
            if len(self._holders) == 1:
                self.router.say_dormant_farewells()
            is_busy = self._has_unsent(peers) or (
                waited_s < _NEWCOMER_GRACE_S and self._has_newcomers()
            )
            if is_busy and waited_s < linger_s:
                self.loop.call_later(min(shortest_s + waited_s / 8, longest_s), look)
                return
            try:
                self._let_go(holder)
            finally:
                done()

        self.loop.call_later(0, look)  # After one more poll, which finds the latest watchers.

    def release_unless_last(self, holder: object) -> bool:
        """The same at once, from any thread, for a holder that has sent nothing."""
        with _lock:
            if is_shared := len(self._holders) > (holder in self._holders):
                self._holders.discard(holder)
        return is_shared

    @staticmethod
    def _open(ip: str) -> "Endpoint":
        endpoint = Endpoint()
        try:
            endpoint._listen(socket_name(endpoint._uid, endpoint.pid, endpoint.process_id))
            endpoint._contact_at(ip)
            threads.start(endpoint.loop.thread)
        except (OSError, TransportError):  # The latter: no thread is to be had.
            endpoint._close()
            raise
        return endpoint

    def _contact_at(self, ip: str) -> Contact:
        if ip not in self._contacts:
            port = self._listen((ip, 0)).getsockname()[1]
            self._contacts[ip] = Contact(
                self.process_id, self.pid, self._uid, own_network(), ip, port, self._key
            )
        return self._contacts[ip]

    def _listen(self, address: str | tuple[str, int]) -> socket.socket:
        listener = sockets.listen(address)
        self._listeners.append(listener)
        self.loop.post(self.reception.serve, listener)
        return listener

    def _has_unsent(self, peers: Collection[Peer]) -> bool:
        router = self.router
        router.late_watchers = {peer for peer in router.late_watchers if not peer.is_flushed()}
        if len(self._holders) == 1:  # The last to leave answers for earlier farewells too.
            peers = router.peers.values()
        return bool(router.late_watchers) or not all(peer.is_flushed() for peer in peers)

    def _has_newcomers(self) -> bool:
        """Whether a rank may be about to say that it watches us."""
        return self.reception.has_newcomers() or any(
            peer.is_about_to_speak for peer in self.router.peers.values()
        )

    def _let_go(self, holder: object) -> None:
        global _current
        self.router.drop_unreachable_peers()
        with _lock:
            self._holders.discard(holder)
            if self._holders:
                return
            _current = None
        self._close()

    def _close(self) -> None:
        self.has_ended = True
        for listener in self._listeners:
            close_tracked(listener)
        self.reception.close()
        self.router.close()
        self.loop.close()


def _forget_in_child() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
