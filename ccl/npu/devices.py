"""Starting the runtime, choosing a device and asking about it."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ccl import machine
from ccl.errors import ArgumentError
from ccl.npu.options import check_option_name
from ccl.npu.runtime import DeviceLike, runtime


class DeviceProperties(NamedTuple):
    """The figures of one device, under torch_npu's names."""

    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int
    uuid: str


def is_available() -> bool:
    """Whether any device is visible. Does not start the runtime."""
    return device_count() > 0


def device_count() -> int:
    """How many devices are visible. Does not start the runtime."""
    return runtime.device_count()


def is_initialized() -> bool:
    """Whether the runtime has started in this process."""
    return runtime.initialized


def init() -> None:
    """Start the runtime now, as the first use of a device would."""
    runtime.start()


def lazy_call(function: Callable[[], object]) -> None:
    """Call `function` now if the runtime has started, else when it starts."""
    if not callable(function):
        raise ArgumentError(f"lazy_call({function!r}): expected a function")
    runtime.call_when_started(function)


def set_option(name: str, value: object) -> None:
    """Set a key of the config file from the program. Does not start the runtime."""
    runtime.set_option(name, value)


def get_option(name: str) -> Any:
    """The value in force for a key of the config file."""
    runtime.start()
    return getattr(runtime.options, check_option_name(name))


def current_device() -> int:
    """The device that this thread uses where a call names none."""
    return runtime.device().index


def set_device(device: DeviceLike) -> None:
    """Make the device current in this thread."""
    runtime.thread.device[0] = runtime.device(device).index


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Make the device current inside `with`."""
    previous = runtime.thread.device[0]
    set_device(device)
    try:
        yield
    finally:
        runtime.thread.device[0] = previous


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all the streams of the device, and raise their first error."""
    from ccl.npu import jobs  # Late, because it imports numpy.

    jobs.synchronize(runtime.device(device).mark())


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """The figures of the device. Its uuid is the same in every process of the machine."""
    found, soc = runtime.device(device), runtime.soc
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{machine.kernel_id()}/{found.physical_index}")
    return DeviceProperties(
        soc.name,
        found.memory.capacity,
        soc.cube_cores,
        soc.vector_cores,
        soc.l2_cache_bytes,
        str(identity),
    )


def get_device_name(device: DeviceLike = None) -> str:
    """The name of the chip."""
    return get_device_properties(device).name


def utilization(device: DeviceLike = None) -> int:
    """The percentage of the time since the last call, or the start, that streams were busy."""
    return runtime.device(device).sample_utilization()


def is_support_inf_nan() -> bool:
    """True in INF/NAN mode, false in saturation mode."""
    runtime.device()
    return not runtime.saturating


def get_npu_overflow_flag(device: DeviceLike = None) -> bool:
    """Whether a result has saturated since the flag was cleared. Waits for the device."""
    synchronize(device)
    return runtime.device(device).overflowed


def clear_npu_overflow_flag(device: DeviceLike = None) -> None:
    """Wait for the device, then lower its flag."""
    synchronize(device)
    runtime.device(device).overflowed = False
