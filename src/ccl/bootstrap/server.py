"""All that a root does with its messages. No I/O.

With a list of ids, the first root decides everything. Each other one only spares it the connections
of a block of ranks, whose requests and losses it passes up in bundles, and their answers down.
That helps because most of the 0.7 ms that a root spends on a rank goes to the handshake.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ccl.bootstrap import protocol
from ccl.bootstrap.protocol import Kind, pack
from ccl.bootstrap.registry import Registry
from ccl.settings import MAX_RANKS

_ITEM_OVERHEAD_BYTES = 32
_Item = tuple[bytes, bytes | None]
"""A peer of the lower root's, and a message; or None for its loss."""


class FirstRoot(NamedTuple):
    host: str
    port: int
    key: bytes
    may_be_late: bool


class Wires(Protocol):
    """The I/O that a server needs: to its own peers, and up to a first root."""

    def send(self, peer: bytes, message: bytes) -> None: ...
    def send_up(self, first: FirstRoot, message: bytes) -> None: ...
    def hang_up_on(self, first: FirstRoot) -> None: ...


class Server:
    def __init__(
        self, wires: Wires, process: list[str], make_room_for: Callable[[int], bool]
    ) -> None:
        self.registry = Registry(self._answer, process, make_room_for)
        self._wires, self._make_room_for = wires, make_room_for
        # As a first root. It knows another root's peer by the ids of both.
        self._behind: dict[bytes, tuple[bytes, bytes]] = {}
        self._downward: dict[bytes, list[_Item]] = defaultdict(list)
        self._lower_roots: set[bytes] = set()
        # As a lower one.
        self._first_roots: dict[bytes, FirstRoot] = {}
        self._n_peers: dict[FirstRoot, int] = {}
        self._upward: dict[FirstRoot, list[_Item]] = defaultdict(list)

    def receive(self, peer: bytes, data: bytes, now: float) -> None:
        if first := self._first_roots.get(peer):
            self._upward[first].append((peer, data))
            return
        match request := protocol.unpack(data):
            case [Kind.VIA, [str(), int(), bytes(), bool()] as fields, int(n_ranks)]:
                self._first_roots[peer] = first = FirstRoot(*fields)
                if first not in self._n_peers:
                    self._make_room_for(min(n_ranks, MAX_RANKS))
                self._n_peers[first] = self._n_peers.get(first, 0) + 1
            case [Kind.BUNDLE, list(items)]:
                self._lower_roots.add(peer)
                for item in items:
                    self._take_forwarded(peer, item, now)
            case _:
                self.registry.receive(peer, request, now)

    def lose(self, peer: bytes, now: float) -> None:
        if first := self._first_roots.pop(peer, None):
            self._upward[first].append((peer, None))
            self._n_peers[first] -= 1
        elif peer in self._lower_roots:
            self._lower_roots.remove(peer)
            lost = [each for each, (root, _) in self._behind.items() if root == peer]
            self.registry.lose_with_their_root(lost, now)
            for each in lost:
                del self._behind[each]
        else:
            self.registry.lose(peer, now)

    def receive_from_above(self, message: object) -> None:
        match message:
            case [Kind.BUNDLE, list(items)]:
                for peer, data in items:
                    self._wires.send(peer, data)

    def lose_above(self, first: FirstRoot, reason: str) -> None:
        for peer in [peer for peer, each in self._first_roots.items() if each == first]:
            self._wires.send(peer, pack([Kind.FIRST_ROOT_LOST, reason]))
            del self._first_roots[peer]
        self._n_peers.pop(first, None)
        self._upward.pop(first, None)

    def flush(self, now: float) -> float:
        """Send all that may go now, and return when to be called again at the latest."""
        due = self.registry.deliver(now)
        while self._downward:
            root, items = self._downward.popitem()
            for bundle in _bundles(items):
                self._wires.send(root, bundle)
        while self._upward:
            first, items = self._upward.popitem()
            for bundle in _bundles(items):
                if self._n_peers.get(first):  # A send may lose them.
                    self._wires.send_up(first, bundle)
            if self._n_peers.get(first) == 0:  # That is the loss of them all.
                del self._n_peers[first]
                self._wires.hang_up_on(first)
        return due

    def _take_forwarded(self, root: bytes, item: object, now: float) -> None:
        match item:
            case [bytes(peer), bytes(data)]:
                self._behind[root + peer] = root, peer
                self.registry.receive(root + peer, protocol.unpack(data), now, via=root)
            case [bytes(peer), None] if self._behind.pop(root + peer, None):
                self.registry.lose(root + peer, now)

    def _answer(self, peer: bytes, message: bytes) -> None:
        if way := self._behind.get(peer):
            self._downward[way[0]].append((way[1], message))
        else:
            self._wires.send(peer, message)


def _bundles(items: list[_Item]) -> Iterator[bytes]:
    start = nbytes = 0
    for index, (_, data) in enumerate(items):
        item_bytes = len(data or b"") + _ITEM_OVERHEAD_BYTES
        if nbytes and nbytes + item_bytes > protocol.MAX_REQUEST_BYTES:
            yield pack([Kind.BUNDLE, items[start:index]])
            start, nbytes = index, 0
        nbytes += item_bytes
    yield pack([Kind.BUNDLE, items[start:]])
