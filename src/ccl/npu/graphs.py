"""Graphs: jobs recorded once, and issued again on the same addresses."""

import contextlib
from collections.abc import Iterator

from ccl.errors import ArgumentError, UsageError
from ccl.npu import jobs, streams
from ccl.npu.allocator import MemPool
from ccl.npu.captures import Capture
from ccl.npu.identity import IdKind, id_generator
from ccl.npu.runtime import runtime
from ccl.npu.streams import Stream
from ccl.tracebacks import entry_points


@entry_points
class Graph:
    """Operators and collectives that are recorded once, and replayed at the same addresses.

    A capture allocates from a private pool, and keeps the other tensors that it uses allocated
    until `reset`. Waiting for the device inside a capture raises `ccl.UsageError`. Another stream
    joins a capture by waiting for the capturing stream.

    Example:
        >>> x, graph = npu.zeros(2), npu.Graph()
        >>> with npu.graph(graph):
        ...     y = comm.all_reduce(x * 2)
        >>> x[:] = 3
        >>> graph.replay()
        >>> y.tolist()
        [12.0, 12.0]
    """

    def __init__(self) -> None:
        self.id = id_generator(IdKind.FUNCTION).new_id()
        self._capture: Capture | None = None

    def capture_begin(self, pool: MemPool | None = None) -> None:
        """Record the current stream's work from now on. `with npu.graph(...)` calls this for you.

        The capture allocates from `pool`, by default a new one.

        Raises:
            UsageError: The graph holds a capture, another capture is under way, or the current
                stream is the default one.
        """
        queue = runtime.current_queue()
        if not isinstance(pool, MemPool | None):
            raise ArgumentError(f"pool={pool!r}: expected a MemPool, such as other_graph.pool()")
        if self._capture:
            raise UsageError(f"graph {self.id} already holds a capture: reset() it first")
        if runtime.thread.capture or queue in runtime.captures:
            raise UsageError("a capture is already under way here; end it first")
        if queue.is_default:
            raise UsageError("the default stream cannot be captured: use `with ccl.npu.graph(g)`")
        self._capture = Capture(queue, pool or MemPool())
        runtime.begin_capture(self._capture)

    def capture_end(self) -> None:
        """Stop recording, on every stream that has joined the capture.

        Raises:
            UsageError: This thread is not capturing this graph.
        """
        if self._capture is None or self._capture is not runtime.thread.capture:
            raise UsageError(f"graph {self.id} is not being captured by this thread")
        runtime.end_capture()

    def replay(self) -> None:
        """Issue the recorded work on the current stream of its device.

        The jobs run one by one, in the order in which they were captured.

        Raises:
            UsageError: The graph holds no finished capture, or the stream is being captured.
        """
        capture = self._finished()
        queue = runtime.current_queue(capture.origin.device)
        if queue in runtime.captures:
            raise UsageError(f"graph {self.id} cannot be replayed inside a capture")
        for pointer in capture.outside_memory:
            pointer._record(queue)
        for job in capture.jobs:
            jobs.submit(queue, job)

    def pool(self) -> MemPool:
        """Give the graph's pool, for another graph that never runs at the same time to share."""
        return self._finished().pool

    def reset(self) -> None:
        """Forget the capture, and let go of its memory."""
        if self._capture:
            self._finished()
            self._capture = None

    def _finished(self) -> Capture:
        if self._capture is None or runtime.captures.get(self._capture.origin) is self._capture:
            raise UsageError(f"graph {self.id} holds no finished capture")
        return self._capture


@contextlib.contextmanager
def graph(
    graph: Graph, pool: MemPool | None = None, stream: Stream | None = None
) -> Iterator[None]:
    """Wait for the device, then record the work of a `with` block without running it.

    The capture is made on `stream`, by default one that is kept for captures. An exception in the
    block discards it. `Graph` has the rules.

    Example:
        >>> total, step = npu.zeros(1), npu.Graph()
        >>> with npu.graph(step):
        ...     total += 1
        >>> for _ in range(3):
        ...     step.replay()
        >>> total.item()
        3.0
    """
    if not isinstance(graph, Graph):
        raise ArgumentError(f"graph({graph!r}): expected a ccl.npu.Graph")
    # One queue for all captures, as only the queue that freed a pool's block can reuse it.
    with streams.stream(stream or Stream._of(runtime.device().capture_queue())):
        jobs.synchronize(runtime.device().mark())
        graph.capture_begin(pool)
        try:
            yield
        except BaseException:
            graph.capture_end()
            graph.reset()
            raise
        graph.capture_end()


def is_current_stream_capturing() -> bool:
    """Tell whether work that is issued now would be recorded. This does not start the runtime.

    Example:
        >>> with npu.graph(npu.Graph()):
        ...     npu.is_current_stream_capturing()
        True
    """
    return runtime.ready and runtime.current_queue() in runtime.captures
