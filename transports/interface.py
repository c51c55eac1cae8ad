"""What a transport is. The built-in ones and plugins implement the same two classes."""

import abc
import dataclasses
import socket
from typing import ClassVar

from ccl.abort import AbortFlag
from ccl.errors import TransportError
from ccl.threads import POLL_INTERVAL_S
from ccl.transports import _links

MAX_NOTE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Meeting:
    """An authenticated connection between two ranks, over which they set up one link."""

    rank: int
    peer: int
    socket: socket.socket
    """A Unix socket if the transport is `same_host_only`, else TCP. It is closed afterwards."""
    secret: bytes = dataclasses.field(repr=False)
    """32 bytes that only members of the communicator know, and that no other link has."""
    doorbell: int
    """An eventfd that wakes this rank's process, for a link that has no descriptor to poll."""
    abort: AbortFlag

    def send(self, note: bytes, fds: list[int] | None = None) -> None:
        """Send up to MAX_NOTE_BYTES in the clear, and on a Unix socket some descriptors."""
        if len(note) > MAX_NOTE_BYTES:
            raise TransportError(f"a note has {MAX_NOTE_BYTES} bytes at most, not {len(note)}")
        self._send_frame(len(note), note, fds or [])

    def receive(self, fds: list[int] | None = None) -> bytes:
        """Wait for the peer's next note. Descriptors that come with it are added to `fds`."""
        length = int.from_bytes(self._receive_exactly(2, fds), signed=True)
        note = self._receive_exactly(min(abs(length), MAX_NOTE_BYTES), None)
        if length < 0:
            raise TransportError(f"on rank {self.peer}: {note.decode(errors='replace')}")
        return note

    def give_up(self, reason: str) -> None:
        """Make the peer's next `receive` raise."""
        note = reason.encode()[:MAX_NOTE_BYTES] or b"?"
        self._send_frame(-len(note), note, [])

    def _send_frame(self, length: int, note: bytes, fds: list[int]) -> None:
        frame = length.to_bytes(2, signed=True) + note
        self.socket.settimeout(None)  # A note fits the socket's buffer, so this cannot block.
        sent = socket.send_fds(self.socket, [frame], fds, socket.MSG_NOSIGNAL) if fds else 0
        if sent < len(frame):
            self.socket.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def _receive_exactly(self, nbytes: int, fds: list[int] | None) -> bytes:
        self.socket.settimeout(POLL_INTERVAL_S)
        data = b""
        while len(data) < nbytes:
            self.abort.check()
            try:
                if fds is None:
                    part = self.socket.recv(nbytes - len(data))
                else:
                    part, arrived, _, _ = socket.recv_fds(self.socket, nbytes - len(data), 4)
                    fds += arrived
            except TimeoutError:
                continue
            if not part:
                raise TransportError(f"rank {self.peer} hung up")
            data += part
        return data


class Link(abc.ABC):
    """One end of an ordered, reliable stream of bytes to a peer, and back.

    A plugin derives from `StreamLink`.
    """

    @abc.abstractmethod
    def _native(self) -> _links.NativeLink:
        """The object through which the engine uses this link. Asked for once."""

    @abc.abstractmethod
    def close(self, linger_s: float) -> None:
        """Free the link, after up to `linger_s` of waiting for what was written to leave."""


class Connection(Link):
    """What the built-in transports open: it carries any number of links between two processes."""

    native: _links.NativeConnection

    def _native(self) -> _links.NativeLink:
        link = self.native.open_link(0, 0, 0, 0)  # For a plugin that hands it on as one link.
        link.linger()
        return link


class StreamLink(Link):
    """A link written in Python. One thread calls it at a time, and no call but `close` blocks.

    An exception from any method breaks the link. The views are valid during the call only.
    """

    @abc.abstractmethod
    def write(self, data: memoryview) -> int:
        """Take some of `data` and return how many bytes; 0 if there is no room now.

        What was taken must reach the peer with no further call.
        """

    @abc.abstractmethod
    def read_into(self, buffer: memoryview) -> int:
        """Fill some of `buffer` and return how many bytes; 0 if none have arrived.

        Raises once the peer has closed its end, and all that it wrote has been read.
        """

    @abc.abstractmethod
    def wait_for(self, reading: bool, writing: bool) -> tuple[int, int]:
        """A descriptor and `select.poll` events that show when a call that gave 0 may not."""

    def _native(self) -> _links.NativeLink:
        return _links.over_plugin(self)


class Transport(abc.ABC):
    """A way to link two ranks. Each communicator makes an instance, with no arguments."""

    same_host_only: ClassVar[bool] = False

    @abc.abstractmethod
    def open(self, meeting: Meeting) -> Link:
        """Set up a link. Runs on both ranks at once, in a thread of its own, and may block."""
