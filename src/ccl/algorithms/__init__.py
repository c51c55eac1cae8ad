"""The interface for writing your own algorithms and tuners, and the topology that they see.

An algorithm is a pure function under `@algorithm`. It is given a rank and a `Topology`, and returns
that rank's `Schedule`. A schedule is made of steps, and `Step` is the union of their four types:
`Send`, `Recv`, `Copy` and `Reduce`. `check` proves an algorithm right, and `register_algorithm`
lets a communicator use it. A `Tuner` chooses among algorithms.

Nothing here communicates, so all of it can be tried in a single process.
"""

from ccl.algorithms.catalog import register_algorithm
from ccl.algorithms.definition import Algorithm, algorithm
from ccl.algorithms.schedule import Buffer, Copy, From, Recv, Reduce, Schedule, Send, Span, Step
from ccl.algorithms.topology import Topology, TreeNode, double_binary_tree
from ccl.algorithms.tuner import Tuner, register_tuner

__all__ = [
    "Algorithm",
    "Buffer",
    "Copy",
    "From",
    "Recv",
    "Reduce",
    "Schedule",
    "Send",
    "Span",
    "Step",
    "Topology",
    "TreeNode",
    "Tuner",
    "algorithm",
    "check",
    "double_binary_tree",
    "register_algorithm",
    "register_tuner",
]


def check(algorithm: Algorithm, topology: Topology, root: int = 0) -> None:
    """Prove that an algorithm is right on a topology, by running all ranks' schedules on symbols.

    It proves that each output holds each contribution once, reduced in the same order on every
    rank; that no step has a race or joins chunks of different lengths; that there is no deadlock,
    even if links buffer nothing; and that the algorithm's claims hold. An all_reduce, reduce, scan,
    exclusive_scan, all_gather or gather is also checked in place, where `INPUT` is `OUTPUT`, or the
    rank's own chunk of it.

    A communicator checks a plugin for its own topology, and for each root, before running it. That
    takes every rank about as long as building all ranks' schedules. The test suite checks the
    built-in algorithms for 1 to 33 ranks.

    Raises:
        ArgumentError: The algorithm is wrong, or it raised. The message names the rank and step.

    Example:
        >>> from ccl.algorithms import Schedule, Topology, algorithm, check
        >>> lazy = algorithm("barrier", "lazy")(lambda rank, topology: Schedule([]))
        >>> check(lazy, Topology("a"))
        >>> try:
        ...     check(lazy, Topology("aa"))
        ... except ccl.ArgumentError as error:
        ...     print(error)
        barrier algorithm 'lazy' is wrong for size 2, root 0: rank 0 may leave before rank 1 arrived
    """
    from ccl.algorithms import checker  # Most programs never need it.

    checker.check(algorithm, topology, root)
