"""Pairwise exchange: what the direct algorithms send, to one peer at a time."""

from collections.abc import Iterator

from ccl.algorithms.definition import algorithm, few_ranks
from ccl.algorithms.lazy_ranks import ring_of, starting_at
from ccl.algorithms.schedule import (
    Copy,
    From,
    Recv,
    Reduce,
    Rounds,
    Schedule,
    Send,
    idle,
    input_at,
    output_at,
)
from ccl.algorithms.topology import Topology


@algorithm("all_to_all", "pairwise")
def all_to_all(rank: int, topology: Topology) -> Schedule:
    rounds: Rounds = [
        [Send(ahead, input_at(ahead)), Recv(behind, output_at(behind))]
        for ahead, behind in _partners(rank, topology)
    ] or idle(1)
    rounds[0].append(Copy(output_at(rank), input_at(rank)))
    return Schedule(rounds)


@algorithm("reduce_scatter", "pairwise", compute_once=True, suits=few_ranks)
def reduce_scatter(rank: int, topology: Topology) -> Schedule:
    rounds: Rounds = []
    total = input_at(rank)
    for ahead, behind in _partners(rank, topology):
        rounds.append([Send(ahead, input_at(ahead)), Reduce(output_at(), (total, From(behind)))])
        total = output_at()
    return Schedule(rounds or [[Copy(output_at(), total)]])


def _partners(rank: int, topology: Topology) -> Iterator[tuple[int, int]]:
    """The ranks 1, 2, 3, ... places ahead on the ring, each with the one as far behind."""
    peers = starting_at(ring_of(topology), rank)[1:]
    return zip(peers, reversed(peers), strict=True)
