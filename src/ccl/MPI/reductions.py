"""The collectives that reduce buffers.

The engine reduces numbers with the ops that it has. For any other op or datatype, the terms are
gathered, and combined in the order of the ranks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ccl.MPI.context import CommHandle
from ccl.MPI.layouts import Array
from ccl.MPI.memory import IN_PLACE
from ccl.MPI.ops import SUM, Op, check_alike
from ccl.MPI.requests import conclude, nonblocking, persistent
from ccl.MPI.specs import Block, block_of, is_in_place, numbers, whole_array


class Reductions(CommHandle):
    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, _is_async: bool = False) -> Any:
        out = recvbuf if type(recvbuf) is ndarray else whole_array(recvbuf)
        if out is not None and (name := op._plain_op):
            if sendbuf is IN_PLACE:
                work = self._collectives.Allreduce(out, name, async_op=_is_async)
                return conclude(work, True, None) if _is_async else None
            if (x := sendbuf if type(sendbuf) is ndarray else whole_array(sendbuf)) is not None:
                work = self._collectives.Allreduce(x, name, out=out, async_op=_is_async)
                return conclude(work, True, None) if _is_async else None
        calls = self._collectives.Allreduce, self._collectives.Allreduce_terms
        return self._reduce(calls, *_blocks(sendbuf, recvbuf), op, self._size, _is_async)

    def Reduce(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, _is_async: bool = False
    ) -> Any:
        is_root, call = root == self._rank, self._collectives.Reduce
        x, out = whole_array(sendbuf), whole_array(recvbuf) if is_root else None
        if x is not None and (out is not None or not is_root) and (name := op._plain_op):
            return conclude(call(x, name, root, out=out, async_op=_is_async), _is_async, None)
        sent, received = _blocks(sendbuf, recvbuf) if is_root else (block_of(sendbuf, False), None)
        calls = partial(call, root=root), partial(self._collectives.Reduce_terms, root=root)
        return self._reduce(calls, sent, received, op, self._size, _is_async)

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, _is_async: bool = False) -> Any:
        calls = self._collectives.Scan, self._collectives.Scan_terms
        return self._reduce(calls, *_blocks(sendbuf, recvbuf), op, self._rank + 1, _is_async)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, _is_async: bool = False) -> Any:
        """Rank 0's buffer stays as it is."""
        sent, received = _blocks(sendbuf, recvbuf)
        calls = partial(self._collectives.Scan, exclusive=True), self._collectives.Exscan_terms
        return self._reduce(
            calls, sent, received if self._rank else None, op, self._rank, _is_async
        )

    def Reduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, _is_async: bool = False
    ) -> Any:
        x, out = whole_array(sendbuf, self._size), whole_array(recvbuf)
        if x is not None and out is not None and (name := op._plain_op):
            work = self._collectives.Reduce_scatter(x, name, out=out, async_op=_is_async)
            return conclude(work, _is_async, None)
        sent = block_of(recvbuf if is_in_place(sendbuf) else sendbuf, False, self._size)
        received = sent if is_in_place(sendbuf) else block_of(recvbuf, True)
        counts = [sent.count // self._size] * self._size
        return self._reduce_shares(sent, received, counts, op, _is_async)

    def Reduce_scatter(
        self,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Sequence[int] | None = None,
        op: Op = SUM,
        _is_async: bool = False,
    ) -> Any:
        received = block_of(recvbuf, True)
        sent = received if is_in_place(sendbuf) else block_of(sendbuf, False)
        if recvcounts is None:
            recvcounts = self._collectives.allgather(received.count)
        return self._reduce_shares(sent, received, numbers(recvcounts, self._size), op, _is_async)

    def _reduce_shares(
        self, sent: Block, received: Block, counts: list[int], op: Op, is_async: bool
    ) -> Any:
        """In place, the share goes to the start of the buffer."""
        own = counts[self._rank]
        check_alike(sent, received._replace(count=sum(counts)))
        if received is not sent:
            check_alike(sent._replace(count=own), received)
        each_bytes = sent.datatype._map.layout.nbytes
        first_byte = sum(counts[: self._rank]) * each_bytes

        def call(x: Array, name: str, out: object, async_op: bool) -> Any:
            elements = [count * each_bytes // x.itemsize for count in counts]
            return self._collectives.Reduce_scatter(x, name, counts=elements, async_op=async_op)

        share = slice(first_byte, first_byte + own * each_bytes)
        calls = call, self._collectives.Reduce_scatter_terms
        return self._reduce(calls, sent, received, op, self._size, is_async, share)

    def _reduce(
        self,
        calls: tuple[Callable[..., Any], Callable[..., Any]],
        sent: Block,
        received: Block | None,
        op: Op,
        n_terms: int,
        is_async: bool,
        share: slice | None = None,
    ) -> Any:
        """The result is that of the first `n_terms` ranks, or that share of its bytes."""
        call, gather_terms = calls
        rule, element, x = op._live(), sent.datatype._map.element, sent.part.packed()
        if not (rule.engine_op and element is not None and element.kind in "biufc"):

            def fold(gathered: Any) -> None:
                if received:
                    terms = gathered.reshape(self._size, x.size)[:n_terms]
                    received.part.store(
                        op._fold(terms, sent.count, sent.datatype)[share or slice(None)]
                    )

            return conclude(gather_terms(x, async_op=is_async), is_async, fold)
        x = (x.view(element) != 0).astype(element) if rule.is_logical else x.view(element)
        is_direct = received and received.part.layout.is_dense and not share
        out = received.part.packed().view(element) if received and is_direct else np.empty_like(x)

        def store(result: Any) -> None:
            if received and not is_direct:
                received.part.store(result.view(np.uint8))

        return conclude(call(x, rule.engine_op, out=out, async_op=is_async), is_async, store)

    Iallreduce, Ireduce = nonblocking(Allreduce), nonblocking(Reduce)
    Iscan, Iexscan = nonblocking(Scan), nonblocking(Exscan)
    Ireduce_scatter = nonblocking(Reduce_scatter)
    Ireduce_scatter_block = nonblocking(Reduce_scatter_block)

    Allreduce_init, Reduce_init = persistent(Iallreduce), persistent(Ireduce)
    Scan_init, Exscan_init = persistent(Iscan), persistent(Iexscan)
    Reduce_scatter_init = persistent(Ireduce_scatter)
    Reduce_scatter_block_init = persistent(Ireduce_scatter_block)


def _blocks(sendbuf: Any, recvbuf: Any) -> tuple[Block, Block]:
    received = block_of(recvbuf, True)
    check_alike(sent := received if is_in_place(sendbuf) else block_of(sendbuf, False), received)
    return sent, received
