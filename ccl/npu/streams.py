"""Streams and events: handles on queues and on their clocks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from ccl.errors import ArgumentError, UsageError
from ccl.npu import jobs
from ccl.npu.captures import Capture, Job
from ccl.npu.queues import Clock, StreamQueue
from ccl.npu.runtime import DeviceLike, runtime


class Stream:
    """Work that runs in order, apart from the caller and from other streams.

    A device has 32 streams of each priority (0, or below 0 for high), handed out in turn.
    """

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        if type(priority) is not int:
            raise ArgumentError(f"priority={priority!r}: expected 0, or -1 for high")
        self._queue = runtime.device(device).next_queue(priority < 0)

    @classmethod
    def _of(cls, queue: StreamQueue) -> Stream:
        handle = cls.__new__(cls)
        handle._queue = queue
        return handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other._queue is self._queue

    def __hash__(self) -> int:
        return hash(self._queue)

    def __repr__(self) -> str:
        return f"<ccl.npu.Stream: {self._queue}>"

    @property
    def device(self) -> int:
        """The index of its device."""
        return self._queue.device

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new one, after the work so far."""
        if not isinstance(event, Event | None):
            raise ArgumentError(f"record_event({event!r}): expected a ccl.npu.Event, or nothing")
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Make later work wait for what the event holds now. Does not block the host."""
        if not isinstance(event, Event):
            raise ArgumentError(f"wait_event({event!r}): expected a ccl.npu.Event")
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        """Make later work wait for the work so far on `stream`. Does not block the host."""
        Stream._of(queue_of(stream)).record_event().wait(self)

    def launch_host_func(self, function: Callable[[], object]) -> None:
        """Call `function` in the stream's order. Later work waits until it returns."""
        if not callable(function):
            raise ArgumentError(f"launch_host_func({function!r}): expected a function")
        runtime.start()
        jobs.submit(self._queue, Job("a host function", (), lambda: function))

    def query(self) -> bool:
        """Whether all the work so far has run."""
        return jobs.query(self._queue.mark())

    def synchronize(self) -> None:
        """Wait for the work so far, and raise its first error."""
        jobs.synchronize(self._queue.mark())


class Event:
    """A point in a stream's work. Until it is recorded, it counts as complete."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._clock: Clock = {}
        self._capture: Capture | None = None
        self._reached_at: list[float] = []

    def record(self, stream: Stream | None = None) -> None:
        """Stand for the work so far on `stream`, by default the current one."""
        queue = queue_of(stream or current_stream())
        self._capture = runtime.captures.get(queue)
        self._reached_at = reached_at = []
        if self._timed and not self._capture:
            Stream._of(queue).launch_host_func(lambda: reached_at.append(time.perf_counter()))
        self._clock = queue.mark()

    def wait(self, stream: Stream | None = None) -> None:
        """Make later work on `stream`, by default the current one, wait for this."""
        queue = queue_of(stream or current_stream())
        capture = self._capture
        if capture is None or capture is not runtime.thread.capture:
            queue.follow(self._clock)
        elif queue.is_default or queue.device != capture.origin.device:
            raise UsageError(f"{queue} cannot join a capture; use another stream of its device")
        else:
            # A graph replays in the order of issue, which satisfies every wait inside it.
            runtime.captures.setdefault(queue, capture)

    def query(self) -> bool:
        """Whether the work has run."""
        return jobs.query(self._clock)

    def synchronize(self) -> None:
        """Wait for the work, and raise its first error."""
        jobs.synchronize(self._clock)

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to `end_event`."""
        if not (self._timed and isinstance(end_event, Event) and end_event._timed):
            raise UsageError("elapsed_time needs two events made with enable_timing=True")
        if not (self._reached_at and end_event._reached_at):
            raise UsageError("elapsed_time needs two finished events: record, then synchronize")
        return 1000 * (end_event._reached_at[0] - self._reached_at[0])


def queue_of(stream: Stream) -> StreamQueue:
    """The queue behind an argument that should be a stream."""
    if not isinstance(stream, Stream):
        raise ArgumentError(f"expected a ccl.npu.Stream, not {stream!r}")
    runtime.start()
    return stream._queue


def current_stream(device: DeviceLike = None) -> Stream:
    """The stream that this thread's work on the device goes to."""
    return Stream._of(runtime.current_queue(device))


def default_stream(device: DeviceLike = None) -> Stream:
    """The stream that runs its work in the caller's thread."""
    return Stream._of(runtime.device(device).default_queue)


def set_stream(stream: Stream) -> None:
    """Make the stream and its device current in this thread."""
    queue = queue_of(stream)
    runtime.thread.device[0] = queue.device
    runtime.set_queue(queue)


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make the stream and its device current inside `with`. None changes nothing."""
    if stream is None:
        yield
        return
    device, previous = runtime.thread.device[0], current_stream(queue_of(stream).device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)
        runtime.thread.device[0] = device
