"""A job as data, and the list of them that a graph records."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ccl.npu.allocator import MemPool
from ccl.npu.pointers import DataPtr
from ccl.npu.queues import StreamQueue
from ccl.npu.uses import Run, Use


class Job(NamedTuple):
    """`issue` is called when the job joins a queue, in a graph at each replay, and gives its run.

    The memory behind `pinned` is not reused until the job has run, whatever the program frees.
    """

    name: str
    uses: Sequence[Use]
    issue: Callable[[], Run]
    pinned: Sequence[DataPtr] = ()


class Capture:
    """The jobs that a graph has recorded, and the memory that they need."""

    def __init__(self, origin: StreamQueue, pool: MemPool) -> None:
        self.origin = origin
        self.pool = pool
        self.jobs: list[Job] = []
        self.outside_memory: set[DataPtr] = set()

    def hold(self, pointers: Sequence[DataPtr]) -> None:
        """Keep memory that is not the pool's allocated, for as long as the graph may replay."""
        for pointer in pointers:
            if pointer._block is None or pointer._block.bin.pool_id != self.pool.id:
                self.outside_memory.add(pointer)
