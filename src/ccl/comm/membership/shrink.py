"""A child of the ranks that remain. Of its parent it needs only the table and the mailbox."""

import logging

from ccl.comm.control.attempt import Limits
from ccl.comm.control.masks import Mask, has, mask_of, pack_mask, ranks_in
from ccl.comm.control.notes import Outcome, ShrinkRequest
from ccl.comm.core import Core
from ccl.comm.membership import children, init_job
from ccl.comm.membership.init_job import Discovered
from ccl.comm.membership.start import Making
from ccl.comm.table import Identity
from ccl.config import Config, checked_timeout
from ccl.engine._engine import RUN_DONE
from ccl.errors import ArgumentError, RankLostError, UsageError, name_ranks, show
from ccl.log import logger

SILENCE_S = (2.0, 10.0)
"""A rank that does not answer at all gets `timeout`, held within these bounds."""


def prepare(
    parent: Core, exclude: object, config: Config | None, timeout: object, making: Making
) -> list[Core]:
    """Take part in a shrink."""
    parent.check_caller("shrink")
    if parent.life.is_closed:
        raise UsageError(
            f"shrink: {parent.life.label} is closed; shrink it first, and close it then"
        )
    parent.wait_settled()
    if not parent.planner:
        parent.life.raise_if_failed("Its ranks never met, so it cannot shrink; make a new one.")
    identity = parent.membership
    settings = making.settings(config, parent)
    request = ShrinkRequest(
        None if exclude is None else _checked_ranks(identity, making.listed(exclude)),
        tuple(settings.agreed.items()),
    )
    limits = _limits(
        settings.config, checked_timeout(timeout, f"rank {identity.rank}: shrink: timeout")
    )
    making.keeps_once_met = exclude is None
    return [
        init_job.new_core_in_turn(
            parent, settings, lambda child: _agree(child, parent, request, limits)
        )
    ]


def _limits(config: Config, timeout_s: float | None) -> Limits:
    shortest_s, longest_s = SILENCE_S
    patience_s = max(shortest_s, timeout_s or min(config.timeout, config.init_timeout))
    return Limits(min(patience_s, longest_s), patience_s)


def _agree(child: Core, parent: Core, request: ShrinkRequest, limits: Limits) -> Discovered:
    engine, n_calls = parent.engine, parent.engine.n_collectives

    def is_current() -> bool:
        """Once all have made a later collective, none is still to come to this call."""
        runs = [run for run in engine.recent_runs() if run.state == RUN_DONE and not run.is_message]
        return all(run.number <= n_calls for run in runs)

    attempt = parent.parts.survivors.agree(request, limits, child.life.abort, is_current)
    assert attempt.outcome
    if attempt.outcome.error:
        if attempt.accepted:  # The others may yet decide on that, and then look for this rank.
            _open_mailbox(child, parent, attempt.accepted.outcome)
        raise attempt.outcome.error
    ranks = ranks_in(members := attempt.outcome.calls.ranks)
    _open_mailbox(child, parent, attempt.outcome)
    found = children.members_from_parent(child, parent, tuple(ranks))
    if logger.isEnabledFor(logging.INFO):
        labels = parent.life.label, name_ranks(ranks), child.life.label
        logger.info("shrink of %s: %s go on as %s", *labels)
    if lost := [_index_in(members, rank) for rank in ranks_in(members & attempt.out)]:
        # Others may have this child already, so it stands, and fails as it would a moment later.
        text = f"{child.life.label} lost {name_ranks(lost)} while it was made; call shrink() on it"
        child.life.abort.set(RankLostError(text, sorted(lost)))
    return found


def _open_mailbox(child: Core, parent: Core, outcome: Outcome) -> None:
    if has(members := outcome.calls.ranks, rank := parent.membership.rank):
        calls = " ".join(f"{ticket}:{pack_mask(mask).hex()}" for ticket, mask in outcome.calls)
        children.open_mailbox(child, parent, f"shrink {calls}", _index_in(members, rank))


def _index_in(members: Mask, rank: int) -> int:
    return (members & (1 << rank) - 1).bit_count()


def _checked_ranks(parent: Identity, exclude: object) -> Mask:
    where = f"rank {parent.rank}: shrink"
    hint = ", or None to have the lost ones found"
    ranks = set(children.checked_ranks(exclude, f"{where}: exclude", parent.size, hint))
    if parent.rank in ranks:
        raise ArgumentError(
            f"{where}: exclude={show(sorted(ranks))} holds the caller; excluded ranks do "
            "not call shrink"
        )
    return mask_of(ranks)
