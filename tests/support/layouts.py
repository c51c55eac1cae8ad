"""The ways in which the same values can lie in memory. Each function makes a writable array."""

import numpy as np

GAP = 0xA5
"""Every byte between the elements."""


def _blank(shape, dtype, offset_bytes=0):
    memory = np.full(offset_bytes + int(np.prod(shape)) * dtype.itemsize, GAP, np.uint8)
    return np.ndarray(shape, dtype, memory, offset_bytes)


def _filled(array, values):
    array[...] = values
    return array


def contiguous(values):
    return np.array(values, order="C")


def fortran(values):
    return np.array(values, order="F")


def strided(values):
    every_other = (slice(1, None, 2),) * values.ndim
    whole = _blank([2 * length + 1 for length in values.shape], values.dtype)
    return _filled(whole[(*every_other, ...)], values)


def padded_rows(values):
    if not values.ndim:
        return contiguous(values)
    whole = _blank((*values.shape[:-1], values.shape[-1] + 3), values.dtype)
    return _filled(whole[..., 1:-2], values)


def backwards(values):
    flip = (slice(None, None, -1),) * values.ndim
    return _filled(_blank(values.shape, values.dtype)[(*flip, ...)], values)


def unaligned(values):
    return _filled(_blank(values.shape, values.dtype, offset_bytes=1), values)


def swapped(values):
    has_byte_order = values.dtype.type.__module__ == "numpy" and values.dtype.char not in "gG"
    return values.astype(values.dtype.newbyteorder() if has_byte_order else values.dtype, order="C")


def swapped_and_strided(values):
    return strided(swapped(values))


LAYOUTS = [
    contiguous,
    fortran,
    strided,
    padded_rows,
    backwards,
    unaligned,
    swapped,
    swapped_and_strided,
]


def assert_gaps_untouched(array):
    """Overwrites the array's own elements."""
    if array.base is not None:
        array[...] = _blank((), array.dtype)
        assert (array.base == GAP).all()
