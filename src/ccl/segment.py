"""Memory that other processes on the host can map.

Peers read and write a buffer that lies in a live segment in place, with no copy in between.
"""

import bisect
import itertools
import os
import weakref
from collections.abc import Callable

from ccl._os import Mapping, memory_file

SPANS: list[tuple[int, int, int]] = []
"""The first address, end address and id of each live segment, sorted. The engine searches it."""

_Listener = weakref.WeakMethod[Callable[[int], None]]

_ids = itertools.count(1)  # Never reused, so a peer cannot take a new segment for an old one.
_live: "weakref.WeakValueDictionary[int, Segment]" = weakref.WeakValueDictionary()


class Segment:
    """`nbytes` of zeros, committed as they are touched. Raises OSError if the system refuses.

    `mapping` has the buffer protocol. Views of it stay valid after `free`, and keep their pages,
    so a stale one can never crash the process.
    """

    def __init__(self, nbytes: int) -> None:
        self.id = next(_ids)
        self.fd = memory_file("ccl-segment", nbytes)
        try:
            self.mapping = Mapping(self.fd, writable=True)
        except OSError:
            os.close(self.fd)
            raise
        self._on_free: list[_Listener] = []
        span = (self.mapping.address, self.mapping.address + nbytes, self.id)
        bisect.insort(SPANS, span)
        _live[self.id] = self
        # The finalizer holds the mapping, so the addresses are not reused while SPANS lists them.
        self._finalizer = weakref.finalize(self, _free, self.fd, self.mapping, span, self._on_free)
        self._finalizer.atexit = False

    def on_free(self, listener: Callable[[int], None]) -> None:
        """Have a method called with the id when the segment is freed, if its object still lives."""
        self._on_free[:] = [
            *(each for each in self._on_free if each()),
            weakref.WeakMethod(listener),
        ]

    def free(self) -> None:
        """Stop sharing the segment, and tell who maps it. Dropping the object does the same."""
        _live.pop(self.id, None)
        self._finalizer()


def find_segment(segment_id: int) -> Segment | None:
    """The live segment of this process with that id."""
    return _live.get(segment_id)


def _free(
    fd: int, _mapping: Mapping, span: tuple[int, int, int], listeners: list[_Listener]
) -> None:
    SPANS.remove(span)
    os.close(fd)
    for reference in listeners:
        if listener := reference():
            listener(span[2])
