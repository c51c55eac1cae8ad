"""DLPack with bfloat16 and float8, which numpy neither gives nor takes.

They pass numpy as unsigned integers, and the type in the capsule is changed on the way.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_UNSIGNED = 1
_CODES = {"bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9}
_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_CODES |= {"float8_e8m0fnu": 14}
_NAMES = {code: name for name, code in _CODES.items()}
_CODE_OFFSETS_BYTES = {b"dltensor": 20, b"dltensor_versioned": 52}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(source: Any) -> NDArray[Any]:
    """As `np.from_dlpack`."""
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
    def __init__(self, array: NDArray[Any], code: int) -> None:
        self._array, self._code = array.view(f"u{array.itemsize}"), code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        _code_in(capsule).value = self._code
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()


class _AsUnsigned:
    name: str | None = None
    """Of the type that it stands for."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __dlpack__(self, **options: Any) -> Any:
        code = _code_in(capsule := self._source.__dlpack__(**options))
        if name := _NAMES.get(code.value):
            self.name, code.value = name, _UNSIGNED
        return capsule


def _code_in(capsule: object) -> ctypes.c_uint8:
    name = _name_of(capsule)
    if name not in _CODE_OFFSETS_BYTES:
        raise BufferError(f"its DLPack capsule is named {name!r}")
    return ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _CODE_OFFSETS_BYTES[name])
