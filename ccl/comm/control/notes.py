"""What ranks tell each other in the agreement of a shrink, and its form on the wire."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ccl.errors import Error, pack_error, unpack_error


class ShrinkRequest(NamedTuple):
    """The arguments of a call, which must be the same on all ranks."""

    exclude: tuple[int, ...] | None
    settings: Mapping[str, object]

    def ranks(self, size: int) -> set[int]:
        return set(range(size)).difference(self.exclude or ())


class Outcome(NamedTuple):
    """A membership; or, with an error, the calls that end in it."""

    tickets: tuple[int, ...]
    """By rank, with 0 for those that have no part."""
    is_final: bool = False
    """The others are left out of every later shrink too."""
    error: Error | None = None

    @property
    def ranks(self) -> list[int]:
        return [rank for rank, ticket in enumerate(self.tickets) if ticket]


class Proposal(NamedTuple):
    leader: int
    epoch: int
    outcome: Outcome


class Note(NamedTuple):
    ticket: int
    request: ShrinkRequest
    wants_final: bool
    leader: int
    dead: frozenset[int]
    silent: frozenset[int]
    accepted: Proposal | None
    outcome: Outcome | None

    def pack(self) -> list[object]:
        """As plain data."""
        accepted = self.accepted and [*self.accepted[:2], _pack(self.accepted.outcome)]
        outcome = self.outcome and _pack(self.outcome)
        return [*self[:4], list(self.dead), list(self.silent), accepted, outcome]

    @classmethod
    def unpack(cls, data: list[Any]) -> "Note":
        ticket, (exclude, settings), wants_final, leader, dead, silent, accepted, outcome = data
        request = ShrinkRequest(None if exclude is None else tuple(exclude), settings)
        accepted = accepted and Proposal(accepted[0], accepted[1], _unpack(accepted[2]))
        outcome = outcome and _unpack(outcome)
        dead, silent = frozenset(dead), frozenset(silent)
        return cls(ticket, request, wants_final, leader, dead, silent, accepted, outcome)


def _pack(outcome: Outcome) -> list[object]:
    return [outcome.tickets, outcome.is_final, outcome.error and pack_error(outcome.error)]


def _unpack(data: list[Any]) -> Outcome:
    return Outcome(tuple(data[0]), data[1], data[2] and unpack_error(data[2]))
