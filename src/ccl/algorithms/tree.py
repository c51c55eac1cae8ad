"""Trees: logarithmic depth, with one message for each edge and direction."""

from collections.abc import Sequence

from ccl.algorithms.definition import algorithm
from ccl.algorithms.lazy_ranks import ring_of, starting_at
from ccl.algorithms.schedule import (
    Copy,
    Recv,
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
from ccl.algorithms.spanning import (
    Hop,
    broadcast_along,
    collect,
    doublings,
    levels_under,
    reduce_along,
    spread,
)
from ccl.algorithms.topology import Topology


@algorithm("all_reduce", "tree", compute_once=True)
def all_reduce(rank: int, topology: Topology) -> Schedule:
    """The double binary tree: each half of the data goes up and down a tree of its own."""
    first, second = (_up_and_down(rank, topology, half) for half in (0, 1))
    return Schedule((a + b for a, b in zip(first, second, strict=True)), n_chunks=2)


@algorithm("barrier", "tree")
def barrier(rank: int, topology: Topology) -> Schedule:
    return as_barrier(Schedule(_up_and_down(rank, topology, 0)))


@algorithm("broadcast", "tree")
def broadcast(rank: int, topology: Topology, root: int) -> Schedule:
    """A binomial tree across hosts, then one inside each."""
    return broadcast_along(_binomial_by_host(rank, topology, root))


@algorithm("reduce", "tree", compute_once=True)
def reduce(rank: int, topology: Topology, root: int) -> Schedule:
    return reduce_along(_binomial_by_host(rank, topology, root))


@algorithm("gather", "tree")
def gather(rank: int, topology: Topology, root: int) -> Schedule:
    """A binomial tree, whose forks hold the chunks of the ranks below them in scratch."""
    hops, below = _binomial_with_subtrees(rank, topology, root)
    places = _places(below, rank == root, output_at(0, topology.size)) | {rank: input_at()}
    rounds: Rounds = [
        [Recv(hop.children[0], places[owner]) for owner in owners]
        if hop.parent is None
        else [Send(hop.parent, places[owner]) for owner in owners]
        for hop, owners in reversed(hops)
    ] or idle(1)
    if rank == root:
        rounds[0].append(Copy(output_at(rank), input_at()))
    return Schedule(rounds, scratch=() if rank == root else map(output_at, below))


@algorithm("scatter", "tree")
def scatter(rank: int, topology: Topology, root: int) -> Schedule:
    hops, below = _binomial_with_subtrees(rank, topology, root)
    places = _places(below, rank == root, input_at(0, topology.size)) | {rank: output_at()}
    rounds: Rounds = [
        [Send(hop.children[0], places[owner]) for owner in owners]
        if hop.parent is None
        else [Recv(hop.parent, places[owner]) for owner in owners]
        for hop, owners in hops
    ] or idle(1)
    if rank == root:
        rounds[-1].append(Copy(output_at(), input_at(rank)))
    return Schedule(rounds, scratch=() if rank == root else map(input_at, below))


def _up_and_down(rank: int, topology: Topology, tree: int) -> Rounds:
    """All-reduce chunk `tree` over the tree of that number, one level in each round."""
    n_hosts = topology.n_hosts
    n_members = n_hosts if n_hosts > 1 else topology.size
    hops = [Hop()] * (len(doublings(n_members)) + (n_members < topology.size))
    node = above = topology.trees(rank)[tree]
    depth = 0
    while above.parent is not None:
        above, depth = topology.trees(above.parent)[tree], depth + 1
    if node.parent is not None:
        hops[depth - 1] = Hop(parent=node.parent)
    if node.children:
        hops[depth] = Hop(children=node.children)
    result = output_at(tree)
    return collect(hops, input_at(tree), result) + spread(hops, result, result)


def _binomial(members: Sequence[int], rank: int, n_slots: int) -> list[Hop]:
    """The tree under the first member, far children first, in as many hops as `n_slots` need."""
    distances = doublings(n_slots)[::-1]
    if rank not in members:
        return [Hop()] * len(distances)
    me = members.index(rank)
    hops = []
    for distance in distances:
        if me % (2 * distance) == distance:
            hops.append(Hop(parent=members[me - distance]))
        elif me % (2 * distance) == 0 and me + distance < len(members):
            hops.append(Hop(children=(members[me + distance],)))
        else:
            hops.append(Hop())
    return hops


def _binomial_by_host(rank: int, topology: Topology, root: int) -> list[Hop]:
    leaders, local = levels_under(root, rank, topology)
    largest_host = topology.host_sizes[-1]
    return _binomial(leaders, rank, len(leaders)) + _binomial(local, rank, largest_host)


def _binomial_with_subtrees(
    rank: int, topology: Topology, root: int
) -> tuple[list[tuple[Hop, list[int]]], list[int]]:
    """Each hop with the ranks whose chunks cross it; and all the ranks below this one."""
    members = starting_at(ring_of(topology), root)
    me = members.index(rank)
    hops = []
    for hop, width in zip(
        _binomial(members, rank, len(members)), doublings(len(members))[::-1], strict=True
    ):
        top = me + width if hop.children else me
        hops.append((hop, [] if hop == Hop() else members[top : top + width]))
    return hops, [owner for hop, owners in hops if hop.children for owner in owners]


def _places(below: Sequence[int], at_root: bool, whole: Span) -> dict[int, Span]:
    return {owner: whole.part(owner) if at_root else scratch_at(i) for i, owner in enumerate(below)}
