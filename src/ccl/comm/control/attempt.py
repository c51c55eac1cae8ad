"""How the ranks that call `shrink` agree on the new members. No I/O, no clock and no threads.

A rank in a call tells its neighbours in a tree its state, in *notes*. Calls are paired by who is
in one just now, not by counting, since an excluded rank makes none. Each has a *ticket* instead,
and a membership is a ticket for each member, so no two are ever alike.

1. A rank counts *out* those that are dead or silent, and so do all who hear that from it. Within a
   call, nobody comes back. The tree routes round them, and the lowest rank that is left leads.
2. A rank whose subordinates all follow its leader sends a *tally* of them up. Once the leader's
   covers every rank that is not out, it proposes those, and the proposal goes down.
3. When the tally says that all have accepted, it decides. If one drops out, it proposes anew.
4. A leader may vanish just after deciding. So, as in Paxos, the next one must propose the latest
   membership that any of its followers has accepted. `has_quorum` ensures that it hears of it.

A tally states facts about calls that stay true whichever way they came, so it does not matter to
safety that ranks may differ on the shape of the tree. With a list, a rank that is out fails the
call; but the leader says so only once all the others have called, so that their retries pair up.

Notes between two ranks must arrive in order. They may be late, and from some point on lost.

Why `has_quorum` is enough: if all who are missing are known to be dead, nobody else can decide, so
even one rank may go on. A silent rank may be alive beyond a partition, where it holds the same of
us. So the members must outnumber the silent, and at most one side goes on. They must also be half
of all ranks, since those that are dead by now may have decided with the silent first.

`tests/resize/test_exhaustive.py` runs one call through every order of messages: on 3 ranks with two
deaths or false suspicions, and on 4 with a death or a partition. Timeouts, retries and larger cases
are simulated at random.
"""

from typing import NamedTuple

from ccl.comm.control.dispute import Dispute
from ccl.comm.control.masks import Mask, has, mask_of, ranks_in
from ccl.comm.control.notes import (
    Calls,
    Losses,
    Note,
    Outcome,
    Proposal,
    ShrinkRequest,
    Tally,
)
from ccl.comm.control.tree import Tree
from ccl.errors import Error, RankLostError, WaitTimeoutError, name_ranks, show

_BEATS_PER_SILENCE = 8
_BEATS_PER_DOUBT = 2


class Limits(NamedTuple):
    silence_s: float
    """For a rank that does not answer at all."""
    patience_s: float
    """For one that answers, but has not called. It counts from the latest call of any rank."""

    @property
    def beat_s(self) -> float:
        """The heartbeat: how often a rank repeats its notes, even if they have not changed."""
        return self.silence_s / _BEATS_PER_SILENCE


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
        fanout: int,
    ) -> None:
        self.rank, self.ticket, self.request, self.limits = rank, ticket, request, limits
        self.losses = Losses()
        self.notes: dict[int, Note] = {}
        """The latest from each call that this one is paired with."""
        self.heard_at: dict[int, float] = {}
        """For each rank that this one has needed: when it last spoke, or was first called."""
        self.answered: set[int] = set()
        self.arrived: Mask = 1 << rank
        """The ranks that are known to have called."""
        self.accepted: Proposal | None = None
        self.outcome: Outcome | None = None
        self.has_failed_alone = False
        self.clock_s = 0.0
        self._size, self._wants_final = size, wants_final
        invited = ranks_in(request.ranks(size)) if request.exclude else range(size)
        self._tree = Tree(invited, rank, fanout)
        self._place, self._placed_without = self._tree.place(0), 0
        self._progress_at, self._is_overdue = 0.0, False
        self._tally: Tally | None = None
        self._voters: Calls | None = None  # Of this rank's own latest proposal.
        self._inherited: Outcome | None = None
        self._dispute: Dispute | None = None
        self._excluded: dict[int, Note] = {}  # A shrink ahead of this one, or with a wrong list.

    @property
    def out(self) -> Mask:
        return self.losses.dead | self.losses.silent

    @property
    def alive(self) -> Mask:
        return self.request.ranks(self._size) & ~self.out

    @property
    def superior(self) -> int | None:
        return self._place.superior

    def is_invited(self, rank: int) -> bool:
        return not has(self.request.exclude or 0, rank)

    def note_for(self, rank: int) -> Note:
        leader, superior, subordinates, _ = self._place
        tally = self._tally if rank == superior else None
        proposal = self._current_proposal() if rank in subordinates else None
        dispute = tuple(self._dispute.calls.items()) if self._dispute else ()
        terms = self.ticket, self.request, leader, self.losses, self._is_overdue
        return Note(*terms, tally, proposal, dispute)

    def absent(self, unless_from: int | None = None) -> Mask:
        """The ranks that are known to be slow to call, but for what one neighbour has said."""
        _, superior, subordinates, _ = self._place
        ranks = 0
        for rank in {*subordinates, superior} - {None, unless_from}:
            assert rank is not None
            if rank in self.notes:
                ranks |= self.notes[rank].absent
            elif self.clock_s >= _BEATS_PER_DOUBT * self.limits.beat_s:
                ranks |= 1 << rank
        return ranks & ~self.out

    def awaited(self) -> Mask:
        """The ranks that hold this one up."""
        _, superior, subordinates, _ = self._place
        unfinished = [rank for rank in subordinates if not self._tally_of(rank)]
        return self.absent() or mask_of(
            unfinished or (subordinates if superior is None else [superior])
        )

    # ---- News ----

    def read(self, rank: int, note: Note) -> None:
        """Take a note from a call that has not ended."""
        if not self.is_invited(rank):
            self._excluded[rank] = note
        elif has(self.out, rank) or has(note.request.exclude or 0, self.rank):
            pass
        elif note.losses.gave_up.ticket_of(self.rank):  # It belongs with an earlier call of ours.
            self.notes.pop(rank, None)
        elif has(note.losses.silent | note.losses.dead, self.rank):
            self.count_out(Losses(silent=1 << rank))
        else:
            if rank not in self.notes or note.arrived & ~self.arrived:
                self._progress_at = self.clock_s
                self.arrived |= note.arrived | 1 << rank
            self.notes[rank] = note
            if note.request == self.request:
                self._is_overdue |= note.is_overdue
                self.count_out(note.losses)

    def count_out(self, news: Losses) -> None:
        old = self.losses
        if news == old or not (news.dead or news.silent):
            return
        others = ~((self.request.exclude or 0) | 1 << self.rank)
        self.losses = Losses(
            old.dead | news.dead & others,
            old.silent | news.silent & others,
            old.late | news.late & others,
            Calls.joined([old.gave_up, news.gave_up]),
            old.cause or news.cause,
        )

    def fail(self, error: Error) -> None:
        """End this call alone."""
        self.has_failed_alone = True
        self.outcome = Outcome(Calls.of(self.rank, self.ticket), error=error)

    # ---- Conclusions ----

    def suspect(self) -> None:
        """Count out those for whom time has run out, and turn to the stand-ins of the slow."""
        silence_s, patience_s = self.limits
        stalled_s = self.clock_s - self._progress_at
        self._is_overdue |= stalled_s >= patience_s
        mute = idle = doubtful = 0
        for rank, heard_at in self.heard_at.items():
            if (quiet_s := self.clock_s - heard_at) >= silence_s:
                mute |= 1 << rank
            elif quiet_s >= _BEATS_PER_DOUBT * self.limits.beat_s:
                doubtful |= 1 << rank
            if rank in self.answered and rank not in self.notes:
                idle |= 1 << rank
        if self.request.exclude is None or self._is_overdue:
            late = (mute | (idle if self._is_overdue else 0)) & ~self.out
            self.count_out(Losses(silent=late, late=late))
        if stalled_s >= patience_s / 2:  # Ranks beyond the idle ones may be arriving.
            doubtful |= idle
        if doubtful | mute:  # Or the silence of a subtree would be waited out level by level.
            self._contact_neighbours(self.out | doubtful | mute)

    def step(self) -> None:
        """Draw all conclusions from what is known."""
        if (out := self.out) != self._placed_without or not self.heard_at:
            self._place, self._placed_without = self._tree.place(out), out
            self._contact_neighbours(out)
        if self._dispute or any(
            n.dispute or n.request != self.request for n in self.notes.values()
        ):
            self._advance_dispute()
        elif error := self._minority_error():
            self.fail(error)
        elif self._place.superior is None:
            self._lead()
        else:
            self._follow(self.notes.get(self._place.superior))

    def _contact_neighbours(self, out: Mask) -> None:
        _, superior, subordinates, rivals = self._tree.place(out)
        for rank in (superior, *subordinates, *rivals):
            if rank is not None:
                self.heard_at.setdefault(rank, self.clock_s)

    def _minority_error(self) -> Error | None:
        silent = self.losses.silent & ~self.losses.dead
        if self.request.exclude is not None or not silent:
            return None
        if has_quorum(self.alive.bit_count(), silent.bit_count(), self._size):
            return None
        return RankLostError(
            f"shrink: rank {self.rank} is in a minority (at most {self.alive.bit_count()} ranks of "
            f"{self._size}). It cannot tell whether {name_ranks(ranks_in(silent))} died or went on "
            "without it, so it must not go on. If you know better, name the lost in "
            "shrink(exclude=...)",
            ranks_in(silent),
        )

    def _current_proposal(self) -> Proposal | None:
        is_current = self.accepted and self.accepted.ballot[0] == self._place.leader
        return self.accepted if is_current else None

    def _tally_of(self, rank: int) -> Tally | None:
        note = self.notes.get(rank)
        return note.tally if note and note.leader == self._place.leader else None

    def _count(self) -> Tally | None:
        tallies = []
        for rank in self._place.subordinates:
            if not (tally := self._tally_of(rank)):
                return None
            tallies.append(tally)
        current = self._current_proposal()
        ballot = current.ballot if current else None
        earlier = [None if current else self.accepted, *(tally.inherited for tally in tallies)]
        own = Calls.of(self.rank, self.ticket)
        return Tally(
            Calls.joined([own, *(tally.calls for tally in tallies)], ~self.out),
            self._wants_final or any(tally.wants_final for tally in tallies),
            max(filter(None, earlier), key=lambda proposal: proposal.ballot, default=None),
            ballot if all(tally.accepted == ballot for tally in tallies) else None,
        )

    def _follow(self, note: Note | None) -> None:
        proposal = note.proposal if note and note.leader == self._place.leader else None
        if proposal and not (self.accepted and proposal.ballot <= self.accepted.ballot):
            self.accepted = proposal
        self._tally = self._count()

    def _lead(self) -> None:
        if not (tally := self._count()) or tally.calls.ranks != self.alive:
            return
        if self.request.exclude is not None and self.out:
            calls = Calls.joined([tally.calls, self.losses.gave_up])
            self.outcome = Outcome(calls, error=self._kept_rank_error())
        elif tally.calls != self._voters:
            self._propose(tally)
            self._lead()
        elif self.accepted and tally.accepted == self.accepted.ballot:
            self.outcome = self.accepted.outcome

    def _propose(self, tally: Tally) -> None:
        # Its own earlier proposals bind it to nothing: it knows that it did not decide them.
        if self._voters is None and tally.inherited:
            self._inherited = tally.inherited.outcome
        current, self._voters = self._current_proposal(), tally.calls
        ballot = self.rank, self.ticket, current.ballot[2] + 1 if current else 1
        self.accepted = Proposal(ballot, self._inherited or Outcome(tally.calls, tally.wants_final))

    def _kept_rank_error(self) -> Error:
        """For a list that keeps a rank which is out."""
        losses, listed = self.losses, f"exclude={show(ranks_in(self.request.exclude or 0))}"
        if losses.cause:
            return losses.cause
        if lost := ranks_in(losses.dead | losses.silent & ~losses.late):
            text = f"shrink: rank {self.rank} has lost {name_ranks(lost)}, which {listed} keeps"
            return RankLostError(f"{text}. Exclude more, or pass no list", lost)
        return WaitTimeoutError(
            f"shrink: rank {self.rank} waited {self.limits.patience_s:g} s for "
            f"{name_ranks(ranks_in(losses.late))}. Every rank that {listed} keeps must call shrink "
            "with that list; if one is only slow, raise timeout and init_timeout",
            ranks_in(losses.late),
        )

    def _advance_dispute(self) -> None:
        dispute = self._dispute = self._dispute or Dispute(self._size)
        self._tally = None
        dispute.add([(self.request, Calls.of(self.rank, self.ticket))], self.clock_s)
        for rank, note in (self.notes | self._excluded).items():
            if rank in self.notes or has(dispute.concerned, rank):
                news = (note.request, Calls.of(rank, note.ticket)), *note.dispute
                dispute.add(news, self.clock_s)
        self.outcome = dispute.outcome(self.out, self.clock_s, self._is_overdue)
