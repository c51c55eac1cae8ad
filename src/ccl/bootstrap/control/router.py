"""Hands each frame to its mailbox, be that started, closed or yet to come. Control thread only."""

import socket
from collections.abc import Sequence
from typing import Protocol

import msgpack

from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.descriptors import Descriptor
from ccl.bootstrap.control.dormant import DORMANT_S, MAX_FAREWELLS, Dormant
from ccl.bootstrap.control.frames import (
    PROCESS_TAG,
    Frame,
    Kind,
    Letter,
    Message,
    Verdict,
    unpack_message,
)
from ccl.bootstrap.control.handshake import ListenerHandshake
from ccl.bootstrap.control.holding import Holding
from ccl.bootstrap.control.loop import Loop, run_guarded
from ccl.bootstrap.control.member import Arrival, MailboxId, Member, take_call
from ccl.bootstrap.control.peer import Peer

MAX_FAREWELL_BYTES = 16 << 20
_MOST_DEPARTURES = 4096


class ProcessHandler(Protocol):
    """For what concerns the whole process. No method may block."""

    def on_connection(self, hello: Message, sock: socket.socket) -> None:
        """Another process called `Endpoint.dial`. Owns `sock`, which is in blocking mode."""

    def on_process_end(self, process_id: bytes) -> None:
        """It has died, closed its last mailbox, or been cut off."""


class Router:
    def __init__(self, loop: Loop, process_id: bytes, key: bytes) -> None:
        self.process_handler: ProcessHandler | None = None
        self.departures: dict[bytes, None] = {}  # Processes that closed in order; oldest first.
        self.peers: dict[bytes, Peer] = {}
        self.members: dict[MailboxId, Member] = {}
        self.dormant = Dormant(loop)
        self.late_watchers: set[Peer] = set()  # Answered with a farewell that may be unsent.
        self.holding = Holding(loop)
        self._loop, self._process_id, self._key = loop, process_id, key
        self._farewells: dict[MailboxId, tuple[bytes, bytes]] = {}  # Secret and body; oldest first.
        self._farewell_bytes = 0

    def peer_for(self, process_id: bytes) -> Peer:
        if process_id not in self.peers:
            self.peers[process_id] = Peer(self._loop, self._process_id, process_id, self)
        return self.peers[process_id]

    def start(self, member: Member) -> None:
        self._forget_farewell(member.mailbox_id)
        self.members[member.mailbox_id] = member
        address = self.holding.take_dropped_sender(member.mailbox_id)
        if address is not None and (sender := member.rank_at(address)) is not None:
            member.report_trouble(sender, "its messages came too early, and could not all be kept")
        for arrival in self.holding.take(member.mailbox_id):
            member.deliver(arrival)
        for rank, peer in member.acquaintances.items():  # Each may have heard that we were absent.
            peer.send(member.parcel(Kind.WATCH, rank))
        for peer in dict.fromkeys(member.acquaintances.values()):
            if peer.loss:
                member.on_peer_lost(peer)

    def retire(
        self, mailbox_id: MailboxId, secret: bytes, body: bytes, member: Member | None
    ) -> None:
        """Say farewell for a mailbox, now and to whoever asks later. `member` if it started."""
        self.dormant.discard(mailbox_id)
        if self.members.get(mailbox_id) is member:  # Not so if two threads claimed one rank.
            self.members.pop(mailbox_id, None)
            if member or mailbox_id not in self._farewells:
                self._remember_farewell(mailbox_id, secret, body)
            for arrival in self.holding.take(mailbox_id):
                self._route(arrival)
        if member:
            for rank, peer in member.acquaintances.items():
                peer.send(member.parcel(Kind.FAREWELL, rank, body))

    def say_dormant_farewells(self) -> None:
        """Send the latest, since nobody will be here to be asked for them."""
        for mailbox_id, details in self.dormant.details.copy().items():
            farewell, roster = self.dormant.farewell_of(mailbox_id), details.roster()
            for contact, address in zip(roster.contacts, roster.addresses, strict=True):
                if farewell and (peer := self.peers.get(contact.process_id)) and peer.connection:
                    secret, body = farewell
                    peer.send(Parcel(Letter(Kind.FAREWELL, *mailbox_id, address, body), secret))
        self.dormant.details.clear()

    def attend_to_held(self, mailbox_id: MailboxId) -> bool:
        """For a mailbox that may be dormant, or may have closed so. False if it is neither."""
        if self.dormant.wake(mailbox_id):
            return True
        farewell = self.dormant.farewell_of(mailbox_id)
        if farewell:
            for arrival in self.holding.take(mailbox_id):
                self._answer_for_closed(arrival, *farewell)
        return farewell is not None

    def drop_unreachable_peers(self) -> None:
        """Stop dialling those that we cannot reach and that no mailbox needs any more."""
        for peer in [peer for peer in self.peers.values() if peer.trouble and not peer.connection]:
            if not any(peer in member.acquaintances.values() for member in self.members.values()):
                peer.close()
                del self.peers[peer.process_id]

    def close(self) -> None:
        self.holding.close()
        for peer in self.peers.values():
            peer.close(leaving=True)
        self.peers.clear()
        self._farewells.clear()

    def admit(self, sock: socket.socket, handshake: ListenerHandshake) -> bool:
        return self.peer_for(handshake.caller_id).admit(sock, handshake)

    def on_link(self, sock: socket.socket, caller_id: bytes, frame: Frame) -> None:
        arrival, handler = Arrival(frame, caller_id, sock), self.process_handler
        if frame.letter.tag != PROCESS_TAG:
            self._route(arrival)
        elif not (handler and frame.is_signed_by(self._key)):
            arrival.reject(Verdict.REFUSED if handler else Verdict.CLOSED)
        elif take_call(sock):
            handler.on_connection(unpack_message(frame.letter.body), sock)

    def on_frame(self, peer: Peer, frame: Frame, fds: Sequence[Descriptor]) -> None:
        self._route(Arrival(frame, peer.process_id, peer, fds))

    def on_peer_lost(self, peer: Peer) -> None:
        del self.peers[peer.process_id]
        self.late_watchers.discard(peer)
        if peer.has_left_in_order:
            self.departures[peer.process_id] = None
            if len(self.departures) > _MOST_DEPARTURES:
                del self.departures[next(iter(self.departures))]
        if handler := self.process_handler:
            run_guarded(handler.on_process_end, peer.process_id)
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
            self._answer_for_closed(arrival, *self._farewells[arrival.mailbox_id])
        elif arrival.frame.letter.kind is not Kind.ABSENT:
            self.holding.put(arrival)
            is_watch = arrival.frame.letter.kind is Kind.WATCH
            if not self.attend_to_held(arrival.mailbox_id) and is_watch:
                # Not at once: its start may be under way.
                self._loop.call_later(DORMANT_S, lambda: self._say_if_absent(arrival))

    def _say_if_absent(self, watch: Arrival) -> None:
        if watch.mailbox_id in self.holding and isinstance(watch.carrier, Peer):
            letter = Letter(Kind.ABSENT, *watch.mailbox_id, watch.frame.letter.source)
            watch.carrier.send(Parcel(letter, b""))

    def _answer_for_closed(self, arrival: Arrival, secret: bytes, body: bytes) -> None:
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
