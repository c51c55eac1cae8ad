"""Children of a communicator that are made of its own ranks, and so need no root."""

from typing import NamedTuple

import numpy as np

from ccl.bootstrap.control import Mailbox
from ccl.bootstrap.unique_id import derive_key
from ccl.comm import init_job
from ccl.comm.core import Core
from ccl.comm.wishes import Exchange, operation
from ccl.config import Config, checked_int, checked_timeout
from ccl.errors import ArgumentError, MismatchError, name_ranks

_LIMIT = (1 << 63) - 1


class _SplitWish(NamedTuple):
    color: int | None
    key: int
    agreed: dict[str, object]


def adopt(child: Core, parent: Core, label: str, parent_ranks: list[int]) -> None:
    """Muster a child from these ranks of the parent. `label` is never used for another child."""
    secret = derive_key(parent.secret, label)
    child.identify(secret, parent_ranks.index(parent.rank), len(parent_ranks))
    child.parent_ranks = tuple(parent_ranks)
    child.members = [parent.members[rank] for rank in parent_ranks]
    child.mailbox = Mailbox(secret, child.rank, parent.mailbox.contact.ip)


def split(
    parent: Core, color: object, key: object, config: Config | None, timeout: object
) -> Core | None:
    """Take part in a split. The child's init job is left to start."""
    parent.check_usable("split")
    with parent.issuer.refusing(operation("split")):
        settings = init_job.check_config(parent.config if config is None else config)
        key = checked_int(key, "key", -_LIMIT, _LIMIT)
        timeout_s = checked_timeout(timeout)
        wish = _SplitWish(_checked_color(color), key, settings.agreed)
    is_async = wish.color is not None and not settings.config.blocking
    exchange = Exchange(parent, "split", wish, timeout_s, async_op=is_async)
    if wish.color is None:
        return None

    def muster(child: Core) -> None:
        wishes = exchange.wishes(child)
        ranks = [rank for rank, other in enumerate(wishes) if other.color == wish.color]
        _check_agreement(wish.color, {rank: wishes[rank].agreed for rank in ranks})
        ranks.sort(key=lambda rank: wishes[rank].key)
        adopt(child, parent, f"split {exchange.number} {wish.color}", ranks)

    family = parent.family if parent.config.split_share else None
    child = init_job.new_core(settings.config, parent.device, family)
    child.is_child, child.least_ranks_per_core = True, parent.topology.ranks_per_core
    return init_job.prepare(child, muster)


def _checked_color(color: object) -> int | None:
    if isinstance(color, bool | np.bool_):  # As in split(rank < 2).
        return int(color)
    try:
        return None if color is None else checked_int(color, "color", 0, _LIMIT)
    except ArgumentError as error:
        raise ArgumentError(f"{error}, or None to be in no child") from None


def _check_agreement(color: int | None, agreed: dict[int, dict[str, object]]) -> None:
    for name in next(iter(agreed.values())):
        ranks_by_value: dict[object, list[int]] = {}
        for rank, settings in agreed.items():
            ranks_by_value.setdefault(settings[name], []).append(rank)
        if len(ranks_by_value) > 1:
            lines = [f"{name_ranks(ranks)}: {value!r}" for value, ranks in ranks_by_value.items()]
            raise MismatchError(
                "\n  ".join(
                    [f"split: the parent's ranks of color {color} differ in {name}:", *lines]
                )
                + "\nGive all the ranks of one child the same config.",
                agreed,
            )
