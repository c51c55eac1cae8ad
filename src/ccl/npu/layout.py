"""`TensorBase`: a tensor's identity and layout, which is all that operators need of one."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from ccl.npu.arguments import Array, ShapeLike, address_of
from ccl.npu.pointers import DataPtr
from ccl.npu.storage import Storage
from ccl.npu.uses import Use


class ViewInfo(NamedTuple):
    """Where a view came from, as `Tensor.view_info` tells it and errors show it.

    Example:
        >>> npu.zeros(6, name="flat").view(2, 3).view_info
        ViewInfo(source_id=..., source_name='flat', shape=(2, 3))
    """

    source_id: int
    """The id of the tensor that the view was taken from."""
    source_name: str | None
    """That tensor's name at the time."""
    shape: tuple[int, ...]
    """The shape of the view."""


class TensorBase:
    """A dtype, sizes, strides and an offset, over a `Storage`."""

    __slots__ = ("__weakref__", "_array", "_device", "_id", "_label", "_source", "_storage")
    _array: Array  # Reading it waits for nothing.
    _device: int
    _id: int
    _label: tuple[int, str | None]  # A call takes this along, for its errors.
    _source: ViewInfo | None
    _storage: Storage

    def new_empty(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> Self:
        raise NotImplementedError

    @property
    def _pointer(self) -> DataPtr:
        return self._storage._pointer

    def _use(self, writes: bool) -> Use:
        return Use(self._array, self._storage._usage, writes, self._id, self._describe())

    def _describe(self) -> str:
        label = f"tensor {self._id} {self.name!r}" if self.name else f"tensor {self._id}"
        if source := self._source:
            name = f" {source.source_name!r}" if source.source_name else ""
            return f"{label} (a view of tensor {source.source_id}{name})"
        return label

    def _offset_bytes(self) -> int:
        return address_of(self._array) - self._storage._pointer.address if self._array.size else 0

    def _extent(self) -> int:
        """How many bytes of the storage it needs."""
        end = byte_bounds(self._array)[1]
        return end - self._storage._pointer.address if self._array.size else 0

    def __repr__(self) -> str:
        return f"<{self._describe()}: {self.dtype} {self.shape} on device {self._device}>"

    @property
    def name(self) -> str | None:
        """What logs, traces and errors call the tensor, beside its id. It can be set."""
        return self._label[1]

    @name.setter
    def name(self, name: str | None) -> None:
        self._label = self._id, name

    @property
    def id(self) -> int:
        """The number by which logs, dumps and errors name the tensor.

        It belongs to this object and not to its memory, so every view, copy and clone has a new
        one.
        """
        return self._id

    @property
    def view_info(self) -> ViewInfo | None:
        """What it is a view of, or None if it is no view."""
        return self._source

    @property
    def device(self) -> int:
        """The index of its device."""
        return self._device

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._array.shape

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return self._array.ndim

    @property
    def nbytes(self) -> int:
        """The bytes of its own elements, which may be fewer than its storage has."""
        return self._array.nbytes

    @property
    def version(self) -> int:
        """A count that rises with each write that is issued, through any view of the storage."""
        return self._storage._usage.version

    _version = version

    @property
    def _cdata(self) -> int:
        """The address of the object that holds the layout: equal only for one and the same."""
        return id(self)

    def numel(self) -> int:
        """How many elements it has."""
        return self._array.size

    def stride(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        return tuple(step // self._array.itemsize for step in self._array.strides)

    def storage(self) -> Storage:
        """The bytes under it, which its views share."""
        return self._storage

    def storage_offset(self) -> int:
        """Where in the storage its first element is, in elements."""
        return self._offset_bytes() // self._array.itemsize

    def data_ptr(self) -> int:
        """The address of its first element."""
        return self._storage._pointer.address + self._offset_bytes()

    def is_contiguous(self) -> bool:
        """Whether its elements lie in row-major order, with no gaps."""
        return self._array.flags.c_contiguous
