"""What communicators and torch need of the devices. To this layer their work is opaque jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ccl.npu import dump, jobs
from ccl.npu.arguments import Array
from ccl.npu.overflow import saturate
from ccl.npu.pointers import Operand
from ccl.npu.queues import StreamQueue, fast_path_blockers
from ccl.npu.runtime import DeviceLike, runtime
from ccl.npu.storage import Storage
from ccl.npu.streams import Event, Stream
from ccl.npu.tensors import Tensor
from ccl.npu.uses import Progress, Usage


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
    prefer_device(index)
    return index


def prefer_device(index: int) -> None:
    """Make it this thread's device, for a runtime that has not started."""
    # Ranks that are threads of one process each keep their own, whichever sets the default last.
    runtime.default_device[0] = runtime.thread.device[0] = index


def check_device_index(index: DeviceLike) -> int:
    """The index as an int, or ArgumentError with the choices. Does not start the runtime."""
    return runtime.index_of(index)


def deterministic_default() -> bool:
    """Whether the runtime has started with determinism on."""
    return runtime.initialized and runtime.deterministic


def is_deferred(device: int | None = None) -> bool:
    """Whether a job for the device, by default the current one, would not run in the caller."""
    thread = runtime.thread
    return bool(thread.capture or (runtime.devices and thread.streams[runtime.index_of(device)]))


def is_capturing() -> bool:
    """Whether this thread is capturing a graph."""
    return runtime.thread.capture is not None


def empty_on(device: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    """A tensor for a result."""
    return Tensor(shape, dtype, device=device)


def tensor_layout() -> tuple[set[object], tuple[object, ...]]:
    """For reading tensors in C: a set that is empty while a call may simply run, and the slots."""
    own = (getattr(Tensor, name) for name in ("_array", "_device", "_label", "_storage"))
    shared = vars(Storage)["_pointer"], vars(Storage)["_usage"], vars(Usage)["version"]
    return fast_path_blockers, (*own, *shared)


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

    queue = jobs.launch(name, device, reads, writes, issue_with_overflow_mode, pin=True)
    return (
        None if queue.is_default or queue in runtime.captures else Stream._of(queue).record_event()
    )


def admit(name: str, device: int, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """Raise now what `launch` or a `Flight` would, while the call can still be refused cleanly."""
    queue = runtime.current_queue(device)
    if queue.is_default:
        jobs.prepare_caller(queue, name)
    if runtime.checker and queue not in runtime.captures:
        runtime.checker.check(name, jobs.uses_of(name, device, reads, writes), queue)


class OutsideJob:
    """A job that another library runs. Making one checks it; `computes` subjects it to saturation.

    What comes before it on its queue has to have run.
    """

    def __init__(
        self,
        name: str,
        queue: StreamQueue,
        reads: Sequence[Operand],
        writes: Sequence[Operand],
        *,
        computes: bool,
    ) -> None:
        self.queue, self._name = queue, name
        self._uses = [x._use(False) for x in reads] + [x._use(True) for x in writes]
        self._saturates = computes and runtime.saturating
        if runtime.checker:
            runtime.checker.check(name, self._uses, queue)
        self._dump_stem = runtime.dump.new_stem(name) if runtime.dump else None
        self._dump(outputs=False)

    def take_ticket(self) -> None:
        """Give it its place in the queue's order."""
        self._ticket = self.queue.take_ticket()
        self._note()

    def set_results(self, results: Sequence[Operand]) -> None:
        """All that it wrote, for a job that makes or resizes its outputs as it runs."""
        self._uses = [x._use(True) for x in results]
        self._note()

    def finish(self) -> None:
        """It has completed. Call this once, from any thread."""
        written = [use for use in self._uses if use.writes]
        if self._saturates:
            _saturate_all([use.array for use in written], self.queue.device)
        for use in written:
            use.usage.version += 1
        self._dump(outputs=True)

    def _note(self) -> None:
        if runtime.checker:
            runtime.checker.note(self._name, self._uses, self.queue, self._ticket)

    def _dump(self, *, outputs: bool) -> None:
        if self._dump_stem:
            dump.save(self._dump_stem, self._uses, outputs=outputs)


class Flight(OutsideJob):
    """A collective that starts in the default stream's order, then runs outside any stream.

    Making one blocks for what the default stream has to wait for.
    """

    def __init__(
        self,
        name: str,
        device: int,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        reduces: bool,
        progress: Progress,
    ) -> None:
        queue = runtime.device(device).default_queue
        jobs.prepare_caller(queue, name)
        super().__init__(name, queue, reads, writes, computes=reduces)
        self._progress, self._after = progress, queue.mark()
        if runtime.checker:
            runtime.checker.note_flight(name, self._uses, progress)

    def observe(self) -> None:
        """The program has learnt that the collective is over, and may use its buffers again."""
        if runtime.checker:
            runtime.checker.end_flight(self._uses, self._progress)
            runtime.checker.host_saw(self._after)


def _saturate_all(arrays: Sequence[Array], device: int) -> None:
    for array in arrays:
        saturate(array, device)
