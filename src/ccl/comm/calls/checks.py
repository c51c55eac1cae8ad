"""Decides the arguments that are not plainly right. Each gives a plain form, or ArgumentError."""

import enum
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ccl.comm.calls.envelopes import describe_one_axis
from ccl.comm.calls.kinds import Array, lazy_view_behind
from ccl.comm.plane.planner import digest_of
from ccl.config import checked_int
from ccl.engine._engine import Dtype
from ccl.errors import ArgumentError, show

_MAX_OVERLAP_WORK = 1 << 20


class Sharing(enum.IntEnum):
    """How an input and an output lie to each other."""

    APART = 0
    ALIGNED = 1
    """Each element of the input is the element of the output that stands for it."""
    SHUFFLED = 2
    """They have the same elements, perhaps in another order, so the input is copied first."""


def check_dtype(dtype: np.dtype[Any], what: str) -> None:
    if dtype.hasobject:
        raise ArgumentError(
            f"{what} has dtype {dtype}, whose elements are Python objects; "
            "use a fixed-size dtype, or one of the calls that end in _object"
        )
    if not dtype.itemsize:
        raise ArgumentError(f"{what} has dtype {dtype}, of no size; give it a length")


def describe_dtype(dtype: np.dtype[Any], what: str) -> Dtype:
    """Elements travel in native byte order, but for those that have fields."""
    check_dtype(dtype, what)
    if dtype.isnative or dtype.names:
        return Dtype(dtype, 0, digest_of(_layout_of(dtype)), describe_one_axis(dtype))
    native = dtype.newbyteorder("=")
    swap_bytes = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    return Dtype(native, swap_bytes, digest_of(_layout_of(native)), describe_one_axis(native))


def _layout_of(dtype: np.dtype[Any]) -> str:
    """The engine asks once for all dtypes that are equal, so they must read alike."""
    if dtype.subdtype:
        return f"{_layout_of(dtype.base)}{dtype.shape}"
    if dtype.fields is None:
        return str(dtype)
    fields = [(name, _layout_of(each[0]), *each[1:]) for name, each in dtype.fields.items()]
    return f"{fields}{dtype.itemsize}"


def check_writable(array: Array, what: str) -> None:
    flags = array.flags
    if not flags.c_contiguous and _overlaps_itself(array):
        raise ArgumentError(
            f"{what} has elements that share memory (shape {array.shape}, strides "
            f"{array.strides}), so it cannot hold a result; pass a copy of it"
        )
    if view := lazy_view_behind(array):
        raise ArgumentError(
            f"{what} is a {view} view of a tensor, so a result written to its memory would be read "
            f"as other values; pass its resolve_{'conj' if view == 'conjugate' else 'neg'}()"
        )
    if not flags.writeable:
        remedy = "pass a writable array"
        if what == "x":
            remedy += ", such as np.array(x), or give a reduction one as out="
        raise ArgumentError(f"{what} is read-only, so it cannot hold a result; {remedy}")
    if _hides_fields(array):
        raise ArgumentError(
            f"{what} is a view of some fields of an array, and the result would overwrite the "
            "others; pass one field, or numpy.lib.recfunctions.repack_fields of it"
        )


def sharing_of(x: Array, out: Array, first_elem: int | None = None) -> Sharing:
    """With `first_elem`, x may also be the part of `out` that starts there."""
    try:
        if not np.shares_memory(x, out, _MAX_OVERLAP_WORK):  # type: ignore[arg-type]
            return Sharing.APART
    except np.exceptions.TooHardError:
        return Sharing.SHUFFLED  # Nobody can tell, and a copy is right either way.
    part = out if first_elem is None else _part_of(out, first_elem, x.size)
    if part is not None and part.size == x.size and byte_bounds(part) == byte_bounds(x):
        is_same = (part.dtype, part.shape, part.strides) == (x.dtype, x.shape, x.strides)
        return Sharing.ALIGNED if is_same else Sharing.SHUFFLED
    text = "x and out share only some elements; they must be apart"
    if first_elem is not None:
        raise ArgumentError(f"{text}, or x must be this rank's own part of out")
    raise ArgumentError(f"{text}, or be the same array" if x.size == out.size else text)


def check_apart(outputs: Sequence[Array]) -> None:
    """Refuse outputs that share memory with each other. Their strides are not negative."""
    cluster: list[tuple[int, int]] = []  # The starts and indices of some whose bounds overlap.
    bounds = sorted((*byte_bounds(array), i) for i, array in enumerate(outputs) if array.size)
    end = 0
    for start, its_end, index in [*bounds, (sys.maxsize, 0, 0)]:
        if start >= end:
            if len(cluster) > 1:
                _check_interleaved(outputs, cluster, end)
            cluster = []
        cluster.append((start, index))
        end = max(end, its_end)


def _check_interleaved(outputs: Sequence[Array], cluster: list[tuple[int, int]], end: int) -> None:
    """Marks the bytes of each in turn, since comparing all pairs would take quadratic time."""
    first = cluster[0][0]
    marks = np.zeros(end - first, bool)
    for start, index in cluster:
        array = outputs[index]
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        own: Array = np.ndarray(shape, bool, marks, start - first, strides)
        if own.any():
            raise ArgumentError(
                f"output {index} shares memory with another, so one result would overwrite the "
                "other; pass separate tensors, where `[tensor] * n` repeats one"
            )
        own[...] = True


def is_auto(counts: str) -> bool:
    return counts.strip().lower() == "auto"


def checked_counts(counts: Any, what: str, size: int, most_rows: int) -> tuple[int, ...]:
    """One number of rows for each rank."""
    if hasattr(counts, "tolist"):
        counts = counts.tolist()
    if not isinstance(counts, list | tuple | range) or len(counts[: size + 1]) != size:
        raise ArgumentError(
            f"{what}={show(counts)}, expected {size} numbers of rows, one for each rank"
        )
    rows = tuple(checked_int(n, f"{what}[{rank}]", 0, most_rows) for rank, n in enumerate(counts))
    if sum(rows) > most_rows:
        raise ArgumentError(f"{what}={show(counts)} add up to more than any array has")
    return rows


def checked_peer(peer: object, what: str, size: int) -> int:
    try:
        return checked_int(peer, what, 0, size - 1)
    except ArgumentError as error:
        others = "ccl.ANY or ccl.NOBODY" if what == "src" else "ccl.NOBODY"
        raise ArgumentError(f"{error}, or {others}") from None


def checked_counter_dtype(given: Any, window_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The integer type of a `fetch_add`."""
    try:
        dtype = window_dtype if given is None else np.dtype(given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype != window_dtype and window_dtype.itemsize > 1:
        raise ArgumentError(
            f"dtype={show(given)}, but the window has {window_dtype}; dtype= is for one of bytes"
        )
    if dtype.kind not in "iu" or dtype.itemsize < 4 or not dtype.isnative:
        what = f"the window has dtype {dtype}" if given is None else f"dtype={show(given)}"
        raise ArgumentError(
            f"{what}, and only integers of 32 or 64 bits are atomic; use a window of np.int64, "
            "or pass dtype=np.int64 for one of bytes"
        )
    return dtype


def checked_addend(value: object, dtype: np.dtype[Any]) -> int:
    """Sums wrap round, so an unsigned counter takes a negative value too."""
    n_bits = 8 * dtype.itemsize
    return checked_int(value, "value", -(1 << n_bits - 1), int(np.iinfo(dtype).max))


def checked_limit(timeout: Any) -> float:
    """The limit of a wait, which may be 0."""
    try:
        if timeout is None or timeout >= 0:
            return math.inf if timeout is None else float(timeout)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"timeout={show(timeout)}, expected seconds from 0, or None for no limit")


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
