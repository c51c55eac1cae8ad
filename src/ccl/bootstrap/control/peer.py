"""Another process: dialling it, the one connection to it, and its end. Control thread only."""

import contextlib
import socket
from collections.abc import Sequence
from typing import Protocol

from ccl import _os
from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import Connection, Outbox, Parcel
from ccl.bootstrap.control.contact import Contact
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.bootstrap.control.frames import Frame, Kind
from ccl.bootstrap.control.handshake import (
    ADMITTED,
    CallerHandshake,
    ListenerHandshake,
    ProtocolError,
    Purpose,
    WrongKeyError,
)
from ccl.bootstrap.control.loop import READ, WRITE, Loop

MAX_BACKLOG_BYTES = 64 << 20
_OWN_FAILURE_PAUSE_S = 0.1


class Observer(Protocol):
    def on_frame(self, peer: "Peer", frame: Frame, fds: Sequence[Descriptor]) -> None: ...
    def on_peer_lost(self, peer: "Peer") -> None: ...
    def on_peer_trouble(self, peer: "Peer") -> None: ...


class Peer:
    """Once `loss` is set this object is finished; a later communicator gets a new one."""

    def __init__(self, loop: Loop, own_id: bytes, process_id: bytes, observer: Observer) -> None:
        self.process_id = process_id
        self.connection: Connection | None = None
        self.loss: str | None = None
        self.has_left_in_order = False
        self.trouble: str | None = None  # Why we cannot reach it, though it may be well.
        self._loop, self._own_id, self._observer = loop, own_id, observer
        self._outbox = Outbox()
        self._contact: Contact | None = None  # Set while a dial is under way or due.
        self._dial: tuple[socket.socket, CallerHandshake] | None = None
        self._retry_delays_s = sockets.retry_delays_s()
        self._pidfd: Descriptor | None = None
        self._has_ended = False
        self._has_called = False

    @property
    def is_connected(self) -> bool:
        return self.connection is not None or self.process_id == self._own_id

    @property
    def is_about_to_speak(self) -> bool:
        """Whether it has called us and not yet said why. Nobody calls with nothing to say."""
        return self._has_called and self.connection is not None and not self.connection.has_heard

    def is_flushed(self) -> bool:
        """Whether nothing is left that waiting could still deliver."""
        return self.connection.is_flushed() if self.connection else self._contact is None

    def connect(self, contact: Contact) -> None:
        if not (self.is_connected or self._contact or self.loss):
            self._contact, self.trouble = contact, None
            self._retry_delays_s = sockets.retry_delays_s()
            self._loop.post(self._start_dial)

    def send(self, parcel: Parcel) -> None:
        letter, secret, fds = parcel
        if self.process_id == self._own_id:
            frame = Frame(letter, letter.mac(secret, b""), b"")
            self._loop.post(self._observer.on_frame, self, frame, fds)
        elif letter.kind is Kind.MESSAGE and self._outbox.nbytes > MAX_BACKLOG_BYTES:
            self._report(f"it has left {MAX_BACKLOG_BYTES >> 20} MiB of control messages unread")
        elif not self.loss:
            self._outbox.put(parcel)
            if self.connection:
                self.connection.flush()

    def admit(self, sock: socket.socket, handshake: ListenerHandshake) -> bool:
        """Take a connection that the peer made, unless ours is to be the one.

        Of two calls that cross, each side keeps the lower process's if that has been proved, for
        the higher may already have admitted it. An unproved call can safely be dropped.
        """
        own_call_wins = self._dial and self._dial[1].has_proved and self._own_id < self.process_id
        if self.is_connected or own_call_wins:
            return False
        try:
            sockets.detect_silence(sock, True)
            sockets.send_step(sock, ADMITTED)
        except OSError:
            return False
        self._has_called = True
        self._drop_dial()
        self._watch_process(sock)
        self._establish(sock, (handshake.listener_session, handshake.caller_session))
        return True

    def close(self, *, leaving: bool = False) -> None:
        self._drop_dial()
        self._drop_pidfd()
        if self.connection:
            self.connection.close(leaving=leaving)
        self.connection = self._contact = None
        self._outbox.parcels.clear()

    def _start_dial(self) -> None:
        contact = self._contact
        if contact is None or self._dial:
            return
        try:
            sock = sockets.start_connecting(contact, local=contact.is_local)
        except BlockingIOError:
            self._loop.call_later(_OWN_FAILURE_PAUSE_S, self._start_dial)
        except ConnectionRefusedError:
            self._lose(sockets.explain_refusal(contact))
        except sockets.UnreachableError as error:
            self._give_up(str(error))
        except OSError as error:
            self._fail_for_now(error)
        else:
            handshake = CallerHandshake(Purpose.CONTROL, self._own_id, self.process_id, contact.key)
            self._dial = sock, handshake
            self._loop.watch(sock, WRITE, lambda: self._continue_dial(contact, handshake.opening))
            self._watch_process(sock)

    def _continue_dial(self, contact: Contact, opening: bytes = b"") -> None:
        if self._dial is None:
            return
        sock, handshake = self._dial
        try:
            sockets.send_step(sock, opening)
            sockets.advance(handshake, sock)
        except BlockingIOError:
            self._loop.watch(sock, READ, lambda: self._continue_dial(contact))
        except (OSError, ProtocolError) as error:
            self._drop_dial()
            self._on_dial_failed(contact, error)
        else:
            self._dial = None
            self._establish(sock, (handshake.caller_session, handshake.listener_session))

    def _on_dial_failed(self, contact: Contact, error: OSError | ProtocolError) -> None:
        if isinstance(error, WrongKeyError):
            self._give_up(str(error))
        elif isinstance(error, ConnectionRefusedError):
            self._lose(sockets.explain_refusal(contact))
        elif self._has_ended or isinstance(error, ProtocolError):
            self._lose(sockets.ENDED_OR_CLOSED)  # A stranger can only answer on a port set free.
        elif error.errno in sockets.SILENT_HOST:
            self._lose(f"its host fell silent, or a firewall hides {contact.address}")
        elif not isinstance(error, ConnectionError):
            self._fail_for_now(error)
        elif delay_s := next(self._retry_delays_s, None):
            self._loop.call_later(delay_s, self._start_dial)
        else:
            self._give_up("it hangs up on every call")

    def _establish(self, sock: socket.socket, sessions: tuple[bytes, bytes]) -> None:
        self._contact = self.trouble = None
        self.connection = Connection(
            self._loop,
            sock,
            sessions,
            self._outbox,
            lambda frame, fds: self._observer.on_frame(self, frame, fds),
            self._lose,
        )
        if self._has_ended:
            self.connection.stop_waiting()
        self.connection.flush()

    def _watch_process(self, sock: socket.socket) -> None:
        """A pidfd sees a death even if a child that C code forked keeps the sockets open."""
        if self._pidfd or not sockets.is_unix(sock):
            return
        try:
            pid, _ = sockets.peer_pid_and_uid(sock)
            self._pidfd = Descriptor(_os.pidfd_open(pid))
        except ProcessLookupError:
            self._on_process_ended()
        except OSError:
            pass  # Refused, or in a pid namespace out of sight: the socket has to do.
        else:
            self._loop.watch(self._pidfd, READ, self._on_process_ended)

    def _on_process_ended(self) -> None:
        self._has_ended = True
        self._drop_pidfd()
        if self.connection:
            self.connection.stop_waiting()
        elif self._dial:  # Our call may have been admitted, with a farewell behind that.
            with contextlib.suppress(OSError):
                self._dial[0].shutdown(socket.SHUT_RD)

    def _fail_for_now(self, error: OSError) -> None:
        self._loop.call_later(_OWN_FAILURE_PAUSE_S, self._start_dial)
        self._report(sockets.explain(error))

    def _give_up(self, trouble: str) -> None:
        self._contact = None
        self._report(trouble)

    def _report(self, trouble: str) -> None:
        self.trouble = trouble
        self._observer.on_peer_trouble(self)

    def _lose(self, reason: str) -> None:
        self.loss = reason
        self.has_left_in_order = bool(self.connection and self.connection.peer_has_left)
        self.close()
        self._observer.on_peer_lost(self)

    def _drop_dial(self) -> None:
        if self._dial:
            self._loop.discard(self._dial[0])
            self._dial = None

    def _drop_pidfd(self) -> None:
        if self._pidfd:
            self._loop.discard(self._pidfd)
            self._pidfd = None
