"""This rank's own account of a communicator."""

from typing import Any

from ccl.comm.control.report import PastCall, Report, Wait
from ccl.comm.diagnosis import deadlock
from ccl.comm.diagnosis.call import Call, describe, is_raw, site_of
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.position import position_of
from ccl.comm.diagnosis.survey import MOST_RANKS_SURVEYED
from ccl.engine import _engine as native

_N_REPORTED_CALLS = 8
_N_REPORTED_MESSAGES = 64
_MAX_TEXT_CHARS = 1000
_BY_ROWS = ("all_gather", "gather", "reduce_scatter", "all_to_all")


def past_call(run: native.Run, number: int) -> PastCall:
    call = Call.of(run)
    text, site = _plain(str(call)), _plain(site_of(run))
    agreed = _plain(str(call.agreed_part() or ""))
    has_rows = run.operation.builder in _BY_ROWS and not is_raw(run)
    row_shape = _plain(str(call.shape[1:])) if has_rows else ""
    return PastCall(number, run.hash, text, site, call.method, run.peer, agreed, row_shape)


def report_on_calls(
    runs: list[native.Run], n_collectives: int, asker: int | None = None, number: int = 0
) -> Report:
    """The part of a report that follows from a rank's recent runs."""
    runs = sorted(runs, key=lambda run: run.order)
    newest = min(number or n_collectives, n_collectives)
    collectives = [
        past_call(run, run.number)
        for run in runs
        if not run.is_message and newest - _N_REPORTED_CALLS < run.number <= newest
    ]
    sends = {(r.peer, r.tag, r.hash): r for r in runs if r.is_send and asker in (r.peer, None)}
    return Report(
        n_collectives=n_collectives,
        collectives=collectives,
        sends=[past_call(run, run.tag) for run in list(sends.values())[-_N_REPORTED_MESSAGES:]],
        last_call=_plain(describe(runs[-1])) if runs else "",
        is_waiting=bool(runs and runs[-1].state == native.RUN_PENDING),
    )


def dormant_farewell(runs: list[native.Run], n_collectives: int) -> Report:
    return report_on_calls(runs, n_collectives)._replace(is_closing=True)


def own_report(
    evidence: Evidence, asker: int | None = None, number: int = 0, remark: str = ""
) -> Report:
    """For a rank that waits in the collective with that number, or with 0 in none."""
    engine = evidence.engine
    runs = engine.recent_runs()
    wanted_tags = [
        run.tag
        for run in runs
        if run.is_receive and run.state == native.RUN_PENDING
        if run.peer in (asker, native.ANY_PEER)
    ]
    return report_on_calls(runs, engine.n_collectives, asker, number)._replace(
        waits_for=evidence.stalls.waits_for()[:MOST_RANKS_SURVEYED],
        chain=[_plain_wait(wait) for wait in deadlock.chain_for(evidence, number)],
        is_closing=evidence.life.is_closed,
        remark=_plain(remark),
        n_sends=0 if asker is None else engine.count_sends(asker),
        wanted_tags=wanted_tags if len(wanted_tags) <= _N_REPORTED_MESSAGES else None,
        message_peers=evidence.links.message_peers() if asker is None else (),
    )


def own_position(evidence: Evidence) -> str:
    return _plain(position_of(evidence.calling_thread))


def own_status(evidence: Evidence) -> dict[str, Any]:
    """For `ccl status`."""
    report, membership, life = own_report(evidence), evidence.membership, evidence.life
    return {
        "hash": f"{membership.hash:016x}",
        "name": life.config.name and _plain(life.config.name),
        "rank": membership.rank,
        "size": membership.size,
        "state": life.state.value,
        "error": life.abort.error and _plain(str(life.abort.error)),
        "n_collectives": report.n_collectives,
        "last_call": report.last_call,
        "waiting_s": evidence.stalls.longest_s(),
        "waits_for": report.waits_for,
        "in_call": report.is_waiting,
        "position": None if report.is_waiting else own_position(evidence),
        "local_pids": [
            [rank, membership.members[rank].contact.pid]
            for rank in membership.topology.ranks_of(membership.topology.host_of(membership.rank))
        ],
    }


def _plain_wait(wait: Wait) -> Wait:
    callers = list(map(_plain, wait.callers))
    return wait._replace(line=_plain(wait.line), thread=_plain(wait.thread), callers=callers)


def _plain(text: str) -> str:
    """Short enough, and with nothing that a message cannot encode, such as a file's odd bytes."""
    return text[:_MAX_TEXT_CHARS].encode(errors="replace").decode()
