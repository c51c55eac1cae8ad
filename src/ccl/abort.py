"""The flag that ends every wait of a communicator, and remembers why."""

import copy
from collections.abc import Callable

from ccl.errors import Error
from ccl.threads import Flag, RLock


class AbortFlag:
    """Set once, from any thread. The first cause is the one that is kept."""

    def __init__(self) -> None:
        self.error: Error | None = None
        self._lock = RLock()  # Re-entrant: a signal handler may abort.
        self._raised = Flag()
        self._listeners: dict[Callable[[Error], object], None] = {}

    def set(self, error: Error) -> bool:
        """Raise the flag and call the listeners. False if an earlier cause stands.

        Even then it calls any listener that an interrupt kept from hearing of that cause.
        """
        with self._lock:
            is_first = self.error is None
            self.error = cause = self.error or error
            for listener in list(self._listeners):
                listener(cause)
                self._listeners.pop(listener, None)
        self._raised.set()
        return is_first

    def check(self) -> None:
        """Raise the cause, if there is one: a copy, so that tracebacks do not pile up on it."""
        if self.error is not None:
            raise copy.copy(self.error)

    def wait(self, timeout_s: float) -> bool:
        """Sleep until the flag is set or the time is up; true if it is set."""
        return self._raised.wait(timeout_s)

    def listen(self, listener: Callable[[Error], object]) -> None:
        """Call `listener`, which must not block, when the flag is set; at once if it is."""
        with self._lock:
            if self.error is None:
                self._listeners[listener] = None
            else:
                listener(self.error)

    def forget(self, listener: Callable[[Error], object]) -> None:
        """Undo `listen`."""
        with self._lock:
            self._listeners.pop(listener, None)
