"""The one-sided calls of a window."""

from typing import Any

from numpy.typing import DTypeLike

from ccl.comm.api.base import Calls, Rank
from ccl.comm.calls.operations import engine_call


class Accesses(Calls):
    __slots__ = ()

    @engine_call
    def put(
        self,
        x: Any,
        dst: Rank,
        offset: int = 0,
        *,
        signal: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Write `x` into the array of `dst`, from element `offset` on.

        Blocks only until `x` may be reused. The data is sure to be visible there after a `flush`, a
        `fence` or a signal. With `signal`, one follows the data; use that for a device tensor,
        whose put first waits for its stream.

        Raises:
            ArgumentError: `x` has not the window's dtype, or reaches past that array.

        Example:
            >>> with comm.window(3, int) as win:
            ...     win.put(np.array([7, 8]), 1 - comm.rank, offset=1, signal=True)
            ...     win.wait_signal(1 - comm.rank)
            ...     win.local
            array([0, 7, 8])
        """

    @engine_call
    def get(
        self,
        out: Any,
        src: Rank,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `out` from the array of `src`, from element `offset` on.

        Blocks until the data is in `out`, and returns that.

        Raises:
            ArgumentError: `out` has not the window's dtype, or reaches past that array.

        Example:
            >>> with comm.window(3, int) as win:
            ...     win.local[:] = comm.rank
            ...     win.fence()
            ...     win.get(np.empty(2, int), src=1)
            array([1, 1])
        """

    @engine_call
    def fetch_add(
        self,
        value: int,
        dst: Rank,
        offset: int = 0,
        *,
        dtype: DTypeLike | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Add atomically to an integer in the array of `dst`, and return its old value.

        Blocks until that value is here. The integer has 32 or 64 bits, and in a window of bytes
        `dtype` says which.

        Raises:
            ArgumentError: The element is no such integer, or lies past that array.

        Example:
            >>> with comm.window(1, int) as win:
            ...     ticket = win.fetch_add(1, dst=0)
            >>> sorted(comm.all_gather_object(ticket))
            [0, 1]
        """

    @engine_call
    def signal(self, dst: Rank, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Give `dst` one signal, which arrives after this rank's earlier puts to it.

        This does not wait for that rank. Signals are counted for each pair of ranks.

        Raises:
            ArgumentError: `dst` is no rank.

        Example:
            >>> with comm.window(0, int) as win:
            ...     win.signal(1 - comm.rank)
            ...     win.wait_signal(1 - comm.rank)
        """

    @engine_call
    def wait_signal(
        self, src: Rank, count: int = 1, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Block until `src` has given `count` signals, and use them up.

        Afterwards all that it put before those signals is visible in `local`.

        Raises:
            RankLostError: `src` has died or left.
            WaitTimeoutError: The signals did not come in time.

        Example:
            >>> with comm.window(2, int) as win:
            ...     for offset in range(2):
            ...         win.put(np.array([9]), 1 - comm.rank, offset, signal=True)
            ...     win.wait_signal(1 - comm.rank, count=2)
            ...     win.local
            array([9, 9])
        """

    @engine_call
    def flush(self, dst: Rank, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Block until this rank's earlier puts to `dst` are visible there.

        Raises:
            RankLostError: `dst` has died or left.

        Example:
            >>> with comm.window(1, int) as win:
            ...     win.put(np.array([5]), 1 - comm.rank)
            ...     win.flush(1 - comm.rank)
            ...     comm.barrier()
            ...     win.local
            array([5])
        """
