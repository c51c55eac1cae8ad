"""A rank's connection to a root: how it is made, and why it could not be."""

import enum
import math
import time
from typing import Any, Self

import zmq

from ccl.bootstrap import protocol, sockets
from ccl.bootstrap.address import Address
from ccl.bootstrap.protocol import Kind
from ccl.bootstrap.tokens import token_path
from ccl.errors import TransportError
from ccl.threads import POLL_INTERVAL_S

_RETRY_MS = 10
_RANKS_PER_RETRY_MS = 8  # Many ranks that wait for a late root each knock less often.
_UNACKNOWLEDGED_MS = 12_000  # Keepalive does not notice a silent host while data is under way.
_LAST_WORDS_MS = 10
_MAX_VERDICT_BYTES = 1 << 20
_ROW_BYTES = 64
_MOST_RETRY_MS = 1000


class State(enum.Enum):
    DIALING = enum.auto()
    REFUSED = enum.auto()  # Nothing listens. Only a connection that is not `patient` says so.
    CONNECTED = enum.auto()  # Something listens, but has not shown that it is the root.
    REJECTED = enum.auto()  # It hung up instead: it has another key, or is no root.
    WELCOMED = enum.auto()
    LOST = enum.auto()


class Connection:
    """One attempt to talk to a root. If `patient`, it dials until something listens."""

    def __init__(
        self, resolved: Address, root_key: bytes, *, nranks: int = 1, patient: bool = False
    ) -> None:
        events = zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
        if not patient:
            events |= zmq.EVENT_CONNECT_RETRIED
        self.state = State.DIALING
        self.is_to_own_process = self._is_ending = False
        self._watched = sockets.WatchedSocket(zmq.DEALER, resolved, events)
        self._dealer = dealer = self._watched.socket
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.curve_serverkey = zmq.curve_public(sockets.curve_secret(root_key))
        table_bytes = nranks * (protocol.MAX_ENTRY_BYTES + _ROW_BYTES)
        dealer.setsockopt(zmq.MAXMSGSIZE, table_bytes + _MAX_VERDICT_BYTES)
        retry_ms = min(max(_RETRY_MS, nranks // _RANKS_PER_RETRY_MS), _MOST_RETRY_MS)
        dealer.setsockopt(zmq.RECONNECT_IVL, retry_ms)
        dealer.setsockopt(zmq.SNDHWM, 0)
        dealer.setsockopt(zmq.HANDSHAKE_IVL, 0)  # A stopped root is slow, not lost.
        dealer.setsockopt(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
        self._poller = zmq.Poller()
        self.sources = dealer, self._watched.monitor
        for source in self.sources:
            self._poller.register(source, zmq.POLLIN)
        try:
            dealer.connect(self._watched.endpoint)
        except zmq.ZMQError as error:
            self._watched.close()
            raise TransportError(f"cannot dial the root at {resolved} ({error})") from None
        self.send(Kind.HELLO)

    @property
    def is_pending(self) -> bool:
        """Whether the attempt has neither succeeded nor failed."""
        return self.state in (State.DIALING, State.CONNECTED)

    @property
    def has_news(self) -> bool:
        """Whether `poll` has something to take."""
        return self._is_ending or any(map(sockets.has_input, self.sources))

    def send(self, *request: object) -> None:
        """Queue a request. If the root has gone, `poll` will say so."""
        self.send_packed(protocol.pack(request))

    def send_packed(self, request: bytes) -> None:
        try:
            self._dealer.send(request, zmq.NOBLOCK)
        except zmq.Again:
            self._hang_up()

    def poll(self, until: float = math.inf) -> Any:
        """The next message or None, within the abort flag's interval. It updates `state`."""
        if self._is_ending:
            return self._last_word()
        wait_s = min(POLL_INTERVAL_S, max(0.0, until - time.monotonic()))
        ready = dict(self._poller.poll(math.ceil(wait_s * 1000)))
        if self._dealer in ready:
            return self._receive()
        for event, _ in self._watched.events():
            if event == zmq.EVENT_DISCONNECTED:
                self._is_ending = True
                return self._last_word()
            if self.state is State.DIALING:
                self.state = State.CONNECTED if event == zmq.EVENT_CONNECTED else State.REFUSED
        return None

    def greet(self, until: float) -> bool:
        """Wait for the welcome; false if it has not come by then, or never will."""
        while self.is_pending and time.monotonic() < until:
            self.poll(until)
        return self.state is State.WELCOMED

    def explain(self, root: Address) -> TransportError:
        """Why there was no welcome."""
        if self.state is State.REFUSED:
            return TransportError(
                f"cannot reach the root at {root}: nothing listens there. The process that called "
                "get_unique_id(), or `ccl root`, must run until init ends"
            )
        if self.state is State.DIALING:
            return TransportError(
                f"cannot reach the root at {root}: no answer. Check the address and any firewall; "
                "CCL_SOCKET_IFNAME chooses the interface on which a root listens"
            )
        if self.state is State.CONNECTED:
            return TransportError(
                f"what listens at {root} does not answer as a root; check the port, or use another"
            )
        return TransportError(
            f"cannot authenticate to the root at {root}: it has another token, or the port belongs "
            f"to another program. Give every process the same CCL_TOKEN, or the same "
            f"{token_path()}; or use another port"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._watched.close()

    def _last_word(self) -> Any:
        """Messages and events come by different ways, and the last may be the outcome."""
        if self._dealer.poll(_LAST_WORDS_MS):
            return self._receive()
        self._is_ending = False
        return self._hang_up()

    def _hang_up(self) -> None:
        self.state = State.LOST if self.state in (State.WELCOMED, State.LOST) else State.REJECTED

    def _receive(self) -> Any:
        match message := protocol.unpack(self._dealer.recv()):
            case [Kind.WELCOME, protocol.VERSION, process]:
                self.is_to_own_process = process == protocol.this_process()
                self.state = State.WELCOMED
                return None
            case [Kind.WELCOME, version, *_]:
                raise TransportError(
                    f"the root speaks protocol {version}, and this process {protocol.VERSION}; "
                    "use one version of ccl everywhere"
                )
        return message
