"""A started mailbox, as the control thread sees it: what it knows of each other rank."""

import functools
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ccl.bootstrap.control import sockets
from ccl.bootstrap.control.connection import Parcel
from ccl.bootstrap.control.contact import Contact
from ccl.bootstrap.control.descriptors import Descriptor, close_tracked
from ccl.bootstrap.control.frames import Frame, Kind, Letter, Message, Verdict, unpack_message
from ccl.bootstrap.control.handshake import ProtocolError
from ccl.bootstrap.control.loop import run_guarded
from ccl.bootstrap.control.peer import Peer
from ccl.errors import TransportError
from ccl.log import logger


class Handler(Protocol):
    """Called on the control thread, so no method may block. An exception is only logged."""

    def on_message(self, rank: int, message: Message, fds: list[int]) -> None:
        """Owns `fds`, which is short if this process is out of descriptors."""

    def on_farewell(self, rank: int, message: Message) -> None:
        """The rank closed its mailbox. Nothing more is heard of it."""

    def on_lost(self, rank: int, reason: str) -> None:
        """A rank that was watched or heard from is gone without a farewell. Once per rank."""

    def on_trouble(self, rank: int, error: TransportError) -> None:
        """We cannot reach the rank, though it may be well. Once per rank."""

    def on_connection(self, rank: int, hello: Message, sock: socket.socket) -> None:
        """The rank called `dial`. Owns `sock`, which is in blocking mode."""

    def status(self) -> Message:
        """Plain data for `ccl status`, with no secret in it."""


class MailboxId(NamedTuple):
    """A rank of a communicator. Its address is its number, unless its mailbox says otherwise."""

    tag: bytes
    address: int


class Roster(NamedTuple):
    """The ranks of a communicator."""

    contacts: Sequence[Contact]
    addresses: Sequence[int]
    greeting: bytes = b""
    """A message that each gets before any other."""


class Arrival(NamedTuple):
    """A frame whose MAC is yet to be checked, and the peer or link that brought it."""

    frame: Frame
    process_id: bytes
    carrier: Peer | socket.socket
    fds: Sequence[Descriptor] = ()

    @property
    def mailbox_id(self) -> MailboxId:
        return MailboxId(self.frame.letter.tag, self.frame.letter.target)

    def reject(self, verdict: Verdict | None = None) -> None:
        """Free what came with the frame. A dial that gets no verdict calls again."""
        for fd in self.fds:
            fd.close()
        if isinstance(self.carrier, socket.socket):
            if verdict:
                _send_verdict(self.carrier, verdict)
            close_tracked(self.carrier)


class Member:
    def __init__(
        self,
        secret: bytes,
        mailbox_id: MailboxId,
        roster: Roster,
        handler: Handler,
        peer_for: Callable[[bytes], Peer],
    ) -> None:
        self.mailbox_id, self.handler = mailbox_id, handler
        self.contacts, self.addresses, self._greeting = roster
        self.has_started: dict[int, bool] = {}  # By rank, as far as each has said.
        self.acquaintances: dict[int, Peer] = {}  # The ranks that are owed a farewell.
        self._secret, self._peer_for = secret, peer_for
        self._watched: set[int] = set()
        self._heard: set[int] = set()
        self._gone: set[int] = set()
        self._troubled: set[int] = set()

    def watch(self, rank: int) -> None:
        if rank in self._watched or rank in self._gone:
            return
        self._watched.add(rank)
        contact = self.contacts[rank]
        peer = self.acquaintances[rank] = self._peer_for(contact.process_id)
        peer.connect(contact)
        peer.send(self.parcel(Kind.WATCH, rank))
        if self._greeting:
            peer.send(self.parcel(Kind.MESSAGE, rank, self._greeting))

    def send(self, rank: int, body: bytes, fds: Sequence[Descriptor]) -> None:
        self.watch(rank)
        if peer := self.acquaintances.get(rank):
            peer.send(self.parcel(Kind.MESSAGE, rank, body, fds))

    def parcel(
        self, kind: Kind, rank: int, body: bytes = b"", fds: Sequence[Descriptor] = ()
    ) -> Parcel:
        letter = Letter(kind, *self.mailbox_id, self.addresses[rank], body, bool(fds))
        return Parcel(letter, self._secret, fds)

    def rank_at(self, address: int) -> int | None:
        if isinstance(self.addresses, range):
            return address if address in self.addresses else None
        return self._ranks_by_address.get(address)

    @functools.cached_property
    def _ranks_by_address(self) -> dict[int, int]:
        return {address: rank for rank, address in enumerate(self.addresses)}

    def deliver(self, arrival: Arrival) -> None:
        letter, carrier = arrival.frame.letter, arrival.carrier
        try:
            rank = self._authenticate(arrival)
            is_bare = letter.kind in (Kind.WATCH, Kind.ABSENT)
            message = {} if is_bare else unpack_message(letter.body)
        except ProtocolError as error:
            text = "dropped a control message in the name of rank %d: %s"
            logger.warning(text, letter.source, error)
            arrival.reject(Verdict.REFUSED)
            return
        self.has_started[rank] = self.has_started.get(rank) or letter.kind is not Kind.ABSENT
        if rank in self._gone or letter.kind is Kind.ABSENT:
            arrival.reject(Verdict.REFUSED)
        elif isinstance(carrier, socket.socket):
            if take_call(carrier):
                run_guarded(self.handler.on_connection, rank, message, carrier)
        elif letter.kind is Kind.FAREWELL:
            self._gone.add(rank)
            self.acquaintances.pop(rank, None)
            run_guarded(self.handler.on_farewell, rank, message)
        else:
            self.acquaintances[rank] = carrier
            if letter.kind is Kind.MESSAGE:
                self._heard.add(rank)
                fds = [fd.detach() for fd in arrival.fds]
                run_guarded(self.handler.on_message, rank, message, fds)

    def on_peer_lost(self, peer: Peer) -> None:
        for rank in self._ranks_of(peer):
            del self.acquaintances[rank]
            if rank in self._watched or rank in self._heard:
                self._gone.add(rank)
                run_guarded(self.handler.on_lost, rank, peer.loss)

    def on_peer_trouble(self, peer: Peer) -> None:
        for rank in self._ranks_of(peer):
            if rank in self._watched:
                self.report_trouble(rank, str(peer.trouble))

    def report_trouble(self, rank: int, trouble: str) -> None:
        if rank not in self._troubled:
            self._troubled.add(rank)
            own_rank = self.addresses.index(self.mailbox_id.address)
            error = cannot_reach(own_rank, rank, self.contacts[rank], trouble)
            run_guarded(self.handler.on_trouble, rank, error)

    def _ranks_of(self, peer: Peer) -> list[int]:
        return sorted(rank for rank, known in self.acquaintances.items() if known is peer)

    def _authenticate(self, arrival: Arrival) -> int:
        """Gives the sender."""
        letter = arrival.frame.letter
        if not arrival.frame.is_signed_by(b"" if letter.kind is Kind.ABSENT else self._secret):
            raise ProtocolError("it is not signed with the communicator's secret")
        rank = self.rank_at(letter.source)
        if rank is None or self.contacts[rank].process_id != arrival.process_id:
            raise ProtocolError("it comes from another process")
        return rank


def take_call(sock: socket.socket) -> bool:
    """Accept a dial, before anything else is written to it. False if its caller has gone."""
    if _has_hung_up(sock) or not _send_verdict(sock, Verdict.TAKEN):
        close_tracked(sock)
        return False
    sock.setblocking(True)
    return True


def cannot_reach(own_rank: int, rank: int, contact: Contact, trouble: str) -> TransportError:
    where = f"pid {contact.pid}, {contact.address}"
    return TransportError(f"rank {own_rank} cannot reach rank {rank} ({where}): {trouble}", [rank])


def _send_verdict(sock: socket.socket, verdict: Verdict) -> bool:
    try:
        sockets.send_step(sock, verdict.value)
    except OSError:
        return False
    return True


def _has_hung_up(sock: socket.socket) -> bool:
    """A dial may have been aborted while its connection was held."""
    try:
        return not sock.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
