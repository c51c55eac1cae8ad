"""Listeners, and callers that have not yet said what they came for. Control thread only."""

import os
import socket
import time
from collections.abc import Callable
from typing import Protocol

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.frames import Frame, FrameReader, Kind
from ccl.bootstrap.control.handshake import ADMITTED, ListenerHandshake, ProtocolError, Purpose
from ccl.bootstrap.control.loop import READ, WRITE, Loop
from ccl.log import logger

MAX_CALLERS = 128
CALLER_TIMEOUT_S = 10.0  # A real peer that is dropped, having been stopped, calls again.
_FAIR_CHANCE_S = 0.25  # What a caller who has spoken gets before it must make room.
_ACCEPTS_PER_TURN = 16
_PAUSE_S = 0.05


class Host(Protocol):
    def admit(self, sock: socket.socket, handshake: ListenerHandshake) -> bool: ...
    def on_link(self, sock: socket.socket, caller_id: bytes, frame: Frame) -> None: ...
    def pack_status(self) -> bytes: ...


class _Caller:
    def __init__(self, sock: socket.socket, handshake: ListenerHandshake) -> None:
        self.sock, self.handshake = sock, handshake
        self.since = time.monotonic()
        self.link_request: FrameReader | None = None
        self.status_rest: memoryview | None = None


class Reception:
    def __init__(self, loop: Loop, process_id: bytes, key: bytes, host: Host) -> None:
        self._loop, self._process_id, self._key, self._host = loop, process_id, key, host
        self._callers: dict[socket.socket, _Caller] = {}  # Oldest first.
        self._sweep_is_due = False
        self._has_warned = False
        self.trouble: str | None = None
        """Why a caller has been left waiting. Any thread may read it."""

    def serve(self, listener: socket.socket) -> None:
        self._loop.watch(listener, READ, lambda: self._accept(listener))

    def has_newcomers(self) -> bool:
        """Whether a peer may be just about to finish a control connection."""
        cutoff = time.monotonic() - _FAIR_CHANCE_S
        return any(
            caller.since > cutoff and caller.handshake.purpose in (None, Purpose.CONTROL)
            for caller in self._callers.values()
        )

    def close(self) -> None:
        for caller in list(self._callers.values()):
            self._drop(caller)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if len(self._callers) >= MAX_CALLERS and not self._make_room():
                self._pause(listener)
                return
            try:
                sock = sockets.accept(listener)
            except BlockingIOError:
                self.trouble = None
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._on_accept_failed(listener, error)
                return
            self._has_warned, self.trouble = False, None
            caller = _Caller(sock, ListenerHandshake(self._process_id, self._key))
            self._callers[sock] = caller
            self._attend(caller)
            self._schedule_sweep()

    def _on_accept_failed(self, listener: socket.socket, error: OSError) -> None:
        # Out of descriptors, `accept` fails even if nobody waits: so spare the newest callers.
        if self._drop_oldest(_FAIR_CHANCE_S):
            return
        self.trouble = sockets.explain(error)
        if not self._callers and not self._has_warned:
            self._has_warned = True
            logger.warning("cannot accept connections from other ranks: %s", self.trouble)
        self._pause(listener)

    def _pause(self, listener: socket.socket) -> None:
        """Callers wait in the kernel's queue meanwhile."""
        self._loop.forget(listener)
        self._loop.call_later(_PAUSE_S, lambda: self.serve(listener))

    def _make_room(self) -> bool:
        for caller in self._callers.values():
            if caller.handshake.purpose is None:
                self._drop(caller)
                return True
        return self._drop_oldest(_FAIR_CHANCE_S)

    def _drop_oldest(self, min_age_s: float) -> bool:
        oldest = next(iter(self._callers.values()), None)
        if oldest is None or time.monotonic() - oldest.since < min_age_s:
            return False
        self._drop(oldest)
        return True

    def _schedule_sweep(self) -> None:
        if self._callers and not self._sweep_is_due:
            self._sweep_is_due = True
            age_s = time.monotonic() - next(iter(self._callers.values())).since
            self._loop.call_later(CALLER_TIMEOUT_S - age_s, self._sweep)

    def _sweep(self) -> None:
        self._sweep_is_due = False
        while self._drop_oldest(CALLER_TIMEOUT_S):
            pass
        self._schedule_sweep()

    def _attend(self, caller: _Caller) -> None:
        steps: dict[Purpose | None, Callable[[_Caller], None]] = {
            Purpose.CONTROL: self._finish_control,
            Purpose.LINK: self._finish_link,
            Purpose.STATUS: self._finish_status,
        }
        try:
            sockets.advance(caller.handshake, caller.sock)
            steps[caller.handshake.purpose](caller)
        except BlockingIOError:
            events = READ if caller.status_rest is None else WRITE
            self._loop.watch(caller.sock, events, lambda: self._attend(caller))
        except (OSError, ProtocolError) as error:
            logger.debug("dropped a caller: %s", error)
            self._drop(caller)

    def _finish_control(self, caller: _Caller) -> None:
        if self._host.admit(caller.sock, caller.handshake):
            del self._callers[caller.sock]
        else:
            self._drop(caller)

    def _finish_link(self, caller: _Caller) -> None:
        sock = caller.sock
        if caller.link_request is None:
            caller.link_request = FrameReader(caller.handshake.caller_session)
            sockets.detect_silence(sock, False)
            sockets.send_step(sock, ADMITTED)
        reader = caller.link_request
        while not (frames := reader.feed(sockets.receive(sock, reader.wanted))):
            pass
        if frames[0].letter.kind is not Kind.LINK:
            raise ProtocolError("it called for a link and sent something else")
        del self._callers[sock]
        self._loop.forget(sock)
        self._host.on_link(sock, caller.handshake.caller_id, frames[0])

    def _finish_status(self, caller: _Caller) -> None:
        sock = caller.sock
        if caller.status_rest is None:
            if not sockets.is_unix(sock) or sockets.peer_pid_and_uid(sock)[1] != os.geteuid():
                raise ProtocolError("it asked for the status, and is not this user on this host")
            caller.status_rest = memoryview(self._host.pack_status())
        while rest := caller.status_rest:
            caller.status_rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]
        self._drop(caller)

    def _drop(self, caller: _Caller) -> None:
        del self._callers[caller.sock]
        self._loop.discard(caller.sock)
