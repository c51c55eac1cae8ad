"""The cost model: how long a schedule takes, from its own steps and a few figures for the links.

Round i of every rank is taken to happen at the same time. It costs the flight of its messages, plus
the busiest sender's and receiver's work, or that of the shared cores or network port if it is more.
A sample of ranks stands for all, so that every rank can afford to work out the same answer.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ccl.algorithms.collectives import CHUNK_PER_RANK, chunk_counts
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.schedule import Copy, From, Recv, Schedule, Send, Step
from ccl.algorithms.topology import Topology


class LinkFigures(NamedTuple):
    """One kind of link: a small message's time one way, and a long stream's 10^9 bytes a second."""

    latency_us: float
    bandwidth_gb_s: float


class Figures(NamedTuple):
    """All that the model knows of the hardware."""

    shm: LinkFigures = LinkFigures(0.4, 10.0)
    tcp: LinkFigures = LinkFigures(6.0, 4.0)
    """TCP within a host. Also what a network message costs the processor at each end."""
    network: LinkFigures = LinkFigures(30.0, 3.0)
    """Between hosts. The ranks of a host share this bandwidth, in each direction."""
    copy_gb_s: float = 20.0
    """Copying or reducing within a rank."""
    switch_us: float = 2.0
    """Handing a core from one rank to another."""
    mesh: bool = False
    """As on accelerators: each rank has a wire to each neighbour, and its own network port."""


_STEP_US = 0.03  # The engine's own time for one step on one chunk.
_END_SHARE = 1 / 3  # How much of a link's latency is work for the processor, at each end.
_OVERLAP_LOSS = 0.1  # How much of the work beside a bottleneck fails to hide behind it.

# Where every rank is modelled: the most ranks, and the most steps in rank 0's schedule.
_UNSAMPLED = (8, math.inf), (64, 24)
_MAX_STEPS_FOR_THREE_HOSTS = 2_000
_MAX_STEPS_FOR_THREE_RANKS = 500_000


class Cost(NamedTuple):
    """A time that grows linearly with the length of a chunk."""

    fixed_us: float
    us_per_byte: float


class Profile(NamedTuple):
    """An algorithm on a topology, boiled down to what gives its time for any size."""

    first_tile: Cost
    later_tile: Cost
    """Less than the first where data flows one way, so that tiles follow one another."""
    n_chunks: int
    """Of the whole buffer."""
    most_chunks: int
    """Of INPUT, OUTPUT and SCRATCH together, on the rank that has most."""
    most_peers: float
    """Likewise, of the ranks that it needs links to; and then their mean."""
    mean_peers: float

    def time_us(self, nbytes: int, tile_bytes: int) -> float:
        chunk_bytes = -(-nbytes // self.n_chunks)
        first_bytes = min(chunk_bytes, tile_bytes)
        return (
            self.first_tile.fixed_us
            + self.first_tile.us_per_byte * first_bytes
            + self.later_tile.fixed_us * max((chunk_bytes - 1) // tile_bytes, 0)
            + self.later_tile.us_per_byte * (chunk_bytes - first_bytes)
        )


class _Load(NamedTuple):
    """What one round asks of one rank."""

    sending: Cost = Cost(0.0, 0.0)
    receiving: Cost = Cost(0.0, 0.0)
    """With the copies and reductions."""
    flight_out_us: float = 0.0
    """Of the slowest message that it sends; 0 if there is none. The next is for those it gets."""
    flight_in_us: float = 0.0
    chunks_to_network: int = 0
    chunks_from_network: int = 0


_IDLE = _Load()


class _Sample(NamedTuple):
    """A rank that stands for `nranks` of its host, on each of `n_hosts`."""

    rank: int
    host: int
    nranks: int
    n_hosts: int


def profile(
    algorithm: Algorithm, topology: Topology, figures: Figures, *, every_rank: bool = False
) -> Profile:
    """Model an algorithm, with rank 0 as the root of any that has one."""
    first = algorithm.schedule(0, topology)
    samples = _samples(topology, sum(map(len, first.rounds)), every_rank)
    timelines, most_chunks, most_peers, all_peers = [], 0, 0, 0
    for sample in samples:
        schedule = algorithm.schedule(sample.rank, topology) if sample.rank else first
        timeline, n_peers = _timeline(schedule, sample.rank, topology, figures)
        timelines.append(timeline)
        most_peers = max(most_peers, n_peers)
        all_peers += n_peers * sample.nranks * sample.n_hosts
        counts = chunk_counts(algorithm.collective, topology.size, first.n_chunks, sample.rank)
        most_chunks = max(most_chunks, sum(counts) + len(schedule.scratch))

    rounds = Counter(itertools.zip_longest(*timelines, fillvalue=_IDLE))
    n_unseen = rounds.pop((_IDLE,) * len(samples), 0)
    # In a round that leaves every sample idle, some other rank works much as they did.
    scale = 1 + n_unseen / rounds.total() if rounds and len(samples) < topology.size else 1
    first_tile = later_tile = _total(
        (_round_cost(loads, samples, topology, figures), n * scale) for loads, n in rounds.items()
    )
    if not any(map(_awaits_an_answer, timelines)):
        totals = [_in_all([load for load in timeline if load != _IDLE]) for timeline in timelines]
        later_tile = _round_cost(totals, samples, topology, figures, pipelined=True)
    n_chunks = topology.size if algorithm.collective in CHUNK_PER_RANK else first.n_chunks
    mean_peers = all_peers / sum(sample.nranks * sample.n_hosts for sample in samples)
    return Profile(first_tile, later_tile, n_chunks, most_chunks, most_peers, mean_peers)


def _samples(topology: Topology, n_steps: int, every_rank: bool) -> list[_Sample]:
    """The ends and the middle, of the hosts and of each; fewer where schedules are long."""
    if every_rank or any(topology.size <= size and n_steps <= most for size, most in _UNSAMPLED):
        return [_Sample(rank, topology.host_of(rank), 1, 1) for rank in range(topology.size)]

    def pick(count: int, three: bool) -> Iterable[tuple[int, int]]:
        if not three:
            return [(0, count)]
        return ({count // 2: count - 2} | {0: 1, count - 1: 1}).items()

    return [
        _Sample(topology.ranks_of(host)[index], host, nranks, n_hosts)
        for host, n_hosts in pick(topology.n_hosts, n_steps <= _MAX_STEPS_FOR_THREE_HOSTS)
        for index, nranks in pick(
            len(topology.ranks_of(host)), n_steps <= _MAX_STEPS_FOR_THREE_RANKS
        )
    ]


def sharers(topology: Topology, rank: int) -> frozenset[int]:
    """The ranks for which one staged copy does, if all are sent it: the others of the host."""
    neighbours = frozenset(topology.ranks_of(topology.host_of(rank))) - {rank}
    return neighbours if len(neighbours) > 1 and not topology.network_only else frozenset()


def _timeline(
    schedule: Schedule, rank: int, topology: Topology, figures: Figures
) -> tuple[list[_Load], int]:
    """The load of each round, and the number of peers."""
    local = frozenset(topology.ranks_of(topology.host_of(rank)))
    inside = figures.tcp if topology.network_only else figures.shm
    neighbours = frozenset() if figures.mesh else sharers(topology, rank)
    known: dict[object, _Load] = {}
    timeline, peers = [], set[int]()
    for steps in schedule.rounds:
        sent, received, n_copied = _traffic(steps)
        peers.update(sent, received)
        if neighbours and neighbours <= sent.keys() and _share_a_source(steps, neighbours):
            for peer in neighbours - {min(neighbours)}:
                sent[peer] -= 1
        # Long schedules repeat a few shapes of round.
        outward = tuple([(peer in local, n) for peer, n in sent.items()])
        inward = tuple([(peer in local, n) for peer, n in received.items()])
        if (shape := (outward, inward, n_copied)) not in known:
            known[shape] = _load(*shape, inside, figures)
        timeline.append(known[shape])
    return timeline, len(peers)


def _share_a_source(steps: Sequence[Step], peers: frozenset[int]) -> bool:
    sources = Counter(
        step.source for step in steps if isinstance(step, Send) and step.peer in peers
    )
    return len(peers) in sources.values()


def _traffic(steps: Sequence[Step]) -> tuple[dict[int, int], dict[int, int], int]:
    """Chunks sent to each peer, received from each, and passed over in memory besides."""
    sent: dict[int, int] = {}
    received: dict[int, int] = {}
    n_copied = 0
    for step in steps:
        if isinstance(step, Send):
            sent[step.peer] = sent.get(step.peer, 0) + step.source.count
        elif isinstance(step, Recv):
            received[step.peer] = received.get(step.peer, 0) + step.target.count
        elif isinstance(step, Copy):
            n_copied += step.target.count * (step.target != step.source)
        else:
            n_local = 0
            for operand in step.operands:
                if isinstance(operand, From):
                    received[operand.peer] = received.get(operand.peer, 0) + step.target.count
                else:
                    n_local += 1
            n_copied += step.target.count * max(n_local - 1, 0)
    return sent, received, n_copied


def _load(
    outward: Sequence[tuple[bool, int]],
    inward: Sequence[tuple[bool, int]],
    n_copied: int,
    inside: LinkFigures,
    figures: Figures,
) -> _Load:
    """Each entry of `outward` and `inward` is a peer: whether it is local, and how many chunks."""

    def work(peers: Sequence[tuple[bool, int]], n_copied: int) -> Cost:
        ends = [(inside if is_local else figures.tcp, n) for is_local, n in peers]
        transfers = [_us_per_byte(n, link.bandwidth_gb_s) for link, n in ends]
        return Cost(
            sum(link.latency_us * _END_SHARE + n * _STEP_US for link, n in ends)
            + n_copied * _STEP_US,
            (max(transfers, default=0.0) if figures.mesh else sum(transfers))
            + _us_per_byte(n_copied, figures.copy_gb_s),
        )

    def flight_us(is_local: bool) -> float:
        link, end = (inside, inside) if is_local else (figures.network, figures.tcp)
        return link.latency_us - 2 * _END_SHARE * min(link.latency_us, end.latency_us)

    return _Load(
        work(outward, 0),
        work(inward, n_copied),
        max((flight_us(is_local) for is_local, _ in outward), default=0.0),
        max((flight_us(is_local) for is_local, _ in inward), default=0.0),
        sum(n for is_local, n in outward if not is_local),
        sum(n for is_local, n in inward if not is_local),
    )


def _round_cost(
    loads: Sequence[_Load],
    samples: Sequence[_Sample],
    topology: Topology,
    figures: Figures,
    *,
    pipelined: bool = False,
) -> Cost:
    """In a full pipeline no flight is waited for, and receivers work while their senders do."""
    weights = [sample.nranks * sample.n_hosts for sample in samples]

    def limits(part: int) -> tuple[float, float]:
        """For one part of the cost: the longest chain of work, and the average core's."""
        sending = [load.sending[part] for load in loads]
        receiving = [load.receiving[part] for load in loads]
        own = list(map(operator.add, sending, receiving))
        mean = sum(map(operator.mul, own, weights)) / sum(weights)
        if figures.mesh and part:
            return max(*sending, *receiving), 0.0
        busiest = max(own) if pipelined else max(sending) + max(receiving)
        return busiest, mean * max(topology.ranks_per_core, 1)

    # The mean, not the most: a chunk that goes round a ring meets the slow links only in turn.
    # Both ends count, as the sample may hold only one end of a message.
    flight_us = max(
        _mean_above_zero([load.flight_out_us for load in loads], weights),
        _mean_above_zero([load.flight_in_us for load in loads], weights),
    )
    fixed_us = max(limits(0)) + (0.0 if pipelined else flight_us)
    if topology.ranks_per_core > 1 and flight_us:
        fixed_us += figures.switch_us * topology.ranks_per_core

    wire = _us_per_byte(_busiest_port(loads, samples, figures), figures.network.bandwidth_gb_s)
    *hidden, bottleneck = sorted((wire, *limits(1)))
    return Cost(fixed_us, bottleneck + _OVERLAP_LOSS * sum(hidden))


def _mean_above_zero(values: Sequence[float], weights: Sequence[int]) -> float:
    weight = sum(itertools.compress(weights, values))
    return sum(value * w for value, w in zip(values, weights, strict=True)) / (weight or 1)


def _busiest_port(loads: Sequence[_Load], samples: Sequence[_Sample], figures: Figures) -> int:
    """The most chunks that pass one network port in one direction."""
    ports: dict[tuple[int, bool], int] = {}
    for load, sample in zip(loads, samples, strict=True):
        if load.chunks_to_network or load.chunks_from_network:
            port, nranks = (sample.rank, 1) if figures.mesh else (sample.host, sample.nranks)
            for out, n in (True, load.chunks_to_network), (False, load.chunks_from_network):
                ports[port, out] = ports.get((port, out), 0) + nranks * n
    return max(ports.values(), default=0)


def _awaits_an_answer(timeline: Sequence[_Load]) -> bool:
    """Whether the rank receives once it has begun to send, and so cannot run ahead of its peers."""
    sending = itertools.dropwhile(lambda load: not load.flight_out_us, timeline)
    return any(load.flight_in_us for load in sending)


def _in_all(timeline: Sequence[_Load]) -> _Load:
    """A rank's work in all rounds together."""
    return _Load(
        _total((load.sending, 1) for load in timeline),
        _total((load.receiving, 1) for load in timeline),
        sum(load.flight_out_us for load in timeline),
        sum(load.flight_in_us for load in timeline),
        sum(load.chunks_to_network for load in timeline),
        sum(load.chunks_from_network for load in timeline),
    )


def _total(terms: Iterable[tuple[Cost, float]]) -> Cost:
    fixed_us = us_per_byte = 0.0
    for cost, times in terms:
        fixed_us += cost.fixed_us * times
        us_per_byte += cost.us_per_byte * times
    return Cost(fixed_us, us_per_byte)


def _us_per_byte(n_chunks: int, gb_s: float) -> float:
    return n_chunks / (gb_s * 1000)
