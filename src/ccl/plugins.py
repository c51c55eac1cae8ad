"""Finding other packages' code, and naming it when it fails or does not return."""

import contextlib
import queue
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from ccl.config import Config
from ccl.errors import ArgumentError, Error, TransportError, WaitTimeoutError
from ccl.log import logger
from ccl.threads import POLL_INTERVAL_S, Flag, start_thread

_T = TypeVar("_T")
_LEAST_PATIENCE_S = 1.0
_WARN_AFTER_S = 15.0


def normal_name(text: str) -> str:
    """A name as typed, in the form in which it is looked up."""
    return re.sub(r"[-\s]+", "_", text.strip().lower())


def checked_name(text: str, what: str) -> str:
    """The normal form of a name that a plugin wants."""
    name = normal_name(text) if isinstance(text, str) else ""
    if not name.isidentifier() or name == "auto":
        raise ArgumentError(
            f"{what}: name={text!r}, expected letters, digits and underscores, and not 'auto'"
        )
    return name


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn whatever a plugin raises into an error that names it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ArgumentError(
            f"{culprit} raised {type(error).__name__}: {error}; mend it, or do without it"
        ) from error


class _Job(Generic[_T]):
    def __init__(self, function: Callable[[], _T]) -> None:
        self.is_done = Flag()
        self._function = function
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._result = self._function()
        except BaseException as error:
            self._error = error
        self.is_done.set()

    def result(self) -> _T:
        if self._error:
            raise self._error
        return self._result


class PluginThread:
    """A thread for plugins' code, started by the first call. It is a daemon, as that may hang."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job[Any] | None] | None = None

    def submit(self, job: _Job[Any]) -> None:
        try:
            (self._jobs or self._start()).put(job)
        except TransportError:  # No thread starts while the interpreter exits.
            job.run()

    def end(self) -> None:
        """Have it end after the calls so far."""
        if jobs := self._jobs:
            jobs.put(None)
        self._jobs = None

    def _start(self) -> queue.SimpleQueue[_Job[Any] | None]:
        jobs = self._jobs = queue.SimpleQueue()

        def serve() -> None:
            for job in iter(jobs.get, None):
                job.run()

        try:
            start_thread("plugin", serve)
        except BaseException:  # It may or may not have started.
            self.end()
            raise
        return jobs


class Supervisor(NamedTuple):
    """Runs a plugin's code in a thread of its own, so that the wait for it can end."""

    timeout_s: float = Config.init_timeout
    """A plugin gets half of this, so that it is named before other ranks blame this one."""
    check: Callable[[], object] = lambda: None
    """Raises to end the wait."""
    fail: Callable[[Error], object] = lambda error: None
    """Is told of a plugin that has not returned."""
    thread: PluginThread | None = None
    """The thread to use; by default, a new one for each call."""

    def call(self, culprit: str, function: Callable[..., _T], *args: object) -> _T:
        """`watch`, with whatever the function raises put down to the culprit."""
        return self.watch(culprit, lambda: blaming(culprit)(function)(*args))

    def watch(self, culprit: str, function: Callable[[], _T]) -> _T:
        """The function's result or exception; WaitTimeoutError if it takes too long."""
        thread, job = self.thread or PluginThread(), _Job(function)
        try:
            thread.submit(job)
            self._await(job.is_done, culprit)
        finally:
            if thread is not self.thread:
                thread.end()
        return job.result()

    def _await(self, is_done: Flag, culprit: str) -> None:
        began, warn_after_s = time.monotonic(), _WARN_AFTER_S
        while not is_done.wait(POLL_INTERVAL_S):
            self.check()
            waited_s = time.monotonic() - began
            text = f"{culprit} has not returned in {waited_s:.1f} s"
            if waited_s >= max(self.timeout_s / 2, _LEAST_PATIENCE_S):
                error = WaitTimeoutError(
                    f"{text}; mend it, or if it is only slow, raise timeout= and init_timeout="
                )
                self.fail(error)
                raise error
            if waited_s >= warn_after_s:
                warn_after_s *= 2
                logger.warning("%s", text)


PATIENT = Supervisor()
"""For where there is no config to set a limit."""


def installed(group: str) -> list[str]:
    """The names that installed packages offer. Slow: not for the path of a built-in name."""
    from importlib.metadata import entry_points

    return sorted({normal_name(entry.name) for entry in entry_points(group=group)})


def load(group: str, name: str, supervisor: Supervisor) -> object | None:
    """What the entry point of that name refers to; None if there is none."""
    from importlib.metadata import entry_points

    offers = {e.value: e for e in entry_points(group=group) if normal_name(e.name) == name}
    if len(offers) > 1:  # Which comes first depends on the folder's order, so ranks could differ.
        raise ArgumentError(
            f"the {group} plugin {name!r} is offered as {' and as '.join(sorted(offers))}; "
            "uninstall one, or register the one that you want by a call"
        )
    for entry in offers.values():
        culprit = f"loading the {group} plugin {name!r} ({entry.value})"
        loader: Callable[[], object] = blaming(culprit)(entry.load)
        # A package that is being imported, perhaps by this very thread, would block another.
        is_imported = entry.module.partition(".")[0] in sys.modules
        return loader() if is_imported else supervisor.watch(culprit, loader)
    return None
