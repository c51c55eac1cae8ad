"""Finds cycles of waits, across ranks and communicators, by hearsay.

A rank that is asked why it is late answers with the wait that holds up its thread, followed by what
it has heard from the rank that it waits for. A chain that comes back to one of its own waits is a
cycle.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ccl.comm import lifetime
from ccl.comm.call import describe

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.stalls import Stall

Chain = Sequence[tuple[str, str]]
"""Waits, each for the rank of the next: a key that is the wait's alone, and a line about it."""

_LONGEST_CHAIN = 64


def chain_for(core: "Core", number: int) -> Chain:
    """What keeps this rank from its part in that collective, or with 0 from a send or receive."""
    if 0 < number <= core.engine.n_collectives:  # We have made that call too, so we only pass on.
        stalls = [stall for stall in core.stalls.live() if 0 < stall.number <= number]
        return _heard(core, stalls[0]) if stalls else ()
    thread = core.calling_thread
    chains = [
        _chain_from(other, stall)
        for other in lifetime.live_cores()
        for stall in other.stalls.live()
        if stall.run.waiting_thread == thread
    ]
    return max(chains, key=len, default=())


def cycle_behind(core: "Core", stall: "Stall") -> list[str]:
    """A line for each wait of the cycle that holds up the stall; none if there is no cycle."""
    chain = _heard(core, stall)
    keys = [key for key, _ in chain]
    for end, key in enumerate(keys):
        if (start := keys.index(key)) < end:
            return [line for _, line in chain[start:end]]
    return []


def _heard(core: "Core", stall: "Stall") -> Chain:
    """What holds up the ranks that the stall waits for."""
    if core.rank in stall.waits_for:  # A message to itself, whose other half it cannot now post.
        is_blocking = stall.run.waiting_thread == core.engine.last_thread
        return [_wait(core, stall)] * 2 if is_blocking else ()
    reports = core.reports.since(stall.waits_for, stall.since)
    return max((report.chain for report in reports.values()), key=len, default=())


def _chain_from(core: "Core", stall: "Stall") -> Chain:
    wait, heard = _wait(core, stall), _heard(core, stall)
    keys = [key for key, _ in heard]
    return [wait, *heard[: keys.index(wait[0]) + 1 if wait[0] in keys else _LONGEST_CHAIN]]


def _wait(core: "Core", stall: "Stall") -> tuple[str, str]:
    key = f"{core.hash:x}/{core.rank}/{stall.run.order}"
    return key, f"rank {core.rank} of {core.label} waits in {describe(stall.run)}"
