"""Topology, schedules, their checker and the choice between them: pure functions.

The names here are for those who write algorithms and tuners: see docs/guides/plugins.md.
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
    """Raise ArgumentError, saying what is wrong, unless the algorithm is right on this topology."""
    from ccl.algorithms import checker  # Most programs never need it.

    checker.check(algorithm, topology, root)
