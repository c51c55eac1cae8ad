"""One simulated device: its memory, queues, random numbers and overflow flag."""

import itertools
import threading
import time

from ccl.npu.allocator import CachingAllocator
from ccl.npu.capacity import DeviceMemory
from ccl.npu.checker import Checker
from ccl.npu.options import Options
from ccl.npu.queues import Clock, StreamQueue, merge
from ccl.npu.workspace import WorkspaceAllocator

STREAMS_PER_POOL = 32


class Device:
    """Costs no memory, descriptor or thread until it is used."""

    def __init__(
        self, index: int, physical_index: int, options: Options, checker: Checker | None
    ) -> None:
        self.index = index
        self.physical_index = physical_index
        self.memory = DeviceMemory(index)
        self.allocator = CachingAllocator(self.memory, options, checker)
        self.workspace = WorkspaceAllocator(self.allocator)
        self.default_queue = StreamQueue(index, 0)
        self.overflowed = False
        self.seed = physical_index
        self.random_offset = 0
        self.random_lock = threading.Lock()
        self.queues = {0: self.default_queue}  # By number.
        self._turns = (itertools.count(), itertools.count())
        self._capture_turns = itertools.count()
        self._capture_numbers: dict[int, int] = {}
        self._last_sample = (time.perf_counter(), 0.0)

    def next_queue(self, high_priority: bool) -> StreamQueue:
        """Each of a pool's queues in turn, which bounds threads, clocks and cached memory."""
        turn = next(self._turns[high_priority]) % STREAMS_PER_POOL
        return self._queue(1 + high_priority * STREAMS_PER_POOL + turn)

    def capture_queue(self) -> StreamQueue:
        """This thread's queue for captures, outside the pools."""
        fresh = 1 + 2 * STREAMS_PER_POOL + next(self._capture_turns)
        return self._queue(self._capture_numbers.setdefault(threading.get_ident(), fresh))

    def _queue(self, number: int) -> StreamQueue:
        return self.queues.setdefault(number, StreamQueue(self.index, number))

    def mark(self) -> Clock:
        """The work so far on all queues."""
        clock: Clock = {}
        for queue in list(self.queues.values()):
            merge(clock, queue.mark())
        return clock

    def sample_utilization(self) -> int:
        """The percentage of the time since the last sample that queues spent in jobs."""
        now = time.perf_counter()
        queues = list(self.queues.values())
        busy_s = sum(queue.busy_s + now - (queue.busy_since or now) for queue in queues)
        (then, busy_then_s), self._last_sample = self._last_sample, (now, busy_s)
        return max(0, min(100, round(100 * (busy_s - busy_then_s) / (now - then))))
