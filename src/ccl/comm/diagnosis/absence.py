"""The members that have yet to make a child of `split` or `subgroup`.

Nobody waits for them in making it, and they cannot answer for it. So they are asked through the
parent, for as long as that is open here.
"""

from ccl.comm.control.report import Report
from ccl.comm.diagnosis.call import describe
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.stalls import Stall
from ccl.errors import Error, RankLostError, WaitTimeoutError, name_ranks

_GRACE_S = 0.1  # For word that a rank has come after all.


def absent_ranks(evidence: Evidence, stall: Stall) -> list[int]:
    """Of the ranks that the stall may need, those whose processes say that they have not come."""
    has_started = evidence.peers.mailbox.has_started
    return [rank for rank in _needed(evidence, stall) if has_started(rank) is False]


def ask_parent(evidence: Evidence, ranks: list[int]) -> None:
    if parent := _parent_of(evidence):
        parent.reports.ask(map(evidence.membership.addresses.__getitem__, ranks), 0, in_detail=True)


def report_in_parent(evidence: Evidence, rank: int, since: float = 0.0) -> Report | None:
    parent = _parent_of(evidence)
    return parent.reports.of(evidence.membership.addresses[rank], since) if parent else None


def never_comes(evidence: Evidence, stall: Stall) -> Error | None:
    """For an absent rank that has closed the parent, or whose parent has failed."""
    parent, membership = _parent_of(evidence), evidence.membership
    if not (parent and stall.age_s > _GRACE_S and (stall.number or stall.waits_for)):
        return None
    # Before looking at who is absent: a rank's word that it has come precedes either of these.
    cause, left = parent.life.abort.error, parent.peers.left
    for rank in absent_ranks(evidence, stall):
        text = (
            f"rank {rank} ({membership.members[rank]}) never made {evidence.life.label}, for which "
            f"rank {evidence.rank} waited in {describe(stall.run)}"
        )
        if cause and not parent.life.has_independent_subgroups:
            return type(cause)(f"{text}. Its parent has failed: {cause}", [rank])
        if report := left.get(membership.addresses[rank]):
            return RankLostError(
                f"{text}. It has closed the parent{report.remark}; every member must make it",
                [rank],
            )
    return None


def awaits_members(evidence: Evidence, stall: Stall) -> bool:
    """Whether this is a first wait for members, which has a timeout of its own."""
    return evidence.origin.timeout_s is not None and bool(_unheard(evidence, stall))


def find_timeout(evidence: Evidence, stall: Stall) -> Error | None:
    timeout_s, late = evidence.origin.timeout_s, _unheard(evidence, stall)
    if timeout_s is None or stall.age_s < timeout_s or not late:
        return None
    return WaitTimeoutError(
        f"rank {evidence.rank} has waited {stall.age_s:.1f} s in {describe(stall.run)} for "
        f"{name_ranks(late)} to make {evidence.life.label}. Every member must call subgroup with "
        f"that list; if one is only slow, raise its timeout= (now {timeout_s:g} s)",
        late,
    )


def _needed(evidence: Evidence, stall: Stall) -> list[int]:
    if not evidence.origin.parent:
        return []
    return sorted(
        stall.waits_for if stall.waits_for and not stall.number else evidence.peers.watched
    )


def _unheard(evidence: Evidence, stall: Stall) -> list[int]:
    if stall.number > 1 or stall.n_arrived:
        return []
    has_started = evidence.peers.mailbox.has_started
    return [
        rank for rank in _needed(evidence, stall) if rank != evidence.rank and not has_started(rank)
    ]


def _parent_of(evidence: Evidence) -> Evidence | None:
    return evidence.origin.parent() if evidence.origin.parent else None
