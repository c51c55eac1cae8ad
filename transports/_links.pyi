from socket import socket
from typing import final

from ccl._os import Mapping

BOARD_BYTES: int
SHM_FILE_BYTES: int
SMALL_MESSAGE_BYTES: int
SIDE_FIRST: int
SIDE_SECOND: int
SIDE_LOOPBACK: int

@final
class NativeLink:
    """The C side of a link. It borrows its descriptors, which must stay open while it is used."""

    @property
    def capsule(self) -> object:
        """The table of functions that the engine calls. Valid while this object lives."""

    @property
    def error(self) -> Exception | None:
        """Why the link broke; None if it has not, or if the peer closed it."""

    def provide_segment(self, address: int, nbytes: int, /) -> None:
        """Say where the segment that the link asked for is mapped; 0 if it could not be."""

def over_memory(
    memory: Mapping, board: Mapping, peer_board: Mapping, side: int, doorbell: int, peer_pid: int, /
) -> NativeLink: ...
def over_socket(sock: socket, /) -> NativeLink: ...
def over_plugin(link: object, /) -> NativeLink: ...
