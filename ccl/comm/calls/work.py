"""Calls that have been made, and may not have finished."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn, cast

from ccl.comm.calls.checks import checked_limit
from ccl.comm.diagnosis.call import Call, describe
from ccl.engine import _engine as native
from ccl.errors import ArgumentError, UsageError, WaitTimeoutError, name_ranks, show


class Work(native.Work):
    """An asynchronous or grouped call. It progresses whether or not anybody waits.

    Until it is done, leave its inputs unwritten and its outputs alone.
    """

    __slots__ = ()

    def wait(self, timeout: float | None = None) -> Any:
        """Block until the call is done and give its result; None if it was cancelled.

        Past `timeout` seconds this raises WaitTimeoutError, and the call goes on.
        """
        return self._wait(timeout)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._done()

    def cancel(self) -> bool:
        """Withdraw a receive that no send has matched. False for any other call."""
        self._call.engine.handler.check_caller("Work.cancel")
        if len(self._runs) != 1:
            return False
        (run,) = self._runs
        if not run.cancel():
            return run.state == native.RUN_CANCELLED
        if run.order:
            native.wait(self._runs, math.inf)
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        self._check_waitable("await")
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

    def __copy__(self) -> "Work":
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
    """Block until one of the works is done, and give its index. Its `wait` gives the result."""
    listed = tuple(works) if hasattr(works, "__iter__") else ()
    if not listed or (index := native.wait_any(listed, timeout)) is None:
        raise ArgumentError(
            f"wait_any: works={show(works)}, expected a list of one or more ccl.Work"
        )
    return index


def wait_all(works: Iterable[Work], timeout: float | None = None) -> list[Any]:
    """Block until all the works are done, and give their results in order.

    Past `timeout` seconds in all this raises WaitTimeoutError, and the calls go on.
    """
    listed = list(works) if hasattr(works, "__iter__") else [works]
    if not hasattr(works, "__iter__") or not all(isinstance(work, Work) for work in listed):
        raise ArgumentError(f"wait_all: works={show(works)}, expected a list of ccl.Work")
    return _results(cast("list[Work]", listed), checked_limit(timeout))


def _results(works: list[Work], limit_s: float) -> list[Any]:
    for work in works:
        work._check_waitable("wait_all")
    if not native.wait([run for work in works for run in work._runs], limit_s):
        for work in filter(Work._pending_runs, works):
            work._raise_not_done("wait_all", limit_s)
    return [work._outcome() for work in works]
