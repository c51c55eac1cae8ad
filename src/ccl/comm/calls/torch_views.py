"""Sees CPU torch tensors as numpy arrays. Importing this makes the engine recognise them.

The engine takes plain tensors itself, and passes on the rest, and the first of each dtype.
`Tensor.numpy()` will not do: it forbids resizing the storage for good, which is how FSDP frees it.
"""

import ctypes
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ccl.engine import _engine as native
from ccl.errors import ArgumentError

_numpy_dtypes: dict[torch.dtype, np.dtype[Any]] = {}


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """The bytes from some address on, as a buffer that keeps their tensor alive."""

    __slots__ = ("lazy_view", "tensor")


def _view(tensor: torch.Tensor, what: str) -> NDArray[Any]:
    if type(tensor) is not torch.Tensor:
        tensor = _unwrap(tensor, what)
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        other = ", or ccl.npu.from_dlpack(tensor)" if tensor.device.type == "npu" else ""
        raise ArgumentError(
            f"{what} is a {layout} tensor on {tensor.device}; pass a dense tensor on the CPU{other}"
        )
    dtype = numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    _check_storage(tensor, what)
    lazy_view = "conjugate" if tensor.is_conj() else "negative" if tensor.is_neg() else None
    tensor = tensor.resolve_conj().resolve_neg()
    memory = _Memory.from_address(tensor.data_ptr())
    memory.tensor, memory.lazy_view = tensor, lazy_view
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    array: NDArray[Any] = np.ndarray(tensor.shape, dtype, memory, 0, strides)
    array.flags.writeable = not lazy_view  # A result written to the copy would be lost.
    return array


def _check_storage(tensor: torch.Tensor, what: str) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + 1 + sum((length - 1) * stride for length, stride in steps)
    if not tensor.data_ptr() or end * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise ArgumentError(
            f"the storage of {what} has been freed or shrunk; pass a tensor that has memory"
        )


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


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if (found := _numpy_dtypes.get(dtype)) is None:
        found = _numpy_dtypes[dtype] = _find_numpy_dtype(dtype)
    return found


def _find_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise ArgumentError(f"got a tensor of {dtype}; pass its int_repr() or dequantize()")
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    # What numpy lacks can still be moved, though not reduced.
    return np.dtype(name if name in np.sctypeDict else f"V{dtype.itemsize}")


native.describe_torch(
    torch.Tensor,
    torch.nn.Parameter,
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    _numpy_dtypes,
    _view,
    (
        torch.Tensor.dtype,
        torch.Tensor.is_conj,
        torch.Tensor.is_neg,
        torch.Tensor.storage_offset,
        torch.Tensor.untyped_storage,
        torch.UntypedStorage.nbytes,
    ),
)
