"""The queues behind streams, and the vector clocks that say what comes before what.

Each job on a queue has a ticket: 1, 2, 3 and so on. A clock maps queues to tickets, and stands for
all the work up to those. An event is a clock, and waiting, error reporting, the reuse of memory
and the checker all work by comparing clocks.
"""

from __future__ import annotations

import collections
import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ccl import exiting, threads
from ccl.errors import UsageError, WaitTimeoutError
from ccl.log import logger

Clock = dict["StreamQueue", int]

WORKER_PREFIX = "ccl "
_IDLE_EXIT_S = 1.0

fast_path_blockers: set[object] = set()
"""What may keep a job from simply running in its caller: a mode of the runtime, a default queue
that must wait, or a thread that is on another stream. The engine reads it."""


class _Task(NamedTuple):
    run: Callable[[], object]
    label: str


class StreamQueue:
    """Jobs in order. Number 0 runs them in the caller, and the others on a thread of their own."""

    remedy = "Order them with wait_stream, wait_event or synchronize"
    """For a race with one of its jobs."""
    keeps_operands = False
    """Whether its jobs keep their memory allocated."""

    def __init__(self, device: int, number: int) -> None:
        self.device = device
        self.number = number
        self.is_default = number == 0
        self.clock: Clock = {self: 0}  # What comes before the next job.
        self.completed = math.inf if self.is_default else 0
        self.awaited: Clock | None = None  # What the default queue's next job has to wait for.
        self.order = threading.RLock()  # Held from a job's issue until it has its ticket.
        self.busy_s = 0.0
        self.busy_since: float | None = None
        self._tasks: collections.deque[_Task] = collections.deque()  # The first is running.
        self._lock = threading.RLock()
        self._changed = threads.News()
        self._worker: threading.Thread | None = None
        self._failures: list[tuple[int, BaseException]] = []

    def __str__(self) -> str:
        name = "the default stream" if self.is_default else f"stream {self.number}"
        return f"{name} of device {self.device}"

    def mark(self) -> Clock:
        """The work so far, with all that it waits for."""
        return self.clock.copy()

    def has_run(self, ticket: int) -> bool:
        return self.completed >= ticket

    def take_ticket(self) -> int:
        """For a job that does not run on the queue's thread."""
        with self.order, self._lock:
            if self._tasks:  # Another thread has queued some since the caller caught up.
                self.enqueue(bool, "a job of another thread")
            else:
                self.clock[self] += 1
                self.completed += 1
            return self.clock[self]

    def enqueue(self, run: Callable[[], object], label: str) -> None:
        """Have the queue's thread call `run`. What it raises is kept for a synchronisation."""
        with self.order, self._lock:
            self._tasks.append(_Task(run, label))
            self.clock[self] += 1
            if self._worker is None:
                self._worker = threading.Thread(
                    target=self._work, name=f"{WORKER_PREFIX}{self}", daemon=True
                )
                threads.start(self._worker)
        self._changed.announce()

    def follow(self, clock: Clock) -> None:
        """Make later jobs wait for `clock`. Does not block."""
        with self.order:
            if self.is_default:
                merge(self.clock, clock)
                self.awaited = self.mark()
                fast_path_blockers.add(self)
                return
            if not is_complete(clock):
                names = ", ".join(str(queue) for queue in clock if not queue.has_run(clock[queue]))
                self.enqueue(lambda: wait(clock, math.inf), f"a wait for {names}")
            merge(self.clock, clock)

    def catch_up(self, timeout_s: float) -> None:
        """Block the caller for all that comes before the next job, and raise its first error."""
        if self._tasks or self._failures:
            wait(clock := self.mark(), timeout_s)
            raise_failure(clock)
        elif (awaited := self.awaited) is not None:
            wait(awaited, timeout_s)
            with self.order:
                if self.awaited is awaited:
                    self.awaited = None
                    fast_path_blockers.discard(self)
            raise_failure(awaited)

    def _wait(self, ticket: int, timeout_s: float) -> None:
        if threading.current_thread() is self._worker:
            raise UsageError(f"a host function on {self} cannot wait for that stream")
        while (running := int(self.completed) + 1) <= ticket:
            if not self._changed.wait_until(functools.partial(self.has_run, running), timeout_s):
                with self._lock:
                    if not self.has_run(running):
                        raise WaitTimeoutError(
                            f"{self} has been in {self._tasks[0].label} for {timeout_s:g} s; "
                            "if it is only slow, raise the NPU option op_timeout"
                        )

    def _take_failures(self, ticket: int) -> list[BaseException]:
        with self._lock:
            taken = [error for at, error in self._failures if at <= ticket]
            del self._failures[: len(taken)]
            if not self._failures:
                _failed_queues.discard(self)
        return taken

    def _work(self) -> None:
        while True:
            self._changed.wait_until(lambda: self._tasks, _IDLE_EXIT_S, is_announced=True)
            with self._lock:
                if not self._tasks:
                    self._worker = None
                    return
            self.busy_since = started = time.perf_counter()
            failure = _attempt(self._tasks[0], self)
            self.busy_since = None
            self.busy_s += time.perf_counter() - started
            # Waiters look without the lock, so the job counts as run only once its error is on
            # record and it has let go of its tensors.
            with self._lock:
                if failure is not None:
                    self._failures.append((int(self.completed) + 1, failure))
                    _failed_queues.add(self)
                del failure
                self._tasks.popleft()
                self.completed += 1
            self._changed.announce()


_failed_queues: set[StreamQueue] = set()


def _attempt(task: _Task, queue: StreamQueue) -> BaseException | None:
    try:
        task.run()
    except BaseException as error:  # The queue must go on: peers may wait for its later jobs.
        error.add_note(f"Raised on {queue} by {task.label}.")
        return error
    return None


def merge(clock: Clock, other: Clock) -> None:
    """Advance `clock` to cover `other` too."""
    for queue, ticket in other.items():
        if ticket > clock.get(queue, 0):
            clock[queue] = ticket


def is_complete(clock: Clock) -> bool:
    """Whether all the work has run."""
    return all(queue.has_run(ticket) for queue, ticket in clock.items())


def wait(clock: Clock, timeout_s: float) -> None:
    """Block until the work has run. Raises WaitTimeoutError if one job takes `timeout_s`."""
    for queue, ticket in clock.items():
        if not queue.has_run(ticket):
            queue._wait(ticket, timeout_s)


def raise_failure(clock: Clock) -> None:
    """Raise the first error of that work that nobody has seen. The others become notes on it."""
    failed = [queue for queue in clock if queue in _failed_queues]
    if errors := [error for queue in failed for error in queue._take_failures(clock[queue])]:
        if len(errors) > 1:
            errors[0].add_note(f"{len(errors) - 1} more failed, the last with {errors[-1]!r}.")
        raise errors[0]


def _report_unseen_failures() -> None:
    for queue in list(_failed_queues):
        for _, error in queue._failures[:1]:
            logger.warning("%s failed, and was never synchronised: %r", queue, error)


exiting.at_exit(_report_unseen_failures)
os.register_at_fork(after_in_child=_failed_queues.clear)
