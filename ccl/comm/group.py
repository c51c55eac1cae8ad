"""Groups: calls that are collected, and run together."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ccl.engine import _engine as native

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.streamed import StreamedCall
    from ccl.comm.work import Work


class Group:
    """What one thread has collected."""

    def __init__(self) -> None:
        self.entries: list[Work | StreamedCall] = []
        self.has_refusal = False
        self.has_streamed_calls = False
        self.inits: list[Core] = []
        self.late_starts: list[Callable[[], None]] = []
        """Start the init jobs that need the collected calls' results."""

    def absorb(self, inner: "Group") -> None:
        self.entries += inner.entries
        self.has_refusal |= inner.has_refusal
        self.has_streamed_calls |= inner.has_streamed_calls
        self.inits += inner.inits
        self.late_starts += inner.late_starts

    def run(self) -> None:
        works: list[Work] = self.entries  # type: ignore[assignment]
        try:
            if self.has_streamed_calls:
                from ccl.comm.streamed import launch_among

                works = launch_among(self.entries)
            native.complete([run for work in works for run in work._runs])
        finally:
            for start in self.late_starts:
                start()
        for core in self.inits:
            core.wait_settled()
        for work in works:
            work._outcome()
        for core in self.inits:
            core.raise_if_failed()

    def discard(self, error: BaseException) -> None:
        # After a refusal the collectives keep their places, so that a rank that alone discards
        # them meets a mismatch, and never another call's data.
        for entry in self.entries:
            entry._discard(keep_places=self.has_refusal)
        for core in self.inits:
            core.abort_for(f"its group ended on {type(error).__name__}")
        for start in self.late_starts:
            start()


class _ThreadState(threading.local):
    group: Group | None = None


_thread = _ThreadState()


def open_group() -> Group | None:
    """The group that this thread is collecting."""
    return _thread.group


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Collect this thread's calls, on any communicators, and run them together at the end.

    Each call returns a Work, which is done when the outermost group has ended. An exception
    discards what its group had collected.
    """
    outer, inner = _thread.group, Group()
    _set_open(inner)
    try:
        yield
    except BaseException as error:
        _set_open(outer)
        inner.discard(error)
        raise
    _set_open(outer)
    if outer is None:
        inner.run()
    else:
        outer.absorb(inner)


def _set_open(group: Group | None) -> None:
    _thread.group = group
    native.set_grouping(group is not None)


os.register_at_fork(after_in_child=lambda: _set_open(None))
