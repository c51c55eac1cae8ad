"""The collectives whose lengths are known when they are called."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ccl.comm.call import Call, show_counts
from ccl.comm.checks import Sharing, check_out, check_writable, rows_per_rank, sharing_of
from ccl.comm.intake import Array, native_dtype
from ccl.comm.planner import Shape
from ccl.comm.request import Arguments, Operation, Part, Request
from ccl.config import checked_int
from ccl.engine.kernels import Kernel, kernel_for
from ccl.errors import ArgumentError

if TYPE_CHECKING:
    from ccl.comm.core import Core

Rows = tuple[int, ...]


def checked_root(core: "Core", root: object) -> int:
    return checked_int(root, "root", 0, core.size - 1)


def make_part(
    core: "Core",
    call: Call,
    shape: Shape,
    source: Array | None,
    target: Array | None,
    sharing: Sharing = Sharing.APART,
) -> Part:
    if source is None or sharing is not Sharing.SHUFFLED:
        return Part(core.planner.collective(call, shape, source, target), source, target)
    copy = np.empty(source.shape, source.dtype)
    part = make_part(core, call, shape, copy, target)

    def resolve() -> Part:  # Not sooner: the calls that are ahead may still write the source.
        np.copyto(copy, source)
        return part

    return Part(core.planner.deferred(part.plan.call), resolve=resolve)


def _result(args: Arguments, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if args.out is None:
        return args.allocate(shape, dtype)
    check_out(args.out, dtype, shape)
    return args.out


def _kernel(core: "Core", x: Array, op: object, n_terms: int) -> Kernel:
    return kernel_for(native_dtype(x), op, n_terms, core.planner.deterministic)


def _lengths(rows: Rows, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    row_elems = math.prod(row_shape)
    return tuple(n_rows * row_elems for n_rows in rows)


def _shared_shape(rows: Rows, row_shape: tuple[int, ...], n_shares: int) -> dict[str, Any]:
    """The fields of a call on `n_shares` of these shares. Even counts match a call without any."""
    if len(set(rows)) == 1:
        return {"shape": (rows[0] * n_shares, *row_shape)}
    return {"shape": (None, *row_shape), "counts": rows}


# ---- Calls on the whole of x ----


def _reduction(
    core: "Core", args: Arguments, collective: str, root: int | None, n_terms: int
) -> Request:
    x = args.array()
    kernel, dtype = _kernel(core, x, args.op, n_terms), native_dtype(x)
    is_exclusive = collective == "exclusive_scan"
    if is_exclusive and kernel.identity is None:
        raise ArgumentError(
            f"op={kernel.name!r} has no identity to give rank 0 for {dtype}; use exclusive=False"
        )
    if root not in (None, core.rank):
        target, sharing = None, Sharing.APART
    elif args.out is None:
        check_writable(x, "x")
        target, sharing = x, Sharing.ALIGNED
    else:
        check_out(args.out, dtype, x.shape)
        target, sharing = args.out, sharing_of(x, args.out)
    shape = Shape(collective, x.itemsize, x.size, x.size, root or 0, kernel)
    name, form = ("scan", "exclusive=True") if is_exclusive else (collective, "")
    call = Call(name, dtype, x.shape, kernel.name, root, form=form)
    return Request([make_part(core, call, shape, x, target, sharing)], target)


def _all_reduce(core: "Core", args: Arguments) -> Request:
    return _reduction(core, args, "all_reduce", None, core.size)


def _reduce(core: "Core", args: Arguments) -> Request:
    return _reduction(core, args, "reduce", checked_root(core, args.peer), core.size)


def _scan(core: "Core", args: Arguments) -> Request:
    return _reduction(core, args, "scan", None, core.rank + 1)


def _exclusive_scan(core: "Core", args: Arguments) -> Request:
    return _reduction(core, args, "exclusive_scan", None, max(1, core.rank))


def broadcast_part(core: "Core", call: Call, x: Array, root: int) -> Part:
    return make_part(core, call, Shape("broadcast", x.itemsize, x.size, x.size, root), x, x)


def _broadcast(core: "Core", args: Arguments) -> Request:
    x, root = args.array(), checked_root(core, args.peer)
    if root != core.rank:
        check_writable(x, "x")
    call = Call("broadcast", native_dtype(x), x.shape, root=root)
    return Request([broadcast_part(core, call, x, root)], x)


def _barrier(core: "Core", args: Arguments) -> Request:
    return Request([make_part(core, Call("barrier"), Shape("barrier", 1, 0, 0), None, None)])


# ---- Calls with a share for each rank ----


def as_rows(x: Array) -> tuple[int, tuple[int, ...]]:
    """How many rows x gives to a gather, and their shape."""
    return (len(x), x.shape[1:]) if x.ndim else (1, ())


def gather_part(
    core: "Core", call: Call, x: Array, target: Array | None, rows: Rows, root: int | None
) -> Part:
    """For a gather, or with no root an all_gather."""
    lengths = _lengths(rows, as_rows(x)[1])
    collective = "all_gather" if root is None else "gather"
    shape = Shape(collective, x.itemsize, (x.size,), lengths, root or 0)
    sharing = sharing_of(x, target, first_elem=sum(lengths[: core.rank]))
    return make_part(core, call, shape, x, target, sharing)


def known_gather(core: "Core", args: Arguments, rows: Rows, root: int | None) -> Request:
    x = args.array()
    dtype, (n_rows, row_shape) = native_dtype(x), as_rows(x)
    if rows[core.rank] != n_rows:
        raise ArgumentError(
            f"counts={show_counts(rows)} give this rank {rows[core.rank]} rows, but x has {n_rows}"
        )
    gets_result = root is None or root == core.rank
    target = _result(args, dtype, (sum(rows), *row_shape)) if gets_result else None
    name = "all_gather" if root is None else "gather"
    call = Call(name, dtype, root=root, **_shared_shape(rows, row_shape, 1))
    return Request([gather_part(core, call, x, target, rows, root)], target)


def _reduce_scatter(core: "Core", args: Arguments) -> Request:
    x = args.array()
    kernel, dtype = _kernel(core, x, args.op, core.size), native_dtype(x)
    rows = rows_per_rank(x, args.detail, "counts", core.size)
    target = _result(args, dtype, (rows[core.rank], *x.shape[1:]))
    shape = Shape(
        "reduce_scatter", x.itemsize, _lengths(rows, x.shape[1:]), (target.size,), 0, kernel
    )
    call = Call(
        "reduce_scatter", dtype, op=kernel.name, **_shared_shape(rows, x.shape[1:], core.size)
    )
    return Request([make_part(core, call, shape, x, target, sharing_of(x, args.out))], target)


def scatter_part(
    core: "Core", call: Call, x: Array | None, target: Array, lengths: tuple[int, ...], root: int
) -> Part:
    shape = Shape("scatter", target.itemsize, lengths, (target.size,), root)
    return make_part(core, call, shape, x, target, sharing_of(x, target))


def all_to_all_part(
    core: "Core", call: Call, x: Array, target: Array, sent: Rows, received: Rows
) -> Part:
    sharing = sharing_of(x, target)
    # In place, chunk i is sent from where chunk i arrives. If lengths differ, it is not.
    if sharing is Sharing.ALIGNED and sent != received:
        sharing = Sharing.SHUFFLED
    shape = Shape(
        "all_to_all",
        x.itemsize,
        _lengths(sent, x.shape[1:]),
        _lengths(received, x.shape[1:]),
        is_ragged_exchange=call.shape[0] is None,
        input_is_overwritten=sharing is Sharing.ALIGNED,
    )
    return make_part(core, call, shape, x, target, sharing)


def known_all_to_all(core: "Core", args: Arguments, sent: Rows, received: Rows | None) -> Request:
    """With no `received`, every share is the same size."""
    x = args.array()
    dtype = native_dtype(x)
    if received is None:
        call, received = Call("all_to_all", dtype, x.shape), sent
    elif sent[core.rank] != received[core.rank]:
        raise ArgumentError(
            f"send_counts[{core.rank}]={sent[core.rank]} and recv_counts[{core.rank}]="
            f"{received[core.rank]} are both what this rank sends itself; make them equal"
        )
    else:
        remark = f"send_counts={show_counts(sent)}, recv_counts={show_counts(received)}"
        call = Call("all_to_all", dtype, (None, *x.shape[1:]), remark=remark)
    target = _result(args, dtype, (sum(received), *x.shape[1:]))
    return Request([all_to_all_part(core, call, x, target, sent, received)], target)


ALL_REDUCE = Operation("all_reduce", _all_reduce, in_place=True, reduces=True)
REDUCE = Operation("reduce", _reduce, in_place=True, reduces=True)
SCAN = Operation("scan", _scan, in_place=True, reduces=True)
EXCLUSIVE_SCAN = Operation("scan", _exclusive_scan, in_place=True, reduces=True)
BROADCAST = Operation("broadcast", _broadcast, in_place=True)
BARRIER = Operation("barrier", _barrier)
REDUCE_SCATTER = Operation("reduce_scatter", _reduce_scatter, reduces=True)
