"""Giving each rank cores of its own, or an equal share of one."""

import contextlib
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from ccl import machine

_CPUS = Path("/sys/devices/system/cpu")


@contextlib.contextmanager
def claim_cores(nranks: int) -> Iterator[list[set[int]] | None]:
    """Share the CPUs that no other job has claimed among the ranks.

    Gives None, and leaves all to the scheduler, if there is no fair way to do so.

    A claim is a name in the abstract socket namespace: taken atomically, seen by all users, and
    given back by the kernel however we end.
    """
    with contextlib.ExitStack() as claims:
        allowed, free = sorted(os.sched_getaffinity(0)), []
        for cpu in allowed:
            with contextlib.suppress(OSError):
                claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0ccl-cpu-{cpu}")
                free.append(cpu)
        if len(free) >= nranks > 1:
            yield divide(_by_physical_core(free), nranks)
            return
        # Ranks that yield to each other look idle, so the scheduler is slow to even them out.
        # Neighbours go on different CPUs, since one often works while the other waits for it.
        if nranks > 1 and free == allowed and nranks % len(free) == 0:
            yield [{free[rank % len(free)]} for rank in range(nranks)]
            return
    yield None


def divide(cores: Sequence[Sequence[int]], nranks: int) -> list[set[int]]:
    """Cut a list of cores, each a list of hardware threads, into runs of nearly equal length."""
    if len(cores) < nranks:
        cores = [[cpu] for core in cores for cpu in core]
    cuts = [len(cores) * rank // nranks for rank in range(nranks + 1)]
    return [{cpu for core in cores[a:b] for cpu in core} for a, b in itertools.pairwise(cuts)]


@contextlib.contextmanager
def confined_to(cpus: set[int] | None) -> Iterator[None]:
    """Bind this thread for a while, so that a child is bound from its first instruction."""
    before = os.sched_getaffinity(0)
    machine.bind_to(cpus or before)
    try:
        yield
    finally:
        machine.bind_to(before)


def _by_physical_core(cpus: Sequence[int]) -> list[list[int]]:
    def position(cpu: int) -> tuple[int, int]:
        """The socket, and the first hardware thread of the core."""
        folder = _CPUS / f"cpu{cpu}/topology"
        try:
            siblings = (folder / "thread_siblings_list").read_text().replace("-", ",").split(",")
            return int((folder / "physical_package_id").read_text()), int(siblings[0])
        except (OSError, ValueError):
            return 0, cpu

    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in cpus:
        cores.setdefault(position(cpu), []).append(cpu)
    return [cores[key] for key in sorted(cores)]
