"""What follows the handshake. No I/O.

A letter goes from one rank to another. A frame is a letter with a MAC under its communicator's
secret. A stream cuts frames into records, so that credit can pass in the middle of a long one.
"""

import enum
import hashlib
import hmac
import itertools
import struct
from typing import Any, NamedTuple

import msgpack

from ccl.bootstrap.control.handshake import ProtocolError
from ccl.errors import ArgumentError

MAX_MESSAGE_BYTES = 1 << 20
Message = dict[Any, Any]

_TAG_BYTES = 16
_MAC_BYTES = 32
PROCESS_TAG = bytes(_TAG_BYTES)
"""Of a letter for a process, and for none of its mailboxes. Its secret is the process's key."""
_HEADER = struct.Struct(f"!BB{_TAG_BYTES}sIII")  # Kind, has fds, tag, source, target, length.
_RECORD = struct.Struct("!BI")  # Type, count of bytes.
_DATA, _CREDIT, _LEAVING = range(1, 4)


class Kind(enum.IntEnum):
    WATCH = 1  # Precedes a rank's first message to another.
    MESSAGE = 2
    FAREWELL = 3
    LINK = 4  # The one frame on a connection made by `dial`; a `Verdict` answers it.
    ABSENT = 5  # Answers a WATCH for a mailbox that has not started, and so has no secret.


class Verdict(bytes, enum.Enum):
    TAKEN = b"T"
    CLOSED = b"C"
    REFUSED = b"R"


class Letter(NamedTuple):
    kind: Kind
    tag: bytes
    source: int
    target: int
    body: bytes = b""
    has_fds: bool = False

    def header(self) -> bytes:
        return _HEADER.pack(
            self.kind, self.has_fds, self.tag, self.source, self.target, len(self.body)
        )

    def mac(self, secret: bytes, place: bytes) -> bytes:
        return hmac.digest(secret, place + self.header() + self.body, "sha256")


class Frame(NamedTuple):
    letter: Letter
    mac: bytes
    place: bytes  # Connection, direction and position: signed, but never sent.

    def is_signed_by(self, secret: bytes) -> bool:
        return hmac.compare_digest(self.mac, self.letter.mac(secret, self.place))


def tag_of(secret: bytes) -> bytes:
    """A communicator's public name on the wire."""
    return hashlib.blake2b(secret, digest_size=_TAG_BYTES, person=b"control tag").digest()


def pack_message(message: Message) -> bytes:
    if not isinstance(message, dict):
        raise ArgumentError(f"a control message must be a dict, not {type(message).__name__}")
    try:
        body: bytes = msgpack.packb(message)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"a control message must be plain data: {error}") from None
    if len(body) > MAX_MESSAGE_BYTES:
        raise ArgumentError(
            f"a control message of {len(body)} bytes is past the limit of {MAX_MESSAGE_BYTES}"
        )
    return body


def unpack_message(body: bytes) -> Message:
    try:
        message = msgpack.unpackb(body, strict_map_key=False)
    except (TypeError, ValueError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"its message cannot be read ({type(error).__name__})") from None
    if not isinstance(message, dict):
        raise ProtocolError("its message is not a map")
    return message


class FrameWriter:
    def __init__(self, session: bytes) -> None:
        self._session = session
        self._positions = itertools.count()

    def encode(self, letter: Letter, secret: bytes) -> bytes:
        place = self._session + next(self._positions).to_bytes(8)
        return letter.header() + letter.mac(secret, place) + letter.body


class FrameReader:
    """Keeps at most one unfinished frame. MACs are left to whoever knows the secret."""

    _BODY_OFFSET = _HEADER.size + _MAC_BYTES

    def __init__(self, session: bytes) -> None:
        self._session = session
        self._positions = itertools.count()
        self._buffer = bytearray()

    @property
    def wanted(self) -> int:
        """How many more bytes are sure to belong to the current frame."""
        return self._frame_bytes() - len(self._buffer)

    def feed(self, data: bytes | bytearray) -> list[Frame]:
        self._buffer += data
        frames = []
        while (end := self._frame_bytes()) <= len(self._buffer):
            kind, has_fds, tag, source, target, _ = _HEADER.unpack_from(self._buffer)
            mac = bytes(self._buffer[_HEADER.size : self._BODY_OFFSET])
            body = bytes(self._buffer[self._BODY_OFFSET : end])
            del self._buffer[:end]
            letter = Letter(Kind(kind), tag, source, target, body, bool(has_fds))
            frames.append(Frame(letter, mac, self._session + next(self._positions).to_bytes(8)))
        return frames

    def _frame_bytes(self) -> int:
        if len(self._buffer) < _HEADER.size:
            return self._BODY_OFFSET
        kind, has_fds, *_, body_bytes = _HEADER.unpack_from(self._buffer)
        if not Kind.WATCH <= kind <= Kind.ABSENT or has_fds > 1:
            raise ProtocolError("it sent a frame of an unknown kind")
        if body_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"it announced a message of {body_bytes} bytes")
        return self._BODY_OFFSET + int(body_bytes)


class Stream:
    """Both directions of a control connection, each limited to `window_bytes` unread.

    TCP_USER_TIMEOUT also fires when a live peer's receive buffer stays full. A window smaller than
    that buffer is what tells a stopped process from a silent host.
    """

    LEAVING = _RECORD.pack(_LEAVING, 0)
    """The last record of an endpoint that closes while its process goes on."""

    def __init__(self, incoming_session: bytes, window_bytes: int) -> None:
        self.room_bytes = window_bytes
        self.peer_has_left = False
        self._window_bytes = window_bytes
        self._owed_bytes = 0
        self._frames = FrameReader(incoming_session)
        self._buffer = bytearray()

    def wrap(self, data: bytes | memoryview) -> bytes:
        """The record for at most `room_bytes` of encoded frames."""
        self.room_bytes -= len(data)
        return _RECORD.pack(_DATA, len(data)) + data

    def take_credit(self) -> bytes:
        """The record that reopens the peer's window, once that is worth sending."""
        if self._owed_bytes < self._window_bytes // 4:
            return b""
        owed_bytes, self._owed_bytes = self._owed_bytes, 0
        return _RECORD.pack(_CREDIT, owed_bytes)

    def feed(self, data: bytes) -> list[Frame]:
        self._buffer += data
        frames = []
        while len(self._buffer) >= _RECORD.size:
            kind, count = _RECORD.unpack_from(self._buffer)
            end = _RECORD.size
            if kind == _DATA and self._owed_bytes + count <= self._window_bytes:
                end += count
                if len(self._buffer) < end:
                    break
                self._owed_bytes += count
                frames += self._frames.feed(self._buffer[_RECORD.size : end])
            elif kind == _CREDIT and self.room_bytes + count <= self._window_bytes:
                self.room_bytes += count
            elif kind == _LEAVING:
                self.peer_has_left = True
            else:
                raise ProtocolError("it sent a record of an unknown type, or past its window")
            del self._buffer[:end]
        return frames
