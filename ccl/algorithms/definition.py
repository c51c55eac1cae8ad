"""An algorithm: a pure function from a rank to its schedule, and what it declares about itself."""

from collections.abc import Callable
from typing import NamedTuple

from ccl.algorithms.collectives import REDUCING, ROOTED, collective_named
from ccl.algorithms.schedule import Schedule
from ccl.algorithms.topology import Topology
from ccl.plugins import checked_name

MAX_FLAT_RANKS = 256

Builder = Callable[..., Schedule]
Condition = Callable[[Topology], bool]


class Algorithm(NamedTuple):
    """One way to run one collective. `algorithm` makes these, and explains the fields."""

    collective: str
    name: str
    build: Builder
    rank_order: bool
    compute_once: bool
    ragged: bool
    needs: Condition
    suits: Condition

    def schedule(self, rank: int, topology: Topology, root: int = 0) -> Schedule:
        """What `rank` does."""
        if self.collective in ROOTED:
            return self.build(rank, topology, root)
        return self.build(rank, topology)

    def __str__(self) -> str:
        return f"{self.collective} algorithm {self.name!r}"


def anywhere(topology: Topology) -> bool:
    return True


def few_ranks(topology: Topology) -> bool:
    """Whether a rank can afford a link to every other."""
    return topology.size <= MAX_FLAT_RANKS


def algorithm(
    collective: str,
    name: str,
    *,
    rank_order: bool = False,
    compute_once: bool = False,
    ragged: bool = True,
    needs: Condition = anywhere,
    suits: Condition = anywhere,
) -> Callable[[Builder], Algorithm]:
    """Declare `build(rank, topology)`, or `build(rank, topology, root)`, to be an algorithm.

    The checker proves the first three claims:

    - `rank_order`: every result is `((x0 + x1) + x2) + ...`, as deterministic mode requires.
    - `compute_once`: no two ranks compute the same reduction, so that results agree even under
      an op whose last bit depends on where in memory an element lies.
    - `ragged`: as an all_to_all, it forwards nothing, and so needs only this rank's own counts.
    - `needs(topology)`: whether it works there at all.
    - `suits(topology)`: whether the automatic choice should consider it there.
    """
    collective = collective_named(collective, "algorithm")
    name = checked_name(name, "algorithm")
    only_moves = collective not in REDUCING
    claims = rank_order or only_moves, compute_once or only_moves, ragged
    return lambda build: Algorithm(collective, name, build, *claims, needs, suits)
