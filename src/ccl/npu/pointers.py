"""Ownership of device memory."""

from collections.abc import Callable
from typing import Any, Protocol

from ccl.npu.blocks import Block
from ccl.npu.queues import StreamQueue
from ccl.npu.uses import Use


class DataPtr:
    """An address on a device, and the ownership of the memory there.

    `deleter(context)` runs once, when the last reference goes. `Storage` shows how to wrap memory
    of your own with one.

    Attributes:
        address: Where the memory begins.
        device: The index of its device.

    Example:
        >>> array = np.zeros(4)
        >>> pointer = npu.DataPtr(array.ctypes.data, 0, lambda _: print("freed"), context=array)
        >>> del pointer
        freed
    """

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

    def _record(self, queue: StreamQueue) -> None:
        """Once freed, the memory is not reused until `queue` has run what it has by then."""
        if block := self._block:
            block.users = {**(block.users or {}), queue: 0}


class Operand(Protocol):
    """What a job can read or write: a tensor, or some elements of a storage."""

    @property
    def _pointer(self) -> DataPtr: ...

    def _use(self, writes: bool) -> Use: ...
