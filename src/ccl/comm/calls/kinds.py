"""The kinds of array that callers pass, so that a result can be of the same one."""

import array
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ccl.dlpack import exportable
from ccl.engine import _engine as native
from ccl.npu import creation, external
from ccl.npu.tensors import Tensor

Array: TypeAlias = NDArray[Any]

_BYTES_KINDS: dict[str, Callable[[memoryview], object]] = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
}

native.describe_device_tensors(*external.tensor_layout())


def load_torch_views() -> None:
    """Have the engine recognise torch's tensors, unless torch is still being imported."""
    if hasattr(sys.modules["torch"], "nn"):
        from ccl.comm.calls import torch_views  # noqa: F401


def kind_of(value: object) -> str:
    """All that `as_kind` needs, on any rank: such as 'npu', 'torch.int8', 'array.d' or 'numpy'."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return str(value.dtype)
    if isinstance(value, Tensor):
        return "npu"
    if isinstance(value, array.array):
        return f"array.{value.typecode}"
    for kind in (bytes, bytearray, memoryview):
        if isinstance(value, kind):
            return kind.__name__
    return "numpy"


def as_kind(result: Array, kind: str, device: int | None = None) -> object:
    """An array that the library allocated, as an object of that kind."""
    if kind == "numpy":
        return result
    if kind.startswith("torch."):
        return _to_torch(result, kind.removeprefix("torch."))
    if kind == "npu":
        return creation.tensor(result, device=device)
    if kind in _BYTES_KINDS:
        return _BYTES_KINDS[kind](result.data)
    return array.array(kind.removeprefix("array."), result.tobytes())


def as_kind_of(result: Array, x: Any) -> object:
    """The same, where x is at hand: so it can be of any library that has the array API."""
    kind = kind_of(x)
    if kind == "numpy" and hasattr(x, "__dlpack__") and hasattr(x, "__array_namespace__"):
        return x.__array_namespace__().from_dlpack(exportable(result))
    return as_kind(result, kind)


def lazy_view_behind(array: Array) -> str | None:
    """'conjugate' or 'negative', for the copy that stands for such a view of a torch tensor."""
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return getattr(base, "lazy_view", None)


def _to_torch(result: Array, dtype_name: str) -> object:
    import torch

    if result.dtype.isbuiltin == 1 and result.dtype.kind != "V":
        return torch.from_numpy(result)
    return torch.from_numpy(result.view(f"i{result.itemsize}")).view(getattr(torch, dtype_name))
