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
from ccl.tracebacks import entry_point, entry_points


@entry_points
class Stream:
    """A queue of work that runs in order, on a thread of its own.

    Calls on a stream return once their work is queued. Streams do not wait for each other unless
    they are told to, by `wait_stream` or `wait_event`. An error on a stream is raised, with its own
    type, by the next synchronisation that covers it. Later work on that stream still runs, so that
    peers are not left waiting. On a stream, the end of a `ccl.group()` only queues the group's
    calls.

    A device has 32 streams of each priority, which are handed out in turn, so the 33rd is the first
    again. `priority` is 0, or below 0 for high, and only selects that pool.

    Example:
        >>> x, network = npu.ones(2), npu.Stream()
        >>> network.wait_stream(npu.current_stream())
        >>> with npu.stream(network):
        ...     _ = comm.all_reduce(x)
        >>> npu.current_stream().wait_stream(network)
        >>> x.tolist()
        [2.0, 2.0]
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
        """Record `event`, or a new one, after the work so far, and return it."""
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
        """Tell whether all the work so far has run. This does not block."""
        return jobs.query(self._queue.mark())

    def synchronize(self) -> None:
        """Block until the work so far has run, and raise its first error.

        Raises:
            WaitTimeoutError: One job has taken longer than the option `op_timeout`.
            UsageError: This thread is capturing a graph, or is running a host function of this
                stream.
        """
        jobs.synchronize(self._queue.mark())


@entry_points
class Event:
    """A point in a stream's work, which the host or another stream can wait for.

    Until it is recorded, an event counts as complete.

    Example:
        >>> start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        >>> with npu.stream(npu.Stream()):
        ...     start.record()
        ...     x = npu.ones(1000).exp()
        ...     end.record()
        >>> end.synchronize()
        >>> start.elapsed_time(end) > 0
        True
    """

    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._clock: Clock = {}
        self._capture: Capture | None = None
        self._reached_at: list[float] = []

    def record(self, stream: Stream | None = None) -> None:
        """Make the event stand for the work so far on `stream`, by default the current one."""
        queue = queue_of(stream or current_stream())
        self._capture = runtime.captures.get(queue)
        self._reached_at = reached_at = []
        if self._timed and not self._capture:
            Stream._of(queue).launch_host_func(lambda: reached_at.append(time.perf_counter()))
        self._clock = queue.mark()

    def wait(self, stream: Stream | None = None) -> None:
        """Make later work on `stream`, by default the current one, wait. Does not block."""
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
        """Tell whether the recorded work has run. This does not block."""
        return jobs.query(self._clock)

    def synchronize(self) -> None:
        """Block until the recorded work has run, and raise as `Stream.synchronize` does."""
        jobs.synchronize(self._clock)

    def elapsed_time(self, end_event: Event) -> float:
        """Give the milliseconds from this event to `end_event`.

        Raises:
            UsageError: One of the two lacks `enable_timing=True`, or has not been reached yet.
        """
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


@entry_point
def current_stream(device: DeviceLike = None) -> Stream:
    """Give the stream that this thread's work on the device goes to.

    Example:
        >>> npu.current_stream() == npu.default_stream()
        True
    """
    return Stream._of(runtime.current_queue(device))


@entry_point
def default_stream(device: DeviceLike = None) -> Stream:
    """Give the device's default stream, which runs its work in the caller's thread.

    Example:
        >>> npu.default_stream(1)
        <ccl.npu.Stream: the default stream of device 1>
    """
    return Stream._of(runtime.device(device).default_queue)


@entry_point
def set_stream(stream: Stream) -> None:
    """Make a stream and its device current in this thread.

    Example:
        >>> npu.set_stream(npu.Stream())
        >>> npu.current_stream() == npu.default_stream()
        False
        >>> npu.set_stream(npu.default_stream())
    """
    queue = queue_of(stream)
    runtime.thread.device[0] = queue.device
    runtime.set_queue(queue)


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make a stream and its device current inside a `with` block. None changes nothing.

    Example:
        >>> side = npu.Stream()
        >>> with npu.stream(side):
        ...     npu.current_stream() == side
        True
    """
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
