"""Failing the init of ranks that wait for one that has already exited."""

import math
import time

from ccl.bootstrap.checkin import withdraw
from ccl.bootstrap.environment import id_of_call
from ccl.bootstrap.unique_id import UniqueId
from ccl.errors import RankLostError

_DELAY_S = 0.25  # Ranks that finish together should not pay for this.
_INITS = 4  # The root cannot tell which ids derive from the job's, so we name the first few.


class Absence:
    """The root sees a rank die only once it has checked in. The launcher speaks for it before."""

    def __init__(self, nranks: int, job_id: UniqueId, *other_ids: UniqueId) -> None:
        self._nranks = nranks
        self._ids = [*other_ids, *(id_of_call(job_id, n) for n in range(_INITS))]
        self._first: RankLostError | None = None
        self._due = math.inf

    def note(self, rank: int, ending: str) -> None:
        """The rank has exited, and `ending` says how."""
        if self._first is None:
            self._first = RankLostError(f"init: a rank will not come: {ending}", [rank])
            self._due = time.monotonic() + _DELAY_S

    def tell_root(self, *, at_once: bool = False) -> None:
        """Call this often. An init that has succeeded is not affected."""
        if self._first and (at_once or time.monotonic() >= self._due):
            while self._ids:
                withdraw(self._ids.pop(0), self._first.ranks[0], self._nranks, self._first)
