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
from ccl.npu import creation
from ccl.npu.tensors import Tensor

Array: TypeAlias = NDArray[Any]

_BYTES_KINDS: dict[str, Callable[[memoryview], object]] = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
}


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
    if not operand.view.itemsize:
        raise ArgumentError(f"{what} has dtype {operand.view.dtype}, of no size; give it a length")
    return operand


def native_dtype(array: Array) -> np.dtype[Any]:
    """The dtype in which the array's elements travel."""
    dtype = array.dtype
    return dtype if dtype.isnative or dtype.names else dtype.newbyteorder("=")


def kind_of(value: object) -> str:
    """All that `as_kind` needs, on any rank: such as 'npu', 'torch.int8', 'array.d' or 'numpy'."""
    if isinstance(value, Tensor):
        return "npu"
    if isinstance(value, array.array):
        return f"array.{value.typecode}"
    for kind in (bytes, bytearray, memoryview):
        if isinstance(value, kind):
            return kind.__name__
    torch = sys.modules.get("torch")
    return str(value.dtype) if torch and isinstance(value, torch.Tensor) else "numpy"


def as_kind(result: Array, kind: str, device: int | None = None) -> object:
    """An array that the library allocated, as an object of that kind."""
    if kind == "numpy":
        return result
    if kind == "npu":
        return creation.tensor(result, device=device)
    if kind in _BYTES_KINDS:
        return _BYTES_KINDS[kind](result.data)
    if kind.startswith("array."):
        return array.array(kind.removeprefix("array."), result.tobytes())
    from ccl.comm import torch_views

    return torch_views.to_tensor(kind, result)


def _take_foreign(value: Any, what: str) -> Operand:
    kind = kind_of(value)
    if kind == "npu":
        return Operand(value, value._array)
    if kind.startswith("torch."):
        from ccl.comm import torch_views

        to_tensor = functools.partial(torch_views.to_tensor, kind)
        return Operand(value, torch_views.view(value, what), to_tensor)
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
            convert = functools.partial(as_kind, kind=kind)
            return Operand(value, np.asarray(memoryview(value)), convert)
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
