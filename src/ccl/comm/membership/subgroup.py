"""A child of the ranks in a list. Only they call, and none waits for another.

It is known by its set of members, and by how many of that set came before it.
"""

import itertools
from typing import Any

from ccl.comm.core import Core
from ccl.comm.membership import children
from ccl.comm.membership.init_job import Discovered
from ccl.comm.membership.start import Making
from ccl.comm.table import Membership
from ccl.config import Config, checked_timeout
from ccl.errors import ArgumentError, show


def prepare(
    parent: Core, ranks: Any, config: Config | None, timeout: object, making: Making
) -> list[Core]:
    parent.check_usable("subgroup", may_have_failed=parent.life.has_independent_subgroups)
    membership = parent.membership
    try:
        members = _checked_members(membership, making.listed(ranks))
        settings, timeout_s = making.settings(config, parent), checked_timeout(timeout)
    except ArgumentError as error:
        raise ArgumentError(f"rank {membership.rank}: subgroup: {error}") from None
    member_set = tuple(sorted(members))
    number = making.once(parent.subgroup_counters.setdefault(member_set, itertools.count()))
    making.is_derived = making.keeps_once_met = True

    def discover_members(child: Core) -> Discovered:
        children.open_mailbox(child, parent, f"subgroup {member_set} {number}")
        terms = {"ranks": list(members), **settings.agreed}
        return children.derive(child, parent, members, timeout_s, terms)

    child = children.new_core(settings, discover_members, parent)
    child.life.subgroup = members
    return [child]


def _checked_members(parent: Membership, ranks: object) -> tuple[int, ...]:
    members = children.checked_ranks(ranks, "ranks", parent.size)
    if isinstance(ranks, (set, frozenset)):  # Its order may differ from rank to rank.
        members.sort()
    if len(set(members)) < len(members):
        raise ArgumentError(f"ranks={show(members)} holds a rank twice; give each once")
    if parent.rank not in members:
        raise ArgumentError(
            f"ranks={show(members)} lacks the caller; only the members call subgroup"
        )
    return tuple(members)
