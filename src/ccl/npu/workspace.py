"""The allocator of operators' scratch memory."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ccl.npu.allocator import CachingAllocator
from ccl.npu.queues import StreamQueue
from ccl.segment import Segment


class WorkspaceAllocator:
    """One buffer for each queue, which only grows.

    A queue runs one operator at a time, so they can all share it. It counts against the device's
    capacity, but not in the caching allocator's statistics.
    """

    def __init__(self, allocator: CachingAllocator) -> None:
        self._allocator = allocator
        self._segments: dict[StreamQueue | int, Segment] = {}
        self._lock = threading.Lock()

    def get(self, queue: StreamQueue, nbytes: int) -> NDArray[np.uint8]:
        """`nbytes` for the next job of `queue`."""
        user = threading.get_ident() if queue.is_default else queue
        with self._lock:
            if user not in self._segments or self._segments[user].mapping.nbytes < nbytes:
                self._release(user)
                self._segments[user] = self._allocator.take_uncached(nbytes)
            mapping: Any = self._segments[user].mapping
            return np.frombuffer(mapping, np.uint8, nbytes)

    def empty_cache(self) -> None:
        """Give everything back. Queued jobs keep their pages through their own views."""
        with self._lock:
            for user in list(self._segments):
                self._release(user)

    def _release(self, user: StreamQueue | int) -> None:
        if segment := self._segments.pop(user, None):
            self._allocator.give_back_uncached(segment)
