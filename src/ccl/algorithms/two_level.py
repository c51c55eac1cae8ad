"""Inside the host, across hosts, inside again: the network carries what shared memory cannot.

Hosts may differ in size, and hold any ranks.
"""

from ccl.algorithms import direct, hypercube
from ccl.algorithms.definition import MAX_FLAT_RANKS, algorithm
from ccl.algorithms.lazy_ranks import across_hosts
from ccl.algorithms.schedule import (
    Copy,
    Recv,
    Rounds,
    Schedule,
    Send,
    Step,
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
    levels_under,
    reduce_along,
    spread,
    star_hop,
)
from ccl.algorithms.topology import Topology, floor_power_of_two

# Up to here, hosts talk all to all. Beyond, the writes cost more than a hypercube's extra rounds.
_MAX_DIRECT_HOSTS = 8


def _has_two_levels(topology: Topology) -> bool:
    return 1 < topology.n_hosts < topology.size


def _has_few_hosts(topology: Topology) -> bool:
    return _has_two_levels(topology) and topology.n_hosts <= MAX_FLAT_RANKS


@algorithm("all_reduce", "two_level", compute_once=True, suits=_has_two_levels)
def all_reduce(rank: int, topology: Topology) -> Schedule:
    """For large messages. The ith ranks of all hosts form a rail, which reduces the ith share."""
    n_hosts, local = topology.n_hosts, topology.ranks_of(topology.host_of(rank))
    if n_hosts <= _MAX_DIRECT_HOSTS:
        width, all_reduce_among = n_hosts, direct.scatter_all_reduce_among
    else:
        width, all_reduce_among = floor_power_of_two(n_hosts), hypercube.halving_doubling_among
    n_rails, rail = topology.host_sizes[0], topology.local_rank(rank)
    shares = [(owner, i * width) for i, owner in enumerate(local[:n_rails]) if owner != rank]
    inward: list[Step] = [Send(owner, input_at(first, width)) for owner, first in shares]
    outward: list[Step] = [Recv(owner, output_at(first, width)) for owner, first in shares]

    members = across_hosts(topology, lambda ranks: ranks[rail % n_rails])
    source, mine = input_at(rail * width, width), output_at(rail * width, width)
    across = all_reduce_among(members, local[rail % n_rails], mine, mine)
    if rail < n_rails:
        inward.append(direct.fold_members(mine, local, rank, source))
        outward[:0] = [Send(peer, mine) for peer in direct.others(local, rank)]
    else:
        across = idle(len(across))
    return Schedule([inward, *across, outward], n_rails * width)


@algorithm("all_reduce", "two_level_leader", suits=_has_two_levels)
def leader_all_reduce(rank: int, topology: Topology) -> Schedule:
    """For small messages. One rank speaks for each host, in as few network rounds as pay."""
    leaders, local = levels_under(0, rank, topology)
    few = len(leaders) <= _MAX_DIRECT_HOSTS
    all_reduce_among = direct.all_reduce_among if few else hypercube.doubling_among
    hops, result = [star_hop(local, rank)], output_at()
    across = all_reduce_among(leaders, local[0], result, result)
    rounds = collect(hops, input_at(), result)
    rounds += across if rank == local[0] else idle(len(across))
    return Schedule(rounds + spread(hops, result, result), scratch=[input_at()] * 2)


@algorithm("barrier", "two_level", suits=_has_two_levels)
def barrier(rank: int, topology: Topology) -> Schedule:
    rounds = list(as_barrier(leader_all_reduce.schedule(rank, topology)).rounds)
    if 1 < topology.n_hosts <= _MAX_DIRECT_HOSTS:
        del rounds[-2]  # The leaders' copy out of scratch, which has left every rank idle.
    return Schedule(rounds)


@algorithm("broadcast", "two_level", suits=_has_few_hosts)
def broadcast(rank: int, topology: Topology, root: int) -> Schedule:
    return broadcast_along(_stars(rank, topology, root))


@algorithm("reduce", "two_level", compute_once=True, suits=_has_few_hosts)
def reduce(rank: int, topology: Topology, root: int) -> Schedule:
    return reduce_along(_stars(rank, topology, root))


@algorithm("all_gather", "two_level", suits=_has_few_hosts)
def all_gather(rank: int, topology: Topology) -> Schedule:
    """A chunk enters each host once, at its owner's agent there, which shows it to the rest."""
    agents, clients = _agents_and_clients(rank, topology)
    mine, neighbours = clients[rank], direct.others(list(clients), rank)
    across: list[Step] = [Send(agent, input_at()) for agent in agents if agent != rank]
    across.append(Copy(output_at(rank), input_at()))
    across += [Recv(owner, output_at(owner)) for owner in mine if owner != rank]
    sends = [Send(peer, output_at(owner)) for peer in neighbours for owner in mine]
    receives = [Recv(peer, output_at(owner)) for peer in neighbours for owner in clients[peer]]
    return Schedule([across, [*sends, *receives]])


@algorithm("reduce_scatter", "two_level", compute_once=True, suits=_has_few_hosts)
def reduce_scatter(rank: int, topology: Topology) -> Schedule:
    """The all_gather, run backwards."""
    agents, clients = _agents_and_clients(rank, topology)
    sums = {owner: scratch_at(i) for i, owner in enumerate(clients[rank])}
    neighbours = direct.others(list(clients), rank)
    rounds: Rounds = [
        [Send(peer, input_at(owner)) for peer in neighbours for owner in clients[peer]],
        [Send(owner, total) for owner, total in sums.items() if owner != rank],
    ]
    for owner, total in sums.items():
        rounds[0].append(direct.fold_members(total, clients, rank, input_at(owner)))
    rounds[1].append(direct.fold_members(output_at(), agents, rank, sums[rank]))
    return Schedule(rounds, scratch=map(input_at, sums))


def _stars(rank: int, topology: Topology, root: int) -> list[Hop]:
    return [star_hop(members, rank) for members in levels_under(root, rank, topology)]


def _agents_and_clients(rank: int, topology: Topology) -> tuple[list[int], dict[int, list[int]]]:
    """Who handles this rank's chunk on each host; and whose chunks each local rank handles."""
    local = topology.ranks_of(topology.host_of(rank))
    clients: dict[int, list[int]] = {agent: [] for agent in local}
    for ranks in topology.hosts:
        for index, owner in enumerate(ranks):
            clients[local[index % len(local)]].append(owner)
    rail = topology.local_rank(rank)
    return [ranks[rail % len(ranks)] for ranks in topology.hosts], clients
