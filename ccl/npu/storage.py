"""The two layers under a tensor: `Storage`, which is bytes, over `DataPtr`, which owns them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ccl.errors import ArgumentError, UsageError
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.runtime import runtime

if TYPE_CHECKING:
    from ccl.npu.allocator import Block, CachingAllocator
    from ccl.npu.checker import History
    from ccl.npu.hardware import Device
    from ccl.npu.lanes import Clock, Lane
    from ccl.npu.tensors import Tensor

Array = NDArray[Any]

_new_id = id_generator(IdKind.RAW_TENSOR).new_id


class DataPtr:
    """An address on a device. `deleter(context)` runs once, when the last reference goes."""

    __slots__ = ("_block", "_buffer", "_context", "_deleter", "_start", "address", "device")

    def __init__(
        self,
        address: int,
        device: int,
        deleter: Callable[[Any], object] | None = None,
        context: object = None,
    ) -> None:
        self._deleter = deleter
        self._context = context
        self.address = address
        self.device = device
        self._block: Block | None = None
        # The memory as numpy takes it: `address` is `_start` bytes into `_buffer`.
        self._buffer: Any = None
        self._start = 0

    def __del__(self) -> None:
        if self._deleter:
            self._deleter(self._context)

    def _record(self, lane: Lane) -> None:
        """Once freed, the memory is not reused until `lane` has run what it has by then."""
        if block := self._block:
            block.users = {**(block.users or {}), lane: 0}


class Usage:
    """What has been done to a storage. Queued jobs hold this, and so do not keep it allocated."""

    __slots__ = ("history", "queued_writes", "version")

    def __init__(self) -> None:
        self.version = 0
        self.queued_writes: Clock | None = None
        self.history: History | None = None


class Storage:
    """Bytes on a device, with no dtype or shape. A tensor and its views share one."""

    __slots__ = ("_id", "_nbytes", "_pointer", "_received", "_resizable", "_tensors", "_usage")

    def __init__(self, data_ptr: DataPtr, nbytes: int, *, received: bool = False) -> None:
        """Wrap `nbytes` of memory at `data_ptr`, which must stay valid until its deleter runs."""
        if not isinstance(data_ptr, DataPtr) or type(nbytes) is not int:
            raise ArgumentError(f"Storage({data_ptr!r}, {nbytes!r}): expected a DataPtr and a size")
        if (block := data_ptr._block) and not 0 <= nbytes <= block.requested:
            raise ArgumentError(f"nbytes={nbytes}: that allocation has {block.requested} bytes")
        if data_ptr._buffer is None:
            if nbytes < 0 or data_ptr.address <= 0:
                raise ArgumentError(f"cannot wrap {nbytes} bytes at address {data_ptr.address}")
            data_ptr.device = runtime.device(data_ptr.device).index
            data_ptr._buffer = bytes_at(data_ptr.address, nbytes, data_ptr._context)
        self._own(data_ptr, nbytes, received)

    def _own(self, data_ptr: DataPtr, nbytes: int, received: bool) -> None:
        self._resizable = data_ptr._block is not None or data_ptr.address == 0
        self._id = _new_id()
        self._pointer = data_ptr
        self._nbytes = nbytes
        self._received = received
        self._usage = Usage()
        self._tensors: list[weakref.ref[Tensor]] = []

    @property
    def id(self) -> int:
        """A number from the counter `IdKind.RAW_TENSOR`. It stays the same after `resize_`."""
        return self._id

    @property
    def data_ptr(self) -> DataPtr:
        """The owner of its memory."""
        return self._pointer

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self._nbytes

    @property
    def device(self) -> int:
        """The index of its device."""
        return self._pointer.device

    @property
    def resizable(self) -> bool:
        """False for memory that was not allocated here."""
        return self._resizable

    @property
    def received(self) -> bool:
        """Whether it came from another process."""
        return self._received

    @property
    def allocator(self) -> CachingAllocator | None:
        """The allocator that `resize_` would use, if any. Its members are private."""
        return runtime.device(self.device).allocator if self._resizable else None

    def resize_(self, nbytes: int) -> None:
        """Move to `nbytes` of new memory, keeping the contents. Its tensors follow."""
        from ccl.npu.operators import copy_into
        from ccl.npu.tensors import Tensor

        if not self._resizable:
            raise UsageError(
                f"storage {self._id} was not allocated here and cannot be resized; clone the tensor"
            )
        tensors = [tensor for reference in self._tensors if (tensor := reference()) is not None]
        needed = max((tensor._extent() for tensor in tensors), default=0)
        if type(nbytes) is not int or nbytes < needed:
            raise ArgumentError(
                f"resize_({nbytes!r}): expected at least the {needed} bytes that tensors on "
                f"storage {self._id} reach"
            )
        moved = allocate(runtime.device(self.device), nbytes)
        kept = (min(nbytes, self._nbytes),)
        target, source = (Tensor.from_storage(storage, kept, np.uint8) for storage in (moved, self))
        copy_into(target, source)
        offsets = [tensor._offset_bytes() for tensor in tensors]
        moved._usage.version = self._usage.version
        self._pointer, self._nbytes, self._usage = moved._pointer, nbytes, moved._usage
        for tensor, offset in zip(tensors, offsets, strict=True):
            old, buffer, start = tensor._array, self._pointer._buffer, self._pointer._start
            tensor._array = np.ndarray(old.shape, old.dtype, buffer, start + offset, old.strides)

    def _adopt(self, tensor: Tensor) -> None:
        tensors = self._tensors
        tensors.append(weakref.ref(tensor))
        if len(tensors) % 1024 == 0:
            tensors[:] = [reference for reference in tensors if reference() is not None]


def allocate(device: Device, nbytes: int) -> Storage:
    """New storage, from the current pool and for the current stream."""
    if nbytes == 0:
        pointer = DataPtr(0, device.index)
        pointer._buffer = bytearray()
        return Storage(pointer, 0)
    thread, index, allocator = runtime.thread, device.index, device.allocator
    lane = thread.lanes.get(index) or device.default_lane
    pool = lane.capture.pool if lane.capture else thread.pools.get(index)
    block = allocator.allocate(nbytes, lane, pool.id if pool else 0)
    # Not through the constructors: their checks and defaults are for users' memory, and take time.
    pointer, storage = DataPtr.__new__(DataPtr), Storage.__new__(Storage)
    pointer._deleter, pointer.device = allocator.free, index
    pointer._context = pointer._block = block
    pointer.address = block.address
    pointer._buffer = mapping = block.segment.mapping
    pointer._start = block.address - mapping.address
    storage._own(pointer, nbytes, False)
    if runtime.checker:
        runtime.checker.watch_allocation(pointer, block, storage._usage)
    return storage


class _Memory:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
        self.owner = owner


def bytes_at(address: int, nbytes: int, owner: object) -> Array:
    """The memory at `address`, as an array that keeps `owner` alive."""
    return np.asarray(_Memory(address, nbytes, owner))


def address_of(array: Array) -> int:
    """Where the array's first element is."""
    return int(array.__array_interface__["data"][0])
