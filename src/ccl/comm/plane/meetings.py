"""Meetings: two ends set up a connection or a plugin's link, each in a short-lived thread.

They keep it only if both succeeded.
"""

import contextlib
import errno
import socket
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence

from ccl.abort import AbortFlag
from ccl.errors import Error
from ccl.log import logger
from ccl.threads import News, start_thread
from ccl.transports.interface import Link, Meeting, Transport

_JOIN_S = 2.0  # A meeting sees the abort flag within a tick, unless a plugin blocks.


class NoTransportError(Exception):
    """Says how each transport failed."""


class Meetings:
    """Those of a process, or of one communicator that has a plugin's links."""

    def __init__(
        self, transports: Mapping[str, Transport], doorbell: int, abort: AbortFlag
    ) -> None:
        self.transports, self._doorbell, self._abort = transports, doorbell, abort
        self._under_way: dict[object, Hashable] = {}
        self._lock, self._ended = threading.Lock(), News()
        self._is_closed = False

    def __contains__(self, key: Hashable) -> bool:
        return key in list(self._under_way.values())

    def start(self, key: Hashable, attend: Callable[[], Callable[[], None] | None]) -> bool:
        """On the control thread. False after `close`; TransportError if there is no thread.

        What `attend` gives is called once the meeting no longer counts as under way.
        """
        token = object()

        def run() -> None:
            try:
                afterwards = attend()
            finally:
                del self._under_way[token]
                self._ended.announce()
            if afterwards:
                afterwards()

        with self._lock:
            if self._is_closed:
                return False
            self._under_way[token] = key
        try:
            start_thread("link", run)
        except Error:
            del self._under_way[token]
            raise
        return True

    def answer(self, key: Hashable, sock: socket.socket, attend: Callable[[], None]) -> None:
        """The same for the end that was dialled. Its dialler hears why it fails, and decides."""

        def attend_quietly() -> None:
            with contextlib.suppress(Exception):
                attend()

        try:
            if self.start(key, attend_quietly):
                return
        except Error as error:
            with contextlib.suppress(OSError):
                Meeting(0, 0, sock, b"", self._doorbell, self._abort).give_up(str(error))
        sock.close()

    def dial(
        self,
        names: Sequence[str],
        call: Callable[[str, bool], socket.socket],
        ranks: tuple[int, int],
        secret: bytes,
    ) -> tuple[Link, str]:
        """Try the transports in turn. `call` dials for one, by a Unix socket or not."""
        faults = []
        for name in names:
            try:
                sock = call(name, self.transports[name].same_host_only)
                return self.meet(name, sock, ranks, secret), name
            except Exception as error:
                self._abort.check()
                faults.append(f"by transport {name!r}: {explain(error)}")
                logger.info("rank %d cannot reach rank %d %s", *ranks, faults[-1])
        raise NoTransportError("; nor ".join(faults))

    def meet(self, name: str, sock: socket.socket, ranks: tuple[int, int], secret: bytes) -> Link:
        """`ranks` are this end's and the other's."""
        meeting = Meeting(*ranks, sock, secret, self._doorbell, self._abort)
        with sock, contextlib.ExitStack() as undo:
            try:
                link = self.transports[name].open(meeting)
                if not isinstance(link, Link):
                    raise TypeError(f"open gave {link!r}, expected a StreamLink")
                undo.callback(link.close, 0)
            except Exception as error:
                with contextlib.suppress(OSError):
                    meeting.give_up(explain(error))
                raise
            meeting.send(b"")
            meeting.receive()
            undo.pop_all()
        return link

    def close(self) -> None:
        """Wait for those under way, and start no more."""
        with self._lock:
            self._is_closed = True
        self._ended.wait_until(lambda: not self._under_way, _JOIN_S)


def explain(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    out_of_descriptors = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    remedy = "; raise the limit on descriptors (ulimit -n)" if out_of_descriptors else ""
    return f"{type(error).__name__}: {error}{remedy}"
