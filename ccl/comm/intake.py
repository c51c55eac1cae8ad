"""Sees whatever a caller passes as a numpy array, without a copy, and gives results its kind."""

import array
import functools
import reprlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ccl.errors import ArgumentError
from ccl.npu.tensors import Tensor

Array: TypeAlias = NDArray[Any]

_TORCH_NARROW_FLOATS = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


class Operand(NamedTuple):
    """An argument and its view."""

    original: Any
    view: Array
    convert: Callable[[Array], object] | None = None
    """Turns an array that the library allocated into one of this argument's kind."""
    is_number: bool = False
    """If so, `view` is a private copy."""


def take(value: object, what: str) -> Operand:
    """The argument called `what` as an array of fixed-size elements, or an ArgumentError."""
    operand = Operand(value, value) if type(value) is np.ndarray else _take_foreign(value, what)
    if operand.view.dtype.hasobject:
        raise ArgumentError(
            f"{what} has dtype {operand.view.dtype}, whose elements are Python objects; "
            "use a fixed-size dtype, or one of the calls that end in _object"
        )
    return operand


def native_dtype(array: Array) -> np.dtype[Any]:
    """The dtype in which the array's elements travel."""
    dtype = array.dtype
    return dtype if dtype.isnative or dtype.names else dtype.newbyteorder("=")


def _take_foreign(value: Any, what: str) -> Operand:
    if isinstance(value, Tensor):
        return Operand(value, value._array)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return Operand(value, _view_tensor(torch, value, what), _to_tensor)
    if isinstance(value, np.ndarray):
        if hasattr(value, "_mask"):
            raise ArgumentError(f"{what} is a masked array; pass its .data or .filled() instead")
        return Operand(value, value.view(np.ndarray))
    if isinstance(value, bool | int | float | complex | np.generic):
        return Operand(value, _view_number(value, what), is_number=True)
    try:
        if hasattr(value, "__dlpack__"):
            space = value.__array_namespace__() if hasattr(value, "__array_namespace__") else np
            return Operand(value, np.from_dlpack(value), space.from_dlpack)
        if not isinstance(value, str | list | tuple):
            return Operand(value, np.asarray(memoryview(value)), _buffer_converter(value))
    except TypeError:
        pass
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"{what} is a {type(value).__name__} whose memory cannot be used ({error}); "
            "copy it to a numpy array"
        ) from error
    raise ArgumentError(
        f"{what}={reprlib.repr(value)} is not an array; pass a numpy array, a tensor, a number, or "
        "an object with DLPack or the buffer protocol, or use one of the calls that end in _object"
    )


def _view_number(number: Any, what: str) -> Array:
    if isinstance(number, bool) or not isinstance(number, int):
        return np.array(number)
    if not -(1 << 63) <= number < 1 << 63:
        raise ArgumentError(
            f"{what} is an int of {number.bit_length()} bits, and ints travel as int64; "
            "pass a float, or use one of the calls that end in _object"
        )
    return np.array(number, np.int64)


def _buffer_converter(value: object) -> Callable[[Array], object] | None:
    if isinstance(value, array.array):
        return lambda result: array.array(value.typecode, result.tobytes())
    for kind in (bytes, bytearray, memoryview):
        if isinstance(value, kind):
            return lambda result: kind(result.data)
    return None


def _view_tensor(torch: Any, tensor: Any, what: str) -> Array:
    view: Array
    try:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if (narrow := _narrow_floats(torch).get(tensor.dtype)) is not None:
            import ml_dtypes

            bits = torch.int16 if tensor.itemsize == 2 else torch.uint8
            view = tensor.view(bits).numpy().view(getattr(ml_dtypes, narrow))
        elif tensor.is_conj() or tensor.is_neg():
            view = tensor.resolve_conj().resolve_neg().numpy()
            view.flags.writeable = False  # A copy: a result written here would be lost.
        else:
            view = tensor.numpy()
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"{what} is a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}, which "
            f"cannot be seen as an array ({error}); pass a dense tensor on the CPU"
        ) from error
    return view


@functools.cache
def _narrow_floats(torch: Any) -> dict[object, str]:
    return {getattr(torch, name): name for name in _TORCH_NARROW_FLOATS}


def _to_tensor(result: Array) -> object:
    torch = sys.modules["torch"]
    if result.dtype.type.__module__ == "numpy":
        return torch.from_numpy(result)
    bits = result.view(np.int16 if result.itemsize == 2 else np.uint8)
    return torch.from_numpy(bits).view(getattr(torch, result.dtype.name))
