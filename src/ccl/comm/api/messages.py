"""Sends and receives of arrays."""

from typing import Any

from ccl.comm.api.base import Calls, Rank
from ccl.comm.calls.operations import Peer, engine_call


class Messages(Calls):
    __slots__ = ()

    @engine_call
    def send(
        self,
        x: Any,
        dst: Rank,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send an array to one rank.

        Blocks until `x` may be reused. A send of up to 64 KiB usually returns at once, and any
        other waits for the matching receive. So does every send with `synchronous`.

        Raises:
            ArgumentError: `dst` is no rank, or `tag` is not in the range from 0 to 2**63 - 1.
            RankLostError: `dst` has died, or has left without receiving it.

        Example:
            >>> x = np.full(2, comm.rank)
            >>> if comm.rank == 1:
            ...     comm.send(x, dst=0)
            ... else:
            ...     comm.recv(x, src=1), x
            (1, array([1, 1]))
        """

    @engine_call
    def recv(
        self,
        x: Any,
        src: Rank,
        *,
        tag: int | Peer = 0,
        partial: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive an array into `x`, and return the sender's rank.

        Blocks until the message is in `x`, which needs the sender's dtype and number of elements.

        Args:
            src: A rank, or `ccl.ANY` for whichever sends first.
            tag: The tag of the send, or `ccl.ANY`.
            partial: Accept a shorter message too. It fills the start of `x`, and the rest stays
                as it was.
            return_envelope: Return the message's `Envelope` in place of the rank.

        Raises:
            MismatchError: The message has another dtype or length.
            RankLostError: `src` has died, or has left without sending.

        Example:
            >>> x = np.zeros(3, int)
            >>> if comm.rank == 1:
            ...     comm.send(np.array([7, 8]), dst=0, tag=5)
            ... else:
            ...     comm.recv(x, ccl.ANY, tag=5, partial=True), x
            (1, array([7, 8, 0]))
        """

    @engine_call
    def recv_array(
        self,
        src: Rank,
        *,
        tag: int | Peer = 0,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive an array whose shape and dtype this rank does not know.

        Blocks as `recv` does, and returns a new numpy array. With `return_envelope`, it returns a
        pair of that and the message's `Envelope`.

        Raises:
            MismatchError: The message is an object.
            RankLostError: `src` has died, or has left without sending.

        Example:
            >>> if comm.rank == 1:
            ...     comm.send(np.ones((2, 3)), dst=0)
            ... else:
            ...     comm.recv_array(src=1).shape
            (2, 3)
        """

    @engine_call
    def sendrecv(
        self,
        x: Any,
        dst: Rank,
        out: Any,
        src: Rank,
        *,
        tag: int = 0,
        recv_tag: int | Peer | None = None,
        partial: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send `x` and receive into `out` at the same time, so that neither waits for the other.

        Blocks until both are done, and returns what `recv` would. `out` may be `x`, and `recv_tag`
        is by default `tag`. With `ccl.NOBODY` as `dst` or `src`, that half does nothing.

        Raises:
            MismatchError: The message has another dtype or length than `out`.
            RankLostError: `dst` or `src` has died or left.

        Example:
            >>> x = np.full(2, comm.rank)
            >>> right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
            >>> comm.sendrecv(x, right, x, left), x
            (1, array([1, 1]))
        """
