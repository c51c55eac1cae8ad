"""A child with newcomers. The parent's ranks pass the id round, and then all meet at its root."""

from typing import Any

from ccl.bootstrap.checkin import withdraw
from ccl.bootstrap.unique_id import UniqueId, secret_of
from ccl.comm.core import Core
from ccl.comm.membership import init_job
from ccl.comm.membership.init_job import Discovered
from ccl.comm.membership.start import Making
from ccl.comm.table import Identity
from ccl.config import Config, checked_int, checked_timeout
from ccl.errors import ArgumentError, Error, MismatchError, name_ranks
from ccl.settings import MAX_RANKS


def prepare(
    parent: Core,
    nranks: Any,
    unique_id: Any,
    config: Config | None,
    timeout: object,
    making: Making,
) -> list[Core]:
    """Take part in a grow. It succeeds on all members or on none: else some would go on in the
    child, and some in the parent."""
    parent.check_usable("grow")
    rank, growth = parent.membership.rank, parent.parts.growth
    first_number = making.once(growth.numbers)
    try:
        settings = making.settings(config, parent)
        nranks = _checked_size(parent.membership.size, nranks)
        timeout_s = checked_timeout(timeout)
        own_id = None if unique_id is None else UniqueId(unique_id)
    except ArgumentError as error:
        # Only one rank has the id to get wrong, and the others would wait for it.
        refusal = ArgumentError(f"rank {rank}: grow: {error}", [rank])
        growth.veto(first_number, refusal)
        raise refusal from None

    def discover_members(child: Core) -> Discovered:
        life, limit_s = child.life, timeout_s or parent.life.config.timeout
        try:
            number, offers = growth.exchange(first_number, own_id, limit_s, life)
        except Error as error:
            withdraw_own_id(error)
            raise
        parent.life.abort.listen(life.abort.set)  # The root would wait for a member that has died.
        try:
            agreed_id = _the_id(offers)
            life.identity = Identity(secret_of(agreed_id), rank, nranks)
            found = init_job.discover_at_root(agreed_id, settings, timeout_s)(child)
        except Error as error:
            growth.veto(number, error)
            if not life.identity:
                withdraw_own_id(error)
            raise
        finally:
            parent.life.abort.forget(life.abort.set)
        growth.confirm(number, life)
        return found

    def withdraw_own_id(error: Error) -> None:
        if own_id and not isinstance(error, ArgumentError):  # Newcomers may be waiting.
            withdraw(own_id, rank, nranks, error)

    making.keeps_once_met = True
    return [init_job.new_core_in_turn(parent, settings, discover_members)]


def _checked_size(parent_size: int, nranks: object) -> int:
    try:
        return checked_int(nranks, "nranks", parent_size + 1, MAX_RANKS)
    except ArgumentError as error:
        raise ArgumentError(f"{error}: it counts the {parent_size} present ranks too") from None


def _the_id(ids: dict[int, UniqueId]) -> UniqueId:
    if not ids:
        raise ArgumentError(
            "grow: no rank passed unique_id. One must make it with ccl.get_unique_id(), pass it "
            "here, and hand it to the newcomers"
        )
    if len(ids) > 1:
        raise MismatchError(
            f"grow: {name_ranks(ids)} passed different ids. Pass one on one rank, and None on the "
            "others",
            sorted(ids),
        )
    return next(iter(ids.values()))
