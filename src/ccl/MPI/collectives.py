"""The collectives that move buffers. A plain array goes to the engine as it is."""

from typing import Any

import numpy as np
from numpy import ndarray

from ccl.MPI import constants, specs
from ccl.MPI.context import CommHandle
from ccl.MPI.errors import MpiError
from ccl.MPI.layouts import Array
from ccl.MPI.parts import Then
from ccl.MPI.requests import conclude, nonblocking, persistent
from ccl.MPI.specs import Shares, block_of, is_in_place


class Collectives(CommHandle):
    def Barrier(self, _is_async: bool = False) -> Any:
        work = self._calls.Barrier(async_op=_is_async)
        return conclude(work, True, None) if _is_async else None

    def Bcast(self, buf: Any, root: int = 0, _is_async: bool = False) -> Any:
        then = None
        if type(buf) is not ndarray:
            buf, then = (specs.source(buf), None) if root == self._rank else specs.target(buf)
        work = self._collectives.Bcast(buf, root, async_op=_is_async)
        return conclude(work, _is_async, then) if _is_async or then else None

    # ---- A block of one size for each rank ----

    def _to_gather(self, sendbuf: Any, recvbuf: Any) -> tuple[Array, Array, Then]:
        if not is_in_place(sendbuf):
            return specs.source(sendbuf), *specs.target(recvbuf, self._size)
        out, then = block_of(recvbuf, True, self._size).part.staged()
        return out.reshape(self._size, out.size // self._size)[self._rank], out, then

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0, _is_async: bool = False) -> Any:
        x, out, then = (
            self._to_gather(sendbuf, recvbuf)
            if root == self._rank
            else (specs.source(sendbuf), None, None)
        )
        return conclude(
            self._collectives.Gather(x, root, out=out, async_op=_is_async), _is_async, then
        )

    def Allgather(self, sendbuf: Any, recvbuf: Any, _is_async: bool = False) -> Any:
        then = None
        if type(sendbuf) is not ndarray or type(recvbuf) is not ndarray:
            sendbuf, recvbuf, then = self._to_gather(sendbuf, recvbuf)
        work = self._collectives.Allgather(sendbuf, out=recvbuf, async_op=_is_async)
        return conclude(work, _is_async, then) if _is_async or then else None

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, _is_async: bool = False) -> Any:
        x = specs.source(sendbuf, self._size) if root == self._rank else None
        if x is not None and is_in_place(recvbuf):
            out, then = np.empty(x.nbytes // self._size, np.uint8), None
        else:
            out, then = specs.target(recvbuf)
        return conclude(
            self._collectives.Scatter(x, root, out=out, async_op=_is_async), _is_async, then
        )

    def Alltoall(self, sendbuf: Any, recvbuf: Any, _is_async: bool = False) -> Any:
        then = None
        if type(sendbuf) is not ndarray or type(recvbuf) is not ndarray:
            recvbuf, then = specs.target(recvbuf, self._size)
            sendbuf = recvbuf if is_in_place(sendbuf) else specs.source(sendbuf, self._size)
        work = self._collectives.Alltoall(sendbuf, out=recvbuf, async_op=_is_async)
        return conclude(work, _is_async, then) if _is_async or then else None

    # ---- Counts and displacements ----

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, _is_async: bool = False) -> Any:
        """Only the root knows the counts, so lengths travel first. A rank may send less."""
        gather = self._collectives.Gatherv
        if root != self._rank:
            return conclude(
                gather(specs.source(sendbuf), root, counts="auto", async_op=_is_async),
                _is_async,
                None,
            )
        shares = Shares.of(recvbuf, True, self._size)
        x = shares.part(root).packed() if is_in_place(sendbuf) else specs.source(sendbuf)

        def deal(result: Any) -> None:
            packed, sizes_bytes = result
            for rank, nbytes in enumerate(sizes_bytes):
                _check_room("Gatherv", rank, nbytes, shares.sizes_bytes[rank])
            shares.store(packed, sizes_bytes)

        return conclude(
            gather(x, root, counts="auto", return_counts=True, async_op=_is_async), _is_async, deal
        )

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, _is_async: bool = False) -> Any:
        x = counts = None
        if root == self._rank:
            shares = Shares.of(sendbuf, False, self._size)
            x, counts = shares.packed(), shares.sizes_bytes
        part = None if x is not None and is_in_place(recvbuf) else block_of(recvbuf, True).part

        def store(share: Any) -> None:
            if part:
                _check_room("Scatterv", root, share.size, part.layout.nbytes)
                part.store(share)

        return conclude(
            self._collectives.Scatterv(x, root, counts=counts, async_op=_is_async), _is_async, store
        )

    def Allgatherv(self, sendbuf: Any, recvbuf: Any, _is_async: bool = False) -> Any:
        shares = Shares.of(recvbuf, True, self._size)
        x = shares.part(self._rank).packed() if is_in_place(sendbuf) else specs.source(sendbuf)
        out, then = shares.staged()
        work = self._collectives.Allgatherv(
            x, out=out, counts=shares.sizes_bytes, async_op=_is_async
        )
        return conclude(work, _is_async, then)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any, _is_async: bool = False) -> Any:
        received = Shares.of(recvbuf, True, self._size)
        sent = received if is_in_place(sendbuf) else Shares.of(sendbuf, False, self._size)
        return _exchange(self._collectives.Alltoallv, sent, received, _is_async)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any, _is_async: bool = False) -> Any:
        received = Shares.of_many_types(recvbuf, True, self._size)
        sent = (
            received if is_in_place(sendbuf) else Shares.of_many_types(sendbuf, False, self._size)
        )
        return _exchange(self._collectives.Alltoallw, sent, received, _is_async)

    Ibarrier, Ibcast = nonblocking(Barrier), nonblocking(Bcast)
    Igather, Igatherv = nonblocking(Gather), nonblocking(Gatherv)
    Iscatter, Iscatterv = nonblocking(Scatter), nonblocking(Scatterv)
    Iallgather, Iallgatherv = nonblocking(Allgather), nonblocking(Allgatherv)
    Ialltoall, Ialltoallv = nonblocking(Alltoall), nonblocking(Alltoallv)
    Ialltoallw = nonblocking(Alltoallw)

    Barrier_init, Bcast_init = persistent(Ibarrier), persistent(Ibcast)
    Gather_init, Gatherv_init = persistent(Igather), persistent(Igatherv)
    Scatter_init, Scatterv_init = persistent(Iscatter), persistent(Iscatterv)
    Allgather_init, Allgatherv_init = persistent(Iallgather), persistent(Iallgatherv)
    Alltoall_init, Alltoallv_init = persistent(Ialltoall), persistent(Ialltoallv)
    Alltoallw_init = persistent(Ialltoallw)


def _exchange(call: Any, sent: Shares, received: Shares, is_async: bool) -> Any:
    out, then = received.staged()
    work = call(
        sent.packed(),
        out=out,
        send_counts=sent.sizes_bytes,
        recv_counts=received.sizes_bytes,
        async_op=is_async,
    )
    return conclude(work, is_async, then)


def _check_room(call: str, sender: int, nbytes: int, room_bytes: int) -> None:
    if nbytes > room_bytes:
        text = f"{call}: rank {sender} sent {nbytes} bytes, and there is room for {room_bytes}"
        raise MpiError(constants.ERR_TRUNCATE, text)
