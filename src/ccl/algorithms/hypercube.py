"""Recursive doubling and halving-doubling: partners at distances 1, 2, 4, ...

Both want a power of two. Beyond it, surplus members hand their data to a neighbour first, and get
the result from it last. Members are in ring order, so the nearest partners share a host.
"""

from collections.abc import Callable, Sequence

from ccl.algorithms.definition import algorithm
from ccl.algorithms.lazy_ranks import LazyRanks, ring_of
from ccl.algorithms.schedule import (
    Copy,
    From,
    Recv,
    Reduce,
    Rounds,
    Schedule,
    Send,
    Span,
    as_barrier,
    idle,
    input_at,
    output_at,
    scratch_at,
)
from ccl.algorithms.spanning import doublings
from ccl.algorithms.topology import Topology, floor_power_of_two

_OnCube = Callable[[Sequence[int], int, Span, Span], Rounds]


def doubling_among(members: Sequence[int], rank: int, source: Span, target: Span) -> Rounds:
    """All-reduce one chunk, by swapping whole sums. Uses scratch chunks 0 and 1."""
    return _with_surplus(_doubling, members, rank, source, target)


def halving_doubling_among(members: Sequence[int], rank: int, source: Span, target: Span) -> Rounds:
    """All-reduce `floor_power_of_two(len(members))` chunks. Each partner takes over half."""
    return _with_surplus(_halving_doubling, members, rank, source, target)


@algorithm("all_reduce", "recursive_doubling")
def doubling_all_reduce(rank: int, topology: Topology) -> Schedule:
    rounds = doubling_among(ring_of(topology), rank, input_at(), output_at())
    return Schedule(rounds, scratch=[input_at()] * 2)


@algorithm("all_reduce", "halving_doubling", compute_once=True)
def halving_doubling_all_reduce(rank: int, topology: Topology) -> Schedule:
    n_chunks = floor_power_of_two(topology.size)
    whole = input_at(0, n_chunks), output_at(0, n_chunks)
    return Schedule(halving_doubling_among(ring_of(topology), rank, *whole), n_chunks)


@algorithm("barrier", "recursive_doubling")
def barrier(rank: int, topology: Topology) -> Schedule:
    return as_barrier(doubling_all_reduce.schedule(rank, topology))


@algorithm("scan", "recursive_doubling", compute_once=True)
def scan(rank: int, topology: Topology) -> Schedule:
    """Hillis and Steele's scan: each round doubles the run of ranks that a sum covers."""
    return Schedule(_scan(range(topology.size), rank, input_at()), scratch=[input_at()] * 2)


@algorithm("exclusive_scan", "recursive_doubling", compute_once=True)
def exclusive_scan(rank: int, topology: Topology) -> Schedule:
    """Shift every input up by one rank, then scan."""
    shift: Rounds = [[Send(rank + 1, input_at())] if rank + 1 < topology.size else []]
    if rank == 0:
        return Schedule(shift)
    shift[0].append(Recv(rank - 1, scratch_at(1)))
    rounds = shift + _scan(range(1, topology.size), rank, scratch_at(1))
    return Schedule(rounds, scratch=[input_at()] * 2)


def _with_surplus(
    on_cube: _OnCube, members: Sequence[int], rank: int, source: Span, target: Span
) -> Rounds:
    if len(members) == 1:
        return [[Copy(target, source)]]
    n_paired = 2 * (len(members) - floor_power_of_two(len(members)))
    n_pairs = n_paired // 2
    cube = LazyRanks(
        len(members) - n_pairs,
        lambda index: members[index + min(index, n_pairs)],
        lambda member: max(members.index(member) // 2, members.index(member) - n_pairs),
    )
    me = members.index(rank)
    if me >= n_paired:
        rounds = on_cube(cube, cube.index(rank), source, target)
        return [[], *rounds, []] if n_paired else rounds
    neighbour = members[me ^ 1]
    rounds = on_cube(cube, me // 2, target, target)
    if me % 2:
        return [[Send(neighbour, source)], *idle(len(rounds)), [Recv(neighbour, target)]]
    return [[Reduce(target, (source, From(neighbour)))], *rounds, [Send(neighbour, target)]]


def _doubling(cube: Sequence[int], me: int, source: Span, target: Span) -> Rounds:
    distances = doublings(len(cube))
    rounds: Rounds = []
    for stage, distance in enumerate(distances):
        # A sum may not replace what is being sent, and the first source may be the target.
        total = target if 0 < stage == len(distances) - 1 else scratch_at(stage % 2)
        partner = From(cube[me ^ distance])
        operands = (partner, source) if me & distance else (source, partner)  # Alike on both.
        rounds.append([Send(partner.peer, source), Reduce(total, operands)])
        source = total
    return rounds if source == target else [*rounds, [Copy(target, source)]]


def _halving_doubling(cube: Sequence[int], me: int, source: Span, target: Span) -> Rounds:
    halving: Rounds = []
    doubling: Rounds = []
    first, count = 0, len(cube)
    for distance in doublings(len(cube)):
        partner, count = cube[me ^ distance], count // 2
        first, theirs = (first + count, first) if me & distance else (first, first + count)
        kept = target.part(first, count)
        reduction = Reduce(kept, (source.part(first, count), From(partner)))
        halving.append([Send(partner, source.part(theirs, count)), reduction])
        doubling.append([Send(partner, kept), Recv(partner, target.part(theirs, count))])
        source = target
    return halving + doubling[::-1]


def _scan(members: range, rank: int, source: Span) -> Rounds:
    rounds = idle(len(doublings(len(members))))
    for stage, distance in enumerate(doublings(len(members))):
        if rank + distance in members:
            rounds[stage].append(Send(rank + distance, source))
        if rank - distance in members:
            total = scratch_at(stage % 2)
            rounds[stage].append(Reduce(total, (From(rank - distance), source)))
            source = total
    return [*rounds, [Copy(output_at(), source)]]
