"""The cost of a long schedule on many ranks, by formula.

A ring has two steps for each rank, and so does anything with a chunk for each. Such a schedule is
modelled on three small topologies of the same kind, each twice the last. Each of its figures is
taken to grow as a + b n + c log n, which underrates Bruck's algorithms by up to half. The small
topologies have equal hosts, so for very unequal ones the figures are only a rough guide.
"""

import math

from ccl.algorithms import cost
from ccl.algorithms.collectives import CHUNK_PER_RANK
from ccl.algorithms.cost import Cost, Figures, Profile
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.topology import Topology

_LONG_NAMES = frozenset({"ring", "direct", "direct_scatter", "star"})
_FEWEST_HOSTS = 2
_FEWEST_RANKS = 16


def profile(algorithm: Algorithm, topology: Topology, figures: Figures) -> Profile:
    """As `cost.profile`, for a built-in algorithm."""
    is_long = algorithm.collective in CHUNK_PER_RANK or algorithm.name in _LONG_NAMES
    shapes = _small_shapes(topology)
    largest = math.prod(shapes[-1])
    if not is_long or topology.size <= 2 * largest:
        return cost.profile(algorithm, topology, figures)
    small = [cost.profile(algorithm, _like(topology, *shape), figures) for shape in shapes]

    def extended(first: float, second: float, third: float) -> float:
        # From one to the next, the logarithm adds the same, and the linear term twice as much.
        linear = min(max(4 * (third - 2 * second + first), 0), max(2 * (third - second), 0))
        logarithmic = max(third - second - linear / 2, 0)
        scale = topology.size / largest
        return third + linear * (scale - 1) + logarithmic * math.log2(scale)

    first_tiles, later_tiles, *counts = zip(*small, strict=True)
    costs = [Cost(*map(extended, *tiles)) for tiles in (first_tiles, later_tiles)]
    n_chunks, most_chunks, *peers = [extended(*each) for each in counts]
    return Profile(costs[0], costs[1], round(n_chunks), round(most_chunks), *peers)


def _small_shapes(topology: Topology) -> list[tuple[int, int]]:
    """Hosts, and ranks on each. Ranks share a host's port, so their number must stay."""
    if topology.n_hosts == 1:
        return [(1, _FEWEST_RANKS << n) for n in range(3)]
    per_host = round(topology.size / topology.n_hosts)
    return [(max(_FEWEST_HOSTS, _FEWEST_RANKS // per_host) << n, per_host) for n in range(3)]


def _like(topology: Topology, n_hosts: int, per_host: int) -> Topology:
    host_ids = [rank // per_host for rank in range(n_hosts * per_host)]
    return Topology(host_ids, topology.ranks_per_core, topology.network_only)
