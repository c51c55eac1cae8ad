"""The calls on Python objects, which travel as pickles."""

from collections.abc import Sequence
from typing import Any

from ccl.comm.api.base import Calls, Rank
from ccl.comm.calls.operations import Peer, engine_call


class Objects(Calls):
    __slots__ = ()

    @engine_call
    def broadcast_object(
        self, obj: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Give every rank the object of `root`.

        Blocks until this rank has the object, and returns it: `obj` itself on the root, and a copy
        elsewhere. The other ranks' `obj` is ignored.

        Raises:
            ArgumentError: An object cannot be pickled.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.broadcast_object({"lr": 0.1} if comm.rank == 1 else None, root=1)
            {'lr': 0.1}
        """

    @engine_call
    def all_gather_object(
        self, obj: Any, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Give every rank a list of all ranks' objects.

        Blocks until all have arrived, and returns a new list in rank order.

        Raises:
            ArgumentError: An object cannot be pickled.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.all_gather_object(f"rank {comm.rank}")
            ['rank 0', 'rank 1']
        """

    @engine_call
    def gather_object(
        self, obj: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Give `root` a list of all ranks' objects.

        The root blocks until all have arrived, and returns a new list in rank order. The other
        ranks block until theirs is sent, and return None.

        Raises:
            ArgumentError: An object cannot be pickled.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.gather_object({comm.rank}, root=0)
            [{0}, {1}]
        """

    @engine_call
    def scatter_object(
        self,
        objs: Sequence[Any] | None,
        root: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Give each rank its item of the list of `root`.

        Blocks until this rank has a copy of its item, and returns that. The other ranks pass None.

        Raises:
            ArgumentError: An object cannot be pickled, or the list has not one for each rank.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.scatter_object(["a.csv", "b.csv"] if comm.rank == 0 else None)
            'a.csv'
        """

    @engine_call
    def all_to_all_object(
        self, objs: Sequence[Any], *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Send each rank its item of `objs`, and collect the ranks' items for this one.

        Blocks until all have arrived, and returns a new list in rank order.

        Raises:
            ArgumentError: An object cannot be pickled, or the list has not one for each rank.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.all_to_all_object([f"{comm.rank} to {peer}" for peer in range(comm.size)])
            ['0 to 0', '1 to 0']
        """

    @engine_call
    def send_object(
        self,
        obj: Any,
        dst: Rank,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send an object to one rank, which takes it with `recv_object`.

        Blocks as `send` does. Afterwards the object may be changed.

        Raises:
            ArgumentError: The object cannot be pickled.
            RankLostError: `dst` has died, or has left without receiving it.

        Example:
            >>> if comm.rank == 1:
            ...     comm.send_object(["done", 3], dst=0)
            ... else:
            ...     comm.recv_object(src=1)
            ['done', 3]
        """

    @engine_call
    def recv_object(
        self,
        src: Rank,
        *,
        tag: int | Peer = 0,
        return_src: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive an object from `send_object`.

        Blocks as `recv` does, and returns this rank's own copy. With `return_src` it returns a pair
        of that and the sender's rank, and with `return_envelope` a pair of that and the `Envelope`.

        Raises:
            MismatchError: The message is an array.
            UsageError: The object cannot be unpickled on this rank.

        Example:
            >>> if comm.rank == 1:
            ...     comm.send_object("ready", dst=0)
            ... else:
            ...     comm.recv_object(ccl.ANY, return_src=True)
            ('ready', 1)
        """

    @engine_call
    def sendrecv_object(
        self,
        obj: Any,
        dst: Rank,
        src: Rank,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send an object and receive one at the same time, so that neither waits for the other.

        Blocks until both are done, and returns this rank's own copy of the object that arrived.

        Raises:
            ArgumentError: An object cannot be pickled.
            UsageError: An object that arrived cannot be unpickled on this rank.

        Example:
            >>> comm.sendrecv_object(f"from {comm.rank}", 1 - comm.rank, 1 - comm.rank)
            'from 1'
        """
