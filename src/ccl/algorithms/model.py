"""The cost model applied to one topology: times, tiles and the cheapest algorithm for a size."""

from typing import NamedTuple

from ccl.algorithms import catalog, cost, scaling
from ccl.algorithms.definition import Algorithm
from ccl.algorithms.topology import Topology

MAX_TILED_BYTES = 24 << 20
"""The most that one tile of all of a rank's chunks may come to."""
_TILE_ALIGNMENT = 64
# The sizes that a tile may have. Where there are several, the model takes the fastest.
_HOST_TILES: tuple[int, ...] = (256 << 10,)  # Small enough to stay in the cache between rounds.
_PAIR_TILES = (512 << 10,)  # A multicast cell is too small for these, but a pair uses none.
_LOOPBACK_TILES = (1 << 20,)  # Each write to a socket costs some microseconds.
_NETWORK_TILES = (256 << 10, 1 << 20, 4 << 20)
_N_FREE_LINKS = 16  # A rank soon has about so many anyway.
_LINK_SHARE_US = 10.0  # A link takes about a millisecond to open, and may serve a hundred calls.


class Demands(NamedTuple):
    """The claims that a call needs its algorithm to make."""

    rank_order: bool = False
    compute_once: bool = False
    ragged: bool = False

    def met_by(self, algorithm: Algorithm) -> bool:
        return (
            algorithm.rank_order >= self.rank_order
            and algorithm.compute_once >= self.compute_once
            and algorithm.ragged >= self.ragged
        )


class Estimate(NamedTuple):
    """The model's time for a call, with the tile that gives it."""

    time_us: float
    tile_bytes: int


class Table(NamedTuple):
    """The automatic choice for a call, and the times of all that were considered."""

    cheapest: Algorithm
    costs_us: dict[str, float]


class Model:
    """Remembers its answers by class of size, of which there are four to a doubling."""

    def __init__(self, topology: Topology, figures: cost.Figures) -> None:
        self._topology = topology
        self._figures = figures
        self._profiles: dict[Algorithm, cost.Profile] = {}
        self._estimates: dict[tuple[Algorithm, int], Estimate] = {}
        self._tables: dict[tuple[str, int, Demands], Table] = {}

    def table(self, collective: str, nbytes: int, demands: Demands) -> Table:
        """Compare the built-in algorithms that meet the demands."""
        if (key := (collective, _size_class(nbytes), demands)) not in self._tables:
            able = [a for a in catalog.BUILT_IN if a.collective == collective and demands.met_by(a)]
            suited = [a for a in able if a.suits(self._topology)] or able
            costs_us = {
                a.name: self.estimate(a, nbytes).time_us + self._links_us(a) for a in suited
            }
            bound_us = min(costs_us.values()) * (1 + 1e-9)  # Rounding must not break a tie.
            cheapest = next(a for a in suited if costs_us[a.name] <= bound_us)
            self._tables[key] = Table(cheapest, costs_us)
        return self._tables[key]

    def estimate(self, algorithm: Algorithm, nbytes: int) -> Estimate:
        if (key := (algorithm, _size_class(nbytes))) not in self._estimates:
            self._estimates[key] = self.estimate_exactly(*key)
        return self._estimates[key]

    def estimate_exactly(self, algorithm: Algorithm, nbytes: int) -> Estimate:
        """For this very size, with the best tile that suits the links and the bound on memory."""
        profile = self.profile(algorithm)
        largest = max(MAX_TILED_BYTES // profile.most_chunks // _TILE_ALIGNMENT, 1)
        allowed = (min(tile, largest * _TILE_ALIGNMENT) for tile in self._tiles(algorithm))
        return min(Estimate(profile.time_us(nbytes, tile), tile) for tile in allowed)

    def profile(self, algorithm: Algorithm) -> cost.Profile:
        if (profile := self._profiles.get(algorithm)) is None:
            if catalog.is_built_in(algorithm):
                profile = scaling.profile(algorithm, self._topology, self._figures)
            else:  # Only of our own do we know that a sample finds the rank with the most scratch.
                profile = cost.profile(algorithm, self._topology, self._figures, every_rank=True)
            self._profiles[algorithm] = profile
        return profile

    def _links_us(self, algorithm: Algorithm) -> float:
        """Each call's share of the time to open its links."""
        profile, crowding = self.profile(algorithm), max(self._topology.ranks_per_core, 1)
        n_links = max(profile.most_peers, profile.mean_peers * crowding)  # On the busiest core.
        return max(n_links - _N_FREE_LINKS * crowding, 0) * _LINK_SHARE_US

    def _tiles(self, algorithm: Algorithm) -> tuple[int, ...]:
        if self._topology.n_hosts > 1:
            return _NETWORK_TILES
        if self._topology.network_only:
            return _LOOPBACK_TILES
        crowding = self._topology.ranks_per_core
        if crowding <= 1 and self._topology.size == 2:
            return _PAIR_TILES
        if crowding <= 1 or algorithm.collective not in ("all_reduce", "reduce_scatter"):
            return _HOST_TILES
        # A tile is reduced only after the core's other ranks have had the cache.
        return tuple(tile // (4 if crowding <= 2 else 8) for tile in _HOST_TILES)


def sizes_of_class(nbytes: int) -> range:
    """The sizes that get the same answers as this one."""
    largest = _size_class(nbytes)
    return range(largest + 1 - (1 << max((largest - 1).bit_length() - 3, 0)), largest + 1)


def _size_class(nbytes: int) -> int:
    """Rounded up to three significant bits."""
    spare_bits = max(nbytes.bit_length() - 3, 0)
    return -(-nbytes >> spare_bits) << spare_bits
