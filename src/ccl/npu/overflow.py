"""Saturation mode's arithmetic."""

import sys

import numpy as np

from ccl.npu.arguments import Array, is_extension_float
from ccl.npu.runtime import runtime


def saturate(array: Array, device: int, workspace: Array | None = None) -> None:
    """Turn infinities into the largest finite values and NaN into 0, and flag it if any were."""
    if array.dtype.kind == "c":
        saturate(array.real, device, workspace)
        saturate(array.imag, device, workspace)
        return
    if is_extension_float(array.dtype):
        largest = sys.modules["ml_dtypes"].finfo(array.dtype).max
    elif array.dtype.kind == "f":
        largest = np.finfo(array.dtype).max
    else:
        return
    mask = None
    if workspace is not None and workspace.size >= array.size:
        mask = workspace[: array.size].view(np.bool_).reshape(array.shape)
    with np.errstate(all="ignore"):
        if not np.isfinite(array, out=mask).all():
            runtime.devices[device].overflowed = True
            array[np.isnan(array)] = 0
            np.minimum(array, largest, out=array)
            np.maximum(array, -largest, out=array)
