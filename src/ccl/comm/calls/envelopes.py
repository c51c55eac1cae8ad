"""What a receiver can learn of a message.

An array's *description* is a byte with its number of axes, its dtype's pickle, and its shape as
int64s. With one axis the shape is left out, so that a loop over lengths sends one description.
"""

import functools
import pickle
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import drop_metadata

from ccl.comm.calls.kinds import Array
from ccl.comm.calls.operations import Peer


class Envelope(NamedTuple):
    """A message's sender, tag and size. `dtype` and `shape` are None for an object."""

    src: int | Peer
    tag: int | Peer
    nbytes: int
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] | None


def describe_one_axis(dtype: np.dtype[Any]) -> bytes:
    return b"\1" + pickle.dumps(drop_metadata(dtype))


def read_description(description: bytes, nbytes: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if (n_axes := description[0]) == 1:
        dtype = _load_dtype(description[1:])
        return dtype, (nbytes // dtype.itemsize,)
    shape_start = len(description) - 8 * n_axes
    shape = struct.unpack_from(f"{n_axes}q", description, shape_start)
    return _load_dtype(description[1:shape_start]), shape


def shaped(block: Array, description: bytes) -> Array:
    """The bytes of a message, as the array that was sent."""
    dtype, shape = read_description(description, block.size)
    return np.ndarray(shape, dtype, block)


_load_dtype = functools.lru_cache(256)(pickle.loads)
