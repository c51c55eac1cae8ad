"""Asking about device memory, and steering the caching allocator."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ccl.errors import ArgumentError
from ccl.npu.allocator import MemPool
from ccl.npu.capacity import format_size
from ccl.npu.ipc import ipc_collect
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.statistics import GAUGES, Statistics


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """The allocator's counters, by keys such as 'allocated_bytes.all.peak'."""
    found = runtime.device(device)
    return found.allocator.with_statistics(Statistics.read)


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes of the blocks that tensors hold."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated`."""
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes of the allocator's segments, cached ones included."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The peak of `memory_reserved`."""
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Set each peak to the current value."""
    runtime.device(device).allocator.with_statistics(Statistics.reset_peaks)


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Set the totals of what was allocated and freed, retried and refused, to 0."""
    runtime.device(device).allocator.with_statistics(Statistics.reset_totals)


def memory_summary(device: DeviceLike = None) -> str:
    """`memory_stats` as a table."""
    values = memory_stats(device)
    fields = ("current", "peak", "allocated", "freed")
    rows: list[tuple[str, ...]] = [(f"device {runtime.index_of(device)}", *fields)]
    for name in GAUGES:
        show = format_size if name.endswith("bytes") else str
        rows.append((name, *(show(values[f"{name}.all.{field}"]) for field in fields)))
    return "\n".join(f"{row[0]:<22}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows)


def memory_snapshot() -> list[dict[str, Any]]:
    """Every segment of every device, with its blocks."""
    runtime.start()
    return [segment for device in runtime.devices for segment in device.allocator.snapshot()]


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The device's free and total bytes, as this process uses it."""
    memory = runtime.device(device).memory
    return memory.capacity - memory.used, memory.capacity


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Refuse new segments beyond that share of the capacity."""
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ArgumentError(f"fraction={fraction!r}: expected a number from 0 to 1")
    runtime.device(device).memory.fraction = fraction


def empty_cache() -> None:
    """Give back wholly free segments and workspaces, on every device. Peers unmap them too."""
    ipc_collect()
    for device in runtime.devices:
        device.workspace.empty_cache()
        device.allocator.empty_cache()


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Serve this thread's allocations on the device from `pool` inside `with`."""
    if not isinstance(pool, MemPool):
        raise ArgumentError(f"use_mem_pool({pool!r}): expected a ccl.npu.MemPool")
    thread = runtime.thread
    previous = thread.pools
    thread.pools = previous | {runtime.device(device).index: pool}
    try:
        yield
    finally:
        thread.pools = previous
