"""Any buffer as plain bytes in the order of memory, and `MPI.buffer`."""

import contextlib
import ctypes
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ccl import dlpack
from ccl.MPI.layouts import Array
from ccl.npu.arguments import address_of, bytes_at


class _Marker(int):
    name: str

    def __new__(cls, value: int, name: str) -> Self:
        marker = super().__new__(cls, value)
        marker.name = name
        return marker

    def __repr__(self) -> str:
        return f"MPI.{self.name}"

    def __reduce__(self) -> str:
        return self.name


BOTTOM = _Marker(0, "BOTTOM")
IN_PLACE = _Marker(1, "IN_PLACE")
BUFFER_AUTOMATIC = _Marker(2, "BUFFER_AUTOMATIC")

_NO_BYTES = np.empty(0, np.uint8)


def bytes_of(obj: object, is_written: bool = False) -> tuple[Array, np.dtype[Any]]:
    """Its memory, and the dtype of its elements."""
    if obj is None or obj is BOTTOM:
        return _NO_BYTES, _NO_BYTES.dtype
    array = np.asarray(obj) if isinstance(obj, np.ndarray) else _array_of(obj)
    flags = array.flags
    if not (flags.c_contiguous or flags.f_contiguous):
        raise BufferError(
            f"the buffer has shape {array.shape} and strides {array.strides}, so it is not "
            "contiguous; pass a copy, or describe it with a derived datatype"
        )
    if is_written and not flags.writeable:
        raise BufferError("the buffer is read-only, so nothing can be received into it")
    return array.ravel("K").view(np.uint8), array.dtype


def _array_of(obj: Any) -> Array:
    with contextlib.suppress(TypeError):
        return np.asarray(memoryview(obj))
    if hasattr(obj, "__dlpack__"):
        return _array_at(*dlpack.describe(obj))
    if hasattr(obj, "__cuda_array_interface__"):
        return _view_cuda_array(obj)
    raise TypeError(
        f"expected a buffer such as a numpy array, not {type(obj).__name__}; the calls in lower "
        "case take any object"
    )


def _view_cuda_array(obj: Any) -> Array:
    interface = obj.__cuda_array_interface__
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    typestr, strides = interface["typestr"], interface.get("strides")
    if typestr[0] not in "<>=|" or interface.get("mask") is not None:
        raise BufferError(f"cannot take a device array of {typestr!r}, or one with a mask")
    dtype = np.dtype(f"{typestr[:2]}{int(typestr[2:])}")
    return _array_at(address, shape, strides and tuple(strides), dtype, is_read_only, obj)


def _array_at(
    address: int,
    shape: Sequence[int],
    strides_bytes: Sequence[int] | None,
    dtype: np.dtype[Any],
    is_read_only: bool,
    owner: object,
) -> Array:
    """A GPU's memory will do if the host can reach it, as it can managed memory."""
    if min(shape, default=0) < 0:
        raise BufferError(f"the buffer has the shape {shape}")
    memory = bytes_at(address or 1, int(np.prod(shape, dtype=int)) * dtype.itemsize, owner)
    if memory.size and not _is_readable(address):
        raise BufferError(
            "the buffer is in a GPU's memory, which ccl cannot reach; copy it to the host"
        )
    if is_read_only:
        memory.flags.writeable = False
    try:
        return np.ndarray(shape, dtype, memory, 0, strides_bytes)
    except ValueError:
        raise BufferError(
            f"the buffer has strides {strides_bytes}, so it is not contiguous"
        ) from None


def _is_readable(address: int) -> bool:
    """The kernel says EFAULT, where we would crash."""
    ends = os.pipe()
    try:
        return bool(os.write(ends[1], (ctypes.c_char * 1).from_address(address)))
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)


class buffer(np.ndarray[Any, np.dtype[np.uint8]]):
    """Bytes that others can view. It is an array because Python 3.11 has no `__buffer__`."""

    format, __hash__ = "B", object.__hash__  # type: ignore[assignment]

    def __new__(cls, obj: object = None) -> Self:
        return bytes_of(obj)[0].view(cls)

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls((np.zeros if clear else np.empty)(nbytes, np.uint8))

    @classmethod
    def frombuffer(cls, obj: object, readonly: bool = False) -> Self:
        return cls(obj).toreadonly() if readonly else bytes_of(obj, True)[0].view(cls)

    @classmethod
    def fromaddress(cls, address: int, nbytes: int, readonly: bool = False) -> Self:
        if nbytes < 0 or (nbytes and not address):
            raise ValueError(f"cannot view {nbytes} bytes at address {address}")
        return cls.frombuffer(bytes_at(address, nbytes, None) if nbytes else None, readonly)

    @property
    def address(self) -> int:
        return address_of(self)

    @property
    def obj(self) -> object:
        return self.base

    @property
    def readonly(self) -> bool:
        return not self.flags.writeable

    def toreadonly(self) -> Self:
        view = self.view()
        view.flags.writeable = False
        return view

    def cast(self, format: Any, *shape: Any) -> Any:
        return self.data.cast(format, *shape)

    def tobytes(self, order: object = None) -> bytes:
        return self.data.tobytes()

    def release(self) -> None:
        """Its memory goes with its last reference."""

    def __bool__(self) -> bool:
        return bool(self.size)

    def __eq__(self, other: object) -> Any:
        return self is other

    def __ne__(self, other: object) -> Any:
        return self is not other

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(item, np.ndarray) else int(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value if isinstance(value, int) else bytes_of(value)[0])


def Get_address(location: object) -> int:
    return 0 if location is BOTTOM else address_of(bytes_of(location)[0])


def Alloc_mem(size: int, info: object = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    mem.release()
