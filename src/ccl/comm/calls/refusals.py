"""The words for the faults that the engine finds in a call's arguments."""

import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ccl.comm.calls.kinds import Array
from ccl.errors import ArgumentError, TooLargeError, UsageError, show
from ccl.threads import no_thread


class MemoryOrderError(ArgumentError, BufferError):
    """A raw call was given an array that is no plain stretch of memory."""


def _out_size(out: Array, shape: tuple[int, ...]) -> str:
    return (
        f"out has shape {out.shape}, or {out.size} elements; expected {math.prod(shape)}, "
        f"for a result of shape {shape}"
    )


def _too_few_rows(out: Array, rows: list[int], row_shape: tuple[int, ...]) -> str:
    return (
        f"out has shape {out.shape}, but the ranks sent {show(rows)} rows, for a result of shape "
        f"{(sum(rows), *row_shape)}; pass an out with enough rows, or none"
    )


_TEXTS: dict[str, Callable[..., str]] = {
    "no_x": lambda: (
        "x=None, expected an array or a number, which a broadcast needs on every rank; the calls "
        "that end in _object take None"
    ),
    "no_target": lambda what: f"{what}=None, expected an array to receive into",
    "number_as_target": lambda number: (
        f"the number {show(number)} cannot hold a result; pass an array"
    ),
    "two_details": lambda: "return_src and return_envelope: pass one; an envelope has the sender",
    "out_dtype": lambda out, dtype: f"out has dtype {out.dtype}, expected {dtype} like x",
    "out_size": _out_size,
    "share_size": lambda out, n_elems: (
        f"out has shape {out.shape}, or {out.size} elements; expected {n_elems}, which the root "
        "sends. Give out this rank's count of rows, each of the shape of a row of the root's x"
    ),
    "too_few_rows": _too_few_rows,
    "no_axis": lambda: "x has no axis to cut; pass an array of one dimension or more",
    "indivisible": lambda n_rows, size, what: (
        f"x has {n_rows} rows, which do not divide among {size} ranks; pass {what}"
    ),
    "counts_sum": lambda what, rows, n_rows: (
        f"{what}={show(rows)} add up to {sum(rows)}, expected x's {n_rows} rows"
    ),
    "too_many_rows": lambda n_rows: (
        f"the counts add up to {n_rows} rows, which no array can hold; pass each rank's rows"
    ),
    "own_count": lambda rows, rank, n_rows: (
        f"counts={show(rows)} give this rank {rows[rank]} rows, but x has {n_rows}"
    ),
    "own_share": lambda rank, n_sent, n_received: (
        f"send_counts[{rank}]={n_sent} and recv_counts[{rank}]={n_received} are both what this "
        "rank sends itself; make them equal"
    ),
    "any_rank": lambda: "src=ccl.ANY, expected a rank; a window's calls each name one",
    "window_dtype": lambda what, array, dtype: (
        f"{what} has dtype {array.dtype}, and the window has {dtype}; convert it, or take a view"
    ),
    "outside_window": lambda n_elems, offset, rank, room_elems: (
        f"{n_elems} elements at offset={offset} reach past the {room_elems} that rank {rank} has "
        "in the window; an offset counts elements from the start of that rank's array"
    ),
    "unaligned": lambda offset_bytes, dtype: (
        f"offset={offset_bytes} is no aligned place for an atomic {dtype}; its address must be a "
        f"multiple of {dtype.itemsize}"
    ),
}


def refuse(fault: str, *details: object) -> NoReturn:
    raise ArgumentError(_TEXTS[fault](*details))


def refuse_operand(value: object, what: str, cause: Exception | None) -> NoReturn:
    """For a value that could not be seen as an array."""
    if isinstance(value, np.ndarray):
        raise ArgumentError(f"{what} is a masked array; pass its .data or .filled() instead")
    if isinstance(value, int):
        raise ArgumentError(
            f"{what} is an int of {value.bit_length()} bits, and ints travel as int64; "
            "pass a float, or use one of the calls that end in _object"
        )
    if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", False):
        raise ArgumentError(
            f"{what} is a {type(value).__name__} of arrays; pass one array that has them along "
            "axis 0, as from np.stack or np.concatenate, or use a call that ends in _object"
        ) from None
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    if hasattr(type(value), "__array__") and not isinstance(cause, BufferError | RuntimeError):
        raise ArgumentError(
            f"{what} is a {kind}, which is more than a plain array; pass its values, as "
            f"np.array({what}), or send it whole with one of the calls that end in _object"
        ) from None
    if isinstance(cause, BufferError | RuntimeError | ValueError):
        raise ArgumentError(
            f"{what} is a {kind} whose memory cannot be used ({cause}); copy it to a numpy array"
        ) from cause
    if cause and not isinstance(cause, TypeError):
        raise cause
    raise ArgumentError(
        f"{what}={show(value)} is not an array; pass a numpy array, a tensor, a number, or "
        "an object with DLPack or the buffer protocol, or use one of the calls that end in _object"
    )


def refuse_memory_order(array: Array) -> NoReturn:
    raise MemoryOrderError(
        f"the buffer is an array of {array.dtype} with shape {array.shape} and strides "
        f"{array.strides}; pass a contiguous one of numbers in this machine's byte order"
    )


def refuse_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NoReturn:
    raise TooLargeError(
        f"cannot allocate a result of shape {shape}, or {math.prod(shape) * dtype.itemsize} bytes; "
        "check the counts, or free some memory"
    )


def refuse_reentry() -> NoReturn:
    raise UsageError("Work.wait: this thread is already taking this result; wait for it afterwards")


def refuse_thread(error_number: int) -> NoReturn:
    raise no_thread(os.strerror(error_number))
