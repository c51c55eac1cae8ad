"""Simulated Ascend NPUs, with real values and the names of `torch.npu`.

These rules hold for the whole module:

- A `device` argument is an index such as `2`, a string such as `"npu:2"`, or `None` or `"npu"` for
  the current device. Any other value raises `ccl.ArgumentError`, as bad arguments do everywhere.
- The current device and the current stream belong to the thread.
- Work goes on the current stream. On the default stream it runs in the caller's thread, and is over
  when the call returns. On any other stream the call returns once the work is queued.
- Importing touches nothing. The first use of a device starts the runtime, as `init` describes.

The examples assume `import ccl`, `import numpy as np` and `from ccl import npu`. Those that use
`comm` run on two ranks, and show what rank 0 prints.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ccl.npu.allocator import MemPool
    from ccl.npu.capacity import OutOfMemoryError
    from ccl.npu.checker import RaceError
    from ccl.npu.creation import empty, from_dlpack, full, ones, tensor, zeros
    from ccl.npu.devices import (
        DeviceProperties,
        clear_npu_overflow_flag,
        current_device,
        device,
        device_count,
        get_device_name,
        get_device_properties,
        get_npu_overflow_flag,
        get_option,
        init,
        is_available,
        is_initialized,
        is_support_inf_nan,
        lazy_call,
        set_device,
        set_option,
        synchronize,
        utilization,
    )
    from ccl.npu.elementwise import ElementwiseTiling
    from ccl.npu.graphs import Graph, graph, is_current_stream_capturing
    from ccl.npu.identity import IdGenerator, IdKind, id_generator, reset_ids
    from ccl.npu.ipc import IpcHandle, from_ipc_handle, ipc_collect, ipc_handle
    from ccl.npu.layout import ViewInfo
    from ccl.npu.memory import (
        empty_cache,
        max_memory_allocated,
        max_memory_reserved,
        mem_get_info,
        memory_allocated,
        memory_reserved,
        memory_snapshot,
        memory_stats,
        memory_summary,
        reset_accumulated_memory_stats,
        reset_peak_memory_stats,
        set_per_process_memory_fraction,
        use_mem_pool,
    )
    from ccl.npu.operators import matmul
    from ccl.npu.pointers import DataPtr
    from ccl.npu.rng import (
        get_rng_state_offset,
        initial_seed,
        manual_seed,
        manual_seed_all,
        rand,
        randn,
        seed,
    )
    from ccl.npu.runtime import DeferredCallError
    from ccl.npu.soc import Soc
    from ccl.npu.storage import Storage
    from ccl.npu.streams import Event, Stream, current_stream, default_stream, set_stream, stream
    from ccl.npu.tensors import Tensor
    from ccl.npu.tiling import GRAPH_FAILED, GRAPH_SUCCESS, OpTilingRegistry
    from ccl.npu.tiling_context import (
        ContextBuilder,
        ContextHolder,
        TensorDescription,
        TilingContext,
        TilingData,
        TilingError,
        Workspace,
    )

__all__ = [
    "GRAPH_FAILED",
    "GRAPH_SUCCESS",
    "ContextBuilder",
    "ContextHolder",
    "DataPtr",
    "DeferredCallError",
    "DeviceProperties",
    "ElementwiseTiling",
    "Event",
    "Graph",
    "IdGenerator",
    "IdKind",
    "IpcHandle",
    "MemPool",
    "OpTilingRegistry",
    "OutOfMemoryError",
    "RaceError",
    "Soc",
    "Storage",
    "Stream",
    "Tensor",
    "TensorDescription",
    "TilingContext",
    "TilingData",
    "TilingError",
    "ViewInfo",
    "Workspace",
    "clear_npu_overflow_flag",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty",
    "empty_cache",
    "from_dlpack",
    "from_ipc_handle",
    "full",
    "get_device_name",
    "get_device_properties",
    "get_npu_overflow_flag",
    "get_option",
    "get_rng_state_offset",
    "graph",
    "id_generator",
    "init",
    "initial_seed",
    "ipc_collect",
    "ipc_handle",
    "is_available",
    "is_current_stream_capturing",
    "is_initialized",
    "is_support_inf_nan",
    "lazy_call",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "ones",
    "rand",
    "randn",
    "reset_accumulated_memory_stats",
    "reset_ids",
    "reset_peak_memory_stats",
    "seed",
    "set_device",
    "set_option",
    "set_per_process_memory_fraction",
    "set_stream",
    "stream",
    "synchronize",
    "tensor",
    "use_mem_pool",
    "utilization",
    "zeros",
]

# Names resolve on first use: every communicator imports this package, and few use a device.
# These are searched lowest layer first, so that asking about devices does not import numpy.
_MODULES = (
    "identity",
    "soc",
    "runtime",
    "devices",
    "streams",
    "capacity",
    "allocator",
    "storage",
    "checker",
    "tiling_context",
    "tiling",
    "elementwise",
    "operators",
    "tensors",
    "creation",
    "graphs",
    "ipc",
    "memory",
    "rng",
)


def _resolve(name: str) -> object:
    if name in __all__:
        for module_name in _MODULES:
            names = vars(importlib.import_module(f"ccl.npu.{module_name}"))
            if name in names:
                return globals().setdefault(name, names[name])
    raise AttributeError(f"module 'ccl.npu' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return __all__
