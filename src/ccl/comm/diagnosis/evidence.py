"""All that a diagnosis may draw on."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ccl.comm.control.peers import Peers
from ccl.comm.diagnosis.stalls import Stalls
from ccl.comm.diagnosis.survey import Surveyor
from ccl.comm.lifecycle import Lifecycle
from ccl.comm.plane.links import Links
from ccl.comm.table import Membership
from ccl.engine._engine import Engine


class Origin(NamedTuple):
    """Where a child of `split` or `subgroup` comes from."""

    parent: "Callable[[], Evidence | None] | None" = None
    """Gives None once that is closed."""
    timeout_s: float | None = None
    """For the first wait for a member."""


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True)
class Evidence:
    membership: Membership
    life: Lifecycle
    peers: Peers
    engine: Engine
    links: Links
    stalls: Stalls
    reports: Surveyor
    origin: Origin

    @property
    def rank(self) -> int:
        return self.membership.rank

    @property
    def calling_thread(self) -> int:
        """The thread that the next call is expected from."""
        return self.engine.last_thread or self.life.creating_thread
