"""`torch.npu`: the names of `torch.cuda` and torch_npu, for the runtime of `ccl.npu`."""

import functools
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeAlias, TypeVar

import torch

from ccl import npu
from ccl.errors import ArgumentError
from ccl.npu.runtime import runtime
from ccl.torch.device import callbacks
from ccl.torch.device.extension import native
from ccl.torch.errors import raise_for_torch

DeviceLike: TypeAlias = torch.device | str | int | None

_T = TypeVar("_T")


def _index(device: DeviceLike) -> int:
    try:
        return runtime.index_of(str(device) if isinstance(device, torch.device) else device)
    except ArgumentError as error:
        raise_for_torch(error)


def _taking_torchs_device(function: Callable[[int], _T]) -> Callable[..., _T]:
    @functools.wraps(function)
    def with_index(device: DeviceLike = None) -> _T:
        return function(_index(device))

    return with_index


# ---- The runtime and its devices ----

device_count = callbacks.device_count
is_available = npu.is_available
is_initialized = npu.is_initialized
current_device = npu.current_device
synchronize = _taking_torchs_device(npu.synchronize)
get_device_name = _taking_torchs_device(npu.get_device_name)
get_device_properties = _taking_torchs_device(npu.get_device_properties)
utilization = _taking_torchs_device(npu.utilization)
is_support_inf_nan = npu.is_support_inf_nan
get_npu_overflow_flag = _taking_torchs_device(npu.get_npu_overflow_flag)
clear_npu_overflow_flag = _taking_torchs_device(npu.clear_npu_overflow_flag)


def init() -> None:
    callbacks.start()


_lazy_init = init  # Torch calls it at the first use of the device.


def _is_in_bad_fork() -> bool:
    return runtime.forked


def _is_no_device(device: DeviceLike) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: DeviceLike) -> None:
    """A negative number changes nothing."""
    if not _is_no_device(device):
        npu.set_device(_index(device))


class device:
    """Makes the device current inside `with`. None and negative numbers change nothing."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = -1 if device is None or _is_no_device(device) else _index(device)
        self._before: list[int] = []

    def __enter__(self) -> None:
        self._before.append(-1 if self.idx < 0 else current_device())
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self._before.pop())


def device_of(tensor: torch.Tensor) -> device:
    return device(tensor.device if tensor.device.type == "npu" else None)


# Ascend's scripts choose these for speed, which is not simulated.
config = types.SimpleNamespace(allow_internal_format=False)


def set_compile_mode(jit_compile: bool = False) -> None:
    """Accepted so that scripts run unedited: torch's operators are never compiled here."""


# ---- Memory ----

empty_cache = npu.empty_cache
ipc_collect = npu.ipc_collect
memory_snapshot = npu.memory_snapshot
MemPool = npu.MemPool
OutOfMemoryError = torch.OutOfMemoryError
mem_get_info = _taking_torchs_device(npu.mem_get_info)
memory_stats = _taking_torchs_device(npu.memory_stats)
memory_allocated = _taking_torchs_device(npu.memory_allocated)
memory_reserved = _taking_torchs_device(npu.memory_reserved)
max_memory_allocated = _taking_torchs_device(npu.max_memory_allocated)
max_memory_reserved = _taking_torchs_device(npu.max_memory_reserved)
reset_peak_memory_stats = _taking_torchs_device(npu.reset_peak_memory_stats)
reset_max_memory_allocated = reset_peak_memory_stats
reset_accumulated_memory_stats = _taking_torchs_device(npu.reset_accumulated_memory_stats)


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """There is one form, which is short."""
    return npu.memory_summary(_index(device))


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    npu.set_per_process_memory_fraction(fraction, _index(device))


def use_mem_pool(pool: npu.MemPool, device: DeviceLike = None) -> AbstractContextManager[None]:
    return npu.use_mem_pool(pool, _index(device))


# ---- Streams and events ----


class Stream(torch.Stream):
    def __new__(cls, device: DeviceLike = None, priority: int = 0, **numbers: int) -> Self:
        """`numbers` are the `stream_id`, `device_index` and `device_type` of one that exists."""
        if numbers:
            return super().__new__(cls, **numbers)
        return super().__new__(cls, torch.device("npu", _index(device)), priority=priority)

    @classmethod
    def _like(cls, stream: torch.Stream) -> Self:
        return cls(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )


Event = torch.Event


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream._like(torch.accelerator.current_stream(_index(device)))


def default_stream(device: DeviceLike = None) -> Stream:
    current = current_stream(device)
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[object]:
    """Makes the stream and its device current inside `with`. None changes nothing."""
    # A stream's object keeps what to restore, so threads must not enter the same one.
    return nullcontext() if stream is None else Stream._like(stream)


StreamContext = stream
is_current_stream_capturing = npu.is_current_stream_capturing

# ---- Random numbers. None of these starts the runtime. ----


def _generator(device: DeviceLike = None) -> torch.Generator:
    generator: torch.Generator = native.default_generator(_index(device))
    return generator


def manual_seed(seed: int) -> None:
    if is_available():
        _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(callbacks.MAX_DEVICES):  # The count may change until the runtime starts.
        native.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


random = types.SimpleNamespace(
    **{name: f for name, f in globals().items() if "seed" in name or "rng_state" in name}
)

# ---- Mixed precision ----


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


class _Autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class _GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__("npu", *args, **named)


amp = types.SimpleNamespace(
    autocast=_Autocast,
    GradScaler=_GradScaler,
    custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="npu"),
    custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="npu"),
)


def __getattr__(name: str) -> Any:
    if name == "_initialized":  # Without it, activation checkpoints would not keep their draws.
        return is_initialized()
    if name == "default_generators":
        return tuple(map(_generator, range(device_count())))
    raise AttributeError(f"the simulated npu has no torch.npu.{name}")
