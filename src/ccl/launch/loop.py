"""The one place where a launcher sleeps: on its ranks' output, their deaths and its peers."""

import contextlib
import math
import select
import time
from collections.abc import Callable

from ccl.threads import POLL_INTERVAL_S


class Loop:
    """Calls back when descriptors become readable, in the thread that runs it.

    Each callback runs inside `with guard()`.
    """

    def __init__(
        self, guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    ) -> None:
        self._guard = guard
        self._poller = select.poll()
        self._callbacks: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        self._callbacks[fd] = callback
        self._poller.register(fd, select.POLLIN)

    def forget(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._poller.unregister(fd)

    def run_until(self, done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Serve descriptors until `done()`, which is also polled. False if the time ran out."""
        deadline = time.monotonic() + timeout_s
        while not done():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            for fd, _ in self._poller.poll(1000 * min(left_s, POLL_INTERVAL_S)):
                if callback := self._callbacks.get(fd):
                    with self._guard():
                        callback()
        return True
