"""Moving data down and up a spanning tree: the part that chains, stars and trees have in common."""

from collections.abc import Sequence
from typing import NamedTuple

from ccl.algorithms.lazy_ranks import LazyRanks, across_hosts, starting_at
from ccl.algorithms.schedule import (
    Copy,
    From,
    Recv,
    Reduce,
    Rounds,
    Schedule,
    Send,
    Span,
    input_at,
    output_at,
    scratch_at,
)
from ccl.algorithms.topology import Topology


class Hop(NamedTuple):
    """A rank's part in one round of the way down: it hears from a parent, or tells children."""

    parent: int | None = None
    children: Sequence[int] = ()


def spread(hops: Sequence[Hop], source: Span, target: Span) -> Rounds:
    """Pass the root's `source` down, into everybody else's `target`."""
    rounds: Rounds = []
    for parent, children in hops:
        if parent is None:
            rounds.append([Send(child, source) for child in children])
        else:
            rounds.append([Recv(parent, target)])
            source = target
    return rounds


def collect(hops: Sequence[Hop], source: Span, target: Span) -> Rounds:
    """Reduce everybody's `source` up into the root's `target`. Forks work in their own."""
    rounds: Rounds = []
    for parent, children in reversed(hops):
        if children:
            rounds.append([Reduce(target, (source, *map(From, children)))])
            source = target
        else:
            rounds.append([] if parent is None else [Send(parent, source)])
    if all(hop == Hop() for hop in hops):  # A tree of one.
        return [[Copy(target, source)], *rounds[1:]]
    return rounds


def broadcast_along(hops: Sequence[Hop]) -> Schedule:
    return Schedule(spread(hops, input_at(), output_at()))


def reduce_along(hops: Sequence[Hop]) -> Schedule:
    if all(hop.parent is None for hop in hops):
        return Schedule(collect(hops, input_at(), output_at()))
    return Schedule(collect(hops, input_at(), scratch_at()), scratch=[input_at()])


def star_hop(members: Sequence[int], rank: int) -> Hop:
    """The first member tells all the others. `rank` need not be a member."""
    if rank == members[0]:
        return Hop(children=tuple(members[1:]))
    return Hop(parent=members[0]) if rank in members else Hop()


def levels_under(root: int, rank: int, topology: Topology) -> tuple[LazyRanks, LazyRanks]:
    """A leader for each host, with `root` first; and the ranks of `rank`'s host, leader first."""
    leaders = across_hosts(topology, lambda ranks: root if root in ranks else ranks[0])
    host = topology.host_of(rank)
    return starting_at(leaders, root), starting_at(topology.ranks_of(host), leaders[host])


def doublings(n_members: int) -> list[int]:
    """1, 2, 4, ... below `n_members`."""
    return [1 << bit for bit in range((n_members - 1).bit_length())]
