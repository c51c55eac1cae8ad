"""DLPack, where numpy falls short.

bfloat16 and float8 pass numpy as unsigned integers, and the capsule's type is changed on the way.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_UNSIGNED = 1
_CODES = {"bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9}
_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_CODES |= {"float8_e8m0fnu": 14}
_NAMES = {code: name for name, code in _CODES.items()}
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_TENSOR_OFFSETS_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET_BYTES = 24
_ON_HOST = 1

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Description(NamedTuple):
    """The memory that an object exports."""

    address: int
    shape: list[int]
    strides_bytes: list[int] | None
    dtype: np.dtype[Any]
    is_read_only: bool
    owner: object
    """It keeps the memory alive."""


def describe(source: Any) -> Description:
    """Read the export of any device. A type that numpy lacks is given as bytes of its size."""
    device_type, _ = map(int, source.__dlpack_device__())
    options = {} if device_type == _ON_HOST else {"stream": -1}
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # The protocol's way to say that it is older.
        capsule = source.__dlpack__(**options)
    tensor, name = _tensor_in(capsule), _name_of(capsule)
    header = _pointer_of(capsule, name)
    is_versioned = name != b"dltensor"
    if is_versioned and (major := ctypes.c_uint32.from_address(header).value) != 1:
        raise BufferError(f"its DLPack has the major version {major}, expected 1")
    if tensor.ndim < 0 or (tensor.ndim and not tensor.shape):
        raise BufferError(f"its DLPack tensor has {tensor.ndim} dimensions, and no shape")
    itemsize, kind = tensor.bits * tensor.lanes // 8, _KINDS.get(tensor.code, "V")
    strides = [n * itemsize for n in tensor.strides[: tensor.ndim]] if tensor.strides else None
    flags = ctypes.c_uint64.from_address(header + _FLAGS_OFFSET_BYTES)
    return Description(
        tensor.data + tensor.byte_offset,
        tensor.shape[: tensor.ndim],
        strides,
        np.dtype(f"{kind if tensor.lanes == 1 else 'V'}{itemsize}"),
        is_versioned and bool(flags.value & 1),
        (source, capsule),
    )


def from_dlpack(source: Any) -> NDArray[Any]:
    """As `np.from_dlpack`, but for bfloat16 and float8 too."""
    if hasattr(source, "is_neg") and source.is_neg():  # Torch would export it without the sign.
        raise BufferError("it is a lazily negated view; pass its resolve_neg()")
    try:
        return np.from_dlpack(source)
    except (BufferError, RuntimeError):
        array = np.from_dlpack(unsigned := _AsUnsigned(source))
    import ml_dtypes

    return array.view(getattr(ml_dtypes, unsigned.name)) if unsigned.name else array


def exportable(array: NDArray[Any]) -> Any:
    """The array, for another library's `from_dlpack`."""
    code = _CODES.get(array.dtype.type.__name__)  # `dtype.name` takes microseconds.
    return _Recoded(array, code) if code else array


class _Recoded:
    """Exports an array of a type that numpy cannot, under that type's DLPack code."""

    def __init__(self, array: NDArray[Any], code: int) -> None:
        self._array, self._code = array.view(f"u{array.itemsize}"), code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        _tensor_in(capsule).code = self._code
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class _AsUnsigned:
    """Passes another library's export on, with a type that numpy lacks as unsigned integers."""

    name: str | None = None  # Of the type that was replaced, if one was.

    def __init__(self, source: Any) -> None:
        self._source = source

    def __dlpack__(self, **options: Any) -> Any:
        tensor = _tensor_in(capsule := self._source.__dlpack__(**options))
        if name := _NAMES.get(tensor.code):
            self.name, tensor.code = name, _UNSIGNED
        return capsule


def _tensor_in(capsule: object) -> _DLTensor:
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name not in _TENSOR_OFFSETS_BYTES:
        raise BufferError(f"its DLPack capsule is named {name!r}")
    return _DLTensor.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS_BYTES[name])
