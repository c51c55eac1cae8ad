"""The communicator as its users see it."""

import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias

from ccl import settings
from ccl.algorithms.topology import Topology
from ccl.bootstrap.unique_id import UniqueId
from ccl.comm import (
    collectives,
    device,
    grow,
    init_job,
    lifetime,
    messages,
    objects,
    ragged,
    shrink,
    split,
)
from ccl.comm.collectives import ALL_REDUCE, BROADCAST
from ccl.comm.core import Core
from ccl.comm.group import check_not_awaiting_group, open_group
from ccl.comm.issue import Issuer
from ccl.comm.messages import Peer
from ccl.comm.ragged import Counts
from ccl.comm.request import Operation
from ccl.comm.shortcuts import shortcut
from ccl.comm.state import State
from ccl.comm.work import checked_limit
from ccl.config import Config, checked_int
from ccl.engine.ops import OpLike
from ccl.errors import Error, UsageError, WaitTimeoutError
from ccl.npu import devices, external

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
        self._call = core.engine.call
        core.issuer, core.handle = Issuer(core), weakref.ref(self)
        core.engine.issue = functools.partial(device.dispatch, core)
        weakref.finalize(self, lifetime.close_dropped, core).atexit = False

    # ---- What it is ----

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._having("rank").rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._having("rank").size

    @property
    def hash(self) -> int:
        """The same on all ranks, and no secret. Logs show it as 16 hex digits."""
        return self._having("rank").hash

    @property
    def local_rank(self) -> int:
        """This rank's number among those of its host."""
        return self.topology.local_rank(self.rank)

    @property
    def local_size(self) -> int:
        """The number of ranks on this host."""
        return len(self.topology.hosts[self.topology.host_of(self.rank)])

    @property
    def topology(self) -> Topology:
        """The hosts, the ring and the trees."""
        return self._having("planner").topology

    @property
    def device(self) -> int:
        """The simulated device whose tensors this rank communicates."""
        return self._having("planner").device

    @property
    def parent_ranks(self) -> list[int | None] | None:
        """Each member's rank in the parent, or None for a newcomer; None if there is no parent."""
        ranks = self._having("planner").parent_ranks
        return None if ranks is None else list(ranks)

    @property
    def config(self) -> Config:
        """The settings in effect, with those from the environment."""
        return self._core.config

    @property
    def error(self) -> Error | None:
        """The failure, if there has been one."""
        error = self._core.abort.error
        self._core.family.failure_is_known |= error is not None
        return error

    @property
    def state(self) -> State:
        """'initializing', 'ready', 'failed' or 'closed'."""
        state = self._core.state
        self._core.family.failure_is_known |= state is State.FAILED
        return state

    def wait_ready(self, timeout: float | None = None) -> None:
        """Block until init has ended, and raise if it failed. Past `timeout`, init goes on."""
        core = self._core
        core.check_caller("wait_ready")
        limit_s = checked_limit(timeout)
        if timeout is not None and not core.settled.wait(min(limit_s, 1e9)):
            raise WaitTimeoutError(f"wait_ready: {core.label} is not ready after {limit_s:g} s")
        core.check_usable("wait_ready")

    def transport_to(self, peer: int) -> str:
        """The name of the transport that reaches a rank. Opens the link if need be."""
        core = self._core
        core.check_usable("transport_to")
        peer = checked_int(peer, "transport_to: peer", 0, core.size - 1)
        core.links.wait_open({peer}, core.config.timeout)
        return core.links.open[peer, 0].transport

    # ---- Collectives ----

    @shortcut(ALL_REDUCE)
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
        return self._call(ALL_REDUCE, x, out, op, None, None, timeout, async_op)

    @shortcut(collectives.REDUCE)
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
        return self._call(collectives.REDUCE, x, out, op, root, None, timeout, async_op)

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
        operation = collectives.EXCLUSIVE_SCAN if exclusive else collectives.SCAN
        return self._call(operation, x, out, op, None, None, timeout, async_op)

    @shortcut(BROADCAST)
    def broadcast(
        self, x: Any, root: int = 0, *, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Overwrite x with the root's."""
        return self._call(BROADCAST, x, None, None, root, None, timeout, async_op)

    @shortcut(ragged.ALL_GATHER)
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
        detail = (
            None if counts is None and not return_counts else Counts(counts, None, return_counts)
        )
        return self._call(ragged.ALL_GATHER, x, out, None, None, detail, timeout, async_op)

    @shortcut(ragged.GATHER)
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
        detail = (
            None if counts is None and not return_counts else Counts(counts, None, return_counts)
        )
        return self._call(ragged.GATHER, x, out, None, root, detail, timeout, async_op)

    @shortcut(collectives.REDUCE_SCATTER)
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
        return self._call(collectives.REDUCE_SCATTER, x, out, op, None, counts, timeout, async_op)

    @shortcut(ragged.SCATTER)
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
        return self._call(ragged.SCATTER, x, out, None, root, counts, timeout, async_op)

    @shortcut(ragged.ALL_TO_ALL)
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
        is_even = send_counts is None and recv_counts is None and not return_counts
        detail = None if is_even else Counts(send_counts, recv_counts, return_counts)
        return self._call(ragged.ALL_TO_ALL, x, out, None, None, detail, timeout, async_op)

    @shortcut(collectives.BARRIER)
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""
        return self._call(collectives.BARRIER, None, None, None, None, None, timeout, async_op)

    # ---- Sends and receives ----

    @shortcut(messages.SEND)
    def send(
        self,
        x: Any,
        dst: int | Peer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send x. It may wait for the matching receive, at any size."""
        return self._call(messages.SEND, x, None, None, dst, tag, timeout, async_op)

    @shortcut(messages.RECV)
    def recv(
        self,
        x: Any,
        src: int | Peer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Receive into x, which has the sender's dtype and size, and return the sender's rank."""
        return self._call(messages.RECV, x, None, None, src, tag, timeout, async_op)

    def sendrecv(
        self,
        x: Any,
        dst: int | Peer,
        out: Any,
        src: int | Peer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send x and receive into `out` at once, and return the sender's rank."""
        return self._call(messages.SENDRECV, x, out, None, (dst, src), tag, timeout, async_op)

    # ---- Python objects ----

    def broadcast_object(self, obj: Any, root: int = 0, *, timeout: float | None = None) -> Any:
        """The root's object."""
        return self._pickled(objects.BROADCAST, obj, root, None, timeout)

    def all_gather_object(self, obj: Any, *, timeout: float | None = None) -> list[Any]:
        """Every rank's object."""
        gathered: list[Any] = self._pickled(objects.ALL_GATHER, obj, None, None, timeout)
        return gathered

    def gather_object(self, obj: Any, root: int = 0, *, timeout: float | None = None) -> Any:
        """On the root, a list of every rank's object; elsewhere None."""
        return self._pickled(objects.GATHER, obj, root, None, timeout)

    def scatter_object(
        self, objs: Sequence[Any] | None, root: int = 0, *, timeout: float | None = None
    ) -> Any:
        """This rank's item of the root's list."""
        return self._pickled(objects.SCATTER, objs, root, None, timeout)

    def send_object(
        self, obj: Any, dst: int | Peer, *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Send an object, to be met by `recv_object`."""
        self._pickled(objects.SEND, obj, dst, tag, timeout)

    def recv_object(
        self,
        src: int | Peer,
        *,
        tag: int = 0,
        return_src: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """The object that was sent; with `return_src`, a pair of it and the sender's rank."""
        obj, sender = self._pickled(objects.RECV, None, src, tag, timeout)
        return (obj, sender) if return_src else obj

    # ---- Other communicators ----

    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        config: Config | None = None,
        timeout: float | None = None,
    ) -> "Communicator | None":
        """A communicator of the ranks that give this color, ordered by key and then by rank.

        Every rank must call this. One that gives None is in no child, and gets None.
        """
        child = split.split(self._core, color, key, config, timeout)
        return hand_over([child], needs_exchange=True)[0] if child else None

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
        child = shrink.shrink(self._core, exclude, config, timeout)
        return hand_over([child], keep_once_met=exclude is None)[0]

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
        child = grow.grow(self._core, nranks, unique_id, config, timeout)
        return hand_over([child], needs_exchange=True, keep_once_met=True)[0]

    # ---- The end ----

    def abort(self, reason: str = "") -> None:
        """Fail the communicator, from any thread, and wake every waiter on every rank."""
        if self._core.pid != os.getpid():
            self._core.check_caller("abort")
        self._core.abort_for(str(reason))

    def close(self) -> None:
        """Finish queued work, cancel unmatched receives, and free everything.

        Raises a failure only if this rank has neither seen nor caused it.
        """
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not lifetime.is_orderly(error) and self._core.pid == os.getpid():
            self.abort(f"{type(error).__name__}: {error}".removesuffix(": "))
        self.close()

    def __repr__(self) -> str:
        core = self._core
        place = f"rank {core.rank} of {core.size} in " if hasattr(core, "rank") else ""
        return f"<ccl.Communicator: {place}{core.label}, {core.state}>"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a Communicator belongs to its process; send a UniqueId, and make a new one"
        )

    def _pickled(
        self, operation: Operation, obj: object, peer: object, tag: object, timeout: object
    ) -> Any:
        return self._core.issuer.issue((operation, obj, None, None, peer, tag, timeout), False)

    def _having(self, attribute: str) -> Core:
        """The core, once its init job has set that attribute."""
        if not hasattr(self._core, attribute):
            check_not_awaiting_group(self._core, attribute)
            self._core.check_usable(attribute)
        return self._core


def hand_over(
    cores: Sequence[Core], *, needs_exchange: bool = False, keep_once_met: bool = False
) -> list[Communicator]:
    """Start the cores' init jobs, and make their communicators. A blocking init is waited for here.

    A job that `needs_exchange`, a call on its parent, starts when the open group has run that call.
    With `keep_once_met`, one that failed after its ranks had met is returned as it is: its peers
    may have it already, and will need this rank to shrink it.
    """
    try:
        # One call: under a tracer, Python 3.12 and 3.13 let an interrupt out of a comprehension.
        return _start(cores, needs_exchange, keep_once_met)
    except BaseException as error:
        for core in cores:
            if group := open_group():
                group.late_starts.pop(core, None)
            core.interrupt_init(error)
            core.family.failure_is_known = True
            core.close()
        raise


def _start(cores: Sequence[Core], needs_exchange: bool, keep_once_met: bool) -> list[Communicator]:
    kind = Communicator
    if settings.read("CCL_TRACE"):
        from ccl.comm.tracing import TracedCommunicator

        kind = TracedCommunicator
    communicators = [kind(core) for core in cores]
    group = open_group()
    for core in cores:
        if group and needs_exchange:
            group.late_starts[core] = functools.partial(init_job.start, core)
        else:
            init_job.start(core)
    if group:
        group.add_inits(cores)
        return communicators
    for core in cores:
        if core.config.blocking:
            core.wait_settled()
            if not (keep_once_met and hasattr(core, "planner")):
                core.raise_if_failed()
            if not devices.is_initialized() and len(cores) == 1:
                external.device_for_rank(core.device)  # For a rank that is one thread of many.
    return communicators
