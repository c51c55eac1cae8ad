"""The layer under a tensor: bytes on a device."""

from __future__ import annotations

import weakref
from typing import NamedTuple, Protocol

import numpy as np

from ccl.errors import ArgumentError, UsageError
from ccl.npu import jobs
from ccl.npu.allocator import CachingAllocator
from ccl.npu.arguments import Array, bytes_at
from ccl.npu.blocks import Block
from ccl.npu.checker import Allocation, Checker
from ccl.npu.hardware import Device
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.pointers import DataPtr
from ccl.npu.runtime import runtime
from ccl.npu.uses import Usage, Use

_new_id = id_generator(IdKind.RAW_TENSOR).new_id


class _View(Protocol):
    """What a storage needs of the tensors that follow it when it moves."""

    _array: Array

    def _offset_bytes(self) -> int: ...

    def _extent(self) -> int: ...


class Storage:
    """Bytes on a device, with no dtype or shape. A tensor and its views share one.

    `Tensor.storage` gives a tensor's own. Make one yourself to wrap `nbytes` of your own memory,
    which must stay valid until the deleter of `data_ptr` runs.

    Example:
        >>> array = np.arange(4, dtype="int32")
        >>> pointer = npu.DataPtr(array.ctypes.data, 0, context=array)
        >>> npu.Tensor.from_storage(npu.Storage(pointer, array.nbytes), (2, 2), "int32").tolist()
        [[0, 1], [2, 3]]
    """

    __slots__ = ("_id", "_nbytes", "_pointer", "_received", "_resizable", "_tensors", "_usage")

    def __init__(self, data_ptr: DataPtr, nbytes: int, *, received: bool = False) -> None:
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
        self._tensors: list[weakref.ref[_View]] = []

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
        """Move to `nbytes` of new memory, keeping the contents. Its tensors move with it.

        The copy goes on the current stream.

        Raises:
            ArgumentError: A tensor on this storage reaches past `nbytes`.
            UsageError: The storage is not `resizable`.
        """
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
        kept_bytes = min(nbytes, self._nbytes)
        source, target = self._bytes(kept_bytes), moved._bytes(kept_bytes)
        regions = [Region(self, source, f"storage {self._id}")], [Region(moved, target, "its copy")]
        jobs.launch("Copy", self.device, *regions, lambda: lambda: np.copyto(target, source))
        offsets = [tensor._offset_bytes() for tensor in tensors]
        moved._usage.version = self._usage.version
        self._pointer, self._nbytes, self._usage = moved._pointer, nbytes, moved._usage
        for tensor, offset in zip(tensors, offsets, strict=True):
            old, buffer, start = tensor._array, self._pointer._buffer, self._pointer._start
            tensor._array = np.ndarray(old.shape, old.dtype, buffer, start + offset, old.strides)

    def _shared(self) -> Storage:
        """The same memory for another library, which this storage's `resize_` does not move."""
        shared = Storage.__new__(Storage)
        shared._own(self._pointer, self._nbytes, self._received)
        shared._id, shared._usage, shared._resizable = self._id, self._usage, False
        return shared

    def _bytes(self, nbytes: int) -> Array:
        return np.frombuffer(self._pointer._buffer, np.uint8, nbytes, self._pointer._start)

    def _adopt(self, tensor: _View) -> None:
        tensors = self._tensors
        tensors.append(weakref.ref(tensor))
        if len(tensors) % 1024 == 0:
            tensors[:] = [reference for reference in tensors if reference() is not None]


class Region(NamedTuple):
    """Elements of a storage, as the operand of a job that has no `Tensor` for them."""

    storage: Storage
    array: Array
    label: str

    @property
    def _pointer(self) -> DataPtr:
        return self.storage._pointer

    def _use(self, writes: bool) -> Use:
        return Use(self.array, self.storage._usage, writes, self.storage._id, self.label)


def allocate(device: Device, nbytes: int) -> Storage:
    """New storage, from the current pool and for the current stream."""
    if nbytes == 0:
        pointer = DataPtr(0, device.index)
        pointer._buffer = bytearray()
        return Storage(pointer, 0)
    thread, index, allocator = runtime.thread, device.index, device.allocator
    queue = device.queues[thread.streams[index]]
    capture = runtime.captures.get(queue)
    pool = capture.pool if capture else thread.pools.get(index)
    block = allocator.allocate(nbytes, queue, pool.id if pool else 0, not thread.capture)
    # Not through the constructors: their checks and defaults are for users' memory, and take time.
    pointer, storage = DataPtr.__new__(DataPtr), Storage.__new__(Storage)
    pointer._deleter, pointer.device = allocator.free, index
    pointer._context = pointer._block = block
    pointer.address = block.address
    pointer._buffer = mapping = block.segment.mapping
    pointer._start = block.address - mapping.address
    storage._own(pointer, nbytes, False)
    if runtime.checker:
        _watch(runtime.checker, pointer, block, storage._usage)
    return storage


def _watch(checker: Checker, pointer: DataPtr, block: Block, usage: Usage) -> None:
    """Check the allocation, and have the checker told of its release."""
    queue, free = block.bin.queue, runtime.devices[pointer.device].allocator.free
    allocation = Allocation(block.segment, block.address, block.address + block.size, queue)

    def note_and_free(block: Block) -> None:
        checker.note_release(allocation, usage, block.users or ())
        free(block)

    pointer._deleter = note_and_free
    if queue not in runtime.captures:
        checker.check_allocation(allocation, usage)
