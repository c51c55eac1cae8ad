"""Bruck's exchanges: ceil(log2 n) rounds for any n, at distances 1, 2, 4, ... along the ring."""

from ccl.algorithms.definition import algorithm
from ccl.algorithms.lazy_ranks import ring_of, starting_at
from ccl.algorithms.schedule import (
    Copy,
    From,
    Recv,
    Reduce,
    Rounds,
    Schedule,
    Send,
    Step,
    idle,
    input_at,
    output_at,
    scratch_at,
)
from ccl.algorithms.spanning import doublings
from ccl.algorithms.topology import Topology


@algorithm("all_gather", "bruck")
def all_gather(rank: int, topology: Topology) -> Schedule:
    """A rank that has the chunks of the next d ranks gets d more from the one d ahead."""
    ahead = starting_at(ring_of(topology), rank)
    chunks = [input_at(), *map(output_at, ahead[1:])]
    rounds: Rounds = []
    for distance in doublings(topology.size):
        arriving = chunks[distance : 2 * distance]
        sends = [Send(ahead[-distance], chunk) for chunk in chunks[: len(arriving)]]
        rounds.append([*sends, *(Recv(ahead[distance], chunk) for chunk in arriving)])
    rounds = rounds or idle(1)
    rounds[0].append(Copy(output_at(rank), input_at()))
    return Schedule(rounds)


@algorithm("reduce_scatter", "bruck", compute_once=True)
def reduce_scatter(rank: int, topology: Topology) -> Schedule:
    """The all_gather, run backwards."""
    ahead = starting_at(ring_of(topology), rank)
    sums = list(map(input_at, ahead))
    scratch = sums[1 : max(doublings(topology.size), default=0)]
    rounds: Rounds = []
    for distance in reversed(doublings(topology.size)):
        leaving = sums[distance : 2 * distance]
        steps: list[Step] = [Send(ahead[distance], chunk) for chunk in leaving]
        for i in range(len(leaving)):
            total = scratch_at(i - 1) if i else output_at()
            steps.append(Reduce(total, (sums[i], From(ahead[-distance]))))
            sums[i] = total
        rounds.append(steps)
    return Schedule(rounds or [[Copy(output_at(), input_at())]], scratch=scratch)


@algorithm("all_to_all", "bruck", ragged=False)
def all_to_all(rank: int, topology: Topology) -> Schedule:
    """A chunk for the rank i places ahead makes one hop for each bit that is set in i."""
    ahead = starting_at(ring_of(topology), rank)
    places = list(map(input_at, ahead))
    # A chunk alternates between two places, so as to end in the output.
    stops = [(output_at(ahead[-i]), scratch_at(i)) for i in range(topology.size)]
    rounds: Rounds = []
    for distance in doublings(topology.size):
        moving = [i for i in range(topology.size) if i & distance]
        sends = [Send(ahead[distance], places[i]) for i in moving]
        for i in moving:
            places[i] = stops[i][(i // (2 * distance)).bit_count() % 2]
        rounds.append([*sends, *(Recv(ahead[-distance], places[i]) for i in moving)])
    rounds = rounds or idle(1)
    rounds[0].append(Copy(output_at(rank), input_at(rank)))
    return Schedule(rounds, scratch=[input_at()] * topology.size)


@algorithm("barrier", "bruck")
def barrier(rank: int, topology: Topology) -> Schedule:
    """The dissemination barrier."""
    ahead = starting_at(ring_of(topology), rank)
    return Schedule(
        [Send(ahead[distance], input_at()), Recv(ahead[-distance], output_at())]
        for distance in doublings(topology.size)
    )
