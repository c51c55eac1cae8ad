"""A device's memory as a budget, and the workspace allocator that draws on it."""

from __future__ import annotations

import errno
import resource
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ccl.errors import Error
from ccl.segment import Segment

if TYPE_CHECKING:
    from ccl.npu.allocator import CachingAllocator
    from ccl.npu.lanes import Lane


class OutOfMemoryError(Error, RuntimeError):
    """The device, or the system beneath it, has no room for an allocation."""


class DeviceMemory:
    """Hands out segments up to the capacity. The caching allocator's lock guards it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.capacity = 0
        self.fraction = 1.0
        self.used = 0

    @property
    def allowed(self) -> int:
        return int(self.capacity * self.fraction)

    def take(self, nbytes: int) -> Segment | None:
        """A new segment, or None if the device is full. Raises OSError if the system refuses."""
        if self.used + nbytes > self.allowed:
            return None
        try:
            segment = Segment(nbytes)
        except OSError as error:
            # Each segment holds a descriptor, and the usual soft limit allows only a thousand.
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if error.errno != errno.EMFILE or soft == hard:
                raise
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
            segment = Segment(nbytes)
        self.used += nbytes
        return segment

    def give_back(self, segment: Segment) -> None:
        self.used -= segment.mapping.nbytes
        segment.free()


class WorkspaceAllocator:
    """Operators' scratch memory: one buffer for each lane, which only grows.

    A lane runs one operator at a time, so they can all share it. It counts against the device's
    capacity, but not in the caching allocator's statistics.
    """

    def __init__(self, allocator: CachingAllocator) -> None:
        self._allocator = allocator
        self._segments: dict[Lane | int, Segment] = {}
        self._lock = threading.Lock()

    def get(self, lane: Lane, nbytes: int) -> NDArray[np.uint8]:
        """`nbytes` for the next job of `lane`."""
        user = threading.get_ident() if lane.is_default else lane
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

    def _release(self, user: Lane | int) -> None:
        if segment := self._segments.pop(user, None):
            self._allocator.give_back_uncached(segment)


def format_size(nbytes: int) -> str:
    """Such as '512 bytes' or '20.00 MiB'."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.2f} {unit}"
    return f"{nbytes} bytes"
