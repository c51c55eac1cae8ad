"""The communicator as its users see it. The calls that move data are declared in api/."""

import os
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Self, overload

from numpy.typing import DTypeLike

from ccl import settings
from ccl.algorithms.topology import Topology
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm import lifetime, probes
from ccl.comm.api.collectives import Collectives
from ccl.comm.api.messages import Messages
from ccl.comm.api.objects import Objects
from ccl.comm.calls.checks import checked_limit
from ccl.comm.calls.envelopes import Envelope
from ccl.comm.calls.group import check_not_awaiting_group
from ccl.comm.calls.hints import CommunicatorHints
from ccl.comm.calls.operations import ANY, Peer, engine_call
from ccl.comm.core import Core, entry_method
from ccl.comm.lifecycle import is_orderly
from ccl.comm.membership import exposure, grow, shrink, split, subgroup
from ccl.comm.membership.split import Color
from ccl.comm.membership.start import Making
from ccl.comm.state import State
from ccl.comm.table import Identity, Membership
from ccl.comm.window import Window
from ccl.config import Config, checked_int
from ccl.errors import Error, UsageError, WaitTimeoutError
from ccl.shareable import ShapeLike
from ccl.tracebacks import tidy_error


class Communicator(Collectives, Messages, Objects, CommunicatorHints):
    """One rank's handle on a group of ranks that communicate. `ccl.init` makes one.

    Every rank must make the same collectives in the same order. These rules hold for all calls that
    move data:

    - A call blocks until this rank's part is done. With `async_op=True`, or inside `ccl.group()`,
      it returns a `Work` at once.
    - The buffers are yours. ccl uses them only until the call is done, and keeps no result.
    - `timeout` is the number of seconds that the call may go without progress, in place of the
      config's.
    - Any call may raise `RankLostError`, `WaitTimeoutError`, `AbortedError` or `TransportError`.
      The communicator has then failed, and raises that error again at every call.

    As a context manager it closes at the end. On any exception but `SystemExit(0)` it first aborts,
    so that the other ranks do not wait for this one.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __init__(self, core: Core) -> None:
        if not isinstance(core, Core):
            raise UsageError("make a Communicator with ccl.init() or ccl.comm_init_rank()")
        self._core, self._engine = core, core.engine
        core.handle = weakref.ref(self, lambda _: lifetime.close_dropped(core))

    # ---- What it is ----

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._identity("rank").rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._identity("size").size

    @property
    def hash(self) -> int:
        """A number that tells communicators apart. It is no secret, and logs show it in hex."""
        return self._identity("hash").hash

    @property
    def local_rank(self) -> int:
        """This rank's number among those of its host."""
        return self.topology.local_rank(self.rank)

    @property
    def local_size(self) -> int:
        """The number of ranks on this host."""
        return len(self.topology.ranks_of(self.topology.host_of(self.rank)))

    @property
    def topology(self) -> Topology:
        """The hosts, the ring and the trees."""
        return self._membership("topology").topology

    @property
    def device(self) -> int:
        """The simulated device whose tensors this rank communicates."""
        return self._membership("device").device

    @property
    def parent_ranks(self) -> list[int | None] | None:
        """Each member's rank in the parent, or None for a newcomer; None if there is no parent."""
        ranks = self._membership("parent_ranks").parent_ranks
        return None if ranks is None else list(ranks)

    @property
    def config(self) -> Config:
        """The settings in effect, with those from the environment."""
        return self._core.life.config

    @property
    def error(self) -> Error | None:
        """The failure, if there has been one."""
        error = self._core.life.abort.error
        self._core.life.fate.is_known |= error is not None
        return error

    @property
    def state(self) -> State:
        """Whether it is "initializing", "ready", "failed" or "closed"."""
        state = self._core.life.state
        self._core.life.fate.is_known |= state is State.FAILED
        return state

    @entry_method
    def wait_ready(self, timeout: float | None = None) -> None:
        """Block until an init with `blocking=False` has ended.

        Any call would wait for that too, so this is only needed to choose where the wait happens.

        Raises:
            WaitTimeoutError: `timeout` seconds have passed. The init goes on.
            Error: The init has failed, and this is the cause.

        Example:
            >>> with comm.split(0, config=ccl.Config(blocking=False)) as child:
            ...     child.wait_ready()
            ...     print(child.state)
            ready
        """
        core = self._core
        core.check_caller("wait_ready")
        limit_s = checked_limit(timeout)
        if timeout is not None and not core.life.settled.wait(limit_s):
            raise WaitTimeoutError(
                f"wait_ready: {core.life.label} is not ready after {limit_s:g} s"
            )
        core.check_usable("wait_ready")

    @entry_method
    def transport_to(self, peer: int) -> str:
        """Tell which transport reaches a rank: "shm", "tcp" or the name of a plugin.

        Blocks until the link to that rank is open.

        Raises:
            ArgumentError: `peer` is no rank.

        Example:
            >>> comm.transport_to(1 - comm.rank) in ("shm", "tcp")
            True
        """
        core = self._core
        core.check_usable("transport_to")
        peer = checked_int(peer, "transport_to: peer", 0, core.membership.size - 1)
        core.links.wait_open({peer}, core.life.config.timeout)
        return core.links.open[peer, 0].transport

    def probe(
        self, src: int | Peer = ANY, *, tag: int | Peer = ANY, timeout: float | None = None
    ) -> Envelope | None:
        """Find out the sender, tag and size of the first matching message, without receiving it.

        Blocks until there is such a message. After `timeout` seconds, or else the config's, it
        returns None, and with 0 it only looks.

        Raises:
            RankLostError: Every rank that could send it has died or left.
            UsageError: It was called in a group.

        Example:
            >>> if comm.rank == 1:
            ...     comm.send(np.ones(5), dst=0, tag=9)
            ... else:
            ...     found = comm.probe()
            ...     found.shape, comm.recv(np.empty(found.shape), found.src, tag=found.tag)
            ((5,), 1)
        """
        return probes.find_envelope(self._core, self._probe, src, tag, timeout)

    @engine_call
    def _probe(
        self,
        src: int | Peer,
        tag: int | Peer,
        poll: bool = False,
        reserve: bool = False,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """An envelope, or None from a poll. With `reserve`, also the one tag that now takes it."""

    # ---- Windows ----

    def window(self, shape: ShapeLike, dtype: DTypeLike, *, timeout: float | None = None) -> Window:
        """Give each rank an array of zeros that the others can read and write without its help.

        Every rank must call this, and it blocks until all have. Their shapes may differ on axis 0,
        which may be 0. The window owns the memory, and fails together with this communicator.

        Raises:
            ArgumentError: The dtype holds Python objects, or the array cannot be allocated.
            MismatchError: The ranks differ in dtype, or in the shape of a row.
            UsageError: It was called in a group.

        Example:
            >>> with comm.window((2, 3), np.float32) as win:
            ...     win.local.shape
            (2, 3)
        """
        try:
            return Window(exposure.expose(self._core, shape, dtype, timeout), self)
        except Error as error:
            tidy_error(error, self._core.life.rank)
            raise
        except BaseException as error:
            self._core.interrupt_call(error)
            raise

    # ---- Other communicators ----

    @overload
    def split(
        self,
        color: Color,
        key: int = 0,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator": ...
    @overload
    def split(
        self,
        color: Color | None,
        key: int = 0,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator | None": ...
    def split(
        self,
        color: Color | None,
        key: int = 0,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator | None":
        """Divide the ranks into new communicators, one for each color.

        Every rank must call this, and it blocks until all have, unless the config has
        `blocking=False`. The child is cheap, since it uses the connections and threads that the
        process has. It fails on its own, and may outlive its parent.

        Args:
            color: An integer from 0, a string, or a tuple of those. A rank that passes None joins
                no child, and gets None.
            key: A child's ranks are ordered by this, and then by their rank here.
            config: The child's settings, by default the parent's.
            timeout: A limit on the wait for the other ranks. The child does not inherit it.

        Raises:
            ArgumentError: `color` or `key` is of another type.
            MismatchError: Another rank is in a different collective.

        Example:
            >>> with comm.split("all", key=-comm.rank) as backwards:
            ...     backwards.rank, backwards.parent_ranks
            (1, [1, 0])
        """
        making = Making(split.prepare, self._core, color, key, config, timeout)
        try:
            return next(iter(making.finish(make_communicator)), None)
        except BaseException as error:
            making.give_up(error)
            raise

    def subgroup(
        self, ranks: Iterable[int], *, config: Config | None = None, timeout: float | None = None
    ) -> "Communicator":
        """Make a communicator of some ranks, without involving the others.

        Only the members call this, and it returns at once. Subgroups of different sets of ranks may
        overlap and be made in any order, but those of one set must be made in the same order on all
        its ranks. The child is as cheap and independent as one from `split`.

        A call that needs a member who has yet to make the child waits, and its warning says so.
        That member is asked through the parent, so a rank that has closed the parent notices only
        the end of its process. Members that name different sets deadlock, and the warning shows
        each list.

        Args:
            ranks: The members, in the child's order. A `set` counts in rising order.
            config: The child's settings, by default the parent's.
            timeout: A limit on the child's first wait for a member.

        Raises:
            ArgumentError: The list lacks this rank, or has a rank twice or one out of range.
            MismatchError: At the child's first collective, if members differ in order or config.
                Its `ranks` are the parent's.
            RankLostError: At a call of the child's, if a member has closed the parent without
                calling. If the parent fails first, that failure is raised.

        Example:
            >>> if comm.rank == 0:
            ...     with comm.subgroup([0]) as alone:
            ...         alone.size
            1
        """
        making = Making(subgroup.prepare, self._core, ranks, config, timeout)
        try:
            return making.finish(make_communicator)[0]
        except BaseException as error:
            making.give_up(error)
            raise

    def shrink(
        self,
        exclude: Iterable[int] | None = None,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator":
        """Make a communicator of the ranks that remain. This works on a failed communicator too.

        Blocks until the members agree, unless the config has `blocking=False` or a group is open.
        They keep their order and their devices. The child fails on its own, even with
        `split_share`, and none of the errors below harms the parent. With no `exclude`, or on a
        failed parent, a rank that is left out is left out of that parent's later shrinks too.

        A call that is interrupted keeps its place, until this rank calls again or ends another
        collective on the parent. With `exclude` the others get `AbortedError`, and with none they
        count this rank as lost.

        Args:
            exclude: The ranks to leave out, which do not call. With None, every rank that can
                calls, and they agree on who is lost. A death just as they agree then fails the
                child, and not this call.
            config: The child's settings, by default the parent's.
            timeout: How long to wait, after the latest call of any rank, for one that answers but
                does not call. By default it is the lesser of the config's two timeouts, and at
                least 2 s. A rank that does not even answer gets at most 10 s.

        Raises:
            ArgumentError: `exclude` has this rank, or one out of range.
            MismatchError: The ranks differ in `exclude` or `config`.
            RankLostError: This rank is in a minority or was left out; or a rank that `exclude`
                keeps is lost.
            WaitTimeoutError: A rank that `exclude` keeps has not called.

        Example:
            >>> if comm.rank != 1:
            ...     with comm.shrink(exclude=[1]) as rest:
            ...         rest.parent_ranks
            [0]
        """
        making = Making(shrink.prepare, self._core, exclude, config, timeout)
        try:
            return making.finish(make_communicator)[0]
        except BaseException as error:
            making.give_up(error)
            raise

    def grow(
        self,
        nranks: int,
        unique_id: UniqueId | None = None,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator":
        """Make a communicator of these ranks, which keep their numbers, and of newcomers.

        Every rank must call this, in order with its collectives, and it blocks until the newcomers
        have joined. They call `comm_init_rank` with the same id and the ranks above. This
        communicator stays usable, even after one of the errors below.

        Args:
            nranks: The number of ranks in all.
            unique_id: A fresh id. One rank passes it, and the others may pass None.
            config: The child's settings, by default the parent's. Those of the newcomers must
                agree with them, as at any init.
            timeout: A limit on the wait for the other ranks and for the newcomers.

        Raises:
            ArgumentError: `nranks` is not above the size, or no rank has passed a good id. A good
                one is not spent.
            MismatchError: Members differ in id or size, or a newcomer has a rank that is taken
                or other settings.
            WaitTimeoutError: A member or a newcomer never came. That member's next `grow` meets
                the others' next.
            AbortedError: A member was interrupted, or aborted its child.

        Example:
            >>> import threading
            >>> uid = ccl.get_unique_id() if comm.rank == 0 else None
            >>> def newcomer():  # Usually another process, which is handed `str(uid)`.
            ...     with ccl.comm_init_rank(3, uid, 2) as joined:
            ...         joined.barrier()
            >>> if uid:
            ...     threading.Thread(target=newcomer).start()
            >>> with comm.grow(3, uid) as bigger:
            ...     bigger.barrier()
            ...     bigger.parent_ranks
            [0, 1, None]
        """
        making = Making(grow.prepare, self._core, nranks, unique_id, config, timeout)
        try:
            return making.finish(make_communicator)[0]
        except BaseException as error:
            making.give_up(error)
            raise

    # ---- The end ----

    def abort(self, reason: str = "") -> None:
        """Fail the communicator on every rank, and end every wait in it with `AbortedError`.

        Any thread or signal handler may call this. It does not wait for the other ranks.

        Raises:
            UsageError: This process is a forked child of the one that made the communicator.

        Example:
            >>> comm.abort("the input is corrupt")
            >>> print(comm.state)
            failed
        """
        if self._core.life.pid != os.getpid():
            self._core.check_caller("abort")
        self._core.abort_for(str(reason))

    def close(self) -> None:
        """Finish the queued work, cancel unmatched receives, and free the communicator.

        It is safe to close twice, after a failure, or never: a communicator also closes when it is
        dropped, and at exit. Its children stay open.

        This blocks as long as the queued calls would. It then waits up to 50 ms for messages that
        its receives may match, up to 5 s for its neighbours to confirm a last call such as a
        broadcast, and up to 1 s to tell them that it leaves. A process's last communicator, and one
        on a plugin's transport, also waits up to 30 s for a slow peer to take what was sent. After
        a failure only the 1 s is left. Ctrl-C ends any of these waits.

        Raises:
            Error: The communicator has failed, and this rank has neither seen nor caused that.

        Example:
            >>> comm.close()
            >>> print(comm.state)
            closed
        """
        try:
            self._core.close()
        except BaseException as error:
            self._core.finish_closing(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if not is_orderly(error) and self._core.life.pid == os.getpid():
                self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))
            self.close()
        except BaseException as interrupt:
            self._core.finish_closing(interrupt)
            raise

    def __repr__(self) -> str:
        life, identity = self._core.life, self._core.life.identity
        place = f"rank {identity.rank} of {identity.size} in " if identity else ""
        return f"<ccl.Communicator: {place}{life.label}, {life.state}>"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a Communicator belongs to its process; send a UniqueId, and make a new one"
        )

    def _identity(self, what: str) -> Identity:
        """Waits for the init job, if that is still to find it."""
        if not self._core.life.identity:
            self._wait_for_init(what)
        assert self._core.life.identity
        return self._core.life.identity

    def _membership(self, what: str) -> Membership:
        if not self._core.planner:
            self._wait_for_init(what)
        return self._core.membership

    @entry_method
    def _wait_for_init(self, what: str) -> None:
        check_not_awaiting_group(self._core, what)
        self._core.check_usable(what)


def make_communicator(core: Core) -> Communicator:
    if settings.read("CCL_TRACE"):
        from ccl.comm.trace.recorder import traced

        make_traced: Callable[[Core], Communicator] = traced(Communicator)
        return make_traced(core)
    return Communicator(core)
