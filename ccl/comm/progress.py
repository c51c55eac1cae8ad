"""The threads that work while the caller does not: one drives runs, one reports their ends."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from ccl.abort import POLL_INTERVAL_S
from ccl.engine import _engine as native
from ccl.engine._engine import Engine, Run
from ccl.errors import TransportError
from ccl.log import logger

THREAD_PREFIX = "ccl-"


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon thread: closing, which happens at exit too, is what ends ours."""
    thread = threading.Thread(target=target, args=args, name=THREAD_PREFIX + name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise TransportError(
            f"cannot start a thread ({error}); raise the limit on processes (ulimit -u) or memory"
        ) from error
    return thread


class _OnDemand:
    """A thread that starts when first woken, and calls `work` after each waking."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name, self._work = name, work
        self._thread: threading.Thread | None = None
        self._starting = threading.RLock()
        self._asleep = threading.Lock()  # Unlocked means "look again". Cheaper than an Event.
        self._stopping = False

    def wake(self) -> None:
        if self._thread is None:
            with self._starting:
                self._thread = self._thread or start_thread(self._name, self._run)
        if self._asleep.locked():  # One that another waker has just started may be asleep already.
            with contextlib.suppress(RuntimeError):  # Another waker came first.
                self._asleep.release()

    def stop(self) -> None:
        self._stopping = True
        if self._thread and self._thread is not threading.current_thread():
            self.wake()
            self._thread.join()

    def _run(self) -> None:
        while self._asleep.acquire():
            stopping = self._stopping
            self._work()
            if stopping:
                return


class Progress:
    """Drives the runs that nobody waits for, on the engines of one family of communicators."""

    def __init__(self) -> None:
        self._engines: list[Engine] = []
        self._thread = _OnDemand("progress", self._drive)

    def add(self, engine: Engine) -> None:
        self._engines.append(engine)

    def remove(self, engine: Engine) -> None:
        self._engines.remove(engine)
        if not self._engines:
            self._thread.stop()

    def wake(self) -> None:
        """Call after submitting runs."""
        self._thread.wake()
        if len(self._engines) > 1:  # It may be asleep on a sibling's links.
            for engine in self._engines:
                engine.nudge()

    def _drive(self) -> None:
        while any(engine.busy for engine in self._engines):
            # An exception has already failed the communicators, whose callers will see that.
            with contextlib.suppress(Exception):
                native.serve(self._engines, POLL_INTERVAL_S)


class Notifier:
    """Calls back when runs are over, on a thread that never drives."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watched: dict[Callable[[], object], Sequence[Run]] = {}
        self._thread = _OnDemand("notifier", self._notify)

    def watch(self, runs: Sequence[Run], callback: Callable[[], object]) -> None:
        """Call back once, here if the runs are over already. The callback must not block."""
        self._watched[callback] = runs
        if not self._call_if_over(callback):
            self._thread.wake()

    def forget(self, callback: Callable[[], object]) -> None:
        """Stop watching for a callback that is no longer wanted."""
        self._watched.pop(callback, None)

    def close(self) -> None:
        """After the engine has closed, so that every callback is due."""
        self._thread.stop()

    def _call_if_over(self, callback: Callable[[], object]) -> bool:
        if any(run.state == native.RUN_PENDING for run in self._watched.get(callback, ())):
            return False
        if self._watched.pop(callback, None) is not None:
            try:
                callback()
            except Exception:
                logger.exception("a callback for finished work failed")
        return True

    def _notify(self) -> None:
        n_retired = -1
        while self._watched:
            n_retired = self._engine.await_retirement(n_retired)
            for callback in list(self._watched):
                self._call_if_over(callback)
