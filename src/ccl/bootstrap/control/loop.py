"""The control thread's event loop. It sleeps without a time limit unless a timer is set."""

import heapq
import itertools
import os
import selectors
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ccl.bootstrap.control.descriptors import Descriptor, close_tracked, open_tracked
from ccl.log import logger
from ccl.threads import new_thread

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_LONGEST_SLEEP_S = 86_400.0  # epoll takes no infinite float.


class Pollable(Protocol):
    def fileno(self) -> int: ...
    def close(self) -> None: ...


def run_guarded(function: Callable[..., object], *args: object) -> None:
    """One communicator's fault must not end the thread that all of them share."""
    try:
        function(*args)
    except BaseException:
        logger.exception("unexpected error on the control thread")


class Loop:
    """`post` and `call_later` are for anybody; all else is for the loop's own thread."""

    def __init__(self) -> None:
        self._posted: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._timer_order = itertools.count()
        # Never closed by hand: a thread that is ringing holds a reference, so it cannot write to
        # a number that has been reused. None once the loop has stopped.
        self._bell: Descriptor | None = Descriptor(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        try:
            self._selector = open_tracked(selectors.EpollSelector)
        except OSError:
            self._bell = None
            raise
        bell_fd = self._bell.fileno()
        self._selector.register(bell_fd, READ, lambda: os.eventfd_read(bell_fd))
        self.thread = new_thread("control", self._run)

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Queue a call. Takes no lock, so signal handlers and finalizers may use it."""
        if (bell := self._bell) and bell.fileno() >= 0:
            self._posted.append((function, args))
            os.eventfd_write(bell.fileno(), 1)

    def call_later(self, delay_s: float, function: Callable[[], object]) -> None:
        timer = (time.monotonic() + delay_s, next(self._timer_order), function)
        self.post(heapq.heappush, self._timers, timer)

    def watch(self, source: Pollable, events: int, callback: Callable[[], None]) -> None:
        """Set what `source` is watched for; 0 for nothing."""
        if source.fileno() not in self._selector.get_map():
            if events:
                self._selector.register(source, events, callback)
        elif events:
            self._selector.modify(source, events, callback)
        else:
            self._selector.unregister(source)

    def forget(self, source: Pollable) -> None:
        self.watch(source, 0, lambda: None)

    def discard(self, source: Pollable) -> None:
        """Stop watching `source`, and close it."""
        self.forget(source)
        close_tracked(source)

    def close(self) -> None:
        """Drop all that is pending; the thread, if it runs, ends after the current call."""
        self._bell = None
        self._posted.clear()
        self._timers.clear()
        close_tracked(self._selector)

    def _run(self) -> None:
        while self._bell:
            self._turn()

    def _turn(self) -> None:
        timeout_s = None
        if self._timers:
            timeout_s = min(self._timers[0][0] - time.monotonic(), _LONGEST_SLEEP_S)
        ready = self._selector.select(0 if self._posted else timeout_s)
        for key, _ in ready:
            # An earlier callback may have closed this source, and its number may be in use again.
            current = self._selector.get_map().get(key.fd)
            if current and current.fileobj is key.fileobj:
                run_guarded(current.data)
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            run_guarded(heapq.heappop(self._timers)[2])
        for _ in range(len(self._posted)):  # What these calls post waits for the next turn.
            if self._posted:
                function, args = self._posted.popleft()
                run_guarded(function, *args)


class Chore:
    """Runs on the loop within some time of being asked for, once for all who asked meanwhile."""

    def __init__(self, loop: Loop, delay_s: float, function: Callable[[], object]) -> None:
        self._loop, self._delay_s, self._function = loop, delay_s, function
        self._runs_at = 0.0  # A time, and not a flag, which an interrupt could leave set for good.

    def request(self) -> None:
        """For any thread."""
        if (now := time.monotonic()) >= self._runs_at:
            self._loop.call_later(self._delay_s, self._function)
            self._runs_at = now + self._delay_s
