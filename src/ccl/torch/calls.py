"""A backend's methods, in torch's names and calling conventions, over one communicator.

`backend.py` and `group.py` give them the base class that a release of torch allows.
"""

import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

from torch import Tensor
from torch._C import _increment_version, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled

from _ccl_autoload import BACKEND_NAME
from ccl.comm.calls.operations import ANY, Peer
from ccl.comm.calls.work import Work
from ccl.comm.communicator import Communicator
from ccl.comm.layering import keep_place, refuse_collective
from ccl.errors import ArgumentError, Error, UsageError, WaitTimeoutError
from ccl.log import logger
from ccl.torch import ordering, profiling, requests, sites  # noqa: F401 (`sites` acts on import.)
from ccl.torch.compiling import never_compiled
from ccl.torch.errors import raise_for_torch
from ccl.torch.forms import LIST, LISTS, OPTION_TYPES, PLAIN, Options, long_form, tensors_in
from ccl.torch.futures import Futures
from ccl.torch.work import Backlog, Batch, Done, Pending

Tensors: TypeAlias = list[Tensor]

_NO_LIMIT = timedelta(0)
_FOR_EVER_S = 1e9  # A timedelta cannot be infinite.


def _collective(
    build: Callable[..., requests.Request], *depths: int, then: str = "", counts_write: bool = False
) -> Callable[..., Done]:
    """The method that makes the calls that `build` gives.

    `depths` and `then` are for `long_form`. With `counts_write`, autograd learns that the outputs
    have changed, as it does from Gloo.

    It is one function, since each frame would add a tenth to what we cost a small call.
    """
    name = build.__name__

    def method(self: "Calls", *args: Any, **named: Any) -> Done:
        end_event, placed, results = None, None, []
        try:
            if named or not args or type(args[-1]) not in OPTION_TYPES:
                args = long_form(name, depths, then, args, named)
            if self._futures.unsettled:
                self._futures.keep_order()
            self._n_collectives += 1
            try:
                if self._n_collectives == 1 or _len_torch_dispatch_stack():
                    self._check_surroundings()
                if self._streams and (placed := self._place(name, args)):
                    calls, finish = build(self.comm, *placed.args)
                    placed.check(args[-1].asyncOp)
                else:
                    calls, finish = build(self.comm, *args)
            except ArgumentError as error:
                refuse_collective(self.comm, name, self._explained(error, args))
            except UsageError as error:  # Such as a race.
                keep_place(self.comm, name, str(error))
                raise
            if _profiler_enabled():
                end_event = self._begin_event(name, args)
            opts = args[-1]
            limit, is_async = opts.timeout, opts.asyncOp
            timeout = limit.total_seconds() if limit > _NO_LIMIT else self._timeout_s
            for call in calls:
                results.append(
                    call(timeout=timeout, async_op=is_async) if is_async or timeout else call()
                )
        except Error as error:
            raise_for_torch(error)
        if self._backlog.works:
            self._backlog.deliver()
        if is_async:
            work: Done = Pending(results, finish, end_event, self._futures, placed, self._backlog)
        else:
            if finish:
                finish(*results)
            if placed:
                placed.issue(None)
                placed.finish()
            if end_event:
                end_event()
            work = Done()
        work.outputs = args[0]
        if counts_write:
            _increment_version(tuple(tensors_in(args[0])))
        if self._batch is not None:
            self._batch.append(work)
        return work

    return method


@never_compiled
class Calls:
    """Torch calls these from Python and from C++, and passes ranks within the group."""

    def __init__(self, comm: Communicator, group_name: str) -> None:
        self.comm = comm
        self._group_name = group_name
        self._timeout_s: float | None = None  # In place of the config's.
        self._n_collectives = 0
        self._backlog = Backlog()
        self._streams = ordering.make_group_streams and ordering.make_group_streams(group_name)
        self._batch: list[Done] | None = None
        # On one host a collective is itself work for the cores, so backward gains nothing by
        # running beside it, and the threads in between would only add delay.
        self._futures = Futures(overlaps_backward=comm.local_size < comm.size)

    def getBackendName(self) -> str:
        """Even in Gloo's place: DDP would take an object of that name for Gloo's C++ class."""
        return BACKEND_NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._n_collectives

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=min(self._timeout_s or self.comm.config.timeout, _FOR_EVER_S))

    def set_timeout(self, timeout: timedelta) -> None:
        """For later calls."""
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            text = f"set_timeout: timeout={timeout!r}, expected a timedelta above 0"
            raise_for_torch(ArgumentError(text))
        self._timeout_s = timeout.total_seconds()

    # ---- Collectives ----

    allreduce = _collective(requests.all_reduce, LIST, then="op")
    allreduce_coalesced = _collective(
        requests.all_reduce_coalesced, LIST, then="op", counts_write=True
    )
    broadcast = _collective(requests.broadcast, LIST, then="root")
    reduce = _collective(requests.reduce, LIST, then="root op")
    barrier = _collective(requests.barrier)
    allgather = _collective(requests.all_gather, LISTS, LIST, counts_write=True)
    allgather_coalesced = _collective(requests.all_gather_coalesced, LISTS, LIST, counts_write=True)
    all_gather_single = _collective(requests.all_gather_single, PLAIN, PLAIN, counts_write=True)
    all_gather_single_coalesced = _collective(
        requests.all_gather_single_coalesced, LIST, LIST, counts_write=True
    )
    reduce_scatter = _collective(requests.reduce_scatter, LIST, LISTS, then="op", counts_write=True)
    reduce_scatter_single = _collective(
        requests.reduce_scatter_single, PLAIN, PLAIN, then="op", counts_write=True
    )
    reduce_scatter_single_coalesced = _collective(
        requests.reduce_scatter_single_coalesced, LIST, LIST, then="op", counts_write=True
    )
    gather = _collective(requests.gather, LISTS, LIST, then="root", counts_write=True)
    gather_single = _collective(
        requests.gather_single, PLAIN, PLAIN, then="root", counts_write=True
    )
    scatter = _collective(requests.scatter, LIST, LISTS, then="root")
    alltoall = _collective(requests.all_to_all, LIST, LIST, counts_write=True)
    all_to_all_single = _collective(requests.all_to_all_single, PLAIN, PLAIN, PLAIN, PLAIN)

    # The older names, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Any barrier of ours names all who are late. Programs look for Gloo's words, though."""
        timeout = getattr(timeout, "timeout", timeout)  # C++ passes options.
        if timeout is None or timeout < timedelta(0):
            timeout = self.timeout
        try:
            limit = timeout or timedelta.resolution  # Elsewhere 0 stands for the group's.
            self.barrier(Options(timeout=limit, asyncOp=False))
        except WaitTimeoutError as error:
            late = f"Rank{'s' * (len(error.ranks) > 1)} {', '.join(map(str, error.ranks))}"
            limit_ms = timeout / timedelta(milliseconds=1)
            error.args = (f"{late} failed to pass monitoredBarrier in {limit_ms:.0f} ms: {error}",)
            raise

    # ---- Sends and receives. `dist.send` is `isend().wait()`, so none of these may block. ----

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Done:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Done:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        return self._message("recvAnySource", tensors, ANY, tag)

    # ---- Torch's coalescing manager, when it is given a device ----

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Done:
        members, self._batch = self._batch or [], None
        return Batch(members)

    # ---- Other groups ----

    def split_group(self, *args: object, **named: object) -> NoReturn:
        raise UsageError("ccl neither splits nor merges torch's groups; use new_group")

    merge_remote_group = split_group

    # ---- The end ----

    def abort(self) -> None:
        self.comm.abort("its process group was aborted")
        if self._streams:
            self._streams.close()

    def shutdown(self) -> None:
        self._futures.settle()
        try:
            self.comm.close()
        except Error as error:  # Raising would leave torch's tables half cleared, and bar re-init.
            kind = type(error).__name__
            logger.warning("a process group that was destroyed had failed with %s: %s", kind, error)
        self._backlog.deliver()
        self._futures.close()
        if self._streams:
            self._streams.close()

    def _place(self, name: str, args: tuple[Any, ...]) -> ordering.PlacedCall | None:
        assert self._streams
        if name == "barrier" and not args[-1].asyncOp:
            self._streams.synchronize()
        is_root = getattr(args[-1], "rootRank", None) == self.comm.rank
        writes = {"broadcast": not is_root, "reduce": is_root}.get(name, True)
        return self._streams.place(name, args, writes)

    def _message(self, name: str, tensors: Tensors, peer: int | Peer, tag: int) -> Done:
        comm, placed, receive_timeout_s = self.comm, None, None
        try:
            try:
                if self._streams:
                    placed = self._streams.place(name, (tensors,), name != "send", peer)
                array = requests.view(requests.only(placed.args[0] if placed else tensors))
            except ArgumentError as error:
                reason = self._explained(error, (tensors,))
                raise ArgumentError(f"rank {comm.rank}: {name}: {reason}") from None
            if placed:
                placed.check(is_async=True)
            end_event = self._begin_event(name, (tensors,)) if _profiler_enabled() else None
            work: Work
            if name == "send":
                work = comm.send(array, peer, tag=tag, timeout=self._timeout_s, async_op=True)
            else:  # Gloo takes a buffer that is longer than the message.
                receive_timeout_s = self._timeout_s or comm.config.timeout
                work = comm.recv(
                    array, peer, tag=tag, partial=True, timeout=math.inf, async_op=True
                )
        except Error as error:
            raise_for_torch(error)
        pending = Pending(
            [work], None, end_event, self._futures, placed, receive_timeout_s=receive_timeout_s
        )
        pending.outputs = tensors
        if self._batch is not None:
            self._batch.append(pending)
        return pending

    def _begin_event(self, name: str, args: tuple[Any, ...]) -> Callable[[], None]:
        return profiling.begin_event(self._group_name, name, args, self._futures.pool)

    # ---- For the releases that cannot do everything ----

    def _check_surroundings(self) -> None:
        """Before the first collective, and any under a dispatch mode. It may refuse the call."""

    def _explained(self, refusal: ArgumentError, args: tuple[Any, ...]) -> str:
        return str(refusal)
