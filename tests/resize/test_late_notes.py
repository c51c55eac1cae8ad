"""A shrink that is tried again after an abort, while notes of the first try are on their way."""

import itertools

import pytest

import ccl
from ccl.comm.control.agreement import Agreement
from ccl.comm.control.attempt import Limits
from ccl.comm.control.notes import ShrinkRequest


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_late_news_of_an_abort_does_not_end_the_next_try(order):
    ranks = [Agreement(rank, 3) for rank in range(3)]

    def begin(rank):
        return ranks[rank].begin(ShrinkRequest(0), Limits(2, 2), has_failed=False)

    def deliver(sender):
        outbox, ranks[sender].outbox = ranks[sender].outbox, []
        for receiver, note in outbox:
            ranks[receiver].receive(sender, note)

    begin(1)
    ranks[1].give_up(ccl.AbortedError("never mind", [1]))
    first_tries = [begin(0), begin(2)]
    deliver(1)
    retries = [begin(1)]
    while not all(attempt.outcome for attempt in first_tries):
        for sender in order:
            deliver(sender)
    assert all(type(attempt.outcome.error) is ccl.AbortedError for attempt in first_tries)
    retries += [begin(0), begin(2)]
    while any(rank.outbox for rank in ranks):
        for sender in order:
            deliver(sender)
    for retry in retries:
        assert (retry.outcome.error, retry.outcome.calls.ranks) == (None, 0b111)
