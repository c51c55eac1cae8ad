"""What the C++ half asks of the runtime. Any thread may call these, autograd's too."""

import array
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, TypeAlias

import torch

from ccl import npu
from ccl.engine.sites import call_site, users_frame
from ccl.errors import plain
from ccl.npu import jobs, storage
from ccl.npu.devices import is_initialized as is_initialized
from ccl.npu.devices import synchronize as synchronize_device  # noqa: F401
from ccl.npu.external import OutsideJob
from ccl.npu.memory import empty_cache as empty_cache
from ccl.npu.memory import mem_get_info as mem_get_info
from ccl.npu.memory import memory_stats as memory_stats
from ccl.npu.memory import reset_accumulated_memory_stats as reset_accumulated_memory_stats
from ccl.npu.memory import reset_peak_memory_stats as reset_peak_memory_stats
from ccl.npu.queues import StreamQueue
from ccl.npu.runtime import runtime
from ccl.torch.device.operands import Layout, regions_of

StreamNumbers: TypeAlias = tuple[int, int]
"""Of the device, and of the queue on it."""

MAX_DEVICES = 127  # Torch keeps an index in a signed byte.


class OutOfMemoryError(npu.OutOfMemoryError, torch.OutOfMemoryError):
    pass


# ---- Devices and memory ----


def device_count() -> int:
    return min(runtime.device_count(), MAX_DEVICES)


def start() -> int:
    runtime.start()
    if runtime.checker:
        runtime.checker.show_site = _show_site
    return device_count()


def current_arrays() -> tuple["array.array[int]", ...]:
    return runtime.default_device, runtime.thread.device, runtime.thread.streams


def allocate(device: int, nbytes: int) -> storage.Storage:
    try:
        return storage.allocate(runtime.device(device), nbytes)
    except npu.OutOfMemoryError as error:
        raise OutOfMemoryError(*error.args) from error.__cause__


def record_stream(memory: storage.Storage, stream: StreamNumbers) -> None:
    memory._pointer._record(_queue(stream))


# ---- Streams and events ----


def new_stream(device: int, priority: int) -> int:
    return runtime.device(device).next_queue(priority < 0).number


def query_stream(stream: StreamNumbers) -> bool:
    return jobs.query(_queue(stream).mark())


def synchronize_stream(stream: StreamNumbers) -> None:
    jobs.synchronize(_queue(stream).mark())


def record_event(event: npu.Event, stream: StreamNumbers) -> None:
    event.record(npu.Stream._of(_queue(stream)))


def wait_event(event: npu.Event, stream: StreamNumbers) -> None:
    event.wait(npu.Stream._of(_queue(stream)))


new_event = npu.Event
query_event = npu.Event.query
synchronize_event = npu.Event.synchronize
elapsed_ms = npu.Event.elapsed_time


def _queue(stream: StreamNumbers) -> StreamQueue:
    return runtime.device(stream[0]).queues[stream[1]]


# ---- Operators ----


def wait_for_stream(device: int) -> bool:
    """Before each operator. True if a mode of the runtime has to see it."""
    jobs.prepare_caller(runtime.current_queue(device), "an operator of torch")
    return not runtime.plain


class Operator:
    """One that the checker, the dump or saturation has to see."""

    def __init__(
        self,
        name: str,
        device: int,
        reads: Sequence[Layout | None],
        writes: Sequence[Layout | None],
        blocks_host: bool,
    ) -> None:
        name, read, written = name.removeprefix("aten::"), regions_of(reads), regions_of(writes)
        self._queue, self._blocks_host = runtime.current_queue(device), blocks_host
        # A copy between devices comes after the work of both current streams, and before what
        # follows on either.
        devices = {region.storage.device for region in (*read, *written)} - {device}
        others = [runtime.current_queue(other) for other in devices]
        for other in others:
            self._queue.follow(other.mark())
        self._job = OutsideJob(name, self._queue, read, written, computes=name != "copy_")
        self._job.take_ticket()
        for other in others:
            other.follow(self._queue.mark())

    def finish(self, results: Sequence[Layout | None]) -> None:
        self._job.set_results(regions_of(results))
        self._job.finish()
        if self._blocks_host:
            jobs.synchronize(self._queue.mark())


def before_move(source: storage.Storage, target: storage.Storage, nbytes: int) -> None:
    """A storage is resized, and its bytes are about to be copied."""
    if wait_for_stream(source.device):
        reads, writes = ([Layout(each, torch.uint8, [nbytes], [1], 0)] for each in (source, target))
        Operator("resize_", source.device, reads, writes, blocks_host=False)


def _show_site() -> str:
    """Autograd's threads run none of the program's code, so they cite the call of backward."""
    if site := call_site():
        return plain("{}:{}".format(*site))
    for frame in filter(_runs_backward, sys._current_frames().values()):
        if caller := users_frame(frame):
            return plain(f"{caller.f_code.co_filename}:{caller.f_lineno} (in backward)")
    return "<library>:0"


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


# ---- Random numbers ----


def before_rng_state() -> None:
    """DTensor takes a state for 16 bytes, a seed and an offset. Ours begins with those."""
    random = sys.modules.get("torch.distributed.tensor._random")
    if philox_state := getattr(random, "_PhiloxState", None):
        philox_state.__init__ = _keep_seed_and_offset


def _keep_seed_and_offset(philox_state: Any, state: torch.Tensor) -> None:
    philox_state._state = state[:16].to("cpu")
