"""A window as its users see it. Its accesses are declared in api/, and it has its own engine."""

import os
from types import TracebackType
from typing import Any, Self

from numpy.typing import NDArray

from ccl.comm import lifetime
from ccl.comm.api.accesses import Accesses
from ccl.comm.calls.group import refuse_in_group
from ccl.comm.calls.hints import WindowHints
from ccl.comm.calls.operations import engine_call, operation
from ccl.comm.calls.work import wait_all
from ccl.comm.core import Core, entry_method
from ccl.comm.lifecycle import is_orderly
from ccl.comm.membership.exposure import Exposure
from ccl.config import checked_int
from ccl.errors import Error, UsageError
from ccl.tracebacks import tidy_error


def _barrier(self: object, *, timeout: float | None = None) -> None: ...


class Window(Accesses, WindowHints):
    """An array on each rank of a communicator, which the others read and write without its help.

    `Communicator.window` makes one. An offset counts elements from the start of the target's array,
    in C order, and one rank's calls on one target take effect in order. `timeout`, `async_op`,
    groups and errors work as for a `Communicator`.

    As a context manager it closes at the end. After an exception it then waits for nobody, and a
    rank that still needs this one fails.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __init__(self, exposure: Exposure, communicator: object) -> None:
        if not isinstance(exposure, Exposure):
            raise UsageError("make a Window with comm.window(shape, dtype)")
        self._core: Core = exposure.core
        self._engine, self._arrays = exposure.core.engine, exposure.arrays
        self._remote_ranks = [rank for rank, array in enumerate(self._arrays) if array is None]
        self._communicator = communicator  # Dropping that would close the window.

    @property
    def local(self) -> NDArray[Any]:
        """This rank's array. It stays valid after the window has closed."""
        array = self.view(self._core.membership.rank)
        assert array is not None
        return array

    def view(self, rank: int) -> NDArray[Any] | None:
        """Give the array of a rank that shares memory with this one, or None for any other rank.

        This neither blocks nor copies: the result is that rank's own memory.

        Raises:
            UsageError: The window is closed.

        Example:
            >>> with comm.window(2, int) as win:
            ...     win.view(comm.rank) is win.local
            True
        """
        try:
            if not self._arrays:
                raise UsageError(f"{self._core.life.label} is closed; take its arrays before that")
            return self._arrays[checked_int(rank, "view: rank", 0, len(self._arrays) - 1)]
        except Error as error:
            tidy_error(error, self._core.life.rank)
            raise

    _fence = engine_call(_barrier, operation("fence", "barrier"))
    _close = engine_call(_barrier, operation("Window.close", "barrier"))

    def fence(self, *, timeout: float | None = None) -> None:
        """Block until every rank has called this, and their earlier puts and stores are visible.

        Raises:
            UsageError: It was called in a group.

        Example:
            >>> with comm.window(2, int) as win:
            ...     win.put(np.array([comm.rank + 1]), dst=0, offset=comm.rank)
            ...     win.fence()
            ...     win.local
            array([1, 2])
        """
        try:
            self._flush_all("fence", timeout)
            self._fence(timeout=timeout)
        except Error as error:
            tidy_error(error, self._core.life.rank)
            raise

    def close(self) -> None:
        """Block until every rank has called this, and free the window.

        If the communicator has failed, it waits for nobody. Arrays that were taken from the window
        stay valid, and its memory ends with the last of them.

        Raises:
            Error: The communicator has failed, and this rank has neither seen nor caused that.

        Example:
            >>> win = comm.window(2, int)
            >>> kept = win.local
            >>> win.close()
            >>> kept
            array([0, 0])
        """
        self._leave(waits=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave(waits=is_orderly(error))

    def __repr__(self) -> str:
        life, membership = self._core.life, self._core.membership
        place = f"rank {membership.rank} of {membership.size} in {life.label}"
        return f"<ccl.Window: {place}, {life.state}>"

    def __reduce__(self) -> Any:
        raise UsageError("a Window belongs to its process; every rank makes its own")

    def _flush_all(self, call: str, timeout: float | None = None) -> None:
        refuse_in_group(call)
        ranks = range(len(self._arrays)) if self._engine.is_busy else self._remote_ranks
        if len(ranks) > 1:
            wait_all([self.flush(rank, timeout=timeout, async_op=True) for rank in ranks])
        elif ranks:
            self.flush(ranks[0], timeout=timeout)

    @entry_method
    def _leave(self, waits: bool) -> None:
        life = self._core.life
        if life.pid != os.getpid():
            return
        self._core.check_caller("close")
        refuse_in_group("close")
        try:
            if waits and not (life.is_closed or life.abort.error):
                self._flush_all("close")
                self._close()
        finally:
            self._arrays = []
            lifetime.close(self._core)
