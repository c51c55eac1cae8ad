"""A child of the ranks that remain. Of its parent it needs only the table and the mailbox."""

import reprlib
from collections.abc import Iterable
from typing import Any

from ccl.comm import init_job
from ccl.comm.agreement import Limits
from ccl.comm.core import Core
from ccl.comm.notes import ShrinkWish
from ccl.comm.split import adopt
from ccl.config import Config, checked_int, checked_timeout
from ccl.errors import ArgumentError, RankLostError, UsageError, name_ranks
from ccl.log import logger

SILENCE_S = (2.0, 10.0)
"""A rank that does not answer at all gets `timeout`, held within these bounds."""


def shrink(parent: Core, exclude: object, config: Config | None, timeout: object) -> Core:
    """Take part in a shrink. The child's init job is left to start."""
    parent.check_caller("shrink")
    if parent.is_closed:
        raise UsageError(f"shrink: {parent.label} is closed; shrink it first, and close it then")
    parent.wait_settled()
    if not hasattr(parent, "planner"):
        parent.raise_if_failed("Its ranks never met, so it cannot shrink; make a new one.")
    settings = init_job.check_config(parent.config if config is None else config)
    wish = ShrinkWish(None if exclude is None else _checked_ranks(parent, exclude), settings.agreed)
    limits = _limits(
        settings.config, checked_timeout(timeout, f"rank {parent.rank}: shrink: timeout")
    )

    # Never the parent's family, even with `split_share`: the child is to outlive its failure.
    child = init_job.new_core(settings.config, parent.device)
    child.is_child = True
    muster = parent.survivors.in_turn(child, lambda _: _agree(child, parent, wish, limits))
    return init_job.prepare(child, muster)


def _limits(config: Config, timeout_s: float | None) -> Limits:
    shortest_s, longest_s = SILENCE_S
    patience_s = max(shortest_s, timeout_s or min(config.timeout, config.init_timeout))
    return Limits(min(patience_s, longest_s), patience_s)


def _agree(child: Core, parent: Core, wish: ShrinkWish, limits: Limits) -> None:
    attempt = parent.survivors.agree(wish, limits, child.abort)
    assert attempt.outcome
    if attempt.outcome.error:
        raise attempt.outcome.error
    ranks = attempt.outcome.ranks
    adopt(child, parent, f"shrink {attempt.outcome.tickets}", ranks)
    logger.info("shrink of %s: %s go on as %s", parent.label, name_ranks(ranks), child.label)
    if lost := [ranks.index(rank) for rank in set(ranks) - attempt.alive]:
        # Others may have this child already, so it stands, and fails as it would a moment later.
        text = f"{child.label} lost {name_ranks(lost)} while it was made; call shrink() on it"
        child.abort.set(RankLostError(text, sorted(lost)))


def _checked_ranks(parent: Core, exclude: Any) -> tuple[int, ...]:
    where = f"rank {parent.rank}: shrink"
    if hasattr(exclude, "tolist"):
        exclude = exclude.tolist()
    if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
        raise ArgumentError(
            f"{where}: exclude={reprlib.repr(exclude)}, expected a list of ranks, or None to have "
            "the lost ones found"
        )
    ranks = {
        checked_int(rank, f"{where}: exclude[{index}]", 0, parent.size - 1)
        for index, rank in enumerate(exclude)
    }
    if parent.rank in ranks:
        raise ArgumentError(
            f"{where}: exclude={reprlib.repr(sorted(ranks))} holds the caller; excluded ranks do "
            "not call shrink"
        )
    return tuple(sorted(ranks))
