"""One rank of one communicator: its parts, its state, and its end.

`Communicator` is only a handle on this, so that dropping the handle can close it.
"""

import contextlib
import dataclasses
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ccl.abort import POLL_INTERVAL_S, AbortFlag
from ccl.algorithms.topology import Topology
from ccl.bootstrap.control import Mailbox
from ccl.comm import lifetime, mismatch
from ccl.comm.events import Events
from ccl.comm.group import check_not_awaiting_group
from ccl.comm.links import Links
from ccl.comm.loans import Loans
from ccl.comm.peers import Peers
from ccl.comm.planner import Planner
from ccl.comm.progress import Notifier, Progress
from ccl.comm.reports import Reports, current_activity
from ccl.comm.stalls import Stalls
from ccl.comm.state import State
from ccl.comm.survivors import Survivors
from ccl.comm.table import Member
from ccl.config import Config
from ccl.engine import _engine as native
from ccl.errors import AbortedError, Error, TransportError, UsageError, name_ranks
from ccl.log import logger
from ccl.transports.interface import Transport

if TYPE_CHECKING:
    from ccl.comm.issue import Issuer

_FAREWELL_S = 1.0
_DRAIN_S = 30.0


@dataclasses.dataclass
class Family:
    """What a communicator shares with its children if `split_share` is on."""

    abort: AbortFlag = dataclasses.field(default_factory=AbortFlag)
    progress: Progress = dataclasses.field(default_factory=Progress)
    failure_is_known: bool = False
    """The program has seen the failure, or caused it."""


class Core:
    # The init job sets these.
    rank: int
    size: int
    secret: bytes
    mailbox: Mailbox
    members: Sequence[Member]
    topology: Topology
    planner: Planner
    device: int = -1
    # The communicator sets these.
    issuer: "Issuer"
    handle: Callable[[], object]

    def __init__(
        self, config: Config, transports: dict[str, Transport], family: Family | None = None
    ) -> None:
        self.config = config
        self.family = family or Family()
        self.abort = self.family.abort
        self.pid = os.getpid()
        self._creating_thread = threading.get_ident()
        self.hash = 0
        self.is_child = False
        self.least_ranks_per_core = 0.0
        """After a split, the parent's other ranks are still on the same cores."""
        self.parent_ranks: tuple[int | None, ...] | None = None
        self.init_job: Callable[[Core], None] | None = None
        self._init_claim = threading.Lock()
        self.settled = threading.Event()
        """Set when the init job has ended, well or badly."""
        self.is_closed = False
        self._closing = threading.RLock()
        self._is_freed = False
        try:
            self.doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        except OSError as error:
            raise TransportError(
                f"cannot make a communicator: {error.strerror}; raise the limit (ulimit -n)"
            ) from error
        self.engine = native.Engine(self.doorbell)
        self.engine.handler = self.events = Events(self)
        self.peers = Peers(self)
        self.reports = Reports(self)
        self.survivors = Survivors(self)
        self.stalls = Stalls(self)
        self.links = Links(self, transports)
        self.loans = Loans(self)
        self.notifier = Notifier(self.engine)
        self.family.progress.add(self.engine)
        self.abort.listen(self._stop_engine)
        lifetime.add(self)

    def identify(self, secret: bytes, rank: int, size: int) -> None:
        """Say which rank of which communicator this is."""
        self.secret, self.size = secret, size
        self.hash = int.from_bytes(hashlib.blake2b(secret, digest_size=8, person=b"ccl").digest())
        self.rank = rank

    def run_init_job(self) -> None:
        """Run it in this thread, unless another has begun it."""
        if self._init_claim.acquire(blocking=False):
            try:
                job, self.init_job = self.init_job, None  # It may hold the parent.
                if job:
                    job(self)
            except BaseException as error:
                self.interrupt_init(error)
                raise
            finally:
                self.settled.set()

    def finish_init(self) -> None:
        """Wait for the init job, and run it if an interrupt kept it from starting.

        Even an aborted job has to run: it is what tells the peers.
        """
        self.run_init_job()
        self.settled.wait()  # The job looks at the abort flag once a tick.

    def interrupt_init(self, error: BaseException) -> None:
        """Abort an init that has not ended, for an exception in its caller."""
        if not self.settled.is_set():
            self.abort_for(f"it was interrupted by {type(error).__name__}")

    @property
    def label(self) -> str:
        name = self.config.name
        return f"communicator {name!r}" if name else f"communicator {self.hash:016x}"

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    @property
    def calling_thread(self) -> int:
        """The thread that the next call is expected from."""
        return self.engine.last_thread or self._creating_thread

    @property
    def state(self) -> State:
        if self.is_closed:
            return State.CLOSED
        if self.abort.error:
            return State.FAILED
        return State.READY if self.settled.is_set() else State.INITIALIZING

    # ---- Use ----

    def check_caller(self, call: str) -> None:
        """Refuse a call from where no call may be made."""
        if self.pid != os.getpid():
            raise UsageError(
                f"{call}: {self.label} belongs to process {self.pid}, and this is a forked child "
                "of it; use it in the parent only, or make a new communicator here"
            )
        if native.is_waiting():
            raise UsageError(
                f"{call}: this thread is inside another call, as in a signal handler; only abort() "
                "may be used there, so set a flag and make this call afterwards"
            )
        check_not_awaiting_group(self, call)

    def check_usable(self, call: str) -> None:
        """Wait for init to end, and raise if the call cannot be made."""
        self.check_caller(call)
        if self.is_closed:
            raise UsageError(f"{call}: {self.label} is closed; make a new one")
        self.wait_settled()
        self.raise_if_failed()

    def wait_settled(self) -> None:
        try:
            while not self.settled.is_set():
                self.settled.wait(POLL_INTERVAL_S)
        except BaseException as error:
            self.abort_for(f"it was interrupted by {type(error).__name__}")
            raise

    def raise_if_failed(self, note: str | None = None) -> None:
        try:
            self.abort.check()
        except Error as error:
            self.family.failure_is_known = True
            if note:
                error.add_note(note)
            raise

    # ---- The end ----

    def abandon(self, error: Error) -> None:
        """Fail the communicator by this rank's own doing."""
        if not self._is_freed:
            self.family.failure_is_known = True
            self.abort.set(error)

    def abort_for(self, reason: str) -> None:
        ranks = [self.rank] if hasattr(self, "rank") else []
        who = name_ranks(ranks) if ranks else "a rank"
        text = f"{who} aborted {self.label} {current_activity(self)}"
        self.abandon(AbortedError(f"{text}: {reason or 'no reason was given'}", ranks))

    def close(self, remark: str = "") -> None:
        """`remark` follows 'it left after its nth call' in the others' errors."""
        if self.pid != os.getpid():
            return
        self.check_caller("close")
        remark = remark or lifetime.remark_on(sys.exception(), "handling")
        with self._closing:
            if self.is_closed:
                return
            if not self.settled.is_set():
                self.abort_for("it was closed before init had ended")
            self.is_closed = True
            self.engine.seal()
            try:
                self._finish_work()
            except BaseException as error:
                self.events.on_interrupt(error)
                raise
            finally:
                failure = self.abort.error
                self._free(remark)
        if failure and not self.family.failure_is_known:
            self.raise_if_failed(f"Rank {getattr(self, 'rank', '?')} learnt of this on closing.")

    def _stop_engine(self, error: Error) -> None:
        logger.info("%s has failed: %s", self.label, error)
        self.engine.abort()
        self.engine.seal()

    def _finish_work(self) -> None:
        self.finish_init()
        runs = self.engine.runs(False)
        # Receives are cancelled last, since a queued send, ours or a peer's, may yet meet one.
        with self.stalls.overlooking_receives():
            native.complete([run for run in runs if not run.call.is_receive])
            native.wait(runs, True, POLL_INTERVAL_S)  # For messages that are here, and unread.
            for run in runs:
                run.cancel()
        native.complete(runs)
        if not self.abort.error:
            mismatch.confirm_last_call(self)

    def _free(self, remark: str) -> None:
        self._is_freed = True
        drain_s = 0 if self.abort.error else min(_DRAIN_S, self.config.timeout)
        # Last first. Ctrl-C ends one wait, and skips nothing.
        with contextlib.ExitStack() as steps:
            if hasattr(self, "planner"):
                steps.callback(self.planner.close)
            steps.callback(lifetime.remove, self)
            steps.callback(os.close, self.doorbell)
            steps.callback(self.stalls.close)
            steps.callback(self.loans.close)
            steps.callback(self.links.close, drain_s)
            steps.callback(self.family.progress.remove, self.engine)
            steps.callback(self.notifier.close)
            steps.callback(self.engine.close)
            steps.callback(self.abort.forget, self._stop_engine)
            if hasattr(self, "mailbox"):  # First of all, so that peers know why the links close.
                steps.callback(self.peers.close, remark, _FAREWELL_S)
            self.survivors.finish()
