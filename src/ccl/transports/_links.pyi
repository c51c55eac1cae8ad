from typing import final

from ccl._os import Mapping

MULTICAST_BYTES: int
SHM_FILE_BYTES: int  # A shorter file has room for fewer links.
SMALL_MESSAGE_BYTES: int
SIDE_FIRST: int
SIDE_SECOND: int
SIDE_LOOPBACK: int

@final
class NativeLink:
    """The C side of a link. Dropping it closes it."""

    @property
    def capsule(self) -> object:
        """The table of functions that the engine calls. Valid while this object lives."""

    @property
    def error(self) -> Exception | None:
        """Why the link broke; None if it has not, or if the peer closed it."""

    def linger(self) -> None:
        """Have what it has sent count for its connection's `owes_delivery`."""

    def provide_segment(self, address: int, nbytes: int, /) -> None:
        """Say where the segment that the link asked for is mapped; 0 if it could not be."""

@final
class NativeConnection:
    """The C side of a connection. It borrows its descriptors until `close`."""

    @property
    def is_broken(self) -> bool: ...
    @property
    def is_full(self) -> bool:
        """No link can write until the peer reads, or calls `clean_up`."""

    @property
    def owes_delivery(self) -> bool:
        """The peer's host lacks some of what a closed link that was to linger has sent."""

    def open_link(self, communicator: int, rank: int, peer: int, channel: int, /) -> NativeLink:
        """Once for each link. The peer passes the same, with the two ranks swapped."""

    def clean_up(self, closed: dict[int, None], /) -> bool:
        """Make room, and free what has come for closed ranks, each named `communicator + rank`.

        False if there is more to do, for which this must be called again in a moment.
        """

    def note_peer_end(self) -> None:
        """Have every link end after what the peer has sent."""

    def close(self) -> None: ...

def over_memory(
    file: int,
    side: int,
    multicast: Mapping,
    peer_multicast: Mapping,
    doorbell: int,
    peer_pid: int,
    /,
) -> NativeConnection:
    """The doorbell is the peer's."""

def over_socket(socket: int, doorbell: int, /) -> NativeConnection:
    """The doorbell is this process's."""

def over_plugin(link: object, /) -> NativeLink: ...
