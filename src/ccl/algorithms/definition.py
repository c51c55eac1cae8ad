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
    """One way to run one collective, as `@algorithm` makes it.

    The function is kept as `build`, and the other fields are the arguments of `algorithm`.

    Example:
        >>> from ccl.algorithms import Schedule, Topology, algorithm
        >>> alone = algorithm("barrier", "alone")(lambda rank, topology: Schedule([]))
        >>> alone.collective, alone.name, alone.schedule(0, Topology("a")).rounds
        ('barrier', 'alone', ())
    """

    collective: str
    """The collective that it runs, such as `"all_reduce"`."""
    name: str
    """Its name, in lower case and with underscores."""
    build: Builder
    """The function that makes a rank's schedule."""
    rank_order: bool
    """Whether it reduces in the order of the ranks."""
    compute_once: bool
    """Whether each reduction is computed on one rank only."""
    ragged: bool
    """Whether it can run an all_to_all whose counts differ."""
    needs: Condition
    """Tells whether it works on a topology."""
    suits: Condition
    """Tells whether the automatic choice considers it on a topology."""

    def schedule(self, rank: int, topology: Topology, root: int = 0) -> Schedule:
        """Build the schedule of `rank`. A collective that has no root ignores `root`."""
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
    """Make a decorator that turns a function into an `Algorithm`.

    The function takes `(rank, topology)`, or `(rank, topology, root)` for a broadcast, reduce,
    gather or scatter, and returns that rank's `Schedule`. It must be pure, because every rank
    calls it for all ranks.

    `rank_order`, `compute_once` and `ragged` are claims, which `check` proves. A call that requires
    a claim which the algorithm does not make uses the automatic choice instead. Only forcing an
    algorithm without `rank_order` in deterministic mode is an error.

    Args:
        collective: One of all_reduce, reduce, broadcast, all_gather, reduce_scatter, gather,
            scatter, all_to_all, scan, exclusive_scan and barrier.
        name: Letters, digits and underscores. Algorithms for different collectives may share it.
        rank_order: Every result is `((x0 + x1) + x2) + ...`, as `deterministic=True` requires.
        compute_once: No two ranks compute the same reduction. Results then agree even under an op
            whose last bit depends on where in memory an element lies.
        ragged: As an all_to_all, it forwards nothing, and so needs only this rank's own counts.
            Pass False for one that forwards.
        needs: Tells whether it works on a topology. Where it does not, the choice stays automatic.
        suits: Tells whether the automatic choice should consider it on a topology. That choice is
            among built-in algorithms only, so this has no effect on a plugin.

    Raises:
        ArgumentError: The collective is unknown, or the name is malformed or is "auto".

    Example:
        An all_reduce in which rank 0 sums everything and sends back the result:

        >>> from ccl.algorithms import Buffer, Copy, From, Recv, Reduce, Schedule, Send, Span
        >>> from ccl.algorithms import Topology, algorithm, check
        >>> @algorithm("all_reduce", "hub", rank_order=True, compute_once=True)
        ... def hub(rank, topology):
        ...     own, total = Span(Buffer.INPUT, 0), Span(Buffer.OUTPUT, 0)
        ...     if rank != 0:
        ...         return Schedule([[Send(0, own)], [Recv(0, total)]])
        ...     peers = range(1, topology.size)
        ...     add = Reduce(total, (own, *map(From, peers))) if peers else Copy(total, own)
        ...     return Schedule([[add], [Send(peer, total) for peer in peers]])
        >>> for hosts in "a", "aaa", "abab":
        ...     check(hub, Topology(hosts))
    """
    collective = collective_named(collective, "algorithm")
    name = checked_name(name, "algorithm")
    only_moves = collective not in REDUCING
    claims = rank_order or only_moves, compute_once or only_moves, ragged
    return lambda build: Algorithm(collective, name, build, *claims, needs, suits)
