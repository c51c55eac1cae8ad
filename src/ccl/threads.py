"""Starts the library's threads, and lets threads wait for each other, in ways that survive Ctrl-C.

`Thread.start`, `Event` and `Condition` are Python code that holds a lock, and an interrupt inside
one can leave that lock held for good. So no caller's thread runs them. `with` on a plain `Lock` or
`RLock` is safe, since those are written in C.
"""

import _thread
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from ccl.errors import TransportError

RLock = _thread.RLock  # `threading.RLock` is a Python function that makes one.

THREAD_PREFIX = "ccl-"
POLL_INTERVAL_S = 0.05
"""No wait goes longer than this without looking at its abort flag."""
_ANNOUNCED_INTERVAL_S = 1.0  # An interrupt may have cut an announcement short.


def new_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon: closing, which happens at exit too, is what ends ours."""
    return threading.Thread(target=target, args=args, name=THREAD_PREFIX + name, daemon=True)


def start_thread(name: str, target: Callable[..., object], *args: object) -> None:
    """The caller never holds the thread: dropping one runs Python code that swallows Ctrl-C."""
    _call_in_bare_thread(lambda: new_thread(name, target, *args).start())


def start(thread: threading.Thread) -> None:
    """In place of `thread.start()`. Raises TransportError if the system refuses."""
    _call_in_bare_thread(thread.start)


def _call_in_bare_thread(starter: Callable[[], None]) -> None:
    """No signal handler runs there."""
    refusals: SimpleQueue[str | None] = SimpleQueue()

    def call() -> None:
        try:
            starter()
        except (RuntimeError, MemoryError) as error:
            refusals.put(str(error))
        else:
            refusals.put(None)

    try:
        _thread.start_new_thread(call, ())
    except RuntimeError as error:
        raise no_thread(str(error)) from error
    if (refusal := refusals.get()) is not None:
        raise no_thread(refusal)


def no_thread(cause: str) -> TransportError:
    return TransportError(
        f"cannot start a thread ({cause}); raise the limit on processes (ulimit -u), "
        "descriptors (ulimit -n) or memory"
    )


class News:
    """Wakes the threads that wait for a change. One that is not announced is seen a tick later."""

    _waiters: Sequence[SimpleQueue[None]] = ()  # Most are never waited for.

    def announce(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.put(None)

    def wait_until(
        self,
        condition: Callable[[], object],
        timeout_s: float = math.inf,
        is_announced: bool = False,
    ) -> bool:
        """False if the time ran out first. If every change `is_announced`, only the main thread has
        to look in between, for signals that another thread has caught."""
        if condition():
            return True
        deadline, waiter = time.monotonic() + timeout_s, SimpleQueue[None]()
        waiters = vars(self).setdefault("_waiters", [])
        waiters.append(waiter)
        is_main = threading.get_ident() == threading.main_thread().ident
        interval_s = _ANNOUNCED_INTERVAL_S if is_announced and not is_main else POLL_INTERVAL_S
        try:
            while not condition():
                if (rest_s := deadline - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(Empty):
                    waiter.get(timeout=min(rest_s, interval_s))
            return True
        finally:
            waiters.remove(waiter)


class Flag(News):
    """As `threading.Event`, but never cleared."""

    _is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self.announce()

    def wait(self, timeout_s: float = math.inf) -> bool:
        return self._is_set or self.wait_until(self.is_set, timeout_s, is_announced=True)
