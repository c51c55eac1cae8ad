"""Keeps track of the runs that make no progress: asks why, warns, and in the end gives up.

It gets a tick only while a run is slow, and a tick costs the same however many are pending. What a
stall means is judged elsewhere:

    unfinishable   it can never end: the ranks disagree, one has left, or a link is broken
    deadlock       it is part of a cycle of waits
    absence        a member has not made the communicator
    overdue        who is late, in words
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from ccl.comm.diagnosis import absence, deadlock, overdue, unfinishable
from ccl.comm.diagnosis.evidence import Evidence
from ccl.comm.diagnosis.stalls import Stall, queue_of
from ccl.comm.diagnosis.unfinishable import Break, Breaks
from ccl.engine import _engine as native
from ccl.engine._engine import Run
from ccl.errors import Error, WaitTimeoutError
from ccl.log import logger

_ASK_AFTER_S = 0.2
_MOST_ASK_INTERVAL_S = 1.0
_CYCLE_AFTER_S = 2.0  # Chains of waits must have had time to go round, and stale ones to die out.
_WARN_AFTER_S = 30.0
_LONGEST_GAP_S = 1.0  # Past this between ticks, we were stopped ourselves: nobody else is late.

Queue = tuple[Run, int, float, bool, int]
"""Its first run, its moves, its shortest timeout, and a Stall's `has_begun` and `n_arrived`."""
BlockedPort = tuple[int, int, bool, bool, bool]
"""Peer, channel, whether reading and writing are broken, and whether a write is what waits."""


class Watchdog:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._breaks: Breaks = {}
        self._last_tick = self._next_ask = 0.0
        self._overlooks_receives = False

    def tick(self, queues: Sequence[Queue], blocked_ports: Sequence[BlockedPort]) -> None:
        now, evidence = time.monotonic(), self._evidence
        if (stopped_s := now - self._last_tick - _LONGEST_GAP_S) > 0:
            for stall in evidence.stalls.table.values():
                stall.since += stopped_s
        self._last_tick = now
        evidence.links.ask_for_room(
            (peer, channel) for peer, channel, *_, writes in blocked_ports if writes
        )
        timed_stalls = self._update(queues, blocked_ports, now)
        stalls = sorted(timed_stalls, key=lambda stall: stall.run.order)
        if error := self._find_unfinishable(stalls) or self._find_timeout(timed_stalls, now):
            evidence.life.abort.set(error)
            return
        for stall in stalls:
            self._warn_if_due(stall, now - stall.since, timed_stalls[stall])
        self._ask_around(stalls, now)

    @contextlib.contextmanager
    def overlooking_receives(self) -> Iterator[None]:
        """For `close`: a receive that it is about to cancel needs nobody, and so fails nobody."""
        self._overlooks_receives = True
        try:
            yield
        finally:
            self._overlooks_receives = False

    def _update(
        self, queues: Sequence[Queue], ports: Sequence[BlockedPort], now: float
    ) -> dict[Stall, float]:
        """The stalls, each with the shortest timeout in its queue."""
        self._breaks = {
            (peer, channel): Break(self._breaks.get((peer, channel), (now,))[0], cannot_read)
            for peer, channel, cannot_read, cannot_write, _ in ports
            if cannot_read or cannot_write
        }
        blocking_ranks = sorted(
            {peer for peer, channel, *_ in ports if channel > native.P2P_CHANNEL}
        )
        known, timed_stalls = self._evidence.stalls.table, {}
        for run, n_moves, shortest_timeout_s, has_begun, n_arrived in queues:
            # A collective that is held waits for a stream of this rank's, and for no peer.
            if run.is_held or (run.is_receive and self._overlooks_receives):
                continue
            stall = known.get(queue_of(run))
            if stall is None or stall.run is not run or stall.n_moves != n_moves:
                stall = Stall(run, n_moves, now)
            peer = run.sender if run.is_receive else run.peer
            peers = () if peer == native.ANY_PEER else (peer,)
            stall.waits_for = peers if run.is_message else blocking_ranks
            stall.has_begun, stall.n_arrived = has_begun, n_arrived
            timed_stalls[stall] = shortest_timeout_s
        self._evidence.stalls.table = {queue_of(stall.run): stall for stall in timed_stalls}
        return timed_stalls

    def _find_unfinishable(self, stalls: list[Stall]) -> Error | None:
        lingering: dict[object, Error] = {}
        for stall in stalls:
            error = unfinishable.find(self._evidence, stall, self._breaks)
            if error and self._still_stands(stall):
                if not unfinishable.may_linger(self._evidence, stall):
                    return error
                lingering[queue_of(stall.run)] = error
        return unfinishable.awaited_in_vain(self._evidence, lingering) if lingering else None

    def _find_timeout(self, timed_stalls: dict[Stall, float], now: float) -> Error | None:
        evidence, default_s = self._evidence, self._evidence.life.config.timeout
        for stall, shortest_timeout_s in timed_stalls.items():
            if absence.awaits_members(evidence, stall) and stall.run.timeout_s == default_s:
                if error := absence.find_timeout(evidence, stall):
                    return error
            elif now - stall.since >= shortest_timeout_s and (
                run := evidence.engine.find_overdue(stall.run, now - stall.since)
            ):
                advice = f"To wait longer, raise timeout= (now {run.timeout_s:g} s)."
                cause = evidence.stalls.behind(run)
                if cause is None:
                    continue
                error = WaitTimeoutError(*overdue.explain(evidence, cause, advice))
                if run.state == native.RUN_PENDING:
                    return error
        return None

    def _still_stands(self, stall: Stall) -> bool:
        """Runs go on during a tick, and `close` may have begun."""
        run = stall.run
        return run.state == native.RUN_PENDING and not (run.is_receive and self._overlooks_receives)

    def _warn_if_due(self, stall: Stall, age_s: float, shortest_timeout_s: float) -> None:
        evidence, timeout_s = self._evidence, stall.run.timeout_s
        if timeout_s == math.inf:  # A run behind it may have one.
            timeout_s = shortest_timeout_s
        if timeout_s == math.inf:
            self._fail_on_deadlock(stall, age_s)
            return
        is_due = age_s >= min(_WARN_AFTER_S, timeout_s / 2) * 2**stall.n_warnings
        may_find_cycle = age_s >= _CYCLE_AFTER_S and not stall.cycle_is_reported
        has_new_cycle = may_find_cycle and deadlock.is_certain(
            deadlock.cycle_behind(evidence, stall)
        )
        if is_due or has_new_cycle:
            stall.n_warnings += is_due
            stall.cycle_is_reported |= has_new_cycle
            text, _ = overdue.explain(evidence, stall)
            if self._still_stands(stall) and not evidence.life.abort.error:  # A failure says more.
                logger.warning("%s\nIt gives up after %g s.", text, timeout_s)

    def _fail_on_deadlock(self, stall: Stall, age_s: float) -> None:
        """For a wait that no timeout will end. A daemon thread still might, so it only warns."""
        evidence = self._evidence
        if not evidence.life.follows_mpi or age_s < _CYCLE_AFTER_S or stall.cycle_is_reported:
            return
        if not deadlock.is_certain(cycle := deadlock.cycle_behind(evidence, stall)):
            return
        text, late = overdue.explain(evidence, stall)  # It asks again.
        if not self._still_stands(stall) or deadlock.cycle_behind(evidence, stall) != cycle:
            return
        stall.cycle_is_reported = True
        if any(wait.has_daemons for wait in cycle):
            logger.warning("%s", text)
        else:
            evidence.life.abort.set(WaitTimeoutError(text, late))

    def _ask_around(self, stalls: list[Stall], now: float) -> None:
        slow = [stall for stall in stalls if now - stall.since >= _ASK_AFTER_S]
        if not slow or now < self._next_ask:
            return
        evidence = self._evidence
        youngest_s = now - max(stall.since for stall in slow)
        self._next_ask = now + min(max(_ASK_AFTER_S, youngest_s / 8), _MOST_ASK_INTERVAL_S)
        among_others = deadlock.stall_awaited_with_others(evidence)
        # A rank is asked one question at a time, and the one about a collective says the most.
        for stall in sorted(slow, key=lambda stall: not stall.number):
            evidence.reports.ask(unfinishable.witnesses(evidence, stall), stall.number)
            absence.ask_parent(evidence, absence.absent_ranks(evidence, stall))
            if not stall.waits_for:
                for rank in evidence.membership.others:
                    evidence.peers.watch(rank)
            is_for_any = stall is among_others or not (stall.waits_for or stall.number)
            if is_for_any and now - stall.since >= _CYCLE_AFTER_S / 2:
                deadlock.follow_any_source(evidence, stall, now)
