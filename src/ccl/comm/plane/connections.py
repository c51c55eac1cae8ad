"""What all the communicators of a process share: its doorbell, and its connections to the others.

Over a connection, opening a link takes no message, descriptor or thread. The connection itself is
opened by the first communicator that needs it, and stays until the process has closed its last.
Of two processes the same one always dials, so dials never cross.

A connection is *retired* when it breaks or its peer ends. The communicators that are older than
that keep it, since it may hold what was sent to them, and later ones get a new connection.
"""

import dataclasses
import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from ccl.abort import AbortFlag
from ccl.bootstrap.control import Chore, Descriptor, Endpoint
from ccl.comm.plane.meetings import Meetings, NoTransportError
from ccl.comm.table import Member, Members
from ccl.errors import AbortedError, Error, TransportError
from ccl.threads import POLL_INTERVAL_S
from ccl.transports.interface import Connection, Link
from ccl.transports.registry import AUTOMATIC, load_transport
from ccl.transports.shm import loopback_connection

_MOST_CLOSED = 4096  # What comes for a rank after so many later ones have closed is never freed.

_lock = threading.RLock()  # Guards `_current` and its tables. Nothing under it blocks.
_current: "Connections | None" = None


class Route(NamedTuple):
    """Which connection a link takes. Both ends come to the same one."""

    peer_id: bytes
    own_ip: str
    peer_ip: str
    dials: bool
    transports: tuple[str, ...]
    channel: int


@dataclasses.dataclass(eq=False, slots=True)
class Shared:
    connection: Connection
    transport: str
    process_id: bytes
    retired_in: float = math.inf
    """The last epoch whose communicators use it."""


Listener = Callable[[Route, str | None], None]
"""Hears that a route has a connection, or why it got none. It must not block."""


class Lease:
    """One rank's use of the process's connections."""

    connections: "Connections"
    epoch = 0
    members: Members | None = None
    name: int | None = None
    """As `NativeConnection.clean_up` knows this rank."""
    is_taken = False

    def take(self, parent: "Lease | None") -> None:
        """The child of a `parent` uses the same connections as that. Twice is as once."""
        global _current
        with _lock:
            if not self.is_taken:
                self.connections = _current = _current or Connections()
                self.epoch = parent.epoch if parent else _current.retire_broken()
                self.is_taken = True
            self.connections.leases[self] = None

    def release(self, linger_s: float, may_wait: bool) -> None:
        """After its links have closed. The last waits for what is unsent. Twice is as once."""
        global _current
        if not self.is_taken:
            return
        connections = self.connections
        with _lock:
            connections.leases.pop(self, None)
            connections.linger_s = max(connections.linger_s, linger_s)
            if (is_last := not connections.leases) and _current is connections:
                _current = None
        if is_last:
            connections.close(connections.linger_s if may_wait else 0)
        else:
            connections.note_close(self.name)
        self.is_taken = False


class Connections:
    """It lasts from the first lease to the last, and is its endpoint's `ProcessHandler`."""

    def __init__(self) -> None:
        try:
            self.doorbell = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        except OSError as error:
            raise TransportError(
                f"cannot make a communicator: {error.strerror}; raise the limit (ulimit -n)"
            ) from error
        self.leases: dict[Lease, None] = {}
        self.linger_s = 0.0
        """The longest that a closed rank would have waited for its bytes to leave."""
        self._closing = threading.RLock()
        self.listeners: dict[Listener, None] = {}
        self._abort = AbortFlag()
        transports = {name: load_transport(name) for name in AUTOMATIC}
        self.meetings = Meetings(transports, self.doorbell.fileno(), self._abort)
        self._id = b""
        self._endpoint: Endpoint | None = None
        self._by_route: dict[Route, tuple[Shared, ...]] = {}  # Oldest first.
        self._retired: dict[Shared, Route] = {}
        self._loopback: Shared | None = None
        self._epoch = 0
        self._closed: dict[int, None] = {}  # The names of leases, oldest first.
        self._cleaning: Chore | None = None

    def serve(self, endpoint: Endpoint) -> bytes:
        """Answer the dials that come to the endpoint. Gives the id by which peers know us there."""
        with _lock:
            if (
                endpoint is not self._endpoint
            ):  # The last one ended, and its peers have forgotten us.
                self._retire(self._all(), for_all=True)
                self._endpoint, self._id = endpoint, os.urandom(16)
                self._cleaning = Chore(endpoint.loop, POLL_INTERVAL_S, self.clean_up)
                endpoint.router.process_handler = self
            return self._id

    # ---- Finding and opening ----

    def find(self, route: Route, epoch: int) -> Shared | None:
        for shared in self._by_route.get(route, ()):
            if shared.retired_in >= epoch:
                return shared
        return None

    def loopback(self) -> Shared:
        """For a rank's links to itself."""
        with _lock:
            if not self._loopback:
                self._loopback = Shared(loopback_connection(self.doorbell.fileno()), "shm", b"")
            return self._loopback

    def dial(self, route: Route, peer: Member, ranks: tuple[int, int]) -> None:
        """On the control thread: begin to open a connection, unless that has been done.

        The ranks, ours and the peer's, are those of some communicator, and only for messages.
        """
        endpoint = self._endpoint
        assert endpoint
        theirs = Route(
            self._id, route.peer_ip, route.own_ip, False, route.transports, route.channel
        )
        hello = {"route": theirs, "process": endpoint.process_id, "ranks": ranks[::-1]}

        def call(name: str, is_local: bool) -> socket.socket:
            message = hello | {"transport": name}
            return endpoint.dial(peer.contact, message, local=is_local, abort=self._abort)

        def attend() -> Callable[[], None] | None:
            try:
                link, name = self.meetings.dial(route.transports, call, ranks, b"")
            except (NoTransportError, Error) as error:
                return functools.partial(self._tell, route, str(error))
            self._keep(route, link, name, peer.contact.process_id)
            return None

        try:
            if route not in self.meetings and not self.find(route, self._epoch):
                self.meetings.start(route, attend)
        except Error as error:
            self._tell(route, f"as it {error}")

    def on_connection(self, hello: dict[str, Any], sock: socket.socket) -> None:
        route = Route(*hello["route"])
        route, name = route._replace(transports=tuple(route.transports)), hello["transport"]

        def attend() -> None:
            link = self.meetings.meet(name, sock, tuple(hello["ranks"]), b"")
            self._keep(route, link, name, hello["process"])

        self.meetings.answer(route, sock, attend)

    def _keep(self, route: Route, link: Link, name: str, process_id: bytes) -> None:
        with _lock:
            if self._abort.error:
                link.close(0)
                return
            self._retire([(route, old) for old in self._by_route.get(route, ())])
            shared = Shared(cast(Connection, link), name, process_id)
            self._by_route[route] = (*self._by_route.get(route, ()), shared)
        self._tell(route, None)

    def _tell(self, route: Route, fault: str | None) -> None:
        for listener in list(self.listeners):
            listener(route, fault)

    # ---- Retiring ----

    def retire_broken(self) -> int:
        """Gives the epoch of a communicator that begins now."""
        with _lock:
            self._retire([each for each in self._all() if each[1].connection.native.is_broken])
            return self._epoch

    def on_process_end(self, process_id: bytes) -> None:
        with _lock:
            ended = [each for each in self._all() if each[1].process_id == process_id]
            for _, shared in ended:
                shared.connection.native.note_peer_end()
            self._retire(ended)
            self._drop_unneeded()

    def _all(self) -> list[tuple[Route, Shared]]:
        return [(route, shared) for route, each in self._by_route.items() for shared in each]

    def _retire(self, connections: list[tuple[Route, Shared]], for_all: bool = False) -> None:
        for route, shared in connections:
            shared.retired_in = -1 if for_all else min(shared.retired_in, self._epoch)
            self._retired[shared] = route
        self._epoch += bool(connections)

    def _drop_unneeded(self) -> None:
        for shared, route in list(self._retired.items()):
            if not any(_may_need(lease, shared) for lease in self.leases):
                self._drop(route, shared, 0)

    def _drop(self, route: Route, shared: Shared, linger_s: float) -> None:
        shared.connection.close(linger_s)
        if rest := tuple(other for other in self._by_route.get(route, ()) if other is not shared):
            self._by_route[route] = rest
        else:
            self._by_route.pop(route, None)
        self._retired.pop(shared, None)

    # ---- Closing ----

    def note_close(self, name: int | None) -> None:
        """A rank has closed, and others go on."""
        with _lock:
            if name is not None:
                self._closed[name] = None
            if self._retired:
                self._drop_unneeded()
        self.clean_up_soon()

    def clean_up_soon(self) -> None:
        if self._cleaning:
            self._cleaning.request()

    def clean_up(self) -> None:
        """On the control thread: take in what nobody is reading, and free what nobody will."""
        with _lock:
            if self._abort.error:
                return
            connections = [shared.connection.native for _, shared in self._all()]
            are_clean = [connection.clean_up(self._closed) for connection in connections]
            if len(self._closed) > 2 * _MOST_CLOSED:
                self._closed = dict.fromkeys(list(self._closed)[-_MOST_CLOSED:])
        if not all(are_clean):
            self.clean_up_soon()

    def close(self, linger_s: float) -> None:
        """After the last lease. What an interrupt leaves undone, another call does."""
        with _lock:
            self._abort.set(AbortedError("the process has closed its last communicator"))
            self._retired.clear()
            if self._endpoint and self._endpoint.router.process_handler is self:
                self._endpoint.router.process_handler = None
        self.meetings.close()
        deadline = time.monotonic() + linger_s
        with self._closing:
            for route, shared in self._all():
                self._drop(route, shared, max(0, deadline - time.monotonic()))
            if self._loopback:
                self._loopback.connection.close(0)
            self.doorbell.close()


def _may_need(lease: Lease, shared: Shared) -> bool:
    return lease.epoch <= shared.retired_in and (
        lease.members is None or lease.members.includes_process(shared.process_id)
    )


def _forget_in_child() -> None:
    global _current, _lock
    _current, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
