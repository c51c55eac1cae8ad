"""Links over plain TCP: the authenticated connection of the meeting becomes the link."""

import contextlib
import select
import socket
import time

from ccl.bootstrap.control import close_in_forked_child
from ccl.bootstrap.control.sockets import has_unacknowledged_bytes
from ccl.transports import _links
from ccl.transports.interface import Link, Meeting, Transport


class TcpLink(Link):
    # No keepalive or user timeout here: a stopped peer fills its window, and must count as slow.
    # The control connection is what notices a silent host.

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        close_in_forked_child(sock)

    def _native(self) -> _links.NativeLink:
        return _links.over_socket(self._socket)

    def close(self, linger_s: float) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._drain(time.monotonic() + linger_s)

    def _drain(self, deadline: float) -> None:
        """Wait until the peer's kernel has all that we wrote.

        Bytes that reach a closed socket reset the connection, which drops what is still unsent.
        """
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while has_unacknowledged_bytes(self._socket) and time.monotonic() < deadline:
            if poller.poll(1) and not self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                return


class TcpTransport(Transport):
    def open(self, meeting: Meeting) -> Link:
        sock = meeting.socket
        # Within a host nothing is congested, and the pacing of the likes of BBR only costs time.
        with contextlib.suppress(OSError):
            if sock.getsockname()[0] == sock.getpeername()[0]:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        return TcpLink(sock.dup())
