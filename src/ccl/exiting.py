"""What ccl does when the interpreter exits, after all of the program's own `atexit` handlers."""

import atexit
import threading
from collections.abc import Callable

from ccl.threads import THREAD_PREFIX

_steps: dict[Callable[[], object], None] = {}
_has_begun = False


def at_exit(step: Callable[[], object]) -> None:
    """Later steps run first, as in `atexit`."""
    _steps[step] = None


def forget(step: Callable[[], object]) -> None:
    _steps.pop(step, None)


def end_daemon_quietly() -> None:
    """In place of an error that only the exit has caused, which would print a traceback."""
    thread = threading.current_thread()
    if _has_begun and thread.daemon and not thread.name.startswith(THREAD_PREFIX):
        raise SystemExit


class _LastHandler:
    """Handlers that were registered before ours run after it, and may still communicate. But Python
    lets go of them all once the last has run, and then nothing else has been torn down yet."""

    _is_due = False

    def note_exit(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        global _has_begun
        if not self._is_due:  # A child of multiprocessing drops its parent's handlers.
            return
        _has_begun = True
        while _steps:
            _steps.popitem()[0]()


atexit.register(_LastHandler().note_exit)
