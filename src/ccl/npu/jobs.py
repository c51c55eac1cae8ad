"""The one way onto a stream, for operators, copies, host functions and collectives alike."""

import time
from collections.abc import Callable, Sequence

from ccl.engine.sites import show_call_site
from ccl.errors import ArgumentError, UsageError
from ccl.log import TRACE, logger
from ccl.npu import queues
from ccl.npu.captures import Job
from ccl.npu.pointers import Operand
from ccl.npu.queues import Clock, StreamQueue
from ccl.npu.runtime import runtime
from ccl.npu.uses import Run, Use


def uses_of(
    name: str, device: int, reads: Sequence[Operand], writes: Sequence[Operand]
) -> list[Use]:
    """Raises ArgumentError for an operand that is not on `device`."""
    uses = []
    for operands, written in ((reads, False), (writes, True)):
        for operand in operands:
            uses.append(use := operand._use(written))
            if (its_device := operand._pointer.device) != device:
                raise ArgumentError(
                    f"{name} runs on device {device}, but {use.label} is on device {its_device}; "
                    f"make it there, or copy it with .to({device})"
                )
    return uses


def launch(
    name: str,
    device: int,
    reads: Sequence[Operand],
    writes: Sequence[Operand],
    issue: Callable[[], Run],
    *,
    pin: bool = False,
) -> StreamQueue:
    """Put a job on the current stream of `device`, and return the queue that took it."""
    queue = runtime.current_queue(device)
    uses = uses_of(name, device, reads, writes)
    capture = runtime.captures.get(queue)
    pointers = [operand._pointer for operand in (*reads, *writes)] if pin or capture else []
    if capture:
        capture.hold(pointers)
    submit(queue, Job(name, uses, issue, pointers if pin else ()))
    return queue


def submit(queue: StreamQueue, job: Job) -> None:
    """Record the job, queue it or run it, as the queue has it."""
    if capture := runtime.captures.get(queue):
        capture.jobs.append(job)
        return
    if queue.is_default:
        prepare_caller(queue, job.name)
    if logger.isEnabledFor(TRACE):
        logger.log(TRACE, "%s on %s: %s", job.name, queue, ", ".join(u.label for u in job.uses))
    with queue.order:
        ticket = queue.clock[queue] + 1
        if runtime.checker:
            runtime.checker.check(job.name, job.uses, queue)
        run = job.issue()
        if runtime.checker:
            runtime.checker.note(job.name, job.uses, queue, ticket)
        if runtime.dump:
            run = runtime.dump.around(job.name, job.uses, run)
        for pointer in job.pinned:
            pointer._record(queue)
        for use in job.uses:
            if use.writes:
                use.usage.version += 1
                if not queue.is_default:
                    use.usage.queued_writes = {**(use.usage.queued_writes or {}), queue: ticket}
        if not queue.is_default:
            on = f" on {job.uses[-1].label}" if job.uses else ""
            queue.enqueue(run, f"{job.name}{on}, queued at {show_call_site()}")
            return
        queue.clock[queue] = ticket
    started = time.perf_counter()
    try:
        run()
    finally:
        queue.busy_s += time.perf_counter() - started


def prepare_caller(queue: StreamQueue, name: str) -> None:
    """Return when work may run in this thread, in the queue's order."""
    if runtime.thread.capture:
        remedy = "on the capturing stream, or " if queue.is_default else ""
        raise UsageError(
            f"{name} would run at once on {queue}, and be missing from the graph that is being "
            f"captured: issue it {remedy}outside the capture"
        )
    queue.catch_up(runtime.timeout_s)


def wait_for_host_access(name: str, operand: Operand) -> None:
    """Return when the host may read the operand."""
    queue, use = runtime.current_queue(operand._pointer.device), operand._use(False)
    clock = queue.mark()
    if runtime.checker and not runtime.thread.capture:
        runtime.checker.check(name, [use], queue)
    queues.merge(clock, use.usage.queued_writes or {})
    synchronize(clock)


def synchronize(clock: Clock) -> None:
    """Wait on the host for the work, and raise its first error."""
    runtime.start()
    if runtime.thread.capture:
        raise UsageError(
            "cannot wait for the device while capturing a graph, as captured work does not run: "
            "move this call out of the capture"
        )
    queues.wait(clock, runtime.timeout_s)
    if runtime.checker:
        runtime.checker.host_saw(clock)
    queues.raise_failure(clock)


def query(clock: Clock) -> bool:
    """Whether the work has run. A true answer orders later work after it, as a wait does."""
    runtime.start()
    if not queues.is_complete(clock):
        time.sleep(0)  # A caller that polls must not keep the GIL from the queues.
        return False
    if runtime.checker:
        runtime.checker.host_saw(clock)
    return True
