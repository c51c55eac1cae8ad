"""Links through shared memory: a nameless memory file, passed over a Unix socket."""

import contextlib
import os
import socket
import struct

from ccl._os import Mapping, memory_file
from ccl.errors import TransportError
from ccl.transports import _links
from ccl.transports.interface import Link, Meeting, Transport


class ShmLink(Link):
    def __init__(self, memory_fd: int, side: int, doorbell: int, peer_pid: int) -> None:
        self._memory = Mapping(memory_fd, writable=True)
        self._side = side
        self._peer_pid = peer_pid
        self._doorbell = os.dup(doorbell)

    def native(self) -> _links.NativeLink:
        return _links.over_memory(self._memory, self._side, self._doorbell, self._peer_pid)

    def close(self, linger_s: float) -> None:
        os.close(self._doorbell)  # What we wrote lives on in the peer's mapping.
        del self._memory


class ShmTransport(Transport):
    same_host_only = True

    def open(self, meeting: Meeting) -> Link:
        first = meeting.rank < meeting.peer
        fds: list[int] = []  # The memory file, then the peer's doorbell.
        try:
            if first:
                fds.append(_new_file())
            meeting.send(b"", [*fds, meeting.doorbell])
            meeting.receive(fds)
            if len(fds) != 2:
                raise TransportError("no descriptors are left; raise the limit (ulimit -n)")
            side = _links.SIDE_FIRST if first else _links.SIDE_SECOND
            return ShmLink(fds[0], side, fds[1], _peer_pid(meeting.socket))
        finally:
            for fd in fds:
                os.close(fd)


def loopback_link(doorbell: int) -> Link:
    """A link from a rank to itself."""
    with contextlib.ExitStack() as stack:
        fd = _new_file()
        stack.callback(os.close, fd)
        return ShmLink(fd, _links.SIDE_LOOPBACK, doorbell, os.getpid())


def _new_file() -> int:
    return memory_file("ccl-link", _links.SHM_FILE_BYTES)


def _peer_pid(sock: socket.socket) -> int:
    """As our pid namespace knows the peer; 0 if it does not."""
    credentials = struct.Struct("iII")
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return int(credentials.unpack(raw)[0])
