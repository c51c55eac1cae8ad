"""Says who is late for a stall, and what they are doing instead: for warnings and timeouts."""

from ccl.comm.control.report import Report
from ccl.comm.diagnosis import absence, deadlock
from ccl.comm.diagnosis.call import describe, is_raw, takes
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.stalls import Stall
from ccl.engine import _engine as native
from ccl.errors import name_ranks

_SURVEY_S = 0.5
_MOST_LINES = 8


def explain(evidence: Evidence, stall: Stall, advice: str = "") -> tuple[str, list[int]]:
    """The text, and the ranks that are late. Takes a moment if some rank does not answer.

    The advice is about waiting, and is left out where no amount of that would help.
    """
    waited_s = stall.age_s
    late, reports = _find_late(evidence, stall)
    lines = [
        f"rank {evidence.rank} of {evidence.life.label} has waited {waited_s:.1f} s for "
        f"{name_ranks(late)} in {describe(stall.run)}",
        *(f"  {_whereabouts(evidence, rank, reports.get(rank))}" for rank in late[:_MOST_LINES]),
    ]
    if stall.run.is_receive:
        lines += sends_with_other_tags(evidence, reports)
    if cycle := deadlock.cycle_behind(evidence, stall):
        heading = (
            "Every rank waits" if stall.standstill else "In this cycle, each waits for the next"
        )
        lines.append(f"{_verdict(cycle)} {heading}:")
        lines += [f"  {wait.line}" for wait in cycle]
        overlapping = "nonblocking calls" if is_raw(stall.run) else "async_op or ccl.group()"
        lines.append(f"Make the calls in one order everywhere, or use {overlapping}.")
        if absence.absent_ranks(evidence, stall):
            lines.append("All the members of a subgroup must list the same ranks.")
    if not deadlock.is_certain(cycle):
        lines += filter(None, [evidence.links.suspicion, advice])
    return "\n".join(lines), late


def _verdict(cycle: deadlock.Chain) -> str:
    if threads := deadlock.free_threads(cycle):
        return f"Only a call from another thread can end this wait, such as {threads[0]}."
    if any(wait.has_daemons for wait in cycle):
        return "This is a deadlock, unless a daemon thread is about to make its first call."
    return "This is a deadlock."


def _find_late(evidence: Evidence, stall: Stall) -> tuple[list[int], dict[int, Report | None]]:
    present = [rank for rank in evidence.membership.others if rank not in evidence.peers.left]
    suspects = list(stall.waits_for) or present or [evidence.rank]
    if stall.number and (absent := absence.absent_ranks(evidence, stall)):
        return absent, {}
    if not stall.number:
        return suspects, evidence.reports.survey(
            suspects[:_MOST_LINES], 0, _SURVEY_S, everybody=False
        )
    reports = evidence.reports.survey(suspects, stall.number, _SURVEY_S)
    # A rank that said earlier that it had come is blamed only if nobody else can be.
    known = {rank: evidence.reports.of(rank) for rank in reports if rank not in evidence.peers.left}
    absent = [rank for rank, last in known.items() if not last or last.n_collectives < stall.number]
    silent = [rank for rank, report in reports.items() if not report]
    return absent or silent or suspects, reports


def _whereabouts(evidence: Evidence, rank: int, report: Report | None) -> str:
    who = f"rank {rank} ({evidence.membership.members[rank]})"
    if rank == evidence.rank:
        return f"{who} is this rank: a message to itself needs async_op or a group"
    if report is None and evidence.peers.mailbox.has_started(rank) is False:
        report = absence.report_in_parent(evidence, rank) or Report()
        now = (
            report.chain[0].line
            if report.chain
            else report.position and f"it is now {report.position}"
        )
        return f"{who} has yet to make this communicator{now and '; '}{now}"
    if report is None:
        return (
            f"{who} does not answer, so it is stopped or holds the GIL; "
            f"its last known call is {_last_known_call(evidence, rank)}"
        )
    if report.is_waiting:
        return f"{who} is in {report.last_call}"
    if report.chain:
        return f"{who} is held up elsewhere: {report.chain[0].line}"
    now = f"; it is now {report.position}" if report.position else ""
    return f"{who} is outside any call here; its last was {report.last_call or 'init'}{now}"


def sends_with_other_tags(evidence: Evidence, reports: dict[int, Report | None]) -> list[str]:
    """For a late receive: recent sends to this rank under a tag that it has not asked for."""
    asked_for = {run.tag for run in evidence.engine.recent_runs() if run.is_receive}
    return [
        f"  check the tags: rank {rank} made {send.text}, tag {send.number}, {send.site}"
        for rank, report in reports.items()
        for send in (report.sends_to(evidence.rank) if report else ())
        if not any(takes(tag, send.number) for tag in asked_for)
    ][-_MOST_LINES:]


def _last_known_call(evidence: Evidence, rank: int) -> str:
    """By the rank's own word, or else the latest call that we finished with it."""
    shared = [
        run
        for run in evidence.engine.recent_runs()
        if run.state == native.RUN_DONE and (not run.is_message or rank in (run.peer, run.sender))
    ]
    latest_number = max((run.number for run in shared if not run.is_message), default=0)
    if (report := evidence.reports.of(rank)) and report.n_collectives > latest_number:
        return report.last_call
    return describe(max(shared, key=lambda run: run.order)) if shared else "init"
