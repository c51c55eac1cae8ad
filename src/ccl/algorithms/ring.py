"""Rings and chains: the fewest bytes and links, and the most rounds."""

from collections.abc import Sequence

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
    Span,
    idle,
    input_at,
    output_at,
    scratch_at,
)
from ccl.algorithms.spanning import Hop, broadcast_along, reduce_along
from ccl.algorithms.topology import Topology


@algorithm("all_reduce", "ring", compute_once=True)
def all_reduce(rank: int, topology: Topology) -> Schedule:
    """Each chunk goes round once to be reduced, and once more to be seen."""
    owners = _upstream(rank, topology)
    results = [output_at(owner) for owner in owners]
    reducing = _reduce_round_the_ring(rank, topology, owners, results[1:])
    gathering = _pass_round_the_ring(rank, topology, [results[-1], *results[:-1]])
    return Schedule(reducing + gathering, topology.size)


@algorithm("reduce_scatter", "ring", compute_once=True)
def reduce_scatter(rank: int, topology: Topology) -> Schedule:
    owners = _upstream(rank, topology)
    scratch = [input_at(owner) for owner in owners[1:-1]]
    sums = [*map(scratch_at, range(len(scratch))), output_at()]
    return Schedule(_reduce_round_the_ring(rank, topology, owners, sums), scratch=scratch)


@algorithm("all_gather", "ring")
def all_gather(rank: int, topology: Topology) -> Schedule:
    arriving = map(output_at, _upstream(rank, topology)[:-1])
    rounds = _pass_round_the_ring(rank, topology, [input_at(), *arriving]) or idle(1)
    rounds[0].append(Copy(output_at(rank), input_at()))
    return Schedule(rounds)


@algorithm("broadcast", "ring")
def broadcast(rank: int, topology: Topology, root: int) -> Schedule:
    """A chain from the root, in which tiles follow one another."""
    return broadcast_along(_chain(rank, topology, root))


@algorithm("reduce", "ring", compute_once=True)
def reduce(rank: int, topology: Topology, root: int) -> Schedule:
    return reduce_along(_chain(rank, topology, root))


@algorithm("scan", "ring", rank_order=True, compute_once=True)
def scan(rank: int, topology: Topology) -> Schedule:
    """A chain in rank order, whatever the placement."""
    rounds = idle(max(topology.size - 1, 1))
    if rank + 1 < topology.size:
        rounds[rank].append(Send(rank + 1, output_at() if rank else input_at()))
    if rank:
        rounds[rank - 1].append(Reduce(output_at(), (From(rank - 1), input_at())))
    else:
        rounds[0].append(Copy(output_at(), input_at()))
    return Schedule(rounds)


@algorithm("exclusive_scan", "ring", rank_order=True, compute_once=True)
def exclusive_scan(rank: int, topology: Topology) -> Schedule:
    last = topology.size - 1
    rounds = idle(2 * last - 1)
    if 0 < rank < last:
        # In place, the result may not land until the input has been used.
        before, through = scratch_at(0), scratch_at(1)
        rounds[2 * rank - 2] = [Recv(rank - 1, before)]
        rounds[2 * rank - 1] = [Reduce(through, (before, input_at()))]
        rounds[2 * rank] = [Send(rank + 1, through), Copy(output_at(), before)]
    elif rank:
        rounds[-1] = [Recv(rank - 1, output_at())]
    elif last:
        rounds[0] = [Send(1, input_at())]
    return Schedule(rounds, scratch=[input_at()] * 2)


def _upstream(rank: int, topology: Topology) -> Sequence[int]:
    """The predecessor, its predecessor, and so on round to `rank` itself."""
    return starting_at(ring_of(topology), rank)[::-1]


def _reduce_round_the_ring(
    rank: int, topology: Topology, owners: Sequence[int], sums: Sequence[Span]
) -> Rounds:
    """Start the first owner's chunk; add to each later one's, in `sums`, and pass it on."""
    if topology.size == 1:
        return [[Copy(output_at(), input_at())]]
    after, before = topology.successor(rank), From(topology.predecessor(rank))
    leaving = [input_at(owners[0]), *sums[:-1]]
    return [
        [Send(after, previous), Reduce(target, (before, input_at(owner)))]
        for previous, target, owner in zip(leaving, sums, owners[1:], strict=True)
    ]


def _pass_round_the_ring(rank: int, topology: Topology, chunks: Sequence[Span]) -> Rounds:
    """Send each chunk on while the next one arrives."""
    after, before = topology.successor(rank), topology.predecessor(rank)
    return [[Send(after, chunks[i - 1]), Recv(before, chunks[i])] for i in range(1, len(chunks))]


def _chain(rank: int, topology: Topology, root: int) -> list[Hop]:
    distance = (topology.position(rank) - topology.position(root)) % topology.size
    hops = [Hop()] * (topology.size - 1)
    if distance > 0:
        hops[distance - 1] = Hop(parent=topology.predecessor(rank))
    if distance < len(hops):
        hops[distance] = Hop(children=(topology.successor(rank),))
    return hops
