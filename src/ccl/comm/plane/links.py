"""Opens a communicator's links when they are first needed, without the peer's caller.

Each end opens its own, on a connection of the process. A word to the peer is needed only if it must
dial that connection, or for sends, whose receiver may not know whom to expect.
"""

import errno
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ccl.algorithms.selection import channels_for_sends
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.plane.connections import Lease, Route, Shared
from ccl.comm.plane.meetings import Meetings, explain
from ccl.comm.table import Membership
from ccl.engine._engine import P2P_CHANNEL, Engine
from ccl.errors import TransportError, UsageError, WaitTimeoutError, name_ranks
from ccl.log import logger
from ccl.threads import News, RLock
from ccl.transports._links import NativeConnection, NativeLink
from ccl.transports.registry import AUTOMATIC

Key = tuple[int, int]  # A peer, and a channel: which of the links to it. engine.h numbers them.

_EXPLANATION_S = 0.5  # How long a failed dial waits to hear that the peer itself is gone.
_KNOCK_S = 1.0


class OpenLink(NamedTuple):
    native: NativeLink
    transport: str
    connection: NativeConnection | None = None


class Links:
    """The links of one rank."""

    suspicion = ""
    """A sentence for a timeout's error."""

    _is_closed = False
    _started_peers: Peers | None = None

    def __init__(
        self,
        membership: Membership,
        life: Lifecycle,
        engine: Engine,
        lease: Lease,
        wake: Callable[[], Peers],
    ) -> None:
        """`wake` gives the control plane, and starts that if it is dormant."""
        self.open: dict[Key, OpenLink] = {}
        self._membership, self._rank = membership, membership.rank
        self._life, self._engine = life, engine
        self._wake: Callable[[], Peers] | None = wake
        self._connections, self._epoch = lease.connections, lease.epoch
        self._meetings: Meetings = lease.connections.meetings
        self._wanted: dict[Key, Route | None] = {}  # Each with the connection that it waits for.
        self._asked_for_room: set[int] = set()  # Once each, so that a stopped one gets no backlog.
        self._unread: set[int] = set()
        self._lock, self._opened = RLock(), News()

    @property
    def _peers(self) -> Peers:
        if not (peers := self._started_peers or (self._wake and self._wake())):
            raise UsageError(f"{self._life.label} is closed; make a new one")
        return peers

    def listen(self, peers: Peers) -> None:
        """Before the control plane starts."""
        peers.on("link", self._on_link)
        peers.on("knock", self._on_knock)
        peers.on("make room", self._on_make_room)
        peers.on("made room", self._on_made_room)

    def watch_peers(self, peers: Peers) -> None:
        """After it has started."""
        self._started_peers = peers  # First: `request` opens its link first, and then looks here.
        for peer, _ in list(self.open):
            peers.watch(peer)

    def request(self, peer: int, channel: int) -> None:
        """Begin to open the link, unless that has been done. Does not block."""
        if (peer, channel) in self.open:
            return
        if channel == P2P_CHANNEL and peer != self._rank:
            if self._never_opened(peer):
                return
            self._peers.send(peer, "link", channel=channel)
        self._open((peer, channel))
        if self._started_peers:
            self._started_peers.watch(peer)

    def wait_open(self, peers: set[int], timeout_s: float, channel: int = 0) -> None:
        """Open a link to each of these ranks."""

        def missing() -> list[int]:
            self._life.abort.check()
            ranks = [peer for peer in peers if (peer, channel) not in self.open]
            if left := [peer for peer in ranks if self.is_gone(peer, channel)]:
                raise self._peers.departure(left[0], "was opening a link to it")
            return ranks

        for peer in peers:
            self.request(peer, channel)
        if not self._opened.wait_until(lambda: not missing(), timeout_s) and (late := missing()):
            raise WaitTimeoutError(
                f"rank {self._rank} waited {timeout_s:g} s for a link to "
                f"{name_ranks(late)}; look for a stopped process or a firewall, or raise "
                f"the timeout. {self.suspicion}".removesuffix(". "),
                late,
            )

    def is_gone(self, peer: int, channel: int) -> bool:
        """Whether the peer has left, and nothing will ever come on this link."""
        if channel == P2P_CHANNEL and (self._never_opened(peer) or peer in self._unread):
            return True
        # In this order: a meeting opens its link before it ends.
        key = peer, channel
        return peer in self._peers.left and not self._is_meeting(key) and key not in self.open

    def ask_for_room(self, unwritable: Iterable[Key]) -> None:
        """No thread there may be reading. A socket can be full of what other communicators sent,
        and a queue of more short messages than it has slots, although we have credit for them."""
        for peer, channel in unwritable:
            link = self.open.get((peer, channel))
            is_full = link and (
                channel == P2P_CHANNEL or (link.connection and link.connection.is_full)
            )
            if is_full and peer != self._rank and peer not in self._asked_for_room:
                self._asked_for_room.add(peer)
                self._peers.send(peer, "make room")

    def discard_sends(self, peer: int) -> bool:
        """Give sends to a rank that has left a link that nobody reads. False if they have one."""
        with self._lock:
            if (peer, P2P_CHANNEL) in self.open or self._is_closed:
                return False
            self._unread.add(peer)
            self._open_on(self._connections.loopback(), (peer, P2P_CHANNEL))
            return True

    def message_peers(self) -> list[int]:
        """The ranks to which the link for sends and receives is open."""
        return [peer for peer, channel in list(self.open) if channel == P2P_CHANNEL]

    def close(self, linger_s: float) -> None:
        """After the engine has closed. Twice is as once."""
        with self._lock:
            self._is_closed = True
            self._connections.listeners.pop(self._on_connection, None)
            for link in self.open.values() if linger_s else ():
                link.native.linger()
            self.open.clear()
            self._wake = None  # It holds the core.

    def _is_meeting(self, key: Key) -> bool:
        return self._wanted.get(key) in self._meetings

    def _on_make_room(self, peer: int, *_: object) -> None:
        self._connections.clean_up()
        self._engine.empty_links()
        self._peers.send(peer, "made room")

    def _on_made_room(self, peer: int, *_: object) -> None:
        self._asked_for_room.discard(peer)

    def _never_opened(self, peer: int) -> bool:
        """Whether it has left, and says that it did not open its link for messages."""
        report = self._peers.left.get(peer)
        return bool(report and not report.is_presumed and self._rank not in report.message_peers)

    # ---- Opening ----

    def _on_link(self, peer: int, message: dict[str, Any], _: list[int]) -> None:
        self._peers.watch(peer)
        self._open((peer, message["channel"]))

    def _open(self, key: Key) -> None:
        with self._lock:
            # A failed one needs none, and after an interrupt may not even have its own settings.
            if key in self.open or self._is_closed or self._life.abort.error:
                return
            try:
                if key[0] == self._rank:
                    self._open_on(self._connections.loopback(), key)
                else:
                    self._open_to_peer(key)
            except OSError as error:
                remedy = "; close some communicators" if error.errno == errno.ENOSPC else ""
                self._fail(key[0], f"({explain(error)}){remedy}")

    def _open_to_peer(self, key: Key) -> None:
        route, shared = self._find(key)
        if not shared:  # Then listen, and look again for one that came in between.
            self._connections.listeners[self._on_connection] = None
            route, shared = self._find(key)
        if shared:
            self._open_on(shared, key)
        elif key not in self._wanted or self._wanted[key] != route:
            self._ask_for(key, route)

    def _find(self, key: Key) -> tuple[Route, Shared | None]:
        """Over shared memory one connection serves all channels, and over TCP each has its own."""
        (peer, channel), membership = key, self._membership
        ours, theirs = membership.members[self._rank], membership.members[peer]
        dials = (ours.connections_id, membership.addresses[self._rank]) < (
            theirs.connections_id,
            membership.addresses[peer],
        )
        names = self._transports_for(peer)
        route = Route(theirs.connections_id, ours.contact.ip, theirs.contact.ip, dials, names, 0)
        if "shm" in names:
            shared = self._connections.find(route, self._epoch)
            if not shared or shared.transport == "shm":
                return route, shared
        route = route._replace(channel=channel) if channel else route
        return route, self._connections.find(route, self._epoch)

    def _transports_for(self, peer: int) -> tuple[str, ...]:
        ours, theirs = self._membership.members[self._rank], self._membership.members[peer]
        names = (name,) if (name := self._life.config.transport) else AUTOMATIC
        if ours.host == theirs.host and theirs.contact.is_local:
            return names
        return tuple(name for name in names if not self._meetings.transports[name].same_host_only)

    def _ask_for(self, key: Key, route: Route) -> None:
        (peer, channel), mailbox = key, self._peers.mailbox
        if not route.transports:
            self._fail(peer, "")
        elif route.dials:
            member, ranks = self._membership.members[peer], (self._rank, peer)
            mailbox.call_later(0, lambda: self._connections.dial(route, member, ranks))
            self._knock_later(key)
        else:
            self._peers.send(peer, "link", channel=channel)
        self._wanted[key] = route

    def _open_on(self, shared: Shared, key: Key) -> None:
        (peer, channel), membership = key, self._membership
        ends = membership.addresses[self._rank], membership.addresses[peer]
        native = shared.connection.native.open_link(membership.context, *ends, channel)
        self._keep(key, OpenLink(native, shared.transport, shared.connection.native))

    def _keep(self, key: Key, link: OpenLink) -> None:
        self.open[key] = link
        self._engine.attach(*key, link.native.capsule, self._count_stripes(*key, link))
        self._wanted.pop(key, None)
        self._opened.announce()
        logger.info("rank %d -> rank %d, channel %d, via %s", self._rank, *key, link.transport)

    def _count_stripes(self, peer: int, channel: int, link: OpenLink) -> int:
        """Of a long send. Both ends come to the same count."""
        transport = self._meetings.transports.get(link.transport)
        if (
            channel != P2P_CHANNEL
            or peer == self._rank
            or not transport
            or transport.same_host_only
        ):
            return 1
        config = self._life.config
        return channels_for_sends(
            self._membership.topology, config.min_channels, config.max_channels
        )

    def _on_connection(self, route: Route, fault: str | None) -> None:
        with self._lock:
            for key in [key for key, wanted in self._wanted.items() if wanted == route]:
                if fault is None:
                    self._open(key)
                else:
                    self._on_dial_failed(key, fault)
            if not self._wanted:
                self._connections.listeners.pop(self._on_connection, None)

    # ---- Failing ----

    def _on_dial_failed(self, key: Key, fault: str) -> None:
        """If the peer has left, whoever needs this link will say so. If it died, that is why."""

        def decide() -> None:
            if key[0] not in self._peers.left:
                self._fail(key[0], fault)

        self._wanted.pop(key, None)
        self._peers.mailbox.call_later(_EXPLANATION_S, decide)

    def _fail(self, peer: int, fault: str) -> None:
        fault = fault or (
            f"by transport {self._life.config.transport!r}, which works within a host only; "
            "leave the transport automatic"
        )
        whom = f"rank {peer} ({self._membership.members[peer]})"
        if not self._is_closed:
            text = f"rank {self._rank} cannot open a link to {whom} {fault}"
            self._life.abort.set(TransportError(text, [peer]))

    def _knock_later(self, key: Key) -> None:
        """A rank with no descriptors left never sees the dial, so tell it another way."""

        def knock() -> None:
            if key in self._wanted and not self._is_closed:
                self._peers.send(key[0], "knock")
                self._knock_later(key)

        self._peers.mailbox.call_later(_KNOCK_S, knock)

    def _on_knock(self, peer: int, *_: object) -> None:
        if (trouble := self._peers.mailbox.trouble_accepting) and not self._is_closed:
            text = f"rank {self._rank} cannot accept a link from rank {peer}: {trouble}"
            self._life.abort.set(TransportError(text, [self._rank]))
