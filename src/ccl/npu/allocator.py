"""The caching allocator: segments from the device, cut into blocks that are reused.

A block belongs to the queue that it was allocated on, and only that queue reuses it. That needs no
waiting, because the new owner's jobs queue behind the old one's.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Any, TypeVar

from ccl.npu import queues
from ccl.npu.blocks import (
    Bin,
    Block,
    add_to_bin,
    blocks_from,
    describe_segment,
    merge_and_cache,
    renew,
)
from ccl.npu.capacity import DeviceMemory, OutOfMemoryError, format_size
from ccl.npu.checker import Checker
from ccl.npu.options import Options
from ccl.npu.queues import Clock, StreamQueue
from ccl.npu.statistics import Statistics
from ccl.segment import Segment

_MIB = 1 << 20
PADDING_BYTES = 32
GRAIN_BYTES = 512
MAX_SMALL_BYTES = _MIB

collectors: list[Callable[[], None]] = []
"""Each frees the memory that another library has dropped since it was last called."""

_T = TypeVar("_T")
_pool_ids = itertools.count(1)  # 0 stands for the general pool.
_live_pools: weakref.WeakValueDictionary[int, MemPool] = weakref.WeakValueDictionary()


class MemPool:
    """A private pool of device memory, for `use_mem_pool` or for a graph.

    While the pool lives, its segments serve nobody else and `empty_cache` does not release them.

    Example:
        >>> pool = npu.MemPool()
        >>> with npu.use_mem_pool(pool):
        ...     x = npu.empty(1024)
        >>> sum(segment["segment_pool_id"] == pool.id for segment in npu.memory_snapshot())
        1
    """

    def __init__(self) -> None:
        self.id = next(_pool_ids)
        _live_pools[self.id] = self


def segment_size(size: int) -> int:
    """How much to ask the device for, to serve a rounded request."""
    if size <= MAX_SMALL_BYTES:
        return 2 * _MIB
    return 20 * _MIB if size < 10 * _MIB else -(-size // (2 * _MIB)) * 2 * _MIB


class CachingAllocator:
    """The allocator of one device."""

    def __init__(self, memory: DeviceMemory, options: Options, checker: Checker | None) -> None:
        self.options = options
        self._memory = memory
        self._checker = checker
        self._lock = threading.Lock()
        self._statistics = Statistics()
        self._bins: dict[tuple[int, StreamQueue, bool], Bin] = {}
        self._first_blocks: dict[Segment, Block] = {}
        self._returned: collections.deque[Block] = collections.deque()
        self._waiting: list[Block] = []

    def allocate(self, nbytes: int, queue: StreamQueue, pool_id: int, may_wait: bool) -> Block:
        """A block of at least `nbytes` > 0. Raises OutOfMemoryError.

        With `may_wait`, a full device first waits for the blocks that other queues still use.
        """
        size = (nbytes + PADDING_BYTES + GRAIN_BYTES - 1) & -GRAIN_BYTES
        large, returned = size > MAX_SMALL_BYTES, self._returned
        with self._lock:
            # The steady state of a loop: merging this block would only have it split off again.
            if len(returned) == 1 and (last := returned[0]).size == size and not last.users:
                bin = last.bin
                if bin.queue is queue and bin.pool_id == pool_id and bin.large is large:
                    return renew(returned.popleft(), nbytes)
            bin = self._bins.get((pool_id, queue, large)) or self._add_bin(pool_id, queue, large)
            try:
                self._collect()
                if block := self._reuse(bin, size, nbytes):
                    return block
            except BaseException:
                self._list_free_blocks()
                raise
        return self._with_retry(
            lambda: self._reuse(bin, size, nbytes) or self._grow(bin, size, nbytes),
            segment_size(size),
            may_wait,
        )

    def free(self, block: Block) -> None:
        """Return a block. The next call does the work: a finalizer must not take the lock."""
        if block.users:
            block.users = {queue: queue.clock[queue] for queue in block.users}
        self._returned.append(block)

    def take_uncached(self, nbytes: int) -> Segment:
        """A whole segment for another allocator, at the cost of the cache if need be."""
        return self._with_retry(lambda: self._memory.take(nbytes), nbytes, may_wait=True)

    def give_back_uncached(self, segment: Segment) -> None:
        with self._lock:
            self._memory.give_back(segment)

    def empty_cache(self) -> None:
        """Give wholly free segments back to the device."""
        with self._lock:
            self._collect(thorough=True)
            self._release_free_segments()

    def with_statistics(self, action: Callable[[Statistics], _T]) -> _T:
        """Apply `action` to counters that are up to date and hold still."""
        with self._lock:
            self._collect(thorough=True)
            return action(self._statistics)

    def snapshot(self) -> list[dict[str, Any]]:
        """Every segment with its blocks, in order of address."""
        with self._lock:
            self._collect(thorough=True)
            firsts = sorted(self._first_blocks.values(), key=lambda block: block.address)
            return [describe_segment(first) for first in firsts]

    def _list_free_blocks(self) -> None:
        """After Ctrl-C. A block may be lost by it, but must never be handed out twice."""
        for bin in self._bins.values():
            bin.free.clear()
        for first in self._first_blocks.values():
            for block in blocks_from(first):
                if block.is_free:
                    insort(block.bin.free, (block.size, block.address, block))

    def _add_bin(self, pool_id: int, queue: StreamQueue, large: bool) -> Bin:
        gauges = self._statistics.large if large else self._statistics.small
        bin = self._bins[pool_id, queue, large] = Bin(pool_id, queue, large, gauges)
        return bin

    def _reuse(self, bin: Bin, size: int, nbytes: int) -> Block | None:
        """The best fit among the cached blocks."""
        free = bin.free
        position = bisect_left(free, (size,))
        if position == len(free):
            return None
        block = free[position][2]
        if bin.large and (limit := self.options.max_split_size) and size < limit <= block.size:
            return None
        del free[position]
        if block.before or block.after:
            bin.gauges.inactive_split.current -= 1
            bin.gauges.inactive_split_bytes.current -= block.size
        return self._hand_out(block, size, nbytes)

    def _grow(self, bin: Bin, size: int, nbytes: int) -> Block | None:
        segment = self._memory.take(segment_size(size))
        if segment is None:
            return None
        block = Block(bin, segment, segment.mapping.address, segment.mapping.nbytes)
        self._first_blocks[segment] = block
        bin.gauges.segment.add(1)
        bin.gauges.reserved_bytes.add(block.size)
        return self._hand_out(block, size, nbytes)

    def _hand_out(self, block: Block, size: int, nbytes: int) -> Block:
        bin = block.bin
        gauges = bin.gauges
        spare = block.size - size
        if spare and (not bin.large or self._splits_large(size, spare)):
            rest = Block(bin, block.segment, block.address + size, spare)
            rest.before, rest.after = block, block.after
            if block.after:
                block.after.before = rest
            block.after, block.size = rest, size
            add_to_bin(rest)
        block.is_free = False
        block.requested = nbytes
        gauges.allocation.add(1)
        gauges.allocated_bytes.add(block.size)
        gauges.requested_bytes.add(nbytes)
        gauges.active.add(1)
        gauges.active_bytes.add(block.size)
        return block

    def _splits_large(self, size: int, spare: int) -> bool:
        limit = self.options.max_split_size
        return spare > MAX_SMALL_BYTES and (limit is None or size < limit)

    def _users_are_done(self, block: Block, thorough: bool) -> bool:
        users = block.users or {}
        # Under the checker, which block an allocation gets must follow from the program alone.
        if self._checker and not thorough and not self._checker.is_behind(users, block.bin.queue):
            return False
        return queues.is_complete(users)

    def _collect(self, thorough: bool = False) -> None:
        """Account for returned blocks, and cache those that no queue still needs."""
        for collect in collectors:
            collect()
        while self._returned:
            block = self._returned.popleft()
            gauges = block.bin.gauges
            gauges.allocation.current -= 1
            gauges.allocated_bytes.current -= block.size
            gauges.requested_bytes.current -= block.requested
            block.requested = 0
            if block.users:
                self._waiting.append(block)
            else:
                merge_and_cache(block)
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for block in waiting:
                if self._users_are_done(block, thorough):
                    block.users = None
                    merge_and_cache(block)
                else:
                    self._waiting.append(block)

    def _with_retry(
        self, attempt: Callable[[], _T | None], wanted_bytes: int, may_wait: bool
    ) -> _T:
        """Try; then wait for blocks that other queues hold, empty the cache, and try again."""
        with self._lock:
            try:
                if result := attempt():
                    return result
            except OSError:
                pass  # Emptying the cache frees descriptors and addresses too.
            self._statistics.retries += 1
            needed: Clock = {}
            for block in self._waiting:
                queues.merge(needed, block.users or {})
        if may_wait:
            queues.wait(needed, self.options.op_timeout)
        with self._lock:
            self._collect(thorough=True)
            self._release_free_segments()
            refusal = None
            try:
                if result := attempt():
                    return result
            except OSError as error:
                refusal = error
            self._statistics.ooms += 1
            raise OutOfMemoryError(self._explain(wanted_bytes, refusal)) from refusal

    def _release_free_segments(self) -> None:
        for segment, block in list(self._first_blocks.items()):
            if block.is_free and not block.after and block.bin.pool_id not in _live_pools:
                bin = block.bin
                del bin.free[bisect_left(bin.free, (block.size, block.address))]
                del self._first_blocks[segment]
                bin.gauges.segment.current -= 1
                bin.gauges.reserved_bytes.current -= block.size
                if self._checker:
                    self._checker.forget(segment)
                self._memory.give_back(segment)
        in_use = {block.bin.pool_id for block in self._first_blocks.values()} | {0, *_live_pools}
        self._bins = {key: bin for key, bin in self._bins.items() if bin.pool_id in in_use}

    def _explain(self, wanted_bytes: int, refusal: OSError | None) -> str:
        memory, values = self._memory, self._statistics.read()
        allocated, active, reserved = (
            values[f"{name}_bytes.all.current"] for name in ("allocated", "active", "reserved")
        )
        figures = {
            "total capacity": memory.capacity,
            "already allocated": allocated,
            "current active": active,
            "free": memory.capacity - memory.used,
            **({"allowed": memory.allowed} if memory.fraction < 1 else {}),
            "reserved in total": reserved,
        }
        if refusal:
            remedy = f"The system refused ({refusal.strerror}): see `ulimit -n` and `ulimit -v`."
        elif reserved - allocated > max(allocated, wanted_bytes):
            remedy = "Reserved far exceeds allocated: the option max_split_size limits fragments."
        else:
            remedy = "Free some tensors, or raise CCL_NPU_MEMORY."
        listed = "; ".join(f"{format_size(n)} {name}" for name, n in figures.items())
        return (
            f"NPU out of memory. Tried to allocate {format_size(wanted_bytes)} "
            f"(NPU {memory.device}; {listed}). {remedy}"
        )
