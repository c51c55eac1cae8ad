"""Finds cycles of waits, across ranks and communicators, by forwarding wait-for chains.

A rank that is asked why it is late answers with the wait that holds up its thread, followed by the
chain that it has from the rank that it waits for. A chain that comes back to one of its own waits
is a cycle. It is a deadlock only if nothing could break it, so a wait is in a chain only if

- it has no time limit, and nothing has moved between its ranks since it was last seen;
- the other rank has yet to make its half of the call.

A cycle that some other thread of those processes could still end is shown as just that.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from ccl.comm.control.report import Report, Wait
from ccl.comm.diagnosis import absence
from ccl.comm.diagnosis.call import describe, takes
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.position import waits_without_limit
from ccl.comm.diagnosis.stalls import Stall, queue_of
from ccl.engine import _engine as native
from ccl.npu.queues import WORKER_PREFIX
from ccl.threads import THREAD_PREFIX

Chain = Sequence[Wait]
"""Each waits for the rank of the next."""

_LONGEST_CHAIN = 64
_MOST_THREADS = 64
_JOINS = (threading.Thread.join, Future.result, threading._shutdown)  # type: ignore[attr-defined]

evidence_by_engine: dict[native.Engine, Evidence] = {}
"""For all the communicators of this process."""
os.register_at_fork(after_in_child=evidence_by_engine.clear)


def chain_for(evidence: Evidence, number: int) -> Chain:
    """What keeps this rank from its part in that collective, or with 0 from a send or receive."""
    if 0 < number <= evidence.engine.n_collectives:  # We have made that call too, and only pass on.
        stalls = [stall for stall in evidence.stalls.live() if 0 < stall.number <= number]
        return _heard(evidence, stalls[0]) if stalls else ()
    thread = evidence.calling_thread
    if stall := stall_awaited_with_others(evidence):
        return [_wait(evidence, stall, thread)]  # No one rank holds it up.
    run = native.blocked_threads().get(thread)
    other = evidence_by_engine.get(run.engine) if run else None
    stall = other.stalls.behind(run) if run and other else None
    if not (other and stall):
        return ()
    wait, heard = _wait(other, stall, thread), _heard(other, stall)
    keys = [each.key for each in heard]
    return [wait, *heard[: keys.index(wait.key) + 1 if wait.key in keys else _LONGEST_CHAIN]]


def stall_awaited_with_others(evidence: Evidence) -> Stall | None:
    """If the caller waits for any of several runs, and all are stalled: the one that moved last."""
    runs = native.threads_awaiting_any().get(evidence.calling_thread, ())
    if not evidence.life.follows_mpi or any(run.engine is not evidence.engine for run in runs):
        return None
    stalls = [stall for run in runs if (stall := evidence.stalls.table.get(queue_of(run)))]
    is_stuck = len(stalls) == len(runs) and all(run.state == native.RUN_PENDING for run in runs)
    return max(stalls, key=lambda stall: stall.since, default=None) if is_stuck else None


def cycle_behind(evidence: Evidence, stall: Stall) -> Chain:
    """The cycle that holds up the stall; empty if there is none."""
    if stall.standstill:
        return stall.standstill
    chain = _heard(evidence, stall)
    keys = [wait.key for wait in chain]
    for end, key in enumerate(keys):
        if (start := keys.index(key)) < end:
            return chain[start:end]
    return ()


def follow_any_source(evidence: Evidence, stall: Stall, now: float) -> None:
    """A wait for any rank is in a deadlock only if no rank of the communicator can move.

    That is so once all of them have been blocked in it, in the same waits, for two surveys. Only
    the first rank that is not known to be blocked is asked, so idle workers cost one question.
    """
    waits = list(chain_for(evidence, 0)[:1])
    own_prefix, since = f"{evidence.membership.hash:x}/", stall.surveyed_at
    present = [rank for rank in evidence.membership.others if rank not in evidence.peers.left]
    if not waits or len(present) > _LONGEST_CHAIN:
        return
    for rank in present:
        report = evidence.reports.of(rank, since or stall.since)
        if not (report and report.chain and report.chain[0].key.startswith(own_prefix)):
            evidence.reports.ask([rank], 0)
            if report:
                stall.surveyed = stall.standstill = ()
            return
        waits.append(report.chain[0])
    keys = [wait.key for wait in waits]
    stall.standstill = waits if keys == stall.surveyed else ()
    stall.surveyed, stall.surveyed_at = keys, now
    evidence.reports.ask(present, 0)


def is_certain(cycle: Chain) -> bool:
    """Whether there is a cycle, and no thread outside it is likely to make a call."""
    return bool(cycle) and not free_threads(cycle)


def free_threads(cycle: Chain) -> list[str]:
    """The threads that could still end a cycle."""
    blocked = {wait.thread for wait in cycle}
    return sorted({thread for wait in cycle for thread in wait.callers} - blocked)


def _heard(evidence: Evidence, stall: Stall) -> Chain:
    """What holds up the ranks that the stall waits for."""
    if evidence.rank in stall.waits_for:
        return _cycle_with_itself(evidence, stall)
    reports = evidence.reports.since(stall.waits_for, stall.since).values()
    chains = [report.chain for report in reports if _lacks_its_half(stall, report)]
    for rank in absence.absent_ranks(evidence, stall) if stall.waits_for else ():
        if report := absence.report_in_parent(evidence, rank, stall.since):
            chains.append(report.chain)
    return max(chains, key=len, default=())


def _lacks_its_half(stall: Stall, report: Report) -> bool:
    """Of a send or a receive. If it has made that, no blocked thread of its own is in the way."""
    run = stall.run
    if run.is_receive:
        return not run.is_matched and report.n_sends == stall.n_arrived
    if run.is_in_window:  # An access has no other half.
        return False
    tags = report.wanted_tags
    return not run.is_send or (tags is not None and not any(takes(tag, run.tag) for tag in tags))


def _cycle_with_itself(evidence: Evidence, stall: Stall) -> Chain:
    """A message to this rank, whose other half the blocked thread cannot now post."""
    run, thread = stall.run, evidence.calling_thread
    has_other_half = any(
        other.is_message and other.is_send != run.is_send and takes(*sorted([other.tag, run.tag]))
        for other in evidence.engine.recent_runs()
        if other.state == native.RUN_PENDING and other.peer in (run.peer, native.ANY_PEER)
    )
    is_blocking = native.blocked_threads().get(thread) is run and not has_other_half
    return [_wait(evidence, stall, thread)] * 2 if is_blocking else ()


def _wait(evidence: Evidence, stall: Stall, thread_id: int) -> Wait:
    membership, threads = evidence.membership, threading.enumerate()
    process = membership.members[membership.rank]
    names = {
        each.ident: f"thread {each.name!r} ({each.native_id}) of {process}" for each in threads
    }
    others = [each for each in threads if each.ident != thread_id]
    callers = [each for each in others if _may_call(each)]
    return Wait(
        key=f"{membership.hash:x}/{membership.rank}/{stall.run.order}/{stall.n_moves}",
        line=f"rank {membership.rank} of {evidence.life.label} waits in {describe(stall.run)}",
        thread=names.get(thread_id, ""),
        callers=[names[each.ident] for each in callers[:_MOST_THREADS]],
        has_daemons=any(each.daemon and not _is_ours(each) for each in others),
    )


def _is_ours(thread: threading.Thread) -> bool:
    # A thread that Python did not start is a dummy, as the engine's own are.
    return thread.name.startswith((THREAD_PREFIX, "Dummy-"))


def _may_call(thread: threading.Thread) -> bool:
    """A daemon that has never made a call is taken not to, nor one that waits for another."""
    ident = thread.ident or 0
    has_calls = ident in native.CALLING_THREADS or thread.name.startswith(WORKER_PREFIX)
    is_programs = not thread.daemon and not _is_ours(thread)
    return (has_calls or is_programs) and not waits_without_limit(ident, _JOINS)
