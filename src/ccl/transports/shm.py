"""Connections through shared memory: a nameless memory file, passed over a Unix socket."""

import ctypes
import os
import resource
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence

from ccl._os import Mapping, memory_file
from ccl.bootstrap.control import Descriptor
from ccl.bootstrap.environment import launcher_pid
from ccl.errors import TransportError
from ccl.transports import _links
from ccl.transports.interface import Connection, Meeting, Transport

_PR_SET_PTRACER = 0x59616D61


class _Multicast:
    """Where a process stages what is for its whole host. It lasts as long as any connection."""

    def __init__(self) -> None:
        self.file = Descriptor(memory_file("ccl-multicast", _links.MULTICAST_BYTES))
        self.memory = Mapping(self.file.fileno(), writable=True)


class ShmConnection(Connection):
    def __init__(
        self, multicast: _Multicast, fds: Sequence[Descriptor], side: int, peer_pid: int
    ) -> None:
        """`fds` are the connection's file, and the peer's multicast buffer and doorbell."""
        file, peer_multicast, doorbell = fds
        buffers = multicast.memory, Mapping(peer_multicast.fileno(), writable=True)
        self.native = _links.over_memory(file.fileno(), side, *buffers, doorbell.fileno(), peer_pid)
        self._held: tuple[_Multicast, Descriptor, Descriptor] | None = multicast, file, doorbell
        peer_multicast.close()

    def close(self, linger_s: float) -> None:
        """What we wrote lives on in the peer's mappings. Ours go with the last link."""
        if self._held:
            self.native.close()
            for descriptor in self._held[1:]:
                descriptor.close()
            self._held = None
            del self.native


class ShmTransport(Transport):
    same_host_only = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live_multicast: Callable[[], _Multicast | None] = lambda: None

    def open(self, meeting: Meeting) -> Connection:
        with self._lock:
            if not (multicast := self._live_multicast()):
                _allow_siblings()
                self._live_multicast = weakref.ref(multicast := _Multicast())
        first = meeting.rank < meeting.peer
        fds: list[int] = []
        held: list[Descriptor] = []
        try:
            if first:
                fds.append(_new_file())
            try:
                meeting.send(b"", [*fds, multicast.file.fileno(), meeting.doorbell])
                meeting.receive(fds)
            finally:
                held += map(Descriptor, fds)
            if len(held) != 3:
                raise TransportError("no descriptors are left; raise the limit (ulimit -n)")
            side = _links.SIDE_FIRST if first else _links.SIDE_SECOND
            return ShmConnection(multicast, held, side, _peer_pid(meeting.socket))
        finally:  # Or an error's traceback would keep them open.
            del multicast
            held.clear()


def loopback_connection(doorbell: int) -> Connection:
    """For the links from a rank to itself."""
    multicast = _Multicast()
    fds = Descriptor(_new_file()), multicast.file, Descriptor(os.dup(doorbell))
    return ShmConnection(multicast, fds, _links.SIDE_LOOPBACK, os.getpid())


def _allow_siblings() -> None:
    """Yama lets only ancestors copy from a process, unless that names another and its descendants.
    Without Yama the call fails, and is not needed."""
    if pid := launcher_pid():
        ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_PR_SET_PTRACER, pid, 0, 0, 0)))


def _new_file() -> int:
    """It is sparse, but its length still counts against the limit on a file's size."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    is_limited = 0 <= limit_bytes < _links.SHM_FILE_BYTES
    return memory_file("ccl-link", limit_bytes if is_limited else _links.SHM_FILE_BYTES)


def _peer_pid(sock: socket.socket) -> int:
    """As our pid namespace knows the peer; 0 if it does not."""
    credentials = struct.Struct("iII")
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return int(credentials.unpack(raw)[0])
