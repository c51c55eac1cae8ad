"""The flag that ends every wait of a communicator, and remembers why."""

import copy
import threading
from collections.abc import Callable

from ccl.errors import Error

POLL_INTERVAL_S = 0.05
"""No wait goes longer than this without looking at its abort flag."""


class AbortFlag:
    """Set once, from any thread. The first cause is the one that is kept."""

    def __init__(self) -> None:
        self.error: Error | None = None
        self._lock = threading.RLock()  # Re-entrant: a signal handler may abort.
        self._raised = threading.Event()
        self._listeners: list[Callable[[Error], None]] = []

    def set(self, error: Error) -> bool:
        """Raise the flag and call the listeners. False if an earlier cause stands."""
        with self._lock:
            if self.error is not None:
                return False
            self.error = error
            listeners, self._listeners = self._listeners, []
            for listener in listeners:
                listener(error)
        self._raised.set()
        return True

    def check(self) -> None:
        """Raise the cause, if there is one: a copy, so that tracebacks do not pile up on it."""
        if self.error is not None:
            raise copy.copy(self.error)

    def wait(self, timeout_s: float) -> bool:
        """Sleep until the flag is set or the time is up; true if it is set."""
        return self._raised.wait(timeout_s)

    def listen(self, listener: Callable[[Error], None]) -> None:
        """Call `listener`, which must not block, when the flag is set; at once if it is."""
        with self._lock:
            if self.error is None:
                self._listeners.append(listener)
            else:
                listener(self.error)

    def forget(self, listener: Callable[[Error], None]) -> None:
        """Undo `listen`."""
        with self._lock:
            if listener in self._listeners:
                self._listeners.remove(listener)
