"""Sees CPU torch tensors as numpy arrays, and back. Import it only once there is a tensor.

`Tensor.numpy()` will not do: it forbids resizing the storage for good, which is how FSDP frees it.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ccl.errors import ArgumentError


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """The bytes from some address on, as a buffer that keeps their tensor alive."""

    __slots__ = ("tensor",)


def view(tensor: torch.Tensor, what: str, *, flatten: bool = False) -> NDArray[Any]:
    """The tensor's elements in place. With `flatten`, as one axis if they are contiguous."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrap(tensor, what)
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise ArgumentError(
            f"{what} is a {tensor.layout} tensor on {tensor.device}; pass a dense tensor on the CPU"
        )
    if tensor.is_conj() or tensor.is_neg():
        copy = view(tensor.resolve_conj().resolve_neg(), what, flatten=flatten)
        copy.flags.writeable = False  # A result written here would be lost.
        return copy
    dtype, address, n_elems = _numpy_dtype(tensor.dtype), tensor.data_ptr(), tensor.numel()
    if not n_elems:
        return np.empty(0 if flatten else tensor.shape, dtype)
    if not address:
        raise ArgumentError(f"the storage of {what} has been freed; pass a tensor that has memory")
    memory = _Memory.from_address(address)
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(n_elems if flatten else tensor.shape, dtype, memory)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, 0, strides)


def to_tensor(dtype_name: str, result: NDArray[Any]) -> torch.Tensor:
    """A tensor on the memory of a contiguous array. The name is such as 'torch.bfloat16'."""
    dtype = getattr(torch, dtype_name.removeprefix("torch."))
    if result.dtype.isbuiltin == 1 and result.dtype.kind != "V":
        return torch.from_numpy(result)
    return torch.from_numpy(result.view(f"i{result.itemsize}")).view(dtype)


def _unwrap(tensor: Any, what: str) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{what} is a {type(tensor).__name__}, expected a tensor")
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        return _unwrap(tensor.trigger_wait(), what)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentError(
            f"{what} is a {type(tensor).__name__}, which only stands for other tensors; pass a "
            "plain one, such as a DTensor's to_local()"
        )
    return tensor


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise ArgumentError(f"got a tensor of {dtype}; pass its int_repr() or dequantize()")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    # What numpy lacks can still be moved, though not reduced.
    return np.dtype(name if name in np.sctypeDict else f"V{dtype.itemsize}")
