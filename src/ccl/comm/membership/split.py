"""A child for each color. The parent's ranks tell each other theirs in one collective.

That is a small all_gather, which takes a logarithmic number of links in a large job.
"""

from typing import Any

import numpy as np

from ccl.abort import AbortFlag
from ccl.comm.calls.group import open_group
from ccl.comm.calls.operations import Arguments, operation
from ccl.comm.core import Core
from ccl.comm.membership import children
from ccl.comm.membership.init_job import Discovered
from ccl.comm.membership.start import Making
from ccl.config import Config, checked_int, checked_timeout
from ccl.engine import _engine as native
from ccl.errors import AbortedError, ArgumentError, MismatchError, name_ranks, show
from ccl.threads import POLL_INTERVAL_S

Color = int | str | tuple[int | str, ...]
_Request = tuple[Color | None, int, dict[str, object] | None]
"""A color, a key, and the settings; none from a rank that was interrupted."""

_LIMIT = (1 << 63) - 1
_EXCHANGE = operation("split", "all_gather_object")


def prepare(
    parent: Core, color: object, key: object, config: Config | None, timeout: object, making: Making
) -> list[Core]:
    """Take part in a split. An interrupted one does too, so that the parent can go on."""
    if not making.has_taken:
        parent.check_usable("split")
    try:
        settings = making.settings(config, parent)
        agreed = None if making.interrupt else settings.agreed
        request = _checked_color(color), checked_int(key, "key", -_LIMIT, _LIMIT), agreed
        arguments = Arguments(request, timeout=checked_timeout(timeout))
    except ArgumentError as error:
        parent.engine.handler.on_refusal(_EXCHANGE, error)
        raise
    communicator, own_color = parent.handle and parent.handle(), request[0]
    # Preparing sends nothing, so a second call may drop its own and go on with the first.
    exchange = making.once(iter([parent.engine.prepare(communicator, _EXCHANGE, arguments)]))
    making.is_derived = True
    making.keeps_once_met = not settings.has_plugins
    if group := open_group():
        making.grouped_on = parent
        if not making.interrupt:
            native.issue(exchange)
    elif making.interrupt or (own_color is not None and not settings.config.blocking):
        native.issue(exchange)
    else:
        native.complete(exchange._runs)
        exchange._outcome()
    if own_color is None:
        return []

    def discover_members(child: Core) -> Discovered:
        if not (number := exchange._call.number):
            raise AbortedError("split: its group ended before it had run", [parent.membership.rank])
        children.open_mailbox(child, parent, f"split {number} {own_color!r}")
        requests = _await_requests(exchange, child.life.abort)
        ranks = [rank for rank, other in enumerate(requests) if other[0] == own_color]
        _check_agreement(own_color, {rank: requests[rank][2] for rank in ranks})
        ranks.sort(key=lambda rank: requests[rank][1])
        return children.derive(child, parent, tuple(ranks))

    child = children.new_core(settings, discover_members, parent)
    child.init_may_block |= not (group or settings.config.blocking)
    return [child]


def _await_requests(exchange: native.Work, abort: AbortFlag) -> list[_Request]:
    abort.check()
    while not native.wait(exchange._runs, POLL_INTERVAL_S):
        abort.check()
    requests: list[_Request] = exchange._outcome()
    return requests


def _checked_color(color: Any) -> Color | None:
    if color is None:
        return None
    try:
        if isinstance(color, tuple):
            return tuple(_checked_part(part, -_LIMIT) for part in color)
        return _checked_part(color, 0)
    except ArgumentError:
        raise ArgumentError(
            f"color={show(color)}, expected an integer in 0..{_LIMIT}, a string, a tuple of "
            "integers and strings, or None to be in no child"
        ) from None


def _checked_part(part: object, lowest: int) -> int | str:
    """In the one form that equal values have on every rank."""
    if isinstance(part, str):
        return str.__str__(part)
    if isinstance(part, (bool, np.bool_)):  # As in split(rank < 2).
        return int(part)
    return checked_int(part, "color", lowest, _LIMIT)


def _check_agreement(color: Color | None, settings: dict[int, dict[str, object] | None]) -> None:
    agreed = {rank: each for rank, each in settings.items() if each}
    first, *others = agreed.values()
    if others.count(first) == len(others):
        return
    name = next(name for name in first if any(other[name] != first[name] for other in others))
    ranks_by_value: dict[object, list[int]] = {}
    for rank, each in agreed.items():
        ranks_by_value.setdefault(each[name], []).append(rank)
    lines = [f"{name_ranks(ranks)}: {value!r}" for value, ranks in ranks_by_value.items()]
    heading = f"split: the parent's ranks of color {show(color)} differ in {name}:"
    raise MismatchError(
        "\n  ".join([heading, *lines]) + "\nGive all the ranks of one child the same config.",
        agreed,
    )
