"""The communicator as its users see it. The calls are only declared here: the engine makes them."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias

from numpy.typing import DTypeLike

from ccl import settings
from ccl.algorithms.topology import Topology
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm import lifetime, probes
from ccl.comm.calls.checks import checked_limit
from ccl.comm.calls.envelopes import Envelope
from ccl.comm.calls.group import check_not_awaiting_group
from ccl.comm.calls.operations import ANY, Peer, engine_call
from ccl.comm.core import Core
from ccl.comm.lifecycle import is_orderly
from ccl.comm.membership import exposure, grow, shrink, split, subgroup
from ccl.comm.membership.split import Color
from ccl.comm.membership.start import Making
from ccl.comm.state import State
from ccl.comm.table import Identity, Membership
from ccl.comm.window import Window
from ccl.config import Config, checked_int
from ccl.engine.ops import OpLike
from ccl.errors import Error, UsageError, WaitTimeoutError
from ccl.shareable import ShapeLike

CountsLike: TypeAlias = Sequence[int] | None


class Communicator:
    """One rank's end of a group of ranks. `init` and `comm_init_rank` make one.

    Every rank must make the same collectives in the same order. A call blocks and returns the
    array that holds its result; with `async_op=True`, or in a group, it returns a `Work`.
    `timeout` replaces the config's for one call.
    """

    __slots__ = ("__dict__", "__weakref__", "_engine")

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
        """The same on all ranks, and no secret. Logs show it as 16 hex digits."""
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
        """'initializing', 'ready', 'failed' or 'closed'."""
        state = self._core.life.state
        self._core.life.fate.is_known |= state is State.FAILED
        return state

    def wait_ready(self, timeout: float | None = None) -> None:
        """Block until init has ended, and raise if it failed. Past `timeout`, init goes on."""
        core = self._core
        core.check_caller("wait_ready")
        limit_s = checked_limit(timeout)
        if timeout is not None and not core.life.settled.wait(limit_s):
            raise WaitTimeoutError(
                f"wait_ready: {core.life.label} is not ready after {limit_s:g} s"
            )
        core.check_usable("wait_ready")

    def transport_to(self, peer: int) -> str:
        """The name of the transport that reaches a rank. Opens the link if need be."""
        core = self._core
        core.check_usable("transport_to")
        peer = checked_int(peer, "transport_to: peer", 0, core.membership.size - 1)
        core.links.wait_open({peer}, core.life.config.timeout)
        return core.links.open[peer, 0].transport

    # ---- Collectives ----

    @engine_call
    def all_reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' x, element by element, into `out` or else x."""

    @engine_call
    def reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """As `all_reduce` on the root. Elsewhere x is untouched, and the result is None."""

    @engine_call
    def scan(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce x over the ranks up to this one; if `exclusive`, over those before it.

        Rank 0 of an exclusive scan gets the op's identity.
        """

    @engine_call
    def broadcast(
        self, x: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Overwrite x with the root's."""

    @engine_call
    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: CountsLike | Literal["auto"] = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Join all ranks' x along axis 0. If they differ in rows, give `counts`, or 'auto'."""

    @engine_call
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: CountsLike | Literal["auto"] = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """As `all_gather` on the root. Elsewhere the result is None."""

    @engine_call
    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        counts: CountsLike = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce all ranks' x, cut that along axis 0, and keep this rank's share."""

    @engine_call
    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        counts: CountsLike = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Cut the root's x along axis 0, and keep this rank's share. Elsewhere x is None.

        Either every rank gives `out`, or none does, and then shape and dtype travel too.
        """

    @engine_call
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: CountsLike = None,
        recv_counts: CountsLike = None,
        return_counts: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Cut x along axis 0, send each rank its share, and join the shares that arrive.

        With `send_counts` alone, the counts are exchanged first.
        """

    @engine_call
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""

    # ---- Sends and receives ----

    @engine_call
    def send(
        self,
        x: Any,
        dst: int | Peer,
        *,
        tag: int = 0,
        synchronous: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send x. Past 64 KiB, or if `synchronous`, it waits for the matching receive."""

    @engine_call
    def recv(
        self,
        x: Any,
        src: int | Peer,
        *,
        tag: int | Peer = 0,
        partial: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive into x, which has the sender's dtype and size, and return the sender's rank.

        With `partial`, a shorter message fills the start of x, and the rest stays as it is.
        """

    @engine_call
    def recv_array(
        self,
        src: int | Peer,
        *,
        tag: int | Peer = 0,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """A new array of the sender's shape and dtype; or a pair of it and its `Envelope`."""

    @engine_call
    def sendrecv(
        self,
        x: Any,
        dst: int | Peer,
        out: Any,
        src: int | Peer,
        *,
        tag: int = 0,
        recv_tag: int | Peer | None = None,
        partial: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send x and receive into `out` at once, as `recv` does. `recv_tag` defaults to `tag`."""

    def probe(
        self, src: int | Peer = ANY, *, tag: int | Peer = ANY, timeout: float | None = None
    ) -> Envelope | None:
        """The envelope of the first matching message, which stays unreceived.

        Past `timeout`, or else the config's, it gives None. With 0 it only looks.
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

    # ---- Python objects ----

    @engine_call
    def broadcast_object(
        self, obj: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """The root's object."""

    @engine_call
    def all_gather_object(
        self, obj: Any, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """A list of every rank's object."""

    @engine_call
    def gather_object(
        self, obj: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """On the root, a list of every rank's object; elsewhere None."""

    @engine_call
    def scatter_object(
        self,
        objs: Sequence[Any] | None,
        root: int = 0,
        *,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's item of the root's list."""

    @engine_call
    def all_to_all_object(
        self, objs: Sequence[Any], *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Send each rank its item of the list, and give a list of the items for this one."""

    @engine_call
    def send_object(
        self,
        obj: Any,
        dst: int | Peer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send an object, to be met by `recv_object`."""

    @engine_call
    def recv_object(
        self,
        src: int | Peer,
        *,
        tag: int | Peer = 0,
        return_src: bool = False,
        return_envelope: bool = False,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """The object that was sent; or a pair of it and the sender's rank, or its `Envelope`."""

    @engine_call
    def sendrecv_object(
        self,
        obj: Any,
        dst: int | Peer,
        src: int | Peer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send an object, and give the one that is received meanwhile."""

    # ---- Windows ----

    def window(self, shape: ShapeLike, dtype: DTypeLike, *, timeout: float | None = None) -> Window:
        """Give each rank an array of zeros that the others can read and write unaided.

        Every rank must call this. Their shapes may differ on axis 0.
        """
        try:
            return Window(exposure.expose(self._core, shape, dtype, timeout), self)
        except Error:
            raise
        except BaseException as error:
            self._core.interrupt_call(error)
            raise

    # ---- Other communicators ----

    def split(
        self,
        color: Color | None,
        key: int = 0,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator | None":
        """A communicator of the ranks that give this color, ordered by key and then by rank.

        Every rank must call this. A color is a number, a string or a tuple of those. A rank that
        gives None is in no child, and gets None.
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
        """A communicator of these ranks, in this order. Only they call this, and it does not wait.

        Subgroups of one set of ranks must be made in the same order on each of them. `timeout`
        limits the child's first wait for a member that has yet to make it.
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
        """A communicator of the ranks that remain, in order. It works on a failed one too.

        Ranks in `exclude` do not call this. With no list, the survivors agree on who is lost, and a
        minority gets RankLostError. A death just as they agree fails the child, not this call.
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
        """A communicator of `nranks` in all, in which the present ranks keep their numbers.

        Every rank must call this, and one passes a fresh id. Newcomers call `comm_init_rank` with
        that id. This communicator stays usable, even if they never come. `timeout` limits the
        wait for them too.
        """
        making = Making(grow.prepare, self._core, nranks, unique_id, config, timeout)
        try:
            return making.finish(make_communicator)[0]
        except BaseException as error:
            making.give_up(error)
            raise

    # ---- The end ----

    def abort(self, reason: str = "") -> None:
        """Fail the communicator, from any thread, and wake every waiter on every rank."""
        if self._core.life.pid != os.getpid():
            self._core.check_caller("abort")
        self._core.abort_for(str(reason))

    def close(self) -> None:
        """Finish queued work, cancel unmatched receives, and free everything.

        Raises a failure only if this rank has neither seen nor caused it.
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

    def _wait_for_init(self, what: str) -> None:
        check_not_awaiting_group(self._core, what)
        self._core.check_usable(what)


def make_communicator(core: Core) -> Communicator:
    if settings.read("CCL_TRACE"):
        from ccl.comm.trace.recorder import traced

        make_traced: Callable[[Core], Communicator] = traced(Communicator)
        return make_traced(core)
    return Communicator(core)
