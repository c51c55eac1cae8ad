"""Shapes, dtypes, indices and addresses as users give them."""

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ccl.errors import ArgumentError

Array = NDArray[Any]
ShapeLike = SupportsIndex | Sequence[SupportsIndex]

FLOAT32 = np.dtype(np.float32)
_dtypes: dict[object, np.dtype[Any]] = {None: FLOAT32}


def parse_shape(shape: Any, smallest: int = 0) -> tuple[int, ...]:
    """A size, or a sequence of sizes, as a tuple."""
    if type(shape) is int and shape >= smallest:
        return (shape,)
    if type(shape) is tuple:  # A plain loop is the quickest check of the usual case.
        for size in shape:
            if type(size) is not int or size < smallest:
                break
        else:
            return shape
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
        if min(sizes, default=0) >= smallest:
            return sizes
    except TypeError:
        pass
    raise ArgumentError(f"shape={shape!r}: expected whole numbers, 0 or more, such as 8 or (2, 4)")


def parse_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """A dtype that a device can hold. None means float32."""
    try:
        return _dtypes[dtype]
    except (KeyError, TypeError):
        pass
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (Importing it teaches numpy these names.)
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        parsed = np.dtype(object)
    if parsed.kind not in "biufc" and parsed.type.__module__ != "ml_dtypes":
        raise ArgumentError(
            f"dtype={dtype!r}: expected bool or a number type, such as 'float32' or np.int64"
        )
    _dtypes[dtype] = parsed = parsed if parsed.isnative else parsed.newbyteorder("=")
    return parsed


def is_extension_float(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of ml_dtypes' floats."""
    return dtype.type.__module__ == "ml_dtypes" and "float" in dtype.name


def is_number(value: object) -> bool:
    """Whether it is a Python or numpy scalar that can be an operand."""
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufc" or type(value).__module__ == "ml_dtypes"
    return isinstance(value, int | float | complex)


def parse_index(index: Any) -> tuple[tuple[Any, ...], bool]:
    """The index in a form for which numpy gives an array, and whether that array is a view."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        is_plain = isinstance(part, int | np.integer | slice | EllipsisType | None)
        if isinstance(part, bool) or not is_plain:
            part = np.array(part)  # A copy, because the job that uses it may run later.
            part = part.astype(np.intp) if part.size == 0 and part.dtype.kind == "f" else part
        parts.append(part)
    is_view = not any(isinstance(part, np.ndarray) for part in parts)
    return (*parts, ...) if all(part is not ... for part in parts) else tuple(parts), is_view


class _Memory:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
        self.owner = owner


def bytes_at(address: int, nbytes: int, owner: object) -> Array:
    """The memory at `address`, as an array that keeps `owner` alive."""
    return np.asarray(_Memory(address, nbytes, owner))


def address_of(array: Array) -> int:
    """Where the array's first element is."""
    return int(array.__array_interface__["data"][0])
