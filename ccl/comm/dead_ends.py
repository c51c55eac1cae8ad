"""Recognises a stall that can never end, so that nobody waits for its timeout."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ccl.comm import mismatch
from ccl.comm.call import describe
from ccl.comm.reports import Report
from ccl.engine._engine import MESSAGE_LANE
from ccl.errors import Error, RankLostError, TransportError

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.stalls import Stall

_CLOSING_GRACE_S = 1.0  # A closing rank may yet be finishing what we wait for.
_BROKEN_GRACE_S = 3.0  # A link breaks a moment before the control plane says why.


class Break(NamedTuple):
    """A link that is needed and broken."""

    since: float
    is_exhausted: bool
    """All that the peer wrote to it has been read."""


Breaks = Mapping[tuple[int, int], Break]  # By peer and lane.


def witnesses(core: "Core", stall: "Stall") -> set[int]:
    """Whom to ask. Ranks that disagree may wait for nobody in common, but they share a ring."""
    ranks = set(stall.waits_for)
    return ranks | {core.topology.predecessor(core.rank)} if stall.number else ranks


def find(core: "Core", stall: "Stall", breaks: Breaks) -> Error | None:
    """Why the stall is hopeless, if it is known to be."""
    if stall.number:
        error = _in_collective(core, stall)
    elif stall.waits_for:
        error = _in_message(core, stall, breaks)
    else:
        error = _in_receive_from_any(core, stall, breaks)
    return error or _broken_link(core, stall, breaks)


def _in_collective(core: "Core", stall: "Stall") -> Error | None:
    reports = core.reports.since(witnesses(core, stall) | core.peers.left.keys(), stall.since)
    if difference := mismatch.first_difference(core, reports):
        return mismatch.explain_collective(core, *difference)
    for rank, report in reports.items():
        if report.is_presumed:
            never_comes = rank in stall.waits_for and core.links.is_gone(rank, 0)
        else:
            is_leaving = rank in core.peers.left or _is_closing(stall, report)
            never_comes = is_leaving and report.n_collectives < stall.number
        if never_comes:
            return _departure(core, stall, rank, report)
    return None


def _in_message(core: "Core", stall: "Stall", breaks: Breaks) -> Error | None:
    rank, run = stall.waits_for[0], stall.run
    if report := core.reports.of(rank, stall.since):
        # A closing rank makes no more receives, but still finishes its sends.
        is_unwanted = run.call.is_send and not run.done_bytes and _is_closing(stall, report)
        if _has_said_all(core, rank, breaks) if rank in core.peers.left else is_unwanted:
            return _departure(core, stall, rank, report)
    return None


def _in_receive_from_any(core: "Core", stall: "Stall", breaks: Breaks) -> Error | None:
    if not 0 < len(core.peers.left) == core.size - 1:
        return None
    if not all(_has_said_all(core, rank, breaks) for rank in core.others):
        return None
    last = next(reversed(core.peers.left))
    error = _departure(core, stall, last, core.peers.left[last])
    return RankLostError(f"no rank is left to send. Last of all, {error}", core.others)


def _broken_link(core: "Core", stall: "Stall", breaks: Breaks) -> Error | None:
    for (peer, lane), (since, _) in breaks.items():
        is_its_lane = (lane == MESSAGE_LANE) == stall.run.call.is_message
        is_its_peer = peer in stall.waits_for if stall.waits_for else peer not in core.peers.left
        broken_s = time.monotonic() - max(since, stall.since)
        if is_its_lane and is_its_peer and broken_s > _BROKEN_GRACE_S:
            link = core.links.open[peer, lane]
            cause = repr(link.native.error) if link.native.error else "closed at the other end"
            return TransportError(
                f"rank {core.rank}'s link to rank {peer} ({core.members[peer]}) by transport "
                f"{link.transport!r} broke in {describe(stall.run)}: {cause}. Check the "
                "network between them, or try another transport",
                [peer],
            )
    return None


def _is_closing(stall: "Stall", report: Report) -> bool:
    return report.is_closing and stall.age_s > _CLOSING_GRACE_S


def _has_said_all(core: "Core", rank: int, breaks: Breaks) -> bool:
    """Whether all the messages of a rank that has left have been read."""
    broken = breaks.get((rank, MESSAGE_LANE))
    return broken.is_exhausted if broken else core.links.is_gone(rank, MESSAGE_LANE)


def _departure(core: "Core", stall: "Stall", rank: int, report: Report) -> RankLostError:
    return core.peers.departure(rank, f"waited in {describe(stall.run)}", report)
