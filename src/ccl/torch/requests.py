"""Turns the arguments of each of torch's collectives into calls on a communicator.

Nothing here sends. Torch checks almost nothing, so these functions raise ArgumentError for what the
communicator will not see: the lengths of lists, and the tensors that go through a staging array.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ccl.comm.calls.checks import check_apart, check_writable
from ccl.comm.calls.kinds import Array
from ccl.comm.communicator import Communicator
from ccl.engine._engine import view_of
from ccl.engine.ops import OpLike, premul_sum
from ccl.errors import ArgumentError
from ccl.torch.forms import Options, tensors_in

Lists: TypeAlias = Sequence[Sequence[Tensor]]
Finish: TypeAlias = Callable[..., object]
Request: TypeAlias = tuple[Sequence[Callable[..., Any]], Finish | None]
"""Calls that lack only `timeout` and `async_op`, and what must then be done with their results."""

_T = TypeVar("_T")

_OPS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}


def only(items: Sequence[_T]) -> _T:
    """Torch passes lists where a process once drove several devices."""
    if len(items) != 1:
        raise ArgumentError(
            f"got a list of {len(items)}, expected one item in it; make a call for each, or use "
            "the coalesced form"
        )
    return items[0]


def view(tensor: Tensor) -> Array:
    """The elements in place: as one axis if they are contiguous, else in the tensor's shape."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"an argument is a {type(tensor).__name__}, expected a tensor")
    array = view_of(tensor, "an argument")
    return array.ravel() if array.ndim != 1 and array.flags.c_contiguous else array


def flat(tensor: Tensor) -> Array:
    """The elements as one axis, to be read. Torch asks ranks to agree on sizes, not on shapes."""
    array = view(tensor)
    return array if array.ndim == 1 else array.reshape(-1)


def _op(opts: Options) -> OpLike:
    op: Any = opts.reduceOp
    if name := _OPS.get(hash(op)):  # The same as `op.op.value`, and quicker.
        return name
    if op.op != ReduceOp.PREMUL_SUM:
        raise ArgumentError(f"op={op.op}, expected a reduction such as ReduceOp.SUM")
    return premul_sum(op.__getstate__()[1])  # Older releases have no `factor`.


# ---- Calls on one tensor ----


def all_reduce(comm: Communicator, tensors: Sequence[Tensor], opts: Options) -> Request:
    tensor, op = only(tensors), _op(opts)
    if getattr(tensor, "is_sparse", False):
        return _all_reduce_sparse(comm, tensor, op)
    if (array := view(tensor)).ndim == 1:
        return [partial(comm.all_reduce, array, op)], None
    return [partial(comm.all_reduce, array.flatten(), op, out=array)], None


def _all_reduce_sparse(comm: Communicator, tensor: Tensor, op: OpLike) -> Request:
    if op not in ("sum", "avg"):
        raise ArgumentError(f"op={op!r} on a sparse tensor; use SUM or AVG, or a dense tensor")
    mine = tensor.detach().coalesce()

    def finish(_: Array, indices: Tensor, values: Tensor) -> None:
        total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False)
        total = total.coalesce()
        if op == "avg":
            total = total.div(comm.size, rounding_mode=None if _is_inexact(values) else "trunc")
        with torch.no_grad():
            tensor.copy_(total)

    return [
        partial(comm.all_reduce, np.empty((0, *tensor.shape), np.uint8)),  # Compares the shapes.
        partial(comm.all_gather, mine.indices().T.clone(), counts="auto"),
        partial(comm.all_gather, mine.values().clone(), counts="auto"),
    ], finish


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def reduce(comm: Communicator, tensors: Sequence[Tensor], opts: Options) -> Request:
    array, op, root = view(only(tensors)), _op(opts), opts.rootRank
    if array.ndim == 1:
        return [partial(comm.reduce, array, op, root)], None
    out = array if root == comm.rank else None
    return [partial(comm.reduce, array.flatten(), op, root, out=out)], None


def broadcast(comm: Communicator, tensors: Sequence[Tensor], opts: Options) -> Request:
    root = opts.rootRank
    array = view(only(tensors))
    if array.ndim == 1:
        return [partial(comm.broadcast, array, root)], None
    if root == comm.rank:
        return [partial(comm.broadcast, array.flatten(), root)], None
    staged, finish = _staged([array], array.dtype)
    return [partial(comm.broadcast, staged, root)], finish


def barrier(comm: Communicator, opts: Options) -> Request:
    return [comm.barrier], None


# ---- Calls on tensors that hold every rank's share ----


def all_gather_single(comm: Communicator, out: Tensor, x: Tensor, opts: Options) -> Request:
    return [partial(comm.all_gather, flat(x), out=view(out))], None


def gather_single(comm: Communicator, out: Tensor, x: Tensor, opts: Options) -> Request:
    root = opts.rootRank
    return [partial(comm.gather, flat(x), root, out=view(out) if root == comm.rank else None)], None


def reduce_scatter_single(comm: Communicator, out: Tensor, x: Tensor, opts: Options) -> Request:
    source, target, finish = flat(x), view(out), None
    if np.may_share_memory(source, target):  # NCCL's in-place form.
        target, finish = _staged([target], target.dtype)
    return [partial(comm.reduce_scatter, source, _op(opts), out=target)], finish


def all_to_all_single(
    comm: Communicator,
    out: Tensor,
    x: Tensor,
    out_rows: Sequence[int],
    x_rows: Sequence[int],
    opts: Options,
) -> Request:
    sent, received = _split(comm, x, x_rows, "input"), _split(comm, out, out_rows, "output")
    call = partial(comm.all_to_all, flat(x), out=view(out))
    if x_rows or out_rows:
        call = partial(call, send_counts=sent, recv_counts=received)
    return [call], None


def _split(comm: Communicator, tensor: Tensor, rows: Sequence[int], what: str) -> list[int]:
    """The elements in each rank's share of the tensor's first axis."""
    n_rows = tensor.shape[0] if tensor.ndim else 1
    shares = rows or [n_rows // comm.size] * comm.size
    if len(shares) != comm.size or sum(shares) != n_rows:
        raise ArgumentError(
            f"{what}_split_sizes={list(rows) or None} does not cut the {what}'s {n_rows} rows into "
            f"{comm.size} shares; pass one size for each rank, adding up to {n_rows}"
        )
    return [share * math.prod(tensor.shape[1:]) for share in shares]


# ---- Calls on a list with a tensor for each rank ----


def all_gather(comm: Communicator, outs: Lists, xs: Sequence[Tensor], opts: Options) -> Request:
    source, targets = flat(only(xs)), _shares(comm, only(outs), "output")
    staged, finish = _staged(targets, source.dtype)
    return [partial(comm.all_gather, source, out=staged, counts=_uneven(targets))], finish


def gather(comm: Communicator, outs: Lists, xs: Sequence[Tensor], opts: Options) -> Request:
    root = opts.rootRank
    source = flat(only(xs))
    if root != comm.rank:
        return [partial(comm.gather, source, root)], None
    staged, finish = _staged(_equal_shares(comm, only(outs), "output", source), source.dtype)
    return [partial(comm.gather, source, root, out=staged)], finish


def scatter(comm: Communicator, outs: Sequence[Tensor], xs: Lists, opts: Options) -> Request:
    root = opts.rootRank
    source, target = None, view(only(outs))
    if root == comm.rank:
        source = _joined(_equal_shares(comm, only(xs), "input", target), target.dtype)
    return [partial(comm.scatter, source, root, out=target)], None


def reduce_scatter(comm: Communicator, outs: Sequence[Tensor], xs: Lists, opts: Options) -> Request:
    sources, target = _shares(comm, only(xs), "input"), view(only(outs))
    source, counts = _joined(sources, target.dtype), _uneven(sources)
    return [partial(comm.reduce_scatter, source, _op(opts), out=target, counts=counts)], None


def all_to_all(
    comm: Communicator, outs: Sequence[Tensor], xs: Sequence[Tensor], opts: Options
) -> Request:
    sources, targets = _shares(comm, xs, "input"), _shares(comm, outs, "output")
    source = _joined(sources, sources[0].dtype)
    staged, finish = _staged(targets, source.dtype)
    sent, received = _sizes(sources), _sizes(targets)
    call = partial(comm.all_to_all, source, out=staged, send_counts=sent, recv_counts=received)
    return [call], finish


# ---- Several calls at once ----


def all_reduce_coalesced(comm: Communicator, tensors: Sequence[Tensor], opts: Options) -> Request:
    return _coalesced(tensors, [all_reduce(comm, [tensor], opts) for tensor in tensors])


def all_gather_coalesced(
    comm: Communicator, outs_by_rank: Lists, xs: Sequence[Tensor], opts: Options
) -> Request:
    parts = [all_gather(comm, [outs], [x], opts) for *outs, x in _paired(*outs_by_rank, xs)]
    return _coalesced(list(tensors_in(outs_by_rank)), parts)


def all_gather_single_coalesced(
    comm: Communicator, outs: Sequence[Tensor], xs: Sequence[Tensor], opts: Options
) -> Request:
    return _coalesced(outs, [all_gather_single(comm, out, x, opts) for out, x in _paired(outs, xs)])


def reduce_scatter_single_coalesced(
    comm: Communicator, outs: Sequence[Tensor], xs: Sequence[Tensor], opts: Options
) -> Request:
    parts = [reduce_scatter_single(comm, out, x, opts) for out, x in _paired(outs, xs)]
    return _coalesced(outs, parts)


def _paired(*lists: Sequence[Tensor]) -> Iterable[tuple[Tensor, ...]]:
    if len(lengths := {len(each) for each in lists}) > 1:
        raise ArgumentError(
            f"got lists of {sorted(lengths)} tensors; pass an output for each input"
        )
    return zip(*lists, strict=True)


def _coalesced(outputs: Sequence[Tensor], parts: Sequence[Request]) -> Request:
    check_apart([view(output) for output in outputs if not output.is_sparse])

    def finish_each(*results: object) -> None:
        remaining = iter(results)
        for calls, finish in parts:
            own = [next(remaining) for _ in calls]
            if finish:
                finish(*own)

    has_finish = any(finish for _, finish in parts)
    return [call for calls, _ in parts for call in calls], finish_each if has_finish else None


# ---- Lists of tensors ----


def _shares(comm: Communicator, tensors: Sequence[Tensor], what: str) -> list[Array]:
    if len(tensors) != comm.size:
        raise ArgumentError(
            f"the {what} list has {len(tensors)} tensors, expected {comm.size}: one for each rank"
        )
    return [view(tensor) for tensor in tensors]


def _equal_shares(
    comm: Communicator, tensors: Sequence[Tensor], what: str, mine: Array
) -> list[Array]:
    shares = _shares(comm, tensors, what)
    if set(_sizes(shares)) != {mine.size}:
        raise ArgumentError(
            f"the {what} list has tensors of {_sizes(shares)} elements, expected {mine.size} each; "
            "pad them, or use all_to_all"
        )
    return shares


def _sizes(arrays: Sequence[Array]) -> list[int]:
    return [array.size for array in arrays]


def _uneven(arrays: Sequence[Array]) -> list[int] | None:
    sizes = _sizes(arrays)
    return sizes if len(set(sizes)) > 1 else None


def _check_dtypes(arrays: Sequence[Array], dtype: np.dtype[Any]) -> None:
    for array in arrays:
        if array.dtype != dtype:
            raise ArgumentError(f"got tensors of {array.dtype} and {dtype}; pass one dtype")


def _joined(arrays: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    _check_dtypes(arrays, dtype)
    return np.concatenate(arrays, axis=None)


def _staged(targets: Sequence[Array], dtype: np.dtype[Any]) -> tuple[Array, Finish]:
    """An array for a result to arrive in, and the step that deals it out to the targets."""
    _check_dtypes(targets, dtype)
    for target in targets:
        check_writable(target, "an output")
    check_apart(targets)
    staged = np.empty(sum(_sizes(targets)), dtype)

    def deal(_: object) -> None:
        start = 0
        for target in targets:
            target[...] = staged[start : start + target.size].reshape(target.shape)
            start += target.size

    return staged, deal
