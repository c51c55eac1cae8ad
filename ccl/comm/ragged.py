"""Gathers, scatters and exchanges, whose lengths may have to travel before their data.

Such a call is several runs, submitted together so that it keeps one place among the caller's
calls. The later ones are deferred: each is planned when those before it have finished.
"""

import math
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ccl.comm import collectives
from ccl.comm.call import Call, show_counts
from ccl.comm.checks import (
    Sharing,
    check_out,
    check_writable,
    checked_counts,
    rows_per_rank,
    sharing_of,
)
from ccl.comm.collectives import Rows, as_rows, checked_root
from ccl.comm.intake import Array, as_kind, kind_of, native_dtype
from ccl.comm.request import Arguments, Counted, Head, Operation, Part, Request
from ccl.errors import ArgumentError

if TYPE_CHECKING:
    from ccl.comm.core import Core


class Counts(NamedTuple):
    """The arguments of a call that bear on its lengths."""

    given: Any
    received: Any = None
    are_returned: bool = False


_NO_COUNTS = Counts(None)


def deferred(core: "Core", call: Call, resolve: Callable[[], Part]) -> Part:
    def resolve_fully() -> Part:
        part = resolve()
        return part.resolve() if part.resolve else part

    return Part(core.planner.deferred(call), resolve=resolve_fully)


def all_gather_counts(core: "Core", call: Call, count: int) -> tuple[Part, Array]:
    """A run that gathers one number from every rank, and the array that it fills."""
    counts = np.empty(core.size, np.int64)
    mine, ones = np.array([count], np.int64), (1,) * core.size
    return collectives.gather_part(core, call, mine, counts, ones, None), counts


def broadcast_bytes(
    core: "Core", call: Call, data: bytes | None, root: int
) -> tuple[list[Part], Callable[[], Array]]:
    """The runs that bring the root's bytes to every rank, and how to get them afterwards."""
    payload = np.frombuffer(data or b"", np.uint8)
    length = np.array(payload.size, np.int64)

    def resolve() -> Part:
        nonlocal payload
        if core.rank != root:
            payload = np.empty(int(length), np.uint8)
        return collectives.broadcast_part(core, call, payload, root)

    first = collectives.broadcast_part(core, call, length, root)
    return [first, deferred(core, call, resolve)], lambda: payload


class _LateResult:
    """The result of a call whose number of rows is not known when it is made."""

    def __init__(self, args: Arguments, x: Array) -> None:
        self.value: Array | Head | None = None
        self._args, self._dtype, self._row_shape = args, native_dtype(x), as_rows(x)[1]
        if args.out is not None:
            check_out(args.out, self._dtype, None)

    def make(self, rows: Rows) -> Array:
        out, shape = self._args.out, (sum(rows), *self._row_shape)
        n_elems = math.prod(shape)
        if out is None or out.size == n_elems > 0 or out.shape == shape:
            self.value = self._args.allocate(shape, self._dtype) if out is None else out
            return self.value
        step_elems = math.prod(out.shape[1:])
        length, rest = divmod(n_elems, step_elems) if step_elems else (shape[0], 0)
        if rest or not out.ndim or out.size < n_elems:
            raise ArgumentError(
                f"out has shape {out.shape}, but the ranks sent {show_counts(rows)} rows, for a "
                f"result of shape {shape}; pass an out with enough rows, or none"
            )
        self.value = Head(length)
        return out[:length]


def _counted(request: Request, counts: Counts, rows: Callable[[], Rows]) -> Request:
    if not counts.are_returned:
        return request
    finish = request.finish or (lambda _: request.result)
    return request._replace(finish=lambda runs: Counted(finish(runs), list(rows())))


def _gather_to(core: "Core", args: Arguments, root: int | None) -> Request:
    x, counts = args.array(), args.detail or _NO_COUNTS
    n_rows, row_shape = as_rows(x)
    if not (isinstance(counts.given, str) and counts.given.strip().lower() == "auto"):
        even = (n_rows,) * core.size
        rows = even if counts.given is None else checked_counts(counts.given, "counts", core.size)
        return _counted(collectives.known_gather(core, args, rows, root), counts, lambda: rows)

    name = "all_gather" if root is None else "gather"
    call = Call(name, native_dtype(x), (None, *row_shape), root=root, form="counts='auto'")
    result = _LateResult(args, x) if root is None or root == core.rank else None
    first, gathered = all_gather_counts(core, call, n_rows)

    def resolve() -> Part:
        rows = tuple(gathered.tolist())
        target = result.make(rows) if result else None
        return collectives.gather_part(core, call, x, target, rows, root)

    request = Request(
        [first, deferred(core, call, resolve)], finish=lambda _: result and result.value
    )
    return _counted(request, counts, lambda: tuple(gathered.tolist()))


def _all_gather(core: "Core", args: Arguments) -> Request:
    return _gather_to(core, args, None)


def _gather(core: "Core", args: Arguments) -> Request:
    return _gather_to(core, args, checked_root(core, args.peer))


def _all_to_all(core: "Core", args: Arguments) -> Request:
    x, counts = args.array(), args.detail or _NO_COUNTS
    sent = rows_per_rank(x, counts.given, "send_counts", core.size)
    if counts.given is None or counts.received is not None:
        received = None
        if counts.received is not None:
            received = checked_counts(counts.received, "recv_counts", core.size)
        request = collectives.known_all_to_all(core, args, sent, received)
        return _counted(request, counts, lambda: received or sent)

    call = Call("all_to_all", native_dtype(x), (None, *x.shape[1:]), form="recv_counts=None")
    result, arrived, ones = _LateResult(args, x), np.empty(core.size, np.int64), (1,) * core.size
    is_in_place = sharing_of(x, args.out) is not Sharing.APART
    first = collectives.all_to_all_part(core, call, np.array(sent, np.int64), arrived, ones, ones)

    def resolve() -> Part:
        rows = tuple(arrived.tolist())
        source = x.copy() if is_in_place else x  # The result may fill only some of it.
        return collectives.all_to_all_part(core, call, source, result.make(rows), sent, rows)

    request = Request([first, deferred(core, call, resolve)], finish=lambda _: result.value)
    return _counted(request, counts, lambda: tuple(arrived.tolist()))


def _scatter(core: "Core", args: Arguments) -> Request:
    root, out = checked_root(core, args.peer), args.out
    x = args.array() if root == core.rank else None
    rows = None
    if x is not None:
        rows = rows_per_rank(x, args.detail, "counts", core.size)
    elif args.detail is not None:
        rows = checked_counts(args.detail, "counts", core.size)
    if out is None:
        return _scatter_with_shape(core, args, x, rows, root)

    if x is not None and rows is not None:
        check_out(out, native_dtype(x), (rows[root], *x.shape[1:]))
        sharing_of(x, out)  # Refuses a partial overlap now, while nothing has been sent.
    else:
        check_writable(out, "out")
    if rows is None or len(set(rows)) == 1:
        call = Call("scatter", native_dtype(out), (out.size * core.size,), root=root)
        part = collectives.scatter_part(core, call, x, out, (out.size,) * core.size, root)
        return Request([part], out)

    # A rank with no rows cannot tell how long one is, and may have to pass others' on.
    call = Call("scatter", native_dtype(out), (None,), root=root, counts=rows)
    row_elems = np.array(0 if x is None else math.prod(x.shape[1:]), np.int64)

    def resolve() -> Part:
        lengths = tuple(n_rows * int(row_elems) for n_rows in rows)
        check_out(out, native_dtype(out), (lengths[core.rank],))
        return collectives.scatter_part(core, call, x, out, lengths, root)

    first = collectives.broadcast_part(core, call, row_elems, root)
    return Request([first, deferred(core, call, resolve)], out)


def _scatter_with_shape(
    core: "Core", args: Arguments, x: Array | None, given_rows: Rows | None, root: int
) -> Request:
    call = Call("scatter", root=root, form="out=None")
    kind, description = kind_of(args.original_x), None
    if x is not None:
        description = pickle.dumps((kind, native_dtype(x), x.shape[1:], given_rows))
    parts, described = broadcast_bytes(core, call, description, root)
    share: Array

    def resolve() -> Part:
        nonlocal kind, share
        kind, dtype, row_shape, rows = pickle.loads(described().data)
        if given_rows not in (None, rows):
            raise ArgumentError(f"counts={list(given_rows or ())}, but the root has {list(rows)}")
        share = args.allocate((rows[core.rank], *row_shape), dtype)
        lengths = tuple(n_rows * math.prod(row_shape) for n_rows in rows)
        return collectives.scatter_part(core, call, x, share, lengths, root)

    def finish(_: object) -> object:
        return share if x is not None else as_kind(share, kind, core.device)

    return Request([*parts, deferred(core, call, resolve)], finish=finish)


ALL_GATHER = Operation("all_gather", _all_gather)
GATHER = Operation("gather", _gather)
ALL_TO_ALL = Operation("all_to_all", _all_to_all)
SCATTER = Operation("scatter", _scatter)
