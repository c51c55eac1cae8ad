"""A child with newcomers. The parent passes the id round, and then all meet at its root."""

from typing import Any, NamedTuple

from ccl.bootstrap.checkin import withdraw
from ccl.bootstrap.unique_id import UniqueId, secret_of
from ccl.comm import init_job
from ccl.comm.core import Core
from ccl.comm.wishes import Exchange
from ccl.config import Config, checked_int, checked_timeout
from ccl.errors import ArgumentError, Error, MismatchError, name_ranks
from ccl.settings import MAX_RANKS


class _GrowWish(NamedTuple):
    unique_id: UniqueId | None = None
    refusal: str | None = None


def grow(parent: Core, nranks: Any, unique_id: Any, config: Config | None, timeout: object) -> Core:
    """Take part in a grow. The child's init job is left to start."""
    parent.check_usable("grow")
    try:
        settings = init_job.check_config(parent.config if config is None else config)
        nranks = _checked_size(parent, nranks)
        timeout_s = checked_timeout(timeout)
        own_id = None if unique_id is None else UniqueId(unique_id)
    except ArgumentError as error:
        # Only one rank has the id to get wrong. Were it to skip the call, the parent would fail.
        refusal = f"rank {parent.rank}: grow: {error}"
        Exchange(parent, "grow", _GrowWish(refusal=refusal), None, async_op=True)
        raise ArgumentError(refusal, [parent.rank]) from None
    exchange = Exchange(parent, "grow", _GrowWish(own_id), timeout_s, async_op=True)

    def muster(child: Core) -> None:
        try:
            agreed_id = _the_id(exchange.wishes(child))
        except Error as error:
            if own_id and not isinstance(error, ArgumentError):  # Newcomers may be waiting.
                withdraw(own_id, parent.rank, nranks, error)
            raise
        child.identify(secret_of(agreed_id), parent.rank, nranks)
        at_root = init_job.muster_at_root(agreed_id, settings, timeout_s)
        _check_in(child, parent, at_root, exchange.number)

    # Never the parent's family, even with `split_share`: the parent is to outlive its failure.
    child = init_job.new_core(settings.config, parent.device)
    child.is_child = True
    return init_job.prepare(child, parent.survivors.in_turn(child, muster))


def _check_in(child: Core, parent: Core, at_root: init_job.Muster, number: int) -> None:
    """Succeed on all members or on none, or some would go on in the child, some in the parent."""

    def abort_child(error: Error) -> None:
        child.abort.set(error)

    parent.abort.listen(abort_child)  # The root would wait for a member that has died.
    try:
        at_root(child)
    except Error as error:
        parent.survivors.veto(number, error)
        raise
    finally:
        parent.abort.forget(abort_child)
    parent.survivors.confirm(number, child)


def _checked_size(parent: Core, nranks: object) -> int:
    try:
        return checked_int(nranks, "nranks", parent.size + 1, MAX_RANKS)
    except ArgumentError as error:
        raise ArgumentError(f"{error}: it counts the {parent.size} present ranks too") from None


def _the_id(wishes: list[_GrowWish]) -> UniqueId:
    for rank, wish in enumerate(wishes):
        if wish.refusal:
            raise ArgumentError(wish.refusal, [rank])
    ids = {rank: wish.unique_id for rank, wish in enumerate(wishes) if wish.unique_id}
    if not ids:
        raise ArgumentError(
            "grow: no rank passed unique_id. One must make it with ccl.get_unique_id(), pass it "
            "here, and hand it to the newcomers"
        )
    if len(set(ids.values())) > 1:
        raise MismatchError(
            f"grow: {name_ranks(ids)} passed different ids. Pass one on one rank, and None on the "
            "others",
            ids,
        )
    return next(iter(ids.values()))
