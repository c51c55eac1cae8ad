"""A torch tensor on the device, as the runtime sees it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ccl.comm.calls.torch_views import numpy_dtype
from ccl.npu.storage import Region, Storage


class Layout(NamedTuple):
    """What C++ tells of a tensor. Strides and the offset count elements."""

    storage: Storage
    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    offset: int


def regions_of(layouts: Iterable[Layout | None]) -> list[Region]:
    """None stands for a tensor with no memory, which needs no order."""
    return [_region(*layout) for layout in layouts if layout]


def _region(
    storage: Storage, torch_dtype: torch.dtype, shape: list[int], strides: list[int], offset: int
) -> Region:
    dtype, pointer = numpy_dtype(torch_dtype), storage._pointer
    start_bytes = pointer._start + offset * dtype.itemsize
    steps = [stride * dtype.itemsize for stride in strides]
    array = np.ndarray(shape, dtype, pointer._buffer, start_bytes, steps)
    return Region(
        storage, array, f"a {dtype} tensor of shape {tuple(shape)} in storage {storage.id}"
    )
