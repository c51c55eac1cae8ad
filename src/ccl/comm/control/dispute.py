"""A shrink whose ranks have passed different arguments. They gossip until all are accounted for."""

from collections.abc import Iterable

from ccl.comm.control.masks import Mask, ranks_in
from ccl.comm.control.notes import NO_CALLS, Calls, Outcome, ShrinkRequest
from ccl.errors import MismatchError, name_ranks, show

_QUIET_S = 1.0  # For ranks that only some of the differing lists expect, and may never call.


class Dispute:
    def __init__(self, size: int) -> None:
        self.calls: dict[ShrinkRequest, Calls] = {}
        self._size, self._changed_at = size, 0.0

    @property
    def concerned(self) -> Mask:
        """The ranks that any list keeps."""
        ranks = 0
        for request in self.calls:
            ranks |= request.ranks(self._size)
        return ranks

    def add(self, news: Iterable[tuple[ShrinkRequest, Calls]], clock_s: float) -> None:
        for request, calls in news:
            known = self.calls.get(request, NO_CALLS)
            if (joined := Calls.joined([known, calls])) != known:
                self.calls[request], self._changed_at = joined, clock_s

    def outcome(self, out: Mask, clock_s: float, is_overdue: bool) -> Outcome | None:
        """The failure, once all who must hear of it have called."""
        calls = Calls.joined(self.calls.values())
        absent = expected = self.concerned & ~calls.ranks & ~out
        for request in self.calls:
            expected &= request.ranks(self._size)
        if not is_overdue and (expected or (absent and clock_s - self._changed_at < _QUIET_S)):
            return None
        return Outcome(calls, error=MismatchError(self._text(), ranks_in(calls.ranks)))

    def _text(self) -> str:
        rows = sorted(
            (ranks_in(calls.ranks), n, {"exclude": _listed(request), **dict(request.settings)})
            for n, (request, calls) in enumerate(self.calls.items())
        )
        first = rows[0][2]
        names = [name for name in first if any(row[2].get(name) != first[name] for row in rows)]
        lines = [
            f"  {name_ranks(ranks)}: " + ", ".join(f"{n}={show(values.get(n))}" for n in names)
            for ranks, _, values in rows
        ]
        remedy = "Pass the same list and config on every rank."
        return "\n".join(["shrink: ranks disagree:", *lines, remedy])


def _listed(request: ShrinkRequest) -> list[int] | None:
    return None if request.exclude is None else ranks_in(request.exclude)
