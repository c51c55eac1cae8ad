"""Makes communicators in the caller's thread, in a way that Ctrl-C cannot leave half done.

Each kind has a function that *prepares* the cores. If an interrupt cuts that short, it is called
again, and its cores are aborted and closed: their init jobs are what tells the other ranks. So that
function must do nothing twice, and what it may not repeat goes through `once`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from ccl.comm import lifetime
from ccl.comm.calls.group import open_group
from ccl.comm.core import Core
from ccl.comm.lifecycle import Settings
from ccl.comm.membership import init_job
from ccl.config import Config
from ccl.errors import Error
from ccl.npu import devices, external
from ccl.settings import MAX_RANKS
from ccl.tracebacks import tidy_error

_T = TypeVar("_T")


class Making(functools.partial[Sequence[Core]]):
    """One call that makes communicators: its `prepare` function, with that function's arguments.

    The function gets this object as its last argument. This is a partial, so that no Python code
    runs before the `try` that calls `give_up`.
    """

    interrupt: BaseException | None = None
    """Set for the second call, which must not block."""
    is_derived = False
    """Its cores are children by `split` or `subgroup`."""
    grouped_on: Core | None = None
    """The parent, if the open group has a call on it that their jobs must wait for."""
    keeps_once_met = False
    """A core that failed after its ranks had met is returned as it is: its peers may have it
    already, and will need this rank to shrink it."""
    _cores: Sequence[Core] | None = None
    _taken: list[Any] | None = None
    _listed: list[object] | None = None
    _has_begun_listing = False

    def settings(self, config: Config | None, parent: Core | None = None) -> Settings:
        """Checked; by default the parent's. After an interrupt, any that load no plugin."""
        if self.interrupt:
            return Settings(Config(), parent.life.settings.agreed if parent else {}, [], False, 0)
        return init_job.check_config(config, parent.life.settings if parent else None)

    def once(self, source: Iterator[_T]) -> _T:
        """The source's next item; in the second call, the same again. For one source only."""
        self._taken = taken = self._taken or []
        taken.extend(itertools.islice(source, not taken))  # One step, which no interrupt can split.
        return cast(_T, taken[0])

    @property
    def has_taken(self) -> bool:
        return bool(self._taken)

    def listed(self, ranks: Any) -> object:
        """An argument that may be an iterator, in a form that the second call can read too."""
        if not hasattr(ranks, "__next__"):
            return ranks
        if not self._has_begun_listing:
            self._has_begun_listing = True
            self._listed = list(itertools.islice(ranks, MAX_RANKS + 1))
        return self._listed  # None, which is refused, if the iterator itself was cut short.

    def finish(self, make_handle: Callable[[Core], _T]) -> list[_T]:
        """Start the init jobs, and make the communicators. A blocking init is waited for here."""
        cores = self._cores = self(self)
        group, handles = open_group(), []
        for core in cores:
            core.register(self.is_derived)
            handles.append(make_handle(core))
        for core in cores:
            if group and self.grouped_on:
                group.add_late_action(functools.partial(init_job.start, core), starts=core)
            else:
                init_job.start(core)
        for core, handle in zip(cores, handles, strict=True):
            if group:
                group.add_init(core, handle)
            elif core.life.config.blocking:
                core.wait_settled()
                if not (self.keeps_once_met and core.planner):
                    core.life.raise_if_failed()
                if len(cores) == 1 and not devices.is_initialized():
                    # For a rank that is one thread of many.
                    external.prefer_device(core.membership.device)
        return handles

    def give_up(self, error: BaseException) -> None:
        """After `finish` has raised."""
        if self._cores is None and not isinstance(error, Error):
            self.interrupt = error
            with contextlib.suppress(Exception):  # As for arguments that it had yet to refuse.
                self._cores = self(self)
        if self.grouped_on and not isinstance(error, Error):  # Its call will be discarded.
            self.grouped_on.interrupt_call(error)
        for core in self._cores or ():
            if group := open_group():
                group.forget_start(core)
            if isinstance(error, Error):
                core.life.abandon(error)
            else:
                core.abort_for(f"it was interrupted by {type(error).__name__}")
            with contextlib.suppress(Error):
                core.register(self.is_derived)
        for core in self._cores or ():
            lifetime.close(core)
        parents = [each for each in self.args[:1] if isinstance(each, Core)]
        callers = parents or self._cores or ()
        tidy_error(error, callers[0].life.rank if len(callers) == 1 else None)
