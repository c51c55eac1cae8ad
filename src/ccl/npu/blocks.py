"""The blocks that segments are cut into, and lists of free ones. The allocator locks them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any

from ccl.npu.queues import Clock, StreamQueue
from ccl.npu.statistics import PoolGauges
from ccl.segment import Segment


class Bin:
    """The free blocks of one pool, queue and size class, as sorted (size, address, block)."""

    __slots__ = ("free", "gauges", "large", "pool_id", "queue")

    def __init__(self, pool_id: int, queue: StreamQueue, large: bool, gauges: PoolGauges) -> None:
        self.pool_id = pool_id
        self.queue = queue
        self.large = large
        self.gauges = gauges
        self.free: list[tuple[int, int, Block]] = []


class Block:
    """A range of a segment. It is free, allocated (`requested` > 0), or waiting for `users`."""

    __slots__ = (
        "address", "after", "before", "bin", "is_free", "requested", "segment", "size", "users",
    )  # fmt: skip

    def __init__(self, bin: Bin, segment: Segment, address: int, size: int) -> None:
        self.bin = bin
        self.segment = segment
        self.address = address
        self.size = size
        self.requested = 0
        self.is_free = False
        self.before: Block | None = None
        self.after: Block | None = None
        self.users: Clock | None = None  # The queues given to record_stream.


def renew(block: Block, nbytes: int) -> Block:
    """Hand out a returned block as it is, and count that as one release and one allocation."""
    gauges = block.bin.gauges
    gauges.allocation.added += 1
    gauges.active.added += 1
    gauges.allocated_bytes.added += block.size
    gauges.active_bytes.added += block.size
    gauges.requested_bytes.current -= block.requested
    gauges.requested_bytes.add(nbytes)
    block.requested = nbytes
    return block


def merge_and_cache(block: Block) -> None:
    """Merge an active block with its free neighbours, and list the result as free."""
    gauges = block.bin.gauges
    gauges.active.current -= 1
    gauges.active_bytes.current -= block.size
    if (after := block.after) and after.is_free:
        _remove_from_bin(after)
        _absorb(block, after)
    if (before := block.before) and before.is_free:
        _remove_from_bin(before)
        _absorb(before, block)
        block = before
    add_to_bin(block)


def _absorb(block: Block, after: Block) -> None:
    block.size += after.size
    block.after = after.after
    if after.after:
        after.after.before = block


def add_to_bin(block: Block) -> None:
    block.is_free = True
    insort(block.bin.free, (block.size, block.address, block))
    if block.before or block.after:
        block.bin.gauges.inactive_split.add(1)
        block.bin.gauges.inactive_split_bytes.add(block.size)


def _remove_from_bin(block: Block) -> None:
    """Take a free block that has a neighbour off its list."""
    bin = block.bin
    del bin.free[bisect_left(bin.free, (block.size, block.address))]
    bin.gauges.inactive_split.current -= 1
    bin.gauges.inactive_split_bytes.current -= block.size


def blocks_from(block: Block | None) -> Iterator[Block]:
    while block:
        yield block
        block = block.after


def describe_segment(first: Block) -> dict[str, Any]:
    blocks = []
    for block in blocks_from(first):
        busy = "active_allocated" if block.requested else "active_pending_free"
        blocks.append(
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": "inactive" if block.is_free else busy,
            }
        )
    return {
        "device": first.bin.queue.device,
        "address": first.address,
        "total_size": first.segment.mapping.nbytes,
        "stream": first.bin.queue.number,
        "segment_type": "large" if first.bin.large else "small",
        "segment_pool_id": first.bin.pool_id,
        "blocks": blocks,
    }
