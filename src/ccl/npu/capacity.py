"""A device's memory as a budget."""

import errno
import resource

from ccl.errors import Error
from ccl.segment import Segment


class OutOfMemoryError(Error, RuntimeError):
    """The device, or the system beneath it, has no room for an allocation.

    Before it raises this, the allocator waits for freed blocks that other streams still use,
    releases its wholly free segments, and tries again. `CCL_NPU_MEMORY` sets a device's capacity.
    """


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


def format_size(nbytes: int) -> str:
    """Such as '512 bytes' or '20.00 MiB'."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.2f} {unit}"
    return f"{nbytes} bytes"
