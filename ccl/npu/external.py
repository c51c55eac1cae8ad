"""What a communicator needs of the devices. To this layer a collective is an opaque job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ccl.npu import dump, jobs
from ccl.npu.overflow import saturate
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.storage import Array, DataPtr, Storage, Usage
from ccl.npu.streams import Event, Stream
from ccl.npu.tensors import Tensor


def describe(tensor: Tensor) -> str:
    """Such as "tensor 12 'grads'"."""
    return tensor._describe()


def device_for_rank(local_rank: int) -> int:
    """The device of a new communicator. Does not start the runtime.

    The current device belongs to a thread, so call this in the thread that asked for the init.
    """
    if runtime.initialized:
        return runtime.index_of(None)
    index = local_rank % max(1, runtime.device_count())
    # Ranks that are threads of one process each keep their own, whichever sets the default last.
    runtime.default_device = runtime.thread.device = index
    return index


def check_device_index(index: DeviceLike) -> int:
    """The index as an int, or ArgumentError with the choices. Does not start the runtime."""
    return runtime.index_of(index)


def deterministic_default() -> bool:
    """Whether the runtime has started with determinism on."""
    return runtime.initialized and runtime.deterministic


def is_deferred(device: int | None = None) -> bool:
    """Whether a job for the device, by default the current one, would not run in the caller."""
    thread = runtime.thread
    return bool(thread.capture or (thread.lanes and runtime.index_of(device) in thread.lanes))


def is_capturing() -> bool:
    """Whether this thread is capturing a graph."""
    return runtime.thread.capture is not None


def empty_on(device: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    """A tensor for a result."""
    return Tensor(shape, dtype, device=device)


def inline_arrays(device: int, read: Tensor, written: Tensor | None) -> tuple[int, object] | None:
    """The id and name of `read`, if a blocking collective may simply run now on `_array`.

    The write has then been counted.
    """
    if (
        not runtime.plain
        or runtime.thread.lanes
        or read._device != device
        or (written is not read and written is not None and written._device != device)
        or runtime.devices[device].default_lane.awaited
    ):
        return None
    if written is not None:
        written._storage._usage.version += 1
    return read._label


def inline_layout() -> tuple[set[object], tuple[object, ...]]:
    """For doing that in C: a set that is empty if only devices need comparing, and the slots."""
    own = (vars(Tensor)[name] for name in ("_array", "_device", "_label", "_storage"))
    return runtime.hindrances, (*own, vars(Storage)["_usage"], vars(Usage)["version"])


def launch(
    name: str,
    device: int,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    issue: Callable[[], Callable[[], None]],
    *,
    reduces: bool,
) -> Event | None:
    """Put a collective on the current stream. Returns its event, if it was queued.

    `issue` is called in this thread, or under capture in the thread of each replay. The function
    that it returns is called exactly once, in the stream's order, and blocks until the end.
    """
    results = [tensor._array for tensor in writes] if reduces else []

    def issue_with_overflow_mode() -> Callable[[], None]:
        run = issue()
        if not runtime.saturating:
            return run

        def run_and_saturate() -> None:
            run()
            _saturate_all(results, device)

        return run_and_saturate

    lane = jobs.launch(name, device, reads, writes, issue_with_overflow_mode, pin=True)
    return None if lane.is_default or lane.capture else Stream._of(lane).record_event()


def admit(name: str, device: int, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """Raise now what `launch` or `begin` would, while the call can still be refused cleanly."""
    lane = runtime.device(device).current_lane()
    if lane.is_default:
        jobs.prepare_default_lane(lane, name)
    if runtime.checker and not lane.capture:
        runtime.checker.check(name, jobs.uses_of(name, device, reads, writes), lane)


class Progress(Protocol):
    """How a flight learns the fate of a collective that never reports back."""

    def is_running(self) -> bool:
        """Whether it may still touch its buffers."""

    def is_void(self) -> bool:
        """Whether it failed, was cancelled, or will never start."""


class Flight:
    """A collective that starts in the default stream's order, then runs outside any stream."""

    def __init__(
        self,
        name: str,
        device: int,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        reduces: bool,
        progress: Progress,
    ) -> None:
        self._memory: list[DataPtr] = []
        self._device = runtime.device(device)
        self._device.release_orphans()
        self._uses = jobs.uses_of(name, device, reads, writes)
        self._progress = progress
        self._saturates = reduces and runtime.saturating
        lane = self._device.default_lane
        jobs.prepare_default_lane(lane, name)
        self._after = lane.mark()
        if runtime.checker:
            runtime.checker.check(name, self._uses, lane)
            runtime.checker.note_flight(name, self._uses, progress)
        self._dump_stem = runtime.dump.new_stem(name) if runtime.dump else None
        self._dump(outputs=False)
        self._memory = [tensor._storage._pointer for tensor in (*reads, *writes)]

    def __del__(self) -> None:
        # The program dropped its Work, and perhaps the tensors, but the collective goes on.
        if self._memory and self._progress.is_running():
            self._device.orphans.append((self._progress.is_running, self._memory))

    def finish(self) -> None:
        """The collective has completed. Call it once, from any thread."""
        written = [use for use in self._uses if use.writes]
        if self._saturates:
            _saturate_all([use.array for use in written], self._device.index)
        for use in written:
            use.usage.version += 1
        self._dump(outputs=True)
        self._memory = []

    def observe(self) -> None:
        """The program has learnt that the collective is over, and may use its buffers again."""
        if runtime.checker:
            runtime.checker.end_flight(self._uses, self._progress)
            runtime.checker.host_saw(self._after)

    def _dump(self, *, outputs: bool) -> None:
        if self._dump_stem:
            dump.save(self._dump_stem, self._uses, outputs=outputs)


def begin(
    name: str,
    device: int,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    progress: Progress,
    *,
    reduces: bool,
) -> Flight:
    """Announce an asynchronous collective. Blocks for what the default stream has to wait for."""
    return Flight(name, device, reads, writes, reduces, progress)


def _saturate_all(arrays: Sequence[Array], device: int) -> None:
    for array in arrays:
        saturate(array, device)
