"""Calls that have been made, and may not have finished."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

from ccl.comm.calls.checks import checked_limit
from ccl.comm.calls.hints import WorkHints
from ccl.comm.diagnosis.call import Call, describe
from ccl.engine import _engine as native
from ccl.errors import ArgumentError, Error, UsageError, WaitTimeoutError, name_ranks, show
from ccl.tracebacks import tidy_error

if TYPE_CHECKING:  # A bare `Work` is one of anything. Before Python 3.13 only a checker can say so.
    import typing_extensions

    _Result = typing_extensions.TypeVar("_Result", covariant=True, default=Any)
else:
    _Result = TypeVar("_Result", covariant=True)


class Work(native.Work, WorkHints, Generic[_Result]):
    """A call that was made with `async_op=True` or in a group, and may not be done yet.

    It makes progress whether or not anybody waits, even while another thread holds the GIL. Until
    it is done, leave its inputs unwritten and its outputs alone. In a coroutine, `await work` gives
    the result.
    """

    __slots__ = ()
    _wait: Callable[[float | None], _Result]
    _outcome: Callable[[], _Result]

    def wait(self, timeout: float | None = None) -> _Result:
        """Block until the call is done, and return what the blocking call would have.

        The buffers are then yours again. A receive that was cancelled gives None.

        Raises:
            WaitTimeoutError: `timeout` seconds have passed. The call goes on, and may be waited for
                again.
            Error: The call has failed, and this is the cause.

        Example:
            >>> work = comm.all_reduce(np.ones(2), async_op=True)
            >>> work.wait()
            array([2., 2.])
        """
        return self._wait(timeout)

    def done(self) -> bool:
        """Tell, without blocking, whether `wait` would return or raise at once.

        Example:
            >>> work = comm.barrier(async_op=True)
            >>> work.wait()
            >>> work.done()
            True
        """
        return self._done()

    def cancel(self) -> bool:
        """Withdraw a receive that no send has matched, and give its buffer back.

        Returns whether it is withdrawn. Any other call goes on, and gives False. This does not wait
        for another rank.

        Example:
            >>> comm.recv(np.empty(3), ccl.ANY, async_op=True).cancel()
            True
        """
        try:
            self._call.engine.handler.check_caller("Work.cancel")
        except Error as error:
            self._tidy(error)
            raise
        if len(self._runs) != 1:
            return False
        (run,) = self._runs
        if not run.cancel():
            return run.state == native.RUN_CANCELLED
        if run.order:
            native.wait(self._runs, math.inf)
        return True

    def __await__(self) -> Generator[Any, None, _Result]:
        import asyncio

        try:
            self._check_waitable("await")
        except Error as error:
            self._tidy(error)
            raise
        if self.done():
            yield  # Other tasks get a turn all the same.
            return self._outcome()
        loop = asyncio.get_running_loop()
        over = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(over.set)

        when_over(self, wake)
        try:
            yield from over.wait().__await__()
        finally:  # The task may have been cancelled, and the call go on for long.
            self._call.engine.handler.notifier.forget(self._runs, wake)
        return self._outcome()

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        what = describe(self._runs[-1]) if self._runs else "nothing"
        return f"<ccl.Work: {what}; {'pending' if self._pending_runs() else 'over'}>"

    def _discard(self, keep_places: bool) -> None:
        self._is_discarded = True
        for run in self._runs:
            run.discard()
        if keep_places and self._runs and not self._runs[-1].is_message:
            call = Call.of(self._call)
            reason = call.remark if call.is_refused else "its group was discarded"
            self._call.engine.handler.keep_place(call.name, reason)

    def _tidy(self, error: Error) -> None:
        tidy_error(error, self._call.engine.handler.rank)

    def _pending_runs(self) -> list[native.Run]:
        return [run for run in self._runs if run.state == native.RUN_PENDING]

    def _check_waitable(self, call: str) -> None:
        self._call.engine.handler.check_caller(call)
        if native.open_group():
            raise UsageError(f"{call}: calls in a group run when it ends; wait after the group")
        if self._is_discarded:
            raise UsageError(f"{call}: this call never ran, as its group ended on an exception")

    def _raise_not_done(self, call: str, limit_s: float) -> NoReturn:
        run = (self._pending_runs() or self._runs)[-1]
        handler = run.engine.handler
        ranks = [run.peer] if run.is_message and run.peer >= 0 else handler.awaited_ranks()
        whom = f" for {name_ranks(ranks)}" if ranks else ""
        raise WaitTimeoutError(
            f"{call}: after {limit_s:g} s, rank {handler.rank} still waits{whom} in "
            f"{describe(run)}. The call goes on, and may be waited for again",
            ranks,
        )


def when_over(work: Work, callback: Callable[[], object]) -> None:
    """Call back once, perhaps on another thread, when `wait` would not block."""
    work._call.engine.handler.notifier.watch(work._runs, callback)


def start_timeout(work: Work, timeout_s: float) -> None:
    """For a call that was made with no timeout: it has this one from now."""
    for run in work._runs:
        run.start_timeout(timeout_s)


def wait_any(works: Iterable[Work], timeout: float | None = None) -> int:
    """Block until one of the works is done, and return its index.

    That work's `wait` then gives its result, or raises its error.

    Raises:
        WaitTimeoutError: `timeout` seconds have passed. The calls go on.

    Example:
        >>> works = [comm.recv_object(ccl.ANY, async_op=True), comm.barrier(async_op=True)]
        >>> ccl.wait_any(works)
        1
    """
    listed = tuple(works) if hasattr(works, "__iter__") else ()
    if not listed or (index := native.wait_any(listed, timeout)) is None:
        raise ArgumentError(
            f"wait_any: works={show(works)}, expected a list of one or more ccl.Work"
        )
    return index


def wait_all(works: Iterable[Work[_Result]], timeout: float | None = None) -> list[_Result]:
    """Block until all the works are done, and return their results in order.

    Raises:
        WaitTimeoutError: `timeout` seconds have passed in all. The calls go on.
        Error: One of the calls has failed, and this is the cause.

    Example:
        >>> ccl.wait_all([comm.all_reduce(n, async_op=True) for n in (1, 2)])
        [2, 4]
    """
    listed = list(works) if hasattr(works, "__iter__") else [works]
    if not hasattr(works, "__iter__") or not all(isinstance(work, Work) for work in listed):
        raise ArgumentError(f"wait_all: works={show(works)}, expected a list of ccl.Work")
    try:
        return _results(cast("list[Work]", listed), checked_limit(timeout))
    except Error as error:
        tidy_error(error, cast(Work, listed[0])._call.engine.handler.rank if listed else None)
        raise


def _results(works: list[Work], limit_s: float) -> list[Any]:
    for work in works:
        work._check_waitable("wait_all")
    if not native.wait([run for work in works for run in work._runs], limit_s):
        for work in filter(Work._pending_runs, works):
            work._raise_not_done("wait_all", limit_s)
    return [work._outcome() for work in works]
