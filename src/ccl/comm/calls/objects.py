"""What travels as a pickle. Only ranks that hold the communicator's secret can send one.

Large arrays are sent from where they lie, and arrive where they stay. They follow the pickle, each
at a multiple of 64 bytes. The message then ends with the start and length of each, and their
number, all as uint64. So its last byte is 0, which that of a plain pickle never is.
"""

import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ccl.comm.calls.kinds import Array, kind_of
from ccl.errors import ArgumentError, UsageError, show

_MIN_APART_BYTES = 16 << 10
_ALIGNMENT_BYTES = 64
_COUNT, _SPAN = struct.Struct("<Q"), struct.Struct("<QQ")


class PicklePieces(list[bytes | bytearray | pickle.PickleBuffer]):
    """A file for `pickle.dump`, and its `buffer_callback`. Joining the pieces takes one allocation,
    whereas `pickle.dumps` grows its buffer, and faults in each page on every call."""

    __slots__ = ()
    write = list.append

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """True to have it copied into the pickle."""
        if buffer.raw().nbytes < _MIN_APART_BYTES:
            return True
        self.append(buffer)
        return False


def checked_pickle(obj: object, outcome: PicklePieces | Exception) -> bytes | list[memoryview]:
    """`outcome` is what `pickle.dump` wrote or raised."""
    if isinstance(outcome, pickle.PicklingError | AttributeError):  # A lambda, or a local class.
        import cloudpickle

        try:
            cloudpickle.dump(obj, pieces := PicklePieces(), 5, pieces.take_buffer)
            outcome = pieces
        except Exception as error:  # An object's own __reduce__ may raise anything.
            outcome = error
    if isinstance(outcome, MemoryError):
        raise outcome
    if isinstance(outcome, Exception):
        raise ArgumentError(
            f"obj={show(obj)} cannot be pickled ({outcome}); send plain data instead"
        ) from outcome
    joined = b"".join(piece for piece in outcome if not isinstance(piece, pickle.PickleBuffer))
    arrays = [piece.raw() for piece in outcome if isinstance(piece, pickle.PickleBuffer)]
    return _with_arrays(joined, arrays) if arrays else joined


def _with_arrays(joined: bytes, arrays: list[memoryview]) -> list[memoryview]:
    pieces, spans, end = [memoryview(joined)], [], len(joined)
    for array in arrays:
        start = end + -end % _ALIGNMENT_BYTES
        pieces += [memoryview(bytes(start - end)), array]
        spans.append(_SPAN.pack(start, len(array)))
        end = start + len(array)
    table = b"".join([*spans, _COUNT.pack(len(spans))])
    # The whole is a multiple too, since in a gather the next rank's follows.
    return [*pieces, memoryview(bytes(-(end + len(table)) % _ALIGNMENT_BYTES) + table)]


def load_with_arrays(block: Array, start: int, nbytes: int) -> object:
    """Its arrays are views of the block."""
    message = block[start : start + nbytes]
    if start % _ALIGNMENT_BYTES:  # After another rank's plain pickle.
        message = message.copy()
    (n_arrays,) = _COUNT.unpack(message.data[-_COUNT.size :])
    table = message.data[-_COUNT.size - n_arrays * _SPAN.size : -_COUNT.size]
    arrays = [message.data[first : first + length] for first, length in _SPAN.iter_unpack(table)]
    return pickle.loads(message.data, buffers=arrays)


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
