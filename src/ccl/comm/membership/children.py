"""Children of `split` and `subgroup`. Each rank derives its own from the parent, with no message.

Their mailboxes and links go by the ranks' numbers in the parent. So a rank can tell the others that
it has given up before it knows who they are, and ranks that disagree on the order can still talk.
"""

import functools
import hashlib
import weakref
from typing import Any

from ccl.bootstrap.control import Mailbox
from ccl.comm.core import Core
from ccl.comm.diagnosis.evidence import Evidence, Origin
from ccl.comm.lifecycle import Settings
from ccl.comm.membership import init_job
from ccl.comm.membership.init_job import Discovered, Discovery
from ccl.comm.table import Identity
from ccl.config import checked_int
from ccl.errors import ArgumentError, show


def new_core(
    settings: Settings, discover_members: Discovery, parent: Core, shares_fate: bool = False
) -> Core:
    fate = parent.life.fate if shares_fate or parent.life.config.split_share else None
    child = init_job.new_core(settings, discover_members, parent=parent, fate=fate)
    child.init_may_block = settings.has_plugins
    return child


def open_mailbox(child: Core, parent: Core, label: str, address: int | None = None) -> None:
    """`label` is never used for another child. By default the address is our rank in the parent."""
    if not child.mailbox:
        assert parent.mailbox
        membership = parent.membership
        secret = hashlib.blake2s(label.encode(), key=membership.secret, person=b"child").digest()
        address = membership.rank if address is None else address
        child.mailbox = Mailbox(secret, address, parent.mailbox)
    child.mailbox.open()


def members_from_parent(child: Core, parent: Core, parent_ranks: tuple[int, ...]) -> Discovered:
    """For a child that has its mailbox."""
    assert child.mailbox
    membership = parent.membership
    rank = parent_ranks.index(membership.rank)
    child.life.identity = identity = Identity(child.mailbox.secret, rank, len(parent_ranks))
    return Discovered(
        identity, membership.members.select(parent_ranks), membership.nonce, parent_ranks
    )


def derive(
    child: Core,
    parent: Core,
    parent_ranks: tuple[int, ...],
    timeout_s: float | None = None,
    terms: dict[str, object] | None = None,
) -> Discovered:
    """`terms` are what its ranks must agree on, and have not compared."""
    identity, members, nonce, *_ = members_from_parent(child, parent, parent_ranks)
    crowding = parent.membership.topology.ranks_per_core
    origin = Origin(functools.partial(_evidence_of, weakref.ref(parent)), timeout_s)
    return Discovered(identity, members, nonce, parent_ranks, crowding, origin, terms)


def _evidence_of(reference: "weakref.ref[Core]") -> Evidence | None:
    core = reference()
    return core.parts.monitor.evidence if core and not core.life.is_closed else None


def checked_ranks(ranks: Any, what: str, size: int, hint: str = "") -> list[int]:
    """A list of the parent's ranks, as people pass one."""
    if hasattr(ranks, "tolist"):
        ranks = ranks.tolist()
    if isinstance(ranks, (str, bytes)) or not hasattr(ranks, "__iter__"):
        raise ArgumentError(f"{what}={show(ranks)}, expected a list of ranks{hint}")
    return [
        rank
        if type(rank) is int and 0 <= rank < size
        else checked_int(rank, f"{what}[{index}]", 0, size - 1)
        for index, rank in enumerate(ranks)
    ]
