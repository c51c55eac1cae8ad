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
from ccl.tracebacks import entry_point


@entry_point
def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Give the allocator's counters under PyTorch's names, such as `allocated_bytes.all.peak`.

    Example:
        >>> npu.memory_stats()["allocated_bytes.all.current"] == npu.memory_allocated()
        True
    """
    found = runtime.device(device)
    return found.allocator.with_statistics(Statistics.read)


@entry_point
def memory_allocated(device: DeviceLike = None) -> int:
    """Give the bytes of the blocks that tensors hold.

    A block is the request plus 32 bytes, rounded up to a multiple of 512. When it is freed, it
    merges with its free neighbours, and is reused, best fit first, by the stream that allocated it.

    Example:
        >>> before = npu.memory_allocated()
        >>> x = npu.empty(1000, "uint8")
        >>> npu.memory_allocated() - before
        1536
    """
    return memory_stats(device)["allocated_bytes.all.current"]


@entry_point
def max_memory_allocated(device: DeviceLike = None) -> int:
    """Give the peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`.

    Example:
        >>> npu.max_memory_allocated() >= npu.memory_allocated()
        True
    """
    return memory_stats(device)["allocated_bytes.all.peak"]


@entry_point
def memory_reserved(device: DeviceLike = None) -> int:
    """Give the bytes of the segments that blocks are cut from, cached ones included.

    ============== =================== ==============================
    Block          Its segment         The rest is split off if it is
    ============== =================== ==============================
    up to 1 MiB    2 MiB               512 bytes or more
    below 10 MiB   20 MiB              over 1 MiB
    larger         rounded up to 2 MiB over 1 MiB
    ============== =================== ==============================

    Segments are shared memory that is committed as it is touched, and peers on the host read them
    in place. Each holds a file descriptor. When those run out, the process's soft limit is raised
    to its hard one.

    Example:
        >>> x = npu.empty(1)
        >>> npu.memory_reserved() >= 2 * 2**20
        True
    """
    return memory_stats(device)["reserved_bytes.all.current"]


@entry_point
def max_memory_reserved(device: DeviceLike = None) -> int:
    """Give the peak of `memory_reserved` since the start, or since `reset_peak_memory_stats`.

    Example:
        >>> npu.max_memory_reserved() >= npu.memory_reserved()
        True
    """
    return memory_stats(device)["reserved_bytes.all.peak"]


@entry_point
def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Set each peak in `memory_stats` to the current value.

    Example:
        >>> npu.reset_peak_memory_stats()
        >>> npu.max_memory_reserved() == npu.memory_reserved()
        True
    """
    runtime.device(device).allocator.with_statistics(Statistics.reset_peaks)


@entry_point
def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Set the totals of what was allocated and freed, retried and refused, to 0.

    Example:
        >>> npu.reset_accumulated_memory_stats()
        >>> npu.memory_stats()["allocation.all.allocated"]
        0
    """
    runtime.device(device).allocator.with_statistics(Statistics.reset_totals)


@entry_point
def memory_summary(device: DeviceLike = None) -> str:
    """Give `memory_stats` as a table to print.

    Example:
        >>> print(npu.memory_summary())
        device 0          current   peak   allocated   freed
        allocation        ...
    """
    values = memory_stats(device)
    fields = ("current", "peak", "allocated", "freed")
    rows: list[tuple[str, ...]] = [(f"device {runtime.index_of(device)}", *fields)]
    for name in GAUGES:
        show = format_size if name.endswith("bytes") else str
        rows.append((name, *(show(values[f"{name}.all.{field}"]) for field in fields)))
    return "\n".join(f"{row[0]:<22}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows)


def memory_snapshot() -> list[dict[str, Any]]:
    """List every segment of every device, with its blocks.

    Example:
        >>> x = npu.empty(1)
        >>> list(npu.memory_snapshot()[0]["blocks"][0])
        ['address', 'size', 'requested_size', 'state']
    """
    runtime.start()
    return [segment for device in runtime.devices for segment in device.allocator.snapshot()]


@entry_point
def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Give the device's free and total bytes. Each process counts only its own use.

    Example:
        >>> free, total = npu.mem_get_info()
        >>> total // 2**30
        64
    """
    memory = runtime.device(device).memory
    return memory.capacity - memory.used, memory.capacity


@entry_point
def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Refuse new segments beyond a share of the device's capacity, from 0 to 1.

    Example:
        >>> npu.set_per_process_memory_fraction(0.5)
        >>> npu.empty(40 * 2**30, "uint8")
        Traceback (most recent call last):
        ccl.npu.capacity.OutOfMemoryError: NPU out of memory. Tried to allocate 40.00 GiB ...
    """
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise ArgumentError(f"fraction={fraction!r}: expected a number from 0 to 1")
    runtime.device(device).memory.fraction = fraction


def empty_cache() -> None:
    """Release wholly free segments and operators' workspaces, on every device.

    Peers then unmap those segments too. This calls `ipc_collect` first.

    Example:
        >>> x = npu.empty(100 * 2**20, "uint8")
        >>> del x
        >>> cached = npu.memory_reserved()
        >>> npu.empty_cache()
        >>> cached - npu.memory_reserved() >= 100 * 2**20
        True
    """
    ipc_collect()
    for device in runtime.devices:
        device.workspace.empty_cache()
        device.allocator.empty_cache()


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Serve this thread's allocations on the device from `pool`, inside a `with` block.

    Example:
        >>> with npu.use_mem_pool(npu.MemPool()):
        ...     x = npu.zeros(1024)
    """
    if not isinstance(pool, MemPool):
        raise ArgumentError(f"use_mem_pool({pool!r}): expected a ccl.npu.MemPool")
    thread = runtime.thread
    previous = thread.pools
    thread.pools = previous | {runtime.device(device).index: pool}
    try:
        yield
    finally:
        thread.pools = previous
