"""Watches the runs that make no progress: asks why, warns, and in the end gives up.

All of this runs on the driver, once a tick, and only after a wait has gone slow.

Deadlocks are found by hearsay. A rank that is asked why it is late answers with the wait that holds
up its thread, followed by what it has heard from the rank that it waits for. A chain of waits that
comes back to one of its own is a cycle.
"""

import dataclasses
import math
import time
from typing import TYPE_CHECKING

from ccl.comm import mismatch
from ccl.comm.call import describe
from ccl.comm.reports import Chain, Report
from ccl.engine import _engine as native
from ccl.engine._engine import Run
from ccl.errors import Error, TransportError, WaitTimeoutError, name_ranks
from ccl.log import logger

if TYPE_CHECKING:
    from ccl.comm.core import Core

_ASK_AFTER_S = 0.2
_MOST_ASK_INTERVAL_S = 1.0
_CYCLE_AFTER_S = 2.0
_WARN_AFTER_S = 30.0
_SURVEY_S = 0.5
_CLOSING_GRACE_S = 1.0  # A closing rank may yet be finishing what we wait for.
_BROKEN_GRACE_S = 3.0  # A link breaks a moment before the control plane says why.
_MOST_LINES = 8
_LONGEST_CHAIN = 64


@dataclasses.dataclass
class _Stall:
    run: Run
    progress: int
    since: float
    timeout_s: float
    warn_after_s: float
    waits_for: list[int] = dataclasses.field(default_factory=list)
    chain: Chain = ()
    cycle_is_reported: bool = False

    @property
    def number(self) -> int:
        return 0 if self.run.call.is_message else self.run.number


class Stalls:
    """One rank's slow runs. The control thread reads them, so a tick replaces the table whole."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._stalls: dict[Run, _Stall] = {}
        self._broken_since: dict[tuple[int, int], float] = {}
        self._next_ask = 0.0

    def tick(self) -> None:
        now = time.monotonic()
        ports = self._core.engine.blocked_ports()
        broken = {
            (peer, lane): reading for peer, lane, reading, writing in ports if reading or writing
        }
        self._broken_since = {key: self._broken_since.get(key, now) for key in broken}
        self._update(now, sorted({port[0] for port in ports if port[1] != native.MESSAGE_LANE}))
        head = self._head()
        for stall in self._stalls.values():
            if stall.since == now:
                continue
            # A queued collective waits for whatever the first one does, but by its own clock.
            cause = stall if stall.run.call.is_message or not head else head
            error = self._find_fault(stall, now, broken) if cause is stall else None
            if error := error or self._check_clock(stall, cause, now - stall.since):
                self._core.abort.set(error)
                return
        self._ask_around(now)

    def close(self) -> None:
        self._stalls = {}

    # ---- For the control thread ----

    def waits_for(self) -> list[int]:
        return sorted({rank for stall in self._live() for rank in stall.waits_for})

    def longest_s(self) -> float | None:
        return max((time.monotonic() - stall.since for stall in self._live()), default=None)

    def chain_behind(self, number: int) -> Chain:
        """What holds up this rank's part in that collective."""
        return next((stall.chain for stall in self._live() if 0 < stall.number <= number), ())

    def chain_of(self, thread: int) -> Chain:
        """The wait that holds up the thread, and what holds that up."""
        core, stalls = self._core, [s for s in self._live() if s.run.waiting_thread == thread]
        if not stalls:
            return ()
        stall = max(stalls, key=lambda stall: len(stall.chain))
        key = f"{core.hash:x}/{core.rank}/{stall.run.order}"
        line = f"rank {core.rank} of {core.label} waits in {describe(stall.run)}"
        keys = [each[0] for each in stall.chain]
        end = keys.index(key) + 1 if key in keys else _LONGEST_CHAIN
        return [(key, line), *stall.chain[:end]]

    def _live(self) -> list[_Stall]:
        return [stall for stall in self._stalls.values() if stall.run.state == native.RUN_PENDING]

    # ---- Keeping track ----

    def _update(self, now: float, blocking_ranks: list[int]) -> None:
        core, stalls = self._core, {}
        runs = [run for run in core.engine.runs(False) if run.state == native.RUN_PENDING]
        is_held = next((run.held for run in runs if not run.call.is_message), False)
        for run in runs:
            if run.call.is_message:
                progress = run.done_bytes
            elif is_held:
                continue  # It waits for a stream of this rank's, not for a peer.
            else:
                progress = core.engine.n_collective_moves
            stall = self._stalls.get(run)
            if stall is None or stall.progress != progress:
                timeout_s = run.timeout_s or core.config.timeout
                warn_after_s = (
                    min(_WARN_AFTER_S, timeout_s / 2) if timeout_s < math.inf else math.inf
                )
                stall = _Stall(run, progress, now, timeout_s, warn_after_s)
            if not run.call.is_message:
                stall.waits_for = blocking_ranks
            elif run.peer != native.ANY_PEER:
                stall.waits_for = [run.peer]
            stalls[run] = stall
        self._stalls = stalls

    def _head(self) -> _Stall | None:
        return next((stall for stall in self._stalls.values() if stall.number), None)

    def _others(self) -> list[int]:
        return [rank for rank in range(self._core.size) if rank != self._core.rank]

    def _ask_around(self, now: float) -> None:
        slow = [stall for stall in self._stalls.values() if now - stall.since >= _ASK_AFTER_S]
        if not slow or now < self._next_ask:
            return
        core, head = self._core, self._head()
        youngest_s = now - max(stall.since for stall in slow)
        self._next_ask = now + min(max(_ASK_AFTER_S, youngest_s / 8), _MOST_ASK_INTERVAL_S)
        if head in slow and head:
            core.reports.ask([*head.waits_for, core.topology.predecessor(core.rank)], head.number)
        for stall in slow:
            if not stall.number:
                core.reports.ask(stall.waits_for, 0)
                for rank in () if stall.waits_for else self._others():
                    core.peers.watch(rank)

    # ---- Faults that need no clock ----

    def _find_fault(
        self, stall: _Stall, now: float, broken: dict[tuple[int, int], bool]
    ) -> Error | None:
        core, number = self._core, stall.number
        ranks = {
            *stall.waits_for,
            *([core.topology.predecessor(core.rank), *core.peers.left] * bool(number)),
        }
        reports = {rank: r for rank in ranks if (r := core.reports.of(rank, stall.since))}
        if core.rank in ranks and not number:
            stall.chain = self.chain_of(core.engine.last_thread)  # A message to ourselves.
        else:
            stall.chain = max(
                (reports[r].chain for r in stall.waits_for if r in reports), key=len, default=()
            )
        for rank, report in sorted(reports.items()):
            if number and mismatch.first_difference(core, [report]):
                return mismatch.explain_collective(core, number, rank)
        for rank, report in sorted(reports.items()):
            if self._will_never_come(stall, rank, report, now, broken):
                return core.peers.departure(rank, f"waited in {describe(stall.run)}", report)
        if not number and not stall.waits_for and core.size > 1:
            others = self._others()
            if all(self._has_said_all(rank, broken) for rank in others):
                error = core.peers.departure(others[-1], f"waited in {describe(stall.run)}")
                return type(error)(f"every other rank has left. Of them, {error}", others)
        return self._broken_link(stall, now)

    def _will_never_come(
        self,
        stall: _Stall,
        rank: int,
        report: Report,
        now: float,
        broken: dict[tuple[int, int], bool],
    ) -> bool:
        has_left = rank in self._core.peers.left
        is_leaving = report.is_closing and now - stall.since > _CLOSING_GRACE_S
        if stall.number:
            return (has_left or is_leaving) and report.n_collectives < stall.number
        # A closing rank has cancelled its receives, but still finishes its sends.
        is_unwanted = stall.run.call.is_send and is_leaving and not stall.run.done_bytes
        return self._has_said_all(rank, broken) or (is_unwanted and not has_left)

    def _has_said_all(self, rank: int, broken: dict[tuple[int, int], bool]) -> bool:
        """Whether the rank has left, and all that it sent us has been read."""
        core, key = self._core, (rank, native.MESSAGE_LANE)
        return rank in core.peers.left and (broken.get(key, False) or core.links.is_gone(*key))

    def _broken_link(self, stall: _Stall, now: float) -> Error | None:
        core = self._core
        for (peer, lane), since in self._broken_since.items():
            is_needed = (lane == native.MESSAGE_LANE) == (
                not stall.number
            ) and peer in stall.waits_for
            if is_needed and now - max(since, stall.since) > _BROKEN_GRACE_S:
                link = core.links.open[peer, lane]
                cause = repr(link.native.error) if link.native.error else "closed at the other end"
                return TransportError(
                    f"rank {core.rank}'s link to rank {peer} ({core.members[peer]}) by transport "
                    f"{link.transport!r} broke in {describe(stall.run)}: {cause}. Check the "
                    "network between them, or try another transport",
                    [peer],
                )
        return None

    # ---- Warnings and timeouts ----

    def _check_clock(self, stall: _Stall, cause: _Stall, waited_s: float) -> Error | None:
        if waited_s >= stall.timeout_s:
            text, late = self._explain(cause, waited_s)
            return WaitTimeoutError(
                f"{text}\nIf that is only slow, raise timeout= (now {stall.timeout_s:g} s).", late
            )
        if cause is not stall or stall.timeout_s == math.inf:
            return None
        if waited_s >= stall.warn_after_s:
            stall.warn_after_s *= 2
            text, _ = self._explain(stall, waited_s)
            logger.warning("%s\nIt will give up after %g s.", text, stall.timeout_s)
        elif waited_s >= _CYCLE_AFTER_S and not stall.cycle_is_reported and _cycle(stall.chain):
            stall.cycle_is_reported = True
            logger.warning("%s", self._explain(stall, waited_s)[0])
        return None

    def _explain(self, stall: _Stall, waited_s: float) -> tuple[str, list[int]]:
        core, number = self._core, stall.number
        suspects = stall.waits_for or self._others() or [core.rank]
        reports = core.reports.survey(suspects, number, _SURVEY_S, everybody=bool(number))
        late = suspects
        if number:
            # A rank that said earlier that it had come is blamed only if nobody else can be.
            known = {rank: report or core.reports.of(rank) for rank, report in reports.items()}
            absent = [rank for rank, r in known.items() if not r or r.n_collectives < number]
            late = absent or [rank for rank, report in reports.items() if not report] or suspects
        lines = [
            f"rank {core.rank} of {core.label} has waited {waited_s:.1f} s for {name_ranks(late)} "
            f"in {describe(stall.run)}",
            *(self._whereabouts(rank, reports.get(rank), number) for rank in late[:_MOST_LINES]),
        ]
        if cycle := _cycle(stall.chain):
            lines.append("This is a deadlock. In this cycle, each waits for the next:")
            lines += [f"  {line}" for line in cycle]
            lines.append("Make the calls in one order everywhere, or use async_op or ccl.group().")
        return "\n  ".join(lines), late

    def _whereabouts(self, rank: int, report: Report | None, number: int) -> str:
        core = self._core
        who = f"rank {rank} ({core.members[rank]})"
        if rank == core.rank:
            return f"{who} is this rank: a message to itself needs async_op or a group"
        if report is None:
            earlier = core.reports.of(rank)
            done = [r for r in core.engine.runs(True) if r.state == native.RUN_DONE]
            shared = [r for r in done if not r.call.is_message or r.peer == rank]
            last = describe(max(shared, key=lambda run: run.order)) if shared else "init"
            if earlier and earlier.n_collectives >= number > 0:
                last = earlier.last_call
            return (
                f"{who} does not answer, so it is stopped or holds the GIL; "
                f"the last call that it is known to share is {last}"
            )
        if report.is_waiting:
            return f"{who} is in {report.last_call}"
        return f"{who} is outside any call; its last was {report.last_call or 'init'}"


def _cycle(chain: Chain) -> list[str]:
    keys = [key for key, _ in chain]
    for end, key in enumerate(keys):
        if (start := keys.index(key)) < end:
            return [line for _, line in chain[start:end]]
    return []
