"""What the ranks of a shrink or grow tell each other through the parent's mailbox.

That works after a failure too. The control thread feeds the agreement its notes at all times, so a
rank that is still computing is known to be alive. The child's init job feeds it time and losses.
"""

import contextlib
import functools
import time
from typing import TYPE_CHECKING, Any

from ccl.abort import POLL_INTERVAL_S, AbortFlag
from ccl.bootstrap.control.probe import known_ended
from ccl.comm.agreement import Agreement, Attempt, Limits
from ccl.comm.group import check_not_awaiting_group
from ccl.comm.notes import Note, ShrinkWish
from ccl.errors import AbortedError, Error, UsageError, name_ranks, pack_error, unpack_error
from ccl.log import logger

if TYPE_CHECKING:
    from ccl.comm.core import Core
    from ccl.comm.init_job import Muster

_LONGEST_STEP_S = 0.25  # Time for which this process was stopped is not the others' silence.
_WARN_AFTER_S = 10.0


class Survivors:
    """`peers.news` guards the agreement and the votes."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self._news = core.peers.news
        self._pending: list[Core] = []  # Children whose init may not have ended.
        self._left_out: set[int] = set()
        self._votes: dict[int, dict[int, object]] = {}  # By call, then by rank.
        core.peers.on("grow", self._on_vote)
        core.peers.on("shrink", self._on_note)
        core.abort.listen(self._excuse)

    @functools.cached_property
    def _agreement(self) -> Agreement:
        return Agreement(self._core.rank, self._core.size)

    def in_turn(self, child: "Core", muster: "Muster") -> "Muster":
        """`muster`, to run after those of earlier calls and while the parent is open."""
        core = self._core
        self._close_orphans()
        earlier = [other for other in self._pending if not other.settled.is_set()]
        self._pending = [*earlier, child]
        handles = [core.handle()]  # Dropping it would close the mailbox.

        def run(child: "Core") -> None:
            try:
                for other in earlier:
                    while not other.settled.wait(POLL_INTERVAL_S):
                        child.abort.check()
                muster(child)
            finally:
                core.family.failure_is_known |= core.abort.error is not None
                handles.clear()

        return run

    def finish(self) -> None:
        """Before closing, wait for the calls that do not block."""
        self._close_orphans()
        while self._pending:
            child = self._pending.pop()
            with contextlib.suppress(UsageError):  # Its init has not begun, and now never can.
                check_not_awaiting_group(child, "close")
                child.settled.wait()

    def _close_orphans(self) -> None:
        """An interrupt kept these from their caller, so nobody else would start or end them."""
        for child in self._pending:
            if not hasattr(child, "handle"):
                child.close()

    # ---- Growing ----

    def veto(self, number: int, error: Error) -> None:
        """Say that this rank did not get the table in the grow with that number."""
        for rank in self._core.others:
            self._core.peers.send(rank, "grow", number=number, error=pack_error(error))

    def confirm(self, number: int, child: "Core") -> None:
        """Say that it did, and raise if another did not. One that is lost or mute has no say."""
        core, peers = self._core, self._core.peers
        for rank in core.others:
            peers.send(rank, "grow", number=number, error=None)
        deadline = time.monotonic() + child.config.init_timeout
        with self._news:
            votes = self._votes.setdefault(number, {})
            while {*core.others} - {*votes, *peers.lost, *peers.left}:
                if time.monotonic() > deadline or child.family.failure_is_known:
                    break
                self._news.wait(POLL_INTERVAL_S)
            self._votes = {key: value for key, value in self._votes.items() if key > number}
        if veto := next(filter(None, votes.values()), None):
            raise unpack_error(veto)

    def _on_vote(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        with self._news:
            self._votes.setdefault(message["number"], {})[rank] = message["error"]
            self._news.notify_all()

    # ---- Shrinking ----

    def agree(self, wish: ShrinkWish, limits: Limits, abort: AbortFlag) -> Attempt:
        """Make one call, and return it once it has an outcome."""
        gone: set[int] = set()
        self._tell_of_losses(gone)
        with self._news:
            attempt = self._agreement.begin(wish, limits, self._core.abort.error is not None)
        try:
            self._attend(attempt, gone, min(_WARN_AFTER_S, limits.patience_s / 2), abort)
        finally:
            with self._news:
                rank = self._core.rank
                self._agreement.give_up(
                    AbortedError(f"rank {rank} gave up shrink: {abort.error}", [rank])
                )
                self._flush()
        if attempt.outcome and not attempt.outcome.error:
            self._left_out |= set(range(self._core.size)).difference(attempt.outcome.ranks)
        return attempt

    def _attend(self, attempt: Attempt, gone: set[int], warn_at_s: float, abort: AbortFlag) -> None:
        then = time.monotonic()
        while not attempt.outcome and not abort.error:
            self._tell_of_losses(gone)
            with self._news:
                now = time.monotonic()
                self._agreement.advance(min(now - then, _LONGEST_STEP_S))
                then = now
                self._flush()
                if attempt.outcome:
                    return
                if gone >= {*self._core.peers.lost, *self._core.peers.left}:
                    self._news.wait(POLL_INTERVAL_S)
                awaited = attempt.awaited()
            if attempt.clock_s >= warn_at_s and not attempt.outcome:
                warn_at_s *= 3
                logger.warning(
                    "rank %d of %s has waited %.1f s for %s in shrink",
                    *(self._core.rank, self._core.label, attempt.clock_s, name_ranks(awaited)),
                )

    def _tell_of_losses(self, gone: set[int]) -> None:
        """Of those that are not yet in `gone`, and add them."""
        peers, members = self._core.peers, self._core.members
        departures = peers.left
        left = {rank for rank, report in departures.items() if not report.is_presumed} - gone
        lost = {*peers.lost, *departures} - left - gone
        ended = known_ended(members[rank].contact for rank in lost)
        gone |= left | lost
        with self._news:
            for rank in left:
                self._agreement.see_off(rank)
            # The dead first, so that the silent are weighed against the right number.
            for rank in sorted(lost, key=lambda rank: members[rank].contact not in ended):
                self._agreement.lose(rank, is_dead=members[rank].contact in ended)

    def _on_note(self, rank: int, message: dict[str, Any], _: list[int]) -> None:
        with self._news:
            agreement = self._agreement
            attempt = agreement.attempt
            agreement.receive(rank, message["note"] and Note.unpack(message["note"]))
            self._flush()
            if attempt and attempt.outcome:
                self._news.notify_all()
        if agreement.banishment:
            self._core.abort.set(agreement.banishment)

    def _flush(self) -> None:
        outbox, self._agreement.outbox = self._agreement.outbox, []
        for rank, note in outbox:
            self._core.peers.send(rank, "shrink", note=note and note.pack())

    def _excuse(self, error: Error) -> None:
        """The end of a rank that was left out is no news, so `close` is not to raise it."""
        if error.ranks and self._left_out.issuperset(error.ranks):
            self._core.family.failure_is_known = True
