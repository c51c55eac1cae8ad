"""Sequences of ranks whose items are computed on demand.

No list of all ranks is made, so a schedule of log n steps takes log n to build.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from ccl.algorithms.topology import Topology


class LazyRanks(Sequence[int]):
    """`at` gives the rank at an index. `index_of` undoes it, and may give anything for others."""

    def __init__(
        self, length: int, at: Callable[[int], int], index_of: Callable[[int], int]
    ) -> None:
        self._indices, self._at, self._index_of = range(length), at, index_of

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: Any) -> Any:
        found = self._indices[index]
        return [*map(self._at, found)] if isinstance(found, range) else self._at(found)

    def __iter__(self) -> Iterator[int]:
        return map(self._at, self._indices)

    def __contains__(self, rank: Any) -> bool:
        index = self._index_of(rank)
        return index in self._indices and self._at(index) == rank

    def index(self, rank: int, *_: int) -> int:
        return self._index_of(rank)


def ring_of(topology: Topology) -> LazyRanks:
    return LazyRanks(topology.size, topology.rank_at, topology.position)


def across_hosts(topology: Topology, pick: Callable[[Sequence[int]], int]) -> LazyRanks:
    """One rank of each host."""
    return LazyRanks(topology.n_hosts, lambda host: pick(topology.ranks_of(host)), topology.host_of)


def starting_at(members: Sequence[int], first: int) -> LazyRanks:
    """The members in the same cyclic order, from `first` on."""
    start, length = members.index(first), len(members)
    return LazyRanks(
        length,
        lambda index: members[(start + index) % length],
        lambda rank: (members.index(rank) - start) % length if rank in members else -1,
    )
