"""Passes a large table from rank to rank, so that the root sends it once.

That is for jobs of more than `checkin.MOST_DIRECT_RANKS`. The first rank of a host gets the table
from another host's, passes it on to FANOUT more hosts, and gives the others of its own host a
memory file of it. Over TCP it is encrypted, and a rank believes only what has the digest that the
root gave it. Nothing here raises: a rank whose source has died or stopped asks the root, and the
dead rank is later named like any other.
"""

import contextlib
import functools
import hashlib
import hmac
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

from ccl._os import Mapping, memory_file
from ccl.bootstrap.table import Table
from ccl.bootstrap.unique_id import KEY_BYTES, derive_key
from ccl.threads import POLL_INTERVAL_S

FANOUT = 8
PATIENCE_S = 2.0
"""For each hop from the root, so that below a stopped rank only the nearest give up."""


class Route(NamedTuple):
    """What the root tells a rank of its part."""

    key: bytes
    digest: bytes
    nbytes: int
    source: int | None
    """The rank to get it from; None for the root."""
    address: Any
    """That rank's: the name of a Unix socket, or an IP address and a port."""
    patience_s: float
    n_takers: int
    lingers: bool
    """A root runs in its process, so it must wait to be released."""


def plan_routes(
    packed: bytes, key: bytes, relays: Sequence[Any], lingers: Sequence[bool]
) -> list[Route]:
    """`relays` has each rank's `Relay.address`, or None."""
    table, heads, head_by_host = Table(packed), list[int](), dict[tuple[int, int], int]()
    sources: list[tuple[int | None, Any]] = []
    depths, n_takers = [0] * len(table), [0] * len(table)
    for rank, host in enumerate(zip(table.machines, table.hosts, strict=True)):
        if (source := head_by_host.get(host)) is not None:
            sources.append((source, relays[source][2]))
        else:
            source = heads[(len(heads) - 1) // FANOUT] if heads else None
            sources.append((source, None if source is None else relays[source][:2]))
            if relays[rank]:
                heads.append(head_by_host.setdefault(host, rank))
        if source is not None:
            depths[rank] = depths[source] + 1
            n_takers[source] += 1
    common = key, hashlib.sha256(packed).digest(), len(packed)
    return [
        Route(*common, *source, (depth + 1) * PATIENCE_S, count, must_linger)
        for source, depth, count, must_linger in zip(
            sources, depths, n_takers, lingers, strict=True
        )
    ]


def cipher(data: bytes | bytearray, key: bytes) -> bytes:
    """Its own inverse. A key serves one table only."""
    stream = hashlib.shake_128(key).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))


def is_genuine(packed: Any, route: Route) -> bool:
    return hashlib.sha256(packed).digest() == route.digest


def fetch(route: Route, is_aborted: Callable[[], object]) -> Any:
    """The packed table, or None. It gives up once `is_aborted`."""
    is_local = isinstance(route.address, bytes)
    family = socket.AF_UNIX if is_local else _family_of(route.address[0])
    with contextlib.suppress(OSError), socket.socket(family) as sock:
        sock.setblocking(False)
        sock.connect_ex(route.address if is_local else tuple(route.address))

        def when_ready(events: int) -> socket.socket:
            with selectors.PollSelector() as selector:
                selector.register(sock, events)
                deadline = time.monotonic() + route.patience_s
                while not selector.select(POLL_INTERVAL_S):
                    if is_aborted() or time.monotonic() > deadline:
                        raise TimeoutError
            return sock

        when_ready(selectors.EVENT_WRITE).send(_ticket(route, route.source, family))
        if is_local:
            _, fds, *_ = socket.recv_fds(
                when_ready(selectors.EVENT_READ), 1, 1, socket.MSG_CMSG_CLOEXEC
            )
            if not fds:
                return None
            with open(fds[0], "rb", 0) as file:
                packed: Any = Mapping(file.fileno(), writable=False)
        else:
            rest = memoryview(sealed := bytearray(route.nbytes))
            while rest and (nbytes := when_ready(selectors.EVENT_READ).recv_into(rest)):
                rest = rest[nbytes:]
            packed = cipher(sealed, route.key)
        return packed if is_genuine(packed, route) else None
    return None


class Relay:
    """A rank's listeners, from before its check-in. Takers wait in their backlogs."""

    def __init__(self, ip: str) -> None:
        self.address: tuple[str, int, bytes] | None = None
        self._open = contextlib.ExitStack()
        self._listeners: list[socket.socket] = []
        with contextlib.suppress(OSError):
            for family, address in (_family_of(ip), (ip, 0)), (socket.AF_UNIX, ""):
                self._listeners.append(listener := self._open.enter_context(socket.socket(family)))
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                listener.setblocking(False)
            remote, local = (listener.getsockname() for listener in self._listeners)
            self.address = ip, remote[1], local

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def serve(self, packed: Any, rank: int, route: Route, is_aborted: Callable[[], object]) -> Any:
        """Pass the table on. Gives it back, in the memory that the host shares if it can."""
        with (
            contextlib.suppress(OSError),
            selectors.DefaultSelector() as selector,
            open(memory_file("ccl-table", route.nbytes), "wb") as file,
        ):
            file.write(packed)
            file.flush()
            packed = Mapping(file.fileno(), writable=False)
            sealed = functools.cache(lambda: memoryview(cipher(bytes(packed), route.key)))
            for listener in self._listeners:
                selector.register(listener, selectors.EVENT_READ)
            n_left, deadline = route.n_takers, time.monotonic() + PATIENCE_S
            while n_left and time.monotonic() < deadline and not is_aborted():
                for ready, _ in selector.select(POLL_INTERVAL_S):
                    sock, rest = cast(socket.socket, ready.fileobj), ready.data
                    if sock in self._listeners:
                        caller = self._open.enter_context(sock.accept()[0])
                        caller.setblocking(False)
                        selector.register(caller, selectors.EVENT_READ)
                        continue
                    if rest or _shows(sock, _ticket(route, rank, sock.family)):
                        is_local = sock.family == socket.AF_UNIX
                        rest = _send(sock, file.fileno() if is_local else rest or sealed())
                        n_left, deadline = n_left - (not rest), time.monotonic() + PATIENCE_S
                    if rest:
                        selector.modify(sock, selectors.EVENT_WRITE, rest)
                    else:
                        selector.unregister(sock)
        return packed


def _shows(sock: socket.socket, ticket: bytes) -> bool:
    try:
        return hmac.compare_digest(sock.recv(KEY_BYTES), ticket)
    except OSError:
        return False


def _send(sock: socket.socket, what: int | memoryview) -> memoryview | None:
    """A descriptor, or some of these bytes. Gives those that are still to go."""
    try:
        if isinstance(what, memoryview):
            return what[sock.send(what, socket.MSG_NOSIGNAL) :]
        socket.send_fds(sock, [b"\0"], [what], socket.MSG_NOSIGNAL)
    except OSError:
        pass  # The taker has gone.
    return None


def _ticket(route: Route, source: int | None, family: int) -> bytes:
    """One that was overheard on a network does not get the memory file."""
    return derive_key(route.key, f"rank {source}, {family == socket.AF_UNIX}")


def _family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET
