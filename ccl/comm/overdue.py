"""Says who is late for a stall, and what they are doing instead: for warnings and timeouts."""

from typing import TYPE_CHECKING

from ccl.comm import deadlock
from ccl.comm.call import describe
from ccl.comm.reports import Report
from ccl.engine import _engine as native
from ccl.errors import name_ranks

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.stalls import Stall

_SURVEY_S = 0.5
_MOST_LINES = 8


def explain(core: "Core", stall: "Stall", advice: str = "") -> tuple[str, list[int]]:
    """The text, and the ranks that are late. Takes a moment if some rank does not answer.

    The advice is about waiting, and is left out where no amount of that would help.
    """
    waited_s = stall.age_s
    late, reports = _find_late(core, stall)
    lines = [
        f"rank {core.rank} of {core.label} has waited {waited_s:.1f} s for {name_ranks(late)} "
        f"in {describe(stall.run)}",
        *(f"  {_whereabouts(core, rank, reports.get(rank))}" for rank in late[:_MOST_LINES]),
    ]
    if stall.run.call.is_receive:
        lines += _sends_with_other_tags(core, reports)
    if cycle := deadlock.cycle_behind(core, stall):
        lines.append("This is a deadlock. In this cycle, each waits for the next:")
        lines += [f"  {line}" for line in cycle]
        lines.append("Make the calls in one order everywhere, or use async_op or ccl.group().")
    else:
        lines += filter(None, [core.links.suspicion, advice])
    return "\n".join(lines), late


def _find_late(core: "Core", stall: "Stall") -> tuple[list[int], dict[int, Report | None]]:
    present = [rank for rank in core.others if rank not in core.peers.left]
    suspects = list(stall.waits_for) or present or [core.rank]
    if not stall.number:
        return suspects, core.reports.survey(suspects[:_MOST_LINES], 0, _SURVEY_S, everybody=False)
    reports = core.reports.survey(suspects, stall.number, _SURVEY_S)
    # A rank that said earlier that it had come is blamed only if nobody else can be.
    known = {rank: core.reports.of(rank) for rank in reports if rank not in core.peers.left}
    absent = [rank for rank, last in known.items() if not last or last.n_collectives < stall.number]
    silent = [rank for rank, report in reports.items() if not report]
    return absent or silent or suspects, reports


def _whereabouts(core: "Core", rank: int, report: Report | None) -> str:
    who = f"rank {rank} ({core.members[rank]})"
    if rank == core.rank:
        return f"{who} is this rank: a message to itself needs async_op or a group"
    if report is None:
        return (
            f"{who} does not answer, so it is stopped or holds the GIL; "
            f"its last known call is {_last_known_call(core, rank)}"
        )
    if report.is_waiting:
        return f"{who} is in {report.last_call}"
    if report.chain:
        return f"{who} is held up elsewhere: {report.chain[0][1]}"
    now = f"; it is now {report.position}" if report.position else ""
    return f"{who} is outside any call here; its last was {report.last_call or 'init'}{now}"


def _sends_with_other_tags(core: "Core", reports: dict[int, Report | None]) -> list[str]:
    """For a late receive: recent sends to this rank under a tag that it has not asked for."""
    asked_for = {run.tag for run in core.engine.runs(True) if run.call.is_receive}
    return [
        f"  check the tags: rank {rank} made {send.text}, tag {send.number}, {send.site}"
        for rank, report in reports.items()
        for send in (report.sends_to(core.rank) if report else ())
        if send.number not in asked_for
    ][-_MOST_LINES:]


def _last_known_call(core: "Core", rank: int) -> str:
    """By the rank's own word, or else the latest call that we finished with it."""
    shared = [
        run
        for run in core.engine.runs(True)
        if run.state == native.RUN_DONE and (not run.call.is_message or run.peer == rank)
    ]
    latest_number = max((run.number for run in shared if not run.call.is_message), default=0)
    if (report := core.reports.of(rank)) and report.n_collectives > latest_number:
        return report.last_call
    return describe(max(shared, key=lambda run: run.order)) if shared else "init"
