"""Calls back when runs are over, on a thread that never drives."""

import threading
from collections.abc import Callable, Sequence

from ccl import threads
from ccl.engine._engine import Engine, Run
from ccl.log import logger
from ccl.threads import News

Callback = Callable[[], object]

_IDLE_S = 0.1


class Notifier:
    """Its thread starts with a callback that has to wait, and ends once none has for a while."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._watched: dict[Run, dict[Callback, Sequence[Run]]] = {}
        """Under one pending run, each callback and all the runs that it waits for."""
        self._lock, self._changed = threading.RLock(), News()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def watch(self, runs: Sequence[Run], callback: Callback) -> None:
        """Call back once, here if the runs are over already. The callback must not block."""
        with self._lock:
            if pending := next(filter(self._engine.watch, runs), None):
                self._watched.setdefault(pending, {})[callback] = runs
                if not self._thread:
                    threads.start(thread := threads.new_thread("notifier", self._notify))
                    self._thread = thread
                self._changed.announce()
                return
        try:
            callback()
        except Exception:
            logger.exception("a callback for finished work failed")

    def forget(self, runs: Sequence[Run], callback: Callback) -> None:
        """Stop watching for a callback that is no longer wanted."""
        with self._lock:
            for run in runs:
                self._watched.get(run, {}).pop(callback, None)

    def close(self, may_wait: bool) -> None:
        """After the engine has closed, so that every callback is due."""
        self._is_closed = True
        self._changed.announce()
        if may_wait and (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _notify(self) -> None:
        while self._await_something_to_watch():
            self._call_back(self._engine.take_watched())

    def _await_something_to_watch(self) -> bool:
        self._changed.wait_until(lambda: self._watched or self._is_closed, _IDLE_S)
        with self._lock:
            # If an interrupt kept `watch` from noting this thread, a later one may have another.
            self._thread = self._thread or threading.current_thread()
            if self._thread is not threading.current_thread():
                return False
            if not self._watched:
                self._thread = None
            return self._thread is not None

    def _call_back(self, over: list[Run]) -> None:
        with self._lock:
            if self._is_closed:  # These include any that were never submitted.
                over = list(self._watched)
            over.sort(key=lambda run: run.order)
            due = [each for run in over for each in self._watched.pop(run, {}).items()]
        for callback, runs in due:
            self.watch(runs, callback)
