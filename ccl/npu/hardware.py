"""One simulated device: its memory, lanes, random numbers and overflow flag."""

import itertools
import threading
import time

from ccl.npu.allocator import CachingAllocator
from ccl.npu.capacity import DeviceMemory
from ccl.npu.lanes import Clock, Lane, merge
from ccl.npu.runtime import runtime
from ccl.npu.workspace import WorkspaceAllocator

STREAMS_PER_POOL = 32


class Device:
    """Costs no memory, descriptor or thread until it is used."""

    def __init__(self, index: int, physical_index: int) -> None:
        self.index = index
        self.physical_index = physical_index
        self.memory = DeviceMemory(index)
        self.allocator = CachingAllocator(self.memory)
        self.workspace = WorkspaceAllocator(self.allocator)
        self.default_lane = Lane(index, 0)
        self.overflowed = False
        self.seed = physical_index
        self.random_offset = 0
        self.random_lock = threading.Lock()
        self._lanes = {0: self.default_lane}
        self._turns = (itertools.count(), itertools.count())
        self._capture_turns = itertools.count()
        self._capture_numbers: dict[int, int] = {}
        self._last_sample = (time.perf_counter(), 0.0)

    def current_lane(self) -> Lane:
        """The lane of this thread's current stream."""
        return runtime.thread.lanes.get(self.index, self.default_lane)

    def next_lane(self, high_priority: bool) -> Lane:
        """Each of a pool's lanes in turn, which bounds threads, clocks and cached memory."""
        turn = next(self._turns[high_priority]) % STREAMS_PER_POOL
        return self._lane(1 + high_priority * STREAMS_PER_POOL + turn)

    def capture_lane(self) -> Lane:
        """This thread's lane for captures, outside the pools."""
        fresh = 1 + 2 * STREAMS_PER_POOL + next(self._capture_turns)
        return self._lane(self._capture_numbers.setdefault(threading.get_ident(), fresh))

    def _lane(self, number: int) -> Lane:
        return self._lanes.setdefault(number, Lane(self.index, number))

    def mark(self) -> Clock:
        """The work so far on all lanes."""
        clock: Clock = {}
        for lane in list(self._lanes.values()):
            merge(clock, lane.mark())
        return clock

    def sample_utilization(self) -> int:
        """The percentage of the time since the last sample that lanes spent in jobs."""
        now = time.perf_counter()
        lanes = list(self._lanes.values())
        busy_s = sum(lane.busy_s + now - (lane.busy_since or now) for lane in lanes)
        (then, busy_then_s), self._last_sample = self._last_sample, (now, busy_s)
        return max(0, min(100, round(100 * (busy_s - busy_then_s) / (now - then))))
