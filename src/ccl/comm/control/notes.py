"""What ranks tell each other in the agreement of a shrink, and its form on the wire."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ccl.comm.control.masks import Mask, everybody, has, pack_mask, unpack_mask
from ccl.errors import Error, pack_error, unpack_error


class Calls(tuple[tuple[int, Mask], ...]):
    """At most one call of each rank: the tickets from the highest down, each with its ranks."""

    @classmethod
    def of(cls, rank: int, ticket: int) -> "Calls":
        return cls([(ticket, 1 << rank)])

    @classmethod
    def joined(cls, parts: Iterable["Calls"], within: Mask = -1) -> "Calls":
        """The latest call of each rank that is `within`."""
        masks: dict[int, Mask] = {}
        for part in parts:
            for ticket, mask in part:
                masks[ticket] = masks.get(ticket, 0) | mask
        pairs = []
        for ticket in sorted(masks, reverse=True):
            if mask := masks[ticket] & within:
                pairs.append((ticket, mask))
                within ^= mask
        return cls(pairs)

    @property
    def ranks(self) -> Mask:
        return sum([mask for _, mask in self])

    def ticket_of(self, rank: int) -> int:
        """0 for a rank that has no call here."""
        for ticket, mask in self:
            if has(mask, rank):
                return ticket
        return 0


NO_CALLS = Calls()


class ShrinkRequest(NamedTuple):
    """The arguments of a call, which must be the same on all ranks."""

    exclude: Mask | None
    settings: tuple[tuple[str, object], ...] = ()

    def ranks(self, size: int) -> Mask:
        return everybody(size) ^ (self.exclude or 0)


class Outcome(NamedTuple):
    """A membership; or, with an error, the calls that end in it."""

    calls: Calls
    is_final: bool = False
    """The others are left out of every later shrink too."""
    error: Error | None = None


Ballot = tuple[int, int, int]
"""A leader, its ticket, and how many proposals it has made."""


class Proposal(NamedTuple):
    ballot: Ballot
    outcome: Outcome


class Tally(NamedTuple):
    """What holds for all the calls of a subtree. Each of them follows the note's leader."""

    calls: Calls
    wants_final: bool
    inherited: Proposal | None
    """The latest that any has accepted from an earlier leader."""
    accepted: Ballot | None
    """What all have accepted from this one."""


class Losses(NamedTuple):
    """The ranks that are out of a call."""

    dead: Mask = 0
    silent: Mask = 0
    """Some of these may be dead too."""
    late: Mask = 0
    """Those of the silent that are out only because the others' patience ended."""
    gave_up: Calls = NO_CALLS
    """Those of the silent that were aborted, and the first one's error."""
    cause: Error | None = None


class Note(NamedTuple):
    """The state of a call that is under way, as far as one other rank needs it."""

    ticket: int
    request: ShrinkRequest
    leader: int
    losses: Losses
    is_overdue: bool
    tally: Tally | None
    """For the superior, once all below have called."""
    proposal: Proposal | None
    """For a subordinate."""
    dispute: tuple[tuple[ShrinkRequest, Calls], ...]
    """Who is known to have passed what, if that differs."""
    absent: Mask = 0
    """Ranks that are slow to call. It is only for warnings."""
    arrived: Mask = 0
    """Ranks that have called. It only renews the others' patience."""


class Ending(NamedTuple):
    ticket: int
    """Of the sender's call that has just ended in this; 0 if it only passes on the news."""
    outcome: Outcome
    losses: Losses = Losses()


Word = Note | Ending | None
"""One message of the agreement. None says only that its sender is alive."""


def pack_word(word: Word) -> list[object] | None:
    """As plain data."""
    if not isinstance(word, Note):
        return word and [word.ticket, pack_outcome(word.outcome), _pack_losses(word.losses)]
    tally = word.tally and [
        *(_pack_calls(word.tally.calls), word.tally.wants_final),
        *(_pack_proposal(word.tally.inherited), word.tally.accepted),
    ]
    dispute = [[_pack_request(request), _pack_calls(calls)] for request, calls in word.dispute]
    return [
        *(word.ticket, _pack_request(word.request), word.leader, _pack_losses(word.losses)),
        *(word.is_overdue, tally, _pack_proposal(word.proposal), dispute),
        *map(pack_mask, (word.absent, word.arrived)),
    ]


def unpack_word(data: list[Any] | None) -> Word:
    if data is None:
        return None
    if len(data) == len(Ending._fields):
        return Ending(data[0], unpack_outcome(data[1]), _unpack_losses(data[2]))
    ticket, request, leader, losses, is_overdue, tally, proposal, dispute, *masks = data
    if tally:
        calls, wants_final, inherited, accepted = tally
        accepted = accepted and tuple(accepted)
        tally = Tally(_unpack_calls(calls), wants_final, _unpack_proposal(inherited), accepted)
    dispute = tuple([(_unpack_request(each), _unpack_calls(calls)) for each, calls in dispute])
    request, losses = _unpack_request(request), _unpack_losses(losses)
    proposal, masks = _unpack_proposal(proposal), [*map(unpack_mask, masks)]
    return Note(ticket, request, leader, losses, is_overdue, tally, proposal, dispute, *masks)


def pack_outcome(outcome: Outcome) -> list[object]:
    calls, is_final, error = outcome
    return [_pack_calls(calls), is_final, error and pack_error(error)]


def unpack_outcome(data: list[Any]) -> Outcome:
    calls, is_final, error = data
    return Outcome(_unpack_calls(calls), is_final, error and unpack_error(error))


def _pack_calls(calls: Calls) -> list[object]:
    return [[ticket, pack_mask(mask)] for ticket, mask in calls]


def _unpack_calls(data: list[Any]) -> Calls:
    return Calls([(ticket, unpack_mask(mask)) for ticket, mask in data])


def _pack_request(request: ShrinkRequest) -> list[object]:
    return [None if request.exclude is None else pack_mask(request.exclude), request.settings]


def _unpack_request(data: list[Any]) -> ShrinkRequest:
    exclude, settings = data
    exclude = None if exclude is None else unpack_mask(exclude)
    return ShrinkRequest(exclude, tuple(map(tuple, settings)))


def _pack_proposal(proposal: Proposal | None) -> list[object] | None:
    return proposal and [proposal.ballot, pack_outcome(proposal.outcome)]


def _unpack_proposal(data: list[Any] | None) -> Proposal | None:
    return Proposal(tuple(data[0]), unpack_outcome(data[1])) if data else None


def _pack_losses(losses: Losses) -> list[object]:
    dead, silent, late, gave_up, cause = losses
    return [
        *map(pack_mask, (dead, silent, late)),
        _pack_calls(gave_up),
        cause and pack_error(cause),
    ]


def _unpack_losses(data: list[Any]) -> Losses:
    dead, silent, late, gave_up, cause = data
    dead, silent, late = map(unpack_mask, (dead, silent, late))
    return Losses(dead, silent, late, _unpack_calls(gave_up), cause and unpack_error(cause))
