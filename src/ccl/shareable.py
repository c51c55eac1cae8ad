"""`ccl.empty` and `ccl.zeros`: numpy arrays that are cut from a few large segments.

A block keeps its size for good, and goes back to a list of that size when its array is dropped.
The latest to come back keep their pages, so that a loop does not pay for page faults.
"""

import collections
import dataclasses
import math
import mmap
import operator
import os
import select
import weakref
from _thread import allocate_lock
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ccl import machine
from ccl.errors import ArgumentError, TooLargeError, show
from ccl.segment import Segment
from ccl.tracebacks import tidy_error

ShapeLike = SupportsIndex | Sequence[SupportsIndex]

_LEAST_BLOCK_BYTES = 64
_LEAST_SEGMENT_BYTES = 64 << 20
_MOST_KEPT_BYTES = 512 << 20
_MOST_AXES = 64
_PROMPT_BYTES = 64 << 10  # A smaller block comes back at the next allocation, and not at once.


def empty(shape: ShapeLike, dtype: DTypeLike = float) -> NDArray[Any]:
    """Make a numpy array as `np.empty` does, in memory that the other ranks of the host can map.

    Calls on it, or on a contiguous view of it, copy the data once where they would copy it twice.
    It needs no communicator, does not block, and is freed like any array, but cannot be resized in
    place. A process keeps up to 512 MiB of freed pages for the next ones, besides those of arrays
    under 4 KiB.

    A forked child shares the arrays that were alive at the fork, so each side sees the other's
    later writes to them. Either side may drop them, and their memory is kept until the child ends.

    Raises:
        ArgumentError: The dtype holds Python objects, or the array cannot be allocated.

    Example:
        >>> ccl.empty((2, 3), np.float32).shape
        (2, 3)
    """
    return _allocate(shape, dtype, False)


def zeros(shape: ShapeLike, dtype: DTypeLike = float) -> NDArray[Any]:
    """Make an array as `ccl.empty` does, and fill it with zeros.

    Example:
        >>> comm.all_reduce(ccl.zeros(2))
        array([0., 0.])
    """
    return _allocate(shape, dtype, True)


def checked_form(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """The shape, the dtype and the bytes of an array that processes can share."""
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"dtype={show(dtype)}, expected one such as np.float32") from None
    if dtype.hasobject or not dtype.itemsize:
        raise ArgumentError(f"dtype={dtype}, expected one of a fixed size that holds no objects")
    try:
        is_sequence = type(shape) is not int and np.iterable(shape)
        lengths = tuple(map(operator.index, shape)) if is_sequence else (operator.index(shape),)
    except TypeError:
        lengths = (-1,)
    if lengths and (min(lengths) < 0 or len(lengths) > _MOST_AXES):
        raise ArgumentError(f"shape={show(shape)}, expected a few lengths, such as 8 or (2, 4)")
    return lengths, dtype, math.prod(lengths) * dtype.itemsize


@dataclasses.dataclass(eq=False, slots=True)
class _Block:
    segment: Segment
    offset_bytes: int
    nbytes: int
    pid: int = dataclasses.field(default_factory=os.getpid)
    is_zeroed: bool = True
    n_earlier_forks: int = 0
    """When its array was made."""


class _Use(weakref.ref[NDArray[Any]]):
    """Of a block, by an array. Every view of that array keeps it alive."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


_blocks_in_use: dict[_Use, _Block] = {}
_dropped: list[_Use] = []


class _Forks:
    """A forked child shares the arrays that were alive, so their blocks wait for its end. It holds
    one end of a pipe until then."""

    def __init__(self) -> None:
        self.count = 0
        self._pipes: dict[int, int] = {}  # Each with the number of its fork.
        self._childrens_ends: list[int] = []
        self._waiting: list[tuple[_Block, int]] = []

    def begin(self) -> None:
        self.count += 1
        ours, theirs = os.pipe()
        self._pipes[ours] = self.count
        self._childrens_ends.append(theirs)

    def end_in_parent(self) -> None:
        if self._childrens_ends:
            os.close(self._childrens_ends.pop(0))

    def unshared(self, dropped: list[_Block]) -> list[_Block]:
        """Of these and of earlier ones, the blocks that no child can be using."""
        if not self._pipes:
            return dropped
        free = [block for block in dropped if block.n_earlier_forks == self.count]
        shared = [(block, self.count) for block in dropped if block.n_earlier_forks < self.count]
        if self._forget_the_ended() or shared:
            waiting, self._waiting = [*self._waiting, *shared], []
            for block, last in waiting:
                if any(block.n_earlier_forks < number <= last for number in self._pipes.values()):
                    self._waiting.append((block, last))
                else:
                    free.append(block)
        return free

    def _forget_the_ended(self) -> bool:
        poller = select.poll()
        for pipe in self._pipes:
            poller.register(pipe, select.POLLHUP)
        for pipe, _ in (ended := poller.poll(0)):
            del self._pipes[pipe]
            os.close(pipe)
        return bool(ended)


class _Pool:
    def __init__(self) -> None:
        self.pid, self.lock, self.forks = os.getpid(), allocate_lock(), _Forks()
        self._free: dict[int, list[_Block]] = collections.defaultdict(list)
        self._kept: dict[_Block, None] = {}  # The free blocks that have pages, the oldest first.
        self._kept_bytes = self._total_bytes = 0
        self._rest: _Block | None = None

    def take(self, nbytes: int) -> _Block:
        """Its size is one of at most four between each power of two and the next."""
        step_bytes = max(_LEAST_BLOCK_BYTES, 1 << (nbytes - 1).bit_length() >> 3)
        nbytes += -nbytes % max(step_bytes, mmap.PAGESIZE * (nbytes > mmap.PAGESIZE))
        if not (free := self._free[nbytes]):
            return self._cut(nbytes)
        block = free.pop()
        if self._kept.pop(block, True) is None:
            self._kept_bytes -= nbytes
        return block

    def give_back(self, block: _Block) -> None:
        block.is_zeroed = False
        self._free[block.nbytes].append(block)
        if not block.nbytes % mmap.PAGESIZE:
            self._kept[block] = None
            self._kept_bytes += block.nbytes
            self.trim(_MOST_KEPT_BYTES)

    def trim(self, most_kept_bytes: int) -> None:
        while self._kept and self._kept_bytes > most_kept_bytes:
            del self._kept[block := next(iter(self._kept))]
            self._kept_bytes -= block.nbytes
            block.segment.mapping.drop_pages(block.offset_bytes, block.nbytes)
            block.is_zeroed = True

    def _cut(self, nbytes: int) -> _Block:
        alignment_bytes = _LEAST_BLOCK_BYTES if nbytes % mmap.PAGESIZE else mmap.PAGESIZE
        rest = self._rest
        if not rest or nbytes + -rest.offset_bytes % alignment_bytes > rest.nbytes:
            # Each is larger than the last, so that any number of arrays need few descriptors.
            segment_bytes = max(nbytes, _LEAST_SEGMENT_BYTES, self._total_bytes // 4)
            rest = _Block(Segment(segment_bytes), 0, segment_bytes)
            self._total_bytes += segment_bytes
        used_bytes = nbytes + -rest.offset_bytes % alignment_bytes
        end_bytes = rest.offset_bytes + used_bytes
        self._rest = _Block(rest.segment, end_bytes, rest.nbytes - used_bytes)
        return _Block(rest.segment, end_bytes - nbytes, nbytes)


_pool = _Pool()


def _allocate(shape: ShapeLike, dtype: DTypeLike, zeroed: bool) -> NDArray[Any]:
    try:
        lengths, dtype, nbytes = checked_form(shape, dtype)
    except ArgumentError as error:
        tidy_error(error)
        raise
    if not nbytes:
        return np.empty(lengths, dtype)
    if nbytes > machine.MEMORY_BYTES:
        raise _too_large(lengths, nbytes, "this machine has less memory")
    pool = _pool
    try:
        with pool.lock:
            _take_back(pool)
            block = pool.take(nbytes)
            block.n_earlier_forks = pool.forks.count
    except OSError as error:
        raise _too_large(lengths, nbytes, str(error.strerror)) from None
    memory: Any = block.segment.mapping
    if zeroed and not block.is_zeroed:
        np.ndarray(nbytes, np.uint8, memory, block.offset_bytes).fill(0)
    array: NDArray[Any] = np.ndarray(lengths, dtype, memory, block.offset_bytes)
    on_drop = _dropped.append if nbytes < _PROMPT_BYTES else _take_back_now
    _blocks_in_use[_Use(array, on_drop)] = block
    return array


def _too_large(shape: tuple[int, ...], nbytes: int, cause: str) -> TooLargeError:
    return TooLargeError(
        f"cannot allocate an array of shape {shape}, or {nbytes} bytes ({cause}); "
        "check the shape, or raise the limits of ulimit -v and -n"
    )


def _take_back(pool: _Pool) -> None:
    blocks = []
    while _dropped:
        if (block := _blocks_in_use.pop(_dropped.pop())).pid == pool.pid:
            blocks.append(block)
    for block in pool.forks.unshared(blocks):
        pool.give_back(block)


def _take_back_now(use: _Use) -> None:
    _dropped.append(use)
    pool = _pool
    if not pool.lock.locked():  # The collector may have come in the middle of `_allocate`.
        with pool.lock:
            _take_back(pool)


def _before_fork() -> None:
    if _blocks_in_use:
        with _pool.lock:
            _take_back(_pool)
            _pool.forks.begin()


def _start_anew_in_child() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _pool.forks.end_in_parent(),
    after_in_child=_start_anew_in_child,
)
