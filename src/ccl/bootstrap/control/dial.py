"""A fresh connection to another rank's mailbox, made in the calling thread."""

import select
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.contact import Contact
from ccl.bootstrap.control.descriptors import close_tracked
from ccl.bootstrap.control.frames import FrameWriter, Verdict
from ccl.bootstrap.control.handshake import CallerHandshake, ProtocolError, Purpose, WrongKeyError
from ccl.threads import POLL_INTERVAL_S

_T = TypeVar("_T")


class DialError(Exception):
    """Says why the peer cannot be reached."""


class Dial:
    """`check` is called between waits, and raises to end the dial."""

    def __init__(
        self, own_id: bytes, contact: Contact, request: Parcel, check: Callable[[], None]
    ) -> None:
        self._own_id, self._contact, self._request, self._check = own_id, contact, request, check

    def run(self, *, local: bool) -> socket.socket:
        delays_s = sockets.retry_delays_s()
        while True:
            self._check()
            try:
                return self._attempt(local)
            except BlockingIOError:  # The listener's queue is full.
                self._sleep(POLL_INTERVAL_S)
            except (ConnectionResetError, BrokenPipeError):
                if (delay_s := next(delays_s, None)) is None:
                    raise DialError("it hangs up on every call") from None
                self._sleep(delay_s)
            except WrongKeyError as error:
                raise DialError(str(error)) from None
            except (ConnectionRefusedError, ProtocolError):
                raise DialError(sockets.explain_refusal(self._contact)) from None
            except OSError as error:
                self._check()  # What it raises may be an OSError too, and must pass as it is.
                raise DialError(sockets.explain(error)) from None

    def _attempt(self, local: bool) -> socket.socket:
        contact = self._contact
        handshake = CallerHandshake(Purpose.LINK, self._own_id, contact.process_id, contact.key)
        sock = sockets.start_connecting(contact, local=local)
        try:
            self._send(sock, handshake.opening)
            self._persist(sock, select.POLLIN, lambda: sockets.advance(handshake, sock))
            letter, secret, _ = self._request
            self._send(sock, FrameWriter(handshake.caller_session).encode(letter, secret))
            verdict = self._persist(sock, select.POLLIN, lambda: sockets.receive(sock, 1))
            if verdict == Verdict.CLOSED:
                raise DialError("it has closed the communicator")
            if verdict != Verdict.TAKEN:
                raise DialError("it does not count this rank as a member of the communicator")
            sockets.detect_silence(sock, False)
            sock.setblocking(True)
        except BaseException:
            close_tracked(sock)
            raise
        return sock

    def _send(self, sock: socket.socket, data: bytes) -> None:
        rest = memoryview(data)

        def send_rest() -> None:
            nonlocal rest
            while rest:
                rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]

        self._persist(sock, select.POLLOUT, send_rest)

    def _persist(self, sock: socket.socket, event: int, step: Callable[[], _T]) -> _T:
        """Repeat `step` until it no longer would block."""
        poller = select.poll()
        poller.register(sock, event)
        while True:
            try:
                return step()
            except BlockingIOError:
                poller.poll(POLL_INTERVAL_S * 1000)
            self._check()

    def _sleep(self, delay_s: float) -> None:
        deadline = time.monotonic() + delay_s
        while (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(left_s, POLL_INTERVAL_S))
            self._check()
