"""What the ranks of a shrink tell each other through the parent's mailbox.

That works after a failure too. The control thread feeds the agreement its notes at all times, so a
rank that is still computing is known to be alive. It also keeps the agreement's clock, which
therefore stands still while that thread is behind with its messages. The child's init job feeds
the agreement losses.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from ccl.abort import AbortFlag
from ccl.bootstrap.control.probe import known_ended
from ccl.comm.control.agreement import Agreement
from ccl.comm.control.attempt import Attempt, Limits
from ccl.comm.control.masks import Mask, everybody, mask_of, ranks_in
from ccl.comm.control.notes import (
    ShrinkRequest,
    pack_outcome,
    pack_word,
    unpack_outcome,
    unpack_word,
)
from ccl.comm.control.peers import Peers
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.table import Membership
from ccl.errors import AbortedError, Error, name_ranks
from ccl.log import logger

_TICKS_PER_BEAT = 4
_WARN_AFTER_S = 10.0


class Survivors:
    """Its lock guards the agreement."""

    def __init__(self, membership: Membership, life: Lifecycle, peers: Peers) -> None:
        self._membership, self._rank, self._life = membership, membership.rank, life
        self._abort, self._peers, self._lock = life.abort, peers, threading.RLock()
        self._left_out: Mask = 0
        self._is_current: Callable[[], bool] = lambda: False
        peers.on("shrink", self._on_word)

    @functools.cached_property
    def _agreement(self) -> Agreement:
        return Agreement(self._rank, self._membership.size)

    def outcomes(self) -> list[Any]:
        """For the farewell."""
        with self._lock:
            agreement = vars(self).get("_agreement")
            return [*map(pack_outcome, agreement.outcomes)] if agreement else []

    def close(self) -> None:
        self._abort.forget(self._ignore_if_left_out)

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
        self._abort.listen(self._ignore_if_left_out)
        abort.listen(self._wake)
        self._tell_of_losses(gone)
        with self._lock:
            if self._agreement.attempt:  # It was aborted while it waited for its turn.
                abort.check()
            self._is_current = lambda: True
            attempt = self._agreement.begin(request, limits, self._abort.error is not None)
            self._flush()
        try:
            self._tick_later(attempt)
            self._await_outcome(attempt, gone, min(_WARN_AFTER_S, limits.patience_s / 2), abort)
        finally:
            abort.forget(self._wake)
            with self._lock:
                # Whoever comes long after a minority has failed is trying again, as this rank may.
                until = time.monotonic() + limits.silence_s
                self._is_current = lambda: time.monotonic() < until
                if not attempt.outcome:
                    self._is_current = is_current
                    text = f"rank {rank} gave up shrink: {abort.error}"
                    self._agreement.give_up(AbortedError(text, [rank]))
                self._flush()
        if attempt.outcome and not attempt.outcome.error:
            self._left_out |= everybody(self._membership.size) ^ attempt.outcome.calls.ranks
        return attempt

    def _await_outcome(
        self, attempt: Attempt, gone: set[int], warn_at_s: float, abort: AbortFlag
    ) -> None:
        peers = self._peers
        while not attempt.outcome and not abort.error:
            peers.news.wait_until(
                lambda: attempt.outcome or abort.error or {*peers.lost, *peers.left} - gone,
                attempt.limits.beat_s,
                is_announced=True,
            )
            if not attempt.outcome:
                self._tell_of_losses(gone)
            with self._lock:
                is_due = attempt.clock_s >= warn_at_s and not attempt.outcome
                awaited = ranks_in(attempt.awaited()) if is_due else None
            if awaited:
                warn_at_s *= 3
                logger.warning(
                    "rank %d of %s has waited %.1f s for %s in shrink",
                    *(self._rank, self._life.label, attempt.clock_s, name_ranks(awaited)),
                )

    def _tick_later(self, attempt: Attempt) -> None:
        then, tick_s = time.monotonic(), attempt.limits.beat_s / _TICKS_PER_BEAT

        def tick() -> None:
            with self._lock:
                if attempt.outcome:
                    return
                # Time for which this process was stopped, or short of a core, is nobody's silence.
                self._agreement.advance(min(time.monotonic() - then, 1.25 * tick_s))
                self._flush()
            self._tick_later(attempt)
            self._announce(attempt)

        self._peers.mailbox.call_later(tick_s, tick)

    def _tell_of_losses(self, gone: set[int]) -> None:
        """Of those that are not yet in `gone`, and add them."""
        peers, members = self._peers, self._membership.members
        departures = peers.left
        left = {rank for rank, report in departures.items() if not report.is_presumed} - gone
        lost = {*peers.lost, *departures} - left - gone
        ended = known_ended(members[rank].contact for rank in lost)
        gone |= left | lost
        with self._lock:
            # Those that know of an outcome first, and then the dead, so that the silent are weighed
            # against the right number.
            for rank in sorted(left, key=lambda rank: not departures[rank].shrinks):
                self._agreement.see_off(rank, [*map(unpack_outcome, departures[rank].shrinks)])
            for rank in sorted(lost, key=lambda rank: members[rank].contact not in ended):
                self._agreement.lose(rank, is_dead=members[rank].contact in ended)
            self._flush()

    def _on_word(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        with self._lock:
            agreement = self._agreement
            attempt = agreement.attempt
            if agreement.abandoned and not self._is_current():
                agreement.abandoned = None
            agreement.receive(rank, unpack_word(message["word"]))
            self._flush()
        self._announce(attempt)

    def _announce(self, attempt: Attempt | None) -> None:
        if attempt and attempt.outcome:
            self._peers.news.announce()
        if self._agreement.left_out_error:
            self._abort.set(self._agreement.left_out_error)

    def _wake(self, _: Error) -> None:
        self._peers.news.announce()

    def _flush(self) -> None:
        outbox, self._agreement.outbox = self._agreement.outbox, []
        for rank, word in outbox:
            self._peers.send(rank, "shrink", word=pack_word(word))

    def _ignore_if_left_out(self, error: Error) -> None:
        """The end of a rank that was left out is no news, so `close` is not to raise it."""
        if error.ranks and not mask_of(error.ranks) & ~self._left_out:
            self._life.fate.is_known = True
