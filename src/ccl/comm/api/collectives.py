"""The collectives on arrays."""

from typing import Any

from ccl.comm.api.base import Calls, Counts, GatherCounts
from ccl.comm.calls.operations import engine_call
from ccl.engine.ops import OpLike


class Collectives(Calls):
    __slots__ = ()

    @engine_call
    def all_reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' `x` element by element, and give every rank the result.

        Blocks until this rank has the result, which overwrites `x` unless `out` is given. Returns
        that array, or a new number if `x` is a number.

        Raises:
            ArgumentError: `op` does not suit the dtype, or the result cannot be written.
            MismatchError: The ranks differ in shape, dtype or `op`.

        Example:
            >>> x = np.array([1, 10]) * (comm.rank + 1)
            >>> comm.all_reduce(x)
            array([ 3, 30])
            >>> comm.all_reduce(comm.rank, op="max")
            1
        """

    @engine_call
    def reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' `x` element by element, and give the result to `root` alone.

        The root blocks until the result is in `out`, or else in `x`, and returns that array. The
        other ranks block until they may reuse `x`, which stays as it was, and return None.

        Raises:
            ArgumentError: `root` is no rank, or `op` does not suit the dtype.
            MismatchError: The ranks differ in shape, dtype, `op` or `root`.

        Example:
            >>> comm.reduce(np.array([1, 10]) * (comm.rank + 1), root=0)
            array([ 3, 30])
        """

    @engine_call
    def scan(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Give each rank the reduction of `x` over the ranks up to and including it.

        With `exclusive`, a rank's own `x` is left out, and rank 0 gets the identity of `op`. Blocks
        until the result is in `out`, or else in `x`, and returns that array or a new number.

        Raises:
            ArgumentError: `op` does not suit the dtype, or has no identity for `exclusive`.
            MismatchError: The ranks differ in shape, dtype, `op` or `exclusive`.

        Example:
            >>> first_row = comm.scan(100, exclusive=True)
            >>> comm.all_gather(first_row)
            array([  0, 100])
        """

    @engine_call
    def broadcast(
        self, x: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Overwrite every rank's `x` with that of `root`.

        Blocks until this rank has the data, or on the root until `x` may be reused. Returns `x`, or
        the root's number if `x` is a number.

        Raises:
            ArgumentError: `root` is no rank, or `x` cannot be written.
            MismatchError: The ranks differ in shape, dtype or `root`.

        Example:
            >>> comm.broadcast(np.full(3, comm.rank), root=1)
            array([1, 1, 1])
        """

    @engine_call
    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: GatherCounts = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Join all ranks' `x` along axis 0, and give every rank the whole.

        Blocks until this rank has the result, and returns it. That is `out` if it is given, and
        otherwise a new array. `x` stays as it was, and a number counts as one row.

        Args:
            x: This rank's rows. It may be this rank's own part of `out`.
            counts: Each rank's number of rows, if these differ. With "auto" the ranks exchange
                them first; `out` may then have spare rows, and its filled part is returned.
            return_counts: Return a pair of the result and the list of counts.

        Raises:
            ArgumentError: `counts` or `out` does not fit `x`.
            MismatchError: The ranks differ in shape, dtype or `counts`, or with "auto" some
                `out` has too few rows.

        Example:
            >>> comm.all_gather(np.full(2, comm.rank))
            array([0, 0, 1, 1])
            >>> mine = np.full(comm.rank + 1, comm.rank)
            >>> comm.all_gather(mine, counts="auto", return_counts=True)
            (array([0, 1, 1]), [1, 2])
        """

    @engine_call
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: GatherCounts = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Join all ranks' `x` along axis 0, and give the whole to `root` alone.

        On the root this is `all_gather`, with the same arguments. The other ranks block until they
        may reuse `x`, and get None in place of the array.

        Raises:
            ArgumentError: `root` is no rank, or `counts` or `out` does not fit `x`.
            MismatchError: The ranks differ in shape, dtype, `counts` or `root`.

        Example:
            >>> comm.gather(np.full(2, comm.rank), root=0)
            array([0, 0, 1, 1])
        """

    @engine_call
    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' `x`, cut the result along axis 0, and give each rank its share.

        The shares are equal unless `counts` gives each rank's number of rows. Blocks until this
        rank has its share, and returns it, in `out` or else in a new array. `x` stays as it was.

        Raises:
            ArgumentError: The rows do not divide among the ranks or as `counts` says, or `op` does
                not suit the dtype.
            MismatchError: The ranks differ in shape, dtype, `op` or `counts`.

        Example:
            >>> comm.reduce_scatter(np.array([1, 2, 3, 4]))
            array([2, 4])
        """

    @engine_call
    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: Counts = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Cut the `x` of `root` along axis 0, and give each rank its share.

        The other ranks pass None for `x`. The shares are equal unless `counts` gives each rank's
        number of rows. Blocks until this rank has its share, and returns it.

        Either every rank passes `out`, and any `counts`, or none passes `out`. Then each gets a new
        array of the root's kind and dtype, and only the root needs to know the counts.

        Raises:
            ArgumentError: `root` is no rank, or the rows do not divide.
            MismatchError: The ranks differ in size, dtype, `counts` or `root`, or in giving `out`.

        Example:
            >>> comm.scatter(np.arange(6) if comm.rank == 1 else None, root=1)
            array([0, 1, 2])
        """

    @engine_call
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Cut `x` along axis 0, send each rank its share, and join the shares that arrive.

        Blocks until this rank has the result, and returns it. That is `out` if it is given, and
        otherwise a new array. `x` stays as it was, unless it is also `out`.

        Args:
            send_counts: The number of rows for each rank, if these differ.
            recv_counts: The number of rows from each rank. With `send_counts` alone the ranks
                exchange them first; `out` may then have spare rows, and its filled part is
                returned.
            return_counts: Return a pair of the result and the numbers of rows that arrived.

        Raises:
            ArgumentError: The rows do not divide, or `out` does not fit.
            MismatchError: The ranks differ in dtype or in the shape of a row, or one expects
                another count than its peer sends.

        Example:
            >>> comm.all_to_all(np.array([1, 2]) + 10 * comm.rank)
            array([ 1, 11])
            >>> comm.all_to_all(np.arange(3), send_counts=[2, 1], return_counts=True)
            (array([0, 1, 0, 1]), [2, 2])
        """

    @engine_call
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Block until every rank has called this.

        Raises:
            MismatchError: Another rank is in a different collective.

        Example:
            >>> comm.barrier()
        """
