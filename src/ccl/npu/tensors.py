"""`Tensor`: its making, views, copies and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ccl.dlpack import exportable
from ccl.errors import ArgumentError
from ccl.npu import jobs, operators
from ccl.npu.arguments import Array, ShapeLike, bytes_at, parse_dtype, parse_index, parse_shape
from ccl.npu.gradients import NO_AUTOGRAD_DATA, GradientHolder
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.layout import ViewInfo
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.storage import Storage, allocate
from ccl.npu.streams import Stream, queue_of
from ccl.tracebacks import entry_points

_DLPACK_CPU = 1
_new_id = id_generator(IdKind.TENSOR_INDEX).new_id

Operand: TypeAlias = "Tensor | complex | np.generic"
_Binary = Callable[["Tensor", Operand], "Tensor"]


def _decline(tensor: Tensor, other: object) -> Tensor:
    """An array would decline in turn, and then `==` gives False and `+` speaks of concatenation."""
    if isinstance(other, np.ndarray):
        raise TypeError(
            f"cannot combine or compare {tensor!r} with an array; use the tensor's numpy(), or "
            "npu.tensor(array)"
        )
    return NotImplemented  # type: ignore[no-any-return]


def _arithmetic(op_type: str) -> tuple[_Binary, _Binary, _Binary]:
    """The plain, reflected and in-place special methods of an operator."""

    def special(apply: _Binary) -> _Binary:
        def method(self: Tensor, other: Operand) -> Any:
            try:
                return apply(self, other)
            except TypeError:
                return _decline(self, other)

        return method

    return (
        special(lambda self, other: operators.apply(op_type, self, other)),
        special(lambda self, other: operators.apply(op_type, other, self)),
        special(lambda self, other: operators.apply(op_type, self, other, out=self)),
    )


@entry_points
class Tensor(GradientHolder):
    """An array on a device. `Tensor(shape)` is uninitialised, like `empty`.

    Tensors have the operators `+ - * / ** @ < <= > >= == !=` and `abs`, with numpy's broadcasting
    and result types. Operands are numbers or tensors on the same device: a tensor on another device
    raises `ccl.ArgumentError`. Every operation goes on the current stream.

    Slices and `copy.copy` give views, which share the storage and its `version`. Index arrays and
    pickling give copies, which own their memory.

    Example:
        >>> x = npu.tensor([[1, 2], [3, 4]])
        >>> x[0] *= 10
        >>> (x.T + 1).tolist()
        [[11, 4], [21, 5]]
    """

    __slots__ = ()
    __array_ufunc__ = None  # Makes numpy's scalars defer to the reflected methods.

    def __init__(
        self,
        shape: ShapeLike = 0,
        dtype: DTypeLike | None = None,
        name: str | None = None,
        *,
        device: DeviceLike = None,
    ) -> None:
        sizes, dtype = parse_shape(shape), parse_dtype(dtype)
        storage = allocate(runtime.device(device), math.prod(sizes) * dtype.itemsize)
        try:
            array = np.ndarray(sizes, dtype, storage._pointer._buffer, storage._pointer._start)
        except ValueError as error:
            raise ArgumentError(f"shape={shape!r}: {error}") from None
        self._attach(storage, array, name)

    @classmethod
    def from_storage(
        cls,
        storage: Storage,
        shape: ShapeLike,
        dtype: DTypeLike,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> Tensor:
        """Make a tensor on existing storage. `strides` and `offset` count elements.

        Raises:
            ArgumentError: The tensor would reach outside the storage.
        """
        if not isinstance(storage, Storage):
            raise ArgumentError(f"storage={storage!r}: expected a Storage, such as t.storage()")
        sizes, dtype = parse_shape(shape), parse_dtype(dtype)
        steps = None if strides is None else tuple(step * dtype.itemsize for step in strides)
        window = storage._bytes(storage.nbytes)
        try:
            array = np.ndarray(sizes, dtype, window, offset * dtype.itemsize, steps)
        except (TypeError, ValueError):
            raise ArgumentError(
                f"{dtype} of shape {sizes}, strides {strides} and offset {offset} does not fit "
                f"the {storage.nbytes} bytes of storage {storage.id}"
            ) from None
        tensor = cls.__new__(cls)
        tensor._attach(storage, array, None)
        return tensor

    def _attach(self, storage: Storage, array: Array, name: str | None) -> None:
        self._id = _new_id()
        self._label = self._id, name
        self._storage = storage
        self._array = array
        self._device = storage._pointer.device
        self._source = None
        self._autograd = NO_AUTOGRAD_DATA
        storage._adopt(self)

    def _alias(self, array: Array) -> Tensor:
        view = Tensor.__new__(Tensor)
        view._attach(self._storage, array, None)
        view._source = ViewInfo(self._id, self.name, array.shape)
        return view

    @property
    def data(self) -> Tensor:
        """A view of the whole. Assigning to it moves this tensor onto the other's storage."""
        return self._alias(self._array)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise ArgumentError(f"data={other!r}: expected a ccl.npu.Tensor")
        self._storage._tensors[:] = [ref for ref in self._storage._tensors if ref() is not self]
        self._storage, self._array, self._device = other._storage, other._array, other._device
        self._storage._adopt(self)

    def record_stream(self, stream: Stream) -> None:
        """Once this memory is freed, keep it from reuse until `stream` has caught up.

        Call this before you drop a tensor that is used by the operators of another stream than the
        one that allocated it. Collectives do that for you.
        """
        self._storage._pointer._record(queue_of(stream))

    # Views and copies.

    def view(self, *shape: Any) -> Tensor:
        """Give a view in another shape, in which one size may be -1.

        Raises:
            ArgumentError: The element count differs, or the strides allow no such view.
        """
        sizes = parse_shape(shape[0] if len(shape) == 1 else shape, smallest=-1)
        try:
            return self._alias(self._array.reshape(sizes, copy=False))
        except ValueError as error:
            raise ArgumentError(
                f"cannot view {self!r} as {sizes} ({error}); the element count must stay the "
                "same, and reshape copies where the strides allow no view"
            ) from None

    def reshape(self, *shape: Any) -> Tensor:
        """Give a view in another shape if the strides allow one, and otherwise a copy."""
        try:
            return self.view(*shape)
        except ArgumentError:
            if self.is_contiguous():
                raise
        return self.clone().view(*shape)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self._alias(self._array.T)

    def __copy__(self) -> Tensor:
        copy = self._alias(self._array)
        copy.name = self.name
        return copy

    def new_empty(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
        """Make an uninitialised tensor on the same device, by default of the same dtype."""
        return Tensor(shape, self.dtype if dtype is None else dtype, device=self._device)

    def clone(self) -> Tensor:
        """Make a contiguous copy on the same device."""
        return self.astype(self.dtype)

    def contiguous(self) -> Tensor:
        """Give this tensor if it is contiguous, and otherwise a copy that is."""
        return self if self.is_contiguous() else self.clone()

    def astype(self, dtype: DTypeLike) -> Tensor:
        """Make a contiguous copy with that dtype."""
        return self.new_empty(self.shape, dtype).copy_(self)

    def to(self, device: DeviceLike) -> Tensor:
        """Give this tensor if it is on `device`, and otherwise a copy, which waits like `numpy`."""
        index = runtime.device(device).index
        return self if index == self._device else from_host(self.numpy(), index, self.name)

    def copy_(self, source: Any) -> Tensor:
        """Take the values of a tensor, array or number, broadcast and cast as needed."""
        operators.copy_into(self, source)
        return self

    def fill_(self, value: complex) -> Tensor:
        """Set every element to `value`, and return this tensor."""
        return self.copy_(value)

    def zero_(self) -> Tensor:
        """Set every element to 0, and return this tensor."""
        return self.copy_(0)

    def __getitem__(self, index: Any) -> Tensor:
        parts, is_view = parse_index(index)
        return self._alias(self._array[parts]) if is_view else operators.gather(self, parts)

    def __setitem__(self, index: Any, source: Any) -> None:
        parts, is_view = parse_index(index)
        if is_view:
            operators.copy_into(self._alias(self._array[parts]), source)
        else:
            operators.copy_into(self, source, parts)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # To the host.

    def numpy(self) -> Array:
        """Copy the tensor to the host.

        This blocks for the current stream and for queued writes to the storage, and raises as
        `Stream.synchronize` does. `np.from_dlpack(t)` waits likewise, and gives a writable view.
        """
        jobs.wait_for_host_access("a copy to the host", self)
        return self._array.copy()

    def tolist(self) -> Any:
        """Wait as `numpy` does, and give the values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Wait as `numpy` does, and give the only element as a Python number."""
        if self._array.size != 1:
            raise ArgumentError(f"{self!r} is not one number; index or reduce it, or use numpy()")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError(f"{self!r} would be copied; np.from_dlpack gives a view")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_host, (self.numpy(), self._device, self.name)

    def __dlpack__(self, *, stream: object = None, **options: Any) -> Any:
        jobs.wait_for_host_access("a DLPack export", self)
        array, pointer = self._array, self._storage._pointer
        if array.size:  # The consumer's view must keep the block allocated, not just mapped.
            memory = bytes_at(pointer.address, self._storage.nbytes, pointer)
            array = np.ndarray(self.shape, self.dtype, memory, self._offset_bytes(), array.strides)
        return exportable(array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    # Arithmetic.

    __add__, __radd__, __iadd__ = _arithmetic("Add")
    __sub__, __rsub__, __isub__ = _arithmetic("Sub")
    __mul__, __rmul__, __imul__ = _arithmetic("Mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("Div")
    __pow__, __rpow__, __ipow__ = _arithmetic("Pow")
    __gt__, __lt__ = _arithmetic("Greater")[:2]
    __ge__, __le__ = _arithmetic("GreaterEqual")[:2]
    __eq__: Any = _arithmetic("Equal")[0]
    __ne__: Any = _arithmetic("NotEqual")[0]
    __hash__ = object.__hash__  # As in PyTorch, a tensor is a key by its identity.

    def __matmul__(self, other: Tensor) -> Tensor:
        return operators.matmul(self, other) if isinstance(other, Tensor) else _decline(self, other)

    def __rmatmul__(self, other: object) -> Tensor:
        return _decline(self, other)

    def __neg__(self) -> Tensor:
        return operators.apply("Neg", self)

    def __abs__(self) -> Tensor:
        return operators.apply("Abs", self)

    def add_(self, other: Operand) -> Tensor:
        """Add in place, and return this tensor."""
        return operators.apply("Add", self, other, out=self)

    def sub_(self, other: Operand) -> Tensor:
        """Subtract in place, and return this tensor."""
        return operators.apply("Sub", self, other, out=self)

    def mul_(self, other: Operand) -> Tensor:
        """Multiply in place, and return this tensor."""
        return operators.apply("Mul", self, other, out=self)

    def div_(self, other: Operand) -> Tensor:
        """Divide in place, and return this tensor."""
        return operators.apply("Div", self, other, out=self)

    def relu(self) -> Tensor:
        """A new tensor, with 0 for each negative element."""
        return operators.apply("Maximum", self, 0)

    def exp(self) -> Tensor:
        """A new tensor, with e to the power of each element."""
        return operators.apply("Exp", self)

    def sqrt(self) -> Tensor:
        """A new tensor, with the square root of each element."""
        return operators.apply("Sqrt", self)

    def tanh(self) -> Tensor:
        """A new tensor, with the hyperbolic tangent of each element."""
        return operators.apply("Tanh", self)

    def sum(self, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        """The sum along those axes, by default all. Narrower floats are added in float32."""
        return operators.reduce("ReduceSum", np.sum, self, axis, keepdims)

    def mean(self, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
        """The mean along those axes, by default all. Narrower floats are added in float32."""
        return operators.reduce("ReduceMean", np.mean, self, axis, keepdims)


def from_host(values: Array, device: DeviceLike, name: str | None) -> Tensor:
    """A new tensor with a copy of `values`. Users' pickles name it, so it must not move."""
    tensor = Tensor(values.shape, values.dtype, name, device=device)
    operators.initialize(tensor, values)
    return tensor
