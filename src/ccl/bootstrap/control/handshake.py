"""The mutual challenge that opens every connection, under the listener's key. No I/O.

    caller    CALL, purpose, its process id, nonce
    listener  ANSWER, its process id, nonce, proof
    caller    proof
    listener  ADMITTED, or it hangs up, which means "try again"

Each step has a fixed size, and `wanted` never reaches past it: a stranger chooses no length, and
no byte of what follows the handshake is consumed.
"""

import enum
import hmac
import os
import struct

from ccl.bootstrap.control.contact import PROCESS_ID_BYTES

_CALL = b"ccl?\x01"  # The last byte is the version of the protocol.
_ANSWER = b"ccl!\x01"
ADMITTED = b"+"
_NONCE_BYTES = 16
_PROOF_BYTES = 32
_CALL_FIELDS = struct.Struct(f"!{len(_CALL)}sB{PROCESS_ID_BYTES}s{_NONCE_BYTES}s")
_ANSWER_FIELDS = struct.Struct(f"!{len(_ANSWER)}s{PROCESS_ID_BYTES}s{_NONCE_BYTES}s")


class ProtocolError(Exception):
    """The other side sent what no endpoint would."""


class WrongKeyError(ProtocolError):
    """The other side speaks the protocol, under another key."""


class Purpose(enum.IntEnum):
    CONTROL = 1
    LINK = 2
    STATUS = 3  # Ends after the first step: the kernel vouches for the caller's uid instead.


def call(purpose: Purpose, process_id: bytes) -> bytes:
    """The first step."""
    return _CALL_FIELDS.pack(_CALL, purpose, process_id, os.urandom(_NONCE_BYTES))


class Handshake:
    """What the two sides share. Feed at most `wanted` bytes at a time, until it is 0."""

    def __init__(self, key: bytes, step_bytes: int, prefix: bytes) -> None:
        self._key = key
        self._transcript = b""
        self._expect(step_bytes, prefix)

    @property
    def wanted(self) -> int:
        return self._step_bytes - len(self._received)

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the other side, and return those to send to it."""
        self._received += data
        if not self._prefix.startswith(self._received[: len(self._prefix)]):
            raise ProtocolError("it does not speak this version of ccl's protocol")
        return b"" if self.wanted else self._step(self._received)

    @property
    def caller_session(self) -> bytes:
        """Ties the caller's frames to this connection, so that they cannot be replayed."""
        return self._derive(b"caller's frames")

    @property
    def listener_session(self) -> bytes:
        return self._derive(b"listener's frames")

    def _step(self, received: bytes) -> bytes:
        raise NotImplementedError

    def _expect(self, step_bytes: int, prefix: bytes = b"") -> None:
        self._step_bytes, self._prefix, self._received = step_bytes, prefix, b""

    def _derive(self, label: bytes) -> bytes:
        return hmac.digest(self._key, self._transcript + label, "sha256")

    def _verify(self, proof: bytes, label: bytes) -> None:
        if not hmac.compare_digest(proof, self._derive(label)):
            raise WrongKeyError("it holds another key")


class CallerHandshake(Handshake):
    """Send `opening` first."""

    def __init__(self, purpose: Purpose, own_id: bytes, listener_id: bytes, key: bytes) -> None:
        super().__init__(key, _ANSWER_FIELDS.size + _PROOF_BYTES, _ANSWER + listener_id)
        self.opening = call(purpose, own_id)
        self.has_proved = False

    def _step(self, received: bytes) -> bytes:
        if self.has_proved:
            self._expect(0)
            return b""
        self._transcript = self.opening + received[:-_PROOF_BYTES]
        self._verify(received[-_PROOF_BYTES:], b"listener")
        self.has_proved = True
        self._expect(len(ADMITTED), ADMITTED)
        return self._derive(b"caller")


class ListenerHandshake(Handshake):
    """Sending ADMITTED at the end is left to the owner, who may prefer another connection."""

    def __init__(self, own_id: bytes, key: bytes) -> None:
        super().__init__(key, _CALL_FIELDS.size, _CALL)
        self._own_id = own_id
        self.purpose: Purpose | None = None
        self.caller_id = b""

    def _step(self, received: bytes) -> bytes:
        if self.purpose is not None:
            self._verify(received, b"caller")
            self._expect(0)
            return b""
        _, purpose, self.caller_id, _ = _CALL_FIELDS.unpack(received)
        try:
            self.purpose = Purpose(purpose)
        except ValueError:
            raise ProtocolError(f"it calls for an unknown purpose, {purpose}") from None
        if self.purpose is Purpose.STATUS:
            self._expect(0)
            return b""
        answer = _ANSWER_FIELDS.pack(_ANSWER, self._own_id, os.urandom(_NONCE_BYTES))
        self._transcript = received + answer
        self._expect(_PROOF_BYTES)
        return answer + self._derive(b"listener")
