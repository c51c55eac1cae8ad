"""Starting the runtime, choosing a device and asking about it."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ccl import machine
from ccl.errors import ArgumentError
from ccl.npu.options import check_option_name
from ccl.npu.runtime import DeviceLike, runtime
from ccl.tracebacks import entry_point


class DeviceProperties(NamedTuple):
    """The figures of one device, under torch_npu's names. `get_device_properties` gives them."""

    name: str
    """The name of the chip."""
    total_memory: int
    """The capacity, in bytes."""
    cube_core_num: int
    """How many cores multiply matrices."""
    vector_core_num: int
    """How many cores run elementwise operators."""
    L2_cache_size: int
    """In bytes, or 0 where none is published."""
    uuid: str
    """What tells this device from the others of the machine."""


def is_available() -> bool:
    """Tell whether any device is visible. This does not start the runtime.

    Example:
        >>> npu.is_available()
        True
    """
    return device_count() > 0


def device_count() -> int:
    """Count the visible devices. This does not start the runtime.

    `CCL_NPU_COUNT` and `ASCEND_RT_VISIBLE_DEVICES` decide the count, which is fixed at the start.

    Example:
        >>> npu.device_count()
        8
    """
    return runtime.device_count()


def is_initialized() -> bool:
    """Tell whether the runtime has started in this process. This does not start it.

    Example:
        >>> x = npu.zeros(1)
        >>> npu.is_initialized()
        True
    """
    return runtime.initialized


def init() -> None:
    """Start the runtime now, as the first use of a device would. `ccl.init` does not start it.

    The start happens once, and other threads wait for it. It reads the `CCL_NPU_` variables and
    `ASCEND_RT_VISIBLE_DEVICES`. Its steps, which `CCL_DEBUG=INFO` logs, come in this order: config
    file, dump, allocators, device, SoC, overflow mode, compile mode, determinism, operator timeout,
    and the calls queued by `lazy_call`. After a failure, the next use of a device tries again.

    Raises:
        ArgumentError: A variable or the config file has a bad value.
        DeferredCallError: A call queued by `lazy_call` failed.
        UsageError: This process was forked after the start, and so cannot use devices.

    Example:
        >>> npu.init()
        >>> npu.is_initialized()
        True
    """
    runtime.start()


@entry_point
def lazy_call(function: Callable[[], object]) -> None:
    """Call `function` now if the runtime has started, and otherwise as the start's last step.

    If a queued call fails, the start raises `DeferredCallError` with the line that queued it.

    Example:
        >>> npu.lazy_call(lambda: npu.manual_seed(7))
        >>> npu.initial_seed()
        7
    """
    if not callable(function):
        raise ArgumentError(f"lazy_call({function!r}): expected a function")
    runtime.call_when_started(function)


@entry_point
def set_option(name: str, value: object) -> None:
    """Set an option of the runtime, overriding the config file. This does not start the runtime.

    The config file is the one that `CCL_NPU_CONFIG` names. It holds a JSON object with any of these
    options as its keys, and optionally `"version": 1`.

    `dump_path` (default: none)
        Each job's inputs and outputs are saved in a new folder there, under names such as
        `000012.Add.input0.tensor7.npy`. Bfloat16 and float8 are saved as float32.
    `overflow_mode` (default: `"auto"`)
        `"inf_nan"` or `"saturation"`, as `is_support_inf_nan` explains. `"auto"` is the first of
        those if the chip has it.
    `deterministic` (default: `False`)
        The default of `ccl.Config.deterministic` for communicators that are made afterwards.
    `op_timeout` (default: 547)
        The seconds that a wait spends on one job before it raises `ccl.WaitTimeoutError`. `None`,
        or `null` in the file, sets no limit.
    `max_split_size` (default: none)
        Large blocks of this size or more are kept for requests of this size or more, and are not
        split for them. This limits fragmentation.
    `compile_mode` (default: `"jit"`)
        `"jit"` tiles an operator on first use. `"eager"` tiles them all at the start, for float32.
    `compile_sizes` (default: 1, 2, 4 and so on to 2^20)
        The element counts that `"eager"` tiles for.
    `lazy_set_device` (default: `False`)
        Puts off the start's steps for the device, overflow mode, determinism and timeout until a
        device is used.

    Raises:
        ArgumentError: There is no such option, or it cannot have that value.
        UsageError: The option is one of the last three, and the runtime has started.

    Example:
        >>> npu.set_option("op_timeout", 60)
    """
    runtime.set_option(name, value)


@entry_point
def get_option(name: str) -> Any:
    """Give the value in force for an option of `set_option`. This starts the runtime.

    Example:
        >>> npu.get_option("compile_mode")
        'jit'
    """
    runtime.start()
    return getattr(runtime.options, check_option_name(name))


def current_device() -> int:
    """Give the index of the device that this thread uses where a call names none.

    Example:
        >>> npu.current_device() == comm.device
        True
    """
    return runtime.device().index


@entry_point
def set_device(device: DeviceLike) -> None:
    """Make a device current in this thread.

    Example:
        >>> npu.set_device(comm.device)
    """
    runtime.thread.device[0] = runtime.device(device).index


@contextlib.contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Make a device current in this thread inside a `with` block.

    Example:
        >>> with npu.device("npu:3"):
        ...     npu.zeros(2).device
        3
    """
    previous = runtime.thread.device[0]
    set_device(device)
    try:
        yield
    finally:
        runtime.thread.device[0] = previous


@entry_point
def synchronize(device: DeviceLike = None) -> None:
    """Block until all the streams of the device have run their work so far.

    This raises the first error of that work, as `Stream.synchronize` does. A collective that was
    made with `async_op=True` on the default stream runs outside any stream, so wait for its `Work`
    instead.

    Example:
        >>> with npu.stream(npu.Stream()):
        ...     x = npu.ones(2) * 3
        >>> npu.synchronize()
        >>> x.tolist()
        [3.0, 3.0]
    """
    from ccl.npu import jobs  # Late, because it imports numpy.

    jobs.synchronize(runtime.device(device).mark())


@entry_point
def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """Give the figures of a device. Its uuid is the same in every process of the machine.

    Example:
        >>> npu.get_device_properties().vector_core_num
        48
    """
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


@entry_point
def get_device_name(device: DeviceLike = None) -> str:
    """Give the name of the device's chip, which `CCL_NPU_SOC` chooses.

    Example:
        >>> npu.get_device_name()
        'Ascend910B1'
    """
    return get_device_properties(device).name


@entry_point
def utilization(device: DeviceLike = None) -> int:
    """Give the percentage of time that streams were busy since the last call, or the start.

    Example:
        >>> 0 <= npu.utilization() <= 100
        True
    """
    return runtime.device(device).sample_utilization()


def is_support_inf_nan() -> bool:
    """Tell whether arithmetic can give infinities and NaN, which in saturation mode it cannot.

    In that mode, an infinite result of arithmetic or of a reducing collective becomes the largest
    finite value, and NaN becomes 0. A collective is clamped once, at its end. The option
    `overflow_mode` chooses the mode, and saturation is the only mode of the 310P3.

    Example:
        >>> npu.is_support_inf_nan()
        True
    """
    runtime.device()
    return not runtime.saturating


@entry_point
def get_npu_overflow_flag(device: DeviceLike = None) -> bool:
    """Wait for the device, then tell whether a result has saturated since the flag was cleared.

    Example:
        >>> npu.set_option("overflow_mode", "saturation")
        >>> (npu.full(1, 60000, "float16") * 2).item()
        65504.0
        >>> npu.get_npu_overflow_flag()
        True
        >>> npu.set_option("overflow_mode", "auto")
    """
    synchronize(device)
    return runtime.device(device).overflowed


@entry_point
def clear_npu_overflow_flag(device: DeviceLike = None) -> None:
    """Wait for the device, then clear its overflow flag.

    Example:
        >>> npu.clear_npu_overflow_flag()
        >>> npu.get_npu_overflow_flag()
        False
    """
    synchronize(device)
    runtime.device(device).overflowed = False
