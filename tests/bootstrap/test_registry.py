"""The root's decisions, on a clock of the test's own."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccl.bootstrap import delivery, registry
from ccl.bootstrap.protocol import Kind, pack, unpack
from ccl.bootstrap.registry import Registry

HOME, AWAY = ["the root's process", "ns"], ["another process", "ns"]
REST = [["10.0.0.1", "", "10.0.0.1", "net", "", "kernel", b"\1", None, 0], None, False, 1]
"""A place, no relay, and one root, which is elsewhere."""


class Desk:
    def __init__(self, has_room=True):
        self.told = {}
        self.registry = Registry(self._send, HOME, lambda count: has_room)

    def _send(self, peer, message):
        self.told[peer] = unpack(message)

    def check_in(self, rank, nranks, now=0.0, name=b"id", process=AWAY):
        peer = name + bytes([rank])
        request = [Kind.CHECK_IN, name, False, rank, nranks, process, {}, bytes(100), *REST]
        self.registry.receive(peer, request, now)
        self.registry.deliver(now)
        return peer

    def tabled(self):
        return {peer[-1] for peer, message in self.told.items() if message[0] == Kind.TABLE}


def test_the_timeout_counts_from_the_latest_arrival():
    desk = Desk()
    first = desk.check_in(0, 3, now=0.0)
    desk.check_in(1, 3, now=8.0)
    desk.registry.receive(first, [Kind.ASK, 10.0], 17.0)
    assert desk.told[first] == [Kind.WAITING, 9.0, "rank 2"]
    desk.registry.receive(first, [Kind.ASK, 10.0], 18.0)
    desk.registry.deliver(18.0)
    assert desk.told[first][1][::2] == ["WaitTimeoutError", [2]]


def test_the_table_goes_out_in_a_window_and_to_the_roots_own_rank_last(monkeypatch):
    monkeypatch.setattr(delivery, "WINDOW_BYTES", 1000)  # Two tables.
    desk = Desk()
    peers = [desk.check_in(rank, 5, process=AWAY if rank else HOME) for rank in range(5)]
    assert desk.tabled() == {1, 2}
    desk.registry.lose(peers[1], 0.1)
    due = desk.registry.deliver(0.1)
    assert desk.tabled() == {1, 2, 3}
    desk.registry.deliver(due)  # Rank 2 is stopped, and loses its place.
    assert desk.tabled() == {1, 2, 3, 4}
    for peer in peers[3:]:
        desk.registry.lose(peer, due)
    desk.registry.deliver(due)
    assert desk.tabled() == {0, 1, 2, 3, 4}
    desk.registry.lose(peers[0], due)
    assert desk.registry.deliver(due) == math.inf


def test_old_records_are_forgotten(monkeypatch):
    monkeypatch.setattr(registry, "MAX_VERDICTS", 1)
    monkeypatch.setattr(registry, "MAX_SPENT_IDS", 1)
    desk = Desk()
    for name in (b"a", b"b", b"c"):
        desk.registry.lose(desk.check_in(0, 2, name=name), 0.0)
    assert desk.told[desk.check_in(1, 2, name=b"c")][1][0] == "RankLostError"
    assert "spent" in desk.told[desk.check_in(1, 2, name=b"b")][1][1]
    assert desk.check_in(1, 2, name=b"a") not in desk.told


def test_the_root_is_needed_until_all_have_heard_of_a_failure():
    desk = Desk()
    desk.registry.lose(desk.check_in(0, 2), 5.0)
    assert desk.registry.needed_until == pytest.approx(5.0 + registry.LATE_COMER_S)
    desk.check_in(1, 2, now=5.5)
    assert desk.registry.needed_until == pytest.approx(5.5 + registry.FLUSH_S)


def test_more_ranks_than_descriptors_are_refused_at_once():
    desk = Desk(has_room=False)
    assert "ulimit" in desk.told[desk.check_in(0, 200)][1][1]


@settings(deadline=None, database=None)
@given(st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_damaged_requests_raise_nothing(position, noise):
    desk = Desk()
    peer = desk.check_in(0, 3)
    for request in (
        [Kind.CHECK_IN, b"id", False, 1, 3, AWAY, {"a": [1]}, b"entry", *REST],
        [Kind.ASK, 1.0],
        [Kind.WITHDRAW, b"id", 1, 3, AWAY, "why", False],
    ):
        data = pack(request)
        start = position % len(data)
        for sender in (b"other", peer):
            desk.registry.receive(sender, unpack(data[:start] + noise + data[start + 1 :]), 0.0)
    desk.registry.deliver(0.0)
    desk.check_in(0, 1, name=b"fresh")
    assert desk.told[b"fresh\0"][0] == Kind.TABLE
