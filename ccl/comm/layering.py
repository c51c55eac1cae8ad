"""What a layer on top, such as the PyTorch backend, needs of a communicator, and users do not."""

import itertools
from collections.abc import Iterable
from typing import NoReturn

from ccl.comm.communicator import Communicator
from ccl.errors import ArgumentError


def keep_place(comm: Communicator, name: str, reason: str) -> None:
    """For a collective that a layer will not make, so that peers do not wait for it."""
    comm._core.check_usable(name)
    comm._engine.handler.keep_place(name, f"refused: {reason}")


def refuse_collective(comm: Communicator, name: str, reason: str) -> NoReturn:
    """For a layer that checks arguments itself. The call keeps its place in the order."""
    keep_place(comm, name, reason)
    raise ArgumentError(f"rank {comm.rank}: {name}: {reason}") from None


def allow_subgroups_after_failure(comm: Communicator) -> None:
    """For a layer whose groups owe nothing to their parent. Then only its members can fail one."""
    comm._core.life.has_independent_subgroups = True


def number_subgroup(comm: Communicator, ranks: Iterable[int], number: int) -> None:
    """For a layer that counts its groups itself, even those that fail on one rank only.

    The next subgroup of these ranks meets only one with this number. Numbers must rise.
    """
    # The gap leaves room for the unnumbered subgroups that follow, which count on from here.
    comm._core.subgroup_counters[tuple(sorted(ranks))] = itertools.count(number << 32)
