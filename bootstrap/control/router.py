"""Hands each frame to its mailbox, be that started, closed or yet to come. Control thread only."""

import socket
from collections.abc import Sequence

import msgpack

from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.bootstrap.control.frames import Frame, Kind, Letter, Verdict
from ccl.bootstrap.control.handshake import ListenerHandshake
from ccl.bootstrap.control.holding import Holding
from ccl.bootstrap.control.loop import Loop, run_guarded
from ccl.bootstrap.control.member import Arrival, MailboxId, Member
from ccl.bootstrap.control.peer import Peer

MAX_FAREWELLS = 4096
MAX_FAREWELL_BYTES = 16 << 20


class Router:
    def __init__(self, loop: Loop, process_id: bytes) -> None:
        self.peers: dict[bytes, Peer] = {}
        self.members: dict[MailboxId, Member] = {}
        self.late_watchers: set[Peer] = set()  # Answered with a farewell that may be unsent.
        self._loop, self._process_id = loop, process_id
        self._holding = Holding(loop)
        self._farewells: dict[MailboxId, tuple[bytes, bytes]] = {}  # Secret and body; oldest first.
        self._farewell_bytes = 0

    def peer_for(self, process_id: bytes) -> Peer:
        if process_id not in self.peers:
            self.peers[process_id] = Peer(self._loop, self._process_id, process_id, self)
        return self.peers[process_id]

    def start(self, member: Member) -> None:
        self._forget_farewell(member.mailbox_id)
        self.members[member.mailbox_id] = member
        if (sender := self._holding.take_dropped_sender(member.mailbox_id)) is not None:
            member.report_trouble(sender, "its messages came too early, and could not all be kept")
        for arrival in self._holding.take(member.mailbox_id):
            member.deliver(arrival)
        for peer in dict.fromkeys(member.acquaintances.values()):
            if peer.loss:
                member.on_peer_lost(peer)

    def retire(
        self, mailbox_id: MailboxId, secret: bytes, body: bytes, member: Member | None
    ) -> None:
        """Say farewell for a mailbox, now and to whoever asks later. `member` if it started."""
        if self.members.get(mailbox_id) is member:  # Not so if two threads claimed one rank.
            self.members.pop(mailbox_id, None)
            if member or mailbox_id not in self._farewells:
                self._remember_farewell(mailbox_id, secret, body)
            for arrival in self._holding.take(mailbox_id):
                self._route(arrival)
        for rank, peer in member.acquaintances.items() if member else ():
            peer.send(Parcel(Letter(Kind.FAREWELL, *mailbox_id, rank, body), secret))

    def drop_unreachable_peers(self) -> None:
        """Stop dialling those that we cannot reach and that no mailbox needs any more."""
        for peer in [peer for peer in self.peers.values() if peer.trouble and not peer.connection]:
            if not any(peer in member.acquaintances.values() for member in self.members.values()):
                peer.close()
                del self.peers[peer.process_id]

    def close(self) -> None:
        self._holding.close()
        for peer in self.peers.values():
            peer.close(leaving=True)
        self.peers.clear()
        self._farewells.clear()

    def admit(self, sock: socket.socket, handshake: ListenerHandshake) -> bool:
        return self.peer_for(handshake.caller_id).admit(sock, handshake)

    def on_link(self, sock: socket.socket, caller_id: bytes, frame: Frame) -> None:
        self._route(Arrival(frame, caller_id, sock))

    def on_frame(self, peer: Peer, frame: Frame, fds: Sequence[Descriptor]) -> None:
        self._route(Arrival(frame, peer.process_id, peer, fds))

    def on_peer_lost(self, peer: Peer) -> None:
        del self.peers[peer.process_id]
        self.late_watchers.discard(peer)
        for member in self.members.values():
            member.on_peer_lost(peer)

    def on_peer_trouble(self, peer: Peer) -> None:
        for member in self.members.values():
            member.on_peer_trouble(peer)

    def pack_status(self) -> bytes:
        packed: list[bytes] = []
        for member in self.members.values():
            run_guarded(
                lambda handler: packed.append(msgpack.packb(handler.status())), member.handler
            )
        header: bytes = msgpack.Packer().pack_array_header(len(packed))
        return header + b"".join(packed)

    def _route(self, arrival: Arrival) -> None:
        if member := self.members.get(arrival.mailbox_id):
            member.deliver(arrival)
        elif arrival.mailbox_id in self._farewells:
            self._answer_for_closed(arrival)
        else:
            self._holding.put(arrival)

    def _answer_for_closed(self, arrival: Arrival) -> None:
        secret, body = self._farewells[arrival.mailbox_id]
        letter, peer = arrival.frame.letter, arrival.carrier
        is_signed = arrival.frame.is_signed_by(secret)
        arrival.reject(Verdict.CLOSED if is_signed else Verdict.REFUSED)
        # Every sender watches first, so this answers each of them once.
        if is_signed and letter.kind is Kind.WATCH and isinstance(peer, Peer) and not peer.loss:
            peer.send(
                Parcel(Letter(Kind.FAREWELL, *arrival.mailbox_id, letter.source, body), secret)
            )
            self.late_watchers.add(peer)

    def _remember_farewell(self, mailbox_id: MailboxId, secret: bytes, body: bytes) -> None:
        self._forget_farewell(mailbox_id)
        self._farewells[mailbox_id] = secret, body
        self._farewell_bytes += len(body)
        while len(self._farewells) > MAX_FAREWELLS or self._farewell_bytes > MAX_FAREWELL_BYTES:
            self._forget_farewell(next(iter(self._farewells)))

    def _forget_farewell(self, mailbox_id: MailboxId) -> None:
        _, body = self._farewells.pop(mailbox_id, (b"", b""))
        self._farewell_bytes -= len(body)
