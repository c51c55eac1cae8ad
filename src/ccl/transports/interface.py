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
    """An authenticated connection between two ranks, over which they set up one link.

    ccl makes one on each rank, and passes it to `Transport.open`.

    Example:
        >>> from ccl.transports import register_transport
        >>> from ccl.transports.zeromq import ZmqTransport
        >>> class Greeting(ZmqTransport):
        ...     def open(self, meeting):
        ...         meeting.send(b"hello from %d" % meeting.rank)
        ...         assert meeting.receive() == b"hello from %d" % meeting.peer
        ...         return super().open(meeting)
        >>> register_transport("greeting", Greeting)
        >>> with comm.split(0, config=ccl.Config(transport="greeting")) as child:
        ...     child.all_reduce(1)
        2
    """

    rank: int
    """The rank at this end."""
    peer: int
    """The rank at the other end."""
    socket: socket.socket
    """A Unix socket if the transport is `same_host_only`, and else a TCP socket.

    It is closed once `open` has returned, so a link that wants it keeps a `dup()`.
    """
    secret: bytes = dataclasses.field(repr=False)
    """32 bytes that only members of the communicator know, and that no other link has."""
    doorbell: int
    """An eventfd that wakes this rank's process, for a link that has no descriptor to poll.

    It stays ccl's: you may write to it, but must not read it or close it.
    """
    abort: AbortFlag
    """Call `abort.check()` at least every 50 ms in any wait of your own. It raises to end it."""

    def send(self, note: bytes, fds: list[int] | None = None) -> None:
        """Send the peer a note of up to 4 KiB, such as an address. It is not encrypted.

        On a Unix socket, up to 4 descriptors may go with it, and you still own them. This does not
        wait for the peer's `receive`.

        Raises:
            TransportError: The note is too long.
        """
        if len(note) > MAX_NOTE_BYTES:
            raise TransportError(f"a note has {MAX_NOTE_BYTES} bytes at most, not {len(note)}")
        self._send_frame(len(note), note, fds or [])

    def receive(self, fds: list[int] | None = None) -> bytes:
        """Wait for the peer's next note, and return it.

        Descriptors that come with it are added to the list `fds`, and are yours to close. If the
        communicator fails meanwhile, this raises its error.

        Raises:
            TransportError: The peer has given up or hung up, as it does if its `open` raises.
        """
        length = int.from_bytes(self._receive_exactly(2, fds), signed=True)
        note = self._receive_exactly(min(abs(length), MAX_NOTE_BYTES), None)
        if length < 0:
            raise TransportError(f"on rank {self.peer}: {note.decode(errors='replace')}")
        return note

    def give_up(self, reason: str) -> None:
        """Make the peer's next `receive` raise, with this reason. ccl does so if `open` raises."""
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

    This is the type that `Transport.open` returns. Derive yours from `StreamLink`, since the other
    kinds are private.
    """

    @abc.abstractmethod
    def _native(self) -> _links.NativeLink:
        """The object through which the engine uses this link. Asked for once."""

    @abc.abstractmethod
    def close(self, linger_s: float) -> None:
        """Free all that the link holds.

        First it waits for what was written to leave, but for `linger_s` seconds at most.
        """


class Connection(Link):
    """What the built-in transports open: it carries any number of links between two processes."""

    native: _links.NativeConnection

    def _native(self) -> _links.NativeLink:
        link = self.native.open_link(0, 0, 0, 0)  # For a plugin that hands it on as one link.
        link.linger()
        return link


class StreamLink(Link):
    """The base class of links that are written in Python.

    Implement `write`, `read_into`, `wait_for` and `close`. One thread at a time calls a link, and
    only `close` may block. The views that it is given are valid during the call only. An exception
    from any method breaks the link, and the call that used it raises `TransportError`.

    Example:
        A link that counts the bytes which it writes to another:

        >>> from ccl.transports import StreamLink
        >>> class Counting(StreamLink):
        ...     def __init__(self, inner):
        ...         self.inner, self.written_bytes = inner, 0
        ...     def write(self, data):
        ...         self.written_bytes += (nbytes := self.inner.write(data))
        ...         return nbytes
        ...     def read_into(self, buffer):
        ...         return self.inner.read_into(buffer)
        ...     def wait_for(self, reading, writing):
        ...         return self.inner.wait_for(reading, writing)
        ...     def close(self, linger_s):
        ...         self.inner.close(linger_s)
    """

    @abc.abstractmethod
    def write(self, data: memoryview) -> int:
        """Take some of `data`, and return how many bytes that was, or 0 if there is no room now.

        What was taken must reach the peer with no further call.
        """

    @abc.abstractmethod
    def read_into(self, buffer: memoryview) -> int:
        """Fill the start of `buffer`, and return how many bytes that was, or 0 if none have come.

        It must raise, with any exception, once the peer has closed its end and all that the peer
        wrote has been read.
        """

    @abc.abstractmethod
    def wait_for(self, reading: bool, writing: bool) -> tuple[int, int]:
        """Return a descriptor, and the `select.poll` events on which ccl may sleep.

        `reading` and `writing` say whether ccl waits to call `read_into`, `write` or both. The
        descriptor must be ready whenever such a call that gave 0 might now give more, even if
        another call came in between. It may be ready for nothing at times, but not always.
        """

    def _native(self) -> _links.NativeLink:
        return _links.over_plugin(self)


class Transport(abc.ABC):
    """The base class of transports, which open links between two ranks.

    Each communicator makes one instance, with no arguments, and shares its links with no other.

    Example:
        >>> from ccl.transports.zeromq import ZmqTransport
        >>> class Logged(ZmqTransport):
        ...     def open(self, meeting):
        ...         print(f"rank {meeting.rank} opens a link to rank {meeting.peer}")
        ...         return super().open(meeting)
    """

    same_host_only: ClassVar[bool] = False
    """Whether it can link only the ranks of one host. If so, they meet on a Unix socket."""

    @abc.abstractmethod
    def open(self, meeting: Meeting) -> Link:
        """Set up a link to `meeting.peer`, and return this rank's end, which ccl will close.

        It runs on both ranks at once, in a thread for each link, and may block. Two ranks may have
        several links. If it raises, the ranks get a `TransportError`.
        """
