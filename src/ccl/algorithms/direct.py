"""Flat algorithms: data goes straight to whoever needs it, in one or two rounds.

Whoever reduces has every operand at hand, so all of these can keep rank order.
"""

from collections.abc import Iterable, Sequence

from ccl.algorithms.definition import algorithm, few_ranks
from ccl.algorithms.lazy_ranks import starting_at
from ccl.algorithms.schedule import (
    Copy,
    From,
    Recv,
    Rounds,
    Schedule,
    Send,
    Span,
    Step,
    as_barrier,
    fold,
    input_at,
    output_at,
    scratch_at,
)
from ccl.algorithms.spanning import broadcast_along, collect, spread, star_hop
from ccl.algorithms.topology import Topology


def others(members: Sequence[int], rank: int) -> list[int]:
    """The other members, in an order that keeps all ranks from turning to the same one first."""
    return starting_at(members, rank)[1:]


def fold_members(target: Span, members: Iterable[int], rank: int, own: Span) -> Step:
    """Reduce what the members send, in their order; `own` is this rank's operand."""
    return fold(target, (own if member == rank else From(member) for member in members))


def all_reduce_among(members: Sequence[int], rank: int, source: Span, target: Span) -> Rounds:
    """Everybody reduces everything. Uses scratch chunk 0, as `source` may be `target`."""
    if len(members) == 1:
        return [[Copy(target, source)]]
    sends = [Send(peer, source) for peer in others(members, rank)]
    reduction = fold_members(scratch_at(), members, rank, source)
    return [[*sends, reduction], [Copy(target, scratch_at())]]


def scatter_all_reduce_among(
    members: Sequence[int], rank: int, source: Span, target: Span
) -> Rounds:
    """The ith member reduces the ith chunk, and tells the rest."""
    mine = members.index(rank)
    peers = [(members[i], i) for i in others(range(len(members)), mine)]
    shares = [Send(peer, source.part(i)) for peer, i in peers]
    results = [Send(peer, target.part(mine)) for peer, _ in peers]
    return [
        [*shares, fold_members(target.part(mine), members, rank, source.part(mine))],
        [*results, *(Recv(peer, target.part(i)) for peer, i in reversed(peers))],
    ]


@algorithm("all_reduce", "direct", rank_order=True, suits=few_ranks)
def all_reduce(rank: int, topology: Topology) -> Schedule:
    rounds = all_reduce_among(range(topology.size), rank, input_at(), output_at())
    return Schedule(rounds, scratch=[input_at()])


@algorithm("all_reduce", "direct_scatter", rank_order=True, compute_once=True, suits=few_ranks)
def scatter_all_reduce(rank: int, topology: Topology) -> Schedule:
    size = topology.size
    whole = input_at(0, size), output_at(0, size)
    return Schedule(scatter_all_reduce_among(range(size), rank, *whole), size)


@algorithm("all_reduce", "star", rank_order=True, compute_once=True, suits=few_ranks)
def star_all_reduce(rank: int, topology: Topology) -> Schedule:
    """All to rank 0, and back: the fewest messages, which counts when ranks share cores."""
    hops = [star_hop(range(topology.size), rank)]
    return Schedule(collect(hops, input_at(), output_at()) + spread(hops, output_at(), output_at()))


@algorithm("barrier", "direct", suits=few_ranks)
def barrier(rank: int, topology: Topology) -> Schedule:
    return as_barrier(all_reduce.schedule(rank, topology)).without_idle_rounds()


@algorithm("barrier", "star", suits=few_ranks)
def star_barrier(rank: int, topology: Topology) -> Schedule:
    return as_barrier(star_all_reduce.schedule(rank, topology))


@algorithm("broadcast", "direct", suits=few_ranks)
def broadcast(rank: int, topology: Topology, root: int) -> Schedule:
    return broadcast_along([star_hop(starting_at(range(topology.size), root), rank)])


@algorithm("broadcast", "direct_scatter", suits=few_ranks)
def scatter_broadcast(rank: int, topology: Topology, root: int) -> Schedule:
    """The root sends each byte once: a chunk to each rank, which shows it to the rest."""
    chunks = {peer: i for i, peer in enumerate(others(range(topology.size), root))}
    if rank == root:
        shares = [Send(peer, input_at(i)) for peer, i in chunks.items()]
        return Schedule([shares, []], max(len(chunks), 1))
    mine, peers = output_at(chunks[rank]), others(list(chunks), rank)
    sends = [Send(peer, mine) for peer in peers]
    receives = [Recv(peer, output_at(chunks[peer])) for peer in reversed(peers)]
    return Schedule([[Recv(root, mine)], [*sends, *receives]], len(chunks))


@algorithm("reduce", "direct", rank_order=True, compute_once=True, suits=few_ranks)
def reduce(rank: int, topology: Topology, root: int) -> Schedule:
    if rank != root:
        return Schedule([[Send(root, input_at())]])
    return Schedule([[fold_members(output_at(), range(topology.size), rank, input_at())]])


@algorithm("reduce", "direct_scatter", rank_order=True, compute_once=True, suits=few_ranks)
def scatter_reduce(rank: int, topology: Topology, root: int) -> Schedule:
    """Each rank reduces one chunk, and the root gathers them."""
    ranks = range(topology.size)
    peers = others(ranks, rank)
    mine = output_at(rank) if rank == root else scratch_at()
    shares = [Send(peer, input_at(peer)) for peer in peers]
    rounds: Rounds = [
        [*shares, fold_members(mine, ranks, rank, input_at(rank))],
        [Recv(peer, output_at(peer)) for peer in peers] if rank == root else [Send(root, mine)],
    ]
    return Schedule(rounds, topology.size, [input_at(rank)])


@algorithm("all_gather", "direct", suits=few_ranks)
def all_gather(rank: int, topology: Topology) -> Schedule:
    peers = others(range(topology.size), rank)
    sends = [Send(peer, input_at()) for peer in peers]
    receives = [Recv(peer, output_at(peer)) for peer in reversed(peers)]
    return Schedule([[*sends, Copy(output_at(rank), input_at()), *receives]])


@algorithm("reduce_scatter", "direct", rank_order=True, compute_once=True, suits=few_ranks)
def reduce_scatter(rank: int, topology: Topology) -> Schedule:
    ranks = range(topology.size)
    shares = [Send(peer, input_at(peer)) for peer in others(ranks, rank)]
    return Schedule([[*shares, fold_members(output_at(), ranks, rank, input_at(rank))]])


@algorithm("gather", "direct", suits=few_ranks)
def gather(rank: int, topology: Topology, root: int) -> Schedule:
    if rank != root:
        return Schedule([[Send(root, input_at())]])
    receives = [Recv(peer, output_at(peer)) for peer in others(range(topology.size), rank)]
    return Schedule([[Copy(output_at(rank), input_at()), *receives]])


@algorithm("scatter", "direct", suits=few_ranks)
def scatter(rank: int, topology: Topology, root: int) -> Schedule:
    if rank != root:
        return Schedule([[Recv(root, output_at())]])
    sends = [Send(peer, input_at(peer)) for peer in others(range(topology.size), rank)]
    return Schedule([[*sends, Copy(output_at(), input_at(rank))]])


@algorithm("all_to_all", "direct", suits=few_ranks)
def all_to_all(rank: int, topology: Topology) -> Schedule:
    peers = others(range(topology.size), rank)
    sends = [Send(peer, input_at(peer)) for peer in peers]
    receives = [Recv(peer, output_at(peer)) for peer in reversed(peers)]
    return Schedule([[*sends, Copy(output_at(rank), input_at(rank)), *receives]])


@algorithm("scan", "direct", rank_order=True, suits=few_ranks)
def scan(rank: int, topology: Topology) -> Schedule:
    return _prefix(rank, topology.size, range(rank + 1))


@algorithm("exclusive_scan", "direct", rank_order=True, suits=few_ranks)
def exclusive_scan(rank: int, topology: Topology) -> Schedule:
    return _prefix(rank, topology.size, range(rank))


def _prefix(rank: int, size: int, contributors: range) -> Schedule:
    sends = [Send(peer, input_at()) for peer in range(rank + 1, size)]
    if not contributors:
        return Schedule([sends])
    if not sends or contributors == range(rank, rank + 1):  # Nothing being sent can change.
        return Schedule([[*sends, fold_members(output_at(), contributors, rank, input_at())]])
    reduction = fold_members(scratch_at(), contributors, rank, input_at())
    return Schedule([[*sends, reduction], [Copy(output_at(), scratch_at())]], scratch=[input_at()])
