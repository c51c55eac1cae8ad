"""Links through shared memory: a nameless memory file, passed over a Unix socket."""

import contextlib
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence

from ccl._os import Mapping, memory_file
from ccl.errors import TransportError
from ccl.transports import _links
from ccl.transports.interface import Link, Meeting, Transport


class _Board:
    """Where a rank stages what is for its whole host. It lasts until the last link has closed."""

    def __init__(self) -> None:
        self.fd = memory_file("ccl-board", _links.BOARD_BYTES)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.memory = Mapping(self.fd, writable=True)


class ShmLink(Link):
    def __init__(self, board: _Board, fds: Sequence[int], side: int, peer_pid: int) -> None:
        """The descriptors are the link's memory, the peer's board and the peer's doorbell."""
        self._board = board
        self._memory, self._peer_board = (Mapping(fd, writable=True) for fd in fds[:2])
        self._side = side
        self._peer_pid = peer_pid
        self._doorbell = os.dup(fds[2])

    def _native(self) -> _links.NativeLink:
        mappings = self._memory, self._board.memory, self._peer_board
        return _links.over_memory(*mappings, self._side, self._doorbell, self._peer_pid)

    def close(self, linger_s: float) -> None:
        os.close(self._doorbell)  # What we wrote lives on in the peer's mappings.
        del self._memory, self._board, self._peer_board


class ShmTransport(Transport):
    same_host_only = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live_board: Callable[[], _Board | None] = lambda: None

    def open(self, meeting: Meeting) -> Link:
        with self._lock:
            board = self._live_board() or _Board()
            self._live_board = weakref.ref(board)
        first = meeting.rank < meeting.peer
        fds: list[int] = []
        try:
            if first:
                fds.append(_new_file())
            meeting.send(b"", [*fds, board.fd, meeting.doorbell])
            meeting.receive(fds)
            if len(fds) != 3:
                raise TransportError("no descriptors are left; raise the limit (ulimit -n)")
            side = _links.SIDE_FIRST if first else _links.SIDE_SECOND
            return ShmLink(board, fds, side, _peer_pid(meeting.socket))
        finally:
            del board  # Or an error's traceback would keep it open.
            for fd in fds:
                os.close(fd)


def loopback_link(doorbell: int) -> Link:
    """A link from a rank to itself."""
    with contextlib.ExitStack() as stack:
        board, fd = _Board(), _new_file()
        stack.callback(os.close, fd)
        return ShmLink(board, (fd, board.fd, doorbell), _links.SIDE_LOOPBACK, os.getpid())


def _new_file() -> int:
    return memory_file("ccl-link", _links.SHM_FILE_BYTES)


def _peer_pid(sock: socket.socket) -> int:
    """As our pid namespace knows the peer; 0 if it does not."""
    credentials = struct.Struct("iII")
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return int(credentials.unpack(raw)[0])
