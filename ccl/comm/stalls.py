"""Keeps track of the runs that make no progress: asks why, warns, and in the end gives up.

The driver calls `tick`, and only after a wait has gone slow. What a stall means is judged
elsewhere:

    dead_ends   it can never end: the ranks disagree, one has left, or a link is broken
    deadlock    it is part of a cycle of waits
    overdue     who is late, in words
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ccl.comm import dead_ends, deadlock, overdue
from ccl.comm.dead_ends import Break, Breaks
from ccl.engine import _engine as native
from ccl.engine._engine import Run
from ccl.errors import Error, WaitTimeoutError
from ccl.log import logger

if TYPE_CHECKING:
    from ccl.comm.core import Core

_ASK_AFTER_S = 0.2
_MOST_ASK_INTERVAL_S = 1.0
_CYCLE_AFTER_S = 2.0  # Hearsay must have had time to go round, and stale hearsay to die out.
_WARN_AFTER_S = 30.0
_REST_PER_STALL_S = 0.0005  # Ticks are skipped, so that many idle receives cost little CPU.
_MOST_REST_S = 0.5
_LONGEST_GAP_S = 1.0  # Past this between ticks, we were stopped ourselves: nobody else is late.


@dataclasses.dataclass(eq=False, slots=True)
class Stall:
    """A run, from its latest progress on."""

    run: Run
    progress: int
    since: float
    timeout_s: float
    waits_for: Sequence[int] = ()
    """Empty for a receive from any rank."""
    n_warnings: int = 0
    cycle_is_reported: bool = False

    @property
    def number(self) -> int:
        """The collective's number; 0 for a send or a receive."""
        return 0 if self.run.call.is_message else self.run.number

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.since


class Stalls:
    """One rank's stalls. The control thread reads them, so a tick replaces the table whole."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._stalls: dict[Run, Stall] = {}
        self._breaks: Breaks = {}
        self._rest_until = self._next_ask = 0.0
        self._overlooks_receives = False

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._rest_until:
            return
        if (stopped_s := now - self._rest_until - _LONGEST_GAP_S) > 0:
            for stall in self._stalls.values():
                stall.since += stopped_s
        self._update(now)
        self._rest_until = now + min(len(self._stalls) * _REST_PER_STALL_S, _MOST_REST_S)
        stalls = list(self._stalls.values())
        leaders = _leaders(stalls)
        if error := self._find_dead_end(leaders) or self._find_timeout(stalls, now):
            self._core.abort.set(error)
            return
        for stall in leaders:
            self._warn_if_due(stall, now - stall.since)
        self._ask_around(leaders, now)

    @contextlib.contextmanager
    def overlooking_receives(self) -> Iterator[None]:
        """For `close`: a receive that it is about to cancel needs nobody, and so fails nobody."""
        self._overlooks_receives = True
        try:
            yield
        finally:
            self._overlooks_receives = False

    def close(self) -> None:
        self._stalls = {}

    # ---- For any thread ----

    def live(self) -> list[Stall]:
        """In the order of the calls."""
        return [stall for stall in self._stalls.values() if stall.run.state == native.RUN_PENDING]

    def waits_for(self) -> list[int]:
        return sorted({rank for stall in self.live() for rank in stall.waits_for})

    def longest_s(self) -> float | None:
        return max((stall.age_s for stall in self.live()), default=None)

    # ---- The steps of a tick ----

    def _update(self, now: float) -> None:
        engine = self._core.engine
        ports = engine.blocked_ports()
        self._breaks = {
            (peer, lane): Break(self._breaks.get((peer, lane), (now,))[0], cannot_read)
            for peer, lane, cannot_read, cannot_write in ports
            if cannot_read or cannot_write
        }
        blocking_ranks = sorted({peer for peer, lane, *_ in ports if lane != native.MESSAGE_LANE})
        runs = [run for run in engine.runs(False) if run.state == native.RUN_PENDING]
        if self._overlooks_receives:
            runs = [run for run in runs if not run.call.is_receive]
        # Collectives behind a held one wait for a stream of this rank's, and for no peer.
        is_held = next((run.held for run in runs if not run.call.is_message), False)
        stalls = {}
        for run in runs:
            if run.call.is_message:
                peers = () if run.peer == native.ANY_PEER else (run.peer,)
                stalls[run] = self._stall_of(run, run.done_bytes, peers, now)
            elif not is_held:
                stalls[run] = self._stall_of(run, engine.n_collective_moves, blocking_ranks, now)
        self._stalls = stalls

    def _stall_of(self, run: Run, progress: int, waits_for: Sequence[int], now: float) -> Stall:
        stall = self._stalls.get(run)
        if stall is None or stall.progress != progress:
            stall = Stall(run, progress, now, run.timeout_s or self._core.config.timeout)
        stall.waits_for = waits_for
        return stall

    def _find_dead_end(self, leaders: list[Stall]) -> Error | None:
        errors = (dead_ends.find(self._core, stall, self._breaks) for stall in leaders)
        return next(filter(None, errors), None)

    def _find_timeout(self, stalls: list[Stall], now: float) -> Error | None:
        stall = next((stall for stall in stalls if now - stall.since >= stall.timeout_s), None)
        if stall is None:
            return None
        # A queued collective has its own timeout, but waits for whatever the first one does.
        cause = next(each for each in stalls if each.number) if stall.number else stall
        advice = f"To wait longer, raise timeout= (now {stall.timeout_s:g} s)."
        return WaitTimeoutError(*overdue.explain(self._core, cause, advice))

    def _warn_if_due(self, stall: Stall, age_s: float) -> None:
        if stall.timeout_s == math.inf:
            return
        core = self._core
        is_due = age_s >= min(_WARN_AFTER_S, stall.timeout_s / 2) * 2**stall.n_warnings
        may_find_cycle = age_s >= _CYCLE_AFTER_S and not stall.cycle_is_reported
        has_new_cycle = may_find_cycle and bool(deadlock.cycle_behind(core, stall))
        if is_due or has_new_cycle:
            stall.n_warnings += is_due
            stall.cycle_is_reported |= has_new_cycle
            text, _ = overdue.explain(core, stall)
            if not core.abort.error:  # A failure cuts the survey short, and says more.
                logger.warning("%s\nIt gives up after %g s.", text, stall.timeout_s)

    def _ask_around(self, leaders: list[Stall], now: float) -> None:
        slow = [stall for stall in leaders if now - stall.since >= _ASK_AFTER_S]
        if not slow or now < self._next_ask:
            return
        core = self._core
        youngest_s = now - max(stall.since for stall in slow)
        self._next_ask = now + min(max(_ASK_AFTER_S, youngest_s / 8), _MOST_ASK_INTERVAL_S)
        # A rank is asked one question at a time, and the one about a collective says the most.
        for stall in sorted(slow, key=lambda stall: not stall.number):
            core.reports.ask(dead_ends.witnesses(core, stall), stall.number)
            if not stall.waits_for:
                for rank in core.others:
                    core.peers.watch(rank)


def _leaders(stalls: list[Stall]) -> list[Stall]:
    """The first collective, and the first send to and receive from each rank.

    What holds up one of these holds up those behind it, so only they are looked into.
    """
    firsts: dict[object, Stall] = {}
    for stall in stalls:
        firsts.setdefault(None if stall.number else (stall.run.peer, stall.run.call.is_send), stall)
    return list(firsts.values())
