"""The functions that make tensors."""

from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from ccl import dlpack
from ccl.errors import ArgumentError
from ccl.npu import operators
from ccl.npu.arguments import FLOAT32, ShapeLike, address_of, is_number, parse_dtype
from ccl.npu.pointers import DataPtr
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.storage import Storage
from ccl.npu.tensors import Tensor, from_host

adopters: list[tuple[Callable[[object], bool], Callable[[Any], Tensor]]] = []
"""How to know another library's tensors on these devices, and how to get ours on their memory."""


def tensor(
    values: Any, dtype: DTypeLike | None = None, device: DeviceLike = None, name: str | None = None
) -> Tensor:
    """A copy of `values` on the device, by default with the dtype that numpy gives them."""
    if isinstance(values := _adopted(values), Tensor):
        moved = values.to(values.device if device is None else device)
        copy = moved.astype(values.dtype if dtype is None else dtype)
        copy.name = name
        return copy
    array = operators.host_values(values, None if dtype is None else parse_dtype(dtype))
    return from_host(array, device, name)


def empty(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """A tensor with whatever its memory held, by default float32. It commits no memory."""
    made = Tensor.__new__(Tensor)  # To call the class with a keyword takes a tenth longer.
    Tensor.__init__(made, shape, dtype, name, device=device)
    return made


def full(
    shape: ShapeLike,
    fill_value: complex,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """A tensor of one value, by default of that value's dtype; a Python float gives float32."""
    if not is_number(fill_value):
        raise ArgumentError(f"fill_value={fill_value!r}: expected a number")
    if dtype is None and type(fill_value) is float:
        dtype = FLOAT32
    value = operators.host_values(fill_value, None if dtype is None else parse_dtype(dtype))
    result = Tensor(shape, value.dtype, name, device=device)
    operators.initialize(result, value)
    return result


def zeros(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """A tensor of zeros, by default float32."""
    return full(shape, 0.0, dtype, device, name)


def ones(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """A tensor of ones, by default float32."""
    return full(shape, 1.0, dtype, device, name)


def from_dlpack(source: Any, device: DeviceLike = None, name: str | None = None) -> Tensor:
    """A tensor on the memory of `source`, which it keeps alive. Read-only memory is copied."""
    if isinstance(source := _adopted(source), Tensor):
        view = source.to(source.device if device is None else device).data
        view.name = name
        return view
    try:
        array = dlpack.from_dlpack(source)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"from_dlpack of a {type(source).__name__}: {error}; ccl.npu.tensor makes a copy"
        ) from error
    if not (array.flags.writeable and array.size):
        return from_host(array, device, name)
    start, end = byte_bounds(array)
    storage = Storage(DataPtr(start, runtime.device(device).index, context=array), end - start)
    strides = [step // array.itemsize for step in array.strides]
    offset = (address_of(array) - start) // array.itemsize
    result = Tensor.from_storage(storage, array.shape, array.dtype, strides, offset)
    result.name = name
    return result


def _adopted(value: Any) -> Any:
    return next((adopt(value) for is_theirs, adopt in adopters if is_theirs(value)), value)
