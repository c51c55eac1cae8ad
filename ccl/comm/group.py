"""Groups: calls that are collected, and run together."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ccl.engine import _engine as native
from ccl.errors import UsageError

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.streamed import StreamedCall
    from ccl.comm.work import Work


class Group:
    """What one thread has collected."""

    def __init__(self, outer: "Group | None") -> None:
        self.outer = outer
        self.entries: list[Work | StreamedCall] = []
        self.has_refusal = False
        self.has_streamed_calls = False
        self.inits: list[Core] = []
        self.late_starts: dict[Core, Callable[[], None]] = {}
        """Start the init jobs that need the collected calls' results."""
        self._communicators: list[object] = []  # Dropping one would close it before it is ready.

    def add_inits(self, cores: "Sequence[Core]") -> None:
        """Have the group's end wait for these, which have their communicators by now."""
        self.inits += cores
        self._communicators += [core.handle() for core in cores]

    def absorb(self, inner: "Group") -> None:
        self.entries += inner.entries
        self.has_refusal |= inner.has_refusal
        self.has_streamed_calls |= inner.has_streamed_calls
        self.inits += inner.inits
        self.late_starts |= inner.late_starts
        self._communicators += inner._communicators

    def run(self) -> None:
        works: list[Work] = self.entries  # type: ignore[assignment]
        try:
            if self.has_streamed_calls:
                from ccl.comm.streamed import launch_among

                works = launch_among(self.entries)
            native.complete([run for work in works for run in work._runs])
        finally:
            self._start_late()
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
        self._start_late()

    def _start_late(self) -> None:
        try:
            for start in self.late_starts.values():
                start()
        except BaseException as error:
            for core in self.inits:
                core.interrupt_init(error)
                core.finish_init()
            raise


class _ThreadState(threading.local):
    group: Group | None = None


_thread = _ThreadState()


def open_group() -> Group | None:
    """The group that this thread is collecting."""
    return _thread.group


def open_groups() -> Iterator[Group]:
    """That group, and those around it."""
    group = _thread.group
    while group:
        yield group
        group = group.outer


def check_not_awaiting_group(core: "Core", call: str) -> None:
    """Refuse to use a child whose init cannot start before this thread's group ends."""
    if any(core in group.late_starts for group in open_groups()):
        raise UsageError(f"{call}: a split in a group is ready when the group ends; use it then")


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Collect this thread's calls, on any communicators, and run them together at the end.

    Each call returns a Work, which is done when the outermost group has ended. An exception
    discards what its group had collected.
    """
    outer = _thread.group
    inner = Group(outer)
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
