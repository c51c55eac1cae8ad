"""One rank's part in all the shrinks of one communicator. No I/O, no clock and no threads.

attempt.py has the agreement of one call. This tells calls apart, says who is told what and when,
and keeps what outlasts a call. An outcome goes to a rank's neighbours only. So a rank repeats its
latest ones to any other before it says anything else to it, in its farewell too.
"""

import collections
from typing import NamedTuple

from ccl.comm.control.attempt import Attempt, Limits
from ccl.comm.control.masks import Mask, everybody, has, mask_of, ranks_in
from ccl.comm.control.notes import Calls, Ending, Losses, Note, Outcome, ShrinkRequest, Word
from ccl.comm.control.tree import FANOUT
from ccl.errors import AbortedError, Error, RankLostError, name_ranks

_N_KEPT_OUTCOMES = 4


class _Kept(NamedTuple):
    outcome: Outcome
    told: set[int]


class _Abandoned(NamedTuple):
    """A call that this rank has ended alone, and the ranks that know."""

    request: ShrinkRequest
    error: Error
    told: Mask


class Agreement:
    """It makes one call at a time."""

    def __init__(self, rank: int, size: int, fanout: int = FANOUT) -> None:
        self.outbox: list[tuple[int, Word]] = []
        """To be sent and cleared."""
        self.attempt: Attempt | None = None
        """The call that is under way."""
        self.left_out_error: RankLostError | None = None
        """Set once others have gone on without this rank for good."""
        self.abandoned: _Abandoned | None = None
        """Ranks that call later are shown it, until this is cleared."""
        self._rank, self._size, self._fanout = rank, size, fanout
        self._dead: Mask = 0
        self._silent: Mask = 0  # For good, unlike an attempt's suspicions.
        self._went_on: Mask = 0  # In some shrink without this rank.
        self._is_in_doubt = False  # A call failed after accepting, so it may have been decided.
        self._ticket = 0
        self._failed_tickets: set[int] = set()
        self._calling: dict[int, Note] = {}
        self._spent: dict[int, int] = {}  # The ticket of a neighbour's latest call that is over.
        self._kept: collections.deque[_Kept] = collections.deque(maxlen=_N_KEPT_OUTCOMES)
        self._told: dict[int, Note] = {}  # In this call.
        self._told_arrived: Mask = 0  # In its latest beat.
        self._next_beat_at = 0.0

    @property
    def outcomes(self) -> list[Outcome]:
        """The latest, for a farewell."""
        return [kept.outcome for kept in self._kept]

    def begin(self, request: ShrinkRequest, limits: Limits, has_failed: bool) -> Attempt:
        """Call shrink, on a communicator that `has_failed` or not."""
        self._ticket += 1
        is_open = request.exclude is None
        self.attempt = attempt = Attempt(
            *(self._rank, self._size, self._ticket, request),
            *(has_failed or is_open, limits, self._fanout),
        )
        self.abandoned, self._told, self._next_beat_at = None, {}, limits.beat_s
        self._told_arrived = 0
        silent = everybody(self._size) if is_open and self._is_in_doubt else self._silent
        attempt.count_out(Losses(self._dead, silent))
        for rank, note in self._calling.items():
            attempt.read(rank, note)
        self._step()
        return attempt

    def receive(self, rank: int, word: Word) -> None:
        """Take what another rank's outbox held, whether or not this rank is in a call."""
        if (attempt := self.attempt) and rank in attempt.heard_at:
            attempt.heard_at[rank] = attempt.clock_s
            attempt.answered.add(rank)
        if isinstance(word, Ending):
            self._learn(rank, word)
        elif word:
            self._read(rank, word)
        self._step()

    def lose(self, rank: int, is_dead: bool) -> None:
        """Nothing more will come from the rank, and all that did has been received."""
        if is_dead:
            self._dead |= 1 << rank
        else:
            self._silent |= 1 << rank
        if self.attempt:
            self.attempt.count_out(Losses(self._dead, self._silent))
        self._step()

    def see_off(self, rank: int, outcomes: list[Outcome]) -> None:
        """The rank closed the communicator. That is like death, unless it lives on in a child."""
        for outcome in outcomes:
            self.receive(rank, Ending(0, outcome))
        self.lose(rank, is_dead=not has(self._went_on, rank))

    def advance(self, elapsed_s: float) -> None:
        """Let time pass."""
        if attempt := self.attempt:
            attempt.clock_s += elapsed_s
            attempt.suspect()
            # In a call that takes long, news of an arrival does not wait for the next beat.
            has_news = self._told_arrived not in (0, attempt.arrived)
            if is_beat := has_news or attempt.clock_s >= self._next_beat_at:
                self._next_beat_at = attempt.clock_s + attempt.limits.beat_s
                self._told_arrived = attempt.arrived
            self._step(is_tick=True, is_beat=is_beat)

    def give_up(self, error: Error) -> None:
        """End the call that is under way, if any."""
        if attempt := self.attempt:
            attempt.fail(error)
            self._end(attempt)

    # ---- Hearing ----

    def _read(self, rank: int, note: Note) -> None:
        attempt = self.attempt
        if not self._is_spent(rank, note.ticket):
            self._calling[rank] = note
            if attempt:
                attempt.read(rank, note)
            elif self.abandoned and not has(self.abandoned.told, rank):
                self._abandon_again(rank, self.abandoned)
        if attempt and has(attempt.out, rank) and rank not in self._told:
            self._told[rank] = attempt.note_for(rank)
            self._send(rank, self._told[rank])
        elif not (attempt and rank in attempt.notes and not has(attempt.out, rank)):
            self._send(rank, None)

    def _is_spent(self, rank: int, ticket: int) -> bool:
        return ticket <= self._spent.get(rank, 0) or any(
            ticket <= kept.outcome.calls.ticket_of(rank) for kept in self._kept
        )

    def _abandon_again(self, rank: int, call: _Abandoned) -> None:
        """Calls are paired by who is in one, so a rank that comes late is shown ours once more."""
        self._ticket += 1
        self._failed_tickets.add(self._ticket)
        self._spent[rank] = self._calling.pop(rank).ticket
        self.abandoned = call._replace(told=call.told | 1 << rank)
        self._send(rank, Note(self._ticket, call.request, 0, Losses(), False, None, None, ()))
        outcome = Outcome(Calls.of(self._rank, self._ticket), error=call.error)
        self._send(rank, Ending(self._ticket, outcome))

    def _learn(self, sender: int, ending: Ending) -> None:
        attempt, outcome = self.attempt, ending.outcome
        own_ticket = outcome.calls.ticket_of(self._rank)
        ended = max(ending.ticket, outcome.calls.ticket_of(sender))
        self._spent[sender] = max(ended, self._spent.get(sender, 0))
        if sender in self._calling and self._calling[sender].ticket <= ended:
            del self._calling[sender]
        if attempt and own_ticket == attempt.ticket:
            attempt.outcome = outcome
            self._end(attempt, informant=sender)
            return
        if own_ticket and self.abandoned:
            told = self.abandoned.told | outcome.calls.ranks
            self.abandoned = self.abandoned._replace(told=told)
        if not outcome.error and (not own_ticket or own_ticket in self._failed_tickets):
            self._note_left_out(outcome, sender)
        if not (attempt and sender in attempt.notes and attempt.notes[sender].ticket <= ended):
            return
        if own_ticket:  # It belongs with an earlier call of ours, and may yet come to this one.
            del attempt.notes[sender]
        elif isinstance(outcome.error, AbortedError):
            attempt.count_out(Losses(0, 1 << sender, 0, outcome.calls, outcome.error))
        else:
            if sender == attempt.superior:  # Its subtree is in whatever minority it is in.
                attempt.count_out(ending.losses)
            attempt.count_out(Losses(silent=1 << sender))

    def _note_left_out(self, outcome: Outcome, informant: int) -> None:
        others = outcome.calls.ranks & ~(1 << self._rank)
        self._went_on |= others
        self._keep(outcome).told.add(informant)
        if outcome.is_final:
            self._silent |= others
            self.left_out_error = RankLostError(
                f"rank {self._rank} was left out when {name_ranks(ranks_in(others))} called "
                "shrink. To come back, join a grow of their new communicator as a newcomer",
                [self._rank],
            )

    def _keep(self, outcome: Outcome) -> _Kept:
        for kept in self._kept:
            if kept.outcome.calls == outcome.calls:
                return kept
        self._kept.append(kept := _Kept(outcome, set()))
        self._calling = {r: n for r, n in self._calling.items() if not self._is_spent(r, n.ticket)}
        return kept

    # ---- Speaking ----

    def _step(self, is_tick: bool = False, is_beat: bool = False) -> None:
        if not (attempt := self.attempt):
            return
        exclude = attempt.request.exclude
        if self.left_out_error and (exclude is None or self._went_on & ~exclude):
            attempt.fail(self.left_out_error)
        else:
            attempt.step()
        if attempt.outcome:
            self._end(attempt)
            return
        out = attempt.out
        for rank in attempt.heard_at | attempt.notes:
            note, told = attempt.note_for(rank), self._told.get(rank)
            if out and has(out, rank):  # It is told that once.
                is_due = not (told and has(told.losses.silent | told.losses.dead, rank))
            else:
                is_due = is_beat or not told or _differs(note, told, is_tick)
            if is_due:
                self._told[rank] = note
                if is_beat:
                    note = note._replace(absent=attempt.absent(rank), arrived=attempt.arrived)
                self._send(rank, note)

    def _end(self, attempt: Attempt, informant: int | None = None) -> None:
        outcome, self.attempt, ticket = attempt.outcome, None, attempt.ticket
        assert outcome
        is_member = outcome.calls.ticket_of(self._rank) == ticket
        if outcome.error or not is_member:
            self._failed_tickets.add(ticket)
            self._is_in_doubt |= bool(attempt.accepted) and attempt.request.exclude is None
        elif outcome.is_final:
            self._silent |= everybody(self._size) ^ outcome.calls.ranks
        if not is_member:  # As the leader, it has had to decide what an earlier one proposed.
            self._note_left_out(outcome, self._rank)
            attempt.fail(
                self.left_out_error or RankLostError("shrink: it was left out", [self._rank])
            )
        self._dead |= attempt.losses.dead
        audience = {*attempt.heard_at, *attempt.notes, *self._calling} - {informant}
        for rank, note in attempt.notes.items():
            self._spent[rank] = max(note.ticket, self._spent.get(rank, 0))
        self._calling = {r: n for r, n in self._calling.items() if not self._is_spent(r, n.ticket)}
        if attempt.has_failed_alone and outcome.error:
            self.abandoned = _Abandoned(attempt.request, outcome.error, mask_of(attempt.notes))
            for rank in sorted(attempt.notes.keys() - self._told.keys()):
                self._send(rank, attempt.note_for(rank))  # Or it would not know whose end this is.
        else:
            self._keep(outcome).told.update(audience, [] if informant is None else [informant])
        for rank in sorted(audience):
            self._send(rank, Ending(ticket, outcome, attempt.losses if outcome.error else Losses()))

    def _send(self, rank: int, word: Word) -> None:
        if has(self._dead, rank):
            return
        for outcome, told in self._kept:
            if rank not in told:
                told.add(rank)
                self.outbox.append((rank, Ending(0, outcome)))
        self.outbox.append((rank, word))


def _differs(note: Note, told: Note, is_tick: bool) -> bool:
    """Whether it is worth a message. Each rank finds the dead near it by itself, and the rest can
    wait for a beat. The gossip of a dispute waits for a tick."""
    if note.dispute != told.dispute and (is_tick or not told.dispute):
        return True
    return (
        note.tally != told.tally
        or note.proposal is not told.proposal
        or note.leader != told.leader
        or note.is_overdue != told.is_overdue
        or note.losses.silent != told.losses.silent
    )
