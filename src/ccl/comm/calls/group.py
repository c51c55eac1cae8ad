"""Groups: calls that are collected, and run together.

The engine runs a group that holds nothing but works. Any other end of one comes here.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, cast

from ccl.comm.calls.streamed import launch_among
from ccl.comm.calls.work import Work
from ccl.comm.lifecycle import Lifecycle
from ccl.engine import _engine as native
from ccl.errors import UsageError


class Init(Protocol):
    """A communicator that is being made."""

    life: Lifecycle

    def wait_settled(self) -> None: ...
    def run_init_job(self) -> None: ...
    def abort_for(self, reason: str, /) -> None: ...


class Group(native.Group, contextlib.ContextDecorator):
    """What one thread has collected."""

    has_refusal = False
    inits: Sequence[tuple[Init, object]] = ()
    """Each with its communicator: dropping that would close it before it is ready."""
    late_actions: Sequence[tuple[Init | None, Callable[[], None]]] = ()
    """For when the calls have run or been discarded: the starts of inits that need them, mostly."""

    def add_init(self, init: Init, communicator: object) -> None:
        """Have the group's end wait for it."""
        self.is_plain, self.inits = False, [*self.inits, (init, communicator)]

    def add_late_action(self, action: Callable[[], None], starts: Init | None = None) -> None:
        if not self.late_actions:
            self.is_plain, self.late_actions = False, []
        cast("list[Any]", self.late_actions).append((starts, action))

    def forget_start(self, init: Init) -> None:
        self.late_actions = [late for late in self.late_actions if late[0] is not init]

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self._discard(error)
        elif self.outer:
            self.outer._absorb(self)
        else:
            self._run()

    def abandon(self, error: BaseException) -> None:
        """An interrupt has cut `end` short. The peers may be waiting for any call that is left."""
        for work in self.entries:
            if isinstance(work, Work) and work._pending_runs() and not work._is_discarded:
                work._call.engine.handler.on_interrupt(error)
        for init, _ in self.inits:
            init.abort_for(f"it was interrupted by {type(error).__name__}")
        for init, _ in self.inits:
            init.run_init_job()

    def _recreate_cm(self) -> Self:
        """As a decorator, it opens a group for each call."""
        return type(self)()

    def _absorb(self, inner: "Group") -> None:
        self.entries.extend(inner.entries)
        self.has_refusal |= inner.has_refusal
        self.is_plain &= inner.is_plain
        self.inits = [*self.inits, *inner.inits]
        for starts, action in inner.late_actions:
            self.add_late_action(action, starts)

    def _run(self) -> None:
        try:
            works: list[Work] = self.entries
            if not all(isinstance(entry, Work) for entry in works):
                works = launch_among(self.entries)
            native.complete([run for work in works for run in work._runs])
        finally:
            self._act_late()
        for init, _ in self.inits:
            init.wait_settled()
        for work in works:
            work._outcome()
        for init, _ in self.inits:
            init.life.raise_if_failed()

    def _discard(self, error: BaseException) -> None:
        # After a refusal the collectives keep their places, so that a rank that alone discards
        # them meets a mismatch, and never another call's data.
        for entry in self.entries:
            entry._discard(keep_places=self.has_refusal)
        for init, _ in self.inits:
            init.abort_for(f"its group ended on {type(error).__name__}")
        self._act_late()

    def _act_late(self) -> None:
        for _, action in self.late_actions:
            action()


def group() -> Group:
    """Collect this thread's calls, on any communicators, and run them together at the end.

    Inside the `with` block each call returns a `Work` at once. The end of the outermost group
    blocks until all are done, so leave their buffers alone until then. Small calls share their
    writes and waits. No result changes, and ranks need not group alike.

    An init, `split` or `subgroup` returns its communicator, which is ready when the group ends. An
    exception discards what its group had collected. A type checker cannot see the group, so pass
    `async_op=True` where you keep a work.

    Raises:
        UsageError: Something waits or probes inside the group.
        Error: At the end, if one of the calls has failed.

    Example:
        >>> gradients = [np.ones(2), np.ones(1)]
        >>> with ccl.group():
        ...     for gradient in gradients:
        ...         _ = comm.all_reduce(gradient)
        >>> gradients
        [array([2., 2.]), array([2.])]
    """
    return Group()


def open_group() -> Group | None:
    """The group that this thread is collecting."""
    return cast("Group | None", native.open_group())


def open_groups() -> Iterator[Group]:
    """That group, and those around it."""
    group = open_group()
    while group:
        yield group
        group = group.outer


def refuse_in_group(call: str) -> None:
    """For a call that needs the answer of its own runs."""
    if native.open_group():
        raise UsageError(f"{call} cannot be in a group; call it before or after")


def check_not_awaiting_group(init: Init, call: str) -> None:
    """Refuse to use a child whose init cannot start before this thread's group ends."""
    if any(starts is init for group in open_groups() for starts, _ in group.late_actions):
        raise UsageError(f"{call}: a split in a group is ready when the group ends; use it then")
