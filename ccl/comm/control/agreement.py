"""How the ranks that call `shrink` agree on the new members. No I/O, no clock and no threads.

A rank in a call tells the others its whole state in a *note*. Calls are paired by who is in one
just now, not by counting, since an excluded rank makes none. Each has a *ticket* instead, and a
membership is a ticket for each member, so no two are ever alike.

1. A rank counts *out* those that are dead or silent. Within a call, nobody comes back.
2. The lowest rank that is not out leads. Once all the others follow it, it proposes them.
3. When all have accepted, it decides. If one drops out first, it proposes again in a new epoch.
4. A leader may vanish just after deciding. So, as in Paxos, the next one must propose the latest
   membership that any of its followers has accepted. `has_quorum` ensures that it hears of it.
5. Whoever learns the outcome tells everybody, so that a rank may leave as soon as it knows.

Notes between two ranks must arrive in order. They may be late, and from some point on lost.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ccl.comm.control.notes import Note, Outcome, Proposal, ShrinkRequest
from ccl.errors import (
    AbortedError,
    Error,
    MismatchError,
    RankLostError,
    WaitTimeoutError,
    name_ranks,
)

_BEATS_PER_SILENCE = 8
_DISPUTE_S = 1.0  # For ranks that only some of the differing lists expect, and may never call.


class Limits(NamedTuple):
    silence_s: float
    """For a rank that does not answer at all."""
    patience_s: float
    """For one that answers, but has not called."""


def has_quorum(n_members: int, n_silent: int, size: int) -> bool:
    """Whether the silent ranks cannot go on by themselves, and cannot have done so already.

    The dead count towards the size, for they may have voted with the silent before they died.
    """
    return not n_silent or (n_members > n_silent and 2 * n_members >= size)


class Attempt:
    """One call of `shrink` on one rank."""

    def __init__(
        self,
        rank: int,
        size: int,
        ticket: int,
        request: ShrinkRequest,
        wants_final: bool,
        limits: Limits,
    ) -> None:
        self.rank, self.ticket, self.request = rank, ticket, request
        self.invited = request.ranks(size)
        self.dead: set[int] = set()
        self.silent: set[int] = set()
        self.notes: dict[int, Note] = {}
        """The latest from each call that this one is paired with."""
        self.accepted: Proposal | None = None
        self.outcome: Outcome | None = None
        self.clock_s = 0.0
        self.heard_at = dict.fromkeys(self.invited, 0.0)
        self._size, self._wants_final, self._limits = size, wants_final, limits
        self._progress_at = 0.0
        self._excluded: dict[int, Note] = {}  # A shrink ahead of this one, or with a wrong list.
        self._voters: set[int] = set()  # Of this rank's own latest proposal.
        self._inherited: Outcome | None = None

    @property
    def alive(self) -> set[int]:
        return self.invited - self.dead - self.silent

    def note(self) -> Note:
        dead, silent = frozenset(self.dead), frozenset(self.silent - self.dead)
        terms = self.ticket, self.request, self._wants_final
        return Note(*terms, min(self.alive), dead, silent, self.accepted, self.outcome)

    def awaited(self) -> set[int]:
        """The ranks that hold this one up."""
        others = self.alive - {self.rank}
        if absent := others - self.notes.keys():
            return absent
        if self.rank != min(self.alive):
            return {min(self.alive)}
        return {rank for rank in others if self.notes[rank].accepted != self.accepted} or others

    def tickets(self, notes: Mapping[int, Note]) -> tuple[int, ...]:
        """Those of this call and of the calls that sent these notes."""
        known = {rank: note.ticket for rank, note in notes.items()} | {self.rank: self.ticket}
        return tuple(known.get(rank, 0) for rank in range(self._size))

    def read(self, rank: int, note: Note) -> None:
        """Take a note from a call that has not ended."""
        if rank not in self.invited:
            self._excluded[rank] = note
        if rank not in self.alive or self.rank in (note.request.exclude or ()):
            return
        if rank not in self.notes:
            self._progress_at = self.clock_s
        self.notes[rank] = note
        self.dead |= note.dead & self.invited - {self.rank}
        if self.rank in note.silent | note.dead:
            self.silent.add(rank)

    def fail(self, error: Error) -> None:
        """End this call; with a list, the others' too."""
        others = {} if self.request.exclude is None else self.notes
        self.outcome = Outcome(self.tickets(others), error=error)

    def step(self) -> None:
        """Draw all conclusions from what is known."""
        is_overdue = self.clock_s - self._progress_at >= self._limits.patience_s
        if self.request.exclude is None:
            self._suspect(is_overdue)
        if any(note.request != self.request for note in self.notes.values()):
            self._dispute(is_overdue)
        elif error := self._obstacle(is_overdue):
            self.fail(error)
        elif self.request.exclude is not None and self.alive != self.invited:
            return
        elif (leader := min(self.alive)) == self.rank:
            self._lead()
        elif leader in self.notes:
            self._follow(leader)

    def _suspect(self, is_overdue: bool) -> None:
        for rank in self.alive - {self.rank}:
            is_mute = self.clock_s - self.heard_at[rank] >= self._limits.silence_s
            if is_mute or (is_overdue and rank not in self.notes):
                self.silent.add(rank)
        if self.rank == min(self.alive):
            # Of two that cannot hear each other one must go, or the child would fail again.
            for rank, note in sorted(self.notes.items()):
                if note.leader == self.rank and rank not in self.silent:
                    self.silent |= note.silent

    def _obstacle(self, is_overdue: bool) -> Error | None:
        alive, silent = self.alive, self.silent - self.dead
        if self.request.exclude is None:
            if has_quorum(len(alive), len(silent), self._size):
                return None
            return RankLostError(
                f"shrink: rank {self.rank} is in a minority ({name_ranks(alive)} of {self._size}). "
                f"It cannot tell whether {name_ranks(silent)} died or went on without it, so it "
                "must not go on. If you know better, name the lost in shrink(exclude=...)",
                sorted(silent),
            )
        # Once it has accepted, a follower goes by its leader, who may have decided by now.
        is_bound = self.accepted and self.accepted.leader in alive - {self.rank}
        # Even a doomed call waits for the others', or its retry would be paired with those.
        is_paired = is_overdue or alive <= {self.rank, *self.notes}
        if (lost := self.invited - alive) and is_paired and not is_bound:
            return RankLostError(
                f"shrink: rank {self.rank} has lost {name_ranks(lost)}, which "
                f"exclude={list(self.request.exclude)} keeps. Exclude more, or pass no list",
                sorted(lost),
            )
        if is_overdue and (late := self.awaited()):
            return WaitTimeoutError(
                f"shrink: rank {self.rank} waited {self._limits.patience_s:g} s for "
                f"{name_ranks(late)}. Every rank that exclude={list(self.request.exclude)} keeps "
                "must call shrink with that list; if one is only slow, raise timeout and "
                "init_timeout",
                sorted(late),
            )
        return None

    def _lead(self) -> None:
        alive = self.alive
        followers = [self.notes.get(rank) for rank in alive - {self.rank}]
        notes = [note for note in followers if note and note.leader == self.rank]
        if len(notes) < len(followers):
            return
        if alive != self._voters:
            self._propose(alive, [*notes, self.note()])
        if self.accepted and all(note.accepted == self.accepted for note in notes):
            self.outcome = self.accepted.outcome

    def _propose(self, voters: set[int], notes: list[Note]) -> None:
        # This rank's own earlier epochs bind it to nothing: it knows that it did not decide them.
        if not self._voters and (earlier := [note.accepted for note in notes if note.accepted]):
            self._inherited = max(earlier, key=lambda proposal: proposal[:2]).outcome
        tickets = self.tickets({rank: self.notes[rank] for rank in voters - {self.rank}})
        fresh = Outcome(tickets, any(note.wants_final for note in notes))
        self._voters = voters
        self.accepted = Proposal(self.rank, self._size - len(voters), self._inherited or fresh)

    def _follow(self, leader: int) -> None:
        note = self.notes[leader]
        if note.accepted and note.accepted.leader == leader:
            self.accepted = note.accepted
            self.silent |= note.silent

    def _dispute(self, is_overdue: bool) -> None:
        """Fail on arguments that differ, once all who must hear of it have called."""
        kept = [self.invited, *(note.request.ranks(self._size) for note in self.notes.values())]
        concerned = self.invited.union(*kept)
        notes = {r: note for r, note in (self.notes | self._excluded).items() if r in concerned}
        absent = concerned - {self.rank, *notes, *self.dead, *self.silent}
        is_early = self.clock_s - self._progress_at < _DISPUTE_S
        if is_overdue or not (absent.intersection(*kept) or (absent and is_early)):
            requests = {rank: note.request for rank, note in notes.items()} | {
                self.rank: self.request
            }
            self.outcome = Outcome(self.tickets(notes), error=_mismatch(requests))


def _mismatch(requests: dict[int, ShrinkRequest]) -> MismatchError:
    arguments = {
        rank: {
            "exclude": request.exclude if request.exclude is None else [*request.exclude],
            **request.settings,
        }
        for rank, request in sorted(requests.items())
    }
    first, *others = arguments.values()
    names = [name for name in first if any(other.get(name) != first[name] for other in others)]
    ranks_by_text: dict[str, list[int]] = {}
    for rank, values in arguments.items():
        text = ", ".join(f"{name}={values.get(name)!r}" for name in names)
        ranks_by_text.setdefault(text, []).append(rank)
    lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items()]
    remedy = "Pass the same list and config on every rank."
    return MismatchError("\n".join(["shrink: ranks disagree:", *lines, remedy]), arguments)


class Agreement:
    """One rank's part in all the shrinks of one communicator. It makes one call at a time."""

    def __init__(self, rank: int, size: int) -> None:
        self.outbox: list[tuple[int, Note | None]] = []
        """To be sent and cleared. None says only that this rank is alive."""
        self.attempt: Attempt | None = None
        """The call that is under way."""
        self.banishment: RankLostError | None = None
        """Set once others have gone on without this rank for good."""
        self._rank, self._size = rank, size
        self._dead: set[int] = set()
        self._silent: set[int] = set()  # For good, unlike an attempt's suspicions.
        self._went_on: set[int] = set()  # In some shrink without this rank.
        self._is_in_doubt = False  # A call failed after accepting, so it may have been decided.
        self._calling: dict[int, Note] = {}
        self._spent = [0] * size  # The ticket of each rank's latest call that is over.
        self._failed_tickets: set[int] = set()
        self._told: Note | None = None
        self._beat_s = self._next_beat_at = 0.0

    def begin(self, request: ShrinkRequest, limits: Limits, has_failed: bool) -> Attempt:
        """Call shrink, on a communicator that `has_failed` or not."""
        ticket, is_open = self._spent[self._rank] + 1, request.exclude is None
        attempt = Attempt(self._rank, self._size, ticket, request, has_failed or is_open, limits)
        if is_open and self._is_in_doubt:
            attempt.silent = attempt.invited - {self._rank}
        self.attempt, self._told = attempt, None
        self._beat_s = self._next_beat_at = limits.silence_s / _BEATS_PER_SILENCE
        for rank, note in self._calling.items():
            attempt.read(rank, note)
        self._step()
        return attempt

    def receive(self, rank: int, note: Note | None) -> None:
        """Take what another rank's outbox held, whether or not this rank is in a call."""
        attempt = self.attempt
        if attempt:
            attempt.heard_at[rank] = attempt.clock_s
        if note is None:
            return
        if note.outcome:
            self._learn(rank, note.outcome)
        elif note.ticket > self._spent[rank]:
            self._calling[rank] = note
            if attempt:
                attempt.read(rank, note)
        if not note.outcome and not (attempt and rank in attempt.notes):
            self.outbox.append((rank, None))
        self._step()

    def lose(self, rank: int, is_dead: bool) -> None:
        """Nothing more will come from the rank, and all that did has been received."""
        (self._dead if is_dead else self._silent).add(rank)
        self._step()

    def see_off(self, rank: int) -> None:
        """The rank closed the communicator. That is like death, unless it lives on in a child."""
        self.lose(rank, is_dead=rank not in self._went_on)

    def advance(self, elapsed_s: float) -> None:
        """Let time pass."""
        if attempt := self.attempt:
            attempt.clock_s += elapsed_s
            if attempt.request.exclude is None and attempt.clock_s >= self._next_beat_at:
                self._next_beat_at = attempt.clock_s + self._beat_s
                self._tell(attempt.alive, attempt.note())
            self._step()

    def give_up(self, error: Error) -> None:
        """End the call that is under way, if any."""
        if self.attempt:
            self.attempt.fail(error)
            self._end(self.attempt)

    def _learn(self, sender: int, outcome: Outcome) -> None:
        attempt, own_ticket = self.attempt, outcome.tickets[self._rank]
        self._spend(outcome)
        if attempt and own_ticket == attempt.ticket:
            attempt.outcome = outcome
            return
        if attempt and sender in attempt.notes:
            error, has_list = outcome.error, attempt.request.exclude is not None
            if not (isinstance(error, AbortedError) and has_list and not attempt.accepted):
                attempt.silent.add(sender)
            elif own_ticket or self._rank in error.ranks:
                del attempt.notes[sender]  # Late news of an abort that ended our earlier call.
            else:
                attempt.fail(error)  # It is not lost, and this says what it is.
        if not outcome.error and (not own_ticket or own_ticket in self._failed_tickets):
            others = set(outcome.ranks) - {self._rank}
            self._went_on |= others
            if outcome.is_final:
                self._silent |= others
                self.banishment = RankLostError(
                    f"rank {self._rank} was left out when {name_ranks(others)} called shrink. To "
                    "come back, join a grow of their new communicator as a newcomer",
                    [self._rank],
                )

    def _spend(self, outcome: Outcome) -> None:
        self._spent = list(map(max, self._spent, outcome.tickets))
        self._calling = {r: n for r, n in self._calling.items() if n.ticket > self._spent[r]}

    def _step(self) -> None:
        if not (attempt := self.attempt):
            return
        if not attempt.outcome:
            attempt.dead |= self._dead & attempt.invited
            attempt.silent |= self._silent & attempt.invited
            if self._told is None:
                self._told = attempt.note()
                self._tell(attempt.invited, self._told)
            if self.banishment and (
                attempt.request.exclude is None or self._went_on & attempt.invited
            ):
                attempt.fail(self.banishment)
            else:
                attempt.step()
        if attempt.outcome:
            self._end(attempt)
        elif self._told and (note := attempt.note()) != self._told:
            audience = attempt.alive if note.leader == self._rank else {note.leader}
            self._tell(audience | (note.silent - self._told.silent), note)
            self._told = note

    def _end(self, attempt: Attempt) -> None:
        outcome, self.attempt = attempt.outcome, None
        assert outcome
        if outcome.error or outcome.tickets[self._rank] != attempt.ticket:
            self._failed_tickets.add(attempt.ticket)
            self._is_in_doubt |= bool(attempt.accepted) and attempt.request.exclude is None
        elif outcome.is_final:
            self._silent |= set(range(self._size)).difference(outcome.ranks)
        self._dead |= attempt.dead
        self._spend(outcome)
        self._spend(Outcome(attempt.tickets(attempt.notes)))
        self._tell(range(self._size), attempt.note())

    def _tell(self, ranks: Iterable[int], note: Note) -> None:
        self.outbox += [(rank, note) for rank in sorted({*ranks} - self._dead - {self._rank})]
