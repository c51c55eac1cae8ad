"""What the ranks of a shrink tell each other through the parent's mailbox.

That works after a failure too. The control thread feeds the agreement its notes at all times, so a
rank that is still computing is known to be alive. The child's init job feeds it time and losses.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ccl.abort import AbortFlag
from ccl.bootstrap.control.probe import known_ended
from ccl.comm.control.agreement import Agreement, Attempt, Limits
from ccl.comm.control.notes import Note, ShrinkRequest
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.errors import AbortedError, Error, name_ranks
from ccl.log import logger
from ccl.threads import POLL_INTERVAL_S

_LONGEST_STEP_S = 0.25  # Time for which this process was stopped is not the others' silence.
_WARN_AFTER_S = 10.0


class _Abandoned(NamedTuple):
    """A call that was aborted."""

    request: ShrinkRequest
    limits: Limits
    error: Error
    is_current: Callable[[], bool]
    told: set[int]


class Survivors:
    """Its lock guards the agreement."""

    _abandoned: _Abandoned | None = None

    def __init__(self, membership: Membership, life: Lifecycle, peers: Peers) -> None:
        self._membership, self._rank, self._life = membership, membership.rank, life
        self._abort, self._peers, self._lock = life.abort, peers, threading.RLock()
        self._left_out: set[int] = set()
        peers.on("shrink", self._on_note)

    @functools.cached_property
    def _agreement(self) -> Agreement:
        return Agreement(self._rank, self._membership.size)

    def close(self) -> None:
        self._abort.forget(self._excuse)

    def agree(
        self,
        request: ShrinkRequest,
        limits: Limits,
        abort: AbortFlag,
        is_current: Callable[[], bool],
    ) -> Attempt:
        """Make one call, and return it once it has an outcome.

        If it is aborted, ranks that call later hear of that too, for as long as it `is_current`.
        """
        rank, gone = self._rank, set[int]()
        self._abort.listen(self._excuse)
        self._tell_of_losses(gone)
        with self._lock:
            if self._agreement.attempt:  # It was aborted while it waited for its turn.
                abort.check()
            self._abandoned = None
            attempt = self._agreement.begin(request, limits, self._abort.error is not None)
        try:
            self._attend(attempt, gone, min(_WARN_AFTER_S, limits.patience_s / 2), abort)
        finally:
            with self._lock:
                if not attempt.outcome:
                    error = AbortedError(f"rank {rank} gave up shrink: {abort.error}", [rank])
                    self._abandoned = _Abandoned(
                        request, limits, error, is_current, {*attempt.notes}
                    )
                    self._agreement.give_up(error)
                self._flush()
        if attempt.outcome and not attempt.outcome.error:
            self._left_out |= set(range(self._membership.size)).difference(attempt.outcome.ranks)
        return attempt

    def _attend(self, attempt: Attempt, gone: set[int], warn_at_s: float, abort: AbortFlag) -> None:
        then, peers = time.monotonic(), self._peers
        while not attempt.outcome and not abort.error:
            self._tell_of_losses(gone)
            with self._lock:
                now = time.monotonic()
                self._agreement.advance(min(now - then, _LONGEST_STEP_S))
                then = now
                self._flush()
                awaited = attempt.awaited()
            peers.news.wait_until(
                lambda: attempt.outcome or {*peers.lost, *peers.left} - gone, POLL_INTERVAL_S
            )
            if attempt.clock_s >= warn_at_s and not attempt.outcome:
                warn_at_s *= 3
                logger.warning(
                    "rank %d of %s has waited %.1f s for %s in shrink",
                    *(self._rank, self._life.label, attempt.clock_s, name_ranks(awaited)),
                )

    def _tell_of_losses(self, gone: set[int]) -> None:
        """Of those that are not yet in `gone`, and add them."""
        peers, members = self._peers, self._membership.members
        departures = peers.left
        left = {rank for rank, report in departures.items() if not report.is_presumed} - gone
        lost = {*peers.lost, *departures} - left - gone
        ended = known_ended(members[rank].contact for rank in lost)
        gone |= left | lost
        with self._lock:
            for rank in left:
                self._agreement.see_off(rank)
            # The dead first, so that the silent are weighed against the right number.
            for rank in sorted(lost, key=lambda rank: members[rank].contact not in ended):
                self._agreement.lose(rank, is_dead=members[rank].contact in ended)

    def _on_note(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        with self._lock:
            agreement = self._agreement
            attempt = agreement.attempt
            note = message["note"] and Note.unpack(message["note"])
            agreement.receive(rank, note)
            if note and not note.outcome:
                self._abandon_again(rank)
            self._flush()
        if attempt and attempt.outcome:
            self._peers.news.announce()
        if agreement.banishment:
            self._abort.set(agreement.banishment)

    def _abandon_again(self, rank: int) -> None:
        """Calls are paired by who is in one, so a rank that comes late is shown ours once more."""
        if (call := self._abandoned) and rank not in call.told and call.is_current():
            attempt = self._agreement.begin(
                call.request, call.limits, self._abort.error is not None
            )
            self._agreement.give_up(call.error)
            call.told.update(callers := {rank, *attempt.notes})
            outbox = self._agreement.outbox  # The others might take it for a call of their time.
            self._agreement.outbox = [
                (to, note) for to, note in outbox if to in callers or not note
            ]

    def _flush(self) -> None:
        outbox, self._agreement.outbox = self._agreement.outbox, []
        for rank, note in outbox:
            self._peers.send(rank, "shrink", note=note and note.pack())

    def _excuse(self, error: Error) -> None:
        """The end of a rank that was left out is no news, so `close` is not to raise it."""
        if error.ranks and self._left_out.issuperset(error.ranks):
            self._life.fate.is_known = True
