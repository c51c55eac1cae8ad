"""Turns the arguments of each of torch's collectives into calls on a communicator.

Nothing here sends. Torch checks almost nothing, so these functions raise ArgumentError for what the
communicator will not see: the lengths of lists, and the tensors that go through a staging array.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ccl.comm.calls.checks import check_writable
from ccl.comm.calls.kinds import Array
from ccl.comm.communicator import Communicator
from ccl.engine._engine import view_of
from ccl.engine.ops import OpLike, premul_sum
from ccl.errors import ArgumentError

Finish: TypeAlias = Callable[..., object]
Request: TypeAlias = tuple[Sequence[Callable[..., Any]], Finish | None]
"""Calls that lack only `timeout` and `async_op`, and what must then be done with their results."""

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


def _op(op: Any) -> OpLike:
    if name := _OPS.get(op.op.value):
        return name
    if op.op != ReduceOp.PREMUL_SUM:
        raise ArgumentError(f"op={op.op}, expected a reduction such as ReduceOp.SUM")
    return premul_sum(op.factor)


# ---- Calls on one tensor ----


def _reduction(call: Callable[..., Any], tensor: Tensor, *args: object) -> Request:
    array = view(tensor)
    if array.ndim == 1:
        return [partial(call, array, *args)], None
    return [partial(call, array.flatten(), *args, out=array)], None


def all_reduce(comm: Communicator, tensor: Tensor, op: ReduceOp) -> Request:
    if tensor.is_sparse:
        return _all_reduce_sparse(comm, tensor, _op(op))
    return _reduction(comm.all_reduce, tensor, _op(op))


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


def reduce(comm: Communicator, tensor: Tensor, op: ReduceOp, root: int) -> Request:
    if root != comm.rank:
        return [partial(comm.reduce, flat(tensor), _op(op), root)], None
    return _reduction(comm.reduce, tensor, _op(op), root)


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> Request:
    array = view(tensor)
    if array.ndim == 1:
        return [partial(comm.broadcast, array, root)], None
    if root == comm.rank:
        return [partial(comm.broadcast, array.flatten(), root)], None
    staged, finish = _staged([array], array.dtype)
    return [partial(comm.broadcast, staged, root)], finish


def barrier(comm: Communicator) -> Request:
    return [comm.barrier], None


# ---- Calls on tensors that hold every rank's share ----


def all_gather_single(comm: Communicator, out: Tensor, x: Tensor) -> Request:
    return [partial(comm.all_gather, flat(x), out=view(out))], None


def reduce_scatter_single(comm: Communicator, out: Tensor, x: Tensor, op: ReduceOp) -> Request:
    source, target, finish = flat(x), view(out), None
    if np.may_share_memory(source, target):  # NCCL's in-place form.
        target, finish = _staged([target], target.dtype)
    return [partial(comm.reduce_scatter, source, _op(op), out=target)], finish


def all_to_all_single(
    comm: Communicator, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int]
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


def all_gather(comm: Communicator, outs: Sequence[Tensor], x: Tensor) -> Request:
    source, targets = flat(x), _shares(comm, outs, "output")
    staged, finish = _staged(targets, source.dtype)
    return [partial(comm.all_gather, source, out=staged, counts=_uneven(targets))], finish


def gather(comm: Communicator, outs: Sequence[Tensor], x: Tensor, root: int) -> Request:
    source = flat(x)
    if root != comm.rank:
        return [partial(comm.gather, source, root)], None
    staged, finish = _staged(_equal_shares(comm, outs, "output", source), source.dtype)
    return [partial(comm.gather, source, root, out=staged)], finish


def scatter(comm: Communicator, out: Tensor, xs: Sequence[Tensor], root: int) -> Request:
    source, target = None, view(out)
    if root == comm.rank:
        source = _joined(_equal_shares(comm, xs, "input", target), target.dtype)
    return [partial(comm.scatter, source, root, out=target)], None


def reduce_scatter(comm: Communicator, out: Tensor, xs: Sequence[Tensor], op: ReduceOp) -> Request:
    sources, target = _shares(comm, xs, "input"), view(out)
    source, counts = _joined(sources, target.dtype), _uneven(sources)
    return [partial(comm.reduce_scatter, source, _op(op), out=target, counts=counts)], None


def all_to_all(comm: Communicator, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> Request:
    sources, targets = _shares(comm, xs, "input"), _shares(comm, outs, "output")
    source = _joined(sources, sources[0].dtype)
    staged, finish = _staged(targets, source.dtype)
    sent, received = _sizes(sources), _sizes(targets)
    call = partial(comm.all_to_all, source, out=staged, send_counts=sent, recv_counts=received)
    return [call], finish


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
    staged = np.empty(sum(_sizes(targets)), dtype)

    def deal(_: object) -> None:
        start = 0
        for target in targets:
            target[...] = staged[start : start + target.size].reshape(target.shape)
            start += target.size

    return staged, deal
