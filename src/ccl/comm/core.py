"""One rank of one communicator: it holds the parts, and closes them in order.

`Communicator` is only a handle on this, so that dropping the handle can close it. No part knows
of the core: each is given the others that it needs.

An interrupt may cut short anything that a caller's thread runs here. So making a core changes
nothing outside it, and every later step can be made twice: the cure is always to abort, and to run
the same steps again.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ccl import exiting
from ccl.bootstrap.control import Mailbox
from ccl.comm.calls.group import check_not_awaiting_group
from ccl.comm.calls.notifier import Notifier
from ccl.comm.control.growth import Growth
from ccl.comm.control.peers import Peers, leave_dormant, neighbours_of, say_farewell
from ccl.comm.control.survivors import Survivors
from ccl.comm.diagnosis.call import current_activity, needs_confirming
from ccl.comm.diagnosis.evidence import Origin
from ccl.comm.diagnosis.monitor import Monitor
from ccl.comm.diagnosis.reports import dormant_farewell
from ccl.comm.lifecycle import Fate, Lifecycle, Settings, remark_on
from ccl.comm.plane.connections import Lease
from ccl.comm.plane.links import Links
from ccl.comm.plane.planner import Planner
from ccl.comm.plane.plugin_links import PluginLinks
from ccl.comm.plane.segments import Segments
from ccl.comm.table import Membership
from ccl.engine import _engine as native
from ccl.errors import AbortedError, Error, UsageError, name_ranks, plain_line
from ccl.log import logger
from ccl.threads import POLL_INTERVAL_S, RLock
from ccl.tracebacks import entry_point, tidy_error
from ccl.transports.interface import Transport

_Method = TypeVar("_Method", bound=Callable[..., Any])

_FAREWELL_S = 1.0
_DRAIN_S = 30.0
_MOST_REASON_CHARS = 1500

_live: "dict[Core, None]" = {}
os.register_at_fork(after_in_child=_live.clear)


def live_cores() -> "list[Core]":
    """Those of this process that have not been freed."""
    return list(_live)


def entry_method(method: _Method) -> _Method:
    """`entry_point`, for a method of a communicator or a window."""
    return entry_point(method, lambda handle: handle._core.life.rank)


class Parts(NamedTuple):
    """A rank's control plane, and all that needs it. A child makes these only when it has to."""

    peers: Peers
    survivors: Survivors
    growth: Growth
    segments: Segments
    monitor: Monitor


class Core:
    handle: Callable[[], object] | None = None
    """Gives the communicator, once there is one."""
    is_child = is_resize = False
    """The latter: by a shrink or a grow."""
    init_job: "Callable[[Core], None] | None" = None
    init_may_block = True
    """If not, its caller runs it."""
    mailbox: Mailbox | None = None
    planner: Planner | None = None
    """It is made last, so a core that has one has met the other ranks."""
    membership: Membership
    links: Links
    """These two are there once the table of ranks is known."""
    _notifier: Notifier | None = None
    _origin: Origin | None = None
    _parts: Parts | None = None
    _is_awake = False

    def __init__(
        self,
        settings: Settings,
        plugin: Transport | None,
        parent: "Core | None" = None,
        fate: Fate | None = None,
    ) -> None:
        self.life = Lifecycle(settings, fate or Fate())
        self.lease = Lease()
        self.pending_children: dict[Core, None] = {}
        """Those whose init jobs use this rank's engine or mailbox."""
        self._windows: list[Core] = []
        self.subgroup_counters: dict[tuple[int, ...], Iterator[int]] = {}
        self.engine = native.Engine()
        self._plugin, self._parent = plugin, parent
        self._initializing, self._waking, self._closing = RLock(), RLock(), RLock()

    # ---- Init ----

    def register(self, keeps_parents_connections: bool) -> None:
        """From now on it has to be closed."""
        _live[self] = None
        self.life.abort.listen(self._stop_engine)
        if parent := self._parent:
            parent.pending_children[self] = None
        self.lease.take(parent.lease if parent and keeps_parents_connections else None)

    def assemble(self, membership: Membership, origin: Origin) -> None:
        """Make the data plane, and begin to hear from the other ranks: a child, in a moment."""
        assert self.mailbox
        life, engine, lease = self.life, self.engine, self.lease
        if not self._origin:
            self.membership, lease.members = membership, membership.members
            lease.name = membership.context + membership.addresses[membership.rank]
            engine.join(
                lease.connections.doorbell.fileno(),
                membership.rank,
                membership.size,
                membership.device,
                membership.topology.ranks_per_core > 1,
                life.config.timeout,
                membership.seed,
                life.settings.eager_bytes,
            )
            common = membership, life, engine, lease, lambda: self.parts.peers
            self.links = PluginLinks(*common, self._plugin) if self._plugin else Links(*common)
            self._origin = origin
        if is_dormant := origin.parent and self._knows_neighbours():
            self.mailbox.start_later(self._wake)
        if not is_dormant or life.abort.error:
            self._wake()

    def _knows_neighbours(self) -> bool:
        """A process that ours has never met could not say that it has left in order."""
        assert self.mailbox
        members, is_connected_to = self.membership.members, self.mailbox.endpoint.is_connected_to
        for rank in neighbours_of(self.membership.topology, self.membership.rank):
            if not is_connected_to(members[rank].contact):
                return False
        return True

    @property
    def parts(self) -> Parts:
        if not self._is_awake:
            self._wake()
        assert self._parts
        return self._parts

    def _wake(self) -> None:
        assert self.mailbox and self._origin, "the ranks have not met"
        membership, life, engine, links = self.membership, self.life, self.engine, self.links
        with self._waking:
            if not self._parts:
                peers = Peers(membership, life, self.mailbox)
                monitor = Monitor(membership, life, peers, engine, links, self._origin)
                peers.reporter = monitor
                resizing = Survivors(membership, life, peers), Growth(membership, life, peers)
                self._parts = Parts(peers, *resizing, Segments(life, peers, engine, links), monitor)
            if not (self._is_awake or life.is_freed):
                links.listen(self._parts.peers)
                self._parts.monitor.start()
                self._parts.peers.start()
                links.watch_peers(self._parts.peers)
                self._is_awake = True

    def run_init_job(self) -> None:
        """Run it in this thread, or wait for the one that is. It looks at the abort flag each tick.

        Even an aborted job has to run to its end: it is what tells the peers.
        """
        with self._initializing:
            if self.init_job:
                self.init_job(self)
            if self.mailbox and not self.planner:
                say_farewell(self.mailbox, None, self.life.abort.error, _FAREWELL_S)
            if self._parent:
                self._parent.pending_children.pop(self, None)
            self.init_job = self._parent = None
            self.life.settled.set()

    def interrupt_init(self, error: BaseException) -> None:
        """Abort an init that has not ended, for an exception in its caller."""
        if not self.life.settled.is_set():
            self.abort_for(f"it was interrupted by {type(error).__name__}")

    def wait_settled(self) -> None:
        try:
            self.life.settled.wait()
        except BaseException as error:
            self.interrupt_init(error)
            raise

    # ---- Use ----

    def adopt_window(self, window: "Core") -> None:
        """It is closed with this, since peers may need it after its handle has been dropped."""
        self._windows = [*(each for each in self._windows if not each.life.is_freed), window]

    @property
    def notifier(self) -> Notifier:
        if not self._notifier:
            with self._waking:
                self._notifier = self._notifier or Notifier(self.engine)
        return self._notifier

    def check_caller(self, call: str) -> None:
        """Refuse a call from where no call may be made."""
        if self.life.pid != os.getpid():
            raise UsageError(
                f"{call}: {self.life.label} belongs to process {self.life.pid}, and this is a "
                "forked child of it; use it in the parent only, or make a new communicator here"
            )
        if native.is_waiting():
            raise UsageError(
                f"{call}: this thread is inside another call, as in a signal handler; only abort() "
                "may be used there, so set a flag and make this call afterwards"
            )
        if native.open_group():
            check_not_awaiting_group(self, call)

    def check_usable(self, call: str, *, may_have_failed: bool = False) -> None:
        """Wait for init to end, and raise if the call cannot be made."""
        self.check_caller(call)
        if self.life.is_closed:
            exiting.end_daemon_quietly()
            who = "" if self.life.rank is None else f"rank {self.life.rank}: "
            raise UsageError(f"{who}{call}: {self.life.label} is closed; make a new one")
        self.wait_settled()
        if not may_have_failed:
            self.life.raise_if_failed()

    # ---- The end ----

    def abort_for(self, reason: str) -> None:
        life = self.life
        ranks, what = [life.identity.rank] if life.identity else [], life.label
        if not ranks and (parent := self._parent):  # It has no number of its own yet.
            ranks, what = [parent.membership.rank], f"a child of {parent.life.label}"
        who = name_ranks(ranks) if ranks else "a rank"
        text = f"{who} aborted {what} {current_activity(self.engine, life)}"
        reason = reason.replace(f"Error: {who}: ", "Error: ", 1)  # That rank is named already.
        reason = plain_line(reason, _MOST_REASON_CHARS) or "no reason was given"
        life.abandon(AbortedError(f"{text}: {reason}", ranks))

    def interrupt_call(self, error: BaseException) -> None:
        """Abort, for an exception that has cut a wait short."""
        life = self.life
        rank = life.rank or 0
        cause = type(error).__name__ + (f": {error}" if str(error) else "")
        text = f"rank {rank} was interrupted by {cause} {current_activity(self.engine, life)}"
        life.abandon(AbortedError(f"{text}; make a new communicator to go on", [rank]))

    def close(self, remark: str = "") -> None:
        """`remark` follows 'it left after its nth call' in the others' errors.

        If this is interrupted, `finish_closing` must follow.
        """
        life = self.life
        if life.pid != os.getpid():
            return
        self.check_caller("close")
        remark = remark or remark_on(sys.exception(), "handling")
        with self._closing:
            if life.is_closed:
                return
            if not life.settled.is_set():
                self.abort_for("it was closed before init had ended")
            for core in (self, *self._windows):
                core._finish_work()
            failure = life.abort.error
            self._free(remark, may_wait=True)
        if failure and not life.fate.is_known:
            life.raise_if_failed("This rank learnt of it on closing.")

    def finish_closing(self, error: BaseException) -> None:
        """After `close` has raised. Ctrl-C ends its waits, and skips nothing else."""
        life = self.life
        is_refusal = isinstance(error, Error) and not life.is_closed
        if self in _live and not is_refusal and not native.is_waiting():
            with self._closing:
                self.interrupt_call(error)
                life.is_closed, self.engine.is_open = True, False
                self.run_init_job()
                for child in list(self.pending_children):
                    child.interrupt_init(error)
                self._free("", may_wait=False)
        tidy_error(error, life.rank)

    def _stop_engine(self, error: Error) -> None:
        self.engine.abort()
        logger.info("%s has failed: %s", self.life.label, error)
        if self.mailbox:  # If it is dormant, the peers have yet to be told.
            self.mailbox.wake()
            self.lease.connections.clean_up_soon()

    def _finish_work(self) -> None:
        if self.life.is_closed:
            return
        self.life.is_closed, self.engine.is_open = True, False
        if not self.life.settled.is_set():
            self.run_init_job()
        if not self.planner:
            return
        if runs := self.engine.pending_runs():
            # Receives are cancelled last, since a queued send, ours or a peer's, may yet meet one.
            with self.parts.monitor.watchdog.overlooking_receives():
                native.complete([run for run in runs if not run.is_receive])
                native.wait(runs, POLL_INTERVAL_S)  # For messages that are here, and unread.
                for run in runs:
                    run.cancel()
            native.complete(runs)
        if not self.life.abort.error and needs_confirming(self.engine):
            self.parts.monitor.confirm_last_call()

    def _free(self, remark: str, may_wait: bool) -> None:
        life, engine = self.life, self.engine
        drain_s = min(_DRAIN_S, life.config.timeout) if may_wait and not life.abort.error else 0
        if self.planner and (remark or life.abort.error):
            self._wake()
        with self._waking:
            life.is_freed = True
        for child in list(self.pending_children):
            with contextlib.suppress(UsageError):  # Its init has not begun, and now never can.
                check_not_awaiting_group(child, "close")
                child.run_init_job()
        for window in self._windows:
            with window._closing:
                if window in _live:
                    window.life.is_closed, window.engine.is_open = True, False
                    window._free(remark, may_wait)
        # First of all, so that peers know why the links close.
        if parts := self._parts:
            parts.peers.close(remark, parts.survivors.outcomes(), _FAREWELL_S)
            parts.survivors.close()
        elif self.mailbox and self.planner:
            n_calls = engine.n_collectives
            report = functools.partial(dormant_farewell, engine.recent_runs(), n_calls)
            leave_dormant(self.mailbox, self.membership, n_calls, report, _FAREWELL_S)
        life.abort.forget(self._stop_engine)
        engine.close()
        if self._notifier:
            self._notifier.close(may_wait)
        if self._origin:
            self.links.close(drain_s)
        if parts:
            parts.segments.close()
            parts.monitor.close()
        self.lease.release(drain_s, may_wait)
        if self.planner:
            self.planner.close()
        self.handle = None
        _live.pop(self, None)
