"""Where a command gets its ranks: from the launcher that started it, or by `--ranks`."""

from collections.abc import Callable
from typing import TypeVar

import ccl
from ccl.bootstrap.environment import discover
from ccl.config import Config, checked_int
from ccl.errors import ArgumentError
from ccl.tools.arguments import MAX_LOCAL_RANKS

_Result = TypeVar("_Result")


def check_own_ranks(nranks: int, fewest: int = 1) -> None:
    """Refuse to start too many ranks, or to start them once for each of a launcher's."""
    checked_int(nranks, "--ranks", fewest, MAX_LOCAL_RANKS)
    if (placement := discover()) and placement.nranks > 1:
        raise ArgumentError(
            "a launcher has started the ranks already; leave out --ranks, or set CCL_ALONE=1"
        )


def on_launched_ranks(
    check: Callable[["ccl.Communicator"], None],
    work: Callable[["ccl.Communicator"], _Result],
    config: Config | None = None,
) -> _Result | None:
    """Do `work` on every rank, unless `check` refuses on rank 0.

    The others then return None, so that the job ends with one message and rank 0's status.
    """
    refusal = None
    with ccl.init(config) as comm:
        try:
            if comm.rank == 0:
                check(comm)
        except ArgumentError as error:
            refusal = error
        if not comm.broadcast(int(refusal is not None)):
            return work(comm)
    if refusal:
        raise refusal
    return None
