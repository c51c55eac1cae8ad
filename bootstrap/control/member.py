"""A started mailbox, as the control thread sees it: what it knows of each other rank."""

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
    """A rank of a communicator."""

    tag: bytes
    rank: int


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
        contacts: Sequence[Contact],
        handler: Handler,
        peer_for: Callable[[bytes], Peer],
    ) -> None:
        self.mailbox_id, self.contacts, self.handler = mailbox_id, contacts, handler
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
        peer.send(Parcel(Letter(Kind.WATCH, *self.mailbox_id, rank), self._secret))

    def send(self, rank: int, body: bytes, fds: Sequence[Descriptor]) -> None:
        self.watch(rank)
        if peer := self.acquaintances.get(rank):
            letter = Letter(Kind.MESSAGE, *self.mailbox_id, rank, body, bool(fds))
            peer.send(Parcel(letter, self._secret, fds))

    def deliver(self, arrival: Arrival) -> None:
        letter, carrier = arrival.frame.letter, arrival.carrier
        rank = letter.source
        try:
            self._authenticate(arrival)
            message = {} if letter.kind is Kind.WATCH else unpack_message(letter.body)
        except ProtocolError as error:
            logger.warning("dropped a control message in the name of rank %d: %s", rank, error)
            arrival.reject(Verdict.REFUSED)
            return
        if rank in self._gone:
            arrival.reject(Verdict.REFUSED)
        elif isinstance(carrier, socket.socket):
            self._take_link(rank, message, carrier)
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
        if rank not in self._troubled and rank < len(self.contacts):
            self._troubled.add(rank)
            error = cannot_reach(self.mailbox_id.rank, rank, self.contacts[rank], trouble)
            run_guarded(self.handler.on_trouble, rank, error)

    def _ranks_of(self, peer: Peer) -> list[int]:
        return sorted(rank for rank, known in self.acquaintances.items() if known is peer)

    def _authenticate(self, arrival: Arrival) -> None:
        rank = arrival.frame.letter.source
        if not arrival.frame.is_signed_by(self._secret):
            raise ProtocolError("it is not signed with the communicator's secret")
        if rank >= len(self.contacts) or self.contacts[rank].process_id != arrival.process_id:
            raise ProtocolError("it comes from another process")

    def _take_link(self, rank: int, hello: Message, sock: socket.socket) -> None:
        # The verdict goes first, because the handler may write to the socket.
        if _has_hung_up(sock) or not _send_verdict(sock, Verdict.TAKEN):
            close_tracked(sock)
            return
        sock.setblocking(True)
        run_guarded(self.handler.on_connection, rank, hello, sock)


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
