"""An authenticated control connection: frames and descriptors in both directions."""

import array
import contextlib
import errno
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.bootstrap.control.frames import Frame, FrameWriter, Kind, Letter, Stream
from ccl.bootstrap.control.handshake import ProtocolError
from ccl.bootstrap.control.loop import READ, WRITE, Loop

MAX_FDS = 253  # The kernel's limit for one message.
_TCP_WINDOW_BYTES = 32 << 10
_UNIX_WINDOW_BYTES = 256 << 10
_READ_BYTES = 64 << 10
_FDS_SPACE = socket.CMSG_SPACE(MAX_FDS * array.array("i").itemsize)
_MAX_UNCLAIMED_BATCHES = 4
_LETTER_OVERHEAD_BYTES = 256
_KERNEL_IS_SHORT = frozenset({errno.ETOOMANYREFS, errno.ENOBUFS, errno.ENOMEM})
_SHORTAGE_PAUSE_S = 0.02


class Parcel(NamedTuple):
    """A letter on its way out. It is signed only once its place on a connection is known."""

    letter: Letter
    secret: bytes
    fds: Sequence[Descriptor] = ()


def footprint_bytes(letter: Letter) -> int:
    """About what a waiting letter costs in memory."""
    return len(letter.body) + _LETTER_OVERHEAD_BYTES


class Outbox:
    """What waits for a connection to be made, or for its window to open."""

    def __init__(self) -> None:
        self.parcels: deque[Parcel] = deque()
        self.nbytes = 0

    def put(self, parcel: Parcel) -> None:
        self.parcels.append(parcel)
        self.nbytes += footprint_bytes(parcel.letter)

    def take(self) -> Parcel:
        parcel = self.parcels.popleft()
        self.nbytes -= footprint_bytes(parcel.letter)
        return parcel


class Connection:
    """Only reading ends a connection, so all that the peer sent is delivered before `on_end`."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        sessions: tuple[bytes, bytes],
        outbox: Outbox,
        on_frame: Callable[[Frame, list[Descriptor]], None],
        on_end: Callable[[str], None],
    ) -> None:
        outgoing_session, incoming_session = sessions
        self.sock = sock
        self.has_heard = False
        self._loop, self._outbox, self._on_frame, self._on_end = loop, outbox, on_frame, on_end
        self._is_unix = sockets.is_unix(sock)
        window_bytes = _UNIX_WINDOW_BYTES if self._is_unix else _TCP_WINDOW_BYTES
        self._stream = Stream(incoming_session, window_bytes)
        self._writer = FrameWriter(outgoing_session)
        self._frame_rest = memoryview(b"")  # Waits for the window.
        self._wire = bytearray()  # Waits for the kernel.
        self._wire_fds: Sequence[Descriptor] = ()
        # Each batch arrives with its frame's first byte or earlier, and in the frames' order.
        self._batches: deque[list[Descriptor]] = deque()
        self._write_error: OSError | None = None
        self._is_paused = False

    @property
    def peer_has_left(self) -> bool:
        """Whether the peer has said that it closed all its mailboxes."""
        return self._stream.peer_has_left

    def is_flushed(self) -> bool:
        """Whether all that was sent would reach the peer if this process ended now."""
        unsent = self._outbox.parcels or self._frame_rest or self._wire
        return not unsent and not sockets.has_unacknowledged_bytes(self.sock)

    def flush(self) -> None:
        """Write what the window and the kernel allow, and have the loop call back for more."""
        events = READ
        while not (self._is_paused or self._write_error) and (self._wire or self._refill()):
            try:
                self._write()
            except BlockingIOError:
                events |= WRITE
                break
            except OSError as error:
                if error.errno in _KERNEL_IS_SHORT:
                    self._is_paused = True
                    self._loop.call_later(_SHORTAGE_PAUSE_S, self._resume)
                else:
                    self._write_error = error
                    self.stop_waiting()
        self._loop.watch(self.sock, events, self._on_ready)

    def stop_waiting(self) -> None:
        """Let an end-of-file follow what has already arrived."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RD)

    def close(self, *, leaving: bool = False) -> None:
        if leaving and not self._wire:
            with contextlib.suppress(OSError):
                self.sock.send(Stream.LEAVING, socket.MSG_NOSIGNAL)
        self._loop.discard(self.sock)
        self._batches.clear()
        self._wire_fds = ()

    def _resume(self) -> None:
        self._is_paused = False
        if self.sock.fileno() >= 0:
            self.flush()

    def _refill(self) -> bool:
        self._wire += self._stream.take_credit()
        while self._stream.room_bytes:
            if not self._frame_rest:
                if not self._outbox.parcels or self._wire_fds:
                    break
                letter, secret, self._wire_fds = self._outbox.take()
                self._frame_rest = memoryview(self._writer.encode(letter, secret))
            piece = self._frame_rest[: self._stream.room_bytes]
            self._frame_rest = self._frame_rest[len(piece) :]
            self._wire += self._stream.wrap(piece)
        return bool(self._wire)

    def _write(self) -> None:
        fds = array.array("i", [fd.fileno() for fd in self._wire_fds])
        ancillary = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
        sent_bytes = self.sock.sendmsg([self._wire], ancillary, socket.MSG_NOSIGNAL)
        del self._wire[:sent_bytes]
        self._wire_fds = ()

    def _on_ready(self) -> None:
        try:
            self._read()
        except BlockingIOError:
            pass
        except (OSError, EOFError, ProtocolError) as error:
            self._on_end(self._explain(error))
            return
        self.flush()

    def _read(self) -> None:
        data, ancillary, flags, _ = self.sock.recvmsg(
            _READ_BYTES, _FDS_SPACE, socket.MSG_CMSG_CLOEXEC
        )
        rights = [fds for *kind, fds in ancillary if kind == [socket.SOL_SOCKET, socket.SCM_RIGHTS]]
        if rights or flags & socket.MSG_CTRUNC:
            self._batches.append([Descriptor(fd) for fd in array.array("i", b"".join(rights))])
        if not data:
            raise EOFError
        self.has_heard = True
        for frame in self._stream.feed(data):
            if frame.letter.kind is Kind.LINK or (frame.letter.has_fds and not self._batches):
                raise ProtocolError("it sent a frame that does not belong here")
            if frame.letter.kind is Kind.FAREWELL and not self._is_unix:
                # The sender waits for this acknowledgement, which would be delayed by 40 ms.
                self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            self._on_frame(frame, self._batches.popleft() if frame.letter.has_fds else [])
        if len(self._batches) > _MAX_UNCLAIMED_BATCHES:
            raise ProtocolError("it sent descriptors without a message")

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ProtocolError):
            return f"its connection was dropped, because {error}"
        if self._stream.peer_has_left:
            return sockets.ENDED_OR_CLOSED
        cause = error if isinstance(error, OSError) else self._write_error
        if cause is None or self._is_unix:
            return "its process ended"
        if isinstance(cause, ConnectionError):
            return "its process ended, or its connection was reset"
        if cause.errno in sockets.SILENT_HOST:
            return "its host fell silent"
        return f"its host can no longer be reached ({sockets.explain(cause)})"
