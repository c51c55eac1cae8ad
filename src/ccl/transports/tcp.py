"""Connections over plain TCP: the authenticated socket of the meeting is kept."""

import contextlib
import select
import socket
import time

from ccl.bootstrap.control import close_in_forked_child
from ccl.transports import _links
from ccl.transports.interface import Connection, Meeting, Transport


class TcpConnection(Connection):
    # No keepalive or user timeout here: a stopped peer fills its window, and must count as slow.
    # The control connection is what notices a silent host.

    def __init__(self, sock: socket.socket, doorbell: int) -> None:
        self._socket = sock
        close_in_forked_child(sock)
        self.native = _links.over_socket(sock.fileno(), doorbell)

    def close(self, linger_s: float) -> None:
        with contextlib.suppress(OSError, ValueError):  # The latter: it is closed already.
            self._drain(time.monotonic() + linger_s)
        self.native.close()
        self._socket.close()

    def _drain(self, deadline: float) -> None:
        """Wait until the peer's kernel has all that was written by links that closed in order.

        Bytes that reach a closed socket reset the connection, which drops what is still unsent.
        """
        poller, native = select.poll(), self.native
        poller.register(self._socket, select.POLLIN)
        native.clean_up({})  # So do bytes that are left unread.
        while native.owes_delivery and not native.is_broken and time.monotonic() < deadline:
            poller.poll(1)
            native.clean_up({})


class TcpTransport(Transport):
    def open(self, meeting: Meeting) -> Connection:
        sock = meeting.socket
        # Within a host nothing is congested, and the pacing of the likes of BBR only costs time.
        with contextlib.suppress(OSError):
            if sock.getsockname()[0] == sock.getpeername()[0]:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        return TcpConnection(sock.dup(), meeting.doorbell)
