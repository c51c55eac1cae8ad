"""The one way onto a stream, for operators, copies, host functions and collectives alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ccl.engine.sites import show_call_site
from ccl.errors import ArgumentError, UsageError
from ccl.log import TRACE, logger
from ccl.npu import lanes
from ccl.npu.runtime import runtime

if TYPE_CHECKING:
    from ccl.npu.allocator import MemPool
    from ccl.npu.lanes import Lane
    from ccl.npu.storage import Array, DataPtr, Usage
    from ccl.npu.tensors import Tensor

Run = Callable[[], object]


class Use(NamedTuple):
    """A job's use of a tensor. It leaves the tensor free to be dropped, as on real hardware."""

    array: Array
    usage: Usage
    writes: bool
    tensor_id: int
    label: str


class Job(NamedTuple):
    """`issue` is called when the job joins a lane, in a graph at each replay, and gives its run.

    The memory behind `pinned` is not reused until the job has run, whatever the program frees.
    """

    name: str
    uses: Sequence[Use]
    issue: Callable[[], Run]
    pinned: Sequence[DataPtr] = ()


class Capture:
    """The jobs that a graph has recorded, and the memory that they need."""

    def __init__(self, origin: Lane, pool: MemPool) -> None:
        self.lanes = [origin]
        self.pool = pool
        self.jobs: list[Job] = []
        self.outside_memory: set[DataPtr] = set()

    def hold(self, tensors: Sequence[Tensor]) -> None:
        """Keep memory that is not the pool's allocated, for as long as the graph may replay."""
        for tensor in tensors:
            pointer = tensor._storage._pointer
            if pointer._block is None or pointer._block.bin.pool_id != self.pool.id:
                self.outside_memory.add(pointer)


def uses_of(name: str, device: int, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Use]:
    """Raises ArgumentError for a tensor that is not on `device`."""
    uses = []
    for tensors, written in ((reads, False), (writes, True)):
        for tensor in tensors:
            label = tensor._describe()
            if tensor._device != device:
                raise ArgumentError(
                    f"{name} runs on device {device}, but {label} is on device {tensor._device}; "
                    f"make it there, or copy it with .to({device})"
                )
            uses.append(Use(tensor._array, tensor._storage._usage, written, tensor._id, label))
    return uses


def launch(
    name: str,
    device: int,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    issue: Callable[[], Run],
    *,
    pin: bool = False,
) -> Lane:
    """Put a job on the current stream of `device`, and return the lane that took it."""
    lane = runtime.device(device).current_lane()
    uses = uses_of(name, device, reads, writes)
    pinned = [tensor._storage._pointer for tensor in (*reads, *writes)] if pin else []
    if lane.capture:
        lane.capture.hold((*reads, *writes))
    submit(lane, Job(name, uses, issue, pinned))
    return lane


def submit(lane: Lane, job: Job) -> None:
    """Record the job, queue it or run it, as the lane has it."""
    if lane.capture:
        lane.capture.jobs.append(job)
        return
    if lane.is_default:
        prepare_default_lane(lane, job.name)
    if logger.isEnabledFor(TRACE):
        logger.log(TRACE, "%s on %s: %s", job.name, lane, ", ".join(u.label for u in job.uses))
    with lane.order:
        ticket = lane.clock[lane] + 1
        if runtime.checker:
            runtime.checker.check(job.name, job.uses, lane)
        run = job.issue()
        if runtime.checker:
            runtime.checker.note(job.name, job.uses, lane, ticket)
        if runtime.dump:
            run = runtime.dump.around(job.name, job.uses, run)
        for pointer in job.pinned:
            pointer._record(lane)
        for use in job.uses:
            if use.writes:
                use.usage.version += 1
                if not lane.is_default:
                    use.usage.queued_writes = {**(use.usage.queued_writes or {}), lane: ticket}
        if not lane.is_default:
            on = f" on {job.uses[-1].label}" if job.uses else ""
            lane.enqueue(run, f"{job.name}{on}, queued at {show_call_site()}")
            return
        lane.clock[lane] = ticket
    started = time.perf_counter()
    try:
        run()
    finally:
        lane.busy_s += time.perf_counter() - started


def prepare_default_lane(lane: Lane, name: str) -> None:
    """Return when work may run in this thread, in the default lane's order."""
    if runtime.thread.capture:
        raise UsageError(
            f"{name} would run at once on {lane}, and be missing from the graph that is being "
            "captured: issue it on the capturing stream, or outside the capture"
        )
    lane.catch_up()


def wait_for_host_access(name: str, tensor: Tensor) -> None:
    """Return when the host may read the tensor."""
    lane = runtime.device(tensor._device).current_lane()
    clock = lane.mark()
    if runtime.checker and not runtime.thread.capture:
        runtime.checker.check(name, uses_of(name, tensor._device, [tensor], []), lane)
    lanes.merge(clock, tensor._storage._usage.queued_writes or {})
    lanes.synchronize(clock)
