"""The links of a communicator whose transport is a plugin: each has a meeting, and is its own.

The lower rank of a pair always dials, and the higher one asks it to, so dials never cross.
"""

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from ccl.bootstrap.unique_id import derive_key
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.plane.connections import Lease
from ccl.comm.plane.links import Key, Links, OpenLink
from ccl.comm.plane.meetings import Meetings, NoTransportError
from ccl.comm.table import Membership
from ccl.engine._engine import Engine
from ccl.errors import Error
from ccl.log import logger
from ccl.transports.interface import Link, Transport


class PluginLinks(Links):
    def __init__(
        self,
        membership: Membership,
        life: Lifecycle,
        engine: Engine,
        lease: Lease,
        wake: Callable[[], Peers],
        transport: Transport,
    ) -> None:
        super().__init__(membership, life, engine, lease, wake)
        self.plugin_links: dict[Key, Link] = {}
        self._name = str(life.config.transport)
        self.suspicion = f"If every rank has come, suspect the plugin transport {self._name!r}."
        doorbell = lease.connections.doorbell.fileno()
        self._meetings = Meetings({self._name: transport}, doorbell, life.abort)

    def listen(self, peers: Peers) -> None:
        super().listen(peers)
        peers.on_dialled = self._on_dialled

    def close(self, linger_s: float) -> None:
        super().close(linger_s)
        self._meetings.close()
        deadline = time.monotonic() + linger_s
        while self.plugin_links:
            try:
                self.plugin_links.popitem()[1].close(max(0, deadline - time.monotonic()))
            except Exception as error:
                logger.warning("transport %r failed to close a link: %r", self._name, error)

    def _is_meeting(self, key: Key) -> bool:
        return key in self._meetings

    def _open_to_peer(self, key: Key) -> None:
        if key in self._wanted:
            return
        if self._rank > key[0]:
            self._peers.send(key[0], "link", channel=key[1])
        else:
            self._peers.mailbox.call_later(0, lambda: self._start_dial(key))
            self._knock_later(key)
        self._wanted[key] = None

    def _start_dial(self, key: Key) -> None:
        try:
            if key not in self._meetings and key not in self.open:
                self._meetings.start(key, lambda: self._dial(key))
        except Error as error:
            self._fail(key[0], f"as it {error}")

    def _dial(self, key: Key) -> None:
        peer, channel = key

        def call(_: str, is_local: bool) -> socket.socket:
            hello, abort = {"channel": channel}, self._life.abort
            return self._peers.mailbox.dial(peer, hello, local=is_local, abort=abort)

        with contextlib.suppress(Error):  # The communicator's own failure.
            try:
                names, ranks = self._transports_for(peer), (self._rank, peer)
                link, _ = self._meetings.dial(names, call, ranks, self._secret_for(key))
            except NoTransportError as error:
                self._on_dial_failed(key, str(error))
            else:
                self._adopt(key, link)

    def _on_dialled(self, peer: int, hello: dict[str, Any], sock: socket.socket) -> None:
        key, ranks = (peer, hello["channel"]), (self._rank, peer)

        def attend() -> None:
            self._adopt(key, self._meetings.meet(self._name, sock, ranks, self._secret_for(key)))

        self._peers.watch(peer)
        self._meetings.answer(key, sock, attend)

    def _secret_for(self, key: Key) -> bytes:
        peer, channel = key
        return derive_key(self._membership.secret, f"link {sorted((self._rank, peer))} {channel}")

    def _adopt(self, key: Key, link: Link) -> None:
        with self._lock:
            if not self._is_closed:
                self.plugin_links[key] = link
                self._keep(key, OpenLink(link._native(), self._name))
                return
        link.close(0)
