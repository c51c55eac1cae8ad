"""Checks of outputs and counts that the calls have in common. Each raises ArgumentError."""

import enum
import math
import reprlib
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ccl.comm.intake import Array, native_dtype
from ccl.config import checked_int
from ccl.engine.steps import layout_of
from ccl.errors import ArgumentError

_MAX_OVERLAP_WORK = 1 << 20


class Sharing(enum.Enum):
    """How an input and an output lie to each other."""

    APART = enum.auto()
    ALIGNED = enum.auto()
    """Each element of the input is the element of the output that stands for it."""
    SHUFFLED = enum.auto()
    """They have the same elements in another order, so the input must be copied first."""


def check_writable(array: Array, what: str) -> None:
    flags = array.flags
    if not flags.c_contiguous and _overlaps_itself(array):
        raise ArgumentError(
            f"{what} has elements that share memory (shape {array.shape}, strides "
            f"{array.strides}), so it cannot hold a result; pass a copy of it"
        )
    if not flags.writeable:
        raise ArgumentError(
            f"{what} is read-only, so it cannot hold a result; pass a writable array"
        )
    if _hides_fields(array):
        raise ArgumentError(
            f"{what} is a view of some fields of an array, and the result would overwrite the "
            "others; pass one field, or numpy.lib.recfunctions.repack_fields of it"
        )


def check_out(out: Array, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> None:
    """`out` must have the result's dtype, and as many elements as `shape`, if that is known."""
    check_writable(out, "out")
    if native_dtype(out) != dtype:
        raise ArgumentError(f"out has dtype {out.dtype}, expected {dtype} like x")
    if shape is not None and out.size != math.prod(shape):
        raise ArgumentError(
            f"out has shape {out.shape}, or {out.size} elements; expected {math.prod(shape)}, "
            f"for a result of shape {shape}"
        )


def sharing_of(x: Array | None, out: Array | None, first_elem: int | None = None) -> Sharing:
    """With `first_elem`, x may also be the part of `out` that starts there."""
    if x is None or out is None or not np.may_share_memory(x, out):
        return Sharing.APART
    try:
        if not np.shares_memory(x, out, _MAX_OVERLAP_WORK):  # type: ignore[arg-type]
            return Sharing.APART
    except np.exceptions.TooHardError:
        return Sharing.SHUFFLED  # Nobody can tell, and a copy is right either way.
    part = out if first_elem is None else _part_of(out, first_elem, x.size)
    if part is not None and part.size == x.size and byte_bounds(part) == byte_bounds(x):
        return Sharing.ALIGNED if layout_of(part) == layout_of(x) else Sharing.SHUFFLED
    remedy = "be the same array" if first_elem is None else "x must be this rank's own part of out"
    raise ArgumentError(f"x and out share only some elements; they must be apart, or {remedy}")


def checked_counts(counts: Any, what: str, size: int) -> tuple[int, ...]:
    """One number of rows for each rank."""
    if hasattr(counts, "tolist"):
        counts = counts.tolist()
    if not isinstance(counts, list | tuple | range) or len(counts) != size:
        raise ArgumentError(
            f"{what}={reprlib.repr(counts)}, expected {size} numbers of rows, one for each rank"
        )
    return tuple(checked_int(n, f"{what}[{rank}]", 0, 1 << 62) for rank, n in enumerate(counts))


def rows_per_rank(x: Array, counts: object, what: str, size: int) -> tuple[int, ...]:
    """How axis 0 of x is cut: by `counts`, or evenly."""
    if x.ndim == 0:
        raise ArgumentError("x has no axis to cut; pass an array of one dimension or more")
    if counts is None:
        if len(x) % size:
            raise ArgumentError(
                f"x has {len(x)} rows, which do not divide among {size} ranks; pass {what}"
            )
        return (len(x) // size,) * size
    rows = checked_counts(counts, what, size)
    if sum(rows) != len(x):
        raise ArgumentError(
            f"{what}={reprlib.repr(list(rows))} add up to {sum(rows)}, expected x's {len(x)} rows"
        )
    return rows


def _part_of(out: Array, first_elem: int, n_elems: int) -> Array | None:
    """A view of those elements of `out`, if there can be one."""
    try:
        return out.reshape(-1, copy=False)[first_elem : first_elem + n_elems]
    except ValueError:
        row_elems = out.size // len(out)
        if first_elem % row_elems or n_elems % row_elems:
            return None
        return out[first_elem // row_elems : (first_elem + n_elems) // row_elems]


def _hides_fields(array: Array) -> bool:
    """Whether what looks like padding in the array's elements holds other fields of its base."""
    names = array.dtype.names
    if not names or not isinstance(array.base, np.ndarray):
        return False
    is_padded = sum(array.dtype[name].itemsize for name in names) < array.itemsize
    return is_padded and array.base.dtype.names not in (None, names)


def _overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach_bytes = array.itemsize
    for stride_bytes, length in axes:
        if stride_bytes < reach_bytes:
            break
        reach_bytes += stride_bytes * (length - 1)
    else:
        return False
    if axes[0][0] < array.itemsize or array.size > _MAX_OVERLAP_WORK:
        return True
    offsets = sum(np.ix_(*(np.arange(length) * stride for stride, length in axes)))
    return bool((np.diff(np.sort(offsets, axis=None)) < array.itemsize).any())
