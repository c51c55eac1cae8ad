"""A window as its users see it. Its calls are only declared here: its own engine makes them."""

import os
from types import TracebackType
from typing import Any, Self

from numpy.typing import DTypeLike, NDArray

from ccl.comm import lifetime
from ccl.comm.calls.group import refuse_in_group
from ccl.comm.calls.operations import Peer, engine_call, operation
from ccl.comm.calls.work import wait_all
from ccl.comm.core import Core
from ccl.comm.lifecycle import is_orderly
from ccl.comm.membership.exposure import Exposure
from ccl.config import checked_int
from ccl.errors import UsageError


def _barrier(self: object, *, timeout: float | None = None) -> None: ...


class Window:
    """An array on each rank of a communicator, which the others read and write unaided.

    `Communicator.window` makes one. An offset counts elements from the start of that rank's array,
    in C order. One rank's calls on one target take effect in order.
    """

    __slots__ = ("__dict__", "__weakref__", "_engine")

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
        """That rank's array itself, if it shares memory with this one; else None."""
        if not self._arrays:
            raise UsageError(f"{self._core.life.label} is closed; take its arrays before that")
        return self._arrays[checked_int(rank, "view: rank", 0, len(self._arrays) - 1)]

    @engine_call
    def put(
        self,
        x: Any,
        dst: int | Peer,
        offset: int = 0,
        *,
        signal: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Write x into that rank's array, and perhaps signal it. Returns once x may be reused."""

    @engine_call
    def get(
        self,
        out: Any,
        src: int | Peer,
        offset: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fill `out` from that rank's array, and return it."""

    @engine_call
    def fetch_add(
        self,
        value: int,
        dst: int | Peer,
        offset: int = 0,
        *,
        dtype: DTypeLike | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Add atomically to an integer of 32 or 64 bits, and return its old value.

        `dtype` names the integer's type in a window of bytes.
        """

    @engine_call
    def signal(
        self, dst: int | Peer, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Give that rank one signal, behind this rank's earlier puts to it."""

    @engine_call
    def wait_signal(
        self,
        src: int | Peer,
        count: int = 1,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Wait for so many signals from that rank, and use them up.

        Afterwards all that it put before them is in `local`.
        """

    @engine_call
    def flush(
        self, dst: int | Peer, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Wait until this rank's earlier puts are visible on that rank."""

    _fence = engine_call(_barrier, operation("fence", "barrier"))
    _close = engine_call(_barrier, operation("Window.close", "barrier"))

    def fence(self, *, timeout: float | None = None) -> None:
        """Wait for every rank to call this. Then all their earlier puts and stores are visible."""
        self._flush_all("fence", timeout)
        self._fence(timeout=timeout)

    def close(self) -> None:
        """Wait for every rank to call this, unless the communicator has failed, and free it.

        Raises a failure only if this rank has neither seen nor caused it.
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
        """After an exception it waits for nobody, and a rank that still needs this one fails."""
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
