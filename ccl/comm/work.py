"""Calls that have been made, and may not have finished."""

import contextlib
import math
import reprlib
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ccl.comm.call import describe
from ccl.comm.group import open_group
from ccl.engine import _engine as native
from ccl.engine._engine import Run
from ccl.errors import ArgumentError, UsageError, WaitTimeoutError, name_ranks

if TYPE_CHECKING:
    from ccl.comm.core import Core


class Work:
    """An asynchronous or grouped call. It progresses whether or not anybody waits.

    Until it is done, leave its inputs unwritten and its outputs alone.
    """

    __slots__ = ("_communicator", "_core", "_finish", "_is_discarded", "_result", "_runs")

    def __init__(
        self,
        core: "Core",
        runs: Sequence[Run],
        result: object = None,
        finish: Callable[[], object] | None = None,
    ) -> None:
        self._core, self._runs, self._result = core, runs, result
        self._finish = finish  # Gives the result instead, when the runs are done.
        self._communicator = core.handle()  # Dropping that would close it.
        self._is_discarded = False

    def wait(self, timeout: float | None = None) -> Any:
        """Block until the call is done and give its result; None if it was cancelled.

        Past `timeout` seconds this raises WaitTimeoutError, and the call goes on.
        """
        self._check_waitable("Work.wait")
        if not native.wait(self._runs, True, checked_limit(timeout)):
            raise _not_done("Work.wait", [self], timeout)
        return self._outcome()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        if not self._is_discarded and self._pending_runs():
            return False
        with contextlib.suppress(Exception):
            if all(run.state == native.RUN_DONE for run in self._runs):
                self._outcome()
        return True

    def cancel(self) -> bool:
        """Withdraw a receive that no send has matched. False for any other call."""
        self._core.check_caller("Work.cancel")
        if len(self._runs) != 1:
            return False
        (run,) = self._runs
        if not run.cancel():
            return run.state == native.RUN_CANCELLED
        if run.submitted:
            native.wait(self._runs, True, math.inf)
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        self._check_waitable("await")
        loop = asyncio.get_running_loop()
        over = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(over.set)

        self._when_over(wake)
        try:
            yield from over.wait().__await__()
        finally:  # The task may have been cancelled, and the call go on for long.
            self._core.notifier.forget(wake)
        return self._outcome()

    def __repr__(self) -> str:
        what = describe(self._runs[-1]) if self._runs else "nothing"
        return f"<ccl.Work: {what}; {'pending' if self._pending_runs() else 'over'}>"

    def _when_over(self, callback: Callable[[], object]) -> None:
        """Call back once, perhaps on another thread, when `wait` would not block."""
        self._core.notifier.watch(self._runs, callback)

    def _discard(self, keep_places: bool) -> None:
        self._is_discarded = True
        for run in self._runs:
            if keep_places and not run.call.is_message:
                self._core.issuer.keep_place(
                    run.call.name, run.call.remark or "its group was discarded"
                )

    def _pending_runs(self) -> list[Run]:
        return [run for run in self._runs if run.state == native.RUN_PENDING]

    def _check_waitable(self, call: str) -> None:
        self._core.check_caller(call)
        if open_group():
            raise UsageError(f"{call}: calls in a group run when it ends; wait after the group")
        if self._is_discarded:
            raise UsageError(f"{call}: this call never ran, as its group ended on an exception")

    def _outcome(self) -> Any:
        """Once the runs are over."""
        for run in self._runs:
            if run.state == native.RUN_CANCELLED and len(self._runs) == 1:
                return None
            if run.state != native.RUN_DONE:
                self._core.events.raise_failure(run)
        if finish := self._finish:
            self._result = finish()
            self._finish = None
        return self._result


def wait_any(works: Iterable[Work], timeout: float | None = None) -> int:
    """Block until one of the works is done, and give its index. Its `wait` gives the result."""
    given, works = works, list(works) if isinstance(works, Iterable) else []
    if not works or not all(isinstance(work, Work) for work in works):
        raise ArgumentError(
            f"wait_any: works={reprlib.repr(given)}, expected a list of one or more ccl.Work"
        )
    for work in works:
        work._check_waitable("wait_any")
    deadline = time.monotonic() + checked_limit(timeout)
    while True:
        pending = [work._pending_runs() for work in works]
        for index, runs in enumerate(pending):
            if not runs and works[index].done():
                return index
        rest_s = max(0, deadline - time.monotonic())
        if not native.wait([runs[0] for runs in pending], False, rest_s):
            raise _not_done("wait_any", works, timeout)


def checked_limit(timeout: Any) -> float:
    try:
        if timeout is None or timeout >= 0:
            return math.inf if timeout is None else float(timeout)
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"timeout={timeout!r}, expected seconds from 0, or None for no limit")


def _not_done(call: str, works: Sequence[Work], timeout: float | None) -> WaitTimeoutError:
    core, run = works[0]._core, (works[0]._pending_runs() or works[0]._runs)[0]
    ranks = [run.peer] if run.call.is_message and run.peer >= 0 else core.stalls.waits_for()
    whom = f" for {name_ranks(ranks)}" if ranks else ""
    return WaitTimeoutError(
        f"{call}: after {timeout:g} s, rank {core.rank} still waits{whom} in {describe(run)}. "
        "The call goes on, and may be waited for again",
        ranks,
    )
