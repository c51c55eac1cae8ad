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
from ccl.tracebacks import entry_point

adopters: list[tuple[Callable[[object], bool], Callable[[Any], Tensor]]] = []
"""How to know another library's tensors on these devices, and how to get ours on their memory."""


@entry_point
def tensor(
    values: Any, dtype: DTypeLike | None = None, device: DeviceLike = None, name: str | None = None
) -> Tensor:
    """Copy numbers, an array or another tensor into a new tensor, which owns its memory.

    The dtype is by default the one that numpy gives the values. `name` appears in logs and errors.

    Raises:
        ArgumentError: The values are not numbers, or do not fit the dtype.
        OutOfMemoryError: The device has no room.

    Example:
        >>> npu.tensor([[1, 2], [3, 4]], "float32", name="weights")
        <tensor ... 'weights': float32 (2, 2) on device 0>
    """
    if isinstance(values := _adopted(values), Tensor):
        moved = values.to(values.device if device is None else device)
        copy = moved.astype(values.dtype if dtype is None else dtype)
        copy.name = name
        return copy
    array = operators.host_values(values, None if dtype is None else parse_dtype(dtype))
    return from_host(array, device, name)


@entry_point
def empty(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor that holds whatever its memory held. The dtype is by default float32.

    The host commits the memory only as it is touched.

    Raises:
        OutOfMemoryError: The device has no room.

    Example:
        >>> npu.empty((2, 3), "int8").nbytes
        6
    """
    made = Tensor.__new__(Tensor)  # To call the class with a keyword takes a tenth longer.
    Tensor.__init__(made, shape, dtype, name, device=device)
    return made


@entry_point
def full(
    shape: ShapeLike,
    fill_value: complex,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor that has one value in every element.

    The dtype is by default that of the value, but a Python float gives float32.

    Raises:
        OutOfMemoryError: The device has no room.

    Example:
        >>> npu.full(3, 7).tolist()
        [7, 7, 7]
    """
    if not is_number(fill_value):
        raise ArgumentError(f"fill_value={fill_value!r}: expected a number")
    if dtype is None and type(fill_value) is float:
        dtype = FLOAT32
    value = operators.host_values(fill_value, None if dtype is None else parse_dtype(dtype))
    result = Tensor(shape, value.dtype, name, device=device)
    operators.initialize(result, value)
    return result


@entry_point
def zeros(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor of zeros, as `full` does. The dtype is by default float32.

    Example:
        >>> npu.zeros(2).tolist()
        [0.0, 0.0]
    """
    return full(shape, 0.0, dtype, device, name)


@entry_point
def ones(
    shape: ShapeLike,
    dtype: DTypeLike | None = None,
    device: DeviceLike = None,
    name: str | None = None,
) -> Tensor:
    """Make a tensor of ones, as `full` does. The dtype is by default float32.

    Example:
        >>> npu.ones(2, "int32").tolist()
        [1, 1]
    """
    return full(shape, 1.0, dtype, device, name)


@entry_point
def from_dlpack(source: Any, device: DeviceLike = None, name: str | None = None) -> Tensor:
    """Make a tensor on the memory of another library's array, without a copy.

    The tensor keeps `source` alive. Read-only memory is copied.

    The other way round, `np.from_dlpack(t)` waits for the tensor and gives a writable view of it.
    DLPack carries bfloat16 and float8 too, to any library that takes them, which numpy does not.

    Raises:
        ArgumentError: `source` cannot export its memory to the host.

    Example:
        >>> array = np.zeros(2)
        >>> npu.from_dlpack(array)[0] = 5
        >>> array
        array([5., 0.])
    """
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
