"""Encrypted links: ZeroMQ with CURVE. A plugin like any other, found by its entry point `zmq`.

A link is two connections, each used in one direction. Bytes that reach a closed socket reset its
connection, and libzmq then drops what it has not read yet; one way, that cannot happen. And the
receiving socket, having never sent, stops being writable exactly when its connection has ended.
"""

import contextlib
import hmac
import os
import select
import socket
import threading
from collections.abc import Callable

import zmq
from zmq.utils import z85

from ccl.bootstrap.address import Address
from ccl.bootstrap.sockets import cover_descriptors, require_descriptors
from ccl.errors import TransportError
from ccl.threads import POLL_INTERVAL_S
from ccl.transports import Link, Meeting, StreamLink, Transport

_FRAME_BYTES = 256 << 10
_FRAME_OVERHEAD_BYTES = 64  # CURVE's 33 count against the limit on a frame.
_QUEUED_FRAMES = 8  # At each end of each connection.
_HANDSHAKE_MS = 0  # No limit: a stopped peer is slow, not lost.
_MAX_LINGER_MS = (1 << 31) - 1
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)
_CONNECTION_ENDED = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED

_open_links: set["ZmqLink"] = set()
_inherited: list["ZmqLink"] = []  # A parent's: never to be used, closed or collected.


class ZmqTransport(Transport):
    """A communicator's links share a context, which lasts as long as any of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._context: zmq.Context[zmq.Socket[bytes]]
        self._n_links = 0

    def open(self, meeting: Meeting) -> Link:
        with contextlib.ExitStack() as undo:
            try:
                link = ZmqLink(self._acquire(), self._release)
                undo.callback(link.close, 0)
                link.connect(meeting)
            except zmq.ZMQError as error:
                raise OSError(error.errno, error.strerror) from error
            undo.pop_all()
        return link

    def _acquire(self) -> "zmq.Context[zmq.Socket[bytes]]":
        with self._lock:
            require_descriptors()
            if not self._n_links:
                self._context = zmq.Context()
                self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
            self._n_links += 1
            return self._context

    def _release(self) -> None:
        with self._lock:
            self._n_links -= 1
            unused = None if self._n_links else self._context
        if unused:
            unused.term()  # This is where every link's linger is waited for.


class ZmqLink(StreamLink):
    def __init__(
        self, context: "zmq.Context[zmq.Socket[bytes]]", release: Callable[[], None]
    ) -> None:
        self.addresses: set[Address] = set()
        self._context = context
        self._unread = memoryview(b"")
        self._linger_ms = 0
        self._resources = contextlib.ExitStack()
        self._resources.callback(_open_links.discard, self)
        self._resources.callback(release)
        _open_links.add(self)

    def connect(self, meeting: Meeting) -> None:
        """Listen beside the meeting's socket, call the peer, and wait until both calls work."""
        here, there = meeting.socket.getsockname()[0], meeting.socket.getpeername()[0]
        self._incoming = incoming = self._new_socket(meeting)
        incoming.curve_server, incoming.curve_secretkey = True, _curve_key(meeting, meeting.rank)
        incoming.maxmsgsize = _FRAME_BYTES + _FRAME_OVERHEAD_BYTES
        incoming.bind(f"tcp://[{here}]:*" if ":" in here else f"tcp://{here}:*")
        port = int(incoming.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.addresses.add(Address(here, port))
        meeting.send(port.to_bytes(2))

        peer_address = Address(there, int.from_bytes(meeting.receive()))
        self.addresses.add(peer_address)
        self._outgoing = outgoing = self._new_socket(meeting)
        outgoing.curve_serverkey = zmq.curve_public(_curve_key(meeting, meeting.peer))
        outgoing.curve_publickey, outgoing.curve_secretkey = zmq.curve_keypair()
        outgoing.reconnect_ivl = -1  # A second connection would hide a gap in the stream.
        self._greet(meeting, peer_address)

        self._epoll = self._resources.enter_context(select.epoll())
        for each in incoming, outgoing:
            self._epoll.register(each.fileno(), select.EPOLLIN)

    def write(self, data: memoryview) -> int:
        if not _events(self._outgoing) & _WRITABLE:
            if not self._unread and not _events(self._incoming):
                raise BrokenPipeError("the connection has ended")
            return 0
        frame = data[:_FRAME_BYTES]
        self._outgoing.send(frame, zmq.NOBLOCK)
        return len(frame)

    def read_into(self, buffer: memoryview) -> int:
        if not self._unread:
            if not (events := _events(self._incoming)):
                raise EOFError("the connection has ended")
            if not events & _READABLE:
                return 0
            self._unread = memoryview(self._incoming.recv(zmq.NOBLOCK))
        nbytes = min(len(buffer), len(self._unread))
        buffer[:nbytes] = self._unread[:nbytes]
        self._unread = self._unread[nbytes:]
        return nbytes

    def wait_for(self, reading: bool, writing: bool) -> tuple[int, int]:
        # A socket's descriptor shows news, not readiness, and any call on the socket takes the
        # news. So look once more. If there is no need to wait, that descriptor is always writable.
        incoming, outgoing = _events(self._incoming), _events(self._outgoing)
        can_read = self._unread or incoming & _READABLE
        if (
            (reading and can_read)
            or (writing and outgoing & _WRITABLE)
            or not (incoming or can_read)
        ):
            return self._incoming.fileno(), select.POLLOUT
        return self._epoll.fileno(), select.POLLIN

    def close(self, linger_s: float) -> None:
        self._linger_ms = int(min(1000 * linger_s, _MAX_LINGER_MS))
        self._resources.close()

    def _new_socket(self, meeting: Meeting) -> "zmq.Socket[bytes]":
        new = self._context.socket(zmq.PAIR)
        self._resources.callback(lambda: new.close(self._linger_ms))
        new.sndhwm = new.rcvhwm = _QUEUED_FRAMES
        new.handshake_ivl = _HANDSHAKE_MS
        new.ipv6 = meeting.socket.family == socket.AF_INET6
        return new

    def _greet(self, meeting: Meeting, peer_address: Address) -> None:
        """Each side sends an empty frame, and says at the meeting when the other's has come."""
        name = f"inproc://{os.urandom(8).hex()}"
        self._outgoing.monitor(name, _CONNECTION_ENDED)
        with self._context.socket(zmq.PAIR) as monitor, contextlib.ExitStack() as stack:
            stack.callback(self._outgoing.monitor, None, 0)
            monitor.connect(name)
            self._outgoing.connect(f"tcp://{peer_address}")
            with contextlib.suppress(zmq.Again):  # Refused already, as the monitor will say.
                self._outgoing.send(b"", zmq.NOBLOCK)
            poller, awaited = zmq.Poller(), {self._incoming, meeting.socket.fileno()}
            for source in (monitor, *awaited):
                poller.register(source, zmq.POLLIN)
            while awaited:
                meeting.abort.check()
                ready = {source for source, _ in poller.poll(round(1000 * POLL_INTERVAL_S))}
                if meeting.socket.fileno() in ready:
                    meeting.receive()
                if self._incoming in ready:
                    self._incoming.recv()
                    meeting.send(b"")
                if monitor in ready:
                    raise TransportError(
                        f"rank {meeting.peer} at {peer_address} refused the connection or its "
                        "key; let the hosts reach each other on every port"
                    )
                for source in ready:
                    poller.unregister(source)
                awaited -= ready


def _events(source: "zmq.Socket[bytes]") -> int:
    return int(source.getsockopt(zmq.EVENTS))


def _curve_key(meeting: Meeting, listener: int) -> bytes:
    """The listening rank's key. Its public half is secret too: to know it is to be let in."""
    return bytes(z85.encode(hmac.digest(meeting.secret, b"curve %d" % listener, "sha256")))


def _let_go_in_child() -> None:
    """A forked child's copies of the connections would hide their end from the peers."""
    if _open_links:
        cover_descriptors({address for link in _open_links for address in link.addresses})
        _inherited.extend(_open_links)
        _open_links.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
