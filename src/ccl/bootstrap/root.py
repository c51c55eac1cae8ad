"""The root: the server at which ranks check in. It runs in a rank, a launcher or `ccl root`."""

import math
import os
import threading
import time
from typing import Self

import zmq

from ccl import settings, threads
from ccl.bootstrap import protocol, sockets
from ccl.bootstrap.address import (
    LOOPBACK,
    WILDCARDS,
    Address,
    fit_in_id,
    listen,
    namespace_of,
    parse_address,
)
from ccl.bootstrap.connection import Connection, State
from ccl.bootstrap.interfaces import interface_ip
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.registry import FLUSH_S
from ccl.bootstrap.server import FirstRoot, Server
from ccl.bootstrap.tokens import root_key_for
from ccl.bootstrap.unique_id import KEY_BYTES, Fields, UniqueId, fields_of
from ccl.errors import TransportError, UsageError
from ccl.settings import MAX_RANKS
from ccl.threads import POLL_INTERVAL_S

HANDSHAKE_S = 10
"""How long a connection may hold a descriptor without proving that it has the key."""
_HELLO = protocol.pack([Kind.HELLO])


def choose_address(address: str | None) -> Address:
    """Where to listen, for an `address` as `get_unique_id` takes it."""
    if address is None:
        return Address(interface_ip() if settings.read("CCL_SOCKET_IFNAME") else LOOPBACK)
    host, port = parse_address(address, "address")
    return Address(interface_ip() if host == "auto" else host, port)


class Root:
    """Serves any number of ids from a thread of its own, until it is closed.

    It keeps no list of the ids that it gave out: it serves whoever holds its key. That key is
    random, or comes from `token`, so that others who have the token can make ids for it.
    """

    def __init__(
        self,
        address: str | Address | None = None,
        *,
        token: bytes | None = None,
        key: bytes | None = None,
    ) -> None:
        sockets.require_descriptors()
        wanted = address if isinstance(address, Address) else choose_address(address)
        host = fit_in_id(wanted).host
        if host in WILDCARDS:
            host = interface_ip(ipv4_only=":" not in host)
        with listen(wanted) as listener:
            bound = wanted if wanted.is_unix else Address(*listener.getsockname()[:2])
            self.address = Address(host, bound.port)
            self._key = key or (root_key_for(token, bound.port) if token else os.urandom(KEY_BYTES))
            events = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            self._watched = sockets.WatchedSocket(zmq.ROUTER, bound, events)
            self._router = self._watched.socket
            self._router.setsockopt(zmq.CURVE_SERVER, 1)
            self._router.setsockopt(zmq.CURVE_SECRETKEY, sockets.curve_secret(self._key))
            self._router.setsockopt(zmq.MAXMSGSIZE, 2 * protocol.MAX_REQUEST_BYTES)
            self._router.setsockopt(zmq.RCVHWM, 8)
            self._router.setsockopt(zmq.SNDHWM, 0)  # Another root is sent many bundles at once.
            self._router.setsockopt(zmq.HANDSHAKE_IVL, HANDSHAKE_S * 1000)
            self._router.setsockopt(zmq.USE_FD, listener.detach())
        self._router.bind(self._watched.endpoint)
        self._welcome = protocol.pack([Kind.WELCOME, protocol.VERSION, protocol.this_process()])
        self._server = Server(self, protocol.this_process(), sockets.make_room_for)
        self._registry = self._server.registry
        self._poller = zmq.Poller()
        self._first_roots: dict[FirstRoot, Connection] = {}
        self._peers_by_fd: dict[int, list[bytes]] = {}
        self._lost: list[bytes] = []
        self.saw_wrong_key = False
        """Whether it has turned away somebody with another key. Any thread may read it."""
        self._pid = os.getpid()
        self._closing = threading.Lock()  # Taken once, by whoever closes.
        self._stop_read, self._stop_write = os.pipe()
        self._thread = threads.new_thread("root", self._serve)
        threads.start(self._thread)

    @classmethod
    def serving(cls, uid: UniqueId) -> Self:
        """The root of an id that was computed before it had one."""
        fields = fields_of(uid)
        return cls(Address(fields.host, fields.port), key=fields.root_key)

    def new_id(self) -> UniqueId:
        """A fresh id, good for one communicator."""
        if self._closing.locked():
            raise UsageError(f"the root at {self.address} is closed; start another")
        return random_id(self.address, self._key)

    def wait_for_late_comers(self) -> None:
        """If an init has just failed, give the ranks that it lacked a moment to hear why."""
        while time.monotonic() < self._registry.needed_until:
            time.sleep(POLL_INTERVAL_S)

    def close(self) -> None:
        """Fail the ranks that still wait, and free everything. Safe twice, and after a fork."""
        if self._pid == os.getpid() and self._closing.acquire(blocking=False):
            os.write(self._stop_write, b"\0")
            self._thread.join()
            os.close(self._stop_read)
            os.close(self._stop_write)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self) -> None:
        poller = self._poller
        for source in (self._router, self._watched.monitor, self._stop_read):
            poller.register(source, zmq.POLLIN)
        try:
            due = math.inf
            while self._stop_read not in dict(poller.poll(_ms_until(due))):
                due = self._step()
            poller.unregister(self._stop_read)
            closed = TransportError(f"the root at {self.address} was closed before init ended")
            self._registry.fail_all(closed, time.monotonic())
            while (due := self._step()) < math.inf:
                poller.poll(_ms_until(due))
        finally:
            for first in list(self._first_roots):
                self.hang_up_on(first)
            self._watched.close(round(FLUSH_S * 1000))

    def _step(self) -> float:
        # Losses are noted before the inbox is read and acted on after, so that a rank's last
        # words come before its death.
        self._hear_from_above()
        self._note_losses()
        while True:
            lost, self._lost = self._lost, []
            while sockets.has_input(self._router):
                self._receive()
            if not lost and not self._lost:
                return self._server.flush(time.monotonic())
            for peer in lost:
                self._server.lose(peer, time.monotonic())

    def _receive(self) -> None:
        sender, frame, *_ = self._router.recv_multipart(copy=False)
        peer = sender.bytes
        if frame.bytes != _HELLO:
            self._server.receive(peer, frame.bytes, time.monotonic())
            return
        # A loss names only a descriptor, and numbers are soon reused. Earlier holders of this one
        # are cleared first; the sender goes on only if it outlives the welcome; so the next loss
        # under this number is its own.
        self._note_losses()
        self._peers_by_fd.setdefault(int(frame.get(zmq.SRCFD)), []).append(peer)
        self.send(peer, self._welcome)

    def _note_losses(self) -> None:
        for event, value in self._watched.events():
            if event == zmq.EVENT_DISCONNECTED:
                self._lost += self._peers_by_fd.pop(value, [])
            elif value == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
                self.saw_wrong_key = True

    def _hear_from_above(self) -> None:
        for first, connection in list(self._first_roots.items()):
            try:
                while connection.has_news:
                    self._server.receive_from_above(connection.poll(0))
                if connection.state is State.LOST:
                    raise TransportError("")
                if not (connection.is_pending or connection.state is State.WELCOMED):
                    raise connection.explain(Address(first.host, first.port))
            except TransportError as error:
                self.hang_up_on(first)
                self._server.lose_above(first, str(error))

    # ---- What the server calls: `server.Wires` ----

    def send_up(self, first: FirstRoot, message: bytes) -> None:
        if first not in self._first_roots:
            address, patient = Address(first.host, first.port), first.may_be_late
            try:
                connection = Connection(address, first.key, nranks=MAX_RANKS, patient=patient)
            except TransportError as error:
                self._server.lose_above(first, str(error))
                return
            self._first_roots[first] = connection
            for source in connection.sources:
                self._poller.register(source, zmq.POLLIN)
        self._first_roots[first].send_packed(message)

    def hang_up_on(self, first: FirstRoot) -> None:
        if connection := self._first_roots.pop(first, None):
            for source in connection.sources:
                self._poller.unregister(source)
            connection.close()

    def send(self, peer: bytes, message: bytes) -> None:
        self._router.send(peer, zmq.SNDMORE)  # A ROUTER never blocks: it drops what cannot go.
        self._router.send(message)


def random_id(address: Address, root_key: bytes) -> UniqueId:
    """A fresh id for a root that is running."""
    nonce = os.urandom(KEY_BYTES)
    return Fields(*address, root_key, nonce, namespace=namespace_of(address)).to_id()


def _ms_until(due: float) -> int | None:
    return None if due == math.inf else max(0, math.ceil((due - time.monotonic()) * 1000))
