"""What jobs do to memory, in the terms that the checker and the dump need."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ccl.npu.arguments import Array
from ccl.npu.queues import Clock, StreamQueue

Run = Callable[[], object]


class Progress(Protocol):
    """Tells the checker of a collective in flight that will never be waited for."""

    def is_void(self) -> bool:
        """Whether it failed, was cancelled, or will never start."""


class Access(NamedTuple):
    """One use of one tensor, by job `ticket` of its queue."""

    name: str
    site: str
    ticket: int
    array: Array
    writes: bool
    label: str

    def __str__(self) -> str:
        return f"{self.name} at {self.site} {'writes' if self.writes else 'reads'} {self.label}"


class History:
    """The accesses to one storage that may still matter."""

    def __init__(self) -> None:
        # Of a queue's like accesses to the same elements, the last stands for all.
        self.on_queues: dict[StreamQueue, dict[object, Access]] = {}
        self.in_flight: dict[Progress, list[Access]] = {}


class Usage:
    """What has been done to a storage. Queued jobs hold this, and so do not keep it allocated."""

    __slots__ = ("history", "queued_writes", "version")

    def __init__(self) -> None:
        self.version = 0
        self.queued_writes: Clock | None = None
        self.history: History | None = None


class Use(NamedTuple):
    """A job's use of a tensor. It leaves the tensor free to be dropped, as on real hardware."""

    array: Array
    usage: Usage
    writes: bool
    tensor_id: int
    label: str
