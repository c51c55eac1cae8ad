"""Finds where ranks' calls differ, and says who passed what."""

import collections
from collections.abc import Mapping

from ccl.comm.control.report import PastCall, Report
from ccl.comm.diagnosis.call import Call, describe
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.reports import past_call
from ccl.engine._engine import Run
from ccl.errors import MismatchError, name_ranks

_SURVEY_S = 0.3  # For the ranks that merely add to the picture.
_WITNESS_S = 5.0  # For the rank that is known to differ, on a machine that may be overloaded.
_CONFIRM_S = 5.0
_MOST_LINES = 12


def first_difference(
    evidence: Evidence, reports: Mapping[int, Report | None]
) -> tuple[int, int] | None:
    """The first collective on which some report disagrees with this rank: its number, and who."""
    theirs = [(call, rank) for rank, r in reports.items() if r for call in r.collectives]
    runs = evidence.engine.recent_runs() if theirs else []
    ours = {run.number: run.hash for run in runs if not run.is_message}
    return min(
        (
            (call.number, rank)
            for call, rank in theirs
            if ours.get(call.number, call.hash) != call.hash
        ),
        default=None,
    )


def explain_collective(evidence: Evidence, number: int, witness: int) -> MismatchError:
    """For a difference from `witness`, seen in the collective with that number."""
    reports = evidence.reports.survey([witness], number, _WITNESS_S, everybody=False)
    number, witness = first_difference(evidence, reports) or (number, witness)
    others = evidence.reports.survey_call([witness], number, _SURVEY_S)
    reports |= {rank: report or reports.get(rank) for rank, report in others.items()}
    number, witness = first_difference(evidence, reports) or (number, witness)
    calls = {rank: report.call(number) for rank, report in reports.items() if report}
    for run in evidence.engine.recent_runs():
        if run.number == number and not run.is_message:
            calls[evidence.rank] = past_call(run, number)
    known = {rank: call for rank, call in sorted(calls.items()) if call}
    lines, remedy = _compare(evidence, known)
    if absent := [rank for rank, report in reports.items() if report and rank not in known]:
        lines.append(f"{name_ranks(absent)}: not in this call yet")
    if silent := [rank for rank, report in reports.items() if not report]:
        lines.append(f"{name_ranks(silent)}: no answer")
    heading = f"ranks disagree on call #{number} of {evidence.life.label}:"
    return MismatchError(
        "\n  ".join([heading, *lines]) + f"\n{remedy}", _odd_ranks(known) or [witness]
    )


def _compare(evidence: Evidence, calls: dict[int, PastCall]) -> tuple[list[str], str]:
    n_texts = len({call.text for call in calls.values()})
    n_hashes = len({call.hash for call in calls.values()})
    look_alike = len({call.agreed or call.text for call in calls.values()}) == 1
    differ_in_method = look_alike and n_hashes > 1
    groups = collections.defaultdict(list)
    for rank, call in calls.items():
        groups[f"{call.text}{f' by {call.method}' * differ_in_method} {call.site}"].append(rank)
    listed = list(groups.items())
    if len(listed) > _MOST_LINES:  # In a ragged call each rank has a line, so the odd go first.
        odd = set(_odd_ranks(calls))
        listed.sort(key=lambda group: odd.isdisjoint(group[1]))
    lines = [f"{name_ranks(ranks)}: {text}" for text, ranks in listed]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    if differ_in_method:
        chooser = (
            f"Tuner {evidence.life.config.tuner!r}"
            if evidence.life.config.tuner
            else "A plugin algorithm"
        )
        return lines, f"{chooser} must give the same answers on every rank."
    if remedy := _explain_rows(calls):
        return lines, remedy
    if n_texts > 1 and n_hashes == 1:
        return lines, "The rows that one rank sends another must be the rows that it expects."
    remedy = "Every rank must make the same calls in the same order, with like arguments."
    if {call.text.partition("(")[0] for call in calls.values()} in ({"all_gather"}, {"gather"}):
        remedy += ' To gather different numbers of rows, pass counts="auto" on all of them.'
    return lines, remedy


def _explain_rows(calls: dict[int, PastCall]) -> str:
    """For ranks that are in the same kind of call, with rows of different shapes; else empty."""
    ranks_by_shape = collections.defaultdict(list)
    for rank, call in calls.items():
        ranks_by_shape[call.row_shape].append(rank)
    names = {call.text.partition("(")[0] for call in calls.values()}
    if len(names) > 1 or len(ranks_by_shape) < 2 or "" in ranks_by_shape:
        return ""
    shapes = [f"{shape} on {name_ranks(ranks)}" for shape, ranks in ranks_by_shape.items()]
    return (
        f"The rows differ in shape: x.shape[1:] is {' and '.join(shapes[:_MOST_LINES])}. Make that "
        "the same on every rank; counts let only axis 0 differ."
    )


def _odd_ranks(calls: dict[int, PastCall]) -> list[int]:
    """The ranks outside the majority; all of them if there is none."""
    counts = collections.Counter(call.hash for call in calls.values())
    usual = [each for each, count in counts.items() if len(calls) < 2 * count < 2 * len(calls)]
    return [rank for rank, call in calls.items() if call.hash not in usual]


def explain_message(evidence: Evidence, run: Run, sender: int, their_hash: int) -> MismatchError:
    """For a receive that met a send of another dtype or length."""
    if sender == evidence.rank:
        sends = [past_call(r, r.tag) for r in evidence.engine.recent_runs() if r.is_send]
    else:
        report = evidence.reports.survey([sender], 0, _WITNESS_S, everybody=False)[sender]
        sends = report.sends_to(evidence.rank) if report else []
    theirs = next(
        (
            f"{s.text}, tag {s.number}, {s.site}"
            for s in sends
            if (s.number, s.hash) == (run.found_tag, their_hash)
        ),
        "a send of another dtype or length",
    )
    remedy = (
        "A receive needs the sender's dtype and number of elements, or with partial=True at least "
        "as many."
    )
    if theirs.startswith("send_object") or Call.of(run).name in ("recv_object", "recv_array"):
        remedy = "Meet send_object with recv_object, and send with recv or recv_array."
    return MismatchError(
        f"a send and its receive disagree on {evidence.life.label}:\n  rank {sender}: {theirs}\n"
        f"  rank {evidence.rank}: {describe(run)}\n{remedy}",
        sorted({sender, evidence.rank}),
    )


def confirm_last_call(evidence: Evidence) -> None:
    """Before closing, see that the others made the last collective as this rank did.

    A rank can finish a broadcast or the like on its neighbour's word alone, and no later call
    would now tell it otherwise. It does not wait long for a rank that is merely late.
    """
    number = evidence.engine.n_collectives
    limit_s = min(_CONFIRM_S, evidence.life.config.timeout)
    reports = evidence.reports.survey_call(
        evidence.peers.watched.copy(), number, limit_s, everybody=False
    )
    if difference := first_difference(evidence, reports):
        evidence.life.abort.set(explain_collective(evidence, *difference))
