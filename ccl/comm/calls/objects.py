"""What travels as a pickle. Only ranks that hold the communicator's secret can send one."""

import math
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ccl.comm.calls.kinds import Array, kind_of
from ccl.errors import ArgumentError, UsageError, show

MAX_OBJECT_BYTES = 2 << 30


class PicklePieces(list[bytes | bytearray | pickle.PickleBuffer]):
    """A file for `pickle.dump`, which passes large arrays to it uncopied. Joining them takes one
    allocation, whereas `pickle.dumps` grows its buffer, and faults in each page on every call."""

    __slots__ = ()
    write = list.append


def checked_pickle(obj: object, outcome: PicklePieces | Exception) -> bytes:
    """`outcome` is what `pickle.dump` wrote or raised."""
    if isinstance(outcome, pickle.PicklingError | AttributeError):  # A lambda, or a local class.
        import cloudpickle

        try:
            cloudpickle.dump(obj, outcome := PicklePieces())
        except Exception as error:  # An object's own __reduce__ may raise anything.
            outcome = error
    if isinstance(outcome, MemoryError):
        raise outcome
    if isinstance(outcome, Exception):
        raise ArgumentError(
            f"obj={show(obj)} cannot be pickled ({outcome}); send plain data instead"
        ) from outcome
    pieces = [pickle.PickleBuffer(piece).raw() for piece in outcome]
    if (nbytes := sum(map(len, pieces))) > MAX_OBJECT_BYTES:
        raise ArgumentError(
            f"obj pickles to {nbytes} bytes, and the limit is {MAX_OBJECT_BYTES}; "
            "send its bulk as arrays"
        )
    return b"".join(pieces)


def list_objects(objs: object, size: int) -> list[object]:
    if not isinstance(objs, Sequence) or len(objs) != size:
        raise ArgumentError(f"objs={show(objs)}, expected a list of {size}, one for each rank")
    return [objs[rank] for rank in range(size)]


def refuse_pickle(rank: int, name: str, sender: int, error: Exception) -> NoReturn:
    if isinstance(error, MemoryError):
        raise error
    raise UsageError(  # Not an ArgumentError, which promises that nothing was sent.
        f"rank {rank}: {name}: the object from rank {sender} cannot be unpickled "
        f"({type(error).__name__}: {error}); make its class importable here, or send plain "
        "data. The call is over, and the communicator is usable",
        [sender],
    ) from error


# ---- The root's account of its shares, in a scatter with no `out` ----


def describe_shares(original: object, x: Array, rows: list[int]) -> bytes:
    dtype = x.dtype.char if x.dtype.isbuiltin == 1 else x.dtype  # Which takes long to pickle.
    return pickle.dumps((kind_of(original), dtype, x.shape[1:], rows))


def read_shares(
    account: tuple[str, Any, tuple[int, ...], list[int]], rank: int, given_rows: list[int] | None
) -> tuple[str, np.dtype[Any], tuple[int, ...], list[int]]:
    """The kind, dtype and shape of this rank's share, and the bytes of every rank's."""
    kind, dtype_like, row_shape, rows = account
    if given_rows not in (None, rows):
        raise ArgumentError(f"counts={show(given_rows)}, but the root has {show(rows)}")
    dtype = np.dtype(dtype_like)
    row_bytes = math.prod(row_shape) * dtype.itemsize
    return kind, dtype, (rows[rank], *row_shape), [n_rows * row_bytes for n_rows in rows]
