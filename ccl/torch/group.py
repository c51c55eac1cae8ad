"""The process group: torch's names and calling conventions, over one communicator."""

import contextlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor

from ccl.comm.calls.operations import ANY, Peer
from ccl.comm.communicator import Communicator
from ccl.engine.sites import LIBRARY_FOLDERS
from ccl.errors import ArgumentError, Error, UsageError
from ccl.log import logger
from ccl.torch import requests
from ccl.torch.forms import Options, any_form
from ccl.torch.futures import Futures
from ccl.torch.registration import BACKEND_NAME
from ccl.torch.work import Backlog, Batch, Done, Pending

Tensors: TypeAlias = list[Tensor]

# Errors cite the innermost line outside these: frameworks, and the wrappers of torch's functions.
_FRAMEWORKS = ("torch", "accelerate", "transformers", "lightning", "pytorch_lightning")
_PACKAGES = os.path.dirname(os.path.dirname(torch.__file__))
LIBRARY_FOLDERS.extend(os.path.join(_PACKAGES, name, "") for name in _FRAMEWORKS)
LIBRARY_FOLDERS.extend(str(module.__file__) for module in (contextlib, typing_extensions, warnings))

_BLOCKING_MESSAGES = [inspect.unwrap(function).__code__ for function in (dist.send, dist.recv)]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind a process group; by default, behind the world.

    Its calls and torch's share one order. The group owns it, so leave closing to torch.
    """
    if group is None and (group := dist.group.WORLD) is None:
        raise UsageError('communicator: call torch.distributed.init_process_group("ccl") first')
    if not isinstance(group, ProcessGroup):
        raise ArgumentError(
            f"communicator: group={group!r}, expected a group that has this rank as a member, "
            'and was made with the backend "ccl"'
        )
    return group._comm


class ProcessGroup(dist.ProcessGroup):
    """Torch calls these methods from Python and from C++, and passes ranks within the group."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        # Checkpointing asks for our devices. With no backend object, a call that we lack raises.
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, None)
        self._comm = comm
        self._name = self._description = ""
        self._timeout_s: float | None = None  # In place of the config's.
        self._backlog = Backlog()
        self._batch: list[Done] | None = None
        # On one host a collective is itself work for the cores, so backward gains nothing by
        # running beside it, and the threads in between would only add delay.
        self._futures = Futures(overlaps_backward=comm.local_size < comm.size)

    # ---- Names, without which meshes and functional collectives cannot find the group ----

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        """For later calls. Torch's own would pass it to backend objects, and we have none."""
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ArgumentError(f"set_timeout: timeout={timeout!r}, expected a timedelta above 0")
        self._timeout_s = timeout.total_seconds()

    # ---- Collectives ----

    @any_form(1, then="op")
    def allreduce(self, tensors: Tensors, opts: Options) -> Done:
        op = opts.reduceOp
        return self._run(requests.all_reduce, [(tensor, op) for tensor in tensors], tensors, opts)

    allreduce_coalesced = allreduce

    @any_form(1, then="root")
    def broadcast(self, tensors: Tensors, opts: Options) -> Done:
        root = opts.rootRank
        return self._run(requests.broadcast, [(tensor, root) for tensor in tensors], tensors, opts)

    @any_form(1, then="root op")
    def reduce(self, tensors: Tensors, opts: Options) -> Done:
        each = [(tensor, opts.reduceOp, opts.rootRank) for tensor in tensors]
        return self._run(requests.reduce, each, tensors, opts)

    @any_form()
    def barrier(self, opts: Options) -> Done:
        return self._run(requests.barrier, [()], [], opts)

    @any_form(2, 1)
    def allgather(self, outs: list[Tensors], xs: Tensors, opts: Options) -> Done:
        return self._run(requests.all_gather, _paired(outs, xs), _chained(outs), opts)

    @any_form(2, 1)
    def allgather_coalesced(self, outs_by_rank: list[Tensors], xs: Tensors, opts: Options) -> Done:
        each = ((outs, x) for *outs, x in _paired(*outs_by_rank, xs))
        return self._run(requests.all_gather, each, _chained(outs_by_rank), opts)

    @any_form(0, 0)
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Options) -> Done:
        return self._run(requests.all_gather_single, [(out, x)], [out], opts)

    @any_form(1, 1)
    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Options) -> Done:
        return self._run(requests.all_gather_single, _paired(outs, xs), outs, opts)

    @any_form(1, 2, then="op")
    def reduce_scatter(self, outs: Tensors, xs: list[Tensors], opts: Options) -> Done:
        each = ((*pair, opts.reduceOp) for pair in _paired(outs, xs))
        return self._run(requests.reduce_scatter, each, outs, opts)

    @any_form(0, 0, then="op")
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Options) -> Done:
        return self._run(requests.reduce_scatter_single, [(out, x, opts.reduceOp)], [out], opts)

    @any_form(1, 1, then="op")
    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Options) -> Done:
        each = ((*pair, opts.reduceOp) for pair in _paired(outs, xs))
        return self._run(requests.reduce_scatter_single, each, outs, opts)

    @any_form(2, 1, then="root")
    def gather(self, outs: list[Tensors], xs: Tensors, opts: Options) -> Done:
        outputs = _chained(outs)
        return self._run(requests.gather, [(outputs, xs[0], opts.rootRank)], outputs, opts)

    @any_form(1, 2, then="root")
    def scatter(self, outs: Tensors, xs: list[Tensors], opts: Options) -> Done:
        return self._run(requests.scatter, [(outs[0], _chained(xs), opts.rootRank)], outs, opts)

    @any_form(1, 1)
    def alltoall(self, outs: Tensors, xs: Tensors, opts: Options) -> Done:
        return self._run(requests.all_to_all, [(outs, xs)], outs, opts)

    @any_form(0, 0, 0, 0)
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], opts: Options
    ) -> Done:
        return self._run(requests.all_to_all_single, [(out, x, out_rows, x_rows)], [out], opts)

    # The older names, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # ---- Sends and receives ----

    def send(self, tensors: Tensors, dst: int, tag: int) -> Done:
        return self._message(self._comm.send, tensors, dst, tag)

    def recv(self, tensors: Tensors, src: int, tag: int) -> Done:
        return self._message(self._comm.recv, tensors, src, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Done:
        return self._message(self._comm.recv, tensors, ANY, tag)

    # ---- Torch's coalescing manager, when it is given a device ----

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Done:
        members, self._batch = self._batch or [], None
        return Batch(members)

    # ---- The end ----

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def shutdown(self) -> None:
        self._futures.settle()
        try:
            self._comm.close()
        except Error as error:  # Raising would leave torch's tables half cleared, and bar re-init.
            kind = type(error).__name__
            logger.warning("a process group that was destroyed had failed with %s: %s", kind, error)
        self._backlog.deliver()
        self._futures.close()

    def _run(
        self,
        build: Callable[..., requests.Request],
        each: Iterable[Sequence[Any]],
        outputs: Tensors,
        opts: Options,
    ) -> Done:
        """Make the calls that `build` gives for each set of arguments."""
        comm = self._comm
        if self._futures.unsettled:
            self._futures.keep_order()
        try:
            parts = [build(comm, *arguments) for arguments in each]
        except ArgumentError as error:
            name = build.__name__
            # As after the communicator's own checks, the call keeps its place in the order.
            comm._core.check_usable(name)
            comm._engine.handler.keep_place(name, f"refused: {error}")
            raise ArgumentError(f"rank {comm.rank}: {name}: {error}") from None
        timeout_s = opts.timeout.total_seconds()
        timeout = timeout_s if timeout_s > 0 else self._timeout_s
        if opts.asyncOp:
            started = [
                ([call(timeout=timeout, async_op=True) for call in calls], finish)
                for calls, finish in parts
            ]
            self._backlog.deliver()
            return self._noted(Pending(outputs, started, self._futures, self._backlog))
        for calls, finish in parts:
            results = [call(timeout=timeout) for call in calls]
            if self._backlog.works:
                self._backlog.deliver()
            if finish:
                finish(*results)
        return Done(outputs)

    def _message(
        self, call: Callable[..., Any], tensors: Tensors, peer: int | Peer, tag: int
    ) -> Done:
        if len(tensors) != 1:
            raise ArgumentError(f"{call.__name__}: got {len(tensors)} tensors, expected one")
        array = requests.view(tensors[0])
        if self._batch is None and _caller_blocks():
            return Done(tensors, call(array, peer, tag=tag, timeout=self._timeout_s))
        work = call(array, peer, tag=tag, timeout=self._timeout_s, async_op=True)
        is_receive = call == self._comm.recv
        return self._noted(Pending(tensors, [([work], None)], self._futures, is_receive=is_receive))

    def _noted(self, work: Pending) -> Pending:
        if self._batch is not None:
            self._batch.append(work)
        return work


def _caller_blocks() -> bool:
    """Whether `dist.send` or `dist.recv` led here. They are `isend().wait()`, and pass no flag."""
    try:
        return sys._getframe(4).f_code in _BLOCKING_MESSAGES
    except ValueError:  # The stack is not that deep.
        return False


def _chained(lists: Iterable[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _paired(*lists: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """A generator, so that a refusal comes where `_run` expects one."""
    if len(lengths := {len(each) for each in lists}) > 1:
        raise ArgumentError(
            f"got lists of {sorted(lengths)} tensors; pass an output for each input"
        )
    yield from zip(*lists, strict=True)
