"""Recognises a stall that can never end, so that nobody waits for its timeout."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from ccl.comm.control.report import Report
from ccl.comm.diagnosis import absence, mismatch, overdue
from ccl.comm.diagnosis.call import describe, takes
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.stalls import Stall, queue_of
from ccl.engine import _engine as native
from ccl.engine._engine import P2P_CHANNEL
from ccl.errors import Error, RankLostError, TransportError

_CLOSING_GRACE_S = 1.0  # A closing rank may yet be finishing what we wait for.
_BROKEN_GRACE_S = 3.0  # A link breaks a moment before the control plane says why.


class Break(NamedTuple):
    """A link that is needed and broken."""

    since: float
    is_exhausted: bool
    """All that the peer wrote to it has been read."""


Breaks = Mapping[tuple[int, int], Break]  # By peer and channel.


def witnesses(evidence: Evidence, stall: Stall) -> set[int]:
    """Whom to ask. Ranks that disagree may wait for nobody in common, but they share a ring."""
    ranks = set(stall.waits_for)
    return (
        ranks | {evidence.membership.topology.predecessor(evidence.rank)} if stall.number else ranks
    )


def find(evidence: Evidence, stall: Stall, breaks: Breaks) -> Error | None:
    """Why the stall is hopeless, if it is known to be."""
    if stall.number:
        error = _in_collective(evidence, stall, breaks)
    elif stall.waits_for:
        error = _in_message(evidence, stall, breaks)
    else:
        error = _in_receive_from_any(evidence, stall, breaks)
    return error or absence.never_comes(evidence, stall) or _broken_link(evidence, stall, breaks)


def may_linger(evidence: Evidence, stall: Stall) -> bool:
    """In MPI no rank ends before all do, so a program may leave a receive posted, and cancel it."""
    have_left = evidence.peers.left.keys() >= set(stall.waits_for)
    return evidence.life.follows_mpi and stall.run.is_receive and have_left


def awaited_in_vain(evidence: Evidence, errors_by_queue: Mapping[object, Error]) -> Error | None:
    """The error of such a receive, if a thread has nothing else to wait for."""
    waits = [(run,) for run in native.blocked_threads().values()]
    for runs in [*waits, *native.threads_awaiting_any().values()]:
        ours = [run for run in runs if run.engine is evidence.engine]
        errors = [errors_by_queue.get(queue_of(r)) for r in ours if r.state == native.RUN_PENDING]
        if len(errors) == len(runs) and all(errors):
            return errors[0]
    return None


def _in_collective(evidence: Evidence, stall: Stall, breaks: Breaks) -> Error | None:
    reports = evidence.reports.since(
        witnesses(evidence, stall) | evidence.peers.left.keys(), stall.since
    )
    if difference := mismatch.first_difference(evidence, reports):
        return mismatch.explain_collective(evidence, *difference)
    for rank, report in reports.items():
        if report.is_presumed:
            never_comes = rank in stall.waits_for and (
                (rank, 0) in breaks or evidence.links.is_gone(rank, 0)
            )
        else:
            is_leaving = rank in evidence.peers.left or _is_closing(stall, report)
            never_comes = is_leaving and report.n_collectives < stall.number
        if never_comes:
            return _departure(evidence, stall, rank, report)
    return None


def _in_message(evidence: Evidence, stall: Stall, breaks: Breaks) -> Error | None:
    rank, run = stall.waits_for[0], stall.run
    if report := evidence.reports.of(rank, stall.since):
        # A closing rank makes no more receives, but finishes its sends and what it has matched.
        is_met = stall.has_begun or any(takes(tag, run.tag) for tag in report.wanted_tags or ())
        is_unwanted = run.is_send and not is_met and _is_closing(stall, report)
        if _has_said_all(evidence, rank, breaks) if rank in evidence.peers.left else is_unwanted:
            # In MPI a short send ends by itself, as it does here on a link that was open before.
            is_lenient = run.is_send and evidence.life.follows_mpi and rank in evidence.peers.left
            if is_lenient and evidence.links.discard_sends(rank):
                return None
            return _departure(evidence, stall, rank, report)
    return None


def _in_receive_from_any(evidence: Evidence, stall: Stall, breaks: Breaks) -> Error | None:
    if not 0 < len(evidence.peers.left) == evidence.membership.size - 1:
        return None
    if not all(_has_said_all(evidence, rank, breaks) for rank in evidence.membership.others):
        return None
    last = next(reversed(evidence.peers.left))
    error = _departure(evidence, stall, last, evidence.peers.left[last])
    return RankLostError(
        f"no rank is left to send. Last of all, {error}", evidence.membership.others
    )


def _broken_link(evidence: Evidence, stall: Stall, breaks: Breaks) -> Error | None:
    for (peer, channel), (since, _) in breaks.items():
        is_its_channel = (channel <= P2P_CHANNEL) == stall.run.is_message
        is_its_peer = (
            peer in stall.waits_for if stall.waits_for else peer not in evidence.peers.left
        )
        broken_s = time.monotonic() - max(since, stall.since)
        if is_its_channel and is_its_peer and broken_s > _BROKEN_GRACE_S:
            link = evidence.links.open[peer, channel]
            cause = repr(link.native.error) if link.native.error else "closed at the other end"
            return TransportError(
                f"rank {evidence.rank}'s link to rank {peer} ({evidence.membership.members[peer]}) "
                f"by transport {link.transport!r} broke in {describe(stall.run)}: {cause}. "
                "Check the network between them, or try another transport",
                [peer],
            )
    return None


def _is_closing(stall: Stall, report: Report) -> bool:
    return report.is_closing and stall.age_s > _CLOSING_GRACE_S


def _has_said_all(evidence: Evidence, rank: int, breaks: Breaks) -> bool:
    """Whether all the messages of a rank that has left have been read."""
    broken = breaks.get((rank, P2P_CHANNEL))
    return broken.is_exhausted if broken else evidence.links.is_gone(rank, P2P_CHANNEL)


def _departure(evidence: Evidence, stall: Stall, rank: int, report: Report) -> RankLostError:
    error = evidence.peers.departure(rank, f"waited in {describe(stall.run)}", report)
    hints = overdue.sends_with_other_tags(evidence, {rank: report}) if stall.run.is_receive else []
    return RankLostError("\n".join([str(error), *hints]), error.ranks)
