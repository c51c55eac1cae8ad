"""What each benchmark calls, on which parts of its buffers, and what must come of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ccl
from ccl.comm.calls.kinds import Array
from ccl.engine.ops import OpLike
from ccl.tools.bench.values import Values


class Setting(NamedTuple):
    """One rank's view of one row of the table."""

    comm: ccl.Communicator
    rank: int
    nranks: int
    n_elems: int
    """The `count` column: the length of the buffer, or of one rank's share of it."""
    op: OpLike
    root: int
    in_place: bool


Call = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Workload:
    bind: Callable[[Setting, Any, Any], Call]
    """The call on an input and an output. In place, the input is the output or a part of it."""
    expected: Callable[[Setting, Values], Array | None]
    """None if this rank gets no result."""
    bus_factor: Callable[[int], float] = lambda nranks: 1.0
    """Bus bandwidth over algorithm bandwidth."""
    input_has_shares: bool = False
    output_has_shares: bool = False
    reduces: bool = False
    is_rooted: bool = False

    def n_shares(self, nranks: int) -> int:
        return nranks if self.input_has_shares or self.output_has_shares else 1


def _all_but_own(nranks: int) -> float:
    return (nranks - 1) / nranks


def _all_reduce(s: Setting, x: Any, out: Any) -> Call:
    call, op, out = s.comm.all_reduce, s.op, None if s.in_place else out
    return lambda: call(x, op, out=out)


def _reduce(s: Setting, x: Any, out: Any) -> Call:
    out = None if s.in_place or s.rank != s.root else out
    return lambda: s.comm.reduce(x, s.op, s.root, out=out)


def _scan(s: Setting, x: Any, out: Any) -> Call:
    return lambda: s.comm.scan(x, s.op, out=None if s.in_place else out)


def _broadcast(s: Setting, x: Any, out: Any) -> Call:
    def copy_and_broadcast() -> None:
        out[...] = x  # As NCCL's does, given two buffers.
        s.comm.broadcast(out, s.root)

    if s.in_place or s.rank != s.root:
        return lambda: s.comm.broadcast(out, s.root)
    return copy_and_broadcast


def _gather(s: Setting, x: Any, out: Any) -> Call:
    out = out if s.rank == s.root else None
    return lambda: s.comm.gather(x, s.root, out=out)


def _scatter(s: Setting, x: Any, out: Any) -> Call:
    x = x if s.rank == s.root else None
    return lambda: s.comm.scatter(x, s.root, out=out)


def _ragged_counts(s: Setting, rank: int) -> list[int]:
    """Shares from near nothing to near twice the mean, with the same total for every rank."""
    step = s.n_elems // s.nranks
    return [
        s.n_elems + (2 * ((rank + peer) % s.nranks) + 1 - s.nranks) * step
        for peer in range(s.nranks)
    ]


def _alltoallv(s: Setting, x: Any, out: Any) -> Call:
    counts = _ragged_counts(s, s.rank)
    return lambda: s.comm.all_to_all(x, out=out, send_counts=counts, recv_counts=counts)


def _sendrecv(s: Setting, x: Any, out: Any) -> Call:
    dst, src = (s.rank + 1) % s.nranks, (s.rank - 1) % s.nranks
    return lambda: s.comm.sendrecv(x, dst, out, src)


def _hypercube(s: Setting, x: Any, out: Any) -> Call:
    """An all_gather made of exchanges that double in length."""

    def block(rank: int, n_shares: int) -> Any:
        first = rank - rank % n_shares
        return out[first * s.n_elems : (first + n_shares) * s.n_elems]

    widths = [1 << level for level in range(s.nranks.bit_length() - 1)]
    steps = [(block(s.rank, w), s.rank ^ w, block(s.rank ^ w, w)) for w in widths]
    own = block(s.rank, 1)

    def call() -> None:
        if not s.in_place:
            own[...] = x
        for sent, peer, received in steps:
            s.comm.sendrecv(sent, peer, received, peer)

    return call


def _reduction(s: Setting, values: Values) -> Array:
    return values.reduced(s.nranks, 0, s.n_elems)


def _joined(s: Setting, values: Values, start: int = 0) -> Array:
    return np.concatenate([values.of(rank, start, s.n_elems) for rank in range(s.nranks)])


def _joined_ragged(s: Setting, values: Values) -> Array:
    def share_from(rank: int) -> Array:
        counts = _ragged_counts(s, rank)
        return values.of(rank, sum(counts[: s.rank]), counts[s.rank])

    return np.concatenate([share_from(rank) for rank in range(s.nranks)])


WORKLOADS = {
    "all_reduce": Workload(_all_reduce, _reduction, lambda n: 2 * _all_but_own(n), reduces=True),
    "reduce": Workload(
        _reduce,
        lambda s, values: _reduction(s, values) if s.rank == s.root else None,
        reduces=True,
        is_rooted=True,
    ),
    "scan": Workload(
        _scan, lambda s, values: values.reduced(s.rank + 1, 0, s.n_elems), reduces=True
    ),
    "broadcast": Workload(
        _broadcast, lambda s, values: values.of(s.root, 0, s.n_elems), is_rooted=True
    ),
    "all_gather": Workload(
        lambda s, x, out: lambda: s.comm.all_gather(x, out=out),
        _joined,
        _all_but_own,
        output_has_shares=True,
    ),
    "reduce_scatter": Workload(
        lambda s, x, out: lambda: s.comm.reduce_scatter(x, s.op, out=out),
        lambda s, values: values.reduced(s.nranks, s.rank * s.n_elems, s.n_elems),
        _all_but_own,
        input_has_shares=True,
        reduces=True,
    ),
    "gather": Workload(
        _gather,
        lambda s, values: _joined(s, values) if s.rank == s.root else None,
        _all_but_own,
        output_has_shares=True,
        is_rooted=True,
    ),
    "scatter": Workload(
        _scatter,
        lambda s, values: values.of(s.root, s.rank * s.n_elems, s.n_elems),
        _all_but_own,
        input_has_shares=True,
        is_rooted=True,
    ),
    "alltoall": Workload(
        lambda s, x, out: lambda: s.comm.all_to_all(x, out=out),
        lambda s, values: _joined(s, values, s.rank * s.n_elems),
        _all_but_own,
        input_has_shares=True,
        output_has_shares=True,
    ),
    "alltoallv": Workload(
        _alltoallv, _joined_ragged, _all_but_own, input_has_shares=True, output_has_shares=True
    ),
    "sendrecv": Workload(
        _sendrecv, lambda s, values: values.of((s.rank - 1) % s.nranks, 0, s.n_elems)
    ),
    "hypercube": Workload(_hypercube, _joined, output_has_shares=True),
    "barrier": Workload(lambda s, x, out: s.comm.barrier, lambda s, values: None),
}
