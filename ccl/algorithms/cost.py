"""The cost model: how long a schedule takes, from its own steps and a few figures for the links.

Round i of every rank is taken to happen at the same time. It costs the flight of its messages, plus
the work of the busiest rank, or of the cores or the network port that ranks share if that is more.
A sample of ranks stands for all, so that every rank can afford to work out the same answer.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ccl.algorithms.collectives import CHUNK_PER_RANK, chunk_counts
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.schedule import Copy, From, Recv, Schedule, Send, Step
from ccl.algorithms.topology import Topology


class Link(NamedTuple):
    """One kind of link: a small message's time one way, and a long stream's 10^9 bytes a second."""

    latency_us: float
    bandwidth_gb_s: float


class Figures(NamedTuple):
    """All that the model knows of the hardware."""

    shm: Link = Link(0.3, 10.0)
    tcp: Link = Link(6.0, 4.0)
    """TCP within a host. Also what a network message costs the processor at each end."""
    network: Link = Link(30.0, 3.0)
    """Between hosts. The ranks of a host share this bandwidth, in each direction."""
    copy_gb_s: float = 20.0
    """Copying or reducing within a rank."""
    switch_us: float = 2.0
    """Handing a core from one rank to another."""
    mesh: bool = False
    """As on accelerators: each rank has a wire to each neighbour, and its own network port."""


_STEP_US = 0.03  # The engine's own time for one step on one chunk.
_END_SHARE = 1 / 3  # How much of a link's latency is work for the processor, at each end.

_MAX_UNSAMPLED_RANKS = 8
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

    fixed_us: float = 0.0
    us_per_byte: float = 0.0
    flight_us: float = 0.0
    """Of the slowest message that it receives; 0 if there is none."""
    sends: bool = False
    chunks_to_network: int = 0
    chunks_from_network: int = 0


class _Sample(NamedTuple):
    """A rank that stands for `n_ranks` of its host, on each of `n_hosts`."""

    rank: int
    host: int
    n_ranks: int
    n_hosts: int


def profile(
    algorithm: Algorithm, topology: Topology, figures: Figures, *, every_rank: bool = False
) -> Profile:
    """Model an algorithm, with rank 0 as the root of any that has one."""
    first = algorithm.schedule(0, topology)
    samples = _samples(topology, sum(map(len, first.rounds)), every_rank)
    timelines, most_chunks = [], 0
    for sample in samples:
        schedule = algorithm.schedule(sample.rank, topology) if sample.rank else first
        timelines.append(_timeline(schedule, sample.rank, topology, figures))
        counts = chunk_counts(algorithm.collective, topology.size, first.n_chunks, sample.rank)
        most_chunks = max(most_chunks, sum(counts) + len(schedule.scratch))

    rounds = Counter(itertools.zip_longest(*timelines, fillvalue=_Load()))
    n_unseen = rounds.pop((_Load(),) * len(samples), 0)
    costs = [(_round_cost(loads, samples, topology, figures), n) for loads, n in rounds.items()]
    # In a round that leaves every sample idle, some other rank works much as they did.
    scale = 1 + n_unseen / rounds.total() if rounds and len(samples) < topology.size else 1
    first_tile = later_tile = Cost(
        scale * sum(cost.fixed_us * n for cost, n in costs),
        scale * sum(cost.us_per_byte * n for cost, n in costs),
    )
    if not any(map(_awaits_an_answer, timelines)):
        later_tile = _round_cost(list(map(_in_all, timelines)), samples, topology, figures)
    n_chunks = topology.size if algorithm.collective in CHUNK_PER_RANK else first.n_chunks
    return Profile(first_tile, later_tile, n_chunks, most_chunks)


def _samples(topology: Topology, n_steps: int, every_rank: bool) -> list[_Sample]:
    """The ends and the middle, of the hosts and of each; fewer where schedules are long."""
    hosts = topology.hosts
    if every_rank or topology.size <= _MAX_UNSAMPLED_RANKS:
        return [_Sample(rank, topology.host_of(rank), 1, 1) for rank in range(topology.size)]

    def pick(count: int, three: bool) -> Iterable[tuple[int, int]]:
        if not three:
            return [(0, count)]
        return ({count // 2: count - 2} | {0: 1, count - 1: 1}).items()

    return [
        _Sample(hosts[host][index], host, n_ranks, n_hosts)
        for host, n_hosts in pick(len(hosts), n_steps <= _MAX_STEPS_FOR_THREE_HOSTS)
        for index, n_ranks in pick(len(hosts[host]), n_steps <= _MAX_STEPS_FOR_THREE_RANKS)
    ]


def _timeline(schedule: Schedule, rank: int, topology: Topology, figures: Figures) -> list[_Load]:
    local = frozenset(topology.hosts[topology.host_of(rank)])
    inside = figures.tcp if topology.network_only else figures.shm
    known: dict[object, _Load] = {}
    timeline = []
    for steps in schedule.rounds:
        sent, received, n_copied = _traffic(steps)
        # Long schedules repeat a few shapes of round.
        outward = tuple([(peer in local, n) for peer, n in sent.items()])
        inward = tuple([(peer in local, n) for peer, n in received.items()])
        if (shape := (outward, inward, n_copied)) not in known:
            known[shape] = _load(*shape, inside, figures)
        timeline.append(known[shape])
    return timeline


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
    inside: Link,
    figures: Figures,
) -> _Load:
    """Each entry of `outward` and `inward` is a peer: whether it is local, and how many chunks."""
    fixed_us = n_copied * _STEP_US
    transfers = [0.0]
    for is_local, n_chunks in (*outward, *inward):
        end = inside if is_local else figures.tcp
        fixed_us += end.latency_us * _END_SHARE + n_chunks * _STEP_US
        transfers.append(_us_per_byte(n_chunks, end.bandwidth_gb_s))
    moving = max(transfers) if figures.mesh else sum(transfers)
    latencies = [(inside if is_local else figures.network).latency_us for is_local, _ in inward]
    return _Load(
        fixed_us,
        moving + _us_per_byte(n_copied, figures.copy_gb_s),
        max(latencies, default=0.0) * (1 - _END_SHARE),
        bool(outward),
        sum(n for is_local, n in outward if not is_local),
        sum(n for is_local, n in inward if not is_local),
    )


def _round_cost(
    loads: Sequence[_Load], samples: Sequence[_Sample], topology: Topology, figures: Figures
) -> Cost:
    fixed_us = us_per_byte = flight_us = 0.0
    n_receivers = 0
    ports: dict[tuple[int, bool], int] = {}
    for load, sample in zip(loads, samples, strict=True):
        weight = sample.n_ranks * sample.n_hosts
        fixed_us += weight * load.fixed_us
        us_per_byte += weight * load.us_per_byte
        flight_us += weight * load.flight_us
        n_receivers += weight * (load.flight_us > 0)
        if load.chunks_to_network or load.chunks_from_network:
            port, sharers = (sample.rank, 1) if figures.mesh else (sample.host, sample.n_ranks)
            for out, n in (True, load.chunks_to_network), (False, load.chunks_from_network):
                ports[port, out] = ports.get((port, out), 0) + sharers * n

    # The mean, not the most: a chunk that goes round a ring meets the slow links only in turn.
    waiting_us = flight_us / n_receivers if n_receivers else 0.0
    if topology.ranks_per_core > 1 and (n_receivers or any(load.sends for load in loads)):
        waiting_us += figures.switch_us * topology.ranks_per_core
    n_cores = sum(s.n_ranks * s.n_hosts for s in samples) / topology.ranks_per_core
    wire = _us_per_byte(max(ports.values(), default=0), figures.network.bandwidth_gb_s)
    return Cost(
        waiting_us + max(fixed_us / n_cores, *(load.fixed_us for load in loads)),
        max(wire, us_per_byte / n_cores, *(load.us_per_byte for load in loads)),
    )


def _awaits_an_answer(timeline: Sequence[_Load]) -> bool:
    """Whether the rank receives once it has begun to send, and so cannot run ahead of its peers."""
    return any(load.flight_us for load in itertools.dropwhile(lambda x: not x.sends, timeline))


def _in_all(timeline: Sequence[_Load]) -> _Load:
    """A rank's work for one tile in a full pipeline, where no flight is waited for."""
    return _Load(
        sum(load.fixed_us for load in timeline),
        sum(load.us_per_byte for load in timeline),
        0.0,
        any(load.sends for load in timeline),
        sum(load.chunks_to_network for load in timeline),
        sum(load.chunks_from_network for load in timeline),
    )


def _us_per_byte(n_chunks: int, gb_s: float) -> float:
    return n_chunks / (gb_s * 1000)
