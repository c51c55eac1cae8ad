"""The checker of CCL_NPU_CHECK=1.

It judges each job as it is issued, by the order that the program has established with events and
waits, and never by what has happened to run. So a race is reported on every run, or on none.
"""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ccl.engine.sites import show_call_site
from ccl.errors import UsageError
from ccl.npu.arguments import Array, address_of
from ccl.npu.queues import Clock, StreamQueue, merge
from ccl.npu.uses import Access, History, Progress, Usage, Use
from ccl.segment import Segment

_MAX_OVERLAP_WORK = 1 << 16


class RaceError(UsageError):
    """The checker found two uses of memory with no order between them. The second did not run.

    `CCL_NPU_CHECK=1` turns the checker on. A call then raises this error if it would:

    - touch a buffer while an asynchronous collective on it has not been waited for;
    - use elements that another stream uses, one of them writing, with no event or wait between;
    - allocate memory that another stream may still need.

    The verdict follows from the program's events and waits, never from timing, and the checker
    judges as hardware would behave. So operators on the default stream count as unfinished until
    something waits for them. `Tensor.numpy` counts as waiting for the current stream alone,
    although here it also waits for other streams' writes. A tensor that `tensor`, `zeros`, `ones`
    or `full` makes on the default stream is ready for any stream at once.

    The checker does not see access through an exported view or from another process, or races
    between the streams inside one graph.
    """


class Allocation(NamedTuple):
    """A range of a segment, and the queue that it was taken for."""

    segment: Segment
    start: int
    end: int
    queue: StreamQueue


class _Freed(NamedTuple):
    """An access to a range that has been freed since."""

    start: int
    end: int
    queue: StreamQueue
    access: Access


class Checker:
    """What the host has waited for, and who last used memory that has been freed."""

    def __init__(self) -> None:
        self.show_site = show_call_site
        self._lock = threading.RLock()  # Re-entrant: a finalizer may free memory at any point.
        self._host: Clock = {}
        self._freed: dict[int, list[_Freed]] = {}

    def host_saw(self, clock: Clock) -> None:
        """The host knows that this work is done, so all that it issues later comes after it."""
        with self._lock:
            merge(self._host, clock)

    def is_behind(self, clock: Clock, queue: StreamQueue) -> bool:
        """Whether the next job of `queue` is sure to come after that work."""
        return all(self._reached(other, queue) >= ticket for other, ticket in clock.items())

    def check(self, name: str, uses: Sequence[Use], queue: StreamQueue) -> None:
        """Raise RaceError if these uses, as the next job of `queue`, would race with another."""
        with self._lock:
            for use in reversed(uses):  # Writes first: an in-place operator is named as a writer.
                for earlier, other in self._unordered(use.usage.history, queue):
                    if (use.writes or earlier.writes) and _overlap(use.array, earlier.array):
                        later = _access(name, self.show_site(), use, 0)
                        raise RaceError(_explain(later, queue, earlier, other))

    def note(self, name: str, uses: Sequence[Use], queue: StreamQueue, ticket: int) -> None:
        """Remember the uses of a job."""
        site = self.show_site()
        with self._lock:
            for use in uses:
                access = _access(name, site, use, ticket)
                _history(use.usage).on_queues.setdefault(queue, {})[_key(access)] = access

    def note_flight(self, name: str, uses: Sequence[Use], flight: Progress) -> None:
        """Remember the uses of a collective outside any stream, until `end_flight`."""
        with self._lock:
            for use in uses:
                access = _access(name, self.show_site(), use, 0)
                _history(use.usage).in_flight.setdefault(flight, []).append(access)

    def end_flight(self, uses: Sequence[Use], flight: Progress) -> None:
        with self._lock:
            for use in uses:
                _history(use.usage).in_flight.pop(flight, None)

    def check_allocation(self, allocation: Allocation, usage: Usage) -> None:
        """Raise RaceError if another queue may still use that memory."""
        segment, start, end, queue = allocation
        with self._lock:
            entries = self._freed.pop(segment.id, [])
            entries = [f for f in entries if f.access.ticket > self._host.get(f.queue, 0)]
            # What lies outside this block stays on record for whoever gets that part.
            self._freed.setdefault(segment.id, []).extend(
                [f._replace(end=min(f.end, start)) for f in entries if f.start < start]
                + [f._replace(start=max(f.start, end)) for f in entries if end < f.end]
            )
            earlier = [f for f in entries if f.start < end and start < f.end]
        for _, _, other, access in earlier:
            if access.ticket > self._reached(other, queue):
                raise RaceError(
                    f"memory reused while another stream still needs it: the allocation at "
                    f"{self.show_site()} on {queue} takes freed memory, where {access} on {other}. "
                    "Call record_stream on that tensor before dropping it, or wait for that stream "
                    "first"
                )
            # This queue is behind the old owner's work, but others that use the memory may not be.
            if not queue.is_default:
                _history(usage).on_queues.setdefault(other, {})[_key(access)] = access

    def forget(self, segment: Segment) -> None:
        """The segment has gone back to the device, so nothing will reuse its blocks."""
        self._freed.pop(segment.id, None)

    def note_release(
        self, allocation: Allocation, usage: Usage, recorded: Collection[StreamQueue]
    ) -> None:
        """Remember the uses of freed memory, but for those that the allocator will wait for."""
        segment, start, end, own = allocation
        for queue, accesses in usage.history.on_queues.items() if usage.history else ():
            is_safe = queue in recorded or queue.keeps_operands
            if not is_safe and not (queue is own and own.is_default):
                for access in accesses.values():
                    low, high = byte_bounds(access.array)
                    entry = _Freed(max(low, start), min(high, end), queue, access)
                    with self._lock:
                        self._freed.setdefault(segment.id, []).append(entry)

    def _reached(self, other: StreamQueue, queue: StreamQueue) -> int:
        return max(queue.clock.get(other, 0), self._host.get(other, 0))

    def _unordered(
        self, history: History | None, queue: StreamQueue
    ) -> Iterator[tuple[Access, StreamQueue | None]]:
        """The accesses that the next job of `queue` may overtake, with their queues."""
        if history is None:
            return
        for flight, in_flight in list(history.in_flight.items()):
            if not flight.is_void():
                yield from ((access, None) for access in in_flight)
        for other, accesses in list(history.on_queues.items()):
            if other is not queue:
                reached, seen = self._reached(other, queue), self._host.get(other, 0)
                for key, access in list(accesses.items()):
                    if access.ticket <= seen:
                        accesses.pop(key, None)
                    elif access.ticket > reached:
                        yield access, other


def _history(usage: Usage) -> History:
    if usage.history is None:
        usage.history = History()
    return usage.history


def _access(name: str, site: str, use: Use, ticket: int) -> Access:
    return Access(name, site, ticket, use.array, use.writes, use.label)


def _key(access: Access) -> object:
    array = access.array
    return address_of(array), array.shape, array.strides, array.itemsize, access.writes


def _overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _explain(later: Access, queue: StreamQueue, earlier: Access, other: StreamQueue | None) -> str:
    if other is None:
        return (
            f"a buffer is touched while a collective on it is in flight: {later}, while "
            f"{earlier}. Call wait() on that collective's Work first"
        )
    return (
        f"two streams use one buffer with no event between them: {later} on {queue}, while "
        f"{earlier} on {other} and may still be in flight. {other.remedy}"
    )
